"""Lone rewards so far beyond all others that they are taken for mistakes. See docs/gate.md.

A step finds them as it plans, in steps/outlier_search.py. Its job then sees rewards through `winsorize`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from banditflow.features.arrays import Floats, Mask
from banditflow.messages.message import Message, text_of

SIZE_RATIO = 20  # rewards within this factor are of like size
SMALL_SAMPLE = 20  # fewer other rewards than this at least double the gap that makes an outlier
Range = tuple[float, float]


@dataclass(frozen=True)
class Winsorized:
    """The limits to which rewards are clipped. Call it on rewards to clip them."""

    low: float
    high: float
    messages: tuple[Message, ...]

    @property
    def note(self) -> str:
        """What was changed, in words."""
        return text_of(self.messages)

    def __call__(self, rewards: Floats) -> Floats:
        return np.clip(rewards, self.low, self.high)

    def factors(self, rewards: Floats) -> Floats:
        """Return the factor by which clipping scales each reward, to apply it to that reward's shares."""
        return np.asarray(np.divide(self(rewards), rewards, out=np.ones(len(rewards)), where=rewards != 0))


def winsorize(
    rewards: Floats, usual: Range | None = None, *, cap: float | None = None, known: ArrayLike = ()
) -> Winsorized:
    """Return the limits that clip rewards to `cap` and `usual`. They also cover the `known` rewards."""
    top = np.inf if cap is None else cap
    capped = np.minimum(np.append(rewards, known), top)
    clipped = capped.clip(*usual) if usual else capped
    low, high = float(clipped.min()), float(clipped.max())
    is_outlier = (clipped != capped)[: len(rewards)]
    messages = []
    if over_cap := int(((rewards > top) & ~is_outlier).sum()):
        messages.append(Message.of("capped_rewards", count=over_cap, cap=top))
    if count := int(is_outlier.sum()):
        furthest = float(max(rewards[is_outlier], key=abs))
        messages.append(Message.of("outliers", count=count, furthest=furthest, low=low, high=high))
    return Winsorized(low, high, tuple(messages))


def usual_range(rewards: Floats, counts: Floats | None = None) -> Range:
    """Return the lowest and highest rewards that are no outliers. `counts` says how often each came."""
    values, value_index = np.unique(rewards, return_inverse=True)
    largest_first = np.argsort(-np.abs(values), kind="stable")
    values, totals = values[largest_first], np.bincount(value_index, counts)[largest_first]
    outliers = 0
    for cut in range(1, len(values) - 1):  # would values[:cut] be the outliers?
        if totals[cut - 1 :][of_like_size(values[cut - 1], values[cut - 1 :])].sum() > 1:
            break
        # Leave out the commonest reward, or a single click would be an outlier among the zeros.
        sample_size = totals[cut:].sum() - totals[cut:].max()
        if abs(values[cut - 1]) / (SIZE_RATIO * (1 + SMALL_SAMPLE / sample_size)) > abs(values[cut]):
            outliers = cut
    return float(values[outliers:].min()), float(values[outliers:].max())


def of_like_size(reward: float, others: Floats) -> Mask:
    """Return which of `others` have this reward's sign, and at least 1 / SIZE_RATIO of its size."""
    return np.asarray(np.sign(reward) * others >= abs(reward) / SIZE_RATIO)
