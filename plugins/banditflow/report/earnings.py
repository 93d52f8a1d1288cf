"""Compare the reward with that at the experiment's start. Only a holdout can show the cause of a gain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from banditflow.evaluation.estimators import Z_95
from banditflow.monitoring.summary import Summary
from banditflow.report import deployments
from banditflow.store.ledger.records import Join


@dataclass(frozen=True)
class Stretch:
    """The mean reward of some windows, taken together."""

    windows: int
    rows: int
    mean: float
    reach: float  # half the width of the mean's 95% interval

    @classmethod
    def of(cls, joins: Sequence[Join]) -> Self:
        """Pool these joins."""
        rows = sum(join.rows for join in joins)
        mean = sum(join.reward_sum for join in joins) / rows
        squares = sum(join.profile.reward_squares for join in joins if join.profile)
        variance = max(squares / rows - mean**2, 0) / max(rows - 1, 1)
        return cls(len(joins), rows, mean, Z_95 * variance**0.5)


@dataclass(frozen=True)
class Earnings:
    """The mean reward at the start, since then, and in the newest tenth of the windows."""

    start: Stretch
    since: Stretch | None
    lately: Stretch
    before_models: bool  # else the start is just the oldest windows on record
    left_out: int  # windows that are held back or excluded

    @property
    def total(self) -> float:
        """The reward earned beyond the level at the start."""
        return (self.since.mean - self.start.mean) * self.since.rows if self.since else 0

    @property
    def is_clear(self) -> bool:
        """Whether that gain or loss is beyond noise."""
        start, since = self.start, self.since
        return bool(since and (since.mean - start.mean) ** 2 > since.reach**2 + start.reach**2)


def earnings(summary: Summary) -> Earnings | None:
    """Return the earnings of the healthy windows, or None if there is none."""
    state, joins = summary.state, summary.joins
    healthy = [join for join in joins if not join.held_back and not any(map(join.overlaps, state.excluded))]
    if not healthy:
        return None
    tenth, first_model = max(len(healthy) // 10, 1), deployments.first_model_served(state)
    unaided = sum(first_model is None or join.end <= first_model for join in healthy)
    start = unaided or tenth
    return Earnings(
        start=Stretch.of(healthy[:start]),
        since=Stretch.of(healthy[start:]) if healthy[start:] else None,
        lately=Stretch.of(healthy[-tenth:]),
        before_models=bool(unaided),
        left_out=len(joins) - len(healthy),
    )
