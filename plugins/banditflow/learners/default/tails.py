"""Reduce the noise of heavy-tailed rewards, such as revenue, watch time or timeouts.

A few extreme rewards can make up most of a regression's noise. So each reward is split into a body, whose
residual is clipped as in a Huber regression, and an excess. The excess is not dropped but replaced by its
expected value, so an action that often pays an extreme reward keeps that advantage. These rewards are real,
unlike the single mistaken ones that evaluation/outliers.py clips before any learner sees them.
"""

from collections.abc import Callable

import numpy as np

from banditflow.features.arrays import Floats, Indices
from banditflow.learners.default.reward_model import mean_and_deviation

BODY_SHARE = 0.6  # of the sum of absolute values. It is over a half, so a reward with two values has no tail.
CLIPPED_PER_ROOT = 4  # at most 4√n of n rows are clipped, so any bias fades with more data
HEAVY_TAIL = 0.85  # a tail is heavy if the clipped values explain less than this share of the variance
MIN_ACTION_VARIANCE = 0.001  # of the actions' mean excesses, as a share of the variance of one row's


def excess_of(target: Floats, predict: Callable[[], Floats]) -> Floats | None:
    """Return each row's excess, or None unless both the centred target and its residuals have heavy tails."""
    return None if _beyond_clip(target) is None else _beyond_clip(target - predict())


def expected_by_action(excess: Floats, actions: Indices, weights: Floats) -> Floats:
    """Return for each row its action's mean excess, shrunk towards the overall mean (empirical Bayes)."""
    rows, (mean, deviation) = np.bincount(actions, weights), mean_and_deviation(excess, weights)
    deviations, noise = np.bincount(actions, weights * (excess - mean)) / rows, deviation**2
    between = max((float(rows @ deviations**2) - noise * (len(rows) - 1)) / len(excess), 0)
    prior_rows = noise / (between + MIN_ACTION_VARIANCE * noise)
    return np.asarray(mean + deviations * rows / (rows + prior_rows))[actions]


def _beyond_clip(values: Floats) -> Floats | None:
    """Return what clipping takes from these centred values, or None if their tails are light."""
    sizes = np.sort(np.abs(values))
    most_clipped = min(int(CLIPPED_PER_ROOT * np.sqrt(len(sizes))), len(sizes))
    limit = max(sizes[sizes.cumsum().searchsorted(BODY_SHARE * sizes.sum())], sizes[-most_clipped])
    clipped = values.clip(-limit, limit)
    is_heavy = (clipped @ values) ** 2 < HEAVY_TAIL * (clipped @ clipped) * (values @ values)
    return values - clipped if is_heavy else None
