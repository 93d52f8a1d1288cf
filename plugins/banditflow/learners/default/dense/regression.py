"""A hierarchical Bayesian linear regression: each action's weights are common weights plus its deviation.

Inputs come in blocks, such as the columns of one field. Each block has a prior variance that all actions
share, chosen by marginal likelihood (MacKay's update), so a block that explains nothing fades. The fit needs
only sums, so the rows can stream past in batches.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from banditflow.caching import cached_property
from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Matrix

PRIOR_WEIGHTS = 0.5  # that a block's expected variance counts as, so that no block dies on little evidence
LEAST_NOISE = 1e-4  # of the target's variance, so that noiseless rewards leave the matrices invertible


class Sums:
    """Sufficient statistics of some rows. Each action weighs `inputs`; `shared` has one set of weights."""

    def __init__(self, heads: int, width: int, shared_width: int) -> None:
        self.gram, self.cross = np.zeros((heads, width, width)), np.zeros((heads, width, shared_width))
        self.shared_gram = np.zeros((shared_width, shared_width))
        self.moments, self.shared_moments = np.zeros((heads, width)), np.zeros(shared_width)
        self.squares = self.rows = 0.0

    def add(self, heads: Indices, inputs: Matrix, shared: Matrix, target: Floats, weights: Floats) -> None:
        """Add rows, which must be sorted by head."""
        self.squares += float(weights @ target**2)
        self.rows += float(weights.sum())
        scaled = (np.sqrt(weights) * target).astype(np.float32)
        if (weights != 1).any():
            root = np.sqrt(weights).astype(np.float32)[:, None]
            inputs, shared = root * inputs, root * shared
        self.shared_gram += shared.T @ shared
        self.shared_moments += scaled @ shared
        for head, rows in runs_of(heads):
            self.gram[head] += inputs[rows].T @ inputs[rows]
            self.cross[head] += inputs[rows].T @ shared[rows]
            self.moments[head] += scaled[rows] @ inputs[rows]


@dataclass(frozen=True)
class Prior:
    """The variance of each weight before the data, in units of the target's."""

    blocks: Indices  # of each input as an action's deviation, as a common input, and then of each shared one
    expected: Floats  # by block
    variances: Floats  # by block
    noise: float = 1
    scales: Floats | float = 1  # of each weight's variance, against its block's

    @property
    def by_weight(self) -> Floats:
        return self.variances[self.blocks] * self.scales


@dataclass(frozen=True)
class Fit:
    deviations: Floats  # a row for each head
    common: Floats
    shared: Floats
    covariances: Matrix  # of each head's deviation given the common weights, in units of the noise
    shared_precision: Floats  # given all the other weights
    prior: Prior  # after one more update
    log_evidence: float  # up to a constant that depends on the rows alone

    @property
    def weights(self) -> Floats:
        return self.deviations + self.common

    @cached_property
    def _shared_covariance(self) -> Matrix:
        return np.linalg.inv(self.shared_precision).astype(np.float32)

    def predict(self, heads: Indices, inputs: Matrix) -> Floats:
        """Predict from `inputs` alone, for rows that are sorted by head."""
        weights = self.weights.astype(np.float32)
        return np.concatenate([inputs[rows] @ weights[head] for head, rows in runs_of(heads)], dtype=float)

    def leverage(self, heads: Indices, inputs: Matrix, shared: Matrix, weights: Floats) -> Floats:
        """Return the share of its own target in each learned row's prediction. Rows are sorted by head."""
        by_head = [_quadratic(inputs[rows], self.covariances[head]) for head, rows in runs_of(heads)]
        leverage = np.concatenate(by_head) + _quadratic(shared, self._shared_covariance)
        return np.asarray(weights * leverage).clip(0, 0.999)

    def variances(self, inputs: Matrix) -> Floats:
        """Return the variance of each head's deviation at these inputs: a row for each head."""
        variances = np.array([_quadratic(inputs, covariance) for covariance in self.covariances], float)
        return np.asarray(self.prior.noise * variances.clip(0))


def fit(sums: Sums, prior: Prior, rounds: int = 1) -> Fit:
    """Solve `rounds` times, each with the variances that the round before found likeliest."""
    for _ in range(rounds - 1):
        prior = _solve(sums, prior).prior
    return _solve(sums, prior)


def runs_of(heads: Indices) -> list[tuple[int, slice]]:
    """Return each head of a sorted array, with its rows."""
    starts = np.flatnonzero(np.diff(heads, prepend=-1)).tolist()
    return [
        (int(heads[start]), slice(start, end))
        for start, end in zip(starts, [*starts[1:], len(heads)], strict=True)
    ]


def _solve(sums: Sums, prior: Prior) -> Fit:
    """Heads meet only through the common weights, so each is eliminated in turn (a Schur complement)."""
    heads, width, shared_width = sums.cross.shape
    penalties = prior.noise / prior.by_weight
    penalty, common_penalty = penalties[:width], penalties[width:]
    covariances = np.empty((heads, width, width), np.float32)
    deviations, crossed = np.empty((heads, width)), np.empty(sums.cross.shape)
    total, log_determinant = np.zeros((width, width)), 0.0
    for head in range(heads):
        covariance, logarithm = _inverse(sums.gram[head], penalty)
        deviations[head], crossed[head] = covariance @ sums.moments[head], covariance @ sums.cross[head]
        covariances[head], log_determinant = covariance, log_determinant + logarithm
        total += covariance

    stacked = heads * width, shared_width
    between = penalty[:, None] * crossed.sum(axis=0)
    precision = np.block(
        [
            [heads * np.diag(penalty) - penalty[:, None] * total * penalty, between],
            [between.T, sums.shared_gram - sums.cross.reshape(stacked).T @ crossed.reshape(stacked)],
        ]
    )
    common_covariance, logarithm = _inverse(precision, common_penalty)
    unexplained = sums.shared_moments - deviations.ravel() @ sums.cross.reshape(stacked)
    both = common_covariance @ np.append(penalty * deviations.sum(axis=0), unexplained)
    common, shared = both[:width], both[width:]

    variances = np.einsum("hii->i", covariances, dtype=float)
    single, single_penalty = common_covariance.astype(np.float32), penalty.astype(np.float32)
    for head in range(heads):
        # How far this head's deviation falls as each common weight rises.
        coupling = np.hstack([covariances[head] * -single_penalty, crossed[head]], dtype=np.float32)
        coupling[range(width), range(width)] += 1
        deviations[head] -= coupling @ both
        variances += np.einsum("ij,ij->i", coupling @ single, coupling)

    freedom = np.append(heads - penalty * variances, 1 - common_penalty * common_covariance.diagonal()).clip(
        0
    )
    sizes = np.append((deviations**2).sum(axis=0), both**2)
    explained = ((deviations + common) * sums.moments).sum() + shared @ sums.shared_moments
    misfit = max(sums.squares - explained, 0)
    noise = (max(misfit - penalties @ sizes, 0) + 1) / (max(sums.rows - freedom.sum(), 0) + 1)
    by_block = [
        np.bincount(prior.blocks, terms, len(prior.expected)) for terms in (sizes / prior.scales, freedom)
    ]
    updated, used = prior.variances.copy(), prior.blocks
    updated[used] = ((by_block[0] + PRIOR_WEIGHTS * prior.expected) / (by_block[1] + PRIOR_WEIGHTS))[used]
    log_determinant += logarithm - heads * np.log(penalty).sum() - np.log(common_penalty).sum()
    return Fit(
        deviations,
        common,
        shared,
        covariances,
        sums.shared_gram + np.diag(common_penalty[width:]),
        replace(prior, variances=updated, noise=max(float(noise), LEAST_NOISE)),
        -(sums.rows * np.log(misfit + 1) + log_determinant) / 2,
    )


def _inverse(gram: Floats, penalty: Floats) -> tuple[Floats, float]:
    """Return the inverse of a penalised Gram matrix, and the logarithm of its determinant."""
    diagonal = np.arange(len(penalty)), np.arange(len(penalty))
    # Sums of 32-bit products are positive definite only up to their rounding.
    for rounding in 10.0 ** np.arange(-7, 4):
        penalised = gram.copy()
        penalised[diagonal] += penalty + rounding * np.abs(gram.diagonal())
        root, failed = lapack.dpotrf(penalised.T, overwrite_a=True)
        if not failed:
            break
    logarithm = 2 * np.log(root.diagonal()).sum()
    upper = lapack.dpotri(root, overwrite_c=True)[0]
    inverse = upper + upper.T
    inverse[diagonal] /= 2
    return inverse, float(logarithm)


def _quadratic(inputs: Matrix, matrix: Matrix) -> Matrix:
    return np.asarray(np.einsum("ij,ij->i", inputs @ matrix, inputs))
