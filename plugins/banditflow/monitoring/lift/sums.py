"""Sums of decisions by bucket of units, and the interval that they give.

A unit always falls into the same bucket, so the buckets are independent however often units return.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from banditflow.evaluation.estimators import Z_95, Interval
from banditflow.features.arrays import Floats, Indices

BUCKETS = 400
TERMS = 4  # the reward, and three covariates that were known before the random draw
MIN_UNITS = 20  # on each side
MIN_REWARDS = 5  # that the comparison can be expected to have; with fewer, their spread is unknown
MAX_UNSUPPORTED = 0.001  # the share of the comparison's choices that the logs could never have made
MAX_MISSING_WEIGHT = 0.2
_SHAPE = (2, TERMS, BUCKETS)


def _parsed(value: Any) -> Floats:
    return np.frombuffer(bytes.fromhex(value), "<f8").reshape(_SHAPE) if isinstance(value, str) else value


_ByBucket = Annotated[
    Floats, PlainValidator(_parsed), PlainSerializer(lambda sums: sums.astype("<f8").tobytes().hex())
]


@dataclass(frozen=True)
class Terms:
    """What each decision adds to the sums. Every array has a value for each decision."""

    bucket: Indices
    reward: Floats
    held: Floats  # 1 in the holdout
    contrast: Floats  # 1 minus its importance weight; this averages 0
    covariates: Floats  # (3, decisions); 0 where the draw was made at an earlier decision of the unit
    null_contrast: Floats  # gives the variance if the holdout's rewards were like those outside it
    square: Floats  # the expected square of its importance weight
    unsupported: Floats  # the probability that the comparison gives to actions that the logs could not take
    variance: Floats  # what it is expected to add to the variance, for the uniform comparison
    count: float = 1  # how many decisions each stands for

    def take(self, rows: Indices) -> "Terms":
        """Return the terms of these rows."""
        arrays = {
            name: value[..., rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return Terms(**arrays, count=self.count)


class Sums(BaseModel):
    """The sufficient statistics of some decisions for the lift's interval. They add up over windows."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)
    by_bucket: _ByBucket = np.zeros(_SHAPE)  # weighted by `Terms.contrast`, and by `Terms.null_contrast`
    decisions: float = 0  # outside the holdout
    reward: float = 0
    held_decisions: float = 0
    held_reward: float = 0
    held_buckets: int = 0  # a bit for each bucket that has a decision in the holdout
    other_buckets: int = 0
    rewarded: float = 0  # decisions whose reward is not 0
    reward_squares: float = 0
    weights: float = 0
    squares: float = 0
    unsupported: float = 0
    variance: float = 0

    @classmethod
    def of(cls, terms: Terms) -> "Sums":
        """Sum these terms."""
        columns, held, others = [terms.reward, *terms.covariates], terms.held, 1 - terms.held
        by_bucket = [
            [np.bincount(terms.bucket, factor * column, BUCKETS) for column in columns]
            for factor in (terms.contrast, terms.null_contrast)
        ]
        totals = {
            "decisions": others,
            "reward": others * terms.reward,
            "held_decisions": held,
            "held_reward": held * terms.reward,
            "rewarded": terms.reward != 0,
            "reward_squares": terms.reward**2,
            "weights": 1 - terms.contrast,
            "squares": terms.square,
            "unsupported": terms.unsupported,
            "variance": terms.count * terms.variance,
        }
        return cls(
            by_bucket=terms.count * np.array(by_bucket),
            held_buckets=_bits(terms.bucket[held > 0]),
            other_buckets=_bits(terms.bucket[held == 0]),
            **{name: terms.count * float(values.sum()) for name, values in totals.items()},
        )

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            **{
                name: left | right if name.endswith("_buckets") else left + right
                for (name, left), (_, right) in zip(self, other, strict=True)
            }
        )

    @property
    def all_decisions(self) -> float:
        return self.decisions + self.held_decisions

    @property
    def effective_share(self) -> float:
        """The comparison's effective sample size, as a share of all decisions. A holdout's is its share."""
        return self.all_decisions / self.squares

    @property
    def has_enough_rewards(self) -> bool:
        share = self.effective_share
        return self.rewarded * share >= MIN_REWARDS and self.all_decisions * share >= MIN_UNITS

    @property
    def has_enough_units(self) -> bool:
        return min(self.held_buckets.bit_count(), self.other_buckets.bit_count()) >= MIN_UNITS

    @property
    def covers_uniform(self) -> bool:
        """Whether the logs hold the uniform policy's choices. The weights then average 1."""
        missing, error = abs(self.decisions - self.weights), max(self.squares - self.decisions, 0) ** 0.5
        is_balanced = missing <= min(5 * error + 0.01 * self.decisions, MAX_MISSING_WEIGHT * self.decisions)
        return is_balanced and self.unsupported <= MAX_UNSUPPORTED * self.decisions

    def interval(self) -> Interval:
        """Return the reward gained, with a regression adjustment for the covariates.

        The variance is the largest of three. The jackknife's alone is too small when the few units of a
        holdout, or the few decisions that explored, happen to lack the large rewards.
        """
        (total, jackknife, _), (_, _, null_variance) = map(_regression, self.by_bucket)
        half_width = Z_95 * max(jackknife, null_variance, self.variance) ** 0.5
        return Interval(value=total, low=total - half_width, high=total + half_width)


def _regression(sums: Floats) -> tuple[float, float, float]:
    """Regress the buckets' gains on their covariates, whose expected values are 0.

    Return the total gain at those values, its jackknife variance, and the variance of the residuals' sum.
    """
    gains, design = sums[0], np.column_stack([np.ones(BUCKETS), sums[1:].T])
    scales = np.sqrt((design**2).mean(axis=0))
    design /= np.where(scales > 0, scales, 1)
    inverse = np.linalg.pinv(design, rcond=1e-6)
    residuals, leverage = gains - design @ (inverse @ gains), (design * inverse.T).sum(axis=1)
    influence = BUCKETS * inverse[0] * residuals / np.maximum(1 - leverage, 1e-3)
    spread = residuals @ residuals * BUCKETS / (BUCKETS - TERMS)
    return float(BUCKETS * inverse[0] @ gains), float(influence @ influence), float(spread)


def _bits(buckets: Indices) -> int:
    return sum(1 << bucket for bucket in np.unique(buckets).tolist())
