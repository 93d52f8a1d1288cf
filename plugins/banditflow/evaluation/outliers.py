"""Rewards so few and so far beyond all others that they are taken for mistakes. See docs/gate.md.

Training, validation and the gate all see rewards through `tame`.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from banditflow.evaluation.estimators import Floats

GAP = 20  # how many times the size of every other reward a lone outlier has
WITNESSES = 20  # fewer other rewards than this say too little of what is usual, and widen the gap
MOST, MOST_SHARE = 10, 0.01  # more outliers than both of these are how the world pays
EXACT = 32  # the values at each end of a tally that are not rounded
Tally = tuple[tuple[float, int], ...]  # rewards in order, each with how often it came


@dataclass(frozen=True)
class Tamed:
    """The limits to which some rewards are held, and what that changes."""

    low: float
    high: float
    tally: Tally  # of these rewards and the known ones, with their outliers
    note: str
    known_note: str  # of an outlier among the known rewards alone

    def __call__(self, rewards: Floats) -> Floats:
        return np.clip(rewards, self.low, self.high)


def tame(rewards: Floats, known: Tally = (), *, cap: float | None = None, keep: bool = False) -> Tamed:
    """`known` are the rewards of other rows, which help to tell what is usual. `keep` spares outliers."""
    top = np.inf if cap is None else cap
    capped = np.minimum(rewards, top)
    every = tally(
        np.append(capped, [min(value, top) for value, _ in known]),
        np.append(np.ones(len(capped)), [count for _, count in known]),
    )
    low, high = (every[0][0], every[-1][0]) if keep else usual_range(every)
    beyond = (capped < low) | (capped > high)
    notes = []
    if over := int(((rewards > top) & ~beyond).sum()):
        notes.append(f"{_rewards(over)} above rewards.cap counted as {top:g}.")
    if beyond.any():
        furthest = max(rewards[beyond], key=abs)
        notes.append(
            f"{_rewards(int(beyond.sum()))} far beyond all others (as far as {furthest:,.10g}) counted as "
            f"the nearer of {low:g} and {high:g}. If such outliers are real, set rewards.outliers to keep."
        )
    earlier = [] if beyond.any() else [value for value, _ in every if not low <= value <= high]
    known_note = f"An outlier in training, {max(earlier, key=abs):,.10g}, is set aside." if earlier else ""
    return Tamed(low, high, every, " ".join(notes), known_note)


def usual_range(rewards: Tally) -> tuple[float, float]:
    """The lowest and highest that are no outliers. The more there are, the further out they must lie."""
    largest_first = sorted(rewards, key=lambda each: -abs(each[0]))
    counts = [count for _, count in largest_first]
    most = max(MOST, MOST_SHARE * (sum(counts) - max(counts)))
    outliers = 0
    for rest in range(1, len(counts) - 1):
        if sum(counts[:rest]) > most:
            break
        # The commonest reward is no witness, or a handful of clicks would be outliers among the zeros.
        witnesses = sum(counts[rest:]) - max(counts[rest:])
        gap = GAP * sum(counts[outliers:rest]) ** 2 * (1 + WITNESSES / witnesses)
        if abs(largest_first[rest - 1][0]) > gap * abs(largest_first[rest][0]):
            outliers = rest
    usual = [value for value, _ in largest_first[outliers:]]
    return min(usual), max(usual)


def tally(rewards: Floats, counts: Floats | None = None) -> Tally:
    """Short enough to store with a model, since all but the extremes are rounded."""
    values, places = np.unique(rewards, return_inverse=True)
    totals = np.bincount(places, counts, len(values))
    if len(middle := values[EXACT:-EXACT]):
        fractions, powers = np.frexp(middle)
        middle[:] = np.ldexp(np.trunc(fractions * 8) / 8, powers).clip(middle[0], middle[-1])
        values, places = np.unique(values, return_inverse=True)
        totals = np.bincount(places, totals)
    return tuple(zip(values.tolist(), totals.astype(int).tolist(), strict=True))


def overlaid(tallies: Iterable[Tally]) -> Tally:
    """One tally for models that may have learned the same rows, so that none of those counts twice."""
    most: Counter[float] = Counter()
    for each in tallies:
        most |= Counter(dict(each))
    return tuple(sorted(most.items()))


def _rewards(count: int) -> str:
    return "1 reward" if count == 1 else f"{count:,} rewards"
