"""Find the outliers among all rewards so far, so that training, trials and the gate agree on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from banditflow.config.rewards import Rewards
from banditflow.evaluation.outliers import Range, of_like_size, usual_range
from banditflow.monitoring.parts import KnownParts
from banditflow.steps.lineage import learned_reward_range
from banditflow.store.ledger.records import LOGS, Join, Model
from banditflow.store.ledger.state import State
from banditflow.store.reading import scan
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

WINDOWS_TO_READ = 3  # those with the largest rewards; the ledger's extremes stand for the others
WINDOWS_TO_READ_BY_UNIT = 24  # a reward that a unit's decisions share may lie in many windows
EXTREMES_PER_BATCH = 200  # the rewards that are kept from each end of a batch


@dataclass(frozen=True)
class Outliers:
    """The outliers among the rewards, and the range of those that count in full."""

    low: float = 0
    high: float = 0
    values: tuple[float, ...] = ()

    @property
    def usual(self) -> Range | None:
        """The range to clip rewards to, or None if there is no outlier."""
        return (self.low, self.high) if self.values else None

    def misjudged_by(self, store: Store, model: Model) -> str | None:
        """Say how a model weighed an extreme reward, if later rewards have shown that to be wrong."""
        for extreme, learned in zip(model.reward_range, learned_reward_range(store, model), strict=True):
            if learned in self.values:
                return f"it learned a reward of {learned:,.10g}, which is an outlier"
            if extreme != learned and self.low <= extreme <= self.high:
                return f"it took a reward of {extreme:,.10g} for an outlier, and such rewards have recurred"
        return None


def find_outliers(
    store: Store, state: State, ranges: Sequence[RowRange], settings: Rewards | None = None
) -> Outliers:
    """Find the outliers in the imports among `ranges`, and in every usable window up to their end.

    Other `settings` give only `cap` and `outliers`, since the rows always have the experiment's own reward.
    """
    settings = settings or store.experiment.rewards
    if settings.keeps_outliers or not ranges:
        return Outliers()
    cap = np.inf if settings.cap is None else settings.cap
    until = Span(start=EPOCH, end=max(row_range.end for row_range in ranges))
    segments = state.usable_with_rows(until)
    known = KnownParts(store.experiment, state)
    bounds = {
        segment.join.id: _reward_range(segment.join, known.of(segment.join.id)) for segment in segments[::-1]
    }
    extremes = {join_id: np.minimum(ends, cap) for join_id, (ends, _) in bounds.items()}
    inexact = {join_id for join_id, (_, is_exact) in bounds.items() if not is_exact}
    largest_first = sorted(extremes, key=lambda join_id: -np.abs(extremes[join_id]).max())
    imports = [row_range.unsplit() for row_range in ranges if row_range.dataset != LOGS]
    by_unit = store.experiment.rewards.credit == "equal"
    # A join's extremes may lie in a part of it that is excluded or superseded.
    partly_used = {segment.join.id for segment in segments if segment.span != segment.join.span}

    def in_ledger(without: set[str]) -> list[float]:
        return [
            end
            for join_id, ends in extremes.items()
            if join_id not in without and join_id not in inexact
            for end in set(ends)
        ]

    rewards = np.array(in_ledger(without=partly_used))
    largest = max(extremes[largest_first[0]], key=abs) if extremes else 0
    # If the ledger shows the largest reward twice, that is no outlier, and no rows need to be read.
    if imports or by_unit or of_like_size(largest, rewards).sum() < 2:
        to_read = {*largest_first[: WINDOWS_TO_READ_BY_UNIT if by_unit else WINDOWS_TO_READ], *partly_used}
        windows = known.ranges(
            source_of(segment).row_range() for segment in segments if segment.join.id in to_read
        )
        in_rows = _extreme_rewards(store, [*windows, *dict.fromkeys(imports)], by_unit)
        rewards = np.minimum([*in_rows, *in_ledger(without=to_read)], cap)
    if not len(rewards):
        return Outliers()
    low, high = usual_range(rewards)
    return Outliers(low, high, tuple(rewards[(rewards < low) | (rewards > high)].tolist()))


def _reward_range(join: Join, weights: dict[str, float]) -> tuple[Range, bool]:
    """Return the range of a join's rewards with these parts, and whether it is exact or only a bound."""
    if not weights:
        return join.reward_range, True
    if join.total and join.total.weights == weights:
        return join.total.reward_range, True
    spread = sum(abs(weight) * join.metrics[name][1] ** 0.5 for name, weight in weights.items())
    return (join.reward_range[0] - spread, join.reward_range[1] + spread), False


def _extreme_rewards(store: Store, ranges: Sequence[RowRange], by_unit: bool) -> list[float]:
    """Return the extreme rewards. Copies of a decision, or `by_unit` of a unit's reward, count once."""
    rewards: set[tuple[str, float]] = set()
    for batch in scan(store, ranges, ["event_id", "unit_id", "reward"], with_holdout=True):
        order = np.argsort(batch["reward"].to_numpy(), kind="stable")
        ends = batch.take(np.union1d(order[:EXTREMES_PER_BATCH], order[-EXTREMES_PER_BATCH:]))
        keys = pc.coalesce(ends["unit_id"], ends["event_id"]) if by_unit else ends["event_id"]
        rewards.update(zip(keys.to_pylist(), ends["reward"].to_pylist(), strict=True))
    return [reward for _, reward in rewards]
