"""Commands that make decisions."""

from pathlib import Path
from typing import Annotated

import typer

from banditflow.cli.common import (
    Columns,
    ConfigPath,
    Features,
    Json,
    answer,
    columns_of,
    describe_unused_columns,
    names_of,
    open_store,
    place,
)
from banditflow.schema import MAX_SLOTS


def serve(
    configs: Annotated[
        list[Path],
        typer.Argument(
            metavar="CONFIG...", help="Experiments' YAML files, or a folder. Several lie under /NAME/."
        ),
    ],
    host: Annotated[
        str, typer.Option(help="Beyond loopback, it needs BANDITFLOW_TOKEN or --guarded.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default that of serving.url, or 8080.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes that answer requests.")] = 1,
    guarded: Annotated[
        bool, typer.Option("--guarded", help="A proxy or a firewall in front admits only your callers.")
    ] = False,
) -> None:
    """Answer /decide and /reward, log both, and follow the ledger to each new model."""
    from banditflow.serving.process import serve as run

    run(configs, host, port, workers, guarded=guarded)


def accept_store(config: ConfigPath, as_json: Json = False) -> None:
    """Have this machine take the store as it is, after you have emptied or replaced it on purpose."""
    from banditflow.store import machine

    store = open_store(config)
    machine.accept_store(store)
    spool = machine.spool_folder(store)
    waiting = len(list(spool.glob("*.jsonl")))
    lines = [f"This machine now takes {store.root} as it is. Start its servers again."]
    if waiting:
        lines.append(f"The log lines that wait in {spool} will be shipped to this store.")
    answer(as_json, {"store": str(store.root), "spool": str(spool), "waiting_files": waiting}, *lines)


def decide(
    config: ConfigPath,
    contexts: Annotated[str, typer.Argument(metavar="CONTEXTS", help="CSV, Parquet or JSON lines.")],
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

    store = open_store(config)
    source, target = place(store, contexts, "CONTEXTS"), place(store, output, "OUTPUT")
    mapping = columns_of(columns, parse_batch_columns)
    report = decide_table(
        store, source, target, name=batch, columns=mapping, features=names_of(features), slots=slots
    )
    summary = f"{report['rows']:,} decisions are logged, and written to {report['output']}."
    if report["repeated"]:
        summary += f" They were made at {report['decided_at']}; for new ones, give a new --batch."
    answer(as_json, report, summary, *report["notes"], *describe_unused_columns(report["unused_columns"]))
