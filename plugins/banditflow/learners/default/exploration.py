"""Turn scores and their standard errors into probabilities."""

from math import exp, hypot

import numpy as np
from pydantic import BaseModel

from banditflow.features.arrays import Floats, Mask

LEAST_ERROR = 1e-4
DECIMALS = 8  # the last bits of a matrix product vary with the batch, and a retry must log the same line
_SCALE, _LEAST_SCALED_ERROR = np.array(10.0**DECIMALS), LEAST_ERROR * 10**DECIMALS


class Exploration(BaseModel):
    """An action that trails the best by z standard errors has the weight exp(-z / temperature - tail z²).

    A model stores the settings that it was made with. The defaults are those of models that store none.
    """

    temperature: float = 0.23
    tail: float = 0

    def probabilities(self, scores: Floats, errors: Floats, eligible: Mask) -> Floats:
        """Return the probabilities among the `eligible` actions. All matrices are (contexts, actions)."""
        errors = np.maximum(errors, LEAST_ERROR)
        best = np.arange(len(scores))[:, None], np.where(eligible, scores, -np.inf).argmax(axis=1)[:, None]
        gaps = np.abs(scores[best] - scores) / np.sqrt(errors**2 + errors[best] ** 2)
        # An exponential that underflows takes many times as long.
        weights = eligible * np.exp(np.maximum(-gaps * (1 / self.temperature + self.tail * gaps), -600))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def row_weights(self, scores_then_errors: Floats) -> list[float]:
        """Return the weights for one context, in plain Python. The argument is first rounded to DECIMALS."""
        rounded, count = np.rint(scores_then_errors * _SCALE).tolist(), len(scores_then_errors) // 2
        scores, errors, slope, tail = rounded[:count], rounded[count:], 1 / self.temperature, self.tail
        if min(errors) < _LEAST_SCALED_ERROR:
            errors = [error if error > _LEAST_SCALED_ERROR else _LEAST_SCALED_ERROR for error in errors]
        best_error = errors[scores.index(best := max(scores))]
        return [
            exp((gap := (score - best) / hypot(error, best_error)) * (slope - tail * gap))
            for score, error in zip(scores, errors)  # noqa: B905 - halves of one list
        ]


# About Thompson sampling from a narrowed posterior, since a whole window explores before any is learned.
NARROW = Exploration(temperature=1, tail=12)
WIDE = Exploration(temperature=0.5, tail=1)  # after a drift
STEADY = Exploration()  # among many similar items, of which the best has often just been lucky
