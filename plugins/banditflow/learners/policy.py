"""A learner made fit to serve: true distributions, a floor, and a check of what was loaded."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np
from pydantic import BaseModel

from banditflow.errors import ConfigError, DataError
from banditflow.learners.base import Contexts, Examples, Floats, Learner
from banditflow.settings import AnyLearner, OwnLearner

LEARNERS = {
    "default": "banditflow.learners.default:RidgeAndTrees",
    "vw": "banditflow.learners.vw:VowpalWabbitLearner",
    "legacy": "banditflow.learners.legacy:LegacyLearner",
}
PROBES = 8
ROWS_AT_ONCE = 20_000


class Chooser(Protocol):
    def probabilities(self, contexts: Contexts) -> Floats: ...


class Uniform:
    """What is served while no model is live."""

    def probabilities(self, contexts: Contexts) -> Floats:
        eligible = contexts.eligible
        return np.asarray(eligible / eligible.sum(axis=1, keepdims=True))


class Rule:
    """The application's own rule, with a share of its decisions spread evenly over all actions."""

    def __init__(self, explore: float) -> None:
        self._explore = explore

    def probabilities(self, contexts: Contexts) -> Floats:
        matrix = Uniform().probabilities(contexts)
        for row, menu, action in zip(matrix, contexts.actions, contexts._rule_actions, strict=True):
            if action in menu:
                row *= self._explore
                row[menu.index(action)] += 1 - self._explore
        return matrix


class _Description(BaseModel):
    format: Literal[1] = 1
    learner: AnyLearner
    seed: int
    probes: list[tuple[Any, tuple[str, ...], Any]] = []
    expected: list[list[float]] = []


def learner_class(settings: AnyLearner) -> type[Learner]:
    module, name = LEARNERS.get(settings.type, settings.type).split(":")
    try:
        found = getattr(import_module(module), name, None)
    except ImportError as error:
        raise ConfigError(
            f"The learner {settings.type} cannot be imported: {error}. Install it, or put its folder on "
            "PYTHONPATH, wherever the experiment trains, deploys or serves."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise ConfigError(
            f"The learner is {settings.type}, but {module} has no subclass of Learner called {name}."
        )
    if inspect.isabstract(found):
        lacking = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"The learner {settings.type} lacks these methods: {lacking}.")
    return found


def learns_in_slices(learner: type[Learner]) -> bool:
    """Whether each of its iterations sees other rows, so that a model needs them all."""
    return learner.continues and learner.iterate is Learner.iterate


class Policy:
    def __init__(self, settings: AnyLearner, seed: int) -> None:
        self._description = _Description(learner=settings, seed=seed)
        given = settings.options if isinstance(settings, OwnLearner) else settings.model_dump()
        self._learner = learner_class(settings)(given, seed)

    def learn(self, examples: Examples) -> None:
        self._learner.learn(examples)
        self._set_probes(examples.contexts[-PROBES:])

    def iterate(self, examples: Examples, done: int) -> Iterator[Mapping[str, float]]:
        self._set_probes(examples.contexts[-PROBES:])
        return self._learner.iterate(examples, done)

    def probabilities(self, contexts: Contexts) -> Floats:
        """Each row sums to 1, and no eligible action gets less than its part of the floor."""
        answered = np.asarray(_in_chunks(self._learner.probabilities, contexts), float)
        if answered.shape != contexts.eligible.shape:
            raise DataError(
                f"The learner {self._description.learner.type} gave probabilities of shape {answered.shape}, "
                f"not {contexts.eligible.shape}: a row for each context, a column for each eligible action."
            )
        weights = np.where(contexts.eligible & np.isfinite(answered), answered, 0).clip(0)
        total, uniform = weights.sum(axis=1, keepdims=True), Uniform().probabilities(contexts)
        floor = self._description.learner.floor
        return np.asarray(
            (1 - floor) * np.divide(weights, total, out=uniform.copy(), where=total > 0) + floor * uniform
        )

    def rewards(self, contexts: Contexts) -> Floats | None:
        return _in_chunks(self._learner.rewards, contexts)

    def save(self, folder: Path) -> None:
        self._learner.save(folder)
        self._describe(folder)

    @classmethod
    def adopt(cls, settings: AnyLearner, folder: Path, probes: Contexts) -> None:
        """Make a folder with a learner's files, trained elsewhere, one that `load` accepts."""
        policy = cls(settings, seed=0)
        policy._learner.load(folder)
        policy._set_probes(probes)
        policy._describe(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Fails unless the model answers its probes as it did when it was trained."""
        description = _Description.model_validate_json((folder / "policy.json").read_bytes())
        policy = cls(description.learner, description.seed)
        policy._description = description
        policy._learner.load(folder)
        if (error := np.abs(policy._probe() - description.expected).max()) > 1e-5:
            raise DataError(
                f"it does not reproduce its probe predictions (off by {error:.2g}). "
                "Use the library versions that trained it, or train from scratch."
            )
        return policy

    def _describe(self, folder: Path) -> None:
        self._description.expected = self._probe().tolist()
        (folder / "policy.json").write_text(self._description.model_dump_json(), encoding="utf-8")

    def _set_probes(self, probes: Contexts) -> None:
        self._description.probes = list(
            zip(probes.observations, probes.actions, probes.action_features, strict=True)
        )

    def _probe(self) -> Floats:
        return self.probabilities(Contexts(*zip(*self._description.probes, strict=True)))


def _in_chunks(answer: Callable[[Contexts], Floats | None], contexts: Contexts) -> Floats | None:
    if len(contexts) <= ROWS_AT_ONCE:
        return answer(contexts)
    matrix = np.zeros(contexts.eligible.shape)
    for start in range(0, len(contexts), ROWS_AT_ONCE):
        chunk = answer(contexts[start : start + ROWS_AT_ONCE])
        if chunk is None:
            return None
        matrix[start : start + ROWS_AT_ONCE, : chunk.shape[1]] = chunk
    return matrix
