"""The steps of the loop, one command each."""

import logging
from pathlib import Path
from typing import Annotated, get_args

import typer

from banditflow.cli.common import (
    TIME_HELP,
    Commands,
    ConfigPath,
    Json,
    Reason,
    answer,
    open_store,
    request_owner,
    table,
)
from banditflow.errors import ConfigError
from banditflow.experiment import last_closed_window, windows_of
from banditflow.settings import Check, parse_checks, parse_location
from banditflow.times import parse_span, show_time

Start = Annotated[str | None, typer.Option(help=TIME_HELP)]
End = Annotated[str | None, typer.Option(help="The first instant left out.")]
ModelId = Annotated[str | None, typer.Option(metavar="ID", help="By default, the newest model.")]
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
    from banditflow.steps import join as step

    store, ignored = open_store(config), parse_checks(ignore_checks or (), "--ignore-check")
    closed = last_closed_window(store.experiment, store.clock())
    if start or end:
        given = [rewards_location] if rewards_location else []
        places = [store.name_of(parse_location(each, Path.cwd(), "--rewards-location")) for each in given]
        span = parse_span(start, end or closed.end)
        specs = step.plan_range(store, span, by_window=not start, rewards_from=places, ignore_checks=ignored)
    elif rewards_location:
        raise ConfigError("--rewards-location needs --start, to say which decisions they belong to.")
    else:
        specs = step.plan_catch_up(store, closed, ignore_checks=ignored)
    joins = step.run(store, specs)
    summary, logs = step.summarise(joins), ", ".join(str(store.locate(name)) for name in store.decision_logs)
    still_open = windows_of(store.experiment).around(closed.end)
    nothing = (
        f"No decisions of this time were found in {logs}. The window {still_open} is still open, "
        f"until {show_time(still_open.end + store.experiment.rewards.delay)} UTC."
    )
    answer(as_json, summary, *map(str, joins), *([] if summary["rows"] else [nothing]))


def train(
    config: ConfigPath,
    start: Start = None,
    end: End = None,
    split: Annotated[float | None, typer.Option(help="The share of rows to train on.")] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="ID", help="By default, the newest that fits.")
    ] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Train without a parent.")] = False,
    train_on: Annotated[
        list[str] | None, typer.Option(help="A join's id, or a place with joined Parquet files.")
    ] = None,
    ignore_checks: Ignore = None,
    as_json: Json = False,
) -> None:
    """Train a model on the joined windows; with trials, each candidate in turn."""
    from banditflow.steps import cycles
    from banditflow.steps import train as step

    if parent and from_scratch:
        raise ConfigError("Choose either --parent or --from-scratch.")
    request = step.Request(
        span=parse_span(start, end),
        split=split,
        parent=step.SCRATCH if from_scratch else parent,
        data=[
            name if name.startswith("join-") else parse_location(name, Path.cwd(), "--train-on")
            for name in train_on or ()
        ],
        ignore_checks=parse_checks(ignore_checks or (), "--ignore-check"),
    )
    logging.getLogger("banditflow").setLevel(logging.INFO)
    store = open_store(config)
    model, choice = cycles.run(store, request)
    summary = step.summarise(model) | {"notes": step.notes(store.outputs.get(model.id))}
    answer(as_json, summary, *([choice.sentence] if choice else []), step.describe(model))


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

    store = open_store(config)
    evaluation = step.run(store, model, asked_for=bool(model), against_logs=against_logs)
    manifest = store.outputs.get(evaluation.id)
    details = {"candidate": manifest.result["candidate"], "canary": manifest.result["canary"]}
    proposal = [f"`banditflow deploy` would serve {evaluation.proposal}."] if evaluation.proposal else []
    answer(
        as_json, step.summarise(evaluation) | details, *step.figures(manifest), evaluation.sentence, *proposal
    )


def deploy(
    config: ConfigPath,
    model: ModelId = None,
    force: Annotated[bool, typer.Option("--force", help="Serve it whatever the evidence says.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Serve a model, or give it a canary, as far as the evidence allows."""
    from banditflow.steps import deploy as step

    store, owner = open_store(config), request_owner()
    if force:
        outcome = step.force(store, model, reason, owner)
    else:
        outcome = step.apply(store, step.evaluation_for(store, None, model, owner), owner)
    answer(as_json, outcome.summary(), outcome.sentence)


def estimate(
    file: Annotated[
        Path,
        typer.Argument(help="CSV: action (from 1), action_prob, reward, target_prob_N, predicted_reward_N."),
    ],
    as_json: Json = False,
) -> None:
    """Estimate a policy's reward from a logged bandit in a file."""
    from banditflow.evaluation import estimators
    from banditflow.importers.estimates import read_logged

    logged, target = read_logged(file)
    estimates = estimators.estimate(logged, target)
    rows = [
        (name.upper(), f"{each.value:.4f}", f"{each.low:.4f} to {each.high:.4f}")
        for name, each in estimates.items()
    ]
    answer(as_json, {**estimates, "rows": len(logged)}, table(["Estimator", "Reward", "95% interval"], rows))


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


COMMANDS: Commands = [join, train, evaluate, deploy, report, estimate]
