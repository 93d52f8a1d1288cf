"""The trained sparse model: what is stored, and how it scores. See docs/learners.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from banditflow.features.arrays import Features, Floats, Indices, Matrix, batch_slices
from banditflow.features.hashed import HashingEncoder
from banditflow.features.sparse import ARRAY_NAMES, NAME, Hashes, SparseFeatures
from banditflow.learners.base import Contexts, ItemScores
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.default.reward_model import Metadata, RewardModel
from banditflow.learners.default.sparse.catalogue import CatalogueScorer, encode_catalogue
from banditflow.learners.default.sparse.crosses import Cells, CrossMatrix, Vocabulary, positions_in
from banditflow.learners.encoding import HashingEncoders, distinct_eligible
from banditflow.learners.items import CatalogueItems, MenuFeatures
from banditflow.runtime import cached_property

METADATA_FILE = "crosses.json"
BASE_ERROR = 0.15  # the standard error of any score, in standard deviations of the reward
BASE_ERROR_WITH_FEATURES = 0.05  # where actions have features, and so are learned from each other
OPTIMISM = 0.5  # standard errors of an action's intercept that count in its favour
BATCH_CELLS = 2_000_000


class SparseMetadata(Metadata):
    """The content of crosses.json."""

    reward_range: tuple[float, float]
    shares: tuple[float, float]  # of the ridge and of the dense model in a score
    trust: float  # the share of the ridge's prediction that validation confirmed
    noise: float  # the variance of the residuals
    name_penalty: float  # of the actions' intercepts
    remembered: tuple[str, ...] = ()  # the names of SparseModel.fixed_actions


@dataclass(frozen=True)
class SparseModel(RewardModel):
    """Scores an action by the ridge's weights, blended with a dense model if it has one."""

    metadata: SparseMetadata
    encoders: HashingEncoders
    vocabulary: Vocabulary
    weights: Floats  # as CrossMatrix lays them out
    names: Hashes  # (actions,) of those that were taken, sorted
    uses: Floats  # (actions,) how often each was taken
    fixed_actions: SparseFeatures  # features that never changed, for requests that give only names
    dense_tokens: Hashes  # the tokens for which the dense model has a column
    dense_model: DenseModel | None
    _catalogues: "WeakKeyDictionary[CatalogueItems, SparseFeatures]" = field(
        default_factory=WeakKeyDictionary
    )
    _scorers: "WeakKeyDictionary[CatalogueItems, tuple[CatalogueScorer, Matrix, Matrix]]" = field(
        default_factory=WeakKeyDictionary
    )

    def score(self, contexts: Contexts) -> tuple[Floats, Floats]:
        metadata, (predicted, uses, dense_contexts) = self.metadata, self._predict(contexts)
        (bonus, errors), (ridge_share, dense_share) = self._bonus_and_errors(uses), metadata.shares
        scores, errors = ridge_share * (predicted + bonus), ridge_share * errors
        if self.dense_model:
            factor = dense_share * self.dense_model.metadata.deviation / metadata.deviation
            dense_scores, dense_errors = self.dense_model.score(dense_contexts)
            return scores + factor * dense_scores, errors + factor * dense_errors
        return scores, errors

    def score_catalogue(self, observation: Features, items: CatalogueItems) -> ItemScores | None:
        """Return `score` for all items, in 32 bits. Return None if a dense model has a part in the scores."""
        if self.dense_model:
            return None
        if items not in self._scorers:
            actions = self._encoded(items)
            bonus, errors = np.array(self._bonus_and_errors(self._uses_of(actions)), np.float32)
            scorer = CatalogueScorer(actions, self.vocabulary, self.weights, self.encoders)
            self._scorers[items] = scorer, bonus, errors
        scorer, bonus, errors = self._scorers[items]
        return scorer.predict(observation) + bonus, errors

    def rewards(self, contexts: Contexts) -> Floats:
        return self._rewards(contexts, self.metadata.trust, DenseModel.rewards)

    def posterior_means(self, contexts: Contexts) -> Floats:
        return self._rewards(contexts, 1, DenseModel.posterior_means)

    def _rewards(
        self, contexts: Contexts, trust: float, of_dense: Callable[[DenseModel, Contexts], Floats]
    ) -> Floats:
        metadata, (predicted, _, dense_contexts) = self.metadata, self._predict(contexts)
        rewards = metadata.mean + metadata.shares[0] * trust * metadata.deviation * predicted
        if self.dense_model:
            rewards += metadata.shares[1] * (of_dense(self.dense_model, dense_contexts) - metadata.mean)
        return np.asarray(rewards.clip(*metadata.reward_range))

    def save(self, folder: Path) -> None:
        (folder / METADATA_FILE).write_text(self.metadata.model_dump_json(), encoding="utf-8")
        self.encoders.save(folder)
        vocabulary = self.vocabulary
        arrays = {f"remembered_{name}": getattr(self.fixed_actions, name) for name in ARRAY_NAMES}
        arrays |= {"pairs": vocabulary.pairs, "seen": vocabulary.contexts, "actions": vocabulary.actions}
        arrays |= {"names": self.names, "uses": self.uses, "flags": self.dense_tokens}
        np.savez(folder / "crosses.npz", weights=self.weights.astype(np.float32), **arrays)
        if self.dense_model:
            self.dense_model.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        metadata = SparseMetadata.model_validate_json((folder / METADATA_FILE).read_bytes())
        with np.load(folder / "crosses.npz", allow_pickle=False) as arrays:
            return cls(
                metadata,
                HashingEncoders.load(folder),
                Vocabulary(arrays["pairs"], arrays["seen"], arrays["actions"]),
                arrays["weights"].astype(float),  # so that an answer does not depend on the batch
                arrays["names"],
                arrays["uses"],
                SparseFeatures(*(arrays[f"remembered_{name}"] for name in ARRAY_NAMES)),
                arrays["flags"],
                DenseModel.load(folder) if metadata.shares[1] else None,
            )

    @cached_property
    def _mean_uses(self) -> float:
        return float(self.uses.mean())

    def _bonus_and_errors(self, uses: Floats) -> tuple[Floats, Floats]:
        """Return the exploration bonus of actions that were taken so often, and their standard errors."""
        intercept_errors = np.sqrt(self.metadata.noise / (uses + self.metadata.name_penalty))
        bonus = OPTIMISM * intercept_errors
        if self.encoders.action.fields:
            return bonus, np.hypot(intercept_errors, BASE_ERROR_WITH_FEATURES)
        # Where rewards have little noise, an action that did badly at first may never be tried in the
        # contexts that suit it. So a rarely taken action gets a larger bonus.
        bonus += max(1 - self.metadata.noise, 0) ** 2 * (1 - uses / self._mean_uses).clip(0)
        return bonus, np.hypot(intercept_errors, BASE_ERROR)

    def _uses_of(self, actions: SparseFeatures) -> Floats:
        known = positions_in(self.names, actions.hashes[actions.groups == NAME])
        return np.where(known >= 0, self.uses[known], 0)

    def _encoded(self, items: CatalogueItems) -> SparseFeatures:
        if items not in self._catalogues:
            earlier = list(self._catalogues.items())[-1:]
            self._catalogues[items] = encode_catalogue(self.encoders.action, items, *earlier)
        return self._catalogues[items]

    def _predict(self, contexts: Contexts) -> tuple[Floats, Floats, Contexts]:
        """Return the ridge's predictions, how often each action was taken, and the dense model's contexts."""
        eligible, views = contexts.eligible, []
        predicted, uses = np.zeros((2, *eligible.shape))
        batch_rows = BATCH_CELLS // ((self.encoders.dense_width + 10) * eligible.shape[1]) + 1
        for batch in batch_slices(len(contexts), batch_rows):
            observed = self.encoders.context.encode(contexts.observations[batch])
            actions, items = self._encode_actions(contexts[batch])
            rows, columns = np.nonzero(eligible[batch])
            cells = Cells(observed, actions, rows, items)
            matrix = CrossMatrix(cells, self.vocabulary, self.encoders, training=False)
            predicted[batch.start + rows, columns] = matrix.score(self.weights)
            uses[batch.start + rows, columns] = self._uses_of(actions)[items]
            if self.dense_model:
                views.append(dense_view(self.encoders.context, observed, self.dense_tokens))
        if views:
            observations: Any = np.vstack(views)
            contexts = Contexts(observations, contexts.actions, [None] * len(contexts))
        return predicted, uses, contexts

    def _encode_actions(self, contexts: Contexts) -> tuple[SparseFeatures, Indices]:
        """Return the distinct actions, and the position among them of every eligible action."""
        menus = [features for features in contexts.action_features if isinstance(features, MenuFeatures)]
        if len(menus) == len(contexts) and all(menu.items is menus[0].items for menu in menus):
            used, positions = np.unique(np.concatenate([menu.rows for menu in menus]), return_inverse=True)
            return self._encoded(menus[0].items).take(used.astype(np.intp)), positions
        distinct = distinct_eligible(contexts)
        encoded = self.encoders.action.encode(distinct.rows, distinct.names)
        if self.metadata.remembered and None in distinct.features:
            fixed = {name: len(encoded) + row for row, name in enumerate(self.metadata.remembered)}
            names = enumerate(distinct.names)
            rows = [fixed.get(name, row) if distinct.features[row] is None else row for row, name in names]
            encoded = SparseFeatures.concatenate([encoded, self.fixed_actions]).take(np.array(rows))
        return encoded, distinct.positions


def dense_view(encoder: HashingEncoder, rows: SparseFeatures, tokens: Hashes) -> Matrix:
    """Return the dense model's observations: these tokens, the numbers, and the reduced embeddings."""
    one_hot, positions = np.zeros((len(rows), len(tokens)), np.float32), positions_in(tokens, rows.keys)
    token_rows = np.arange(len(rows)).repeat(rows.counts)
    one_hot[token_rows[positions >= 0], positions[positions >= 0]] = 1
    return np.hstack([one_hot, rows.numbers, encoder.reduced(rows.dense)[:, encoder.number_count :]])
