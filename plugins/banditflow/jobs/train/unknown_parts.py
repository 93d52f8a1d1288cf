"""Impute the parts of the reward that have not closed, so that any learner can learn from open windows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import DefaultLearnerConfig
from banditflow.features.arrays import Floats, Indices
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.items import select_actions, select_rows
from banditflow.learners.policy import ModelPolicy


def with_expected_parts(
    examples: Examples, parts: Iterable[Floats], seed: int, features: FeatureConfig | None
) -> Examples:
    """Add to each example what its unknown parts are expected to earn, by the examples that know them.

    `parts` has each weighted part of each example, with NaN where it is unknown. The rewards hold the others.
    """
    plain, by_rows = examples.reward, dict[bytes, Floats]()
    for values in parts:  # parts that are known in the same rows need only one regression
        plain = plain - np.nan_to_num(values)
        key = np.packbits(np.isnan(values)).tobytes()
        by_rows[key] = by_rows.get(key, 0) + values
    reward = examples.reward.copy()
    for values in by_rows.values():
        known, unknown = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values))
        if len(known) and len(unknown):
            closed = _taken(examples, known)
            # Where the closed rows say little, as of a new action, the plain reward foretells the part.
            slope = _slope(plain[known], values[known], closed.sample_weight)
            regression = ModelPolicy(DefaultLearnerConfig(), seed, features)
            regression.learn(replace(closed, reward=values[known] - slope * plain[known]))
            expected = regression.rewards(_taken(examples, unknown).contexts)
            assert expected is not None
            reward[unknown] += expected[:, 0] + slope * plain[unknown]
    return replace(examples, reward=reward)


def _slope(plain: Floats, values: Floats, weights: Floats | None) -> float:
    """Return the least-squares slope of a part on the plain reward."""
    centred = plain - np.average(plain, weights=weights)
    variance = np.average(centred**2, weights=weights)
    is_constant = variance <= 1e-18 * np.average(plain**2 + values**2, weights=weights)  # but for rounding
    return 0 if is_constant else float(np.average(centred * values, weights=weights) / variance)


def _taken(examples: Examples, rows: Indices) -> Examples:
    """Return these examples, each with a menu of the action that was taken."""
    contexts, cells = examples.contexts, list(zip(rows.tolist(), examples.chosen[rows].tolist(), strict=True))
    menus = [contexts.actions[row][column : column + 1] for row, column in cells]
    features = [select_actions(contexts.action_features[row], [column]) for row, column in cells]
    return replace(
        examples,
        contexts=Contexts(select_rows(contexts.observations, rows), menus, features),
        chosen=np.zeros(len(rows), np.intp),
        probability=examples.probability[rows],
        reward=examples.reward[rows],
        sample_weight=None if examples.sample_weight is None else examples.sample_weight[rows],
        periods=None if examples.periods is None else examples.periods[rows],
    )
