"""The default learner: predict each action's reward, then explore by inverse-gap weighting.

A prediction is the mean reward, plus a part shared by all actions that have features, plus a part of
the action's own. Each part is a ridge regression with boosted trees on its residual: the ridge copes
with rare clicks, and the trees with clean but crooked problems.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import lightgbm
import numpy as np
from pydantic import BaseModel

from banditflow.learners.base import Contexts, Examples, Floats, Indices, Learner
from banditflow.learners.features import Encoder, Matrix
from banditflow.learners.regression import fit_ridge, fit_trees, predict_trees

GREED = 3
MAX_CROSSED = 32  # the commonest features on each side whose products the shared part sees
MAX_SHARED_CELLS = 50_000_000


class _Part(BaseModel):
    weights: list[float]
    intercept: float
    trees: str | None  # in LightGBM's text format

    @classmethod
    def fit(cls, linear: Matrix, raw: Matrix, target: Floats, seed: int) -> "_Part":
        weights, intercept = fit_ridge(linear, target)
        fitted = linear @ weights + intercept
        trees = fit_trees(_beside(raw, fitted), target - fitted, seed)
        return cls(
            weights=weights.tolist(), intercept=intercept, trees=trees.model_to_string() if trees else None
        )

    def predict(self, linear: Matrix, raw: Matrix) -> Floats:
        fitted: Floats = linear @ self._weights + self.intercept
        return fitted + predict_trees(self._booster, _beside(raw, fitted)) if self._booster else fitted

    @cached_property
    def _weights(self) -> Floats:
        return np.array(self.weights)

    @cached_property
    def _booster(self) -> lightgbm.Booster | None:
        return lightgbm.Booster(model_str=self.trees) if self.trees else None


class _Model(BaseModel):
    encoder: Encoder
    action_encoder: Encoder
    rows: int
    mean: float
    deviation: float  # the parts predict in units of this
    shared: _Part | None = None
    own: dict[str, _Part] = {}


class RidgeAndTrees(Learner):
    _model: _Model

    def learn(self, examples: Examples) -> None:
        contexts, rows = examples.contexts, np.arange(len(examples))
        described = [
            features[column] if features else ()
            for features, column in zip(contexts.action_features, examples.chosen.tolist(), strict=True)
        ]
        model = self._model = _Model(
            encoder=Encoder().extended(contexts.observations),
            action_encoder=Encoder().extended(described),
            rows=len(examples),
            mean=examples.reward.mean(),
            deviation=examples.reward.std() or 1,
        )
        raw = model.encoder.encode(contexts.observations)
        linear = model.encoder.standardise(raw)
        residual = (examples.reward - model.mean) / model.deviation
        if model.action_encoder.columns:
            newest = rows[-self._pairs_at_once() :]
            inputs = self._shared_inputs(contexts, linear, raw, newest, examples.chosen[newest])
            model.shared = _Part.fit(*inputs, residual[newest], self.seed)
            residual -= self._shared(contexts, linear, raw, rows, examples.chosen)
        names, numbers = contexts.numbered
        for number, own in _groups(numbers[rows, examples.chosen]):
            model.own[names[number]] = _Part.fit(linear[own], raw[own], residual[own], self.seed)

    def rewards(self, contexts: Contexts) -> Floats:
        model = self._model
        raw = model.encoder.encode(contexts.observations)
        linear = model.encoder.standardise(raw)
        names, numbers = contexts.numbered
        rows, columns = np.nonzero(contexts.eligible)
        scores = np.zeros(numbers.shape)
        scores[rows, columns] = self._shared(contexts, linear, raw, rows, columns)
        for number, pairs in _groups(numbers[rows, columns]):
            if part := model.own.get(names[number]):
                scores[rows[pairs], columns[pairs]] += part.predict(linear[rows[pairs]], raw[rows[pairs]])
        return model.mean + model.deviation * scores

    def probabilities(self, contexts: Contexts) -> Floats:
        eligible = contexts.eligible
        scores = np.where(eligible, self.rewards(contexts), -np.inf)
        gaps = scores.max(axis=1, keepdims=True) - scores
        count = eligible.sum(axis=1, keepdims=True)
        greed = GREED * np.sqrt(self._model.rows * count) / self._model.deviation
        best = gaps <= 1e-9 * self._model.deviation
        others = np.where(best, 0, 1 / (count + greed * gaps))
        rest = (1 - others.sum(axis=1, keepdims=True)) / best.sum(axis=1, keepdims=True)
        return np.where(best, rest, others)

    def save(self, folder: Path) -> None:
        (folder / "model.json").write_text(self._model.model_dump_json(), encoding="utf-8")

    def load(self, folder: Path) -> None:
        self._model = _Model.model_validate_json((folder / "model.json").read_bytes())

    def _shared(
        self, contexts: Contexts, linear: Matrix, raw: Matrix, rows: Indices, columns: Indices
    ) -> Floats:
        scores, step = np.zeros(len(rows)), self._pairs_at_once()
        if shared := self._model.shared:
            for start in range(0, len(rows), step):
                some = slice(start, start + step)
                scores[some] = shared.predict(
                    *self._shared_inputs(contexts, linear, raw, rows[some], columns[some])
                )
        return scores

    def _shared_inputs(
        self, contexts: Contexts, linear: Matrix, raw: Matrix, rows: Indices, columns: Indices
    ) -> tuple[Matrix, Matrix]:
        described = contexts.action_features
        pairs = zip(rows.tolist(), columns.tolist(), strict=True)
        action_raw = self._model.action_encoder.encode(
            [features[column] if (features := described[row]) else () for row, column in pairs]
        )
        action_linear = self._model.action_encoder.standardise(action_raw)
        crossed = linear[rows, :MAX_CROSSED, None] * action_linear[:, None, :MAX_CROSSED]
        return (
            np.hstack([linear[rows], action_linear, crossed.reshape(len(rows), -1)]),
            np.hstack([raw[rows], action_raw]),
        )

    def _pairs_at_once(self) -> int:
        left, right = len(self._model.encoder.columns), len(self._model.action_encoder.columns)
        return MAX_SHARED_CELLS // (1 + left + right + min(left, MAX_CROSSED) * min(right, MAX_CROSSED))


def _beside(raw: Matrix, fitted: Floats) -> Matrix:
    return np.column_stack([raw, fitted.astype(np.float32)])


def _groups(labels: Indices) -> Iterator[tuple[int, Indices]]:
    """Each label with the positions that hold it, in order."""
    order = np.argsort(labels, kind="stable")
    values, starts = np.unique(labels[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts[1:]), strict=True)
