"""The commands for a server."""

from pathlib import Path
from typing import Annotated

import typer

from banditflow.cli.common import ConfigPath, Json, answer, open_store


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
    """Have this machine and Airflow take the store as it is, after you have emptied or replaced it."""
    from banditflow.store import machine

    store = open_store(config)
    machine.accept_store(store)
    spool = machine.spool_folder(store)
    waiting = len(list(spool.glob("*.jsonl")))
    lines = [f"This machine and Airflow now take {store.root} as it is. Start the servers again."]
    if waiting:
        lines.append(f"The log lines that wait in {spool} will be shipped to this store.")
    answer(as_json, {"store": str(store.root), "spool": str(spool), "waiting_files": waiting}, *lines)
