"""What a policy would have earned, estimated from decisions that another policy made."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from banditflow.evaluation.variance import variance_of_groups, variance_of_mean
from banditflow.features.arrays import Floats, Indices
from banditflow.formatting import format_number
from banditflow.schema import MIN_PROBABILITY

Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Logged:
    """Logged decisions. Matrices have a row per decision and a column per eligible action."""

    chosen: Indices  # the column of the action taken
    probability: Floats  # with which it was taken
    reward: Floats
    predicted: Floats  # every action's reward, by a model that learned none of these rows
    served: Floats | None = None  # the logging policy's distributions; NaN in rows that did not log theirs

    def __len__(self) -> int:
        return len(self.reward)

    def at_chosen(self, matrix: Floats) -> Floats:
        """Return each row's entry for the action that was taken."""
        return matrix[np.arange(len(self)), self.chosen]

    def weights(self, policy: Floats) -> Floats:
        """Return a policy's importance weights. A row of NaN in `policy` stands for the logging policy."""
        return np.nan_to_num(self.at_chosen(policy) / self.probability, nan=1)


class Interval(BaseModel):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float

    def figures(self, *, signed: bool = False, digits: int = 3) -> tuple[str, ...]:
        """Write `value`, `low` and `high` as people read numbers."""
        return tuple(format_number(figure, signed=signed, digits=digits) for _, figure in self)

    def text(self, *, signed: bool = False, brief: bool = False, digits: int = 3) -> str:
        """Write the estimate with its interval in brackets, which names its level unless it is `brief`."""
        value, low, high = self.figures(signed=signed, digits=digits)
        return f"{value} ({'' if brief else '95% interval '}{low} to {high})"


def estimate(logged: Logged, policy: Floats) -> dict[str, Interval]:
    """Estimate a policy's reward by IPS, SNIPS, DM, DR and SNDR. A value may exceed the rewards' range."""
    return _estimates(
        estimator_terms(logged, policy), np.ones(len(logged)), logged.reward.min(), logged.reward.max()
    )


def estimate_within(
    blocks: Sequence[tuple[Logged, Floats]],
    reward_range: tuple[float, float],
    counts: Floats | None = None,
    groups: Floats | None = None,
    units: Floats | None = None,
) -> dict[str, Interval]:
    """Estimate as `estimate` does over several blocks of rows, with values clipped to the rewards' range.

    If the rows are a sample, `counts` says how many each stands for, and `groups` gives its row group.
    `units` numbers each row's unit.
    """
    terms = np.hstack([estimator_terms(logged, policy) for logged, policy in blocks])
    counts = np.ones(terms.shape[1]) if counts is None else counts
    lowest, highest = min(reward_range[0], terms[0].min()), max(reward_range[1], terms[0].max())
    return {
        name: Interval(value=min(max(interval.value, lowest), highest), low=interval.low, high=interval.high)
        for name, interval in _estimates(terms, counts, lowest, highest, groups, units).items()
    }


def doubly_robust(logged: Logged, policy: Floats, cap: float) -> Floats:
    """Return each row's doubly robust score. Weights are capped, so that one lucky row cannot decide."""
    reward, weight, direct, expected = estimator_terms(logged, policy)
    return np.asarray(direct + np.minimum(weight, cap) * (reward - expected))


def estimator_terms(logged: Logged, policy: Floats) -> Floats:
    """Return each row's reward, weight, and predicted rewards of the policy and of the action taken.

    A row of NaN in `policy` stands for the logging policy.
    """
    weight = logged.weights(policy)
    direct, expected = (policy * logged.predicted).sum(axis=1), logged.at_chosen(logged.predicted)
    return np.array([logged.reward, weight, np.where(np.isnan(direct), expected, direct), expected])


def _estimates(
    terms: Floats,
    counts: Floats,
    lowest: float,
    highest: float,
    groups: Floats | None = None,
    units: Floats | None = None,
) -> dict[str, Interval]:
    """Return each estimate with its interval, by the delta method for the self-normalised ones."""
    reward, weight, direct, expected = terms
    normalised = weight / np.average(weight, weights=counts) if weight.any() else weight

    def self_normalised(values: Floats) -> Floats:
        mean = np.average(normalised * values, weights=counts)
        return np.asarray(mean + normalised * (values - mean))

    def interval(values: Floats) -> Interval:
        mean = float(np.average(values, weights=counts))
        variance = variance_of_mean(values, counts, units) + variance_of_groups(values, counts, groups)
        half_width = Z_95 * variance**0.5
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


def untried_part(policy: Floats, served: Floats) -> Floats:
    """Return a policy's probabilities of the actions that the logs could not take; NaN if unknown."""
    return np.where(np.isnan(served), np.nan, policy * (served < MIN_PROBABILITY))


def expected_square_weight(policy: Floats, served: Floats) -> Floats:
    """Return the expected square of each row's importance weight; NaN where `served` is unknown."""
    return np.asarray((policy**2 / np.where(served < MIN_PROBABILITY, np.inf, served)).sum(axis=1))


def unsupported_shares(untried: Floats, weight: Floats, counts: Floats, clusters: Indices) -> Floats:
    """Return for each row the probability that a policy gives to actions that the logs could not take.

    That is `untried`, which is NaN in rows that logged only one probability. In those it shows as importance
    `weight` that is missing, if the shortfall is beyond chance.
    """
    missing = np.where(np.isnan(untried), 1 - weight, 0)
    is_real = np.average(missing, weights=counts) > 4 * variance_of_mean(missing, counts, clusters) ** 0.5
    return np.where(np.isnan(untried), missing * is_real, untried)
