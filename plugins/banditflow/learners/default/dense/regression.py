"""A hierarchical Bayesian linear regression: each head's weights are common weights plus its deviation.

    target = inputs @ (common + deviations[head]) + shared_inputs @ shared + noise

Weights come in blocks, such as the columns of one field. A block has one prior variance for all heads, chosen
by marginal likelihood (MacKay's update), so a block that explains nothing fades. The fit needs only sums, so
the rows can stream past in batches. Rows must always be sorted by head.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from banditflow.features.arrays import Floats, Indices, Matrix
from banditflow.runtime import cached_property

PRIOR_WEIGHTS = 0.5  # a block's expected variance counts as so many weights, so that none fades too early
MIN_NOISE = 1e-4  # of the target's variance, so that noiseless rewards leave the matrices invertible


class SufficientStatistics:
    """The weighted sums of products of some rows' inputs, shared inputs and target."""

    def __init__(self, heads: int, width: int, shared_width: int) -> None:
        self.gram, self.cross = np.zeros((heads, width, width)), np.zeros((heads, width, shared_width))
        self.shared_gram = np.zeros((shared_width, shared_width))
        self.moments, self.shared_moments = np.zeros((heads, width)), np.zeros(shared_width)
        self.squares = self.rows = 0.0

    def add(self, heads: Indices, inputs: Matrix, shared: Matrix, target: Floats, weights: Floats) -> None:
        """Add rows. `inputs` is (rows, width), `shared` is (rows, shared_width), the others (rows,)."""
        self.squares += float(weights @ target**2)
        self.rows += float(weights.sum())
        scaled = (np.sqrt(weights) * target).astype(np.float32)
        if (weights != 1).any():
            root = np.sqrt(weights).astype(np.float32)[:, None]
            inputs, shared = root * inputs, root * shared
        self.shared_gram += shared.T @ shared
        self.shared_moments += scaled @ shared
        for head, rows in rows_by_head(heads):
            self.gram[head] += inputs[rows].T @ inputs[rows]
            self.cross[head] += inputs[rows].T @ shared[rows]
            self.moments[head] += scaled[rows] @ inputs[rows]


@dataclass(frozen=True)
class Prior:
    """The variance of each weight before the data, in units of the target's variance."""

    blocks: Indices  # (2 * width + shared_width,) the block of each deviation, common and shared weight
    expected: Floats  # (blocks,) the variance towards which each update is drawn
    variances: Floats  # (blocks,)
    noise: float = 1  # its variance
    scales: Floats | float = 1  # each weight's variance, relative to its block's

    @property
    def by_weight(self) -> Floats:
        return self.variances[self.blocks] * self.scales


@dataclass(frozen=True)
class Posterior:
    """The posterior means of the weights, and what is needed of their covariance."""

    deviations: Floats  # (heads, width)
    common: Floats  # (width,)
    shared: Floats  # (shared_width,)
    covariances: Matrix  # (heads, width, width) of a deviation given the other weights, over the noise
    shared_precision: Floats  # (shared_width, shared_width) given the other weights
    prior: Prior  # after one more update
    log_evidence: float  # the log marginal likelihood, up to a constant that depends on the rows alone

    @property
    def weights(self) -> Floats:
        return self.deviations + self.common

    @cached_property
    def _shared_covariance(self) -> Matrix:
        return np.linalg.inv(self.shared_precision).astype(np.float32)

    def predict(self, heads: Indices, inputs: Matrix) -> Floats:
        """Return each row's prediction, without the part of the shared inputs."""
        weights = self.weights.astype(np.float32)
        by_head = [inputs[rows] @ weights[head] for head, rows in rows_by_head(heads)]
        return np.concatenate(by_head, dtype=float)

    def leverage(self, heads: Indices, inputs: Matrix, shared: Matrix, weights: Floats) -> Floats:
        """Return the leverage of rows that were learned: the share of a row's target in its prediction."""
        by_head = [_quadratic(inputs[rows], self.covariances[head]) for head, rows in rows_by_head(heads)]
        leverage = np.concatenate(by_head) + _quadratic(shared, self._shared_covariance)
        return np.asarray(weights * leverage).clip(0, 0.999)

    def variances(self, inputs: Matrix) -> Floats:
        """Return the posterior variance of each head's deviation at these inputs, as (heads, rows)."""
        variances = np.array([_quadratic(inputs, covariance) for covariance in self.covariances], float)
        return np.asarray(self.prior.noise * variances.clip(0))


def fit(sums: SufficientStatistics, prior: Prior, rounds: int = 1) -> Posterior:
    """Return the posterior after `rounds` solutions, of which every one updates the prior for the next."""
    for _ in range(rounds - 1):
        prior = _solve(sums, prior).prior
    return _solve(sums, prior)


def rows_by_head(heads: Indices) -> list[tuple[int, slice]]:
    """Return each head of a sorted array, with its rows."""
    starts = np.flatnonzero(np.diff(heads, prepend=-1)).tolist()
    ends = [*starts[1:], len(heads)]
    return [(int(heads[start]), slice(start, end)) for start, end in zip(starts, ends, strict=True)]


def _solve(sums: SufficientStatistics, prior: Prior) -> Posterior:
    heads, width, shared_width = sums.cross.shape
    penalties = prior.noise / prior.by_weight
    penalty, common_penalty = penalties[:width], penalties[width:]

    # A ridge regression for each head, as if the common and shared weights were 0.
    covariances = np.empty((heads, width, width), np.float32)
    deviations, crossed = np.empty((heads, width)), np.empty(sums.cross.shape)
    total, log_determinant = np.zeros((width, width)), 0.0
    for head in range(heads):
        covariance, logarithm = _inverse(sums.gram[head], penalty)
        deviations[head], crossed[head] = covariance @ sums.moments[head], covariance @ sums.cross[head]
        covariances[head], log_determinant = covariance, log_determinant + logarithm
        total += covariance

    # Heads are coupled only through the common and shared weights, which the Schur complement gives.
    stacked = heads * width, shared_width
    common_block = heads * np.diag(penalty) - penalty[:, None] * total * penalty
    shared_block = sums.shared_gram - sums.cross.reshape(stacked).T @ crossed.reshape(stacked)
    between = penalty[:, None] * crossed.sum(axis=0)
    precision = np.block([[common_block, between], [between.T, shared_block]])
    common_covariance, logarithm = _inverse(precision, common_penalty)
    unexplained = sums.shared_moments - deviations.ravel() @ sums.cross.reshape(stacked)
    pooled = common_covariance @ np.append(penalty * deviations.sum(axis=0), unexplained)
    common, shared = pooled[:width], pooled[width:]

    # Back-substitute. `coupling` is how far a head's deviation falls as each of the pooled weights rises.
    variances = np.einsum("hii->i", covariances, dtype=float)
    covariance_32, penalty_32 = common_covariance.astype(np.float32), penalty.astype(np.float32)
    for head in range(heads):
        coupling = np.hstack([covariances[head] * -penalty_32, crossed[head]], dtype=np.float32)
        coupling[range(width), range(width)] += 1
        deviations[head] -= coupling @ pooled
        variances += np.einsum("ij,ij->i", coupling @ covariance_32, coupling)

    freedom = np.append(heads - penalty * variances, 1 - common_penalty * common_covariance.diagonal())
    squared_weights = np.append((deviations**2).sum(axis=0), pooled**2)
    explained = ((deviations + common) * sums.moments).sum() + shared @ sums.shared_moments
    loss = max(sums.squares - explained, 0)  # the squared error and the penalties together
    squared_error = max(float(loss - penalties @ squared_weights), 0)
    log_determinant += logarithm - heads * np.log(penalty).sum() - np.log(common_penalty).sum()
    return Posterior(
        deviations,
        common,
        shared,
        covariances,
        shared_precision=sums.shared_gram + np.diag(common_penalty[width:]),
        prior=_updated(prior, squared_weights, freedom.clip(0), squared_error, sums.rows),
        log_evidence=-(sums.rows * np.log(loss + 1) + log_determinant) / 2,
    )


def _updated(
    prior: Prior, squared_weights: Floats, freedom: Floats, squared_error: float, rows: float
) -> Prior:
    """MacKay's update: a variance becomes a sum of squares over its effective degrees of freedom."""
    block_squares = np.bincount(prior.blocks, squared_weights / prior.scales, len(prior.expected))
    block_freedom = np.bincount(prior.blocks, freedom, len(prior.expected))
    estimates = (block_squares + PRIOR_WEIGHTS * prior.expected) / (block_freedom + PRIOR_WEIGHTS)
    variances = prior.variances.copy()
    variances[prior.blocks] = estimates[prior.blocks]
    noise = (squared_error + 1) / (max(rows - freedom.sum(), 0) + 1)
    return replace(prior, variances=variances, noise=max(float(noise), MIN_NOISE))


def _inverse(gram: Floats, penalty: Floats) -> tuple[Floats, float]:
    """Return the inverse of a penalised Gram matrix, and the logarithm of that matrix's determinant."""
    diagonal = np.diag_indices(len(penalty))
    # Sums of 32-bit products are positive definite only up to their rounding.
    for jitter in 10.0 ** np.arange(-7, 4):
        penalised = gram.copy()
        penalised[diagonal] += penalty + jitter * np.abs(gram.diagonal())
        cholesky, failed = lapack.dpotrf(penalised.T, overwrite_a=True)
        if not failed:
            break
    logarithm = 2 * np.log(cholesky.diagonal()).sum()
    upper = lapack.dpotri(cholesky, overwrite_c=True)[0]
    inverse = upper + upper.T
    inverse[diagonal] /= 2
    return inverse, float(logarithm)


def _quadratic(inputs: Matrix, matrix: Matrix) -> Matrix:
    """Return x @ matrix @ x for every row x of `inputs`."""
    return np.asarray(np.einsum("ij,ij->i", inputs @ matrix, inputs))
