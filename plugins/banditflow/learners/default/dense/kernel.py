"""Features that make a linear regression an approximate Gaussian process (the Nyström method).

They are the Matérn 3/2 kernel's similarity between a context and each of some landmark contexts.
The argument `standardised` is always contexts, as (rows, columns).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from banditflow.features.arrays import Floats, Matrix
from banditflow.runtime import cached_property

LINEAR_WEIGHT = 0.2  # of the context itself, beside its similarities, in the softmax's inputs
CENTRED_ROWS = 1000


@dataclass(frozen=True)
class Kernel:
    """A learned distance, and the landmarks to which it is measured."""

    metric: Floats  # (columns, columns) maps a context to the point between which distances are Euclidean
    landmarks: Floats  # (landmarks, columns) as such points
    centre: Matrix | float = 0  # (landmarks,) the mean similarity in training

    @classmethod
    def linear(cls, width: int) -> Self:
        """Return a kernel without landmarks, whose features are the context itself."""
        return cls(np.eye(width), np.zeros((0, width)))

    def scaled(self, factor: float) -> "Kernel":
        """Return a kernel with all distances multiplied by `factor`."""
        return Kernel(factor * self.metric, factor * self.landmarks)

    def centred(self, standardised: Matrix) -> "Kernel":
        """Return this kernel, centred on these contexts."""
        points = standardised[:: len(standardised) // CENTRED_ROWS + 1] @ self.metric
        return replace(self, centre=_matern(self._distances(points)).mean(axis=0).astype(np.float32))

    @property
    def width(self) -> int:
        """How many `features` there are: one for each landmark and each column."""
        return sum(self.landmarks.shape)

    def features(self, standardised: Matrix) -> Floats:
        """Return (rows, width), the similarities and then the point, on which stored weights act."""
        points = standardised @ self.metric  # in 64 bits, so that no answer depends on the batch or processor
        return np.concatenate([_matern(self._distances(points)), points], axis=1)

    def features_of_one(self, standardised: Matrix) -> Floats:
        """Return `features` for one context of shape (columns,), with fewer calls of NumPy."""
        point, (doubled, squared_norms) = standardised.astype(float).dot(self.metric), self._distance_terms
        squares = point.dot(doubled) + squared_norms + point.dot(point)
        return np.concatenate([_matern(np.sqrt(np.abs(squares))), point])

    def regression_inputs(self, standardised: Matrix) -> Matrix:
        """Return the similarities, centred and whitened, so that a ridge penalty is the process's prior."""
        if not len(self.landmarks):
            return standardised[:, :0]
        similarities = _matern(self._distances(standardised @ self.metric.astype(np.float32)))
        similarities -= self.centre
        return np.asarray(similarities @ self._whitening)

    def from_regression(self, on_inputs: Floats, on_context: Floats) -> tuple[Floats, Floats]:
        """Turn weights on `regression_inputs` and the context into weights on `features`, and intercepts."""
        weights = on_inputs @ self._whitening.T
        on_points = np.linalg.solve(self.metric, on_context.T).T
        return np.hstack([weights, on_points]), -(weights * self.centre).sum(axis=1)

    def softmax_inputs(self, standardised: Matrix) -> Matrix:
        """Return `features`, whitened so that one penalty suits them all."""
        points = (standardised @ self.metric).astype(np.float32)
        return np.hstack([_matern(self._distances(points)) @ self._whitening, LINEAR_WEIGHT * points])

    def from_softmax(self, weights: Floats) -> Floats:
        """Turn rows of weights on `softmax_inputs` into weights on `features`. The intercept stays last."""
        on_similarities, on_points, intercepts = np.split(weights, [len(self.landmarks), -1], axis=1)
        return np.hstack([on_similarities @ self._whitening.T, LINEAR_WEIGHT * on_points, intercepts])

    def gradients(self, standardised: Matrix, weights: Floats) -> Floats:
        """Return (rows, columns): the gradient at each context, for its row of `weights` on `features`."""
        points, count = standardised @ self.metric, len(self.landmarks)
        factors = np.exp(-self._distances(points.astype(np.float32))) * weights[:, :count]
        slopes = factors @ self.landmarks - factors.sum(axis=1, keepdims=True) * points + weights[:, count:]
        return np.asarray(slopes @ self.metric.T)

    def _distances(self, points: np.ndarray) -> np.ndarray:
        """Return (rows, landmarks), in the precision of `points`."""
        doubled, squared_norms = self._distance_terms
        squares = points @ doubled.astype(points.dtype, copy=False)
        squares += squared_norms.astype(points.dtype, copy=False)
        squares += (points * points).sum(axis=1, keepdims=True)
        return np.asarray(np.sqrt(np.abs(squares, out=squares), out=squares))

    @cached_property
    def _distance_terms(self) -> tuple[Floats, Floats]:
        """The landmarks' terms in |x - l|² = -2 x·l + |l|² + |x|²."""
        return np.ascontiguousarray(-2 * self.landmarks.T), (self.landmarks**2).sum(axis=1)

    @cached_property
    def _whitening(self) -> Matrix:
        gram = _matern(self._distances(self.landmarks)) + 1e-3 * np.eye(len(self.landmarks))
        return np.linalg.inv(np.linalg.cholesky(gram)).T.astype(np.float32)


def _matern(distances: np.ndarray) -> np.ndarray:
    """Return (1 + d) exp(-d), overwriting the argument."""
    decay = np.exp(-distances)
    distances += 1
    distances *= decay
    return distances
