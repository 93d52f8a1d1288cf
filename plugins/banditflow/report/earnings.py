"""What a run has earned beyond its start. It is before and after: only a holdout shows the cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from banditflow.evaluation.estimators import Z_95
from banditflow.report import deployments
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import State
from banditflow.times import ALL_TIME


@dataclass(frozen=True)
class Stretch:
    """Some windows, taken together."""

    windows: int
    rows: int
    mean: float
    reach: float  # of the mean's 95% interval

    @classmethod
    def of(cls, joins: Sequence[Join]) -> Self:
        rows = sum(join.rows for join in joins)
        mean = sum(join.reward_sum for join in joins) / rows
        squares = sum(join.profile.reward_squares for join in joins if join.profile)
        return cls(
            len(joins), rows, mean, Z_95 * (max(squares / rows - mean**2, 0) / max(rows - 1, 1)) ** 0.5
        )


@dataclass(frozen=True)
class Earnings:
    start: Stretch
    since: Stretch | None
    lately: Stretch
    before_models: bool  # else the start is just the oldest windows on record
    left_out: int  # windows that are held back or excluded

    @property
    def total(self) -> float:
        return (self.since.mean - self.start.mean) * self.since.rows if self.since else 0

    @property
    def is_clear(self) -> bool:
        start, since = self.start, self.since
        return bool(since and (since.mean - start.mean) ** 2 > since.reach**2 + start.reach**2)


def windows(state: State) -> list[Join]:
    """Each join with rows that still covers some time, oldest first."""
    return [join for join in state.windows(ALL_TIME) if join.rows]


def earnings(state: State) -> Earnings | None:
    every = windows(state)
    sound = [join for join in every if not join.held_back and not any(map(join.overlaps, state.excluded))]
    if not sound:
        return None
    tenth, first_model = max(len(sound) // 10, 1), deployments.first_model_served(state)
    unaided = sum(first_model is None or join.end <= first_model for join in sound)
    start = unaided or tenth
    return Earnings(
        start=Stretch.of(sound[:start]),
        since=Stretch.of(sound[start:]) if sound[start:] else None,
        lately=Stretch.of(sound[-tenth:]),
        before_models=bool(unaided),
        left_out=len(every) - len(sound),
    )
