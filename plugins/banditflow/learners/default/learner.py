"""The default learner: predict each action's reward, and explore as far as the ranking is in doubt."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditflow.learners.default import crossed_training, one_row, training
from banditflow.learners.default.crossed_model import ABOUT, CrossedModel
from banditflow.learners.default.exploration import DECIMALS
from banditflow.learners.default.reward_model import RewardModel, crossed_width
from banditflow.learners.features.reader import Reader
from banditflow.learners.features.survey import UNUSED, Survey
from banditflow.learners.features.surveys import Surveys
from banditflow.learners.interface import Contexts, Examples, Floats, Learner


class RidgeAndTrees(Learner):
    _model: RewardModel | CrossedModel
    _one_row: one_row.OneRow | None = None

    def learn(self, examples: Examples) -> None:
        surveys = Surveys.of(examples, self.options["features"])
        self._said = _, complaints = surveys.said()
        if _suits_dense_model(examples, surveys):
            self._use(training.train(examples, self.seed))
            return
        readers = Reader.fit(surveys.seen), Reader.fit(surveys.described)
        most = crossed_training.rows_that_fit(examples._room, surveys.seen, surveys.described, *readers)
        if len(examples) > most:
            complaints.append(
                f"Only the newest {most:,} of {len(examples):,} rows fit in train.memory_mb. "
                "Raise it to use more."
            )
            self._share_used, examples = most / len(examples), examples[-most:]
        self._use(crossed_training.train(examples, *readers, self.seed))

    def rewards(self, contexts: Contexts) -> Floats:
        return self._model.rewards(contexts)

    def probabilities(self, contexts: Contexts) -> Floats:
        return self.scored(contexts)[1](contexts.eligible)

    def scored(self, contexts: Contexts) -> tuple[Floats, Callable[[NDArray[np.bool_]], Floats]]:
        """The scores, and a way to the probabilities among any of the eligible actions."""
        scores, errors = np.round(self._model.score(contexts), DECIMALS)
        return scores, partial(self._model.exploration.probabilities, scores, errors)

    def save(self, folder: Path) -> None:
        self._model.save(folder)

    def load(self, folder: Path) -> None:
        self._use((CrossedModel if (folder / ABOUT).exists() else RewardModel).load(folder))

    def _use(self, model: RewardModel | CrossedModel) -> None:
        self._model, self._one_row = model, one_row.OneRow(model) if isinstance(model, RewardModel) else None

    def _answer_one(self, contexts: Contexts) -> list[float] | None:
        if not (self._one_row and 0 < len(menu := contexts.actions[0]) <= one_row.MAX_ACTIONS):
            return None
        answer = self._one_row.score(contexts.observations[0], menu, contexts.action_features[0])
        return self._model.exploration.of_one_row(answer)


def _suits_dense_model(examples: Examples, surveys: Surveys) -> bool:
    actions = len(examples._taken[0])
    if not surveys.is_plain or (actions > crossed_training.MAX_SMOOTH_ACTIONS and surveys.described.guesses):
        return False
    width = _columns(surveys.seen)
    shared = crossed_width(width, _columns(surveys.described))
    return width <= training.most_inputs(actions, shared, examples._room)


def _columns(survey: Survey) -> int:
    return sum(guess.columns for guess in survey.guesses.values() if guess.kind != UNUSED)
