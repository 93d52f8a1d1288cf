"""The command that decides for a whole table."""

from typing import Annotated

import typer

from banditflow.cli.common import (
    Columns,
    ConfigPath,
    Features,
    Json,
    answer,
    describe_unused_columns,
    locate_argument,
    open_store,
    parse_column_flags,
    split_names,
)
from banditflow.schema import MAX_SLOTS


def decide(
    config: ConfigPath,
    contexts: Annotated[
        str, typer.Argument(metavar="CONTEXTS", help="CSV, Parquet or JSON lines: a file, or a folder.")
    ],
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A .csv, .parquet or .jsonl file to write.")
    ],
    batch: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as the date. Without it, equal contexts are one batch."),
    ] = None,
    columns: Columns = None,
    features: Features = None,
    slots: Annotated[
        int | None, typer.Option(min=1, max=MAX_SLOTS, help="Choose this many for each row.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose an action for each row of a table, and log the decisions. A rerun logs nothing twice."""
    from banditflow.batch.decide import decide_table, parse_batch_columns
    from banditflow.store.machine import load_for_deciding

    load_for_deciding(config)
    store = open_store(config)
    source, target = locate_argument(store, contexts, "CONTEXTS"), locate_argument(store, output, "OUTPUT")
    mapping = parse_column_flags(columns, parse_batch_columns)
    report = decide_table(
        store, source, target, name=batch, columns=mapping, features=split_names(features), slots=slots
    )
    summary = f"{report['rows']:,} rows are decided, and written to {report['output']}."
    if report["repeated"]:
        summary += f" They were made at {report['decided_at']}; for new ones, give a new --batch."
    answer(as_json, report, summary, *report["notes"], *describe_unused_columns(report["unused_columns"]))
