"""RewardModel.score for a lone request with a short menu, where numpy's calls cost more than their sums.

A property test holds it to the answers of a batch.
"""

from collections.abc import Sequence

import numpy as np

from banditflow.features.arrays import Features, Floats, Indices
from banditflow.learners.default.dense.model import MAX_CROSSED, DenseModel, tree_inputs
from banditflow.learners.default.dense.softmax import SHARE
from banditflow.learners.default.dense.trees import predict_trees

MAX_ACTIONS = 64
REMEMBERED_MENUS = 16


class OneRow:
    def __init__(self, model: DenseModel) -> None:
        self._model, self._schema = model, (schema := model.schema)
        # By head, then prediction or its standard error, then feature. The last feature is a constant.
        self._weights = np.dstack([model.weights, model.intercepts])
        self._span, self._is_linear = 0.0, not len(model.kernel.landmarks)
        if model.rivals is not None and schema.reward_range:
            (low, high), self._weights = schema.reward_range, (1 - SHARE) * self._weights
            self._span = SHARE * (high - low) / schema.deviation
            self._weights[:, 0, -1] += SHARE * (low - schema.mean) / schema.deviation
            self._weights[-1, 0, -1] += self._span / len(model.rivals)
        self._by_menu: dict[tuple[str, ...], tuple[Indices, Floats, Floats]] = {}

    def score(
        self, observation: Features, menu: tuple[str, ...], described: Sequence[Features] | None
    ) -> Floats:
        """Return each action's score, and after them each one's standard error."""
        model, encoder, count = self._model, self._schema.encoder, len(menu)
        raw = encoder.encode([observation])
        standardised = encoder.standardise(raw)[0]
        heads, weights, intercepts = self._by_menu.get(menu) or self._weights_of(menu)
        answer: Floats = weights.dot(
            standardised if self._is_linear else model.kernel.features_of_one(standardised)
        )
        answer += intercepts
        if self._span:
            odds = np.exp(answer[2 * count :] - max(answer[2 * count :].tolist()))
            answer[:count] += (self._span / sum(odds.tolist())) * odds[heads]
        if model.trees or len(model.shared):
            action_raw = self._schema.encode_menu(menu, described)
            if len(model.shared):
                answer[:count] += self._shared(
                    standardised, self._schema.action_encoder.standardise(action_raw)
                )
            if model.trees:
                answer[:count] += predict_trees(
                    model.trees, tree_inputs(heads, raw.repeat(count, 0), action_raw)
                )
        return answer[: 2 * count]

    def _weights_of(self, menu: tuple[str, ...]) -> tuple[Indices, Floats, Floats]:
        """Return the heads, and rows of weights and intercepts for scores, errors and any rivals' logits."""
        heads = self._schema.heads(menu)
        rows = np.concatenate(self._weights[heads].swapaxes(0, 1))
        if self._span and (rivals := self._model.rivals) is not None:
            never = np.append(0 * rivals[0, :-1], -np.inf)  # for the head of all other actions
            rows = np.vstack([rows, rivals, never])
        weights = rows[:, :-1] @ self._model.kernel.metric.T if self._is_linear else rows[:, :-1].copy()
        if len(self._by_menu) >= REMEMBERED_MENUS:
            self._by_menu = {}
        return self._by_menu.setdefault(menu, (heads, weights, rows[:, -1].copy()))

    def _shared(self, context: np.ndarray, actions: np.ndarray) -> Floats:
        context, shared = context[:MAX_CROSSED], self._model.shared
        products = (context[:, None] * actions[:, None, :MAX_CROSSED]).reshape(len(actions), -1)
        first, second = len(context), len(context) + actions.shape[1]
        return np.asarray(
            context @ shared[:first] + actions @ shared[first:second] + products @ shared[second:]
        )
