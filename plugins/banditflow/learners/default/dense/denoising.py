"""Denoise heavy-tailed rewards for the dense model, with linear fits. ../tails.py explains the method."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditflow.features.arrays import Floats
from banditflow.learners.default.dense.design import DesignMatrix
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.regression import Posterior, Prior
from banditflow.learners.default.reward_model import mean_and_deviation
from banditflow.learners.default.tails import excess_of

EXCESS_PRIOR = 0.01  # of the usual prior variance, since the excess mostly follows the body


class Denoised(NamedTuple):
    """A target without its extremes, and the variance of each head's expected excess."""

    target: Floats
    variances: Floats


def denoise(design: DesignMatrix, linear: Posterior) -> Denoised | None:
    """Replace each excess by its expected value, if both the rewards and the residuals have heavy tails."""
    target = design.target
    if (excess := excess_of(target, lambda: _predict(design, linear))) is None:
        return None
    body, prior = target - excess, design.prior(0)
    body_means = _regress(design, body, prior)[0] - np.average(body, weights=design.weights)
    weighted = design.weights * body_means
    slope = max(float(weighted @ excess / (weighted @ body_means or 1)), 0)

    # Only an action's intercept keeps the usual prior, since one action may well attract the extremes.
    expected = EXCESS_PRIOR * prior.expected
    expected[prior.blocks[0]] = prior.expected[prior.blocks[0]]
    rest, variances = _regress(design, excess - slope * body_means, replace(prior, expected=expected))
    return Denoised(body + slope * body_means + rest, variances)


def _regress(design: DesignMatrix, values: Floats, prior: Prior) -> tuple[Floats, Floats]:
    """Fit a linear model. Return its prediction for every row, and the variance of each head's intercept."""
    mean, deviation = mean_and_deviation(values, design.weights)
    posterior = design.fit_linear((values - mean) / deviation, prior)
    variances = deviation**2 * posterior.prior.noise * posterior.covariances[:, 0, 0].astype(float)
    return mean + deviation * _predict(design, posterior), variances


def _predict(design: DesignMatrix, linear: Posterior) -> Floats:
    predicted = np.empty(len(design.target))
    all_rows = design.sorted_by_head(np.arange(len(predicted)))
    for rows, inputs, shared in design.batches(all_rows, Kernel.linear(design.columns)):
        predicted[rows] = linear.predict(design.heads[rows], inputs) + shared @ linear.shared
    return predicted
