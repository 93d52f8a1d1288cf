"""Whether a window's rewards still follow the live model's ranking of the actions."""

from typing import Any

import numpy as np

from banditflow.evaluation.estimators import Floats
from banditflow.learners.policy import ModelPolicy
from banditflow.store.rows import Rows

SCORED_ROWS = 1000  # of the rows that explored, and as many of the others
UNLIKELY = 0.1  # a probability below which a row explored


def measure(rows: Rows, policy: ModelPolicy) -> dict[str, Any]:
    """Return the fields of `Watch` that compare a model's predictions with the rewards of these rows.

    Only differences between the actions of one context count. A base rate, which scales them with the
    reward, and a feature that moves all actions alike, then leave the edge as it is.
    """
    weights = _sample_weights(rows.numbers("action_prob") < UNLIKELY)
    rows, weights = rows.where(weights > 0), weights[weights > 0] / weights.sum()
    examples = rows.examples()
    contexts, floor = examples.contexts, min(examples.reward.min(), 0)
    eligible, reward = contexts.eligible, examples.reward - floor
    served, predicted = rows.served(eligible.shape[1]), policy.rewards(contexts)
    if np.isnan(served).any():
        served = policy.probabilities(contexts)
    # A learner that predicts no rewards shows what it prefers by its probabilities.
    worth = eligible * (policy.probabilities(contexts) if predicted is None else predicted - floor)
    taken, sizes = worth[np.arange(len(rows)), examples.chosen], eligible.sum(axis=1)
    advantage, mean = taken - (served * worth).sum(axis=1), weights @ reward
    size, expected = weights @ advantage**2, weights @ taken
    if size < 1e-12 * expected**2 or mean <= 0 or expected <= 0:
        return {}
    scale, unit = mean / expected, mean / expected if predicted is None else 1
    # Where nearly nothing pays, the rewards' own variance would make a few zeros seem to tell much.
    spread = weights @ ((worth**2).sum(axis=1) / sizes - (worth.sum(axis=1) / sizes) ** 2)
    deviation = np.sqrt(weights @ (reward - mean) ** 2 + unit**2 * spread)
    slope = weights @ (advantage * (reward - mean)) / size
    error = deviation * np.linalg.norm(weights * advantage) / size
    return {
        "edge": (slope / scale, error / scale),
        "reversed_edge": None if predicted is None else -(weights @ (1 / (sizes - 1).clip(1))) / scale,
    }


def while_paying(reward: Floats, lines: Floats) -> float | None:
    """Return the mean reward from the first row that was paid to the last, which leaves out a feed's outage.

    `lines` counts each row's rewards, so that `rewards.default` is no payment.
    """
    paid = np.flatnonzero(reward * lines)
    if len(paid) < 2:
        return float(reward.mean()) if len(paid) else None
    return float(reward[paid[0] : paid[-1]].mean())


def _sample_weights(explored: np.ndarray) -> Floats:
    """Return how many rows each stands for, or 0. Those that explored tell most, and are thinned apart."""
    weights = np.zeros(len(explored))
    for rows in map(np.flatnonzero, (explored, ~explored)):
        step = len(rows) // (SCORED_ROWS + 1) + 1
        weights[rows[::step]] = step
    return weights
