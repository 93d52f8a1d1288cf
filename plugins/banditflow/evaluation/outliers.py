"""Lone rewards so far beyond all others that they are taken for mistakes. See docs/gate.md.

A step finds them as it plans, in steps/outliers.py. Its job then sees rewards through `tame`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditflow.evaluation.estimators import Floats

GAP = 20  # rewards within this factor are of like size
WITNESSES = 20  # fewer other rewards than this say too little of what is usual, and widen the gap
Range = tuple[float, float]


@dataclass(frozen=True)
class Winsorized:
    """The limits to which some rewards are held, and what that changes."""

    low: float
    high: float
    note: str

    def __call__(self, rewards: Floats) -> Floats:
        return np.clip(rewards, self.low, self.high)


def winsorize(
    rewards: Floats, usual: Range | None = None, *, cap: float | None = None, known: ArrayLike = ()
) -> Winsorized:
    """Hold rewards to `cap` and to the `usual` range. The limits also cover `known` rewards of other rows."""
    top = np.inf if cap is None else cap
    capped = np.minimum(np.append(rewards, known), top)
    held = capped.clip(*usual) if usual else capped
    low, high, beyond = float(held.min()), float(held.max()), (held != capped)[: len(rewards)]
    notes = []
    if over := int(((rewards > top) & ~beyond).sum()):
        notes.append(f"{_rewards(over)} above rewards.cap counted as {top:g}.")
    if beyond.any():
        furthest = max(rewards[beyond], key=abs)
        notes.append(
            f"{_rewards(int(beyond.sum()))} far beyond all others (as far as {furthest:,.10g}) counted as "
            f"the nearer of {low:g} and {high:g}, until another of like size comes. "
            "To count it at once, set rewards.outliers to keep."
        )
    return Winsorized(low, high, " ".join(notes))


def usual_range(rewards: Floats, counts: Floats | None = None) -> Range:
    """The lowest and highest rewards that are no outliers. With `counts`, one stands for that many."""
    values, places = np.unique(rewards, return_inverse=True)
    largest_first = np.argsort(-np.abs(values), kind="stable")
    values, totals = values[largest_first], np.bincount(places, counts)[largest_first]
    outliers = 0
    for rest in range(1, len(values) - 1):
        if totals[rest - 1 :][of_like_size(values[rest - 1], values[rest - 1 :])].sum() > 1:
            break
        # The commonest reward is no witness, or a single click would be an outlier among the zeros.
        witnesses = totals[rest:].sum() - totals[rest:].max()
        if abs(values[rest - 1]) / (GAP * (1 + WITNESSES / witnesses)) > abs(values[rest]):
            outliers = rest
    return float(values[outliers:].min()), float(values[outliers:].max())


def of_like_size(reward: float, others: Floats) -> NDArray[np.bool_]:
    """Which of `others` have this reward's sign, and at least 1 / GAP of its size."""
    return np.asarray(np.sign(reward) * others >= abs(reward) / GAP)


def _rewards(count: int) -> str:
    return "1 reward" if count == 1 else f"{count:,} rewards"
