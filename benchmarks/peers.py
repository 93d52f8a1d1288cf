"""Vowpal Wabbit through its own Python API, with nothing of banditflow in the way."""

from collections.abc import Sequence

import numpy as np
import vowpalwabbit

from banditflow.demo.world import World
from banditflow.learners.interface import Floats

SPLIT = 0.8


class EpsilonGreedy:
    """The default of the SageMaker system that banditflow replaces."""

    def __init__(self, actions: int) -> None:
        self._workspace = vowpalwabbit.Workspace(f"--cb_explore {actions} --epsilon 0.001 --quiet")

    def learn(self, features: Sequence[float], action: int, probability: float, reward: float) -> None:
        self._workspace.learn(f"{action + 1}:{1 - reward}:{probability} | {_text(features)}")

    def probabilities(self, features: Sequence[float]) -> list[float]:
        return list(self._workspace.predict(f"| {_text(features)}"))


class SquareCB:
    def __init__(self, actions: int, gamma_scale: float) -> None:
        self._actions = [f"|a a{action}" for action in range(actions)]
        self._workspace = vowpalwabbit.Workspace(
            f"--cb_explore_adf -q sa --squarecb --gamma_scale {gamma_scale} --quiet"
        )

    def learn(self, features: Sequence[float], action: int, probability: float, reward: float) -> None:
        lines = [f"shared |s {_text(features)}", *self._actions]
        lines[1 + action] = f"0:{-reward}:{probability} {lines[1 + action]}"
        self._workspace.learn(lines)

    def probabilities(self, features: Sequence[float]) -> list[float]:
        return list(self._workspace.predict([f"shared |s {_text(features)}", *self._actions]))


def regrets(peer: EpsilonGreedy | SquareCB, world: World, windows: int, events: int, seed: int) -> Floats:
    """Each window's regret. The first is uniform, and its features set the scale for all the others."""
    random, count = np.random.default_rng([seed, 1]), len(world.actions)
    missed = np.zeros(windows)
    for window in range(windows):
        observations, best = zip(*(world.arrive() for _ in range(events)), strict=True)
        raw = np.array(observations)
        if not window:
            centre, scale = raw.mean(axis=0), raw.std(axis=0)
        rows = ((raw - centre) / scale).tolist()
        served = np.array([peer.probabilities(row) if window else [1.0] * count for row in rows])
        served /= served.sum(axis=1, keepdims=True)
        for row, chances, label in zip(rows, served, best, strict=True):
            action = int(random.choice(count, p=chances))
            missed[window] += world.actions[action] != label
            if random.random() <= SPLIT:
                peer.learn(row, action, chances[action], world.pay(world.actions[action], label))
    return missed / events


def _text(features: Sequence[float]) -> str:
    return " ".join([f"x{place}:{value:.5g}" for place, value in enumerate(features)])
