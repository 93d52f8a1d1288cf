"""The gain over a holdout. Units are what was randomised, so they are what the interval counts."""

from dataclasses import dataclass

import numpy as np

from banditflow.evaluation.estimators import Z_95, Floats, Interval

MIN_UNITS = 20
MIN_UNUSUAL = 10  # with fewer, the spread of rare rewards cannot be told from the data


@dataclass(frozen=True)
class Group:
    """Totals, with one entry for each unit."""

    rewards: Floats
    decisions: Floats

    @property
    def mean(self) -> float:
        return float(self.rewards.sum() / self.decisions.sum())

    @property
    def variance(self) -> float:
        """Of the mean, which is a ratio of two sums over units: the delta method."""
        residuals, units = self.rewards - self.mean * self.decisions, len(self.rewards)
        return float((residuals**2).sum() / self.decisions.sum() ** 2 * units / (units - 1))

    @property
    def is_enough(self) -> bool:
        if len(self.rewards) < MIN_UNITS:
            return False
        means = self.rewards / self.decisions
        return bool(np.count_nonzero(means != np.median(means)) >= MIN_UNUSUAL)


def lift_over(holdout: Group, others: Group) -> Interval | None:
    """The difference in reward per decision, with Welch's 95% interval; None if it is too early to say."""
    if not holdout.is_enough or len(others.rewards) < MIN_UNITS:
        return None
    groups, difference = (holdout, others), others.mean - holdout.mean
    variance = sum(group.variance for group in groups)
    freedom = variance**2 / sum(group.variance**2 / (len(group.rewards) - 1) for group in groups)
    reach = (Z_95 + (Z_95**3 + Z_95) / (4 * freedom)) * variance**0.5  # Student's t, to first order
    return Interval(value=difference, low=difference - reach, high=difference + reach)
