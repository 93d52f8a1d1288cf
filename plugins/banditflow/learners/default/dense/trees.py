"""Boosted trees, for the thresholds and sharp interactions that a smooth regression leaves."""

import re

import lightgbm
import numpy as np

from banditflow.features.arrays import Floats, Indices, Matrix
from banditflow.learners.default.reward_model import STANDARD_ERRORS

MIN_ROWS = 200
MAX_TREES = 60
MIN_GAIN = 0.03  # of the variance explained already: trees cost more to serve than all the rest


def tree_inputs(heads: Indices, raw: Matrix, action_raw: Matrix) -> Matrix:
    """Return the trees' inputs: the head, which is a category, the context, and the action's features."""
    return np.hstack([heads[:, None].astype(np.float32), raw, action_raw])


def fit_trees(
    inputs: Matrix, target: Floats, sample_weight: Floats, explained: float, seed: int
) -> lightgbm.Booster | None:
    """Return as many trees as help on a validation quarter of the rows; None unless they clearly help."""
    if len(target) < MIN_ROWS or target.var() <= max(MIN_GAIN * explained, 0):
        return None
    options = {
        "objective": "l2",
        "learning_rate": 0.25,
        "num_leaves": 15,
        "min_data_in_leaf": 10,
        "min_data_per_group": 10,
        "max_cat_to_onehot": 32,
        "lambda_l2": 1,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "num_threads": 1,  # no OpenMP pool in a forked worker
        "verbosity": -1,
    }
    dataset = lightgbm.Dataset(inputs, target, weight=sample_weight, categorical_feature=[0], params=options)
    validation = np.random.default_rng(seed).permutation(len(target)) < len(target) // 4
    early_stopped = lightgbm.train(
        options,
        dataset.subset(np.flatnonzero(~validation).tolist()),
        MAX_TREES,
        valid_sets=[dataset.subset(np.flatnonzero(validation).tolist())],
        callbacks=[lightgbm.early_stopping(8, verbose=False)],
    )
    residual = target[validation] - predict_trees(early_stopped, inputs[validation])
    gain = sample_weight[validation] * (target[validation] ** 2 - residual**2)
    if gain.mean() <= max(STANDARD_ERRORS * gain.std() / np.sqrt(len(gain)), MIN_GAIN * explained):
        return None
    return lightgbm.train(options, dataset, early_stopped.best_iteration)


def trees_as_text(trees: lightgbm.Booster) -> str:
    """Return LightGBM's text without the features' extremes, which come from single rows and are not used."""
    return re.sub(
        r"(?m)^feature_infos=.*", lambda line: re.sub(r"\[.*?]", "[0:0]", line[0]), trees.model_to_string()
    )


def predict_trees(trees: lightgbm.Booster, inputs: Matrix) -> Floats:
    """Return the trees' prediction for every row of `inputs`."""
    return np.asarray(trees.predict(inputs, num_threads=1))
