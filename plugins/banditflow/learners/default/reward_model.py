"""What the dense and the sparse model have in common, above all how scores become probabilities."""

import math
from abc import ABC, abstractmethod
from functools import partial
from math import exp, hypot
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from banditflow.features.arrays import Floats, Mask
from banditflow.learners.base import DECIMALS, Contexts, Examples, ProbabilitiesOver

MIN_ERROR = 1e-4
_SCALE, _MIN_SCALED_ERROR = np.array(10.0**DECIMALS), MIN_ERROR * 10**DECIMALS
STANDARD_ERRORS = 2  # by which validation must show an effect, or a part of the model, to be real


class Exploration(BaseModel):
    """An action that trails the best by z standard errors has the weight exp(-z / temperature - tail z²).

    A model stores the settings that it was made with. The defaults are those of models that store none.
    """

    temperature: float = 0.23
    tail: float = 0

    def probabilities(self, scores: Floats, errors: Floats, eligible: Mask) -> Floats:
        """Return the probabilities among the `eligible` actions. All matrices are (contexts, actions)."""
        errors = np.maximum(errors, MIN_ERROR)
        best = np.arange(len(scores))[:, None], np.where(eligible, scores, -np.inf).argmax(axis=1)[:, None]
        gaps = np.abs(scores[best] - scores) / np.sqrt(errors**2 + errors[best] ** 2)
        # An exponential that underflows takes many times as long.
        weights = eligible * np.exp(np.maximum(-gaps * (1 / self.temperature + self.tail * gaps), -600))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def weights_of_one(self, scores_then_errors: Floats) -> list[float]:
        """Return the weights for one context, in plain Python. The argument is first rounded to DECIMALS."""
        rounded, count = np.rint(scores_then_errors * _SCALE).tolist(), len(scores_then_errors) // 2
        scores, errors, slope, tail = rounded[:count], rounded[count:], 1 / self.temperature, self.tail
        if min(errors) < _MIN_SCALED_ERROR:
            errors = [error if error > _MIN_SCALED_ERROR else _MIN_SCALED_ERROR for error in errors]
        best_error = errors[scores.index(best := max(scores))]
        return [
            exp((gap := (score - best) / hypot(error, best_error)) * (slope - tail * gap))
            for score, error in zip(scores, errors)  # noqa: B905 - halves of one list
        ]


# Close to Thompson sampling from a narrowed posterior, since one model explores for a whole window.
NARROW = Exploration(temperature=1, tail=12)
WIDE = Exploration(temperature=0.5, tail=1)  # after a drift
BOLTZMANN = Exploration()  # for many similar items, among which the best estimate is often mere chance


class Metadata(BaseModel):
    """What every model stores beside its weights."""

    format: Literal[1] = 1
    mean: float  # of the rewards; the model predicts (reward - mean) / deviation
    deviation: float
    exploration: Exploration = Exploration()


class RewardModel(ABC):
    """A trained model. Its answers are matrices of (contexts, actions)."""

    metadata: Metadata

    @abstractmethod
    def score(self, contexts: Contexts) -> tuple[Floats, Floats]:
        """Return the standardised reward, with a bonus for uncertain actions; and its standard error."""

    @abstractmethod
    def rewards(self, contexts: Contexts) -> Floats:
        """Return the expected reward, without the bonus, and shrunk to what validation confirms."""

    @abstractmethod
    def posterior_means(self, contexts: Contexts) -> Floats:
        """Return the expected reward as it was fitted, without that shrinkage."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the model's files into `folder`."""

    def score_actions(self, contexts: Contexts) -> tuple[Floats, ProbabilitiesOver]:
        """Return the scores, and a function for the probabilities among any of the eligible actions."""
        scores, errors = np.round(self.score(contexts), DECIMALS)
        return scores, partial(self.metadata.exploration.probabilities, scores, errors)

    def probabilities(self, contexts: Contexts) -> Floats:
        """Return weights that are in proportion to the probabilities."""
        return self.score_actions(contexts)[1](contexts.eligible)


def effective_weights(examples: Examples) -> Floats:
    """Return each row's weight, scaled so that the weights add up to the effective sample size."""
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

    The marginal likelihood assumes normal noise, so it may take one rare click for a pattern.
    """
    agreement, variance = float(predicted @ observed), float(predicted**2 @ observed**2)
    if agreement <= STANDARD_ERRORS * math.sqrt(variance):
        return 1
    slope = agreement / float(predicted @ predicted)
    return max(1 - slope * (1 - STANDARD_ERRORS**2 * variance / agreement**2), 0)
