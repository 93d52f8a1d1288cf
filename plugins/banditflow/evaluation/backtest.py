"""The checks on a refit: a backtest before it goes live, and one on the windows that it then serves.

Both weigh logged rewards, less their window's mean, by clipped inverse probabilities. See docs/gate.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from banditflow.evaluation.variance import Totals, combined_z_score, variance_of_weighted_sum
from banditflow.features.arrays import Floats, Indices

MAX_WEIGHT = 50
BEHIND_ERRORS, LEAD_ERRORS, CLEAR_ERRORS = 1.5, 1, 2.5  # standard errors
MAX_LOSS = 0.05  # share of the reward, in a backtest. A refit that explores a little more loses less.
MIN_FALL = 0.2  # share of the reward, in service
MAX_UNSUPPORTED = 1 / 3  # probability on actions that the log seldom took
LARGE_MOVE = 0.4  # probability moved to other actions, beyond which two models differ widely
BacktestFailure = Literal["behind", "unsupported"]


@dataclass(frozen=True)
class WeightedSample:
    """A sample of one window's decisions, with an entry for each place of a slate."""

    weight: Floats  # the model's clipped weight, less its rival's
    reward: Floats
    counts: Floats  # each entry stands for this many
    place: Indices
    cluster: Indices  # entries of one unit, or else of one decision, share a number
    moved: Floats  # the probability that the model gives to other actions than its rival, in the first place
    unsupported: Floats  # and the probability that clipping leaves out


class Gain(BaseModel):
    """What a model earns for a decision beyond its rival, in the reward's units."""

    value: float
    error: float
    logged: float  # the size of the mean reward in these rows
    moved: float  # this and the next are the means of WeightedSample's
    unsupported: float

    @classmethod
    def of(cls, sample: WeightedSample) -> Self:
        """Estimate the gain as the covariance of weight and reward, summed over the places."""
        counts, place = sample.counts, sample.place
        filled = np.bincount(place, counts)

        def by_place(values: Floats) -> Floats:
            return np.asarray(np.bincount(place, counts * values) / filled)[place]

        weight, reward = sample.weight - by_place(sample.weight), sample.reward - by_place(sample.reward)
        variance = variance_of_weighted_sum(counts * weight, reward, sample.cluster, by_place(reward**2))
        return cls(
            value=(counts * weight) @ reward / filled[0],
            error=variance**0.5 / filled[0],
            logged=abs(counts @ sample.reward) / filled[0],
            moved=np.average(sample.moved, weights=counts),
            unsupported=np.average(sample.unsupported, weights=counts),
        )

    def leads(self, errors: float) -> bool:
        """Return whether the gain exceeds so many standard errors, and is more than rounding."""
        return self.value > max(errors * self.error, 1e-9 * self.logged)


class Backtest(BaseModel):
    """A refit's gain over the live model in each of several windows."""

    rows: int
    windows: list[Gain]  # oldest first

    @property
    def loss(self) -> float:
        """How much less the candidate earns per decision, averaged over the windows."""
        return -float(np.mean([gain.value for gain in self.windows]))

    @property
    def failure(self) -> BacktestFailure | None:
        """Why the refit fails the backtest, or None if it passes."""
        newest = self.windows[-1]
        # A lead in the newest window is enough, since older windows may predate a drift.
        if newest.leads(CLEAR_ERRORS if newest.moved > LARGE_MOVE else LEAD_ERRORS):
            return None
        z_scores = [gain.value / gain.error for gain in self.windows if gain.error]
        matters = self.loss > MAX_LOSS * np.mean([gain.logged for gain in self.windows])
        if matters and combined_z_score(z_scores) < -BEHIND_ERRORS:
            return "behind"
        return "unsupported" if all(gain.unsupported > MAX_UNSUPPORTED for gain in self.windows) else None


class Fall(BaseModel):
    """The mean reward before a refit went live, and since."""

    before: float
    after: float
    error: float  # of their difference

    @classmethod
    def between(cls, before: Sequence[Totals], after: Sequence[Totals]) -> Self:
        """Compare two runs of windows, each oldest first. Earlier windows count while they agree."""
        usual = before[-1]
        for window in before[-2::-1]:
            if abs(window.mean - usual.mean) > 2 * np.hypot(window.error, usual.error):
                break
            usual = Totals.pooled([window, usual])
        since = Totals.pooled(after)
        return cls(before=usual.mean, after=since.mean, error=np.hypot(usual.error, since.error))

    @property
    def size(self) -> float:
        return self.before - self.after

    @property
    def is_clear(self) -> bool:
        """Whether the fall is both large and beyond chance."""
        return self.size > max(CLEAR_ERRORS * self.error, MIN_FALL * abs(self.before))

    def is_explained_by(self, gap: Gain) -> bool:
        """Return whether the refit is to blame. `gap` is the replaced model's gain over the refit."""
        if gap.moved > LARGE_MOVE:  # the log may well hold too little of the other model's actions to be sure
            unseen = self.size * gap.unsupported / gap.moved
            if gap.value + unseen + BEHIND_ERRORS * gap.error > 0.75 * self.size:
                return True
        return gap.leads(CLEAR_ERRORS) and gap.value > self.size / 2
