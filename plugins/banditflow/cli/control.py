"""The commands under "Step in": they change what is served or learned."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from banditflow.cli.common import (
    END_HELP,
    OPTIONS,
    START_HELP,
    ConfigPath,
    Json,
    Reason,
    command_actor,
    model_option,
    open_store,
    print_result,
)
from banditflow.steps.options import DeployArguments
from banditflow.times import parse_span

if TYPE_CHECKING:
    from banditflow.steps.deploy import DeployResult


def rollback(
    config: ConfigPath,
    to: Annotated[
        str | None, model_option("What to go back to: baseline, uniform or a model that was live.")
    ] = None,
    from_model: Annotated[
        str | None, model_option("The bad model. Models trained from it are withdrawn too.", "--from")
    ] = None,
    release: Annotated[
        bool, typer.Option("--release", help="With sticky, decide anew for units that hold its actions.")
    ] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Go back to the previous model. No later run redeploys the bad one, or any model trained from it."""
    values = {"model_id": to, "rollback_from": from_model, "release": release}
    run_deploy_step(config, as_json, action="rollback", reason=reason, **values)


def freeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Keep what is served as it is. Runs go on joining, training and judging."""
    run_deploy_step(config, as_json, action="freeze", reason=reason)


def unfreeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """End a freeze, so that runs deploy again."""
    run_deploy_step(config, as_json, action="unfreeze", reason=reason)


def exclude(
    config: ConfigPath,
    start: Annotated[str, typer.Option(help=START_HELP)],
    end: Annotated[str, typer.Option(help=END_HELP)],
    undo: Annotated[bool, typer.Option("--undo", help="Use this range again.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Leave a time range of bad data out of all later training and evaluation."""
    from banditflow.steps import deploy

    store = open_store(config)
    span = parse_span(start, end, store.experiment.timezone)
    outcome = deploy.exclude(store, span, reason, undo=undo, by=command_actor())
    print_result(as_json, {"sentence": outcome.summary()["sentence"]}, *_describe(outcome))


def run_deploy_step(config: Path, as_json: bool, **values: object) -> None:
    """Run the deploy step with these arguments, and print what it did."""
    from banditflow.steps import deploy

    store, arguments = open_store(config), DeployArguments.parse(values, OPTIONS)
    flags = {"model_id": "--to" if arguments.action == "rollback" else "--model", "rollback_from": "--from"}
    options = arguments.deploy_options(store, command_actor(), spell=lambda field: flags[field])
    outcome = deploy.run(store, options, f"command/{uuid.uuid4().hex}")
    print_result(as_json, outcome.summary(), *_describe(outcome))


def _describe(outcome: "DeployResult") -> list[str]:
    return [outcome.sentence, f"Warning: {outcome.warning}"] if outcome.warning else [outcome.sentence]
