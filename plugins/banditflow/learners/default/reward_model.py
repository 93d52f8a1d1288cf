"""What the dense and the sparse model have in common, above all how scores become probabilities."""

import math
from abc import ABC, abstractmethod
from functools import partial
from math import exp, hypot
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from banditflow.features.arrays import Floats, Mask
from banditflow.learners.base import Contexts, Examples, ProbabilitiesOver

LEAST_ERROR = 1e-4
DECIMALS = 8  # the last bits of a matrix product vary with the batch, and a retry must log the same line
_SCALE, _LEAST_SCALED_ERROR = np.array(10.0**DECIMALS), LEAST_ERROR * 10**DECIMALS
STANDARD_ERRORS = 2  # a less clear effect does not count towards a predicted reward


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


class RewardModel(ABC):
    """A trained model. Its answers are matrices of (contexts, actions)."""

    @property
    @abstractmethod
    def exploration(self) -> Exploration:
        """How this model's scores become probabilities."""

    @abstractmethod
    def score(self, contexts: Contexts) -> tuple[Floats, Floats]:
        """Return the standardised reward, with a bonus for uncertain actions; and its standard error."""

    @abstractmethod
    def rewards(self, contexts: Contexts) -> Floats:
        """Return the expected reward, without the bonus, and shrunk as far as validation asked."""

    @abstractmethod
    def posterior_means(self, contexts: Contexts) -> Floats:
        """Return the expected reward as it was fitted, with the differences that are not yet proved."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the model's files into `folder`."""

    def score_actions(self, contexts: Contexts) -> tuple[Floats, ProbabilitiesOver]:
        """Return the scores, and a function for the probabilities among any of the eligible actions."""
        scores, errors = np.round(self.score(contexts), DECIMALS)
        return scores, partial(self.exploration.probabilities, scores, errors)

    def probabilities(self, contexts: Contexts) -> Floats:
        """Return weights that are in proportion to the probabilities."""
        return self.score_actions(contexts)[1](contexts.eligible)


def row_weights(examples: Examples) -> Floats:
    """Return each row's weight. The weights add up to the number of plain rows that would tell as much."""
    if (weights := examples.sample_weight) is None:
        return np.ones(len(examples))
    squares = weights * (examples.reward - np.average(examples.reward, weights=weights)) ** 2
    return np.asarray(weights / np.average(weights, weights=squares if squares.any() else None))


def mean_and_deviation(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the weighted mean and standard deviation. The deviation is 1 if all values are equal."""
    mean = float(np.average(values, weights=weights))
    return mean, math.sqrt(np.average((values - mean) ** 2, weights=weights)) or 1


def shrinkage(predicted: Floats, observed: Floats) -> float:
    """Return the share of some out-of-sample predictions that the observations do not bear out, from 0 to 1.

    The marginal likelihood assumes normal noise, so it takes a lone click among rare ones for a pattern.
    """
    agreement, variance = float(predicted @ observed), float(predicted**2 @ observed**2)
    if agreement <= STANDARD_ERRORS * math.sqrt(variance):
        return 1
    slope = agreement / float(predicted @ predicted)
    return max(1 - slope * (1 - STANDARD_ERRORS**2 * variance / agreement**2), 0)
