"""The default learner: predict each action's reward, and explore as far as the ranking is in doubt."""

from pathlib import Path

import numpy as np

from banditflow.learners.default.reward_model import RewardModel
from banditflow.learners.default.training import train
from banditflow.learners.interface import Contexts, Examples, Floats, Learner

# An action is e times less likely than the best for each this many standard errors that it lies behind.
TEMPERATURE = 0.23
LEAST_ERROR = 1e-4
DECIMALS = 8  # the last bits of a matrix product vary with the batch, and a retry must log the same line


class RidgeAndTrees(Learner):
    _model: RewardModel

    def learn(self, examples: Examples) -> None:
        self._model = train(examples, self.seed)

    def rewards(self, contexts: Contexts) -> Floats:
        return self._model.rewards(contexts)

    def probabilities(self, contexts: Contexts) -> Floats:
        scores, errors = np.round(self._model.score(contexts), DECIMALS)
        scores, errors = np.where(contexts.eligible, scores, -np.inf), np.maximum(errors, LEAST_ERROR)
        best = np.arange(len(scores))[:, None], scores.argmax(axis=1, keepdims=True)
        weights = np.exp((scores - scores[best]) / (TEMPERATURE * np.hypot(errors, errors[best])))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def save(self, folder: Path) -> None:
        self._model.save(folder)

    def load(self, folder: Path) -> None:
        self._model = RewardModel.load(folder)
