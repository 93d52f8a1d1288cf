"""Take the luck out of heavy-tailed rewards, such as revenue, watch time or timeouts.

A few extreme rewards can make up most of a regression's noise. So each reward is split into a body, whose
residual is clipped as in a Huber regression, and an excess. The excess is not dropped but replaced by its
expected value, so an action that often pays an extreme reward keeps that advantage.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditflow.features.arrays import Floats
from banditflow.learners.default.dense import regression
from banditflow.learners.default.dense.design import DesignMatrix
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.regression import Posterior, Prior

BODY_SHARE = 0.6  # of the sum of absolute values. It is over a half, so a reward with two values has no tail.
CLIPPED_PER_ROOT = (
    4  # times the square root of the rows are clipped at most, so any bias fades with more data
)
HEAVY_TAIL = 0.85  # a tail is heavy if the clipped values explain less than this share of the variance
EXCESS_PRIOR = 0.01  # of the usual prior variance, since the excess mostly follows the body
ROUNDS = 8


class Denoised(NamedTuple):
    """A target without its extremes, and the variance of each head's expected excess."""

    target: Floats
    variances: Floats


def denoise(design: DesignMatrix, linear: Posterior) -> Denoised | None:
    """Replace each excess by its expected value, if both the rewards and the residuals have heavy tails."""
    target = design.target
    if _excess(target) is None or (excess := _excess(target - _predict(design, linear))) is None:
        return None
    body, prior = target - excess, design.prior(0)
    body_means = _regress(design, body, prior)[0] - body.mean()
    slope = max(body_means @ excess / (body_means @ body_means or 1), 0)

    # Only an action's intercept keeps the usual prior, since one action may well attract the extremes.
    expected = EXCESS_PRIOR * prior.expected
    expected[prior.blocks[0]] = prior.expected[prior.blocks[0]]
    rest, variances = _regress(design, excess - slope * body_means, replace(prior, expected=expected))
    return Denoised(body + slope * body_means + rest, variances)


def _excess(values: Floats) -> Floats | None:
    """Return what clipping takes from these centred values, or None if their tails are light."""
    sizes = np.sort(np.abs(values))
    most_clipped = min(int(CLIPPED_PER_ROOT * np.sqrt(len(sizes))), len(sizes))
    limit = max(sizes[sizes.cumsum().searchsorted(BODY_SHARE * sizes.sum())], sizes[-most_clipped])
    clipped = values.clip(-limit, limit)
    is_heavy = (clipped @ values) ** 2 < HEAVY_TAIL * (clipped @ clipped) * (values @ values)
    return values - clipped if is_heavy else None


def _regress(design: DesignMatrix, values: Floats, prior: Prior) -> tuple[Floats, Floats]:
    """Fit a linear model. Return its prediction for every row, and the variance of each head's intercept."""
    mean, deviation = values.mean(), values.std() or 1
    sums = design.sums(design.sample, Kernel.linear(design.columns), (values - mean) / deviation)
    posterior = regression.fit(sums, prior, ROUNDS)
    variances = deviation**2 * posterior.prior.noise * posterior.covariances[:, 0, 0].astype(float)
    return mean + deviation * _predict(design, posterior), variances


def _predict(design: DesignMatrix, linear: Posterior) -> Floats:
    predicted = np.empty(len(design.target))
    all_rows = design.sorted_by_head(np.arange(len(predicted)))
    for rows, inputs, shared in design.batches(all_rows, Kernel.linear(design.columns)):
        predicted[rows] = linear.predict(design.heads[rows], inputs) + shared @ linear.shared
    return predicted
