"""Find the outliers among all rewards so far, so that training, trials and the gate agree on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from banditflow.config.rewards import Rewards
from banditflow.evaluation.estimators import Floats
from banditflow.evaluation.outliers import Range, of_like_size, usual_range
from banditflow.steps.lineage import taught_range
from banditflow.store.ledger.records import LOGS, Model
from banditflow.store.ledger.state import State
from banditflow.store.reading import read_extremes
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

READ_WINDOWS = 3  # those with the largest rewards; the ledger's extremes stand for the others
SHARED_WINDOWS = 24  # where a unit's decisions share one reward, which may then lie in many windows


@dataclass(frozen=True)
class RewardSurvey:
    """The range of the rewards that count in full, and the outliers beyond it."""

    low: float = 0
    high: float = 0
    outliers: tuple[float, ...] = ()

    @property
    def usual(self) -> Range | None:
        """The range for a spec, which needs none unless there is an outlier."""
        return (self.low, self.high) if self.outliers else None

    def misjudged_by(self, store: Store, model: Model) -> str | None:
        """How a model weighed an extreme reward, if later rewards have shown that to be wrong."""
        for seen, taught in zip(model.reward_range, taught_range(store, model), strict=True):
            if taught in self.outliers:
                return f"it learned a reward of {taught:,.10g}, which is an outlier"
            if seen != taught and self.low <= seen <= self.high:
                return f"it took a reward of {seen:,.10g} for an outlier, and such rewards have recurred"
        return None


def survey(
    store: Store, state: State, parts: Sequence[RowRange], settings: Rewards | None = None
) -> RewardSurvey:
    """Look at the imports among `parts`, and at every usable window up to their end, in both splits."""
    settings = settings or store.experiment.rewards
    if settings.keeps_outliers or not parts:
        return RewardSurvey()
    top = np.inf if settings.cap is None else settings.cap
    until = Span(start=EPOCH, end=max(part.end for part in parts))
    segments = [segment for segment in state.usable(until) if segment.join.rows]
    extremes = {segment.join.id: np.minimum(segment.join.reward_range, top) for segment in segments[::-1]}
    largest_first = sorted(extremes, key=lambda join_id: -np.abs(extremes[join_id]).max())
    imports = [part.model_copy(update={"above": -1, "up_to": 1}) for part in parts if part.dataset != LOGS]
    shared = settings.credit == "equal"
    # A join's extremes may lie in a part of it that is excluded or superseded.
    partial = {segment.join.id for segment in segments if segment.span != segment.join.span}

    def on_record(without: set[str]) -> Floats:
        return np.array([end for key, ends in extremes.items() if key not in without for end in set(ends)])

    rewards = on_record(without=partial)
    largest = max(extremes[largest_first[0]], key=abs) if extremes else 0
    if imports or shared or of_like_size(largest, rewards).sum() < 2:
        opened = {*largest_first[: SHARED_WINDOWS if shared else READ_WINDOWS], *partial}
        windows = [source_of(segment).part() for segment in segments if segment.join.id in opened]
        read = read_extremes(store, [*windows, *dict.fromkeys(imports)], by_unit=shared)
        rewards = np.append(np.minimum(read, top), on_record(without=opened))
    if not len(rewards):
        return RewardSurvey()
    low, high = usual_range(rewards)
    return RewardSurvey(low, high, tuple(rewards[(rewards < low) | (rewards > high)].tolist()))
