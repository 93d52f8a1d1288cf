"""Measure what the experiment has earned beyond the application's rule, on the holdout.

Units are what was randomised, so they are what the interval counts.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.evaluation.estimators import Z_95, Floats, Interval
from banditflow.formatting import format_number, pluralize
from banditflow.store.ledger.state import State
from banditflow.store.reading import HAS_UNIT, scan_table
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span

MAX_WINDOWS = 336
MAX_ROWS = 5_000_000
_COLUMNS = ["time_ms", "unit_id", "holdout", "reward"]
MIN_UNITS = 20
MIN_UNUSUAL = 10  # with fewer, the spread of rare rewards cannot be told from the data


@dataclass(frozen=True)
class UnitTotals:
    """The reward and the number of decisions of each unit in a group."""

    rewards: Floats
    decisions: Floats

    @classmethod
    def of(cls, rows: pa.Table, column: str = "reward") -> Self:
        """Sum a column of these rows by unit."""
        units = rows.group_by("unit_id").aggregate([(column, "sum"), (column, "count")])
        return cls(units[f"{column}_sum"].to_numpy(), units[f"{column}_count"].to_numpy().astype(float))

    @property
    def mean(self) -> float:
        return float(self.rewards.sum() / self.decisions.sum())

    @property
    def variance(self) -> float:
        """The variance of the mean, which is a ratio of two sums over units, by the delta method."""
        residuals, units = self.rewards - self.mean * self.decisions, len(self.rewards)
        return float((residuals**2).sum() / self.decisions.sum() ** 2 * units / (units - 1))

    @property
    def is_enough(self) -> bool:
        """Whether there are enough units, and enough with unusual rewards, to trust the variance."""
        if len(self.rewards) < MIN_UNITS:
            return False
        means = self.rewards / self.decisions
        return bool(np.count_nonzero(means != np.median(means)) >= MIN_UNUSUAL)

    def summary(self) -> dict[str, float]:
        """Return the group as `status --json` shows it."""
        return {"units": len(self.rewards), "decisions": int(self.decisions.sum()), "reward": self.mean}


@dataclass(frozen=True)
class Lift:
    """The reward per decision over that of the holdout. Without `gain`, it is too early to say."""

    sentence: str
    gain: Interval | None = None
    total: Interval | None = None  # over all decisions outside the holdout
    span: Span | None = None
    holdout: UnitTotals | None = None
    others: UnitTotals | None = None

    def summary(self) -> dict[str, Any]:
        """Return the lift as `status --json` shows it."""
        if not (self.gain and self.total and self.span and self.holdout and self.others):
            return {"value": None, "low": None, "high": None, "sentence": self.sentence}
        return {
            **self.gain.model_dump(),
            "total": self.total.model_dump(),
            **dict(self.span),
            "holdout": self.holdout.summary(),
            "others": self.others.summary(),
            "sentence": self.sentence,
        }


def measure_lift(store: Store, state: State) -> Lift | None:
    """Return the lift over the newest healthy windows, with raw rewards; None if there is no holdout."""
    baseline = store.experiment.baseline
    if not baseline or not baseline.holdout:
        return None
    windows: list[tuple[Span, pa.Table]] = []
    for segment in reversed(state.usable_with_rows(ALL_TIME)[-MAX_WINDOWS:]):
        if sum(table.num_rows for _, table in windows) < MAX_ROWS:
            rows = scan_table(store, source_of(segment).part(), _COLUMNS, HAS_UNIT, with_holdout=True)
            windows.append((segment.span, rows))
    # Drop the oldest windows, from before the holdout began.
    while windows and not pc.any(windows[-1][1]["holdout"]).as_py():
        windows.pop()
    unknown = "The lift is not known yet:"
    if not windows:
        return Lift(f"{unknown} no decision of the holdout is joined yet. Do requests carry a unit_id?")
    rows = pa.concat_tables([table for _, table in windows], promote_options="permissive")
    holdout = UnitTotals.of(rows.filter(pc.field("holdout")))
    others = UnitTotals.of(rows.filter(~pc.field("holdout")))
    if not (gain := lift_over(holdout, others)):
        return Lift(
            f"{unknown} it takes {MIN_UNITS} units on each side, and {MIN_UNUSUAL} in the holdout whose "
            f"rewards stand out. The holdout has {pluralize(len(holdout.rewards), 'unit')}, and "
            f"the rest {len(others.rewards):,}."
        )
    span = Span(start=windows[-1][0].start, end=windows[0][0].end)
    share = f", or {gain.value / holdout.mean:+z.1%}" if holdout.mean > 0 else ""
    total = Interval(**{name: value * others.decisions.sum() for name, value in gain})
    sentence = (
        f"Lift over the holdout: {_signed(gain.value)} a decision{share} (95% interval "
        f"{_signed(gain.low)} to {_signed(gain.high)}). {len(others.rewards):,} units earned "
        f"{format_number(others.mean)}, and {len(holdout.rewards):,} held out {format_number(holdout.mean)}, "
        f"from {span}. In all that is {_signed(total.value)} ({_signed(total.low)} to {_signed(total.high)})."
    )
    return Lift(sentence, gain, total, span, holdout, others)


def lift_over(holdout: UnitTotals, others: UnitTotals) -> Interval | None:
    """Return the difference in reward per decision, with Welch's 95% interval; None if units are too few."""
    if not holdout.is_enough or len(others.rewards) < MIN_UNITS:
        return None
    groups, difference = (holdout, others), others.mean - holdout.mean
    variance = sum(group.variance for group in groups)
    freedom = variance**2 / sum(group.variance**2 / (len(group.rewards) - 1) for group in groups)
    half_width = (Z_95 + (Z_95**3 + Z_95) / (4 * freedom)) * variance**0.5  # Student's t, to first order
    return Interval(value=difference, low=difference - half_width, high=difference + half_width)


def _signed(gain: float) -> str:
    return format_number(gain, signed=True)
