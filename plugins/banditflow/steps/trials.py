"""A cycle of trials: plan one for each candidate, and choose the one that goes on to the gate."""

import logging
from collections.abc import Collection, Sequence
from functools import partial
from typing import ClassVar

from pydantic import BaseModel

from banditflow.backends.runner import Runner
from banditflow.backends.service import UnavailableError
from banditflow.config.experiment import trial_configs
from banditflow.config.trials import TrialConfig
from banditflow.errors import BanditflowError, ConfigError, DataError, NoRowsError, PausedError
from banditflow.jobs.spec import Plan, load_spec, save_spec
from banditflow.jobs.train.spec import TrainSpec
from banditflow.jobs.train.trial import MAX_VALIDATION_ROWS, TrialRules, Validation
from banditflow.messages.message import Message
from banditflow.monitoring.parts import with_all_parts
from banditflow.steps import train_plan, trial_states
from banditflow.steps.eligibility import why_barred
from banditflow.steps.lineage import learned_units, merge_spans, possible_duplicates, unlearned
from banditflow.steps.options import SCRATCH, TrainOptions
from banditflow.steps.outlier_search import find_outliers
from banditflow.steps.split import VALIDATION_ROWS, enough_sources
from banditflow.storage.digests import digest
from banditflow.store.ledger.records import Choice, Learned, Model, Trial
from banditflow.store.ledger.state import State
from banditflow.store.models import load_model
from banditflow.store.store import Store

log = logging.getLogger(__name__)


class TrialPlan(BaseModel):
    """What one candidate is to do in a cycle."""

    label: str
    model_id: str
    spec: str | None = None  # its path in the store; none if the model has learned this data already
    max_failures: int
    fault: str | None = None  # why it could not even be planned


class CyclePlan(Plan):
    """One cycle of trials, and the rows on which its winner is chosen."""

    prefix: ClassVar[str] = "cycle"
    incidental: ClassVar[set[str]] = {"entrants"}
    entrants: tuple[TrialPlan, ...]
    models: tuple[str, ...]
    validation: Validation


def plan(store: Store, options: TrainOptions) -> CyclePlan:
    """Plan a trial for each candidate, and record those that must run as pending."""
    settings, candidates = store.experiment.trials, _candidates(store, options)
    assert settings
    if len(candidates) > 1 and train_plan.split_of(store, options) == 1:
        raise ConfigError("split is 1, which leaves no rows to choose among trials.candidates. Lower it.")
    planned = [_plan_or_fault(store, options, candidate) for candidate in candidates]
    faults = [result for result in planned if isinstance(result, BanditflowError)]
    if len(faults) == len(planned):
        raise faults[0]
    learned = [span for model in planned if isinstance(model, TrainSpec | Model) for span in model.learned]
    validation = _validation(store, options, settings.validation, learned)
    rules = TrialRules(stop=settings.stop, checkpoints=settings.checkpoints, validation=validation)
    trials = [
        _trial_plan(store, candidate, result, rules)
        for candidate, result in zip(candidates, planned, strict=True)
    ]
    cycle = CyclePlan(entrants=trials, models=[trial.model_id for trial in trials], validation=validation)
    for candidate, trial in zip(candidates, trials, strict=True):
        if trial.spec or trial.fault:
            store.ledger.commit(partial(_pending_record, cycle.id, candidate, trial))
    return cycle


def attempt_once(store: Store, trial: TrialPlan, runner: Runner) -> None:
    """Try a trial once, as one of several in turn. A failure is recorded and logged, but not raised."""
    if trial.spec:
        log.info("Trial %s, %s:", trial.label, store.numbered(trial.model_id))
        try:
            trial_states.attempt(store, load_spec(store, TrainSpec, trial.spec), runner, max_failures=0)
        except (BanditflowError, PausedError, UnavailableError) as error:
            log.warning("%s", store.numbered(error))


def choose(store: Store, cycle: CyclePlan) -> Choice:
    """Record and return the winner: the highest estimated reward, and of equals the first."""
    finished_labels = {trial.model_id: trial.label for trial in cycle.entrants if _has_model(store, trial)}
    without_model = [
        trial_states.named_trial(store, trial.model_id)
        for trial in cycle.entrants
        if trial.model_id not in finished_labels
    ]
    if not finished_labels and all(trial.state == "terminated" for trial in without_model):
        raise NoRowsError(without_model[0].error)
    if not finished_labels:
        raise DataError(f"No trial has made a model. {' '.join(map(_why_no_model, without_model[:5]))}")
    rewards = _rewards(store, cycle.validation, finished_labels)
    state = store.ledger.state()
    winner = max(
        map(store.ledger.model, rewards),
        key=lambda model: (not why_barred(state, model), rewards[model.id] or 0),
    )
    reward, rows = rewards[winner.id], cycle.validation.rows(store)
    compared = len(rewards) > 1
    code = "only_candidate"
    if compared:
        code = "first_candidate" if reward is None else "best_candidate"
    messages = [
        Message.of(code, label=finished_labels[winner.id], candidates=len(rewards), reward=reward, rows=rows)
    ]
    if compared and (notes := cycle.validation.notes(store)):
        messages += [Message.of("in_those_rows"), *notes]
    if without_model:
        messages.append(Message.of("without_model", labels=", ".join(trial.label for trial in without_model)))
    choice = Choice(cycle=cycle.id, winner=winner.id, rewards=rewards, messages=messages)
    # Recording the winner again also makes it the newest model, which is what a command takes by default.
    chosen = winner.model_copy(
        update={"chosen_on": merge_spans([*winner.chosen_on, *cycle.validation.spans])}
    )
    store.ledger.commit(lambda state: None if list(state.models.values())[-1] == chosen else chosen)
    store.ledger.commit(lambda state: None if state.choices.get(cycle.id) == choice else choice)
    return choice


def _candidates(store: Store, options: TrainOptions) -> list[TrialConfig]:
    """Return the candidates. With a named parent, only the one that has its settings runs."""
    candidates = trial_configs(store.experiment)
    if options.parent in (None, SCRATCH):
        return candidates
    settings = store.ledger.model(options.parent or "").settings_digest
    matching = [config for config in candidates if train_plan.settings_of(store, config) == settings]
    return matching or candidates


def _plan_or_fault(
    store: Store, options: TrainOptions, candidate: TrialConfig
) -> TrainSpec | Model | BanditflowError:
    try:
        return train_plan.plan(store, options, candidate)
    except BanditflowError as fault:
        log.warning("%s: %s", candidate.label, fault)
        return fault


def _trial_plan(
    store: Store, candidate: TrialConfig, planned: TrainSpec | Model | BanditflowError, rules: TrialRules
) -> TrialPlan:
    new_plan = partial(TrialPlan, label=candidate.label, max_failures=candidate.max_failures)
    if isinstance(planned, BanditflowError):
        return new_plan(model_id=f"model-{digest([candidate.label, str(planned)])}", fault=str(planned))
    if isinstance(planned, Model):
        return new_plan(model_id=planned.id)
    spec = planned.model_copy(update={"trial": rules, "resources": candidate.resources})
    return new_plan(model_id=spec.id, spec=save_spec(store, spec))


def _rewards(store: Store, validation: Validation, models: Collection[str]) -> dict[str, float | None]:
    """Estimate the reward of each model that can be loaded here."""
    rewards, faults = {}, []
    for model_id in models:
        try:
            rewards[model_id] = validation.reward(store, load_model(store.outputs, model_id))
        except BanditflowError as fault:
            log.warning("%s", store.numbered(f"{model_id} is passed over: {fault}"))
            faults.append(fault)
    if not rewards:
        raise faults[0]
    return rewards


def _validation(store: Store, options: TrainOptions, share: float, learned: Sequence[Learned]) -> Validation:
    """Choose the validation rows: `share` of the newest test rows, less any that a candidate learned."""
    split = train_plan.split_of(store, options)
    state, sources, _ = train_plan.choose_data(store, options, store.experiment.train)
    learned_spans = merge_spans(learned)
    upper = split + (1 - split) * share  # rows up to `split` train, and those above `upper` are the gate's
    comparable = with_all_parts([source for source in sources if source.rows])
    newest = sorted(comparable, key=lambda source: source.end, reverse=True)
    test_rows = (
        source.row_range(upper, above=split)
        for source in enough_sources(newest, VALIDATION_ROWS, upper - split)
    )
    ranges = [piece for row_range in test_rows for piece in unlearned(row_range, learned_spans)]
    return Validation(
        parts=ranges,
        taught=[source.row_range(split) for source in enough_sources(newest, MAX_VALIDATION_ROWS, split)],
        cap=store.experiment.rewards.cap,
        usual=find_outliers(store, state, [source.row_range() for source in newest]).usual,
        twins=possible_duplicates(store, state, ranges, learned_spans),
        units=learned_units(store, state, ranges, learned_spans),
    )


def _pending_record(cycle: str, candidate: TrialConfig, trial: TrialPlan, state: State) -> Trial | None:
    """Return the ledger's record of a planned trial; None if it is there already."""
    resources = candidate.resources.model_dump(exclude_none=True)
    failed = {"state": "error", "error": trial.fault} if trial.fault else {}
    fields = {"cycle": cycle, "label": candidate.label, "resources": resources, **failed}
    old = state.trials.get(trial.model_id)
    settings = {"learner": candidate.learner.type, **candidate.settings}
    new = old.model_copy(update=fields) if old else Trial(id=trial.model_id, settings=settings, **fields)
    return None if new == old else new


def _has_model(store: Store, trial: TrialPlan) -> bool:
    if not trial.spec:
        return not trial.fault
    ended = trial_states.named_trial(store, trial.model_id).state == "terminated"
    return ended and bool(store.outputs.find(trial.model_id))


def _why_no_model(trial: Trial) -> str:
    if trial.state == "error":
        return f"{trial.label}: {trial.error}"
    return f"{trial.label} is {trial.state}. {trial.error or ''}".strip()
