"""The checks on a refit: a backtest before it goes live, and one on the window that it then serves.

Both weigh logged rewards, less their window's mean, by clipped inverse probabilities. See docs/gate.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.evaluation.estimators import Floats

MAX_WEIGHT = 50
BEHIND_ERRORS, LEAD_ERRORS, CLEAR_ERRORS = 1.5, 1, 3
LOSS, FALL = 0.05, 0.2  # of the reward. A refit that explores a little more loses less than the first.
UNSUPPORTED, FAR = 1 / 3, 0.5  # of the probability
Objection = Literal["behind", "overfits", "unsupported"]


@dataclass(frozen=True)
class Weighted:
    """A sample of one window's decisions, with an entry for each place of a slate."""

    weight: Floats  # the model's clipped weight, less its rival's
    reward: Floats
    counts: Floats  # each entry stands for this many
    place: NDArray[np.intp]
    cluster: NDArray[np.intp]  # entries of one unit, or else of one decision, share a number
    held_out: NDArray[np.bool_]  # the model did not learn it
    moved: Floats  # the probability that the model gives to other actions than its rival, in the first place
    unsupported: Floats  # and the probability that clipping leaves out

    def where(self, keep: NDArray[np.bool_]) -> "Weighted":
        return Weighted(**{name: values[keep] for name, values in vars(self).items()})


class Gain(BaseModel):
    """What a model earns for a decision beyond its rival, in the reward's units."""

    value: float
    error: float
    logged: float  # the size of the mean reward in these rows
    moved: float
    unsupported: float

    def leads(self, errors: float) -> bool:
        return self.value > errors * self.error


class Backtest(BaseModel):
    rows: int
    windows: list[Gain]  # oldest first
    learned: Gain | None = None  # in the rows of the newest window that the candidate learned
    held_out: Gain | None = None  # and in the others

    @property
    def loss(self) -> float:
        """What the candidate earns less for a decision, in the mean of the windows."""
        return -float(np.mean([gain.value for gain in self.windows]))

    @property
    def objection(self) -> Objection | None:
        newest = self.windows[-1]
        if self._overfits():
            return "overfits"
        # Older windows may show a world that has moved on.
        if newest.leads(CLEAR_ERRORS if newest.unsupported > UNSUPPORTED else LEAD_ERRORS):
            return None
        if self._is_behind():
            return "behind"
        return "unsupported" if all(gain.unsupported > UNSUPPORTED for gain in self.windows) else None

    def _is_behind(self) -> bool:
        """Each window counts in its own standard errors, so that a noisy one cannot drown a clear one."""
        errors = [gain.value / gain.error for gain in self.windows if gain.error]
        matters = self.loss > LOSS * np.mean([gain.logged for gain in self.windows])
        return bool(matters and sum(errors) < -BEHIND_ERRORS * len(errors) ** 0.5)

    def _overfits(self) -> bool:
        """Flexible learners do better on rows that they learned, so that alone is no reason to doubt."""
        learned, held_out = self.learned, self.held_out
        if not learned or not held_out:
            return False
        if learned.value - held_out.value <= CLEAR_ERRORS * np.hypot(learned.error, held_out.error):
            return False
        loses = held_out.value < -max(CLEAR_ERRORS * held_out.error, LOSS * held_out.logged)
        return loses or (held_out.moved > FAR and not held_out.leads(LEAD_ERRORS))


class ServedCheck(BaseModel):
    """How a trusted model did in the first window that it served."""

    before: float  # the mean reward of the model that it replaced, in the window before
    after: float
    error: float  # of their difference
    replaced: Gain  # what the model that it replaced would have earned beyond it, in its window

    @property
    def failed(self) -> bool:
        """A fall between windows counts only if the gap between the two models can explain it."""
        gap, fall = self.replaced, self.before - self.after
        if fall <= max(CLEAR_ERRORS * self.error, FALL * abs(self.before)):
            return False
        if gap.moved > FAR:  # the log may well hold too little of the other model's actions to be sure
            return gap.value + 2 * gap.error + gap.unsupported * abs(self.before) > fall / 2
        return gap.leads(CLEAR_ERRORS) and gap.value > fall / 2


def gain_in(sample: Weighted) -> Gain:
    """Estimate the gain as the covariance of weight and reward, summed over the places."""
    counts, place = sample.counts, sample.place
    filled = np.bincount(place, counts)

    def by_place(values: Floats) -> Floats:
        return np.asarray(np.bincount(place, counts * values) / filled)[place]

    weight, reward = sample.weight - by_place(sample.weight), sample.reward - by_place(sample.reward)
    terms = counts * weight * reward
    seen = (np.bincount(sample.cluster, terms) ** 2).sum()
    # Heavy rows may all lack a rare reward by chance, and then look more alike than they are.
    expected = ((counts * weight) ** 2 * by_place(reward**2)).sum()
    return Gain(
        value=terms.sum() / filled[0],
        error=max(seen, expected) ** 0.5 / filled[0],
        logged=abs(counts @ sample.reward) / filled[0],
        moved=np.average(sample.moved, weights=counts),
        unsupported=np.average(sample.unsupported, weights=counts),
    )


def backtest_of(rows: int, samples: Sequence[Weighted]) -> Backtest:
    """`samples` has each window's sample, oldest first."""
    newest = samples[-1]
    learned, held_out = (
        gain_in(newest.where(side)) if side.any() else None for side in (~newest.held_out, newest.held_out)
    )
    windows = list(map(gain_in, samples))
    return Backtest(rows=rows, windows=windows, learned=learned, held_out=held_out)
