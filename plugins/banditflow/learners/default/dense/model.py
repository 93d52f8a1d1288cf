"""The trained dense model: what is stored, and how it scores. See docs/learners.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import lightgbm
import numpy as np

from banditflow.features.arrays import Features, Floats, Indices, Mask, Matrix, batch_slices
from banditflow.features.dense import Encoder
from banditflow.learners.base import SHORT_MENU, Contexts
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.softmax import SOFTMAX_SHARE, softmax
from banditflow.learners.default.dense.trees import predict_trees, tree_inputs, trees_as_text
from banditflow.learners.default.reward_model import Metadata, RewardModel
from banditflow.learners.items import CatalogueItems, MenuFeatures
from banditflow.runtime import cached_property

MAX_CROSSED = 32  # so many of the commonest columns on each side are multiplied with each other
BATCH_ROWS = 256  # their kernel features fit in the processor's cache
BATCH_CELLS = 4_000_000
CACHED_MENUS = 16  # for single requests


class DenseMetadata(Metadata):
    """All of a dense model but its arrays and trees."""

    encoder: Encoder
    action_encoder: Encoder
    fixed: tuple[dict[int, float], ...] = ()  # by head and column, the action's features that never changed
    actions: tuple[str, ...]  # those that have a head
    reward_range: tuple[float, float] | None = None  # of the rows that it learned

    def heads(self, names: Sequence[str]) -> Indices:
        """Return the head of every action."""
        heads, other = self._heads_by_name, len(self.actions)
        return np.array([heads.get(name, other) for name in names], np.intp)

    def crossed(self, standardised: Matrix, action_raw: Matrix) -> Matrix:
        """Return (rows, crossed_width): the context, the action's features, and their products."""
        context, action = standardised[:, :MAX_CROSSED], self.action_encoder.standardise(action_raw)
        products = context[:, :, None] * action[:, None, :MAX_CROSSED]
        return np.hstack([context, action, products.reshape(len(action), -1)])

    def encode_menus(self, contexts: Contexts) -> Matrix:
        """Return the encoded features of every eligible action, menu after menu."""
        if not self.action_encoder.columns:
            return np.empty((contexts.eligible.sum(), 0), np.float32)
        menus = contexts.action_features
        if any(isinstance(features, MenuFeatures) or not features for features in menus):
            return np.vstack(list(map(self.encode_menu, contexts.actions, menus)))
        return self.action_encoder.encode([action for features in menus for action in features or ()])

    def encode_menu(self, menu: Sequence[str], features: Sequence[Features] | None) -> Matrix:
        """Return the encoded features of one menu's actions. A catalogue's item is encoded only once."""
        if not self.action_encoder.columns:
            return np.empty((len(menu), 0), np.float32)
        if not features:
            return self.fixed_features[self.heads(menu)]
        if not isinstance(features, MenuFeatures):
            return self.action_encoder.encode(features)
        items, rows = features.items, features.rows
        if items not in self._catalogues:
            matrix = np.empty((len(items), len(self.action_encoder.columns)), np.float32)
            self._catalogues[items] = matrix, np.zeros(len(items), bool)
        matrix, is_encoded = self._catalogues[items]
        if len(new := rows[~is_encoded[rows]]):
            matrix[new] = self.action_encoder.encode([items[row] for row in new.tolist()])
            is_encoded[new] = True
        return matrix[rows]

    @cached_property
    def fixed_features(self) -> Matrix:
        """`fixed` as (heads, action columns). It stands in when a request gives only the actions' names."""
        matrix = self.action_encoder.encode([{}] * (len(self.actions) + 1))
        for row, by_column in zip(matrix, self.fixed, strict=False):
            row[list(by_column)] = list(by_column.values())
        return matrix

    @cached_property
    def crossed_width(self) -> int:
        return crossed_width(len(self.encoder.columns), len(self.action_encoder.columns))

    @cached_property
    def _catalogues(self) -> "WeakKeyDictionary[CatalogueItems, tuple[Matrix, Mask]]":
        return WeakKeyDictionary()

    @cached_property
    def _heads_by_name(self) -> dict[str, int]:
        return {name: head for head, name in enumerate(self.actions)}


def crossed_width(context_columns: int, action_columns: int) -> int:
    """Return how many inputs the actions' features add. All actions share the weights of these."""
    context = min(context_columns, MAX_CROSSED)
    return context + action_columns + context * min(action_columns, MAX_CROSSED) if action_columns else 0


@dataclass(frozen=True)
class DenseModel(RewardModel):
    """Scores an action by its head's weights on the kernel's features, the shared weights, and the trees."""

    metadata: DenseMetadata
    kernel: Kernel
    weights: Floats  # (heads, 2, kernel.width): of the score, and of its standard error
    intercepts: Floats  # (heads, 2)
    shared: Floats  # (crossed_width,)
    trees: lightgbm.Booster | None
    # The part of the weights that may be chance: (heads, kernel.width + 1), and (crossed_width,). It is still
    # the best guess at the ranking, but would overstate the reward of the action that it favours.
    unproven: tuple[Floats, Floats] | None = None
    softmax_weights: Floats | None = None  # (heads - 1, kernel.width + 1), the intercept last

    def probabilities(self, contexts: Contexts) -> Floats:
        if len(contexts.actions) == 1 and 0 < len(menu := contexts.actions[0]) <= SHORT_MENU:
            scored = self._one_row.score(contexts.observations[0], menu, contexts.action_features[0])
            return np.array(self.metadata.exploration.weights_of_one(scored), ndmin=2)
        return super().probabilities(contexts)

    def rewards(self, contexts: Contexts) -> Floats:
        return (self._proven or self).posterior_means(contexts)

    def posterior_means(self, contexts: Contexts) -> Floats:
        scores, _ = self.score(contexts)
        rewards = self.metadata.mean + self.metadata.deviation * scores
        return rewards.clip(*self.metadata.reward_range) if self.metadata.reward_range else rewards

    def score(self, contexts: Contexts) -> tuple[Floats, Floats]:
        metadata, (names, numbers) = self.metadata, contexts.numbered
        heads = metadata.heads(names)
        used, positions = heads, numbers  # the heads to compute, and each cell's position among them
        if len(heads) > len(self.weights):  # many actions share the last head
            used, positions = np.arange(len(self.weights)), heads[numbers]
        weights, intercepts = self.weights[used].reshape(2 * len(used), -1).T, self.intercepts[used]
        cell_width = 1 + len(metadata.encoder.columns) + metadata.crossed_width
        batch_rows = min(BATCH_ROWS, BATCH_CELLS // (numbers.shape[1] * cell_width) + 1)
        scores = np.empty((*numbers.shape, 2))
        for batch in batch_slices(len(contexts), batch_rows):
            raw = metadata.encoder.encode(contexts.observations[batch])
            standardised = metadata.encoder.standardise(raw)
            features = self.kernel.features(standardised)
            by_head = (features @ weights).reshape(len(raw), -1, 2) + intercepts
            if self.softmax_weights is not None:
                by_head *= 1 - SOFTMAX_SHARE
                by_head[:, :, 0] += SOFTMAX_SHARE * self._softmax_scores(features)[:, used]
            scores[batch] = by_head[np.arange(len(raw))[:, None], positions[batch]]
            if self.trees or len(self.shared):
                rows, columns = np.nonzero(numbers[batch] >= 0)
                action_raw, added = metadata.encode_menus(contexts[batch]), np.zeros(len(rows))
                if len(self.shared):
                    added += metadata.crossed(standardised[rows], action_raw) @ self.shared
                if self.trees:
                    inputs = tree_inputs(heads[numbers[batch][rows, columns]], raw[rows], action_raw)
                    added += predict_trees(self.trees, inputs)
                scores[batch.start + rows, columns, 0] += added
        return scores[:, :, 0], scores[:, :, 1]

    def save(self, folder: Path) -> None:
        (folder / "schema.json").write_text(self.metadata.model_dump_json(), encoding="utf-8")
        arrays: dict[str, Any] = {"metric": self.kernel.metric, "landmarks": self.kernel.landmarks}
        arrays |= {"weights": self.weights, "intercepts": self.intercepts, "shared": self.shared}
        if self.unproven:
            arrays["unproven"], arrays["unproven_shared"] = self.unproven
        if self.softmax_weights is not None:
            arrays["rivals"] = self.softmax_weights
        np.savez(folder / "weights.npz", **arrays)
        (folder / "trees.txt").write_text(trees_as_text(self.trees) if self.trees else "", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        trees = (folder / "trees.txt").read_text(encoding="utf-8")
        with np.load(folder / "weights.npz", allow_pickle=False) as arrays:
            return cls(
                DenseMetadata.model_validate_json((folder / "schema.json").read_bytes()),
                Kernel(arrays["metric"], arrays["landmarks"]),
                arrays["weights"],
                arrays["intercepts"],
                arrays["shared"],
                lightgbm.Booster(model_str=trees) if trees else None,
                (arrays["unproven"], arrays["unproven_shared"]) if "unproven" in arrays else None,
                arrays.get("rivals"),
            )

    def _softmax_scores(self, features: Floats) -> Floats:
        """Return standardised rewards, as (rows, heads). The last head gets the average probability."""
        assert self.metadata.reward_range and self.softmax_weights is not None
        (low, high), weights = self.metadata.reward_range, self.softmax_weights
        probabilities = np.full((len(features), len(weights) + 1), 1 / len(weights))
        probabilities[:, :-1] = softmax(features @ weights[:, :-1].T + weights[:, -1])
        return np.asarray((low - self.metadata.mean + (high - low) * probabilities) / self.metadata.deviation)

    @cached_property
    def _proven(self) -> "DenseModel | None":
        """This model without its unproven part, if it has one."""
        if not self.unproven:
            return None
        by_head, shared = self.unproven[0], self.shared - self.unproven[1]
        weights, intercepts = self.weights.copy(), self.intercepts.copy()
        weights[:, 0] -= by_head[:, :-1]
        intercepts[:, 0] -= by_head[:, -1]
        return replace(self, weights=weights, intercepts=intercepts, shared=shared, unproven=None)

    @cached_property
    def _one_row(self) -> "_OneRowScorer":
        return _OneRowScorer(replace(self))  # a copy, since a reference cycle would delay freeing the model


class _OneRowScorer:
    """`DenseModel.score` for a single request, where each call of NumPy costs more than its arithmetic.

    It is about five times quicker. A test holds it to the answers of a batch.
    """

    def __init__(self, model: DenseModel) -> None:
        self._model, self._metadata = model, (metadata := model.metadata)
        self._is_linear = not len(model.kernel.landmarks)
        self._weights = np.dstack([model.weights, model.intercepts])  # (heads, 2, kernel.width + 1)
        self._softmax_span = 0.0  # what a softmax probability of 1 adds to a score
        if model.softmax_weights is not None and metadata.reward_range:
            low, high = metadata.reward_range
            self._softmax_span = SOFTMAX_SHARE * (high - low) / metadata.deviation
            self._weights *= 1 - SOFTMAX_SHARE
            self._weights[:, 0, -1] += SOFTMAX_SHARE * (low - metadata.mean) / metadata.deviation
            self._weights[-1, 0, -1] += self._softmax_span / len(model.softmax_weights)
        self._by_menu: dict[tuple[str, ...], tuple[Indices, Floats, Floats]] = {}

    def score(
        self, observation: Features, menu: tuple[str, ...], features: Sequence[Features] | None
    ) -> Floats:
        """Return every action's score, and after them every action's standard error."""
        model, encoder, count = self._model, self._metadata.encoder, len(menu)
        raw = encoder.encode([observation])
        standardised = encoder.standardise(raw[0])
        heads, weights, intercepts = self._by_menu.get(menu) or self._weights_of(menu)
        inputs = standardised if self._is_linear else model.kernel.features_of_one(standardised)
        answer: Floats = weights.dot(inputs)
        answer += intercepts
        if self._softmax_span:
            logits = answer[2 * count :]
            odds = np.exp(logits - max(logits.tolist()))
            answer[:count] += (self._softmax_span / sum(odds.tolist())) * odds[heads]
        if model.trees or len(model.shared):
            action_raw = self._metadata.encode_menu(menu, features)
            if len(model.shared):
                crossed = self._metadata.crossed(standardised[None].repeat(count, 0), action_raw)
                answer[:count] += crossed @ model.shared
            if model.trees:
                rows = tree_inputs(heads, raw.repeat(count, 0), action_raw)
                answer[:count] += predict_trees(model.trees, rows)
        return answer[: 2 * count]

    def _weights_of(self, menu: tuple[str, ...]) -> tuple[Indices, Floats, Floats]:
        """Return the heads, weights and intercepts, with rows for scores, errors and any softmax logits."""
        heads = self._metadata.heads(menu)
        rows = np.concatenate(self._weights[heads].swapaxes(0, 1))
        if self._softmax_span and (logits := self._model.softmax_weights) is not None:
            never = np.append(np.zeros(logits.shape[1] - 1), -np.inf)  # for the last head
            rows = np.vstack([rows, logits, never])
        weights = rows[:, :-1] @ self._model.kernel.metric.T if self._is_linear else rows[:, :-1].copy()
        if len(self._by_menu) >= CACHED_MENUS:
            self._by_menu = {}
        return self._by_menu.setdefault(menu, (heads, weights, rows[:, -1].copy()))
