"""Commands for looking, and for stepping in."""

from pathlib import Path
from typing import Annotated

import typer

from banditflow.cli.common import (
    TIME_HELP,
    ConfigPath,
    Json,
    Reason,
    answer,
    change,
    command_actor,
    local_runner,
    model_option,
    open_store,
    told,
)
from banditflow.steps.orders import DeployOrder
from banditflow.times import parse_span

Check = Annotated[bool, typer.Option("--check", help="Exit with 1 on an alarm.")]


def status(config: ConfigPath, as_json: Json = False, check: Check = False) -> None:
    """Show whether all is well, what is served and why, and the latest windows."""
    from banditflow.cli.standing import standing
    from banditflow.steps.condition import judge
    from banditflow.steps.status import status as read

    condition = judge(store := open_store(config))
    try:
        found = read(store, condition)
    except Exception:  # the ledger cannot be read, which a script still wants as JSON
        answer(as_json, condition.summary())
        raise
    state = condition.state or store.ledger.state()
    answer(as_json, found, *condition.lines(), *standing(found, state, store.clock()))
    if check and condition.name == "alarm":
        raise typer.Exit(1)


def monitor(config: ConfigPath, as_json: Json = False, check: Check = False) -> None:
    """Judge, send an alert for each finding that has opened or cleared, and recover, as the DAG does."""
    from banditflow.steps import monitor as step
    from banditflow.steps.status import monitor_changes

    store, runner = local_runner(config)
    condition = step.run(store, runner)
    answer(as_json, condition.summary() | {"changes": monitor_changes(store, condition)}, *runner.said)
    if check and condition.name == "alarm":
        raise typer.Exit(1)


def report(
    config: ConfigPath,
    output: Annotated[Path | None, typer.Option(help="By default, NAME-report.html here.")] = None,
    as_json: Json = False,
) -> None:
    """Write the Learning page as one HTML file."""
    from banditflow.report.page import render

    store = open_store(config)
    path = output or Path(f"{store.experiment.name}-report.html")
    path.write_text(render(store), encoding="utf-8")
    answer(as_json, {"report": str(path.resolve())}, f"Wrote {path}")


def rollback(
    config: ConfigPath,
    to: Annotated[str | None, model_option("'baseline', 'uniform' or a model that was live.")] = None,
    seen: Annotated[str | None, model_option("The model at fault. Its descendants go too.", "--from")] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Go back to the previous model. No later run brings back this one or its descendants."""
    change(open_store(config), DeployOrder("rollback", reason, model_id=to, seen=seen), as_json)


def freeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Keep what is served as it is. Runs go on joining, training and judging."""
    change(open_store(config), DeployOrder("freeze", reason), as_json)


def unfreeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Let runs deploy again."""
    change(open_store(config), DeployOrder("unfreeze", reason), as_json)


def exclude(
    config: ConfigPath,
    start: Annotated[str, typer.Option(help=TIME_HELP)],
    end: Annotated[str, typer.Option(help="The first instant that is not excluded.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let this range back in.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Build and judge later models without a range of bad data."""
    from banditflow.steps import deploy

    store = open_store(config)
    span = parse_span(start, end, store.experiment.timezone)
    outcome = deploy.exclude(store, span, reason, undo=undo, by=command_actor())
    answer(as_json, {"sentence": outcome.summary()["sentence"]}, *told(outcome))
