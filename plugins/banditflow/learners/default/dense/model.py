"""The trained dense model: what is stored, and how it scores. See docs/learners.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import lightgbm
import numpy as np
from scipy.special import softmax

from banditflow.caching import cached_property
from banditflow.features.arrays import Features, Floats, Indices, Matrix, batch_slices
from banditflow.learners.base import Contexts
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.metadata import MAX_CROSSED, DenseMetadata
from banditflow.learners.default.dense.softmax import SOFTMAX_SHARE
from banditflow.learners.default.dense.trees import predict_trees, tree_inputs, trees_as_text
from banditflow.learners.default.exploration import Exploration
from banditflow.learners.default.reward_model import RewardModel

BATCH_ROWS = 256  # their kernel features fit in the processor's cache
BATCH_CELLS = 4_000_000
SHORT_MENU, CACHED_MENUS = 64, 16  # for a lone request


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
    # the best guess at the ranking, but as a reward it would flatter the action that it favours.
    unproven: tuple[Floats, Floats] | None = None
    softmax_weights: Floats | None = None  # (heads - 1, kernel.width + 1), the intercept last

    @property
    def exploration(self) -> Exploration:
        return self.metadata.exploration

    def probabilities(self, contexts: Contexts) -> Floats:
        if len(contexts.actions) == 1 and 0 < len(menu := contexts.actions[0]) <= SHORT_MENU:
            scored = self._one_row.score(contexts.observations[0], menu, contexts.action_features[0])
            return np.array(self.metadata.exploration.row_weights(scored), ndmin=2)
        return super().probabilities(contexts)

    def rewards(self, contexts: Contexts) -> Floats:
        scores, _ = (self._proven or self).score(contexts)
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
                by_head[:, :, 0] += (
                    SOFTMAX_SHARE * self._softmax_scores(self.softmax_weights, features)[:, used]
                )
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

    def _softmax_scores(self, weights: Floats, features: Floats) -> Floats:
        """Return standardised rewards, as (rows, heads). The last head gets the average chance."""
        assert self.metadata.reward_range
        low, high = self.metadata.reward_range
        chances = np.full((len(features), len(weights) + 1), 1 / len(weights))
        chances[:, :-1] = softmax(features @ weights[:, :-1].T + weights[:, -1], axis=1)
        return np.asarray((low - self.metadata.mean + (high - low) * chances) / self.metadata.deviation)

    @cached_property
    def _proven(self) -> "DenseModel | None":
        """This model without its unproven part, if it has one."""
        if not self.unproven:
            return None
        (by_head, shared), weights, intercepts = self.unproven, self.weights.copy(), self.intercepts.copy()
        weights[:, 0] -= by_head[:, :-1]
        intercepts[:, 0] -= by_head[:, -1]
        return replace(
            self, weights=weights, intercepts=intercepts, shared=self.shared - shared, unproven=None
        )

    @cached_property
    def _one_row(self) -> "_OneRowScorer":
        return _OneRowScorer(
            replace(self)
        )  # on a copy, since a reference cycle would delay freeing the model


class _OneRowScorer:
    """`DenseModel.score` for a lone request, where each call of NumPy costs more than its arithmetic.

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
                answer[:count] += self._shared(
                    standardised, self._metadata.action_encoder.standardise(action_raw)
                )
            if model.trees:
                answer[:count] += predict_trees(
                    model.trees, tree_inputs(heads, raw.repeat(count, 0), action_raw)
                )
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

    def _shared(self, context: Matrix, actions: Matrix) -> Floats:
        context, shared = context[:MAX_CROSSED], self._model.shared
        products = (context[:, None] * actions[:, None, :MAX_CROSSED]).reshape(len(actions), -1)
        first, second = len(context), len(context) + actions.shape[1]
        return np.asarray(
            context @ shared[:first] + actions @ shared[first:second] + products @ shared[second:]
        )
