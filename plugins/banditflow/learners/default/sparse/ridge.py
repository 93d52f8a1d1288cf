"""A ridge regression with millions of weights, solved by conjugate gradients, with a penalty for each block.

The penalties follow MacKay's update for the marginal likelihood. That needs each block's effective degrees of
freedom: the trace of the hat matrix, which is estimated with one vector of random signs (Hutchinson).
"""

from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from banditflow.features.arrays import Floats, Indices
from banditflow.learners.default.sparse.crosses import CrossMatrix, Vector

FIRST_PENALTY = 10
PRIOR_WEIGHTS, EXPECTED_PENALTY = 0.5, 100  # a block is taken to have so many more weights, with this penalty
PENALTY_RANGE = 0.05, 1e5
ROUNDS, ROUND_STEPS, MAX_STEPS = 8, 10, 100
OVERRELAXATION = 1.6  # the update moves too little in a round where the rows are few beside the weights
TUNED_ROWS = 100_000
DRIFT_VARIANCE = 0.5  # the prior variance of a correction, relative to that of the weights
TOLERANCE = 3e-3


@dataclass(frozen=True)
class _RidgeInputs:
    """The design matrix, (rows, weights): the crosses, and after them the columns for time."""

    crosses: CrossMatrix
    time: sparse.csr_array

    def of_newest(self, rows: int) -> "_RidgeInputs":
        return _RidgeInputs(self.crosses.of_rows(slice(-rows, None)), self.time[-rows:])

    def matvec(self, weights: Vector) -> Vector:
        width = self.time.shape[1]
        return np.asarray(self.crosses.matvec(weights[:-width]) + self.time @ weights[-width:])

    def rmatvec(self, vector: Vector, *, squared: bool = False) -> Vector:
        time = self.time * self.time if squared else self.time
        return np.concatenate(
            [self.crosses.rmatvec(vector, squared=squared), time.T @ vector], dtype=np.float32
        )


class SparseRidge:
    """`weights` and `blocks` are (weights,), `penalties` is (blocks,), `noise` is the residual variance."""

    def __init__(self, crosses: CrossMatrix, time: sparse.csr_array, time_blocks: Indices, seed: int) -> None:
        self._inputs, self._random = _RidgeInputs(crosses, time), np.random.default_rng(seed)
        blocks = crosses.prepare_for_training()
        self.blocks = np.concatenate([blocks, blocks.max() + 1 + time_blocks], dtype=np.int32)
        self.penalties = np.full(self.blocks.max() + 1, FIRST_PENALTY, np.float32)
        self.weights = np.zeros(len(self.blocks), np.float32)
        self.noise = 1.0

    def correction(self, rows: int) -> "SparseRidge":
        """Return an unfitted ridge for the residuals of the newest `rows`."""
        other = copy(self)
        other._inputs, other.weights = self._inputs.of_newest(rows), np.zeros_like(self.weights)
        other.penalties = self.penalties / DRIFT_VARIANCE
        return other

    def tune(self, target: Vector, sample_weight: Vector) -> None:
        """Find the penalties and the noise, on the newest rows."""
        inputs, target = self._inputs.of_newest(TUNED_ROWS), target[-TUNED_ROWS:]
        sample_weight = sample_weight[-TUNED_ROWS:].astype(np.float32)
        moments = inputs.rmatvec((sample_weight * target).astype(np.float32))
        diagonal = inputs.rmatvec(sample_weight, squared=True)
        signs = self._random.choice(np.array([-1, 1], np.float32), len(self.blocks))
        recovered = np.zeros_like(signs)
        for _ in range(ROUNDS):
            self._solve(inputs, self.weights, moments, sample_weight, diagonal, ROUND_STEPS)
            # Plant random weights of the prior's size, and see how much of them a fit recovers.
            prior_sizes = self.penalties[self.blocks] ** -0.5
            planted = inputs.rmatvec(sample_weight * inputs.matvec(prior_sizes * signs))
            fitted = prior_sizes * recovered
            self._solve(inputs, fitted, planted, sample_weight, diagonal, ROUND_STEPS)
            recovered = fitted / prior_sizes
            freedom = np.bincount(self.blocks, signs * recovered).clip(0)
            squared_error = sample_weight @ (target - inputs.matvec(self.weights)) ** 2
            self.noise = float((squared_error + 1) / max(np.count_nonzero(sample_weight) - freedom.sum(), 1))
            squared_weights = np.bincount(self.blocks, self.weights**2) / self.noise
            penalties = (freedom + PRIOR_WEIGHTS) / (squared_weights + PRIOR_WEIGHTS / EXPECTED_PENALTY)
            penalties = self.penalties * (penalties / self.penalties) ** OVERRELAXATION
            self.penalties = penalties.clip(*PENALTY_RANGE).astype(np.float32)

    def fit(self, target: Vector, sample_weight: Vector) -> Floats:
        """Fit the weights, starting from the present ones. Return the prediction for every row."""
        inputs, sample_weight = self._inputs, sample_weight.astype(np.float32)
        moments = inputs.rmatvec((sample_weight * target).astype(np.float32))
        diagonal = inputs.rmatvec(sample_weight, squared=True)
        self._solve(inputs, self.weights, moments, sample_weight, diagonal, MAX_STEPS)
        return inputs.matvec(self.weights).astype(float)

    def _solve(
        self,
        inputs: _RidgeInputs,
        weights: Vector,
        moments: Vector,
        sample_weight: Vector,
        diagonal: Vector,
        steps: int,
    ) -> None:
        """Solve (XᵀWX + penalty) weights = moments in place, preconditioned by the `diagonal` of XᵀWX."""
        penalty = self.penalties[self.blocks]
        preconditioner = 1 / (diagonal + penalty)

        def normal_matvec(vector: Vector) -> Vector:
            return inputs.rmatvec(sample_weight * inputs.matvec(vector)) + penalty * vector

        # SciPy's cg stops by the unpreconditioned residual, in which rare words hardly count.
        small_enough = TOLERANCE**2 * (moments @ (preconditioner * moments))
        residual = moments - normal_matvec(weights)
        direction = preconditioner * residual
        size = residual @ direction
        for _ in range(steps):
            if size <= small_enough:
                break
            change = normal_matvec(direction)
            step = size / (direction @ change)
            weights += step * direction
            residual -= step * change
            preconditioned = preconditioner * residual
            previous_size, size = size, residual @ preconditioned
            direction *= size / previous_size
            direction += preconditioned
