"""What each logged decision says of the difference between two policies. Rewards here lie in [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditflow.evaluation.estimators import Floats, Logged

CAP = 10
STANDARD_ERRORS = 2
_NOTHING = np.zeros(7)  # what `_sums` makes of no probability


@dataclass(frozen=True)
class Block:
    """Decisions, and what two policies would have done. Menus of like length share one, to spare padding."""

    logged: Logged
    candidate: Floats
    live: Floats  # NaN in rows where it is whatever made the log, and no more is known of that
    counts: Floats  # each row stands for this many equal ones
    units: Floats | None = None  # the number of each row's unit; NaN if it names none
    windows: Floats | None = None  # the number of each row's window
    learners: Floats | None = None  # how many of the models have learned it; by default, none
    cap: float = CAP  # on any weight

    def where(self, rows: NDArray[np.bool_]) -> "Block":
        """Return the block with only these rows."""
        if rows.all():
            return self

        def arrays_of(holder: object) -> dict[str, Any]:
            return {name: part[rows] for name, part in vars(holder).items() if isinstance(part, np.ndarray)}

        return replace(self, logged=Logged(**arrays_of(self.logged)), **arrays_of(self))

    @property
    def live_weight(self) -> Floats:
        """The live policy's importance weight in each row."""
        return np.nan_to_num(self.logged.at_chosen(self.live) / self.logged.probability, nan=1)


@dataclass(frozen=True)
class Scores:
    """What each row says of the difference, and the most that any one row could have said."""

    counts: Floats
    middle: Floats  # of the credited change
    low: Floats
    high: Floats
    worst: float
    best: float
    units: Floats
    uncredited: Floats  # the sums of `_sums`, for probability added and for probability taken away

    def estimate(self) -> tuple[float, float]:
        """Return the whole difference, and how far off its uncredited part may be."""
        (added, doubt), (taken, more_doubt) = (
            _corrected_value(sums, self.counts.sum()) for sums in self.uncredited
        )
        return moments(self.middle, self.counts)[0] + added - taken, doubt + more_doubt


def score(blocks: Sequence[Block]) -> Scores:
    """Score every row: doubly robust if it logged all its probabilities, and otherwise by the one it has."""
    parts, single = [], []
    for block in blocks:
        assert block.logged.served is not None
        whole = np.asarray(~np.isnan(block.logged.served).any(axis=1))
        if whole.any():
            parts.append(_doubly_robust(block.where(whole)))
        if not whole.all():
            single.append(block.where(~whole))
    if single:
        parts.append(_one_probability(single))
    return Scores(
        np.concatenate([scores.counts for scores in parts]),
        np.concatenate([scores.middle for scores in parts]),
        np.concatenate([scores.low for scores in parts]),
        np.concatenate([scores.high for scores in parts]),
        min(scores.worst for scores in parts),
        max(scores.best for scores in parts),
        np.concatenate([scores.units for scores in parts]),
        np.sum([scores.uncredited for scores in parts], axis=0),
    )


def live_value(blocks: Sequence[Block]) -> tuple[float, float]:
    """Return what the live policy earns, and how far off that may be."""
    sums = []
    for block in blocks:
        logged, expected = block.logged, block.logged.at_chosen(block.logged.predicted)
        direct = (block.live * logged.predicted).sum(axis=1)
        direct = np.where(np.isnan(direct), expected, direct)
        sums.append(_sums(1, direct, block.live_weight, logged.reward, expected, block.counts))
    return _corrected_value(np.sum(sums, axis=0), sum(block.counts.sum() for block in blocks))


def with_served(blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks with the distributions that were sampled from, or NaN where those are unknown.

    Rows that logged one probability give theirs away if every one of them agrees with the live policy, or
    with a uniform choice. A disagreement too rare to show is what the worst-case row stands for.
    """

    def live(block: Block) -> Floats:
        return block.live

    def uniform(block: Block) -> Floats:
        eligible = (block.candidate > 0) | (block.live > 0)
        return np.asarray(eligible / eligible.sum(axis=1, keepdims=True))

    def unknown(block: Block) -> NDArray[np.bool_]:
        served = block.logged.served
        return np.broadcast_to(served is None or np.isnan(served).any(axis=1), len(block.counts))

    def agrees(block: Block, guess: Floats) -> bool:
        rows, logged = unknown(block), block.logged
        return np.allclose(logged.at_chosen(guess)[rows], logged.probability[rows], rtol=1e-3, atol=0)

    def filled(block: Block, guess: Floats | float) -> Block:
        known = np.zeros_like(block.live) if block.logged.served is None else block.logged.served
        served = np.where(unknown(block)[:, None], guess, known)
        rival = np.where(np.isnan(block.live), served, block.live)
        return replace(block, logged=replace(block.logged, served=served), live=rival)

    if not any(unknown(block).any() for block in blocks):
        return list(blocks)
    for guess in (live, uniform):
        if all(agrees(block, guess(block)) for block in blocks):
            return [filled(block, guess(block)) for block in blocks]
    return [filled(block, np.nan) for block in blocks]


def bound(terms: Floats, counts: Floats, sign: int) -> float:
    """Return the lower (`sign` -1) or upper (`sign` 1) confidence bound of the terms' mean."""
    mean, variance = moments(terms, counts)
    return mean + sign * STANDARD_ERRORS * float(np.sqrt(variance / max(counts.sum() - 1, 1)))


def moments(terms: Floats, counts: Floats) -> tuple[float, float]:
    """Return the weighted mean and variance."""
    shares = counts / counts.sum()
    mean = float(shares @ terms)
    return mean, float(shares @ (terms - mean) ** 2)


def _doubly_robust(block: Block) -> Scores:
    logged, change, served = block.logged, block.candidate - block.live, block.logged.served
    assert served is not None
    credited = np.clip(change, -block.cap * served, block.cap * served)
    added, taken = np.maximum(change - credited, 0), np.maximum(credited - change, 0)
    weights = np.divide(credited, served, out=np.zeros_like(served), where=served > 0)
    direct, expected = (credited * logged.predicted).sum(axis=1), logged.at_chosen(logged.predicted)
    middle = direct + logged.at_chosen(weights) * (logged.reward - expected)
    may_lose, may_win = taken.sum(axis=1), added.sum(axis=1)
    unrewarded, rewarded = -weights * logged.predicted, weights * (1 - logged.predicted)
    worst = direct - may_lose + np.minimum(unrewarded, rewarded).min(axis=1)
    best = direct + may_win + np.maximum(unrewarded, rewarded).max(axis=1)

    def sums(excess: Floats) -> Floats:
        if not excess.any():
            return _NOTHING
        claimed = (excess * logged.predicted).sum(axis=1)
        weight = logged.at_chosen(excess) / logged.probability
        return _sums(excess.sum(axis=1), claimed, weight, logged.reward, expected, block.counts)

    uncredited = np.array([sums(added), sums(taken)])
    return Scores(
        block.counts,
        middle,
        middle - may_lose,
        middle + may_win,
        worst.min(),
        best.max(),
        _units([block]),
        uncredited,
    )


def _one_probability(blocks: Sequence[Block]) -> Scores:
    """Score rows that logged only the chosen action's probability.

    Nothing tells where the reward model lacks data, so it is not used. Nor can the uncredited change be
    read off each row: it shows as weight that the log holds less of than it should. That weight is
    charged at the mean reward, and at the highest as far as the shortfall is beyond chance.
    """
    least = min(block.logged.probability.min() for block in blocks)
    uncapped, moved, rise, fall, reward, counts = np.hstack([_changes(block, least) for block in blocks])
    weight = np.clip(uncapped, -CAP, CAP)
    usual = moments(reward, counts)[0]

    def side(sign: int, steepest: Floats) -> tuple[Floats, float, Floats]:
        missing = moved - np.maximum(sign * weight, 0)
        over_cap = np.maximum(sign * uncapped - CAP, 0)
        surely_missing = max(bound(missing, counts, -1), moments(over_cap, counts)[0])
        heaviest = min(steepest.max(), CAP)
        mass = max(moments(missing, counts)[0], 0) if over_cap.any() else surely_missing
        return (
            weight * reward + sign * (usual * missing + (1 - usual) * surely_missing),
            sign * (usual * moved.max() + (1 - usual) * (heaviest + surely_missing)),
            _sums(mass, 0, over_cap, reward, usual, counts),  # the middle has it at the mean reward already
        )

    (low, worst, taken), (high, best, added) = side(-1, fall), side(1, rise)
    return Scores(
        counts, weight * (reward - usual), low, high, worst, best, _units(blocks), np.array([added, taken])
    )


def _units(blocks: Sequence[Block]) -> Floats:
    return np.concatenate([np.nan * part.counts if part.units is None else part.units for part in blocks])


def _changes(block: Block, least: float) -> Floats:
    """Return each row's weight, moved probability, largest weights up and down, reward and count."""
    logged, change = block.logged, block.candidate - block.live
    weight = logged.at_chosen(block.candidate) / logged.probability - block.live_weight
    known = [np.maximum(change, 0).sum(axis=1), change.max(axis=1) / least, -change.min(axis=1) / least]
    # The logger's own weight is always 1, and what is moved from it is on average the weight below 0.
    of_logger = [np.maximum(-weight, 0), block.candidate.max(axis=1) / least, np.ones(len(weight))]
    return np.vstack([weight, np.where(np.isnan(known), of_logger, known), logged.reward, block.counts])


def _sums(
    mass: Floats | float,
    claimed: Floats | float,
    weight: Floats,
    reward: Floats,
    expected: Floats | float,
    counts: Floats,
) -> Floats:
    """Sum up some probability mass: how much it is, the reward predicted for it, and what it earned."""
    surprise = reward - expected
    terms = mass, claimed, weight**2, weight, *(weight * value for value in (expected, surprise, surprise**2))
    return np.array([(counts * term).sum() for term in terms])


def _corrected_value(sums: Floats, rows: float) -> tuple[float, float]:
    """Return the predicted reward, corrected by the rows that took those actions, and its error.

    The prediction weighs as much as the rows that it takes to see one reward, so a few zeros cannot undo it.
    """
    mass, claimed, squared_weights, weight, *weighted = sums.tolist()
    if not squared_weights:
        return claimed / rows, mass / rows
    expected, surprise, square = (total / weight for total in weighted)
    seen = weight**2 / squared_weights
    trust = seen / (seen + 1 / max(expected, expected + surprise, 1 / rows))
    doubt = STANDARD_ERRORS * (max(square - surprise**2, 0) / seen) ** 0.5 + 1 / (seen + 1)
    return (claimed + mass * trust * surprise) / rows, mass * min(doubt, 1) / rows
