"""A ridge regression with millions of weights, solved by conjugate gradients, with a penalty for each block.

The penalties follow MacKay's update for the marginal likelihood. That needs each block's effective degrees of
freedom: the trace of the hat matrix, which is estimated with one vector of random signs (Hutchinson).
"""

from copy import copy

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


class SparseRidge:
    """The inputs are the crosses and then the columns for time. `blocks` gives each weight's penalty."""

    def __init__(self, crosses: CrossMatrix, time: sparse.csr_array, time_blocks: Indices) -> None:
        self._crosses, self._time = crosses, time
        blocks = crosses.prepare_for_training()
        self.blocks = np.concatenate([blocks, blocks.max() + 1 + time_blocks], dtype=np.int32)
        self.penalties = np.full(self.blocks.max() + 1, FIRST_PENALTY, np.float32)
        self.weights = np.zeros(len(self.blocks), np.float32)
        self.noise = 1.0  # the variance of the residuals

    def correction(self, rows: int) -> "SparseRidge":
        """Return an unfitted ridge for the residuals of the newest `rows`."""
        other = self._of_newest(rows)
        other.weights, other.penalties = np.zeros_like(self.weights), self.penalties / DRIFT_VARIANCE
        return other

    def tune(self, target: Vector, sample_weight: Vector, seed: int) -> None:
        """Find the penalties and the noise, on the newest rows."""
        newest, target = self._of_newest(TUNED_ROWS), target[-TUNED_ROWS:]
        sample_weight = sample_weight[-TUNED_ROWS:].astype(np.float32)
        moments, diagonal = newest._normal_equations(target, sample_weight)
        signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), len(self.blocks))
        recovered = np.zeros_like(signs)
        for _ in range(ROUNDS):
            newest._solve(self.weights, moments, sample_weight, diagonal, ROUND_STEPS)
            # Simulate a target from random weights of the prior's size, and see how much a fit recovers.
            prior_sizes = self.penalties[self.blocks] ** -0.5
            simulated = newest._rmatvec(sample_weight * newest._matvec(prior_sizes * signs))
            fitted = prior_sizes * recovered
            newest._solve(fitted, simulated, sample_weight, diagonal, ROUND_STEPS)
            recovered = fitted / prior_sizes
            freedom = np.bincount(self.blocks, signs * recovered).clip(0)
            squared_error = sample_weight @ (target - newest._matvec(self.weights)) ** 2
            self.noise = float((squared_error + 1) / max(sample_weight.sum() - freedom.sum(), 1))
            squared_weights = np.bincount(self.blocks, self.weights**2) / self.noise
            penalties = (freedom + PRIOR_WEIGHTS) / (squared_weights + PRIOR_WEIGHTS / EXPECTED_PENALTY)
            penalties = self.penalties * (penalties / self.penalties) ** OVERRELAXATION
            self.penalties[:] = penalties.clip(*PENALTY_RANGE)

    def fit(self, target: Vector, sample_weight: Vector) -> Floats:
        """Fit the weights, starting from the present ones. Return the prediction for every row."""
        sample_weight = sample_weight.astype(np.float32)
        moments, diagonal = self._normal_equations(target, sample_weight)
        self._solve(self.weights, moments, sample_weight, diagonal, MAX_STEPS)
        return self._matvec(self.weights).astype(float)

    def _of_newest(self, rows: int) -> "SparseRidge":
        """Return a view of the newest rows, which shares the arrays of weights and penalties."""
        view = copy(self)
        view._crosses, view._time = self._crosses.of_rows(slice(-rows, None)), self._time[-rows:]
        return view

    def _matvec(self, weights: Vector) -> Vector:
        width = self._time.shape[1]
        return np.asarray(self._crosses.matvec(weights[:-width]) + self._time @ weights[-width:])

    def _rmatvec(self, vector: Vector, *, squared: bool = False) -> Vector:
        time = self._time * self._time if squared else self._time
        parts = self._crosses.rmatvec(vector, squared=squared), time.T @ vector
        return np.concatenate(parts, dtype=np.float32)

    def _normal_equations(self, target: Vector, sample_weight: Vector) -> tuple[Vector, Vector]:
        """Return X'Wy, and the diagonal of X'WX."""
        moments = self._rmatvec((sample_weight * target).astype(np.float32))
        return moments, self._rmatvec(sample_weight, squared=True)

    def _solve(
        self, weights: Vector, moments: Vector, row_weight: Vector, diagonal: Vector, steps: int
    ) -> None:
        """Solve (X'WX + penalty) weights = moments in place, with a diagonal preconditioner."""
        penalty = self.penalties[self.blocks]
        preconditioner = 1 / (diagonal + penalty)

        def normal_matvec(vector: Vector) -> Vector:
            return self._rmatvec(row_weight * self._matvec(vector)) + penalty * vector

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
