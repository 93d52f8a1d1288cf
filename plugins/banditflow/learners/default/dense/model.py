"""The default learner's reward model: what is stored, and how it scores. See docs/learners.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import lightgbm
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.caching import cached_property
from banditflow.features.arrays import Features, Floats, Indices
from banditflow.features.dense import Encoder, Matrix
from banditflow.learners.base import Contexts
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.softmax import SHARE, chances
from banditflow.learners.default.dense.trees import predict_trees, trees_as_text
from banditflow.learners.default.exploration import Exploration
from banditflow.learners.items import Items, Offered, picked

MAX_CROSSED = 32  # the commonest features on each side whose products the shared part sees
ROWS_AT_ONCE = 256  # their nearness to the landmarks fits in the processor's cache
CELLS_AT_ONCE = 4_000_000
_UNPROVEN = ("unproven", "unproven_shared")


class DenseMetadata(BaseModel):
    format: Literal[1] = 1
    encoder: Encoder
    action_encoder: Encoder
    # By head and column, what never changed about an action. It stands in when only names are sent.
    fixed: tuple[dict[int, float], ...] = ()
    actions: tuple[str, ...]  # those with weights of their own; one more row of weights serves all others
    mean: float
    deviation: float  # the model predicts in units of this
    reward_range: tuple[float, float] | None = None  # of the rows it learned
    exploration: Exploration = Exploration()

    def heads(self, names: Sequence[str]) -> Indices:
        """Each action's row of weights."""
        places, other = self._places, len(self.actions)
        return np.array([places.get(name, other) for name in names], np.intp)

    def crossed(self, standardised: Matrix, action_raw: Matrix) -> Matrix:
        """The inputs of the part that all actions with features share."""
        context, action = standardised[:, :MAX_CROSSED], self.action_encoder.standardise(action_raw)
        products = context[:, :, None] * action[:, None, :MAX_CROSSED]
        return np.hstack([context, action, products.reshape(len(action), -1)])

    def encode_menus(self, contexts: Contexts) -> Matrix:
        """Return the encoded features of every eligible action, row after row."""
        if not self.action_encoder.columns:
            return np.empty((contexts.eligible.sum(), 0), np.float32)
        described = contexts.action_features
        if any(isinstance(features, Offered) or not features for features in described):
            return np.vstack(list(map(self.encode_menu, contexts.actions, described)))
        return self.action_encoder.encode([item for features in described for item in features or ()])

    def encode_menu(self, menu: Sequence[str], described: Sequence[Features] | None) -> Matrix:
        """Return each action's encoded features. A catalogue's item is encoded only once."""
        if not self.action_encoder.columns:
            return np.empty((len(menu), 0), np.float32)
        if not described:
            return self.by_name_alone[self.heads(menu)]
        if not isinstance(described, Offered):
            return self.action_encoder.encode(described)
        items, rows = described.items, described.rows
        if items not in self._catalogues:
            matrix = np.empty((len(items), len(self.action_encoder.columns)), np.float32)
            self._catalogues[items] = matrix, np.zeros(len(items), bool)
        matrix, is_encoded = self._catalogues[items]
        if len(new := rows[~is_encoded[rows]]):
            matrix[new] = self.action_encoder.encode([items[row] for row in new.tolist()])
            is_encoded[new] = True
        return matrix[rows]

    @cached_property
    def _catalogues(self) -> "WeakKeyDictionary[Items, tuple[Matrix, NDArray[np.bool_]]]":
        return WeakKeyDictionary()

    @cached_property
    def by_name_alone(self) -> Matrix:
        """Each head's encoded features, where a request describes no action."""
        matrix = self.action_encoder.encode([{}] * (len(self.actions) + 1))
        for row, own in zip(matrix, self.fixed, strict=False):
            row[list(own)] = list(own.values())
        return matrix

    @cached_property
    def crossed_width(self) -> int:
        return crossed_width(len(self.encoder.columns), len(self.action_encoder.columns))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.actions)}


@dataclass(frozen=True)
class DenseModel:
    schema: DenseMetadata
    kernel: Kernel
    weights: Floats  # by head, then prediction or its standard error, then kernel feature
    intercepts: Floats  # by head, then prediction or its standard error
    shared: Floats  # weights on Schema.crossed
    trees: lightgbm.Booster | None
    # The part of a score that may be chance. It is still the best guess at the ranking, but as a reward it
    # would flatter the action that it favours. By head on the kernel's features and 1; and as `shared` is.
    unproven: tuple[Floats, Floats] | None = None
    rivals: Floats | None = None  # by head but the last, on the kernel's features and 1

    @property
    def exploration(self) -> Exploration:
        return self.schema.exploration

    def rewards(self, contexts: Contexts) -> Floats:
        scores, _ = (self._proven if self.unproven else self).score(contexts)
        rewards = self.schema.mean + self.schema.deviation * scores
        return rewards.clip(*self.schema.reward_range) if self.schema.reward_range else rewards

    @cached_property
    def _proven(self) -> "DenseModel":
        assert self.unproven
        (own, shared), weights, intercepts = self.unproven, self.weights.copy(), self.intercepts.copy()
        weights[:, 0] -= own[:, :-1]
        intercepts[:, 0] -= own[:, -1]
        return replace(
            self, weights=weights, intercepts=intercepts, shared=self.shared - shared, unproven=None
        )

    def score(self, contexts: Contexts) -> tuple[Floats, Floats]:
        """Each eligible action's standardised reward, and the standard error of that."""
        names, numbers = contexts.numbered
        heads = self.schema.heads(names)
        used, places = heads, numbers
        if len(heads) > len(self.weights):  # many actions without weights of their own
            used, places = np.arange(len(self.weights)), heads[numbers]
        weights, intercepts = self.weights[used].reshape(2 * len(used), -1).T, self.intercepts[used]
        pair_width = 1 + len(self.schema.encoder.columns) + self.schema.crossed_width
        step = min(ROWS_AT_ONCE, CELLS_AT_ONCE // (numbers.shape[1] * pair_width) + 1)
        scores = np.empty((*numbers.shape, 2))
        for start in range(0, len(contexts), step):
            some = slice(start, start + step)
            raw = self.schema.encoder.encode(contexts.observations[some])
            standardised = self.schema.encoder.standardise(raw)
            features = self.kernel.features(standardised)
            by_head = (features @ weights).reshape(len(raw), -1, 2) + intercepts
            if self.rivals is not None:
                by_head *= 1 - SHARE
                by_head[:, :, 0] += SHARE * rival_scores(self.schema, self.rivals, features)[:, used]
            scores[some] = by_head[np.arange(len(raw))[:, None], places[some]]
            if self.trees or len(self.shared):
                rows, columns = np.nonzero(numbers[some] >= 0)
                action_raw = self.schema.encode_menus(contexts[some])
                more = np.zeros(len(rows))
                if len(self.shared):
                    more += self.schema.crossed(standardised[rows], action_raw) @ self.shared
                if self.trees:
                    inputs = tree_inputs(heads[numbers[some][rows, columns]], raw[rows], action_raw)
                    more += predict_trees(self.trees, inputs)
                scores[start + rows, columns, 0] += more
        return scores[:, :, 0], scores[:, :, 1]

    def save(self, folder: Path) -> None:
        (folder / "schema.json").write_text(self.schema.model_dump_json(), encoding="utf-8")
        newer: dict[str, Any] = dict(zip(_UNPROVEN, self.unproven or (), strict=False))
        if self.rivals is not None:
            newer["rivals"] = self.rivals
        np.savez(
            folder / "weights.npz",
            metric=self.kernel.metric,
            landmarks=self.kernel.landmarks,
            weights=self.weights,
            intercepts=self.intercepts,
            shared=self.shared,
            **newer,
        )
        (folder / "trees.txt").write_text(trees_as_text(self.trees) if self.trees else "", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        trees = (folder / "trees.txt").read_text(encoding="utf-8")
        with np.load(folder / "weights.npz", allow_pickle=False) as arrays:
            return cls(
                DenseMetadata.model_validate_json((folder / "schema.json").read_bytes()),
                Kernel(arrays["metric"], arrays["landmarks"]),
                arrays["weights"],
                arrays["intercepts"],
                arrays["shared"],
                lightgbm.Booster(model_str=trees) if trees else None,
                tuple(arrays[name] for name in _UNPROVEN) if _UNPROVEN[0] in arrays else None,
                arrays.get("rivals"),
            )


def crossed_width(context_columns: int, action_columns: int) -> int:
    context = min(context_columns, MAX_CROSSED)
    return context + action_columns + context * min(action_columns, MAX_CROSSED) if action_columns else 0


def rival_scores(schema: DenseMetadata, rivals: Floats, features: Floats) -> Floats:
    """Standardised, by head. An action without weights is as likely to be right as the average one."""
    assert schema.reward_range
    (low, high), right = schema.reward_range, np.full((len(features), len(rivals) + 1), 1 / len(rivals))
    right[:, :-1] = chances(features @ rivals[:, :-1].T + rivals[:, -1])
    return np.asarray((low - schema.mean + (high - low) * right) / schema.deviation)


def fixed_features(
    schema: DenseMetadata, heads: Indices, features: Sequence[Features]
) -> tuple[dict[int, float], ...]:
    """Return what never changed among each head's features."""
    if not schema.action_encoder.columns or not len(heads):
        return ()
    fixed = []
    for head in range(len(schema.actions)):
        seen = schema.action_encoder.encode(picked(features, np.flatnonzero(heads == head)))
        same = np.flatnonzero((seen == seen[0]).all(axis=0)).tolist() if len(seen) else []
        is_told = (schema.action_encoder.columns[place].category is None or seen[0, place] for place in same)
        fixed.append({place: float(seen[0, place]) for place in compress(same, is_told)})
    return tuple(fixed)


def tree_inputs(heads: Indices, raw: Matrix, action_raw: Matrix) -> Matrix:
    return np.hstack([heads[:, None].astype(np.float32), raw, action_raw])
