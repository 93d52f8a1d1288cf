"""Choose a model's data and parent, and record the model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from banditflow.config.experiment import trial_configs
from banditflow.config.learner import TrainConfig
from banditflow.config.trials import TrialConfig
from banditflow.errors import ConfigError, HealthError, NoRowsError
from banditflow.evaluation.gate import Override
from banditflow.evaluation.rulings import left_out
from banditflow.jobs.train.spec import Inheritance, TrainResult, TrainSpec, continues, settings_digest
from banditflow.jobs.train.trial import TrialRules
from banditflow.learners.source import source_digests
from banditflow.messages.message import text_of
from banditflow.monitoring.change_detection import since_the_change
from banditflow.monitoring.parts import KnownParts
from banditflow.retention import erase
from banditflow.steps.eligibility import why_outdated
from banditflow.steps.lineage import learned_reward_range, merge_spans, possible_duplicates, unlearned
from banditflow.steps.options import SCRATCH, TrainOptions
from banditflow.steps.outlier_search import Outliers, find_outliers
from banditflow.steps.refits import TrainingSetup, basis_of
from banditflow.steps.split import sources_to_split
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
_SourceRanges = Sequence[tuple[Source, RowRange]]


def plan(store: Store, options: TrainOptions, candidate: TrialConfig | None = None) -> TrainSpec | Model:
    """Return the spec of the next model, or the existing model that has already learned all of its data."""
    experiment, split = store.experiment, split_of(store, options)
    candidate = candidate or _default_candidate(store)
    state, sources, allowed = choose_data(store, options, candidate.training)
    if erase.finish(store, state):  # it completed a pending erasure, so `state` is stale
        return plan(store, options, candidate)
    _require_rewards(store, state, sources, options)

    # Choose the parent, and stop here if it has nothing new to learn.
    parent, rebuilt_because = _choose_parent(store, state, candidate, options.parent, allowed)
    # Earlier test rows do not count as new: they are learned along with the next window.
    all_rows = [(source, source.row_range(split)) for source in sources]
    new_rows = _unlearned_by(parent, all_rows)
    is_incremental = continues(candidate.learner, experiment.rewards.weights)  # otherwise it refits
    outliers = find_outliers(store, state, _nonempty(all_rows))
    builds_on_parent = parent and not options.parent and (is_incremental or not _nonempty(new_rows))
    if parent and builds_on_parent and outliers.misjudged_by(store, parent):
        parent, rebuilt_because = _choose_parent(
            store, state, candidate, parent_id=None, allowed=allowed, outliers=outliers
        )
        new_rows = _unlearned_by(parent, all_rows)
    has_new_parts = parent and experiment.rewards.weights and _has_new_parts(state, parent)
    has_new_data = _nonempty(new_rows) or has_new_parts
    if parent and not has_new_data and (is_incremental or not _code_mismatch(parent, candidate)):
        return parent
    inherited_spans = parent.learned if parent else ()
    if parent and is_incremental:
        duplicates = possible_duplicates(store, state, _nonempty(new_rows), inherited_spans)
        if duplicates and _all_duplicates(
            store, _nonempty(new_rows), duplicates, candidate.training.max_rows
        ):
            return parent

    # Leave unlearned only the rows that the gate will need.
    code = source_digests(candidate.learner)
    overrides = _overrides(store, options, candidate.training, sources)
    if options.split is None and not options.data:
        setup = TrainingSetup(settings_of(store, candidate), digest(code) if code else None, overrides)
        basis = basis_of(experiment.gate, state, setup, state.serving.live)
        to_split = set(sources_to_split(store, state, sources, for_proof=basis != "refit"))
        all_rows = [(source, source.row_range(split if source in to_split else 1)) for source in sources]
        new_rows = _unlearned_by(parent, all_rows)

    inherited = None
    if parent and is_incremental:
        duplicates = possible_duplicates(store, state, _nonempty(new_rows), inherited_spans)
        inherited = Inheritance(taught_range=learned_reward_range(store, parent), twins=duplicates)
    to_learn = new_rows if is_incremental else all_rows
    learned = [row_range.as_learned() for _, row_range in to_learn]
    return TrainSpec(
        learner=candidate.learner,
        training=candidate.training,
        parent=parent.id if parent else None,
        parts=_nonempty(to_learn),
        learned=merge_spans([*learned, *(inherited_spans if is_incremental else ())]),
        as_of=state.length,
        cap=experiment.rewards.cap,
        rebuilt_because=rebuilt_because,
        inherited=inherited,
        keep_outliers=experiment.rewards.keeps_outliers,
        usual=outliers.usual,
        features=experiment.features.given,
        max_share=experiment.max_share,
        # Each erasure counts once when it starts and again when it is done, so both change the model's id.
        erasures=len(state.erasures) + sum(erasure.done for erasure in state.erasures.values()),
        code=code,
        overrides=overrides,
        weights=experiment.rewards.weights,
    )


def _has_new_parts(state: State, model: Model) -> bool:
    """Return whether a metric has closed or changed in the model's windows since it was trained."""
    logged = (span for span in model.learned if span.dataset == LOGS)
    return any(segment.metrics_since > model.as_of for span in logged for segment in state.segments(span))


def _require_rewards(store: Store, state: State, sources: Sequence[Source], options: TrainOptions) -> None:
    if not sources:
        within = "" if options.span == ALL_TIME else f" for {options.span}"
        raise NoRowsError(f"There is no healthy joined data{within} to train on. Join or import some first.")
    logged = [source for source in sources if source.dataset not in state.imports] or sources
    is_rewarded = any(source.matched or source.weights for source in logged)
    if not is_rewarded and "match_rate" not in options.ignore_checks:
        closed = {name for join in state.windows(options.span) if join.rows for name in join.metrics}
        if store.experiment.rewards.weights.keys() - closed:
            raise NoRowsError("No decision has a reward yet, and a part of the reward has not closed.")
        raise HealthError(
            f"The reward feed looks dead: 0 of {sum(source.rows for source in logged):,} decisions got a "
            "reward, and training needs at least 1. Check logs.rewards, and the rewards' ids and times: "
            f"a time without a zone is read in {store.experiment.timezone}. Or ignore the check match_rate."
        )


def _overrides(
    store: Store, options: TrainOptions, training: TrainConfig, sources: Sequence[Source]
) -> list[Override]:
    """List what a person chose. A range counts only if it changes the data, as a backfill's may not."""
    range_changes_data = False
    if options.span != ALL_TIME and not options.data:
        _, all_sources, _ = choose_data(store, replace(options, span=ALL_TIME), training)
        range_changes_data = sources != all_sources
    chosen: dict[Override, object] = {
        "chosen_data": options.data,
        "chosen_range": range_changes_data,
        "chosen_split": options.split,
        "chosen_parent": options.parent,
    }
    return [name for name, value in chosen.items() if value]


def split_of(store: Store, options: TrainOptions) -> float:
    """Return the share of rows to train on."""
    return store.experiment.split if options.split is None else options.split


def settings_of(store: Store, candidate: TrialConfig) -> str:
    """Return the digest of settings that a candidate's models carry."""
    trials = store.experiment.trials
    rules = TrialRules(stop=trials.stop, checkpoints=trials.checkpoints) if trials else None
    rewards, features = store.experiment.rewards, store.experiment.features.given
    return settings_digest(
        candidate.learner,
        candidate.training,
        rewards.cap,
        rules,
        rewards.keeps_outliers,
        features,
        rewards.weights,
    )


def has_current_settings(store: Store, model: Model) -> bool:
    """Return whether the model has this file's settings. Another file may share the store to try others."""
    experiment = store.experiment
    if model.is_adopted:
        return True
    splits = {span.split for span in model.learned}
    if model.configured_split not in (None, experiment.split) and splits != {experiment.split}:
        return False
    return any(
        settings_of(store, candidate) == model.settings_digest
        and not (model.code_digest and _code_mismatch(model, candidate))  # unrecorded code counts as current
        for candidate in trial_configs(experiment) or [_default_candidate(store)]
    )


def _default_candidate(store: Store) -> TrialConfig:
    return TrialConfig(learner=store.experiment.learner, training=store.experiment.train)


def record(store: Store, spec: TrainSpec, manifest: Manifest) -> Model:
    """Put a trained model in the ledger, unless it is there already, and return it."""
    result = TrainResult.model_validate(manifest.result)
    rewards = list(result.reward_range)
    if continues(spec.learner, spec.weights) and spec.parent:
        rewards += store.ledger.model(spec.parent).reward_range
    model = Model(
        id=spec.id,
        learner=spec.learner.type,
        settings_digest=settings_digest(
            spec.learner, spec.training, spec.cap, spec.trial, spec.keep_outliers, spec.features, spec.weights
        ),
        parent=spec.parent,
        learned=spec.learned,
        as_of=spec.as_of,
        rows=result.rows,
        reward_range=(min(rewards), max(rewards)),
        rebuilt_because=spec.rebuilt_because,
        chosen_on=spec.trial.validation.spans if spec.trial else (),
        configured_split=store.experiment.split,
        code_digest=digest(spec.code) if spec.code else None,
        overrides=spec.overrides,
        parts={name: weight for row_range in spec.parts for name, weight in row_range.weights},
    )

    def entry(state: State) -> Model | None:
        if not (existing := state.models.get(model.id)):
            return model
        if existing.as_of >= model.as_of:
            return None
        # A model from a routine training stays routine, even if a person's options give the same model.
        return model if existing.overrides else model.model_copy(update={"overrides": ()})

    recorded = store.ledger.commit(entry).models[model.id]
    for note in result.notes:
        log.warning("%s", note)
    return model.model_copy(update={"overrides": recorded.overrides})


def _code_mismatch(model: Model, candidate: TrialConfig) -> str | None:
    """Return why a model may not come from the current code of a user's learner; None if it does."""
    code = source_digests(candidate.learner)
    if not code or model.code_digest == digest(code):
        return None
    return "its learner's code has changed" if model.code_digest else "its learner's code is not on record"


def _unlearned_by(parent: Model | None, ranges: _SourceRanges) -> _SourceRanges:
    """Return the pieces of `ranges` that the parent has not learned."""
    learned = parent.learned if parent else ()
    return [
        (source, piece)
        for source, row_range in ranges
        for piece in unlearned(
            row_range, (span for span in learned if span.dataset in (row_range.dataset, ELSEWHERE))
        )
    ]


def _nonempty(ranges: _SourceRanges) -> list[RowRange]:
    return [row_range for source, row_range in ranges if source.rows]


def _all_duplicates(store: Store, ranges: list[RowRange], duplicates: list[RowRange], limit: int) -> bool:
    """Return whether all rows of `ranges` are copies of decisions that were learned already."""
    repeated = 0
    for row_range in reversed(ranges):
        if rows := read_rows(
            store, [row_range], limit, duplicates, memory_mb=store.experiment.train.memory_mb
        ):
            return False
        repeated += rows.repeated
    if repeated:
        log.warning("Nothing is new to learn. %s", text_of(left_out(repeated=repeated)))
    return bool(repeated)


def choose_data(
    store: Store, options: TrainOptions, training: TrainConfig
) -> tuple[State, list[Source], list[Learned]]:
    """Return the ledger's state, the sources to train on, and the most that a parent may have learned."""
    state, split = store.ledger.state(), split_of(store, options)
    if options.data:
        state = store.ledger.whole_state()
        sources = named_sources(store, state, options.data, options.span)
        sources = KnownParts(store.experiment, state).sources(sources)
        return state, sources, [source.row_range(split).as_learned() for source in sources]
    if store.experiment.monitor.recover:
        options = replace(options, span=since_the_change(state, options.span))
    older_split = 1 if options.split is None else split  # for each window but the newest
    sources, complete = joined_sources(state, options.span, training.max_windows)
    # The state omits old windows. Read the whole ledger if they may be needed, or may have been joined again.
    newest_model = state.newest_first()[:1]
    rewritten = any(model.as_of < state.trimmed_since for model in newest_model)
    if state.trimmed_before > EPOCH and (rewritten or options.parent or not complete):
        state = store.ledger.whole_state()
        sources, _ = joined_sources(state, options.span, training.max_windows)
    start, end = options.span.start, options.span.end
    allowed = [Learned(dataset=ELSEWHERE, start=start, end=end, split=1)]
    for name in (LOGS, *state.imports):
        allowed.append(Learned(dataset=name, start=start, end=end, split=split))
        if sources:  # a parent must have left the gate its share of the newest window
            older_end = sources[-1].start if name == LOGS else end
            allowed.append(Learned(dataset=name, start=start, end=older_end, split=older_split))
    imports = sorted(state.usable_imports(options.span), key=lambda history: (history.start, history.id))
    if sum(bool(source.rows) for source in sources) >= training.max_windows:  # imports age out as windows do
        imports = [history for history in imports if history.end > sources[0].start]
    sources = KnownParts(store.experiment, state).sources(sources)
    return state, [*map(source_of_import, imports), *sources], allowed


def _choose_parent(
    store: Store,
    state: State,
    candidate: TrialConfig,
    parent_id: str | None,
    allowed: Sequence[Learned],
    outliers: Outliers | None = None,
) -> tuple[Model | None, str | None]:
    """Return the parent, if any, and why a newer model could not be the parent."""
    settings = settings_of(store, candidate)
    sibling_settings = {settings_of(store, other) for other in trial_configs(store.experiment)} - {settings}

    def why_incompatible(model: Model) -> str | None:
        if model.settings_digest != settings:
            return "it has other learner, train or features settings"
        return why_outdated(state, model)

    if parent_id == SCRATCH:
        return None, None
    if parent_id:
        parent = store.ledger.model(parent_id)
        if why := why_incompatible(parent):
            raise ConfigError(
                f"{parent_id} cannot be the parent: {why}. Train from scratch, or leave the parent open."
            )
        return parent, None
    same_settings_reason = first_reason = None
    for model in state.newest_first():
        if model.settings_digest in sibling_settings or not _learned_only(model, allowed):
            continue
        if model.id in state.rolled_back:
            why = "it was rolled back"
        else:
            why = why_incompatible(model) or _code_mismatch(model, candidate)
        if not why and outliers:
            why = outliers.misjudged_by(store, model)
        if not why:
            return model, same_settings_reason
        reason = f"{model.id} could not be its parent: {why}"
        first_reason = first_reason or reason
        if model.settings_digest == settings:
            same_settings_reason = same_settings_reason or reason
    return None, first_reason


def _learned_only(model: Model, allowed: Sequence[Learned]) -> bool:
    """Return whether `allowed` covers every row that the model learned."""
    for span in model.learned:
        row_range = RowRange(output="", start=span.start, end=span.end, up_to=span.split)
        if any(unlearned(row_range, (limit for limit in allowed if limit.dataset == span.dataset))):
            return False
    return True
