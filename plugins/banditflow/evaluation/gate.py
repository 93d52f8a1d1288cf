"""The bound that decides whether a candidate may replace the live policy. See docs/gate.md.

A paired doubly-robust difference, made safe in two ways. A change is credited only up to CAP times the
logged probability, and the worst is assumed for the rest. One imaginary worst-case row stands for the
rare event that the log has not seen yet.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from banditflow.evaluation.estimators import Floats, Logged, standard_error

CAP = 10
STANDARD_ERRORS = 2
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
    middle: Floats
    low: Floats
    high: Floats
    worst: float
    best: float


def compare(
    logged: Logged, candidate: Floats, live: Floats, *, reward_range: tuple[float, float], allowance: float
) -> Comparison:
    """`reward_range` is the lowest and highest reward seen anywhere, so that it can cover rare ones."""
    bottom = min(0.0, reward_range[0], logged.reward.min())
    height = max(reward_range[1], logged.reward.max()) - bottom or 1.0
    # From here on, rewards lie in [0, 1].
    reward = (logged.reward - bottom) / height
    predicted = np.clip((logged.predicted - bottom) / height, 0, 1)
    scaled = Logged(logged.chosen, logged.probability, reward, predicted, logged.served)
    scores = _score(scaled, candidate - live)

    value = max(float((logged.at_chosen(live) / logged.probability * reward).mean()), 1 / (len(logged) + 1))
    lows, highs = np.append(scores.low, scores.worst), np.append(scores.high, scores.best)
    low = (lows.mean() - STANDARD_ERRORS * standard_error(lows)) / value
    high = (highs.mean() + STANDARD_ERRORS * standard_error(highs)) / value
    verdict: Verdict = "promote" if low > -allowance else "reject" if high < 0 else "not_enough_evidence"
    return Comparison(
        verdict=verdict,
        rows=len(logged),
        rewarded=np.count_nonzero(logged.reward),
        difference=scores.middle.mean() / value,
        low=low,
        high=high,
        allowance=allowance,
        more_events=_more_events(scores, value, allowance) if verdict == "not_enough_evidence" else None,
    )


def debt_after(debt: float, promoted: Comparison) -> float:
    """Promotions share one margin: each is charged what it may have lost, or repays what it surely won."""
    return max(0.0, debt - promoted.low)


def _score(logged: Logged, change: Floats) -> _Scores:
    served = np.full_like(change, np.nan) if logged.served is None else logged.served
    whole = np.asarray(~np.isnan(served).any(axis=1))

    def part(rows: np.ndarray) -> Logged:
        return Logged(
            logged.chosen[rows], logged.probability[rows], logged.reward[rows], logged.predicted[rows]
        )

    parts = []
    if whole.any():
        parts.append(_doubly_robust(part(whole), change[whole], served[whole]))
    if not whole.all():
        parts.append(_one_probability(part(~whole), change[~whole]))
    return _Scores(
        np.concatenate([scores.middle for scores in parts]),
        np.concatenate([scores.low for scores in parts]),
        np.concatenate([scores.high for scores in parts]),
        min(scores.worst for scores in parts),
        max(scores.best for scores in parts),
    )


def _doubly_robust(logged: Logged, change: Floats, served: Floats) -> _Scores:
    credited = np.clip(change, -CAP * served, CAP * served)
    excess = change - credited
    weights = np.divide(credited, served, out=np.zeros_like(served), where=served > 0)
    direct = (credited * logged.predicted).sum(axis=1)
    middle = direct + logged.at_chosen(weights) * (logged.reward - logged.at_chosen(logged.predicted))
    may_lose, may_win = np.maximum(-excess, 0).sum(axis=1), np.maximum(excess, 0).sum(axis=1)
    unrewarded, rewarded = -weights * logged.predicted, weights * (1 - logged.predicted)
    worst = direct - may_lose + np.minimum(unrewarded, rewarded).min(axis=1)
    best = direct + may_win + np.maximum(unrewarded, rewarded).max(axis=1)
    return _Scores(middle, middle - may_lose, middle + may_win, worst.min(), best.max())


def _one_probability(logged: Logged, change: Floats) -> _Scores:
    """For rows that logged the chosen action's probability alone.

    Nothing tells where the reward model lacks data, so it is not used. Nor can the uncredited change be
    read off each row: it shows as weight that the log holds less of than it should.
    """
    uncapped = logged.at_chosen(change) / logged.probability
    weight = np.clip(uncapped, -CAP, CAP)
    middle = weight * logged.reward

    def uncredited(sign: int) -> float:
        missing = np.maximum(sign * change, 0).sum(axis=1) - np.maximum(sign * weight, 0)
        beyond_chance = missing.mean() - STANDARD_ERRORS * standard_error(missing)
        return float(max(beyond_chance, np.maximum(sign * uncapped - CAP, 0).mean()))

    rarest = logged.probability.min()
    worst, best = max(change.min() / rarest, -CAP), min(change.max() / rarest, CAP)
    return _Scores(middle, middle - uncredited(-1), middle + uncredited(1), worst, best)


def _more_events(scores: _Scores, value: float, allowance: float) -> int:
    """The rows at which the bound would reach a verdict if the estimate held, less those in hand."""
    rows, mean = len(scores.middle), scores.middle.mean()
    # A candidate right on the threshold would take for ever, so resolve no finer than 1%.
    distance = max(mean + allowance * value, -mean, 0.01 * value)
    extreme = max(-scores.worst, scores.best)
    sizes = rows * np.geomspace(1.2, 1e9, 400)
    reach = extreme / sizes + STANDARD_ERRORS * np.sqrt((scores.middle.var() + extreme**2 / sizes) / sizes)
    enough = sizes[min(int((reach >= distance).sum()), len(sizes) - 1)]
    return int(float(f"{np.ceil(enough - rows):.2g}"))
