"""Vowpal Wabbit through its own Python API, with nothing of banditflow in the way."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import vowpalwabbit

from banditflow.demo.world import World
from banditflow.features.arrays import Floats

SPLIT = 0.8
Row = Sequence[float] | str  # standardised numbers, or features in VW's own syntax


class EpsilonGreedy:
    """The default of the SageMaker system that banditflow replaces."""

    def __init__(self, actions: int) -> None:
        self._workspace = vowpalwabbit.Workspace(f"--cb_explore {actions} --epsilon 0.001 --quiet")

    def learn(self, features: Row, action: int, probability: float, reward: float) -> None:
        self._workspace.learn(f"{action + 1}:{1 - reward}:{probability} | {_text(features)}")

    def probabilities(self, features: Row) -> list[float]:
        return list(self._workspace.predict(f"| {_text(features)}"))


class SquareCB:
    def __init__(self, actions: int, gamma_scale: float, bits: int = 18) -> None:
        self._actions = [f"|a a{action}" for action in range(actions)]
        self._workspace = vowpalwabbit.Workspace(
            f"--cb_explore_adf -q sa --squarecb --gamma_scale {gamma_scale} -b {bits} --quiet"
        )

    def learn(self, features: Row, action: int, probability: float, reward: float) -> None:
        lines = [f"shared |s {_text(features)}", *self._actions]
        lines[1 + action] = f"0:{-reward}:{probability} {lines[1 + action]}"
        self._workspace.learn(lines)

    def probabilities(self, features: Row) -> list[float]:
        return list(self._workspace.predict([f"shared |s {_text(features)}", *self._actions]))


def regrets(peer: EpsilonGreedy | SquareCB, world: World, windows: int, events: int, seed: int) -> Floats:
    """Each window's regret. The first is uniform, and its features set the scale for all the others."""
    random, count = np.random.default_rng([seed, 1]), len(world.actions)
    missed = np.zeros(windows)
    for window in range(windows):
        observations, best = zip(*(world.arrive() for _ in range(events)), strict=True)
        if not window:
            prepared = (_named if isinstance(observations[0], dict) else _standardised)(observations)
        rows = prepared(observations)
        served = np.array([peer.probabilities(row) if window else [1.0] * count for row in rows])
        served /= served.sum(axis=1, keepdims=True)
        for row, chances, label in zip(rows, served, best, strict=True):
            action = int(random.choice(count, p=chances))
            missed[window] += world.actions[action] != label
            if random.random() <= SPLIT:
                peer.learn(row, action, chances[action], world.pay(world.actions[action], label))
    return missed / events


def _standardised(first: Sequence[Any]) -> Callable[[Sequence[Any]], list[Row]]:
    centre, scale = np.mean(first, axis=0), np.std(first, axis=0)
    return lambda rows: ((np.array(rows) - centre) / scale).tolist()


def _named(first: Sequence[Any]) -> Callable[[Sequence[Any]], list[Row]]:
    """Numbers are standardised, the column `text` gives its distinct words, and any other is one token."""
    columns = {key: [row[key] for row in first if isinstance(row[key], int | float)] for key in first[0]}
    scaling = {key: (np.mean(values), np.std(values)) for key, values in columns.items() if values}

    def written(key: str, value: Any) -> str:
        if key in scaling:
            return f"{key}:{(value - scaling[key][0]) / scaling[key][1]:.5g}"
        if key == "text":
            return " ".join(f"w_{word}" for word in sorted(set(re.findall(r"\w+", value.lower()))))
        return f"{key}={value}"

    return lambda rows: [
        " ".join(written(*item) for item in row.items() if item[1] is not None) for row in rows
    ]


def _text(features: Row) -> str:
    if isinstance(features, str):
        return features
    return " ".join([f"x{place}:{value:.5g}" for place, value in enumerate(features)])
