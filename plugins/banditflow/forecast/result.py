"""A forecast as fields, and what follows from it."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from banditflow.evaluation.estimators import Z_95, Interval
from banditflow.formatting import format_number, pluralize
from banditflow.times import show_duration

MOST_OF_GAIN = 0.8  # of the final gain
FINAL_WINDOWS = 3  # at most; their mean is the final gain
HOLDOUTS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
POWER_ERRORS = 2.8  # a gain of so many standard errors is proved four times in five


class HoldoutAdvice(NamedTuple):
    """A holdout, and after how many windows it would prove the gain."""

    share: float
    windows: int


@dataclass(frozen=True)
class Forecast:
    """What the loop would earn in each window."""

    logged: float  # the mean reward of the logs
    logged_error: float
    rows: int  # of the logs
    has_effect: bool  # whether the logs show that the choice of action matters
    gains: list[Interval]  # over `logged`, for a decision of each window
    events: int  # in a window
    simulated_events: int
    is_volume_known: bool
    window: timedelta
    starts_from_rule: bool

    @property
    def rewards(self) -> list[Interval]:
        """The mean reward of each window. Its range adds the error of the logs' own mean to the gain's."""
        half_width = Z_95 * self.logged_error
        return [
            Interval(
                value=(value := self.logged + gain.value),
                low=value - math.hypot(gain.value - gain.low, half_width),
                high=value + math.hypot(gain.high - gain.value, half_width),
            )
            for gain in self.gains
        ]

    @property
    def final_gain(self) -> Interval:
        count = min(math.ceil(len(self.gains) / 3), FINAL_WINDOWS)
        return _summed(self.gains[-count:], 1 / count)

    @property
    def total_gain(self) -> Interval:
        return _summed(self.gains, self.events)

    @property
    def windows_to_most(self) -> int | None:
        """The number of the first window with most of the final gain; None if there is no gain."""
        if (final := self.final_gain.value) <= 0:
            return None
        return next(number for number, gain in enumerate(self.gains, 1) if gain.value >= MOST_OF_GAIN * final)

    @property
    def holdout(self) -> HoldoutAdvice | None:
        """The smallest holdout that would prove the gain within the forecast, or else the quickest one."""
        if (final := self.final_gain.value) <= 0:
            return None
        variance, gains = self.logged_error**2 * self.rows, [gain.value for gain in self.gains]
        counts = np.arange(1, len(gains) + 1)
        for share in HOLDOUTS:
            needed = POWER_ERRORS * (variance / self.events / share / (1 - share)) ** 0.5
            if (is_proved := np.cumsum(gains) >= needed * counts**0.5).any():
                return HoldoutAdvice(share, int(counts[is_proved][0]))
        # Solve final * n - shortfall = needed * sqrt(n), if the final gain lasts.
        shortfall = max(final * len(gains) - sum(gains), 0)
        root = (needed + (needed**2 + 4 * final * shortfall) ** 0.5) / (2 * final)
        return HoldoutAdvice(HOLDOUTS[-1], math.ceil(root**2))

    def as_json(self) -> dict[str, Any]:
        """Return what `forecast --json` prints."""
        return {
            "logged": self.logged,
            "rows": self.rows,
            "has_effect": self.has_effect,
            "events": self.events,
            "simulated_events": self.simulated_events,
            "windows": self.rewards,
            "gains": self.gains,
            "final_gain": self.final_gain,
            "total_gain": self.total_gain,
            "windows_to_most": self.windows_to_most,
            "holdout": self.holdout and self.holdout._asdict(),
            "sentence": " ".join(self.sentences()),
        }

    def sentences(self) -> list[str]:
        """Return the forecast in words."""
        logs = f"The logs earned {format_number(self.logged)} a decision, on {self.rows:,} decisions."
        if not self.has_effect:
            return [
                logs,
                "They show no effect of the action on the reward beyond chance, so the forecast is no gain.",
                "An effect that is too small for logs of this size may still exist.",
            ]
        final, start = self.final_gain, "your rule" if self.starts_from_rule else "uniform choices"
        relative = f", or {final.value / self.logged:+z.0%}" if self.logged > 0 else ""
        lines = [
            logs,
            f"Starting from {start}, with {self.events:,} decisions in each window of "
            f"{show_duration(self.window)}, the loop would end up gaining "
            f"{final.text(signed=True, brief=True)} a decision{relative}.",
            f"Over {pluralize(len(self.gains), 'window')}, it would gain "
            f"{self.total_gain.text(signed=True, brief=True)}.",
        ]
        if (most := self.windows_to_most) and (holdout := self.holdout):
            lines += [
                f"It would reach {MOST_OF_GAIN:.0%} of its final gain in window {most}, "
                f"within {show_duration(most * self.window)}.",
                f"A holdout of {holdout.share:.0%} would likely prove the gain after "
                f"{pluralize(holdout.windows, 'window')}, if your rule earns what the logs did.",
            ]
        if not self.is_volume_known:
            lines.append("The logs have no times, so that volume is a guess. Give yours with --events.")
        elif self.simulated_events < self.events:
            lines.append(
                f"To save time, a window had only {self.simulated_events:,} decisions, so the real loop "
                "would learn sooner. --events runs it in full."
            )
        return lines


def _summed(gains: list[Interval], factor: float) -> Interval:
    """Return `factor` times the sum of the gains. Their ends add up, as the windows share one error."""
    return Interval(
        **{end: factor * sum(getattr(gain, end) for gain in gains) for end in Interval.model_fields}
    )
