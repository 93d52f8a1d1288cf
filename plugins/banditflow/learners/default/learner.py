"""The default learner: predict each action's reward, and explore as far as the ranking is in doubt."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditflow.features.arrays import Floats
from banditflow.features.hashed import HashingEncoder
from banditflow.features.types import UNUSED, InferredSchema
from banditflow.learners.base import Contexts, Examples, Learner
from banditflow.learners.default.dense import one_row, training
from banditflow.learners.default.dense.model import DenseModel, crossed_width
from banditflow.learners.default.exploration import DECIMALS
from banditflow.learners.default.sparse import training as sparse_training
from banditflow.learners.default.sparse.model import ABOUT, SparseModel
from banditflow.learners.feature_types import InferredSchemas


class DefaultLearner(Learner):
    _model: DenseModel | SparseModel
    _one_row: one_row.OneRow | None = None

    def learn(self, examples: Examples) -> None:
        surveys = InferredSchemas.of(examples, self.options["features"])
        self.feature_report = _, complaints = surveys.said()
        if _suits_dense_model(examples, surveys):
            self._use(training.train(examples, self.seed))
            return
        readers = HashingEncoder.fit(surveys.seen), HashingEncoder.fit(surveys.described)
        most = sparse_training.rows_that_fit(examples.memory_bytes, surveys.seen, surveys.described, *readers)
        if len(examples) > most:
            complaints.append(
                f"Only the newest {most:,} of {len(examples):,} rows fit in train.memory_mb. "
                "Raise it to use more."
            )
            self.share_used, examples = most / len(examples), examples[-most:]
        self._use(sparse_training.train(examples, *readers, self.seed))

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
        self._use((SparseModel if (folder / ABOUT).exists() else DenseModel).load(folder))

    def _use(self, model: DenseModel | SparseModel) -> None:
        self._model, self._one_row = model, one_row.OneRow(model) if isinstance(model, DenseModel) else None

    def probabilities_of_one(self, contexts: Contexts) -> list[float] | None:
        if not (self._one_row and 0 < len(menu := contexts.actions[0]) <= one_row.MAX_ACTIONS):
            return None
        answer = self._one_row.score(contexts.observations[0], menu, contexts.action_features[0])
        return self._model.exploration.of_one_row(answer)


def _suits_dense_model(examples: Examples, surveys: InferredSchemas) -> bool:
    actions = len(examples.taken[0])
    if not surveys.is_plain or (actions > sparse_training.MAX_SMOOTH_ACTIONS and surveys.described.guesses):
        return False
    width = _columns(surveys.seen)
    shared = crossed_width(width, _columns(surveys.described))
    return width <= training.most_inputs(actions, shared, examples.memory_bytes)


def _columns(survey: InferredSchema) -> int:
    return sum(guess.columns for guess in survey.guesses.values() if guess.kind != UNUSED)
