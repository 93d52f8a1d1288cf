"""A learner of your own: a linear model for each action, fitted by gradient descent.

Its options are `epochs`, `step` and `temperature`. docs/learners.md explains the interface.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from banditflow import Contexts, Encoder, Examples, Learner

STEPS_PER_EPOCH = 10


class Weights(BaseModel):
    """All that the learner knows, so that saving it makes a whole checkpoint."""

    encoder: Encoder
    by_action: dict[str, list[float]]


class Linear(Learner):
    def learn(self, examples: Examples) -> None:
        for _ in self.iterate(examples, 0):
            pass

    def iterate(self, examples: Examples, done: int) -> Iterator[Mapping[str, float]]:
        contexts = examples.contexts
        if not done:
            self.weights = Weights(encoder=Encoder().extended(contexts.observations), by_action={})
        inputs = self._inputs(contexts)
        target = (examples.reward - examples.reward.mean()) / (examples.reward.std() or 1)
        taken = np.array(
            [menu[column] for menu, column in zip(contexts.actions, examples.chosen, strict=True)]
        )
        for _ in range(done, self.options.get("epochs", 20)):
            squared_error = 0.0
            for action in np.unique(taken).tolist():
                squared_error += self._descend(action, inputs[taken == action], target[taken == action])
            yield {"loss": squared_error / len(examples)}

    def probabilities(self, contexts: Contexts) -> np.ndarray:
        scores = np.full(contexts.eligible.shape, -np.inf)
        for row, inputs, menu in zip(scores, self._inputs(contexts), contexts.actions, strict=True):
            row[: len(menu)] = [inputs @ self._weights_of(action) for action in menu]
        shifted = scores - scores.max(axis=1, keepdims=True)
        return np.asarray(np.exp(shifted / self.options.get("temperature", 0.1)))

    def save(self, folder: Path) -> None:
        (folder / "weights.json").write_text(self.weights.model_dump_json(), encoding="utf-8")

    def load(self, folder: Path) -> None:
        self.weights = Weights.model_validate_json((folder / "weights.json").read_bytes())

    def _descend(self, action: str, inputs: np.ndarray, target: np.ndarray) -> float:
        """Take the steps of one epoch, and return the squared error that is left."""
        weights, step = self._weights_of(action), self.options.get("step", 1) / (inputs**2).sum()
        for _ in range(STEPS_PER_EPOCH):
            weights += step * (target - inputs @ weights) @ inputs
        self.weights.by_action[action] = weights.tolist()
        return float(((target - inputs @ weights) ** 2).sum())

    def _inputs(self, contexts: Contexts) -> np.ndarray:
        encoder = self.weights.encoder
        return np.column_stack(
            [encoder.standardise(encoder.encode(contexts.observations)), np.ones(len(contexts))]
        )

    def _weights_of(self, action: str) -> np.ndarray:
        """Return an action's weights. One that was never taken is expected to be average."""
        return np.array(self.weights.by_action.get(action) or [0.0] * (len(self.weights.encoder.columns) + 1))
