"""Doubly robust scores: each row's estimate of the difference between two policies, for rewards in [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from banditflow.evaluation.estimators import Logged, estimator_terms
from banditflow.evaluation.variance import moments, variance_of_mean
from banditflow.features.arrays import Floats, Mask

CAP = 10  # on importance weights
STANDARD_ERRORS = 2
_ZERO_SUMS = np.zeros(7)  # what `_sums` returns for no probability mass


@dataclass(frozen=True)
class Block:
    """Decisions, and what two policies would have done. Menus of like length share one, to spare padding."""

    logged: Logged
    candidate: Floats
    live: Floats  # NaN in rows where it is whatever made the log, and no more is known of that
    counts: Floats  # each row stands for this many equal ones
    units: Floats | None = None  # the number of each row's unit; NaN if it names none
    windows: Floats | None = None  # the number of each row's window
    times_learned: Floats | None = None  # how many of the models have learned the row; by default, none
    groups: Floats | None = None  # in a sample, each row's row group, as `variance_of_groups` takes them
    cap: float = CAP  # on any weight

    def where(self, rows: Mask) -> "Block":
        """Return the block with only these rows."""
        if rows.all():
            return self

        def arrays_of(holder: object) -> dict[str, Any]:
            return {name: part[rows] for name, part in vars(holder).items() if isinstance(part, np.ndarray)}

        return replace(self, logged=Logged(**arrays_of(self.logged)), **arrays_of(self))

    @property
    def live_weight(self) -> Floats:
        """The live policy's importance weight in each row."""
        return self.logged.weights(self.live)


@dataclass(frozen=True)
class DifferenceScores:
    """Each row's estimate of candidate minus live, and the extremes that any one row could have had.

    A change of probability is *credited* up to the cap on weights. The excess is *uncredited*.
    """

    counts: Floats
    middle: Floats  # the estimate for the credited change
    low: Floats  # with the worst assumed for the uncredited change
    high: Floats  # and with the best
    worst: float
    best: float
    units: Floats
    groups: Floats
    uncredited: Floats  # the sums of `_sums`, for probability added and for probability taken away

    def estimate(self) -> tuple[float, float]:
        """Return the whole difference, and how far off its uncredited part may be."""
        added, added_error = _corrected_value(self.uncredited[0], self.counts.sum())
        removed, removed_error = _corrected_value(self.uncredited[1], self.counts.sum())
        return moments(self.middle, self.counts)[0] + added - removed, added_error + removed_error


def difference_scores(blocks: Sequence[Block]) -> DifferenceScores:
    """Score every row: doubly robust if it logged all its probabilities, and otherwise by the one it has."""
    parts, chosen_only = [], []
    for block in blocks:
        assert block.logged.served is not None
        has_distribution = np.asarray(~np.isnan(block.logged.served).any(axis=1))
        if has_distribution.any():
            parts.append(_doubly_robust(block.where(has_distribution)))
        if not has_distribution.all():
            chosen_only.append(block.where(~has_distribution))
    if chosen_only:
        parts.append(_one_probability(chosen_only))
    return DifferenceScores(
        np.concatenate([scores.counts for scores in parts]),
        np.concatenate([scores.middle for scores in parts]),
        np.concatenate([scores.low for scores in parts]),
        np.concatenate([scores.high for scores in parts]),
        min(scores.worst for scores in parts),
        max(scores.best for scores in parts),
        np.concatenate([scores.units for scores in parts]),
        np.concatenate([scores.groups for scores in parts]),
        np.sum([scores.uncredited for scores in parts], axis=0),
    )


def live_value(blocks: Sequence[Block]) -> tuple[float, float]:
    """Return what the live policy earns, and how far off that may be."""
    sums = []
    for block in blocks:
        reward, weight, direct, expected = estimator_terms(block.logged, block.live)
        sums.append(_sums(1, direct, weight, reward, expected, block.counts))
    return _corrected_value(np.sum(sums, axis=0), sum(block.counts.sum() for block in blocks))


def with_served(blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks with the distributions that were sampled from, or NaN where those are unknown.

    Where rows logged only one probability, infer the live or the uniform policy if all of them agree with it.
    The worst-case row covers a disagreement that is too rare to show.
    """

    def live(block: Block) -> Floats:
        return block.live

    def uniform(block: Block) -> Floats:
        eligible = (block.candidate > 0) | (block.live > 0)
        return np.asarray(eligible / eligible.sum(axis=1, keepdims=True))

    def unknown(block: Block) -> Mask:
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
    return moments(terms, counts)[0] + sign * STANDARD_ERRORS * float(variance_of_mean(terms, counts) ** 0.5)


def _doubly_robust(block: Block) -> DifferenceScores:
    logged, change, served = block.logged, block.candidate - block.live, block.logged.served
    assert served is not None
    credited = np.clip(change, -block.cap * served, block.cap * served)
    added, removed = np.maximum(change - credited, 0), np.maximum(credited - change, 0)
    weights = np.divide(credited, served, out=np.zeros_like(served), where=served > 0)
    direct, expected = (credited * logged.predicted).sum(axis=1), logged.at_chosen(logged.predicted)
    middle = direct + logged.at_chosen(weights) * (logged.reward - expected)
    may_lose, may_win = removed.sum(axis=1), added.sum(axis=1)
    unrewarded, rewarded = -weights * logged.predicted, weights * (1 - logged.predicted)
    worst = direct - may_lose + np.minimum(unrewarded, rewarded).min(axis=1)
    best = direct + may_win + np.maximum(unrewarded, rewarded).max(axis=1)

    def sums(excess: Floats) -> Floats:
        if not excess.any():
            return _ZERO_SUMS
        predicted = (excess * logged.predicted).sum(axis=1)
        weight = logged.weights(excess)
        return _sums(excess.sum(axis=1), predicted, weight, logged.reward, expected, block.counts)

    uncredited = np.array([sums(added), sums(removed)])
    return DifferenceScores(
        block.counts,
        middle,
        middle - may_lose,
        middle + may_win,
        worst.min(),
        best.max(),
        _units([block]),
        _groups([block]),
        uncredited,
    )


def _one_probability(blocks: Sequence[Block]) -> DifferenceScores:
    """Score rows that logged only the chosen action's probability.

    Nothing tells where the reward model lacks data, so it is not used. Nor can the uncredited change be
    read off each row: it shows as weight that the log holds less of than it should. That weight is
    charged at the mean reward, and at the highest as far as the shortfall is beyond chance.
    """
    min_probability = min(block.logged.probability.min() for block in blocks)
    changes = np.hstack([_changes(block, min_probability) for block in blocks])
    uncapped, moved, max_up, max_down, reward, counts = changes
    weight = np.clip(uncapped, -CAP, CAP)
    mean_reward = moments(reward, counts)[0]

    def side(sign: int, max_weights: Floats) -> tuple[Floats, float, Floats]:
        """Return the lower (`sign` -1) or upper scores, their extreme, and the uncredited sums."""
        missing = moved - np.maximum(sign * weight, 0)
        over_cap = np.maximum(sign * uncapped - CAP, 0)
        surely_missing = max(bound(missing, counts, -1), moments(over_cap, counts)[0])
        max_weight = min(max_weights.max(), CAP)
        mass = max(moments(missing, counts)[0], 0) if over_cap.any() else surely_missing
        # The sums predict 0, since `middle` already counts this mass at the mean reward.
        return (
            weight * reward + sign * (mean_reward * missing + (1 - mean_reward) * surely_missing),
            sign * (mean_reward * moved.max() + (1 - mean_reward) * (max_weight + surely_missing)),
            _sums(mass, 0, over_cap, reward, mean_reward, counts),
        )

    (low, worst, removed), (high, best, added) = side(-1, max_down), side(1, max_up)
    return DifferenceScores(
        counts,
        weight * (reward - mean_reward),
        low,
        high,
        worst,
        best,
        _units(blocks),
        _groups(blocks),
        np.array([added, removed]),
    )


def _units(blocks: Sequence[Block]) -> Floats:
    return np.concatenate([np.nan * part.counts if part.units is None else part.units for part in blocks])


def _groups(blocks: Sequence[Block]) -> Floats:
    return np.concatenate(
        [np.ones((len(block.counts), 2)) if block.groups is None else block.groups for block in blocks]
    )


def _changes(block: Block, min_probability: float) -> Floats:
    """Return each row's weight, moved probability, largest weights up and down, reward and count."""
    logged, change = block.logged, block.candidate - block.live
    weight = logged.weights(block.candidate) - block.live_weight
    known = [
        np.maximum(change, 0).sum(axis=1),
        change.max(axis=1) / min_probability,
        -change.min(axis=1) / min_probability,
    ]
    # The logging policy's weight is always 1, and what is moved from it is on average the weight below 0.
    fallback = [np.maximum(-weight, 0), block.candidate.max(axis=1) / min_probability, np.ones(len(weight))]
    return np.vstack([weight, np.where(np.isnan(known), fallback, known), logged.reward, block.counts])


def _sums(
    mass: Floats | float,
    predicted: Floats | float,
    weight: Floats,
    reward: Floats,
    expected: Floats | float,
    counts: Floats,
) -> Floats:
    """Return the sums for `_corrected_value`: of a probability mass, its predicted reward and residuals."""
    residual = reward - expected
    weighted = (weight * value for value in (expected, residual, residual**2))
    terms = mass, predicted, weight**2, weight, *weighted
    return np.array([(counts * term).sum() for term in terms])


def _corrected_value(sums: Floats, rows: float) -> tuple[float, float]:
    """Return the predicted reward, corrected by the rows that took those actions, and its error.

    The correction is shrunk, so that a few zeros cannot undo the prediction: its prior weight is the number
    of rows that it takes to see one reward.
    """
    mass, predicted, squared_weights, weight, *weighted = sums.tolist()
    if not squared_weights:
        return predicted / rows, mass / rows
    expected, residual, squared_residual = (total / weight for total in weighted)
    effective_rows = weight**2 / squared_weights
    shrinkage = effective_rows / (effective_rows + 1 / max(expected, expected + residual, 1 / rows))
    variance = max(squared_residual - residual**2, 0)
    error = STANDARD_ERRORS * (variance / effective_rows) ** 0.5 + 1 / (effective_rows + 1)
    return (predicted + mass * shrinkage * residual) / rows, mass * min(error, 1) / rows
