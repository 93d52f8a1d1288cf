"""What the dense and the sparse model have in common, in serving and in training."""

import math
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path

import numpy as np

from banditflow.features.arrays import Floats
from banditflow.learners.base import Contexts, Examples, ProbabilitiesOver
from banditflow.learners.default.exploration import DECIMALS, Exploration

STANDARD_ERRORS = 2  # a less clear effect does not count towards a predicted reward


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
    """Return each row's weight. They average 1, so that priors mean the same with and without them."""
    if examples.sample_weight is None:
        return np.ones(len(examples))
    return np.asarray(examples.sample_weight / examples.sample_weight.mean())


def shrinkage(predicted: Floats, observed: Floats) -> float:
    """Return the share of some out-of-sample predictions that the observations do not bear out, from 0 to 1.

    The marginal likelihood assumes normal noise, so it takes a lone click among rare ones for a pattern.
    """
    agreement, variance = float(predicted @ observed), float(predicted**2 @ observed**2)
    if agreement <= STANDARD_ERRORS * math.sqrt(variance):
        return 1
    slope = agreement / float(predicted @ predicted)
    return max(1 - slope * (1 - STANDARD_ERRORS**2 * variance / agreement**2), 0)
