"""How scores and their standard errors become probabilities."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.learners.interface import Floats

LEAST_ERROR = 1e-4
DECIMALS = 8  # the last bits of a matrix product vary with the batch, and a retry must log the same line


class Exploration(BaseModel):
    """An action that trails the best by z standard errors has the weight exp(-z / temperature - tail z²).

    A model stores the settings that it was made with. The defaults are those of models that store none.
    """

    temperature: float = 0.23
    tail: float = 0

    def probabilities(self, scores: Floats, errors: Floats, eligible: NDArray[np.bool_]) -> Floats:
        errors = np.maximum(errors, LEAST_ERROR)
        best = np.arange(len(scores))[:, None], np.where(eligible, scores, -np.inf).argmax(axis=1)[:, None]
        gaps = np.where(eligible, scores[best] - scores, 0) / np.hypot(errors, errors[best])
        weights = eligible * np.exp(-gaps * (1 / self.temperature + self.tail * gaps))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def of_one_row(self, scores: Sequence[float], errors: Sequence[float]) -> list[float]:
        """As `probabilities`, without NumPy's cost for each call. It rounds its arguments to DECIMALS."""
        scale, slope, tail = 10.0**DECIMALS, 1 / self.temperature, self.tail
        scores = [round(score * scale) / scale for score in scores]
        errors = [round(error * scale) / scale if error > LEAST_ERROR else LEAST_ERROR for error in errors]
        best_error = errors[scores.index(best := max(scores))]
        weights = [
            math.exp(-(gap := (best - score) / math.hypot(error, best_error)) * (slope + tail * gap))
            for score, error in zip(scores, errors, strict=True)
        ]
        total = sum(weights)
        return [weight / total for weight in weights]


# About Thompson sampling from a narrowed posterior: a whole window explores before anything is learned from it.
NARROW = Exploration(temperature=1, tail=12)
WIDE = Exploration(temperature=0.5, tail=1)  # after a drift
