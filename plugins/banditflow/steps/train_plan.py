"""Choose a model's data and parent, and record the model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from banditflow.config.experiment import trial_configs
from banditflow.config.learner import TrainConfig
from banditflow.config.trials import TrialConfig
from banditflow.errors import ConfigError, HealthError, NoRowsError
from banditflow.evaluation.gate import Override
from banditflow.evaluation.messages import repeats
from banditflow.jobs.train.spec import Inheritance, TrainResult, TrainSpec, settings_digest
from banditflow.jobs.train.trial import TrialRules
from banditflow.learners.policy import learner_class
from banditflow.learners.source import source_digests
from banditflow.monitoring.change_detection import since_the_change
from banditflow.retention import erase
from banditflow.steps.held_out_rows import held_out
from banditflow.steps.lineage import possible_duplicates, taught_range, together, unlearned
from banditflow.steps.options import SCRATCH, TrainOptions
from banditflow.steps.outliers import RewardSurvey, survey
from banditflow.steps.refits import Recipe, basis_of
from banditflow.storage.digests import digest
from banditflow.store.ledger.records import ELSEWHERE, LOGS, Learned, Model
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from banditflow.store.sources import Source, joined_sources, named_sources, source_of_import
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH

log = logging.getLogger(__name__)
_Pieces = Sequence[tuple[Source, RowRange]]


def plan(store: Store, order: TrainOptions, contender: TrialConfig | None = None) -> TrainSpec | Model:
    """A spec, or the model that has learned all of this data already."""
    experiment, split = store.experiment, split_of(store, order)
    contender = contender or TrialConfig(learner=experiment.learner, training=experiment.train)
    state, sources, allowed = choose_data(store, order, contender.training)
    if erase.finish(store, state):
        return plan(store, order, contender)
    if not sources:
        within = "" if order.span == ALL_TIME else f" for {order.span}"
        raise NoRowsError(f"There is no healthy joined data{within} to train on. Join or import some first.")
    fed = [source for source in sources if source.dataset not in state.imports] or sources
    if not any(source.matched for source in fed) and "match_rate" not in order.ignore_checks:
        raise HealthError(
            "The reward feed looks dead: 0 of "
            f"{sum(source.rows for source in fed):,} decisions got a reward, "
            "and training needs at least 1. Check logs.rewards and the event "
            "ids, or ignore the check match_rate."
        )

    parent, rebuilt_because = _choose_parent(store, state, contender, order.parent, allowed)
    # Rows that were held out are no news: they are learned along with the next window.
    whole = [(source, source.part(split)) for source in sources]
    new, continues = _unlearned_by(parent, whole), learner_class(contender.learner).continues
    rewards = survey(store, state, _with_rows(whole))
    builds_on_parent = parent and not order.parent and (continues or not _with_rows(new))
    if parent and builds_on_parent and rewards.misjudged_by(store, parent):
        parent, rebuilt_because = _choose_parent(store, state, contender, None, allowed, rewards)
        new = _unlearned_by(parent, whole)
    if parent and not _with_rows(new) and (continues or not _code_differs(parent, contender)):
        return parent
    known, inherited = parent.learned if parent else (), None
    if parent and continues:
        twins = possible_duplicates(store, state, _with_rows(new), known)
        if twins and _only_repeats(store, _with_rows(new), twins, contender.training.max_rows):
            return parent
    code, overrides = source_digests(contender.learner), _overrides(store, order, contender.training, sources)
    if order.split is None and not order.data:
        recipe = Recipe(settings_of(store, contender), digest(code) if code else None, overrides)
        basis = basis_of(experiment.gate, state, recipe, state.serving.live)
        held = set(held_out(store, state, sources, for_proof=basis != "refit"))
        whole = [(source, source.part(split if source in held else 1)) for source in sources]
        new = _unlearned_by(parent, whole)
    if parent and continues:
        twins = possible_duplicates(store, state, _with_rows(new), known)
        inherited = Inheritance(taught_range=taught_range(store, parent), twins=twins)
    taught = new if continues else whole
    learned = [part.as_learned() for _, part in taught]
    return TrainSpec(
        learner=contender.learner,
        training=contender.training,
        parent=parent.id if parent else None,
        parts=_with_rows(taught),
        learned=together([*learned, *(known if continues else ())]),
        as_of=state.length,
        cap=experiment.rewards.cap,
        rebuilt_because=rebuilt_because,
        inherited=inherited,
        keep_outliers=experiment.rewards.keeps_outliers,
        usual=rewards.usual,
        features=experiment.features.given,
        max_share=experiment.max_share,
        erasures=len(state.erasures) + sum(each.done for each in state.erasures.values()),
        code=code,
        overrides=overrides,
    )


def _overrides(
    store: Store, order: TrainOptions, limits: TrainConfig, sources: Sequence[Source]
) -> list[Override]:
    """A range counts only if it changes the data, which a backfill's does not for the newest window."""
    ranged = order.span != ALL_TIME and not order.data
    chosen: dict[Override, object] = {
        "chosen_data": order.data,
        "chosen_range": ranged and sources != choose_data(store, replace(order, span=ALL_TIME), limits)[1],
        "chosen_split": order.split,
        "chosen_parent": order.parent,
    }
    return [name for name, value in chosen.items() if value]


def split_of(store: Store, order: TrainOptions) -> float:
    return store.experiment.split if order.split is None else order.split


def settings_of(store: Store, contender: TrialConfig) -> str:
    """The digest that a contender's models carry."""
    trials = store.experiment.trials
    rules = TrialRules(stop=trials.stop, checkpoints=trials.checkpoints) if trials else None
    rewards, features = store.experiment.rewards, store.experiment.features.given
    return settings_digest(
        contender.learner, contender.training, rewards.cap, rules, rewards.keeps_outliers, features
    )


def is_own(store: Store, model: Model) -> bool:
    """Whether this experiment's file would train so. Another file may share the store, to try settings."""
    experiment = store.experiment
    if model.parent is None and all(span.dataset == ELSEWHERE for span in model.learned):
        return True  # adopted, not trained
    entering = trial_configs(experiment) or [
        TrialConfig(learner=experiment.learner, training=experiment.train)
    ]
    alike = [contender for contender in entering if settings_of(store, contender) == model.settings_digest]
    # A model whose code is not on record may well have today's.
    return any(not (model.code_digest and _code_differs(model, contender)) for contender in alike) and (
        model.configured_split in (None, experiment.split)
        or {span.split for span in model.learned} == {experiment.split}
    )


def record(store: Store, spec: TrainSpec, manifest: Manifest) -> Model:
    result = TrainResult.model_validate(manifest.result)
    continued = spec.parent if learner_class(spec.learner).continues else None
    seen = [*result.reward_range, *(store.ledger.model(continued).reward_range if continued else ())]
    model = Model(
        id=spec.id,
        learner=spec.learner.type,
        settings_digest=settings_digest(
            spec.learner, spec.training, spec.cap, spec.trial, spec.keep_outliers, spec.features
        ),
        parent=spec.parent,
        learned=spec.learned,
        as_of=spec.as_of,
        rows=result.rows,
        reward_range=(min(seen), max(seen)),
        rebuilt_because=spec.rebuilt_because,
        chosen_on=spec.trial.validation.spans if spec.trial else (),
        configured_split=store.experiment.split,
        code_digest=digest(spec.code) if spec.code else None,
        overrides=spec.overrides,
    )

    def entry(state: State) -> Model | None:
        if not (known := state.models.get(model.id)):
            return model
        if known.as_of >= model.as_of:
            return None
        # What a routine training has made stays routine, though a person's order gives the same.
        return model if known.overrides else model.model_copy(update={"overrides": ()})

    recorded = store.ledger.commit(entry).models[model.id]
    for note in result.notes:
        log.warning("%s", note)
    return model.model_copy(update={"overrides": recorded.overrides})


def outdated(state: State, model: Model) -> str | None:
    """Why some data that a model learned no longer stands, if so."""
    if state.learned_erased(model):
        return "it learned from units that have been erased"
    for span in model.learned:
        if exclusion := state.exclusion_in(span):
            return f"it learned {exclusion.span}, which is excluded"
        if span.dataset != LOGS:
            continue
        for segment in state.segments(span):
            if segment.since > model.as_of or segment.join.held_back:
                return f"it learned {segment.span}, which has been joined again"
        if span.start < state.trimmed_before and state.trimmed_since > model.as_of:
            return "it learned old windows that may have been joined again"
    return None


def _code_differs(model: Model, contender: TrialConfig) -> str | None:
    code = source_digests(contender.learner)
    if not code or model.code_digest == digest(code):
        return None
    return "its learner's code has changed" if model.code_digest else "its learner's code is not on record"


def _unlearned_by(parent: Model | None, whole: _Pieces) -> _Pieces:
    known = parent.learned if parent else ()
    return [
        (source, piece)
        for source, part in whole
        for piece in unlearned(part, (span for span in known if span.dataset in (part.dataset, ELSEWHERE)))
    ]


def _with_rows(pieces: _Pieces) -> list[RowRange]:
    return [part for source, part in pieces if source.rows]


def _only_repeats(store: Store, parts: Sequence[RowRange], twins: Sequence[RowRange], limit: int) -> bool:
    repeated = 0
    for part in reversed(parts):
        if rows := read_rows(store, [part], limit, twins, memory_mb=store.experiment.train.memory_mb):
            return False
        repeated += rows.repeated
    if repeated:
        log.warning("Nothing is new to learn. %s", repeats(repeated))
    return bool(repeated)


def choose_data(
    store: Store, order: TrainOptions, limits: TrainConfig
) -> tuple[State, list[Source], list[Learned]]:
    """The state, the sources to train on, and all that a parent may have learned."""
    state, split = store.ledger.state(), split_of(store, order)
    if order.data:
        state = store.ledger.whole_state()
        sources = named_sources(store, state, order.data, order.span)
        return state, sources, [source.part(split).as_learned() for source in sources]
    if store.experiment.monitor.recover:
        order = replace(order, span=since_the_change(state, order.span))
    older_split = 1 if order.split is None else split
    sources, complete = joined_sources(state, order.span, limits, split, older_split)
    rewritten = any(model.as_of < state.trimmed_since for model in state.newest_first()[:1])
    if state.trimmed_before > EPOCH and (rewritten or order.parent or not complete):
        state = store.ledger.whole_state()
        sources, _ = joined_sources(state, order.span, limits, split, older_split)
    start, end = order.span.start, order.span.end
    allowed = [Learned(dataset=each, start=start, end=end, split=split) for each in (LOGS, *state.imports)]
    if sources:  # a parent must have left the gate its share of the newest window
        allowed += [
            Learned(
                dataset=name, start=start, end=sources[-1].start if name == LOGS else end, split=older_split
            )
            for name in (LOGS, *state.imports)
        ]
    allowed.append(Learned(dataset=ELSEWHERE, start=start, end=end, split=1))
    imports = sorted(state.usable_imports(order.span), key=lambda each: (each.start, each.id))
    if _fills_the_limits(sources, limits, split, older_split):  # imports age out as windows do
        imports = [each for each in imports if each.end > sources[0].start]
    return state, [*map(source_of_import, imports), *sources], allowed


def _fills_the_limits(
    sources: Sequence[Source], limits: TrainConfig, split: float, older_split: float
) -> bool:
    rows = [source.rows for source in sources if source.rows]
    learned = sum(rows[:-1]) * older_split + sum(rows[-1:]) * split
    return len(rows) >= limits.max_windows or learned >= limits.max_rows


def _choose_parent(
    store: Store,
    state: State,
    contender: TrialConfig,
    named: str | None,
    allowed: Sequence[Learned],
    rewards: RewardSurvey | None = None,
) -> tuple[Model | None, str | None]:
    """The parent, and why a newer model could not be it."""
    settings = settings_of(store, contender)
    rivals = {settings_of(store, other) for other in trial_configs(store.experiment)} - {settings}

    def unfit(model: Model) -> str | None:
        return (
            "it has other learner, train or features settings"
            if model.settings_digest != settings
            else outdated(state, model)
        )

    if named == SCRATCH:
        return None, None
    if named:
        if why := unfit(parent := store.ledger.model(named)):
            raise ConfigError(
                f"{named} cannot be the parent: {why}. Train from scratch, or leave the parent open."
            )
        return parent, None
    passed_over = stranger = None
    for model in state.newest_first():
        if model.settings_digest not in rivals and all(_is_allowed(span, allowed) for span in model.learned):
            why = "it was rolled back" if model.id in state.rolled_back else unfit(model)
            why = why or _code_differs(model, contender)
            why = why or (rewards.misjudged_by(store, model) if rewards else None)
            if not why:
                return model, passed_over
            said = f"{model.id} could not be its parent: {why}"
            stranger = stranger or said
            if model.settings_digest == settings:
                passed_over = passed_over or said
    return None, stranger


def _is_allowed(span: Learned, allowed: Sequence[Learned]) -> bool:
    part = RowRange(output="", start=span.start, end=span.end, up_to=span.split)
    return not any(unlearned(part, (each for each in allowed if each.dataset == span.dataset)))
