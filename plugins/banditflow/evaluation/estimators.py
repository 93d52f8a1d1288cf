"""What a policy would have earned, estimated from decisions that another policy made."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.evaluation.variance import variance_of_groups

Floats = NDArray[np.float64]
Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Logged:
    """Logged decisions. Matrices have a row per decision and a column per eligible action."""

    chosen: NDArray[np.intp]  # the column of the action taken
    probability: Floats  # with which it was taken
    reward: Floats
    predicted: Floats  # the matrix of a reward model that learned none of these rows
    served: Floats | None = None  # the matrix sampled from; NaN in rows that did not log it

    def __len__(self) -> int:
        return len(self.reward)

    def at_chosen(self, matrix: Floats) -> Floats:
        """Return each row's entry for the action that was taken."""
        return matrix[np.arange(len(self)), self.chosen]


class Interval(BaseModel):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


def estimate(logged: Logged, policy: Floats) -> dict[str, Interval]:
    """Estimate a policy's reward by IPS, SNIPS, DM, DR and SNDR. A value may exceed the rewards' range."""
    return _estimates(_terms(logged, policy), np.ones(len(logged)), logged.reward.min(), logged.reward.max())


def estimate_within(
    blocks: Sequence[tuple[Logged, Floats]],
    reward_range: tuple[float, float],
    counts: Floats | None = None,
    groups: Floats | None = None,
) -> dict[str, Interval]:
    """Estimate as `estimate` does over several blocks of rows, with values clipped to the rewards' range.

    If the rows are a sample, `counts` says how many each stands for, and `groups` where each lay.
    """
    terms = np.hstack([_terms(logged, policy) for logged, policy in blocks])
    counts = np.ones(terms.shape[1]) if counts is None else counts
    lowest, highest = min(reward_range[0], terms[0].min()), max(reward_range[1], terms[0].max())
    return {
        name: Interval(value=min(max(interval.value, lowest), highest), low=interval.low, high=interval.high)
        for name, interval in _estimates(terms, counts, lowest, highest, groups).items()
    }


def doubly_robust(logged: Logged, policy: Floats, cap: float) -> Floats:
    """Return each row's doubly robust score. Weights are capped, so that one lucky row cannot decide."""
    reward, weight, direct, expected = _terms(logged, policy)
    return np.asarray(direct + np.minimum(weight, cap) * (reward - expected))


def _terms(logged: Logged, policy: Floats) -> Floats:
    """Return the terms of the estimators. A row of NaN in `policy` stands for the logging policy."""
    weight = np.nan_to_num(logged.at_chosen(policy) / logged.probability, nan=1)
    direct, expected = (policy * logged.predicted).sum(axis=1), logged.at_chosen(logged.predicted)
    return np.array([logged.reward, weight, np.where(np.isnan(direct), expected, direct), expected])


def _estimates(
    terms: Floats, counts: Floats, lowest: float, highest: float, groups: Floats | None = None
) -> dict[str, Interval]:
    """Return each estimate with its interval, by the delta method for the self-normalised ones."""
    reward, weight, direct, expected = terms
    normalised = weight / np.average(weight, weights=counts) if weight.any() else weight

    def self_normalised(values: Floats) -> Floats:
        mean = np.average(normalised * values, weights=counts)
        return np.asarray(mean + normalised * (values - mean))

    def interval(values: Floats) -> Interval:
        mean = float(np.average(values, weights=counts))
        variance = _standard_error(counts / counts.mean() * (values - mean)) ** 2
        half_width = Z_95 * (variance + variance_of_groups(values, counts, groups)) ** 0.5
        middle = min(max(mean, lowest), highest)
        return Interval(
            value=mean, low=max(middle - half_width, lowest), high=min(middle + half_width, highest)
        )

    return {
        "ips": interval(weight * reward),
        "snips": interval(self_normalised(reward)),
        "dm": interval(direct),
        "dr": interval(direct + weight * (reward - expected)),
        "sndr": interval(direct + self_normalised(reward - expected)),
    }


def _standard_error(terms: Floats) -> float:
    return float(terms.std(ddof=1) / np.sqrt(len(terms))) if len(terms) > 1 else 0.0
