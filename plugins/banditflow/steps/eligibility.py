"""Which models may still be served, or be a parent."""

from banditflow.messages.message import Message
from banditflow.monitoring.findings import has_only_zeros
from banditflow.steps.lineage import merge_spans
from banditflow.store.ledger.records import LOGS, Learned, Model
from banditflow.store.ledger.state import State
from banditflow.times import Span


def why_barred(state: State, model: Model) -> Message | None:
    """Return why only a forced deploy can serve this model, or None if the gate may promote it."""
    if model.id in state.rolled_back:
        return Message.of("barred_rolled_back")
    if excluded := _learned_excluded(state, model):
        return Message.of("barred_excluded", span=excluded)
    if state.learned_erased(model):
        return Message.of("barred_erased")
    if equal := _rolled_back_equal(state, model):
        return Message.of("barred_same_data", model_id=equal.id)
    if any(learned.dataset == LOGS for learned in model.learned) and (
        not any(model.reward_range) or has_only_zeros(segment.join for segment in state.timeline)
    ):
        return Message.of("barred_only_zeros")
    return None


def why_outdated(state: State, model: Model) -> str | None:
    """Return why some of the data that a model learned is no longer valid; None if all of it is."""
    if state.learned_erased(model):
        return "it learned from units that have been erased"
    if excluded := _learned_excluded(state, model):
        return f"it learned {excluded}, which is excluded"
    for span in model.learned:
        if span.dataset != LOGS:
            continue
        for segment in state.segments(span):
            if segment.since > model.as_of or segment.join.failed_checks:
                return f"it learned {segment.span}, which has been joined again"
        if span.start < state.trimmed_before and state.trimmed_since > model.as_of:
            return "it learned old windows that may have been joined again"
    return None


def has_older_data(state: State, candidate: Model, live: Model | None) -> bool:
    """Return whether the candidate has older data than the live model, and the latter's may still be used."""
    return bool(
        live
        and candidate.learned_until < live.learned_until
        and not (_learned_excluded(state, live) or state.learned_erased(live))
    )


def _rolled_back_equal(state: State, model: Model) -> Model | None:
    """Return a rolled-back model with the same data, and the same settings or cycle of trials."""
    rolled_back = [] if model.id == state.serving.live else map(state.models.get, sorted(state.rolled_back))
    cycles = [choice.rewards for choice in state.choices.values() if model.id in choice.rewards]
    equals = (
        old
        for old in rolled_back
        if old
        and _data_of(old) == _data_of(model)
        and (old.learner != model.learner or old.code_digest in (None, model.code_digest))
        and (old.settings_digest == model.settings_digest or any(old.id in cycle for cycle in cycles))
    )
    return next((equal for equal in equals if not why_outdated(state, equal)), None)


def _data_of(model: Model) -> tuple[Learned, ...]:
    """Return the data that a model learned, ignoring which older windows it learned whole."""
    split = min((span.split for span in model.learned), default=1)
    return merge_spans([span.model_copy(update={"split": split}) for span in model.learned])


def _learned_excluded(state: State, model: Model) -> Span | None:
    return next((excluded.span for excluded in map(state.exclusion_in, model.learned) if excluded), None)
