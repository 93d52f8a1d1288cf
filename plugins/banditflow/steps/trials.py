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
from banditflow.jobs.train.trial import TrialRules
from banditflow.jobs.train.validation import MAX_ROWS, Validation
from banditflow.steps import train_plan, trial_states
from banditflow.steps.evaluate import barred
from banditflow.steps.held_out_rows import VALIDATION_ROWS
from banditflow.steps.lineage import learned_units, possible_duplicates, together, unlearned
from banditflow.steps.options import SCRATCH, TrainOptions
from banditflow.steps.outliers import survey
from banditflow.storage.digests import digest
from banditflow.store.ledger.records import Choice, Learned, Model, Trial
from banditflow.store.ledger.state import State
from banditflow.store.models import load_model
from banditflow.store.sources import Source
from banditflow.store.store import Store

log = logging.getLogger(__name__)


class TrialPlan(BaseModel):
    label: str
    model_id: str
    spec: str | None = None  # its path in the store; none if the model has learned this data already
    max_failures: int
    fault: str | None = None  # why it could not even be planned


class Study(Plan):
    prefix: ClassVar[str] = "cycle"
    incidental: ClassVar[set[str]] = {"entrants"}
    entrants: tuple[TrialPlan, ...]
    models: tuple[str, ...]
    validation: Validation


def plan(store: Store, order: TrainOptions) -> Study:
    """Each trial that is still to be run is on record afterwards, as pending."""
    settings, entering = store.experiment.trials, _entering(store, order)
    assert settings
    if len(entering) > 1 and train_plan.split_of(store, order) == 1:
        raise ConfigError("split is 1, which leaves no rows to choose among trials.candidates. Lower it.")
    planned = [_planned(store, order, contender) for contender in entering]
    faults = [each for each in planned if isinstance(each, BanditflowError)]
    if len(faults) == len(planned):
        raise faults[0]
    learned = [span for each in planned if not isinstance(each, BanditflowError) for span in each.learned]
    validation = _validation(store, order, settings.validation, learned)
    rules = TrialRules(stop=settings.stop, checkpoints=settings.checkpoints, validation=validation)
    entrants = [_entrant(store, *pair, rules) for pair in zip(entering, planned, strict=True)]
    cycle = Study(entrants=entrants, models=[each.model_id for each in entrants], validation=validation)
    for contender, entrant in zip(entering, entrants, strict=True):
        if entrant.spec or entrant.fault:
            store.ledger.commit(partial(_enrolled, cycle.id, contender, entrant))
    return cycle


def attempt_once(store: Store, entrant: TrialPlan, runner: Runner) -> None:
    """For a caller that runs the trials in turn. A failure is on record, and the others go on."""
    if entrant.spec:
        log.info("Trial %s, %s:", entrant.label, store.numbered(entrant.model_id))
        try:
            trial_states.attempt(store, load_spec(store, TrainSpec, entrant.spec), runner, max_failures=0)
        except (BanditflowError, PausedError, UnavailableError) as error:
            log.warning("%s", store.numbered(error))


def choose(store: Store, cycle: Study) -> Choice:
    """The highest estimated reward wins, and of equals the first. The gate will not see these rows."""
    finished = {each.model_id: each.label for each in cycle.entrants if _has_model(store, each)}
    others = [
        trial_states.named_trial(store, each.model_id)
        for each in cycle.entrants
        if each.model_id not in finished
    ]
    if not finished and all(trial.state == "terminated" for trial in others):
        raise NoRowsError(others[0].error)
    missing = " ".join(f"{trial.label} is {trial.state}. {trial.error or ''}".strip() for trial in others[:5])
    if not finished:
        raise DataError(f"No trial has made a model. {missing.replace(' is error. ', ': ')}")
    rewards = _rewards(store, cycle.validation, finished)
    state = store.ledger.state()
    winner = max(
        map(store.ledger.model, rewards),
        key=lambda model: (not barred(state, model), rewards[model.id] or 0),
    )
    note = cycle.validation.note(store) if len(rewards) > 1 else ""
    choice = Choice(
        cycle=cycle.id,
        winner=winner.id,
        rewards=rewards,
        sentence=_sentence(
            finished[winner.id], rewards[winner.id], len(rewards), cycle.validation.rows(store)
        )
        + (note and f" In those rows, {note}")
        + (f" Without a model: {', '.join(trial.label for trial in others)}." if others else ""),
    )
    # Recording the winner again also makes it the newest model, which is what a command takes by default.
    chosen = winner.model_copy(update={"chosen_on": together([*winner.chosen_on, *cycle.validation.spans])})
    store.ledger.commit(lambda state: None if list(state.models.values())[-1] == chosen else chosen)
    store.ledger.commit(lambda state: None if state.choices.get(cycle.id) == choice else choice)
    return choice


def _entering(store: Store, order: TrainOptions) -> list[TrialConfig]:
    """A named parent has the settings of one candidate at most, which then runs alone."""
    every = trial_configs(store.experiment)
    if order.parent in (None, SCRATCH):
        return every
    settings = store.ledger.model(order.parent or "").settings_digest
    return [each for each in every if train_plan.settings_of(store, each) == settings] or every


def _planned(
    store: Store, order: TrainOptions, contender: TrialConfig
) -> TrainSpec | Model | BanditflowError:
    try:
        return train_plan.plan(store, order, contender)
    except BanditflowError as fault:
        log.warning("%s: %s", contender.label, fault)
        return fault


def _entrant(
    store: Store, contender: TrialConfig, planned: TrainSpec | Model | BanditflowError, rules: TrialRules
) -> TrialPlan:
    entrant = partial(TrialPlan, label=contender.label, max_failures=contender.max_failures)
    if isinstance(planned, BanditflowError):
        return entrant(model_id=f"model-{digest([contender.label, str(planned)])}", fault=str(planned))
    if isinstance(planned, Model):
        return entrant(model_id=planned.id)
    spec = planned.model_copy(update={"trial": rules, "resources": contender.resources})
    return entrant(model_id=spec.id, spec=save_spec(store, spec))


def _rewards(store: Store, validation: Validation, models: Collection[str]) -> dict[str, float | None]:
    """Of each model that loads here."""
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


def _validation(store: Store, order: TrainOptions, share: float, learned: Sequence[Learned]) -> Validation:
    split = train_plan.split_of(store, order)
    state, sources, _ = train_plan.choose_data(store, order, store.experiment.train)
    top, seen = split + (1 - split) * share, together(learned)
    newest = sorted(
        (source for source in sources if source.rows), key=lambda source: source.end, reverse=True
    )
    held = (source.part(top, above=split) for source in _first(newest, VALIDATION_ROWS, top - split))
    parts = [piece for part in held for piece in unlearned(part, seen)]
    return Validation(
        parts=parts,
        taught=[source.part(split) for source in _first(newest, MAX_ROWS, split)],
        cap=store.experiment.rewards.cap,
        usual=survey(store, state, [source.part() for source in newest]).usual,
        twins=possible_duplicates(store, state, parts, seen),
        units=learned_units(store, state, parts, seen),
    )


def _first(sources: Sequence[Source], wanted: int, share: float) -> list[Source]:
    """As many sources as it takes for this share of their rows to be enough."""
    found, rows = [], 0.0
    for source in sources:
        if rows < wanted:
            found.append(source)
            rows += share * source.rows
    return found


def _enrolled(cycle: str, contender: TrialConfig, entrant: TrialPlan, state: State) -> Trial | None:
    resources = contender.resources.model_dump(exclude_none=True)
    failed = {"state": "error", "error": entrant.fault} if entrant.fault else {}
    given = {"cycle": cycle, "label": contender.label, "resources": resources, **failed}
    old = state.trials.get(entrant.model_id)
    settings = {"learner": contender.learner.type, **contender.settings}
    new = old.model_copy(update=given) if old else Trial(id=entrant.model_id, settings=settings, **given)
    return None if new == old else new


def _has_model(store: Store, entrant: TrialPlan) -> bool:
    if not entrant.spec:
        return not entrant.fault
    ended = trial_states.named_trial(store, entrant.model_id).state == "terminated"
    return ended and bool(store.outputs.find(entrant.model_id))


def _sentence(label: str, reward: float | None, finished: int, rows: int) -> str:
    if finished == 1:
        return f"{label} is the only candidate with a model."
    if reward is None:
        return (
            f"{label} wins as the first of {finished}, since there are no held-out rows to compare them on."
        )
    return f"{label} is the best of {finished}, with an estimated reward of {reward:.4g} on {rows:,} rows."
