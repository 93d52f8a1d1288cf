"""What a policy would have earned, estimated from decisions that another policy made."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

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
        return matrix[np.arange(len(self)), self.chosen]


class Interval(BaseModel):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


def estimate(logged: Logged, policy: Floats) -> dict[str, Interval]:
    """IPS, SNIPS, DM, DR and SNDR. The self-normalised ones get their intervals by the delta method."""
    weight = logged.at_chosen(policy) / logged.probability
    normalised = weight / weight.mean() if weight.any() else weight
    direct = (policy * logged.predicted).sum(axis=1)
    residual = logged.reward - logged.at_chosen(logged.predicted)

    def self_normalised(values: Floats) -> Floats:
        mean = (normalised * values).mean()
        return np.asarray(mean + normalised * (values - mean))

    return {
        "ips": mean_interval(weight * logged.reward),
        "snips": mean_interval(self_normalised(logged.reward)),
        "dm": mean_interval(direct),
        "dr": mean_interval(direct + weight * residual),
        "sndr": mean_interval(direct + self_normalised(residual)),
    }


def mean_interval(terms: Floats) -> Interval:
    mean, reach = float(terms.mean()), Z_95 * standard_error(terms)
    return Interval(value=mean, low=mean - reach, high=mean + reach)


def standard_error(terms: Floats) -> float:
    return float(terms.std(ddof=1) / np.sqrt(len(terms))) if len(terms) > 1 else 0.0
