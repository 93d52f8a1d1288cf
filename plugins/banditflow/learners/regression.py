"""The two regressions of the default learner. Each picks its own complexity from the data."""

import lightgbm
import numpy as np

from banditflow.learners.base import Floats
from banditflow.learners.features import Matrix

PENALTIES = np.geomspace(0.3, 3e5, 13)
MAX_TUNING_ROWS = 20_000
MIN_TREE_ROWS = 40
MAX_TREES = 200


def fit_ridge(inputs: Matrix, target: Floats) -> tuple[Floats, float]:
    """Weights and intercept, with the penalty that has the lowest leave-one-out error."""
    rows = len(target)
    intercept = float(target.sum() / (rows + 1))  # one imaginary zero keeps a single row from deciding
    if rows < 5 or not inputs.shape[1]:
        return np.zeros(inputs.shape[1]), intercept
    centre = inputs.mean(axis=0, dtype=float)
    centred, target = inputs - centre, target - target.mean()
    strengths, directions = np.linalg.eigh(centred.T @ centred)
    shrinkage = 1 / (strengths.clip(0)[:, None] + PENALTIES)
    weights = shrinkage * (directions.T @ (centred.T @ target))[:, None]

    sample = slice(None, None, -(rows // -MAX_TUNING_ROWS))
    rotated = centred[sample] @ directions
    leverage = rotated**2 @ shrinkage + 1 / rows
    errors = (((target[sample, None] - rotated @ weights) / (1 - leverage).clip(1e-6)) ** 2).mean(axis=0)
    best = directions @ weights[:, errors.argmin()]
    return best, intercept - float(centre @ best)


def fit_trees(inputs: Matrix, target: Floats, seed: int) -> lightgbm.Booster | None:
    """Boosted trees, as many as help on a held-out quarter; None if they do not clearly help."""
    if len(target) < MIN_TREE_ROWS or not inputs.shape[1] or np.ptp(target) == 0:
        return None
    options = {
        "objective": "l2",
        "learning_rate": 0.2,
        "num_leaves": 15,
        "min_data_in_leaf": 5,
        "lambda_l2": 1,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "num_threads": 1,  # the same model on any machine, and no OpenMP pool in a forked worker
        "verbosity": -1,
    }
    held = np.random.default_rng(seed).permutation(len(target)) < len(target) // 4
    trial = lightgbm.train(
        options,
        lightgbm.Dataset(inputs[~held], target[~held]),
        MAX_TREES,
        valid_sets=[lightgbm.Dataset(inputs[held], target[held])],
        callbacks=[lightgbm.early_stopping(8, verbose=False)],
    )
    gain = target[held] ** 2 - (target[held] - predict_trees(trial, inputs[held])) ** 2
    if gain.mean() <= gain.std() / np.sqrt(len(gain)):
        return None
    return lightgbm.train(options, lightgbm.Dataset(inputs, target), trial.best_iteration)


def predict_trees(trees: lightgbm.Booster, inputs: Matrix) -> Floats:
    return np.asarray(trees.predict(inputs, num_threads=1))
