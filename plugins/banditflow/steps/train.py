"""The train step: one model, or each trial in turn and then the winner."""

import logging
from functools import cache, partial
from typing import Any, cast

from banditflow.backends.runner import Runner
from banditflow.errors import DataError
from banditflow.formatting import truncated_list
from banditflow.jobs.spec import load_spec
from banditflow.jobs.train.spec import TrainResult, TrainSpec
from banditflow.steps import train_plan, trial_states, trials
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger.records import ELSEWHERE, LOGS, Learned, Model
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.times import show_time

log = logging.getLogger(__name__)


def run(store: Store, options: TrainOptions, runner: Runner | None = None) -> Model:
    """Train, and return the model. If nothing is new, that is the model that has learned it all."""
    runner = runner or Runner(store)
    if not store.experiment.trials:
        return _report(store, _train_without_trials(store, options, runner), runner)
    cycle = plan_trials(store, options, runner)
    for trial in runner.resumable(cycle.entrants):
        trials.attempt_once(store, trial, runner)
    return pick_winner(store, cycle, runner)


def plan_trials(store: Store, options: TrainOptions, runner: Runner) -> trials.CyclePlan:
    """Plan a cycle of trials. A task's retry gets the same cycle."""
    [cycle] = runner.plan_once(trials.CyclePlan, lambda: [trials.plan(store, options)])
    return cycle


def run_trial(store: Store, planned: dict[str, Any], runner: Runner) -> str | None:
    """Try a trial once, in a task of its own. Return its model's id, or None if it had no rows."""
    trial = trials.TrialPlan.model_validate(planned)
    if trial.fault:
        raise DataError(trial.fault)
    if not trial.spec:
        runner.log("There is nothing new to learn.")
        return trial.model_id
    model = trial_states.attempt(store, load_spec(store, TrainSpec, trial.spec), runner, trial.max_failures)
    runner.log(describe(model) if model else "No new row falls into the training split.")
    return model.id if model else None


def pick_winner(store: Store, cycle: trials.CyclePlan | str, runner: Runner) -> Model:
    """Choose and return the best model of a cycle, which may be given by its path in the store."""
    cycle = load_spec(store, trials.CyclePlan, cycle) if isinstance(cycle, str) else cycle
    choice = trials.choose(store, cycle)
    for trial in cycle.entrants:
        if (reward := choice.rewards.get(trial.model_id)) is not None:
            log.info("%s, %s: estimated reward %.4g", trial.label, store.numbered(trial.model_id), reward)
    runner.log(choice.sentence)
    return _report(store, store.ledger.model(choice.winner), runner)


def summarise(model: Model) -> dict[str, Any]:
    """Return the step's result, for XCom and `--json`."""
    return {"model_id": model.id, "parent": model.parent, "rows": model.rows}


def describe(model: Model) -> str:
    """Say what a model learned, and from which parent."""
    ranges = truncated_list([_describe_learned(learned) for learned in reversed(model.learned)])
    origin = f"after {model.parent}" if model.parent else "from scratch"
    rebuilt = f" It was rebuilt because {model.rebuilt_because}." if model.rebuilt_because else ""
    return f"{model.id} ({model.learner}) learned {model.rows:,} rows, {origin}. It covers {ranges}.{rebuilt}"


def _describe_learned(learned: Learned) -> str:
    if learned.dataset == ELSEWHERE:
        return f"what it learned elsewhere before {show_time(learned.end)}"
    share = f"{100 * learned.split:g}% of " if learned.split < 1 else ""
    return f"{share}{learned.span if learned.dataset == LOGS else learned.dataset}"


def notes(manifest: Manifest) -> tuple[str, ...]:
    """Return the warnings of a model's training, such as rewards that were clipped or rows left out."""
    return TrainResult.model_validate(manifest.result).notes


def readings(manifest: Manifest) -> tuple[str, ...]:
    """Return the lines that say how a model reads its features."""
    return TrainResult.model_validate(manifest.result).readings


def _train_without_trials(store: Store, options: TrainOptions, runner: Runner) -> Model:
    plan = cache(partial(train_plan.plan, store, options))  # a spec, or the model that has learned it all

    def specs_to_run() -> list[TrainSpec]:
        planned = plan()
        return [planned] if isinstance(planned, TrainSpec) else []

    if specs := runner.plan_once(TrainSpec, specs_to_run):
        return train_plan.record(store, specs[0], runner.run(specs[0]))
    log.info("There is nothing new to learn.")
    return cast(Model, plan())


def _report(store: Store, model: Model, runner: Runner) -> Model:
    runner.on_recorded([model])
    runner.log(describe(model))
    for reading in readings(store.outputs.get(model.id)):
        runner.log(reading)
    return model
