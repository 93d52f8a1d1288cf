"""The dense model's schema.json: its encoders and actions, and how they turn menus into inputs."""

from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel

from banditflow.caching import cached_property
from banditflow.features.arrays import Features, Indices, Mask, Matrix
from banditflow.features.dense import Encoder
from banditflow.learners.base import Contexts
from banditflow.learners.default.exploration import Exploration
from banditflow.learners.items import Items, Offered

MAX_CROSSED = 32  # so many of the commonest columns on each side are multiplied with each other


class DenseMetadata(BaseModel):
    """All of a dense model but its arrays and trees."""

    format: Literal[1] = 1
    encoder: Encoder
    action_encoder: Encoder
    fixed: tuple[dict[int, float], ...] = ()  # by head and column, the action's features that never changed
    actions: tuple[str, ...]  # those that have a head
    mean: float  # of the rewards; the model predicts (reward - mean) / deviation
    deviation: float
    reward_range: tuple[float, float] | None = None  # of the rows that it learned
    exploration: Exploration = Exploration()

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
        if any(isinstance(features, Offered) or not features for features in menus):
            return np.vstack(list(map(self.encode_menu, contexts.actions, menus)))
        return self.action_encoder.encode([action for features in menus for action in features or ()])

    def encode_menu(self, menu: Sequence[str], features: Sequence[Features] | None) -> Matrix:
        """Return the encoded features of one menu's actions. A catalogue's item is encoded only once."""
        if not self.action_encoder.columns:
            return np.empty((len(menu), 0), np.float32)
        if not features:
            return self.fixed_features[self.heads(menu)]
        if not isinstance(features, Offered):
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
        """How many columns `crossed` returns."""
        return crossed_width(len(self.encoder.columns), len(self.action_encoder.columns))

    @cached_property
    def _catalogues(self) -> "WeakKeyDictionary[Items, tuple[Matrix, Mask]]":
        return WeakKeyDictionary()

    @cached_property
    def _heads_by_name(self) -> dict[str, int]:
        return {name: head for head, name in enumerate(self.actions)}


def crossed_width(context_columns: int, action_columns: int) -> int:
    """Return how many inputs the actions' features add. All actions share the weights of these."""
    context = min(context_columns, MAX_CROSSED)
    return context + action_columns + context * min(action_columns, MAX_CROSSED) if action_columns else 0
