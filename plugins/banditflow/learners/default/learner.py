"""The default learner: predict each action's reward, and explore as far as the ranking is uncertain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import DefaultLearnerConfig
from banditflow.features.arrays import Features, Floats
from banditflow.learners.base import Contexts, Examples, ItemScores, Learner, ProbabilitiesOver
from banditflow.learners.default.dense import training as dense_training
from banditflow.learners.default.dense.design import recent_sample
from banditflow.learners.default.dense.model import DenseModel, crossed_width
from banditflow.learners.default.reward_model import RewardModel
from banditflow.learners.default.sparse import training as sparse_training
from banditflow.learners.default.sparse.model import METADATA_FILE, SparseModel
from banditflow.learners.encoding import HashingEncoders, InferredSchemas
from banditflow.learners.items import CatalogueItems, contexts_without
from banditflow.learners.policy import in_chunks


class DefaultLearner(Learner):
    """Fits the dense model to numbers and categories, and the sparse model to everything else."""

    needs_full_menus = False
    reads_digests = True
    model: RewardModel

    def learn(self, examples: Examples) -> None:
        schemas = InferredSchemas.of(examples, self.options["features"])
        self.feature_notes, self.training_warnings = schemas.report()
        if _suits_dense_model(examples, schemas):
            self.model = dense_training.train(examples, self.seed)
            return
        encoders = HashingEncoders.fit(schemas)
        if len(examples) > (rows := sparse_training.rows_that_fit(examples.memory_bytes, schemas, encoders)):
            self.training_warnings.append(
                f"Only {rows:,} of {len(examples):,} rows fit in train.memory_mb. Raise it to use more."
            )
            sample = recent_sample(len(examples), max(rows, 2))
            self.share_used, examples = len(sample) / len(examples), examples[sample]
        self.model = sparse_training.train(examples, encoders, self.seed)

    def probabilities(self, contexts: Contexts) -> Floats:
        return self.model.probabilities(contexts)

    def rewards(self, contexts: Contexts) -> Floats:
        return self.model.rewards(contexts)

    def score_actions(self, contexts: Contexts) -> tuple[Floats, ProbabilitiesOver]:
        return self.model.score_actions(contexts)

    def read_catalogue(self, contexts: Contexts) -> None:
        self.model.probabilities(contexts)  # the sparse model encodes all items for its first answer

    def score_catalogue(self, observation: Features, items: Sequence[Features]) -> ItemScores | None:
        if isinstance(self.model, SparseModel) and isinstance(items, CatalogueItems):
            return self.model.score_catalogue(observation, items)
        return None

    def save(self, folder: Path) -> None:
        self.model.save(folder)

    def load(self, folder: Path) -> None:
        self.model = (SparseModel if (folder / METADATA_FILE).exists() else DenseModel).load(folder)


def posterior_means(examples: Examples, contexts: Contexts, features: FeatureConfig, seed: int) -> Floats:
    """Fit the default learner to `examples`, and return its best guess at each action's reward in `contexts`.

    Unlike `rewards`, this keeps the differences between actions that validation does not confirm yet.
    """
    learner = DefaultLearner(DefaultLearnerConfig().learner_options(features), seed)
    learner.learn(replace(examples, contexts=contexts_without(examples.contexts, features.drop)))
    predict = learner.model.posterior_means
    return np.asarray(in_chunks(lambda chunk: predict(contexts_without(chunk, features.drop)), contexts))


def _suits_dense_model(examples: Examples, schemas: InferredSchemas) -> bool:
    actions, width = len(examples.taken[0]), schemas.context.dense_width
    if not schemas.is_dense or (actions > sparse_training.MAX_DENSE_ACTIONS and schemas.action.types):
        return False
    shared_width = crossed_width(width, schemas.action.dense_width)
    return width <= dense_training.max_inputs(actions, shared_width, examples.memory_bytes)
