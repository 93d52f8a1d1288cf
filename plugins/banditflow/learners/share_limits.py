"""Holds actions to a share of decisions. See docs/campaign.md.

A model has a price for each action that it would give too often, and gives it where its gain is above that.
Without prices for these limits, no single decision gives an action more than its share.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.features.arrays import Floats, Indices
from banditflow.learners.base import Contexts

FILE = "limits.json"
SOFTNESS = (
    0.15  # of the gains' deviation. Near its price an action is given by chance, so its effect stays known.
)
ROUNDS = 8
Limits = Mapping[str, float]


class Prices(BaseModel):
    limits: dict[str, float]
    prices: dict[str, float] = {}  # of the actions whose limit binds
    width: float = 1


class Scored(NamedTuple):
    """What a model says of some contexts."""

    contexts: Contexts
    worth: Floats
    among: Callable[[NDArray[np.bool_]], Floats]  # without the floor
    floor: float


def evenly(contexts: Contexts, limits: Limits) -> Floats:
    eligible = contexts.eligible
    return capped(eligible / eligible.sum(axis=1, keepdims=True), contexts, limits)


def capped(probabilities: Floats, contexts: Contexts, limits: Limits) -> Floats:
    """What is taken off goes to the actions with room, in proportion. A menu with none stays as it is."""
    if not limits:
        return probabilities
    caps, result = _by_cell(contexts, limits, np.inf), probabilities
    for _ in limits:
        full = result >= caps
        free = (probabilities * ~full).sum(axis=1, keepdims=True)
        room = 1 - np.where(full, caps, 0).sum(axis=1, keepdims=True)
        result = np.where(
            free > 0, np.where(full, caps, probabilities * room / np.where(free, free, 1)), result
        )
    return result


def priced(scored: Scored, prices: Prices) -> Floats:
    contexts, worth, among, floor = scored
    price, eligible = _by_cell(contexts, prices.prices, np.nan), contexts.eligible
    bound = eligible & ~np.isnan(price)
    bound &= (eligible & ~bound).any(axis=1, keepdims=True)
    others = eligible & ~bound
    gains = np.where(bound, worth - price - _best(worth, others), -np.inf) / prices.width
    top = np.maximum(gains.max(axis=1, keepdims=True), 0)
    odds, rest = np.exp(gains - top), np.exp(-top)
    chosen = (odds + rest * among(others)) / (odds.sum(axis=1, keepdims=True) + rest)
    return np.asarray((1 - floor) * chosen + floor * evenly(contexts, prices.limits))


def groups_of(contexts: Contexts, limits: Limits) -> Indices:
    """Each action's place in `limits`. One without a limit gets the place after the last, and padding -1."""
    places = _by_cell(contexts, {name: place for place, name in enumerate(limits)}, len(limits))
    return np.where(contexts.eligible, places, -1).astype(np.intp)


def scaled(joint: Floats, groups: Indices, limits: Limits, scales: Mapping[str, float]) -> Floats:
    """Multiply limited actions' probabilities, by row, model and action, with these scales.

    What is taken off goes to the actions without a limit, in proportion. A menu with none stays as it is.
    """
    if not scales:
        return joint
    free = (groups == len(limits))[:, None]
    factors = np.array([*(scales.get(name, 1) for name in limits), 1])[groups][:, None]
    kept = joint * np.where(free.any(axis=2, keepdims=True), factors, 1)
    room = (joint * free).sum(axis=2, keepdims=True)
    return np.asarray(
        kept + (joint - kept).sum(axis=2, keepdims=True) * joint * free / np.where(room, room, 1)
    )


def fit(scored: Scored, limits: Limits, least_width: float = 0) -> Prices:
    """One action at a time, by bisection, since each price sends demand to the others."""
    contexts, prices = scored.contexts, Prices(limits=dict(limits))
    cells = {name: _by_cell(contexts, {name: 1}, 0) > 0 for name in limits}
    free = contexts.eligible & ~np.any(list(cells.values()), axis=0)
    gains = (scored.worth - _best(scored.worth, free))[
        contexts.eligible & ~free & free.any(axis=1, keepdims=True)
    ]
    if not len(gains):
        return prices
    prices.width = max(SOFTNESS * gains.std(), 1e-3 * np.abs(gains).max(), 1e-6, least_width)
    reach = np.ptp(scored.worth[contexts.eligible]) + 20 * prices.width
    remembered: dict[bytes, Floats] = {}

    def among(left: NDArray[np.bool_]) -> Floats:
        if (key := left.tobytes()) not in remembered:
            remembered[key] = scored.among(left)
        return remembered[key]

    def excess(name: str) -> float:
        return float(
            priced(scored._replace(among=among), prices)[cells[name]].sum() / len(contexts) - limits[name]
        )

    for _ in range(ROUNDS if len(limits) > 1 else 1):
        for name in limits:
            off = excess(name)
            if off > 1e-4 or (name in prices.prices and off < -1e-4):
                low, high = -reach, reach
                for _ in range(40):
                    prices.prices[name] = middle = (low + high) / 2
                    if abs(off := excess(name)) < 1e-5:
                        break
                    low, high = (middle, high) if off > 0 else (low, middle)
    return prices


def _best(worth: Floats, among: NDArray[np.bool_]) -> Floats:
    return np.asarray(np.where(among, worth, -np.inf).max(axis=1, keepdims=True))


def _by_cell(contexts: Contexts, values: Mapping[str, float], otherwise: float) -> Floats:
    names, numbers = contexts.numbered
    return np.asarray(np.array([*(values.get(name, otherwise) for name in names), otherwise], float)[numbers])
