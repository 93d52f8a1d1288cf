"""Commands about trials and models."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from banditflow.cli.common import Commands, ConfigPath, Json, answer, open_store, table
from banditflow.errors import ConfigError
from banditflow.settings import parse_location
from banditflow.times import show_time


def _trial_option(meaning: str) -> Any:
    return typer.Option(metavar="TRIAL", help=f"{meaning} Give its id, or its label for the newest.")


def trials(
    config: ConfigPath,
    cycles: Annotated[int, typer.Option(min=1, help="How many of the latest cycles to list.")] = 2,
    show: Annotated[str | None, _trial_option("One trial's iterations, checkpoints and tracebacks.")] = None,
    pause: Annotated[str | None, _trial_option("Stop a trial, and keep its checkpoints.")] = None,
    resume: Annotated[str | None, _trial_option("Let a paused trial go on.")] = None,
    as_json: Json = False,
) -> None:
    """List the trials of the latest cycles; or show, pause or resume one."""
    from banditflow.steps import trials as step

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


def export(
    config: ConfigPath,
    model: Annotated[str | None, typer.Option(metavar="ID", help="By default, the live model.")] = None,
    output: Annotated[str | None, typer.Option(help="On disk or in S3. By default, ID.tar.gz here.")] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a standalone archive, with its learner's own files."""
    from banditflow.store.export import export as write

    store = open_store(config)
    serving = store.ledger.state().serving
    if not model and serving.live not in serving.models:
        raise ConfigError(
            f"{store.experiment.name} serves {serving}, which is no model. Name one with --model."
        )
    found = store.ledger.model(model or serving.live or "")
    target = store.locate(parse_location(output or f"{found.id}.tar.gz", Path.cwd(), "--output"))
    files = write(store, found, target)
    content = {"model_id": found.id, "archive": str(target), "files": files}
    answer(as_json, content, f"Wrote {found.id} to {target}: {', '.join(files)}.")


def _cycles(listed: list[dict[str, Any]], sentences: dict[str, str]) -> Iterator[RenderableType]:
    for cycle, members in groupby(listed, key=lambda trial: trial["cycle"]):
        own = list(members)
        rows = [
            (
                f"{trial['label']}\n{trial['id']}",
                trial["state"] + "\nwinner" * trial["winner"],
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
        yield f"{kind} at {show_time(incident['at'])} UTC:\n{incident['traceback']}"


def _figure(value: float | None, digits: int = 5) -> str:
    return "" if value is None else f"{value:.{digits}g}"


COMMANDS: Commands = [trials, export]
