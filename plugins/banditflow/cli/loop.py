"""The commands under "Learn": one for each step of the loop, and one for its trials."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import RenderableType

from banditflow.cli.common import (
    OPTIONS,
    ConfigPath,
    End,
    Json,
    Reason,
    Start,
    flag,
    local_runner,
    model_option,
    open_store,
    print_result,
    table,
)
from banditflow.cli.control import run_deploy_step
from banditflow.config.experiment import last_closed_window
from banditflow.config.health import Check
from banditflow.errors import ConfigError
from banditflow.formatting import format_number
from banditflow.steps.options import JoinArguments, TrainArguments
from banditflow.times import show_time

ModelId = Annotated[str | None, model_option("The candidate; by default, the newest model.")]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore-check", help=f"Continue although this health check fails: {', '.join(get_args(Check))}."
    ),
]


def join(
    config: ConfigPath,
    start: Start = None,
    end: End = None,
    rewards_location: Annotated[
        str | None, typer.Option(help="Read rewards from this folder or bucket prefix instead.")
    ] = None,
    ignore_checks: Ignore = None,
    as_json: Json = False,
) -> None:
    """Join decisions to their rewards: a range of time, or every closed window that is missing."""
    from banditflow.steps import join as step
    from banditflow.store.machine import KnownStore

    store, runner = local_runner(config)
    if rewards_location and not (start or end):
        raise ConfigError("--rewards-location needs --start, to say which decisions they belong to.")
    values = {
        "start": start,
        "end": end,
        "rewards_location": rewards_location,
        "ignore_checks": ignore_checks,
    }
    closed = last_closed_window(store.experiment, store.clock())
    options = JoinArguments.from_text(values, OPTIONS).join_options(store, Path.cwd(), closed, spell=flag)
    summary = step.summarise(step.run(store, replace(options, by_window=not start), runner))
    KnownStore(store).checked_state()  # remembers the store, so that this machine notices if it disappears
    if not summary["rows"]:
        runner.log(step.describe_empty(store, options.span))
    print_result(as_json, summary, *runner.messages)


def train(
    config: ConfigPath,
    start: Start = None,
    end: End = None,
    split: Annotated[
        float | None, typer.Option(help="The share of rows to train on, in every window.")
    ] = None,
    parent: Annotated[
        str | None, model_option("The model to continue; by default, the newest that fits.")
    ] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Train without a parent.")] = False,
    train_on: Annotated[
        list[str] | None,
        typer.Option(help="Train only on this join's id, or this folder of joined Parquet files."),
    ] = None,
    ignore_checks: Ignore = None,
    as_json: Json = False,
) -> None:
    """Train a model on the joined windows; with trials, each candidate in turn."""
    from banditflow.steps import train as step

    values = {
        "start": start,
        "end": end,
        "split": split,
        "train_on": train_on,
        "ignore_checks": ignore_checks,
        "parent": parent,
        "from_scratch": from_scratch,
    }
    arguments = TrainArguments.from_text(values, OPTIONS)
    store, runner = local_runner(config)
    options = arguments.train_options(store, Path.cwd(), spell=flag)
    logging.getLogger("banditflow").setLevel(logging.INFO)
    model = step.run(store, options, runner)
    manifest = store.outputs.get(model.id)
    summary = step.summarise(model) | {"notes": step.notes(manifest), "readings": step.readings(manifest)}
    print_result(as_json, summary, *runner.messages)


def evaluate(
    config: ConfigPath,
    model: ModelId = None,
    against_logs: Annotated[
        bool, typer.Option("--against-logs", help="Judge against the policy that made the logs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Judge a model against the live one, without deploying it."""
    from banditflow.steps import evaluate as step

    store, runner = local_runner(config)
    model = store.ledger.id_of(model, "--model")
    evaluation = step.run(store, model, runner, asked_for=bool(model), against_logs=against_logs)
    manifest = store.outputs.get(evaluation.id)
    details = {"candidate": manifest.result["candidate"], "canary": manifest.result["canary"]}
    proposal = [f"`banditflow deploy` would serve {evaluation.proposal}."] if evaluation.proposal else []
    print_result(as_json, step.summarise(evaluation) | details, *runner.messages, *proposal)


def deploy(
    config: ConfigPath,
    model: ModelId = None,
    force: Annotated[bool, typer.Option("--force", help="Serve it whatever the evidence says.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Serve a model, or give it a canary, as far as the evidence allows."""
    run_deploy_step(config, as_json, reason=reason, model_id=model, force=force)


def _trial_option(meaning: str) -> Any:
    return typer.Option(
        metavar="TRIAL", help=f"{meaning} Give its number, its id, or a label for its newest."
    )


def trials(
    config: ConfigPath,
    cycles: Annotated[int, typer.Option(min=1, help="How many of the latest cycles to list.")] = 2,
    show: Annotated[str | None, _trial_option("Show a trial's iterations, checkpoints and errors.")] = None,
    pause: Annotated[str | None, _trial_option("Stop a trial, and keep its checkpoints.")] = None,
    resume: Annotated[str | None, _trial_option("Let a paused trial go on.")] = None,
    as_json: Json = False,
) -> None:
    """List the trials of the latest cycles; or show, pause or resume one."""
    from banditflow.steps import trial_states as step

    store = open_store(config)
    if sum(map(bool, (show, pause, resume))) > 1:
        raise ConfigError("Choose one of --show, --pause and --resume.")
    if name := pause or resume:
        trial = step.set_paused(store, name, paused=bool(pause))
        next_step = " waits for it" if pause else ", or the next `banditflow train`, goes on with it"
        line = f"{trial.label} ({trial.id}) is {trial.state}. Its DAG run{next_step}."
        print_result(as_json, step.details(store, trial), line)
    elif show:
        details = step.details(store, step.named_trial(store, show))
        print_result(as_json, details, *_render_trial(details))
    else:
        state = store.ledger.state()
        latest = step.latest(store, state, cycles)
        if latest:
            sentences = {cycle: choice.sentence for cycle, choice in state.choices.items()}
            parts = list(_render_cycles(latest, sentences))
        elif store.experiment.trials:
            parts = ["No trial has been planned yet."]
        else:
            parts = [f"{config} has no section `trials`."]
        print_result(as_json, {"trials": latest}, *parts)


def _render_cycles(latest: list[dict[str, Any]], sentences: dict[str, str]) -> Iterator[RenderableType]:
    for cycle, members in groupby(latest, key=lambda trial: trial["cycle"]):
        cycle_trials = list(members)
        rows = [
            (
                f"{trial['id']} {trial['label']}",
                f"{trial['state']}, winner" if trial["winner"] else trial["state"],
                trial["iterations"],
                *(
                    _format_metric(trial["metrics"].get("reward", {}).get(kind), digits=3)
                    for kind in ("last", "best", "mean")
                ),
                trial["failures"],
            )
            for trial in cycle_trials
        ]
        yield cycle
        yield table(("Trial", "State", "Iter.", "Reward", "Best", "Mean", "Fails"), rows)
        yield from (
            f"{trial['label']}: {trial['error']}" for trial in cycle_trials if trial["state"] == "error"
        )
        yield f"{sentences.get(cycle, 'No winner has been picked.')}\n"


def _render_trial(trial: dict[str, Any]) -> Iterator[RenderableType]:
    won = ", and won its cycle" if trial["winner"] else ""
    yield f"{trial['label']} ({trial['id']}) is {trial['state']}{won}."
    yield "Settings: " + ", ".join(
        f"{key}={value}" for key, value in (trial["settings"] | trial["resources"]).items()
    )
    if trial["stopped_because"]:
        yield f"It stopped because {trial['stopped_because']}. Its model is iteration {trial['kept']}."
    yield f"Checkpoints of iterations: {', '.join(map(str, trial['checkpoints'])) or 'none'}"
    if names := list(trial["metrics"]):
        rows = [
            (metrics["iteration"], *(_format_metric(metrics.get(name)) for name in names))
            for metrics in trial["history"]
        ]
        rows += [
            (kind, *(_format_metric(trial["metrics"][name][kind]) for name in names))
            for kind in ("best", "mean")
        ]
        yield table(("Iteration", *names), rows)
    for incident in trial["incidents"]:
        kind = "Failure" if incident["counted"] else "Interruption"
        yield f"{kind} at {show_time(incident['at'])}:\n{incident['traceback']}"


def _format_metric(value: float | None, digits: int = 5) -> str:
    return "" if value is None else format_number(value, digits=digits)
