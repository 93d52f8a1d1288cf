"""How scores and their standard errors become probabilities."""

from math import exp, hypot

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.features.arrays import Floats

LEAST_ERROR = 1e-4
DECIMALS = 8  # the last bits of a matrix product vary with the batch, and a retry must log the same line
_STEPS, _LEAST_STEPS = 10.0**DECIMALS, LEAST_ERROR * 10**DECIMALS


class Exploration(BaseModel):
    """An action that trails the best by z standard errors has the weight exp(-z / temperature - tail z²).

    A model stores the settings that it was made with. The defaults are those of models that store none.
    """

    temperature: float = 0.23
    tail: float = 0

    def probabilities(self, scores: Floats, errors: Floats, eligible: NDArray[np.bool_]) -> Floats:
        errors = np.maximum(errors, LEAST_ERROR)
        best = np.arange(len(scores))[:, None], np.where(eligible, scores, -np.inf).argmax(axis=1)[:, None]
        gaps = np.abs(scores[best] - scores) / np.sqrt(errors**2 + errors[best] ** 2)
        # An exponential that underflows takes many times as long.
        weights = eligible * np.exp(np.maximum(-gaps * (1 / self.temperature + self.tail * gaps), -600))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def of_one_row(self, scores_and_errors: Floats) -> list[float]:
        """As `probabilities`, with few of NumPy's calls. It rounds its argument to DECIMALS."""
        both, count = np.rint(scores_and_errors * _STEPS).tolist(), len(scores_and_errors) // 2
        scores, errors, slope, tail = both[:count], both[count:], 1 / self.temperature, self.tail
        if min(errors) < _LEAST_STEPS:
            errors = [error if error > _LEAST_STEPS else _LEAST_STEPS for error in errors]
        best_error = errors[scores.index(best := max(scores))]
        weights = [
            exp((gap := (score - best) / hypot(error, best_error)) * (slope - tail * gap))
            for score, error in zip(scores, errors)  # noqa: B905 - halves of one list
        ]
        total = sum(weights)
        return [weight / total for weight in weights]


# About Thompson sampling from a narrowed posterior, since a whole window explores before any is learned.
NARROW = Exploration(temperature=1, tail=12)
WIDE = Exploration(temperature=0.5, tail=1)  # after a drift
STEADY = Exploration()  # among many like items, of which the best has often just been lucky
