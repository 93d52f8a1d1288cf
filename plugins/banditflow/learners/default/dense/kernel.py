"""Features for a regression that bends: how near a context lies to each of some landmark contexts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from banditflow.caching import cached_property
from banditflow.features.arrays import Floats
from banditflow.features.dense import Matrix

LINEAR = 0.2  # the weight of the contexts themselves, beside their nearness to landmarks
CENTRED_ROWS = 1000


@dataclass(frozen=True)
class Kernel:
    metric: Floats  # from standardised features to the space in which distance is measured
    landmarks: Floats  # in that space
    centre: Matrix | float = 0  # the usual nearness to each landmark, in training

    @classmethod
    def linear(cls, width: int) -> Self:
        """Return a kernel without landmarks, whose features are the context itself."""
        return cls(np.eye(width), np.zeros((0, width)))

    def scaled(self, factor: float, standardised: Matrix | None) -> "Kernel":
        """Return it with all distances multiplied, and centred on these contexts."""
        kernel = Kernel(factor * self.metric, factor * self.landmarks)
        if standardised is None:
            return kernel
        points = standardised[:: len(standardised) // CENTRED_ROWS + 1] @ kernel.metric
        return replace(kernel, centre=_nearness(kernel._distances(points)).mean(axis=0).astype(np.float32))

    @property
    def width(self) -> int:
        return sum(self.landmarks.shape)

    def features(self, standardised: Matrix) -> Floats:
        """In 64 bits, so that an answer does not depend on the batch or the processor."""
        points = standardised @ self.metric
        return np.concatenate([_nearness(self._distances(points)), points], axis=1)

    def features_of_one(self, standardised: Matrix) -> Floats:
        point, (doubled, lengths) = standardised.astype(float).dot(self.metric), self._expanded
        squares = point.dot(doubled) + lengths + point.dot(point)
        return np.concatenate([_nearness(np.sqrt(np.abs(squares))), point])

    def centred(self, standardised: Matrix) -> Matrix:
        """Return the nearness to the landmarks, turned so that equal penalties make a Gaussian process."""
        if not len(self.landmarks):
            return standardised[:, :0]
        nearness = _nearness(self._distances(standardised @ self.metric.astype(np.float32)))
        nearness -= self.centre
        return np.asarray(nearness @ self._whitening)

    def uncentred(self, nearness: Floats, linear: Floats) -> tuple[Floats, Floats]:
        """Turn rows of weights on `centred` and on the context into weights on `features`, and a constant."""
        weights = nearness @ self._whitening.T
        on_points = np.linalg.solve(self.metric, linear.T).T
        return np.hstack([weights, on_points]), -(weights * self.centre).sum(axis=1)

    def whitened(self, standardised: Matrix) -> Matrix:
        """Return `features`, turned so that one penalty suits them all."""
        points = (standardised @ self.metric).astype(np.float32)
        return np.hstack([_nearness(self._distances(points)) @ self._whitening, LINEAR * points])

    def unwhiten(self, weights: Floats) -> Floats:
        """Rows of weights on `whitened`, as weights on `features`."""
        count = len(self.landmarks)
        return np.hstack([weights[:, :count] @ self._whitening.T, LINEAR * weights[:, count:]])

    def slopes(self, standardised: Matrix, weights: Floats) -> Floats:
        """The gradient, at each context, of the function with its row of weights on `features`."""
        points, count = standardised @ self.metric, len(self.landmarks)
        pulls = np.exp(-self._distances(points.astype(np.float32))) * weights[:, :count]
        slopes = pulls @ self.landmarks - pulls.sum(axis=1, keepdims=True) * points + weights[:, count:]
        return np.asarray(slopes @ self.metric.T)

    def _distances(self, points: np.ndarray) -> np.ndarray:
        doubled, lengths = self._expanded
        squares = points @ doubled.astype(points.dtype, copy=False)
        squares += lengths.astype(points.dtype, copy=False)
        squares += (points * points).sum(axis=1, keepdims=True)
        return np.asarray(np.sqrt(np.abs(squares, out=squares), out=squares))

    @cached_property
    def _expanded(self) -> tuple[Floats, Floats]:
        return np.ascontiguousarray(-2 * self.landmarks.T), (self.landmarks**2).sum(axis=1)

    @cached_property
    def _whitening(self) -> Matrix:
        among = _nearness(self._distances(self.landmarks)) + 1e-3 * np.eye(len(self.landmarks))
        return np.linalg.inv(np.linalg.cholesky(among)).T.astype(np.float32)


def _nearness(distances: np.ndarray) -> np.ndarray:
    """The Matern 3/2 kernel. Overwrites its argument."""
    decay = np.exp(-distances)
    distances += 1
    distances *= decay
    return distances
