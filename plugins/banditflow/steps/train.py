"""Train as the experiment says: one model, or each trial in turn and then the winner."""

import logging
from functools import cache, partial
from typing import Any, cast

from banditflow.backends.local import LocalRunner
from banditflow.backends.runner import Runner
from banditflow.errors import DataError
from banditflow.jobs.spec import load_spec
from banditflow.jobs.train.spec import TrainResult, TrainSpec
from banditflow.steps import train_plan, trial_states, trials
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger.records import ELSEWHERE, LOGS, Model
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.times import show_time

log = logging.getLogger(__name__)


def run(store: Store, order: TrainOptions, runner: Runner | None = None) -> Model:
    runner = runner or LocalRunner(store)
    if not store.experiment.trials:
        return _reported(store, _alone(store, order, runner), runner)
    cycle = plan_trials(store, order, runner)
    for entrant in runner.in_turn(cycle.entrants):
        trials.attempt_once(store, entrant, runner)
    return pick_winner(store, cycle, runner)


def plan_trials(store: Store, order: TrainOptions, runner: Runner) -> trials.Study:
    [cycle] = runner.plan_once(trials.Study, lambda: [trials.plan(store, order)])
    return cycle


def run_trial(store: Store, given: dict[str, Any], runner: Runner) -> str | None:
    """One try of an entrant that has a task to itself. Gives its model's id, if it had rows to learn."""
    entrant = trials.TrialPlan.model_validate(given)
    if entrant.fault:
        raise DataError(entrant.fault)
    if not entrant.spec:
        runner.log("There is nothing new to learn.")
        return entrant.model_id
    model = trial_states.attempt(
        store, load_spec(store, TrainSpec, entrant.spec), runner, entrant.max_failures
    )
    runner.log(describe(model) if model else "No new row falls into the training split.")
    return model.id if model else None


def pick_winner(store: Store, cycle: trials.Study | str, runner: Runner) -> Model:
    """Of a cycle, or the one that is stored at this path."""
    cycle = load_spec(store, trials.Study, cycle) if isinstance(cycle, str) else cycle
    choice = trials.choose(store, cycle)
    for entrant in cycle.entrants:
        if (reward := choice.rewards.get(entrant.model_id)) is not None:
            log.info("%s, %s: estimated reward %.4g", entrant.label, store.numbered(entrant.model_id), reward)
    runner.log(choice.sentence)
    return _reported(store, store.ledger.model(choice.winner), runner)


def summarise(model: Model) -> dict[str, Any]:
    return {"model_id": model.id, "parent": model.parent, "rows": model.rows}


def describe(model: Model) -> str:
    ranges = "; ".join(
        f"{span.span if span.dataset == LOGS else span.dataset} at split {span.split:g}"
        if span.dataset != ELSEWHERE
        else f"what it was taught elsewhere before {show_time(span.end)}"
        for span in model.learned[-3:]
    )
    earlier = f", and {len(model.learned) - 3} earlier ranges" if len(model.learned) > 3 else ""
    origin = f"after {model.parent}" if model.parent else "from scratch"
    rebuilt = f" It was rebuilt because {model.rebuilt_because}." if model.rebuilt_because else ""
    return (
        f"{model.id} ({model.learner}) learned {model.rows:,} rows, {origin}. "
        f"It covers {ranges}{earlier}.{rebuilt}"
    )


def notes(manifest: Manifest) -> tuple[str, ...]:
    """What a model's training tamed or left out."""
    return TrainResult.model_validate(manifest.result).notes


def readings(manifest: Manifest) -> tuple[str, ...]:
    return TrainResult.model_validate(manifest.result).readings


def _alone(store: Store, order: TrainOptions, runner: Runner) -> Model:
    planned = cache(partial(train_plan.plan, store, order))
    for spec in runner.plan_once(
        TrainSpec, lambda: [each for each in [planned()] if isinstance(each, TrainSpec)]
    ):
        return train_plan.record(store, spec, runner.run(spec))
    log.info("There is nothing new to learn.")
    return cast(Model, planned())


def _reported(store: Store, model: Model, runner: Runner) -> Model:
    runner.on_recorded([model])
    runner.log(describe(model))
    for reading in readings(store.outputs.get(model.id)):
        runner.log(reading)
    return model
