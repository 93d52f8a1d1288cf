"""Tell a refit from a model that needs proof, and find the refit that is to be checked in service."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from banditflow.config.gate import Gate
from banditflow.evaluation.backtest import FALL
from banditflow.evaluation.gate import Basis, Override
from banditflow.jobs.backtest import Trusted
from banditflow.steps.rollback import with_descendants
from banditflow.steps.sources import source_of, source_of_import
from banditflow.store.ledger.records import BASELINE, LOGS, Deployment, Model
from banditflow.store.ledger.state import Segment, State
from banditflow.store.rows import Part
from banditflow.times import ALL_TIME, Span

NEWEST_WINDOWS = 3  # that a backtest reads, besides the first
CLEARING_STAGE = 2  # a canary that reaches it has been judged twice, and was not behind


class Recipe(NamedTuple):
    """How a model is made, which is known before it is trained."""

    settings_digest: str
    code_digest: str | None
    overrides: Sequence[Override]

    @classmethod
    def of(cls, model: Model) -> "Recipe":
        return cls(model.settings_digest, model.code_digest, model.overrides)


class _Served(NamedTuple):
    """The revision that made the most decisions of a window, and its mean reward."""

    revision: int  # -1 if the logs name none
    reward: float


def basis_of(gate: Gate, state: State, recipe: Recipe, rival: str | None) -> Basis:
    """Whether a model so made is a refit of the live model or canary `rival`; or why it needs proof."""
    if not gate.enabled:
        return "gate_off"
    if not rival and not any(past.serving.live for past in state.deployments):
        return "first_model"
    taken_out = _taken_out(state) if rival == state.serving.live else None
    if taken_out == "rollback" or not rival:
        return "rollback"
    if rival == BASELINE:
        return "baseline"
    if recipe.settings_digest != state.models[rival].settings_digest:
        return "other_settings"
    if recipe.code_digest != state.models[rival].code_digest:
        return "other_code"
    if recipe.overrides:
        return recipe.overrides[0]
    return "required" if gate.refits == "prove" else taken_out or "refit"


def backtested(state: State, span: Span, candidate: Model) -> list[Part]:
    """The newest import and the first window that the candidate learned, and the newest windows."""
    datasets = {learned.dataset for learned in candidate.learned}
    imports = [
        piece for piece in state.usable_imports(span) if piece.with_probability and piece.id in datasets
    ]
    start = min(
        (learned.start for learned in candidate.learned if learned.dataset == LOGS), default=span.start
    )
    windows = [window for window in state.usable(span) if window.join.rows and window.end > start]
    sources = [
        *map(source_of_import, sorted(imports, key=lambda piece: piece.end)[-1:]),
        *map(source_of, [*windows[:-NEWEST_WINDOWS][:1], *windows[-NEWEST_WINDOWS:]]),
    ]
    return [source.part() for source in sorted(sources, key=lambda source: source.end)]


def under_suspicion(state: State) -> Trusted | None:
    """The newest refit that has served most of a window, if the reward fell in the first such window.

    After a long wait for rewards, further refits have gone live by then. Proof or a person ends the search.
    """
    windows = [window for window in state.usable(ALL_TIME) if window.join.rows]
    served = list(map(_mainly_served, windows))
    later, until = set[str](), state.serving.revision + 1
    for change in _changes_of_model(state):
        evaluation = state.evaluations.get(change.evaluation_id or "")
        if not evaluation or not evaluation.replaces:
            return None
        later.add(evaluation.model_id)
        first = change.serving.revision
        before = max((n for n, window in enumerate(served[:-1]) if window.revision < first), default=None)
        if before is not None and first <= served[before + 1].revision < until:
            if served[before].reward - served[before + 1].reward <= FALL * abs(served[before].reward):
                return None
            return Trusted(
                model_id=evaluation.model_id,
                replaced=evaluation.replaces,
                served=source_of(windows[before + 1]).part(),
                before=source_of(windows[before]).part(),
                with_descendants=sorted(with_descendants(state, later, spared=evaluation.replaces)),
            )
        until = first
    return None


def _mainly_served(window: Segment) -> _Served:
    if not window.join.profile or not (revisions := window.join.profile.revisions):
        return _Served(-1, 0)
    revision = max(revisions, key=lambda number: revisions[number].rows)
    return _Served(revision, revisions[revision].reward_sum / (revisions[revision].rows or 1))


def _changes_of_model(state: State) -> Iterator[Deployment]:
    """The deployments that changed the live model, newest first."""
    for change, before in pairwise(reversed(state.deployments)):
        if change.serving.live != before.serving.live:
            yield change


def _taken_out(state: State) -> Basis | None:
    """Whether a person or the gate has taken a model out since the live one went live, or by that."""
    live = state.serving.live
    since = list(takewhile(lambda change: change.serving.live == live, reversed(state.deployments)))
    if any(change and change.cause == "rollback" for change in (*since, state.went_live)):
        return "rollback"
    cleared = any(change.serving.canary and change.serving.canary.stage >= CLEARING_STAGE for change in since)
    return "withdrawal" if state.went_live and state.went_live.rolled_back and not cleared else None
