"""The bound that decides whether a candidate may replace the live policy. See docs/gate.md.

A paired doubly-robust difference, made safe in two ways. A change is credited only up to CAP times the
logged probability, and the worst is assumed for the rest. One imaginary worst-case row stands for the
rare event that the log has not seen yet.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.evaluation.estimators import Floats, Logged

CAP = 10
STANDARD_ERRORS = 2
_GROWTH = np.geomspace(1.2, 1e9, 400)
Verdict = Literal["promote", "reject", "not_enough_evidence"]


class Comparison(BaseModel):
    """Candidate minus live, as shares of the live policy's value."""

    verdict: Verdict
    rows: int
    rewarded: int
    difference: float
    low: float
    high: float
    allowance: float  # the margin less the debt
    more_events: int | None = None  # about how many it would take to decide


@dataclass(frozen=True)
class _Scores:
    """What each row says of the difference, and the most that any one row could have said."""

    counts: Floats
    middle: Floats
    low: Floats
    high: Floats
    worst: float
    best: float


def compare(
    logged: Logged,
    candidate: Floats,
    live: Floats,
    *,
    reward_range: tuple[float, float],
    allowance: float,
    counts: Floats | None = None,
) -> Comparison:
    """`reward_range` is the lowest and highest reward seen anywhere, so that it can cover rare ones.

    With `counts`, each row stands for that many equal ones.
    """
    counts = np.ones(len(logged)) if counts is None else counts
    rows = int(counts.sum())
    bottom = min(0.0, reward_range[0], logged.reward.min())
    height = max(reward_range[1], logged.reward.max()) - bottom or 1.0
    # Scores are of rewards moved into [0, 1].
    reward = (logged.reward - bottom) / height
    predicted = np.clip((logged.predicted - bottom) / height, 0, 1)
    scaled = Logged(logged.chosen, logged.probability, reward, predicted, _served(logged, live))
    scores = _score(scaled, candidate - live, counts)

    # The margin is a share of this, so neither a lucky row nor a rare large refund may inflate it.
    earned = np.minimum(logged.at_chosen(live) / logged.probability, CAP) * logged.reward
    value = max(abs(_moments(earned, counts)[0]) / height, 1 / (rows + 1))
    with_extreme = np.append(scores.counts, 1)
    low = _bound(np.append(scores.low, scores.worst), with_extreme, -1) / value
    high = _bound(np.append(scores.high, scores.best), with_extreme, 1) / value
    verdict: Verdict = "promote" if low > -allowance else "reject" if high < 0 else "not_enough_evidence"
    undecided = verdict == "not_enough_evidence"
    return Comparison(
        verdict=verdict,
        rows=rows,
        rewarded=int(counts[logged.reward != 0].sum()),
        difference=_moments(scores.middle, scores.counts)[0] / value,
        low=low,
        high=high,
        allowance=allowance,
        more_events=_more_events(scores, _moments(reward, counts)[1], value, allowance)
        if undecided
        else None,
    )


def debt_after(debt: float, promoted: Comparison) -> float:
    """Promotions share one margin: each is charged what it may have lost, or repays what it surely won."""
    return max(0.0, debt - promoted.low)


def _served(logged: Logged, live: Floats) -> Floats:
    """The distributions sampled from, or NaN where they are not known.

    Rows that logged one probability give theirs away if every one of them agrees with the live policy, or
    with a uniform choice. A disagreement too rare to show is what the worst-case row stands for.
    """
    served = np.full_like(live, np.nan) if logged.served is None else logged.served
    unknown = np.asarray(np.isnan(served).any(axis=1))
    if unknown.any():
        for guess in (live, (live > 0) / (live > 0).sum(axis=1, keepdims=True)):
            if np.allclose(logged.at_chosen(guess)[unknown], logged.probability[unknown], rtol=1e-3, atol=0):
                return np.where(unknown[:, None], guess, served)
    return served


def _score(logged: Logged, change: Floats, counts: Floats) -> _Scores:
    served = logged.served
    assert served is not None
    whole = np.asarray(~np.isnan(served).any(axis=1))
    if whole.all():
        return _doubly_robust(logged, change, served, counts)

    def part(rows: NDArray[np.bool_]) -> Logged:
        return Logged(
            logged.chosen[rows], logged.probability[rows], logged.reward[rows], logged.predicted[rows]
        )

    parts = [_one_probability(part(~whole), change[~whole], counts[~whole])]
    if whole.any():
        parts.append(_doubly_robust(part(whole), change[whole], served[whole], counts[whole]))
    return _Scores(
        np.concatenate([scores.counts for scores in parts]),
        np.concatenate([scores.middle for scores in parts]),
        np.concatenate([scores.low for scores in parts]),
        np.concatenate([scores.high for scores in parts]),
        min(scores.worst for scores in parts),
        max(scores.best for scores in parts),
    )


def _doubly_robust(logged: Logged, change: Floats, served: Floats, counts: Floats) -> _Scores:
    credited = np.clip(change, -CAP * served, CAP * served)
    excess = change - credited
    weights = np.divide(credited, served, out=np.zeros_like(served), where=served > 0)
    direct = (credited * logged.predicted).sum(axis=1)
    middle = direct + logged.at_chosen(weights) * (logged.reward - logged.at_chosen(logged.predicted))
    may_lose, may_win = np.maximum(-excess, 0).sum(axis=1), np.maximum(excess, 0).sum(axis=1)
    unrewarded, rewarded = -weights * logged.predicted, weights * (1 - logged.predicted)
    worst = direct - may_lose + np.minimum(unrewarded, rewarded).min(axis=1)
    best = direct + may_win + np.maximum(unrewarded, rewarded).max(axis=1)
    return _Scores(counts, middle, middle - may_lose, middle + may_win, worst.min(), best.max())


def _one_probability(logged: Logged, change: Floats, counts: Floats) -> _Scores:
    """For rows that logged the chosen action's probability alone.

    Nothing tells where the reward model lacks data, so it is not used. Nor can the uncredited change be
    read off each row: it shows as weight that the log holds less of than it should. That weight is
    charged at the mean reward, and at the highest as far as the shortfall is beyond chance.
    """
    uncapped = logged.at_chosen(change) / logged.probability
    weight = np.clip(uncapped, -CAP, CAP)
    moved = np.maximum(change, 0).sum(axis=1)
    usual = _moments(logged.reward, counts)[0]

    def side(sign: int) -> tuple[Floats, float]:
        missing = moved - np.maximum(sign * weight, 0)
        seen_over_cap = _moments(np.maximum(sign * uncapped - CAP, 0), counts)[0]
        surely_missing = max(_bound(missing, counts, -1), seen_over_cap)
        heaviest = min((sign * change).max() / logged.probability.min(), CAP)
        return (
            weight * logged.reward + sign * (usual * missing + (1 - usual) * surely_missing),
            sign * (usual * moved.max() + (1 - usual) * (heaviest + surely_missing)),
        )

    (low, worst), (high, best) = side(-1), side(1)
    return _Scores(counts, weight * (logged.reward - usual), low, high, worst, best)


def _more_events(scores: _Scores, reward_variance: float, value: float, allowance: float) -> int:
    """The rows at which the bound would reach a verdict if the estimate held, less those in hand."""
    rows = scores.counts.sum()
    mean, variance = _moments(scores.middle, scores.counts)
    # Only a canary measures the uncredited change, and on half the traffic it does so with this variance.
    variance += 2 * max(_moments(scores.high - scores.low, scores.counts)[0], 0) * reward_variance
    # A candidate right on the threshold would take for ever, so resolve no finer than 1%.
    distance = max(mean + allowance * value, -mean, 0.01 * value)
    extreme = max(-scores.worst, scores.best)
    sizes = rows * _GROWTH
    reach = extreme / sizes + STANDARD_ERRORS * np.sqrt((variance + extreme**2 / sizes) / sizes)
    enough = sizes[min(int((reach >= distance).sum()), len(sizes) - 1)]
    return int(float(f"{np.ceil(enough - rows):.2g}"))


def _bound(terms: Floats, counts: Floats, sign: int) -> float:
    mean, variance = _moments(terms, counts)
    return mean + sign * STANDARD_ERRORS * float(np.sqrt(variance / max(counts.sum() - 1, 1)))


def _moments(terms: Floats, counts: Floats) -> tuple[float, float]:
    shares = counts / counts.sum()
    mean = float(shares @ terms)
    return mean, float(shares @ (terms - mean) ** 2)
