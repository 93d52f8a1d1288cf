"""Turn slates into an example for each place, without the effect of position. See docs/catalogue.md."""

from collections.abc import Sequence

import numpy as np

from banditflow.evaluation.outliers import Winsorized
from banditflow.features.arrays import Features, Floats, Indices
from banditflow.features.selection import select_rows
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.items import select_actions
from banditflow.store.rows import Places

PRIOR_REWARDS = 2  # with fewer than these among the swappable pairs, the plain ratio counts for most
MIN_EFFECT = 0.05


def to_examples(
    contexts: Contexts, places: Places, clip: Winsorized, default_reward: float, weights: Floats
) -> tuple[Examples, Floats]:
    """Return an example for each place, and each position's effect. `clip` bounds a slate's total reward.

    Position scales how far a reward lies from `default_reward`, which a place without a reward gets.
    `weights` has the weight of each slate in a sample.
    """
    scale = clip.factors(np.bincount(places.rows, places.reward).astype(float))
    reward = places.reward * scale[places.rows]
    weight = weights[places.rows]
    effects = position_effects(places, weight * np.abs(reward - default_reward))
    menus: list[tuple[str, ...]] = []
    action_features: list[Sequence[Features] | None] = []
    chosen: list[int] = []
    for row, place, action in zip(places.rows.tolist(), places.places.tolist(), places.actions, strict=True):
        if place:  # a later place chooses from the previous menu, without the item just chosen
            remaining = [column for column in range(len(menus[-1])) if column != chosen[-1]]
            menus.append(menus[-1][: chosen[-1]] + menus[-1][chosen[-1] + 1 :])
            action_features.append(select_actions(action_features[-1], remaining))
        else:
            menus.append(contexts.actions[row])
            action_features.append(contexts.action_features[row])
        chosen.append(menus[-1].index(action))
    effect = effects[places.places]
    place_contexts = Contexts(select_rows(contexts.observations, places.rows), menus, action_features)
    # Dividing by the effect makes a lower place's reward noisier, so it weighs less.
    debiased = default_reward + (reward - default_reward) / effect
    return Examples(
        place_contexts, np.array(chosen, np.intp), places.probability, debiased, weight * effect
    ), effects


def position_effects(places: Places, reward: Floats) -> Floats:
    """Return what an item earns in each place, as a multiple of what it would earn in the first.

    Better items stand higher, so plain means overstate the effect. Here each pair of neighbours is weighted
    by the chance that it had come in the other order, so that each item counts alike in both places.
    """
    upper = np.flatnonzero(places.places[1:] > 0)  # the index of the higher place in each pair
    logged_order = places.order[upper]
    weights = 1 - np.where(np.isnan(logged_order), _order_by_weights(places, upper), logged_order)
    mean_reward = reward[reward > 0].mean() if reward.any() else 1
    prior, place = PRIOR_REWARDS * mean_reward, places.places[upper]
    above, below = (np.bincount(place, reward[rows]) + prior for rows in (upper, upper + 1))
    weighted_above, weighted_below = (
        np.bincount(place, weights * reward[rows]) for rows in (upper, upper + 1)
    )
    ratios = (weighted_below + prior * below / above) / (weighted_above + prior)
    return np.asarray(np.append(1, ratios.cumprod()).clip(MIN_EFFECT, 1 / MIN_EFFECT))


def describe_effects(effects: Floats) -> str:
    """Return the position effects as a sentence."""
    lower = ", ".join(f"{effect:.0%} in place {place}" for place, effect in enumerate(effects[1:], 2))
    return f"Compared with the first place, an item earns {lower}."


def _order_by_weights(places: Places, upper: Indices) -> Floats:
    """Return the chance of each pair's order, as if all places were drawn from one set of weights."""
    first = places.probability[upper]
    second = places.probability[upper + 1] * (1 - first)
    return np.asarray((1 - second) / (2 - first - second))
