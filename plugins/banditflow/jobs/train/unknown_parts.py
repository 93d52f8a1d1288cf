"""Impute the parts of the reward that have not closed, so that any learner can learn from open windows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from banditflow.config.features import FeatureConfig
from banditflow.features.arrays import Floats
from banditflow.learners.base import Examples
from banditflow.learners.default.learner import posterior_means
from banditflow.learners.items import with_shorter_menus


def with_expected_parts(
    examples: Examples, parts: Iterable[Floats], seed: int, features: FeatureConfig | None
) -> Examples:
    """Add to each example what its unknown parts are expected to earn, by the examples that know them.

    `parts` has each weighted part of each example, with NaN where it is unknown. The rewards hold the others.
    """
    features = features or FeatureConfig()
    plain, by_rows = examples.reward, dict[bytes, Floats]()
    for values in parts:  # parts that are known in the same rows need only one regression
        plain = plain - np.nan_to_num(values)
        key = np.packbits(np.isnan(values)).tobytes()
        by_rows[key] = by_rows.get(key, 0) + values
    reward = examples.reward.copy()
    for values in by_rows.values():
        known, unknown = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values))
        if len(known) and len(unknown):
            closed = _taken_only(examples[known])
            # Where the closed rows say little, as of a new action, the plain reward predicts the part.
            slope = _slope(plain[known], values[known], closed.sample_weight)
            residuals = replace(closed, reward=values[known] - slope * plain[known])
            expected = posterior_means(residuals, _taken_only(examples[unknown]).contexts, features, seed)
            reward[unknown] += expected[:, 0] + slope * plain[unknown]
    return replace(examples, reward=reward)


def _slope(plain: Floats, values: Floats, weights: Floats | None) -> float:
    """Return the least-squares slope of a part on the plain reward."""
    centred = plain - np.average(plain, weights=weights)
    variance = np.average(centred**2, weights=weights)
    is_constant = variance <= 1e-18 * np.average(plain**2 + values**2, weights=weights)  # but for rounding
    return 0 if is_constant else float(np.average(centred * values, weights=weights) / variance)


def _taken_only(examples: Examples) -> Examples:
    """Return the examples, each with a menu of the action that was taken."""
    taken = with_shorter_menus(examples.contexts, examples.chosen[:, None].tolist())
    return replace(examples, contexts=taken, chosen=np.zeros_like(examples.chosen))
