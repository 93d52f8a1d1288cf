"""The commands for a server."""

from pathlib import Path
from typing import Annotated

import typer

from banditflow.cli.common import ConfigPath, Json, open_store, print_result


def serve(
    configs: Annotated[
        list[Path],
        typer.Argument(
            metavar="CONFIG...", help="YAML files, or a folder. Of several, each is served under /NAME/."
        ),
    ],
    host: Annotated[
        str,
        typer.Option(help="The address to listen on. Any but loopback needs BANDITFLOW_TOKEN or --guarded."),
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The port; by default that of serving.url, or 8080.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes that answer requests.")] = 1,
    guarded: Annotated[
        bool, typer.Option("--guarded", help="Need no token, since a proxy or a firewall checks callers.")
    ] = False,
) -> None:
    """Run the HTTP server: answer and log /decide and /reward, and load each model that is deployed."""
    from banditflow.serving.process import serve as run

    run(configs, host, port, workers, guarded=guarded)


def accept_store(config: ConfigPath, as_json: Json = False) -> None:
    """Confirm that you emptied or replaced the store on purpose, so that it is not reported as lost."""
    from banditflow.store import machine

    store = open_store(config)
    machine.accept_store(store)
    spool = machine.spool_folder(store)
    waiting = len(list(spool.glob("*.jsonl")))
    lines = [f"This machine and Airflow now take {store.root} as it is. Start the servers again."]
    if waiting:
        lines.append(f"The log lines that wait in {spool} will be shipped to this store.")
    print_result(as_json, {"store": str(store.root), "spool": str(spool), "waiting_files": waiting}, *lines)
