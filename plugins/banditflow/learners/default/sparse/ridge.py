"""A ridge regression with millions of weights, in blocks that each find their own penalty.

Penalties follow MacKay's rule for the marginal likelihood. It needs each block's effective number of weights,
which is how much the rows would recover of weights drawn from the prior. So those are fitted too.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from banditflow.features.arrays import Floats, Indices
from banditflow.learners.default.sparse.crosses import Crosses, Vector

FIRST_PENALTY = 10
PRIOR_WEIGHTS, EXPECTED_PENALTY = 0.5, 100  # a block is taken to have so many more weights, with this penalty
PENALTIES = 0.05, 1e5
ROUNDS, ROUND_STEPS, MAX_STEPS = 8, 10, 100
STRIDE = 1.6  # the rule moves too little in a round where the rows are few beside the weights
TUNED_ROWS = 100_000
DRIFT = 0.5  # the prior variance of a correction, against that of the weights
TOLERANCE = 3e-3


@dataclass(frozen=True)
class Inputs:
    """The crosses, and after them further sparse columns."""

    crosses: Crosses
    more: sparse.csr_array

    def of_rows(self, rows: slice) -> "Inputs":
        return Inputs(self.crosses.of_rows(rows), self.more[rows])

    def times(self, weights: Vector) -> Vector:
        width = self.more.shape[1]
        return np.asarray(self.crosses.times(weights[:-width]) + self.more @ weights[-width:])

    def back(self, vector: Vector, power: int = 1) -> Vector:
        more = self.more if power == 1 else self.more * self.more
        return np.concatenate([self.crosses.back(vector, power), more.T @ vector], dtype=np.float32)


class SparseRidge:
    def __init__(self, crosses: Crosses, more: sparse.csr_array, more_blocks: Indices, seed: int) -> None:
        self._crosses, self._random = Inputs(crosses, more), np.random.default_rng(seed)
        blocks = crosses.prepare()
        self.blocks = np.concatenate([blocks, blocks.max() + 1 + more_blocks], dtype=np.int32)
        self.penalties = np.full(self.blocks.max() + 1, FIRST_PENALTY, np.float32)
        self.weights = np.zeros(len(self.blocks), np.float32)
        self.noise = 1.0

    def of_newest(self, rows: int) -> "SparseRidge":
        """Return a ridge without weights yet, for what the newest rows show to have drifted."""
        other = copy(self)
        other._crosses, other.weights = self._crosses.of_rows(slice(-rows, None)), np.zeros_like(self.weights)
        other.penalties = self.penalties / DRIFT
        return other

    def tune(self, target: Vector, care: Vector) -> None:
        """`care` is each row's weight. The newest rows tell the penalties as well as all would."""
        newest = slice(-TUNED_ROWS, None)
        crosses, target, care = self._crosses.of_rows(newest), target[newest], care[newest].astype(np.float32)
        wanted, squares = crosses.back((care * target).astype(np.float32)), crosses.back(care, power=2)
        signs = self._random.choice(np.array([-1, 1], np.float32), len(self.blocks))
        recovered = np.zeros_like(signs)  # of the signs
        for _ in range(ROUNDS):
            self._solve(crosses, self.weights, wanted, care, squares, ROUND_STEPS)
            deviations = self.penalties[self.blocks] ** -0.5
            fitted, planted = deviations * recovered, crosses.back(care * crosses.times(deviations * signs))
            self._solve(crosses, fitted, planted, care, squares, ROUND_STEPS)
            recovered = fitted / deviations
            freedom = np.bincount(self.blocks, signs * recovered).clip(0)
            left = care @ (target - crosses.times(self.weights)) ** 2
            self.noise = float((left + 1) / max(np.count_nonzero(care) - freedom.sum(), 1))
            sizes = np.bincount(self.blocks, self.weights**2) / self.noise
            penalties = (freedom + PRIOR_WEIGHTS) / (sizes + PRIOR_WEIGHTS / EXPECTED_PENALTY)
            penalties = self.penalties * (penalties / self.penalties) ** STRIDE
            self.penalties = penalties.clip(*PENALTIES).astype(np.float32)

    def fit(self, target: Vector, care: Vector) -> Floats:
        """Gives what it predicts for every row."""
        crosses, care = self._crosses, care.astype(np.float32)
        wanted = crosses.back((care * target).astype(np.float32))
        self._solve(crosses, self.weights, wanted, care, crosses.back(care, power=2), MAX_STEPS)
        return crosses.times(self.weights).astype(float)

    def _solve(
        self, crosses: Inputs, weights: Vector, wanted: Vector, care: Vector, squares: Vector, steps: int
    ) -> None:
        """Conjugate gradients on the normal equations, in place, scaled by their diagonal."""
        penalty = self.penalties[self.blocks]
        scaling = 1 / (squares + penalty)

        def normal(vector: Vector) -> Vector:
            return crosses.back(care * crosses.times(vector)) + penalty * vector

        rest, enough = wanted - normal(weights), TOLERANCE**2 * (wanted @ (scaling * wanted))
        direction = scaling * rest
        size = rest @ direction
        for _ in range(steps):
            if size <= enough:
                break
            change = normal(direction)
            step = size / (direction @ change)
            weights += step * direction
            rest -= step * change
            scaled = scaling * rest
            before, size = size, rest @ scaled
            direction *= size / before
            direction += scaled
