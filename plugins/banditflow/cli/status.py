"""Commands that show how an experiment is doing."""

from pathlib import Path
from typing import Annotated

import typer

from banditflow.cli.common import ConfigPath, End, Json, Start, local_runner, open_store, print_result, table
from banditflow.times import parse_span

CheckFlag = Annotated[bool, typer.Option("--check", help="Exit with 1 on an alarm.")]


def status(
    config: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="The experiment's YAML file, or a folder of them.")
    ],
    as_json: Json = False,
    check: CheckFlag = False,
) -> None:
    """Show whether all is well, what is served and why, and the latest windows."""
    if config.is_dir():
        from banditflow.cli.status_folder import show_folder

        show_folder(config, as_json=as_json, check=check)
        return
    from banditflow.cli.status_text import describe
    from banditflow.monitoring.condition import check_condition
    from banditflow.monitoring.summary import read_summary

    condition = check_condition(store := open_store(config))
    try:
        summary = read_summary(store, condition)
        content = summary.as_json()
    except Exception:  # the ledger cannot be read, which a script still wants as JSON
        print_result(as_json, condition.summary())
        raise
    print_result(as_json, content, *describe(summary))
    if check and condition.name == "alarm":
        raise typer.Exit(1)


def lift(
    config: ConfigPath,
    by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Also show the lift for each value of this feature.")
    ] = None,
    start: Start = None,
    end: End = None,
    as_json: Json = False,
) -> None:
    """Show what the experiment has earned beyond its holdout, or else beyond uniform choices."""
    from banditflow.monitoring.lift import result
    from banditflow.monitoring.lift.measure import measure_lift

    store = open_store(config)
    measured = measure_lift(store, by, parse_span(start, end, store.experiment.timezone))
    segments = [table(*result.segment_table(measured), (1, 2, 3))] if measured.segments else []
    print_result(as_json, result.as_json(measured), measured.sentence, *segments)


def monitor(config: ConfigPath, as_json: Json = False, check: CheckFlag = False) -> None:
    """Check for problems, send alerts and react to alarms, as the DAG's task `monitor` does."""
    from banditflow.monitoring.summary import monitor_changes
    from banditflow.steps import monitor as step

    store, runner = local_runner(config)
    condition = step.run(store, runner)
    print_result(
        as_json, condition.summary() | {"changes": monitor_changes(store, condition)}, *runner.messages
    )
    if check and condition.name == "alarm":
        raise typer.Exit(1)


def report(
    config: ConfigPath,
    output: Annotated[
        Path | None, typer.Option(help="The file to write. By default, ./NAME-report.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write Airflow's Learning tab, with its charts, as one HTML file."""
    from banditflow.report.page import render

    store = open_store(config)
    path = output or Path(f"{store.experiment.name}-report.html")
    path.write_text(render(store), encoding="utf-8")
    print_result(as_json, {"report": str(path.resolve())}, f"Wrote {path}")
