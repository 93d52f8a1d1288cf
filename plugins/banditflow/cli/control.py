"""The commands under "Step in": they change what is served or learned."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from banditflow.cli.common import (
    OPTIONS,
    TIME_HELP,
    ConfigPath,
    Json,
    Reason,
    answer,
    command_actor,
    model_option,
    open_store,
)
from banditflow.steps.options import DeployArguments
from banditflow.times import parse_span

if TYPE_CHECKING:
    from banditflow.steps.deploy import DeployResult


def rollback(
    config: ConfigPath,
    to: Annotated[str | None, model_option("'baseline', 'uniform' or a model that was live.")] = None,
    from_model: Annotated[
        str | None, model_option("The model at fault. Its descendants go too.", "--from")
    ] = None,
    release: Annotated[
        bool, typer.Option("--release", help="With sticky, choose again for the units that hold its actions.")
    ] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Go back to the previous model. No later run brings back this one or its descendants."""
    values = {"model_id": to, "rollback_from": from_model, "release": release}
    run_deploy_step(config, as_json, action="rollback", reason=reason, **values)


def freeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Keep what is served as it is. Runs go on joining, training and judging."""
    run_deploy_step(config, as_json, action="freeze", reason=reason)


def unfreeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Let runs deploy again."""
    run_deploy_step(config, as_json, action="unfreeze", reason=reason)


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
    answer(as_json, {"sentence": outcome.summary()["sentence"]}, *_describe(outcome))


def run_deploy_step(config: Path, as_json: bool, **values: object) -> None:
    """Run the deploy step with these arguments, and print what it did."""
    from banditflow.steps import deploy

    store, arguments = open_store(config), DeployArguments.parse(values, OPTIONS)
    flags = {"model_id": "--to" if arguments.action == "rollback" else "--model", "rollback_from": "--from"}
    options = arguments.deploy_options(store, command_actor(), spell=lambda field: flags[field])
    outcome = deploy.run(store, options, f"command/{uuid.uuid4().hex}")
    answer(as_json, outcome.summary(), *_describe(outcome))


def _describe(outcome: "DeployResult") -> list[str]:
    return [outcome.sentence, f"Warning: {outcome.warning}"] if outcome.warning else [outcome.sentence]
