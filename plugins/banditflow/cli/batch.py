"""The command that decides for a whole table."""

from typing import Annotated

import typer

from banditflow.cli.common import (
    Columns,
    ConfigPath,
    FeatureNames,
    Json,
    describe_unused_columns,
    locate_argument,
    open_store,
    parse_column_flags,
    print_result,
    split_names,
)
from banditflow.schema import MAX_SLOTS


def decide(
    config: ConfigPath,
    contexts: Annotated[
        str,
        typer.Argument(metavar="CONTEXTS", help="The rows: a CSV, Parquet or JSON-lines file, or a folder."),
    ],
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A .csv, .parquet or .jsonl file to write.")
    ],
    batch: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The batch's name, such as the date. By default, a hash of the rows."
        ),
    ] = None,
    columns: Columns = None,
    features: FeatureNames = None,
    slots: Annotated[
        int | None, typer.Option(min=1, max=MAX_SLOTS, help="Choose this many actions for each row.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose an action for each row of a table, and log the decisions. A rerun logs nothing twice."""
    from banditflow.batch.decide import decide_table, parse_batch_columns
    from banditflow.store.machine import load_for_deciding

    load_for_deciding(config)  # refuses a store that has moved with its file
    store = open_store(config)
    source, target = locate_argument(store, contexts, "CONTEXTS"), locate_argument(store, output, "OUTPUT")
    mapping = parse_column_flags(columns, parse_batch_columns)
    report = decide_table(
        store, source, target, name=batch, columns=mapping, features=split_names(features), slots=slots
    )
    summary = f"{report['rows']:,} rows are decided, and written to {report['output']}."
    if report["repeated"]:
        summary += f" They were made at {report['decided_at']}; for new ones, give a new --batch."
    print_result(
        as_json, report, summary, *report["notes"], *describe_unused_columns(report["unused_columns"])
    )
