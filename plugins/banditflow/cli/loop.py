"""The steps of the loop, one command each, and its trials."""

import logging
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import RenderableType

from banditflow.cli.common import (
    TIME_HELP,
    ConfigPath,
    Json,
    Reason,
    answer,
    change,
    local_runner,
    model_option,
    open_store,
    table,
)
from banditflow.config.experiment import last_closed_window, windows_of
from banditflow.config.health import Check, parse_checks
from banditflow.config.section import parse_location
from banditflow.errors import ConfigError
from banditflow.steps.options import SCRATCH, DeployOptions, JoinOptions, TrainOptions, parse_range
from banditflow.times import show_time

Start = Annotated[str | None, typer.Option(help=TIME_HELP)]
End = Annotated[str | None, typer.Option(help="The first instant left out.")]
ModelId = Annotated[str | None, model_option("By default, the newest model.")]
Ignore = Annotated[
    list[str] | None,
    typer.Option("--ignore-check", help=f"Go on although this fails: {', '.join(get_args(Check))}."),
]


def join(
    config: ConfigPath,
    start: Start = None,
    end: End = None,
    rewards_location: Annotated[str | None, typer.Option(help="Read rewards from here instead.")] = None,
    ignore_checks: Ignore = None,
    as_json: Json = False,
) -> None:
    """Join decisions to their rewards: a range of time, or every closed window that is missing."""
    from banditflow.monitoring.infrastructure import lost_entries
    from banditflow.steps import join as step

    store, runner = local_runner(config)
    if rewards_location and not (start or end):
        raise ConfigError("--rewards-location needs --start, to say which decisions they belong to.")
    closed, given = last_closed_window(store.experiment, store.clock()), filter(None, [rewards_location])
    order = JoinOptions(
        parse_range(store.experiment, start, end, store.clock(), closed.end) if start or end else closed,
        catch_up=not (start or end),
        by_window=not start,
        rewards_from=[
            store.name_of(parse_location(each, Path.cwd(), "--rewards-location")) for each in given
        ],
        ignore_checks=parse_checks(ignore_checks or (), "--ignore-check"),
    )
    summary = step.summarise(step.run(store, order, runner))
    lost_entries(store, store.ledger.state())  # so that this machine will know if the store goes
    still_open = windows_of(store.experiment).around(closed.end)
    nothing = (
        f"No decisions of this time were found in {store.logs.of_decisions}. The window {still_open} is "
        f"still open, until {show_time(still_open.end + store.experiment.rewards.delay)}."
    )
    answer(as_json, summary, *runner.said, *([] if summary["rows"] else [nothing]))


def train(
    config: ConfigPath,
    start: Start = None,
    end: End = None,
    split: Annotated[
        float | None, typer.Option(help="The share of rows to train on, in every window.")
    ] = None,
    parent: Annotated[str | None, model_option("By default, the newest model that fits.")] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Train without a parent.")] = False,
    train_on: Annotated[
        list[str] | None, typer.Option(help="A join's id, or a place with joined Parquet files.")
    ] = None,
    ignore_checks: Ignore = None,
    as_json: Json = False,
) -> None:
    """Train a model on the joined windows; with trials, each candidate in turn."""
    from banditflow.steps import train as step

    if parent and from_scratch:
        raise ConfigError("Choose either --parent or --from-scratch.")
    store, runner = local_runner(config)
    order = TrainOptions(
        span=parse_range(store.experiment, start, end, store.clock()),
        split=split,
        parent=SCRATCH if from_scratch else store.ledger.id_of(parent, "--parent", [SCRATCH]),
        data=[
            name if name.startswith("join-") else parse_location(name, Path.cwd(), "--train-on")
            for name in train_on or ()
        ],
        ignore_checks=parse_checks(ignore_checks or (), "--ignore-check"),
    )
    logging.getLogger("banditflow").setLevel(logging.INFO)
    model = step.run(store, order, runner)
    manifest = store.outputs.get(model.id)
    summary = step.summarise(model) | {"notes": step.notes(manifest), "readings": step.readings(manifest)}
    answer(as_json, summary, *runner.said)


def evaluate(
    config: ConfigPath,
    model: ModelId = None,
    against_logs: Annotated[
        bool, typer.Option("--against-logs", help="Judge against whatever made the logged decisions.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Judge a model against the live one. Nothing served changes."""
    from banditflow.steps import evaluate as step

    store, runner = local_runner(config)
    model = store.ledger.id_of(model, "--model")
    evaluation = step.run(store, model, runner, asked_for=bool(model), against_logs=against_logs)
    manifest = store.outputs.get(evaluation.id)
    details = {"candidate": manifest.result["candidate"], "canary": manifest.result["canary"]}
    proposal = [f"`banditflow deploy` would serve {evaluation.proposal}."] if evaluation.proposal else []
    answer(as_json, step.summarise(evaluation) | details, *runner.said, *proposal)


def deploy(
    config: ConfigPath,
    model: ModelId = None,
    force: Annotated[bool, typer.Option("--force", help="Serve it whatever the evidence says.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Serve a model, or give it a canary, as far as the evidence allows."""
    model = (store := open_store(config)).ledger.id_of(model, "--model")
    change(store, DeployOptions(reason=reason, model_id=model, force=force), as_json)


def _trial_option(meaning: str) -> Any:
    return typer.Option(
        metavar="TRIAL", help=f"{meaning} Give its number or id, or its label for the newest."
    )


def trials(
    config: ConfigPath,
    cycles: Annotated[int, typer.Option(min=1, help="How many of the latest cycles to list.")] = 2,
    show: Annotated[str | None, _trial_option("One trial's iterations, checkpoints and tracebacks.")] = None,
    pause: Annotated[str | None, _trial_option("Stop a trial, and keep its checkpoints.")] = None,
    resume: Annotated[str | None, _trial_option("Let a paused trial go on.")] = None,
    as_json: Json = False,
) -> None:
    """List the trials of the latest cycles; or show, pause or resume one."""
    from banditflow.steps import trial_states as step

    store = open_store(config)
    if sum(map(bool, (show, pause, resume))) > 1:
        raise ConfigError("Choose one of --show, --pause and --resume.")
    if named := pause or resume:
        trial = step.set_paused(store, named, bool(pause))
        following = (
            "Its DAG run waits for it."
            if pause
            else "Its DAG run, or the next `banditflow train`, goes on with it."
        )
        answer(
            as_json, step.details(store, trial), f"{trial.label} ({trial.id}) is {trial.state}. {following}"
        )
    elif show:
        found = step.details(store, step.named_trial(store, show))
        answer(as_json, found, *_one_trial(found))
    else:
        state = store.ledger.state()
        listed = step.latest(store, state, cycles)
        nothing = (
            "No trial has been planned yet."
            if store.experiment.trials
            else f"{config} has no section `trials`."
        )
        said = {cycle: choice.sentence for cycle, choice in state.choices.items()}
        answer(as_json, {"trials": listed}, *(_cycles(listed, said) if listed else [nothing]))


def _cycles(listed: list[dict[str, Any]], sentences: dict[str, str]) -> Iterator[RenderableType]:
    for cycle, members in groupby(listed, key=lambda trial: trial["cycle"]):
        own = list(members)
        rows = [
            (
                f"{trial['id']} {trial['label']}",
                trial["state"] + ", winner" * trial["winner"],
                trial["iterations"],
                *(
                    _figure(trial["metrics"].get("reward", {}).get(kind), 3)
                    for kind in ("last", "best", "mean")
                ),
                trial["failures"],
            )
            for trial in own
        ]
        yield table(("Trial", "State", "Iter.", "Reward", "Best", "Mean", "Fails"), rows, cycle)
        yield from (f"{trial['label']}: {trial['error']}" for trial in own if trial["state"] == "error")
        yield f"{sentences.get(cycle, 'No winner has been picked.')}\n"


def _one_trial(trial: dict[str, Any]) -> Iterator[RenderableType]:
    yield f"{trial['label']} ({trial['id']}) is {trial['state']}{', and won its cycle' * trial['winner']}."
    yield "Settings: " + ", ".join(
        f"{key}={value}" for key, value in (trial["settings"] | trial["resources"]).items()
    )
    if trial["stopped_because"]:
        yield f"It stopped because {trial['stopped_because']}. Its model is iteration {trial['kept']}."
    yield f"Checkpoints of iterations: {', '.join(map(str, trial['checkpoints'])) or 'none'}"
    if names := list(trial["metrics"]):
        rows = [
            (each["iteration"], *(_figure(each.get(name)) for name in names)) for each in trial["history"]
        ]
        rows += [
            (kind, *(_figure(trial["metrics"][name][kind]) for name in names)) for kind in ("best", "mean")
        ]
        yield table(("Iteration", *names), rows)
    for incident in trial["incidents"]:
        kind = "Failure" if incident["counted"] else "Interruption"
        yield f"{kind} at {show_time(incident['at'])}:\n{incident['traceback']}"


def _figure(value: float | None, digits: int = 5) -> str:
    return "" if value is None else f"{value:.{digits}g}"
