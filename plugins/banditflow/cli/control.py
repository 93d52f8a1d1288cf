"""The commands under "Step in": they change what is served or learned."""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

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
    values: dict[str, Any] = {"model_id": to, "rollback_from": from_model, "release": release}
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
    run_deploy_step(
        config, as_json, start=start, end=end, action="include" if undo else "exclude", reason=reason
    )


def run_deploy_step(
    config: Path, as_json: bool, start: str | None = None, end: str | None = None, **values: object
) -> None:
    """Run the deploy step with these arguments, and print what it did. The times are an exclusion's."""
    from banditflow.steps import deploy

    store, arguments = open_store(config), DeployArguments.parse(values, OPTIONS)
    flags = {"model_id": "--to" if arguments.action == "rollback" else "--model", "rollback_from": "--from"}
    options = arguments.deploy_options(store, command_actor(), spell=lambda field: flags[field])
    span = parse_span(start, end, store.experiment.timezone)
    outcome = deploy.run(store, replace(options, span=span), f"command/{uuid.uuid4().hex}")
    warning = [f"Warning: {outcome.warning}"] if outcome.warning else []
    print_result(as_json, outcome.summary(), outcome.sentence, *warning)
