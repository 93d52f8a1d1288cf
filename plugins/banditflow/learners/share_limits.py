"""Hold actions to a share of the decisions, as `max_share` asks. See docs/campaign.md.

A model has a price (a Lagrange multiplier) for each action that it would choose too often, and chooses the
action where its gain over the best other action exceeds the price. Without prices for the present limits,
every single decision is capped instead. All matrices are (contexts, actions).
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from banditflow.features.arrays import Floats, Indices, Mask
from banditflow.learners.base import Contexts, ProbabilitiesOver

FILE = "limits.json"
SOFTNESS = 0.15  # the temperature of the choice, as a share of the gains' standard deviation
ROUNDS = 8
Limits = Mapping[str, float]


class Prices(BaseModel):
    """The prices that hold a model to some limits."""

    limits: dict[str, float]
    prices: dict[str, float] = {}  # of the actions whose limit binds
    width: float = 1  # a temperature: near its price an action is chosen at random, so its effect stays known


class ScoredContexts(NamedTuple):
    """Some contexts, with a model's scores and probabilities for them."""

    contexts: Contexts
    scores: Floats
    probabilities_over: ProbabilitiesOver  # without the floor
    floor: float


def uniform(available: Mask) -> Floats:
    """Return equal probabilities for the available actions."""
    return np.asarray(available / available.sum(axis=1, keepdims=True))


def evenly(contexts: Contexts, limits: Limits) -> Floats:
    """Return probabilities that are as equal as the limits allow."""
    return capped(uniform(contexts.eligible), contexts, limits)


def with_floor(probabilities: Floats, share: float, even: Floats) -> Floats:
    """Return the mixture in which this share of the decisions follows the `even` probabilities."""
    return (1 - share) * probabilities + share * even


def capped(probabilities: Floats, contexts: Contexts, limits: Limits) -> Floats:
    """Cap every row at the limits, and share the excess in proportion among the other actions, if any."""
    if not limits:
        return probabilities
    caps, result = _by_cell(contexts, limits, np.inf), probabilities
    for _ in limits:
        full = result >= caps
        free = (probabilities * ~full).sum(axis=1, keepdims=True)
        remainder = 1 - np.where(full, caps, 0).sum(axis=1, keepdims=True)
        shared_out = np.where(full, caps, probabilities * remainder / np.where(free, free, 1))
        result = np.where(free > 0, shared_out, result)
    return result


def priced(scored: ScoredContexts, prices: Prices) -> Floats:
    """Return probabilities from a softmax over the priced actions and the best of the others."""
    contexts, scores, probabilities_over, floor = scored
    price, eligible = _by_cell(contexts, prices.prices, np.nan), contexts.eligible
    is_priced = eligible & ~np.isnan(price)
    is_priced &= (eligible & ~is_priced).any(axis=1, keepdims=True)
    others = eligible & ~is_priced
    gains = np.where(is_priced, scores - price - _best(scores, others), -np.inf) / prices.width
    top = np.maximum(gains.max(axis=1, keepdims=True), 0)
    odds, rest = np.exp(gains - top), np.exp(-top)
    probabilities = (odds + rest * probabilities_over(others)) / (odds.sum(axis=1, keepdims=True) + rest)
    return with_floor(probabilities, floor, evenly(contexts, prices.limits))


def groups_of(contexts: Contexts, limits: Limits) -> Indices:
    """Return every action's position in `limits`: `len(limits)` if it has no limit, and -1 for padding."""
    positions = _by_cell(contexts, {name: position for position, name in enumerate(limits)}, len(limits))
    return np.where(contexts.eligible, positions, -1).astype(np.intp)


def scaled(joint: Floats, groups: Indices, limits: Limits, scales: Mapping[str, float]) -> Floats:
    """Multiply the limited actions' probabilities by `scales`. `joint` is (contexts, policies, actions).

    What is taken off goes to the actions without a limit, in proportion. A menu with none stays as it is.
    """
    if not scales:
        return joint
    free = (groups == len(limits))[:, None]
    factors = np.array([*(scales.get(name, 1) for name in limits), 1])[groups][:, None]
    reduced = joint * np.where(free.any(axis=2, keepdims=True), factors, 1)
    excess, total = (joint - reduced).sum(axis=2, keepdims=True), (joint * free).sum(axis=2, keepdims=True)
    return np.asarray(reduced + excess * joint * free / np.where(total, total, 1))


def fit(scored: ScoredContexts, limits: Limits, min_width: float = 0) -> Prices:
    """Return prices that meet the limits: by bisection, in rounds, as one price moves demand to others."""
    contexts, prices = scored.contexts, Prices(limits=dict(limits))
    cells = {name: _by_cell(contexts, {name: 1}, 0) > 0 for name in limits}
    free = contexts.eligible & ~np.any(list(cells.values()), axis=0)
    has_alternative = contexts.eligible & ~free & free.any(axis=1, keepdims=True)
    if not len(gains := (scored.scores - _best(scored.scores, free))[has_alternative]):
        return prices
    prices.width = max(SOFTNESS * gains.std(), 1e-3 * np.abs(gains).max(), 1e-6, min_width)
    highest_price = np.ptp(scored.scores[contexts.eligible]) + 20 * prices.width
    cache: dict[bytes, Floats] = {}

    def cached_probabilities(available: Mask) -> Floats:
        if (key := available.tobytes()) not in cache:
            cache[key] = scored.probabilities_over(available)
        return cache[key]

    def excess_share(name: str) -> float:
        probabilities = priced(scored._replace(probabilities_over=cached_probabilities), prices)
        return float(probabilities[cells[name]].sum() / len(contexts) - limits[name])

    for _ in range(ROUNDS if len(limits) > 1 else 1):
        for name in limits:
            excess = excess_share(name)
            if excess > 1e-4 or (name in prices.prices and excess < -1e-4):
                low, high = -highest_price, highest_price
                for _ in range(40):
                    prices.prices[name] = middle = (low + high) / 2
                    if abs(excess := excess_share(name)) < 1e-5:
                        break
                    low, high = (middle, high) if excess > 0 else (low, middle)
    return prices


def _best(scores: Floats, among: Mask) -> Floats:
    return np.asarray(np.where(among, scores, -np.inf).max(axis=1, keepdims=True))


def _by_cell(contexts: Contexts, by_name: Mapping[str, float], default: float) -> Floats:
    names, numbers = contexts.numbered
    return np.asarray(np.array([*(by_name.get(name, default) for name in names), default], float)[numbers])
