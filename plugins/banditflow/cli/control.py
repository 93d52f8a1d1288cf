"""Commands that change what is served or learned."""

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
    model_option,
    open_store,
    told,
)
from banditflow.steps.options import DeployOptions
from banditflow.times import parse_span

Check = Annotated[bool, typer.Option("--check", help="Exit with 1 on an alarm.")]


def rollback(
    config: ConfigPath,
    to: Annotated[str | None, model_option("'baseline', 'uniform' or a model that was live.")] = None,
    seen: Annotated[str | None, model_option("The model at fault. Its descendants go too.", "--from")] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Go back to the previous model. No later run brings back this one or its descendants."""
    change(open_store(config), DeployOptions("rollback", reason, model_id=to, seen=seen), as_json)


def freeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Keep what is served as it is. Runs go on joining, training and judging."""
    change(open_store(config), DeployOptions("freeze", reason), as_json)


def unfreeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Let runs deploy again."""
    change(open_store(config), DeployOptions("unfreeze", reason), as_json)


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
