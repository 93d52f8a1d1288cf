"""Impute the parts of the reward that have not closed, so that any learner can learn from open windows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import DefaultLearnerConfig
from banditflow.features.arrays import Floats, Indices, batch_slices
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.default.learner import DefaultLearner
from banditflow.learners.items import contexts_without, select_actions, select_examples

BATCH_ROWS = 2048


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
            residuals = replace(closed, reward=values[known] - slope * plain[known])
            expected = _regress(
                residuals, _taken(examples, unknown).contexts, seed, features or FeatureConfig()
            )
            reward[unknown] += expected + slope * plain[unknown]
    return replace(examples, reward=reward)


def _regress(examples: Examples, contexts: Contexts, seed: int, features: FeatureConfig) -> Floats:
    """Return the default learner's prediction for contexts of one action.

    It takes posterior means: `rewards` drops what is not proved, which for a rare part would make it 0.
    """
    learner = DefaultLearner(DefaultLearnerConfig().learner_options(features), seed)
    learner.learn(replace(examples, contexts=contexts_without(examples.contexts, features.drop)))
    batches = (
        contexts_without(contexts[rows], features.drop) for rows in batch_slices(len(contexts), BATCH_ROWS)
    )
    return np.concatenate([learner.model.posterior_means(batch)[:, 0] for batch in batches])


def _slope(plain: Floats, values: Floats, weights: Floats | None) -> float:
    """Return the least-squares slope of a part on the plain reward."""
    centred = plain - np.average(plain, weights=weights)
    variance = np.average(centred**2, weights=weights)
    is_constant = variance <= 1e-18 * np.average(plain**2 + values**2, weights=weights)  # but for rounding
    return 0 if is_constant else float(np.average(centred * values, weights=weights) / variance)


def _taken(examples: Examples, rows: Indices) -> Examples:
    """Return these examples, each with a menu of the action that was taken."""
    examples = select_examples(examples, rows)
    contexts, columns = examples.contexts, examples.chosen.tolist()
    menus = [menu[column : column + 1] for menu, column in zip(contexts.actions, columns, strict=True)]
    features = list(map(select_actions, contexts.action_features, ([column] for column in columns)))
    return replace(examples, contexts=Contexts(contexts.observations, menus, features), chosen=0 * rows)
