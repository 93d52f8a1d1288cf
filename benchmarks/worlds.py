"""Synthetic problems that are not classification, each with known expected rewards."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from banditflow.config.learner import DefaultLearner
from banditflow.learners.interface import Contexts, Examples, Floats
from banditflow.learners.policy import Chooser, Policy, Uniform


class Synthetic(ABC):
    events = 1000  # in a window
    actions = 5

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng([seed, 2])
        self._effects = self._random.normal(size=(200, self.actions))

    @abstractmethod
    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        """Contexts, and each action's expected reward in them."""

    def pay(self, expected: Floats) -> Floats:
        return (self._random.random(len(expected)) < expected).astype(float)

    def _contexts(self, observations: list[Any]) -> Contexts:
        menu = tuple(map(str, range(self.actions)))
        return Contexts(observations, [menu] * len(observations), [None] * len(observations))


class Categories(Synthetic):
    """Two categories and an age that is often missing matter; a third category does not."""

    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        city, device, other = (self._random.zipf(1.4, rows) % count for count in (40, 3, 30))
        age, known = self._random.normal(size=rows), self._random.random(rows) < 0.7
        by_age = np.where(known[:, None], age[:, None] * self._effects[50], self._effects[51])
        observations = [
            {"city": f"c{c}", "device": f"d{d}", "other": f"o{o}", "age": 40 + 12 * a if k else None}
            for c, d, o, a, k in zip(city, device, other, age.tolist(), known, strict=True)
        ]
        logits = 0.6 * (self._effects[city] + self._effects[40 + device] + by_age) - 2
        return self._contexts(observations), _logistic(logits)


class BaseRate(Synthetic):
    """Who comes and when matter far more than which action they get."""

    events, actions = 2000, 10

    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        seen = self._random.normal(size=(rows, 8))
        base = 1.5 * np.sin(2 * seen[:, :1]) + seen[:, 1:2] + 0.5 * np.sin(number) - 2
        return self._contexts(seen.tolist()), _logistic(base + 0.25 * seen[:, 2:4] @ self._effects[:2])


class Revenue(Synthetic):
    """A few buy, for lognormal amounts, and the features are skewed."""

    events = 2000

    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        hidden = self._random.normal(size=(rows, 6))
        logits = 0.5 * hidden[:, :3] @ self._effects[:3] - 3
        return self._contexts(np.exp(3 + 1.5 * hidden).tolist()), 50 * _logistic(logits)

    def pay(self, expected: Floats) -> Floats:
        return super().pay(expected / 50) * 50 * self._random.lognormal(-0.5, 1, len(expected))


class Rules(Synthetic):
    """Thresholds on three of sixty features decide."""

    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        seen = self._random.normal(size=(rows, 60))
        best = (seen[:, [7, 23, 41]] > [0, 0.5, -0.5]) @ [1, 2, 4] % self.actions
        return self._contexts(seen.tolist()), np.where(best[:, None] == np.arange(self.actions), 0.7, 0.2)


class NoContext(Synthetic):
    """Rare clicks, and twenty features that say nothing."""

    events, actions = 2000, 10

    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        rates = _logistic(0.3 * self._effects[:1] - 3.3).repeat(rows, axis=0)
        return self._contexts(self._random.normal(size=(rows, 20)).tolist()), rates


class Catalogue(Synthetic):
    """Ten items with features, of which two are replaced in every window."""

    def window(self, rows: int, number: int) -> tuple[Contexts, Floats]:
        numbers = range(2 * number, 2 * number + 10)
        items, tastes = self._effects[numbers], self._random.normal(size=(rows, 4))
        logits = 0.5 * tastes @ items[:, :4].T + 0.4 * items[:, 4] - 2  # the last is not a feature
        menu, described = tuple(map(str, numbers)), items[:, :4].tolist()
        return Contexts(tastes.tolist(), [menu] * rows, [described] * rows), _logistic(logits)


WORLDS: dict[str, type[Synthetic]] = {
    "categories": Categories,
    "base rate": BaseRate,
    "revenue": Revenue,
    "rules": Rules,
    "no context": NoContext,
    "catalogue": Catalogue,
}


def regret(world: Synthetic, windows: int = 10) -> float:
    """Expected reward lost after the first window, as a share of what a uniform choice loses. No gate."""
    random = np.random.default_rng(0)
    chooser: Chooser = Uniform()
    taught: list[tuple[Any, ...]] = []
    lost = np.zeros(2)
    for number in range(windows):
        contexts, expected = world.window(world.events, number)
        if taught:
            observations, actions, described, *outcomes = zip(*taught, strict=True)
            chooser = policy = Policy(DefaultLearner(), seed=0)
            policy.learn(Examples(Contexts(observations, actions, described), *map(np.array, outcomes)))
        served = chooser.probabilities(contexts)
        gaps = expected.max(axis=1, keepdims=True) - expected
        lost += [(served * gaps).sum(), gaps.mean(axis=1).sum()] if number else 0
        chosen = random.multinomial(1, served).argmax(axis=1)
        taken = np.arange(world.events), chosen
        columns = contexts.observations, contexts.actions, contexts.action_features
        rows = zip(*columns, chosen, served[taken], world.pay(expected[taken]), strict=True)
        taught += list(rows)[: world.events * 4 // 5]
    return float(lost[0] / lost[1])


def _logistic(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logits)))
