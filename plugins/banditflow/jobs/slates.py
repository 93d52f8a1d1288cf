"""Turn slates into an example for each place, without the effect of position. See docs/catalogue.md."""

from collections.abc import Callable, Sequence

import numpy as np

from banditflow.features.arrays import Features, Floats, Indices
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.items import select_actions, select_rows
from banditflow.store.rows import Places

PRIOR_REWARDS = 2  # with fewer than these among the swappable pairs, the plain ratio counts for most
LEAST_EFFECT = 0.05


def by_place(
    contexts: Contexts, places: Places, limit: Callable[[Floats], Floats], unpaid: float
) -> tuple[Examples, Floats]:
    """Return an example for each place, and each position's effect. `limit` bounds a slate's total reward.

    Position scales how far a reward lies from `unpaid`, the reward of a place that gets none.
    """
    totals = np.bincount(places.rows, places.reward).astype(float)
    reward = (
        places.reward
        * np.divide(limit(totals), totals, out=np.ones(len(totals)), where=totals != 0)[places.rows]
    )
    effects = position_effects(places, np.abs(reward - unpaid))
    menus: list[tuple[str, ...]] = []
    described: list[Sequence[Features] | None] = []
    chosen: list[int] = []
    for row, place, action in zip(places.rows.tolist(), places.places.tolist(), places.actions, strict=True):
        if place:
            left = [column for column in range(len(menus[-1])) if column != chosen[-1]]
            menus.append(menus[-1][: chosen[-1]] + menus[-1][chosen[-1] + 1 :])
            described.append(select_actions(described[-1], left))
        else:
            menus.append(contexts.actions[row])
            described.append(contexts.action_features[row])
        chosen.append(menus[-1].index(action))
    effect = effects[places.places]
    by_row = Contexts(select_rows(contexts.observations, places.rows), menus, described)
    # Dividing by the effect makes a lower place's reward noisier, so it weighs less.
    worth = unpaid + (reward - unpaid) / effect
    return Examples(by_row, np.array(chosen, np.intp), places.probability, worth, effect), effects


def position_effects(places: Places, reward: Floats) -> Floats:
    """Return what an item earns in each place, as a multiple of what it would earn in the first.

    Better items stand higher, so plain means overstate the effect. Here each pair of neighbours is weighted
    by the chance that it had come in the other order, so that each item counts alike in both places.
    """
    upper = np.flatnonzero(places.places[1:] > 0)
    weights = 1 - np.where(
        np.isnan(places.order[upper]), _order_by_weights(places, upper), places.order[upper]
    )
    typical = reward[reward > 0].mean() if reward.any() else 1
    prior, place = PRIOR_REWARDS * typical, places.places[upper]
    above, below = (np.bincount(place, reward[rows]) + prior for rows in (upper, upper + 1))
    fair_above, fair_below = (np.bincount(place, weights * reward[rows]) for rows in (upper, upper + 1))
    ratios = (fair_below + prior * below / above) / (fair_above + prior)
    return np.asarray(np.append(1, ratios.cumprod()).clip(LEAST_EFFECT, 1 / LEAST_EFFECT))


def describe_effects(effects: Floats) -> str:
    """Return the position effects as a sentence."""
    lower = ", ".join(f"{effect:.0%} in place {place}" for place, effect in enumerate(effects[1:], 2))
    return f"Of what an item earns in the first place, it earns {lower}."


def _order_by_weights(places: Places, upper: Indices) -> Floats:
    """Return the chance of each pair's order, as if all places were drawn from one set of weights."""
    first = places.probability[upper]
    second = places.probability[upper + 1] * (1 - first)
    return np.asarray((1 - second) / (2 - first - second))
