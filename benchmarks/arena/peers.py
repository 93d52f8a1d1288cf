"""What a user would write or pick instead. Each learns every row, once a window, and has no gate."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import lightgbm
import numpy as np
from vowpalwabbit import Workspace

from banditflow.features.arrays import Floats, Indices
from benchmarks.arena.world import Record, Window, World

MAX_TOKENS = 300


def tokens(record: Record) -> Iterator[str]:
    """Yield a record's categories, tags and words."""
    for key, value in record.items():
        if isinstance(value, list):
            yield from (f"{key}={tag}" for tag in value)
        elif key in ("text", "title"):
            yield from (f"{key}={word}" for word in sorted(set(re.findall(r"\w+", value.lower()))))
        elif isinstance(value, str):
            yield f"{key}={value.replace(' ', '_')}"


class Encoder:
    """Standardised numbers, and a column for each of the commonest tokens of the records it is made from."""

    def __init__(self, records: Sequence[Record]) -> None:
        numeric = [key for key, value in records[0].items() if isinstance(value, int | float)]
        columns = {key: [record[key] for record in records] for key in numeric}
        self._scales = {key: (np.mean(values), np.std(values) or 1) for key, values in columns.items()}
        names, counts = np.unique(
            [token for record in records for token in tokens(record)], return_counts=True
        )
        commonest = names[np.argsort(-counts)[:MAX_TOKENS]]
        self._places = {name: place for place, name in enumerate(commonest, len(numeric))}

    def numbers(self, record: Record) -> dict[str, float]:
        return {
            key: float(min(max((record[key] - centre) / scale, -4), 4))
            for key, (centre, scale) in self._scales.items()
        }

    def encode(self, records: Sequence[Record]) -> Floats:
        matrix = np.zeros((len(records), len(self._scales) + len(self._places)))
        for row, record in zip(matrix, records, strict=True):
            row[: len(self._scales)] = list(self.numbers(record).values())
            row[[self._places[token] for token in tokens(record) if token in self._places]] = 1
        return matrix


class Peer(ABC):
    """Its first window is uniform, and sets the scales of features and rewards."""

    SETTINGS: ClassVar[tuple[Any, ...]]
    encoder: Encoder

    def __init__(self, world: World, setting: Any, seed: int) -> None:
        self.world, self.setting, self.random = world, setting, np.random.default_rng([seed, 9])
        self._reward_scale: tuple[float, float] | None = None

    def play(self, window: Window) -> Indices:
        """Choose a place in each menu, and learn from what it pays."""
        count, width = window.means.shape
        if self._reward_scale:
            chances = self.chances(window)
        else:
            self.encoder, chances = Encoder(window.observations), np.full((count, width), 1 / width)
        taken = (chances.cumsum(axis=1) < self.random.random((count, 1))).sum(axis=1).clip(max=width - 1)
        paid = window.paid[np.arange(count), taken]
        centre, scale = self._reward_scale = self._reward_scale or (paid.mean(), paid.std() or 1)
        self.learn(window, taken, chances[np.arange(count), taken], (paid - centre) / scale)
        return taken

    @abstractmethod
    def chances(self, window: Window) -> Floats:
        """Return the probability of each place in each menu."""

    @abstractmethod
    def learn(self, window: Window, taken: Indices, chances: Floats, rewards: Floats) -> None:
        """Learn from the places taken, their probabilities, and their standardised rewards."""


def _names(window: Window, taken: Indices) -> list[str]:
    return [menu[place] for menu, place in zip(window.menus, taken, strict=True)]


def _greedy(scores: Floats) -> Floats:
    return np.eye(scores.shape[1])[scores.argmax(axis=1)]


class Thompson(Peer):
    """Thompson sampling without context. The setting is the share of the past that each window keeps."""

    SETTINGS = (1, 0.7)
    PRIOR_ROWS = 20

    def __init__(self, world: World, setting: Any, seed: int) -> None:
        super().__init__(world, setting, seed)
        self._sums: dict[str, Floats] = {}  # of each action's rows and rewards

    def chances(self, window: Window) -> Floats:
        sums = np.array([[self._sums.get(action, (0, 0)) for action in menu] for menu in window.menus])
        rows, total = sums[..., 0] + self.PRIOR_ROWS, sums[..., 1]
        return _greedy((total + np.sqrt(rows) * self.random.standard_normal(rows.shape)) / rows)

    def learn(self, window: Window, taken: Indices, chances: Floats, rewards: Floats) -> None:
        self._sums = {action: self.setting * sums for action, sums in self._sums.items()}
        for action, reward in zip(_names(window, taken), rewards, strict=True):
            self._sums[action] = self._sums.get(action, 0) + np.array([1, reward])


class Linear(Peer):
    """Linear Thompson sampling, with a ridge for each action. The setting is its penalty and draw's width."""

    SETTINGS = ((1, 0.3), (30, 0.3), (30, 1), (300, 0.3), (300, 1))

    def __init__(self, world: World, setting: Any, seed: int) -> None:
        super().__init__(world, setting, seed)
        self._fits: dict[str, tuple[Floats, Floats]] = {}

    def chances(self, window: Window) -> Floats:
        inputs, menus, (penalty, width) = self._inputs(window), np.array(window.menus), self.setting
        scores = np.zeros(menus.shape)
        for action in np.unique(menus):
            rows, places = np.nonzero(menus == action)
            gram, moment = self._fits.get(action, (0, np.zeros(inputs.shape[1])))
            inverse = np.linalg.inv(gram + penalty * np.eye(inputs.shape[1]))
            error = np.sqrt(((inputs[rows] @ inverse) * inputs[rows]).sum(axis=1))
            noise = width * error * self.random.standard_normal(len(rows))
            scores[rows, places] = inputs[rows] @ (inverse @ moment) + noise
        return _greedy(scores)

    def learn(self, window: Window, taken: Indices, chances: Floats, rewards: Floats) -> None:
        inputs, names = self._inputs(window), np.array(_names(window, taken))
        for action in np.unique(names):
            rows, (gram, moment) = names == action, self._fits.get(action, (0, 0))
            self._fits[action] = gram + inputs[rows].T @ inputs[rows], moment + inputs[rows].T @ rewards[rows]

    def _inputs(self, window: Window) -> Floats:
        """Encode with a constant of 3, so that the intercept's penalty is small."""
        return np.column_stack([np.full(len(window.menus), 3.0), self.encoder.encode(window.observations)])


class Trees(Peer):
    """LightGBM with inverse-gap weighting. The setting is the leaves, the fewest rows in one, and gamma."""

    SETTINGS = ((8, 100, 300), (31, 5, 1000), (31, 20, 5000))

    def __init__(self, world: World, setting: Any, seed: int) -> None:
        super().__init__(world, setting, seed)
        items = list(world.items.values())
        self._items = dict(zip(world.items, Encoder(items).encode(items), strict=True)) if items else {}
        self._codes: dict[str, int] = {}
        self._inputs: list[Floats] = []
        self._rewards: list[Floats] = []

    def chances(self, window: Window) -> Floats:
        count, width = window.means.shape
        contexts = self.encoder.encode(window.observations).repeat(width, axis=0)
        pairs = self._pairs(contexts, [action for menu in window.menus for action in menu])
        scores = self._model.predict(pairs, num_threads=1).reshape(count, width)
        chances = 1 / (width + self.setting[2] * width**0.5 * (scores.max(axis=1, keepdims=True) - scores))
        chances[np.arange(count), scores.argmax(axis=1)] += 1 - chances.sum(axis=1)
        return chances

    def learn(self, window: Window, taken: Indices, chances: Floats, rewards: Floats) -> None:
        self._inputs.append(self._pairs(self.encoder.encode(window.observations), _names(window, taken)))
        self._rewards.append(rewards)
        leaves, fewest, _ = self.setting
        settings = {"num_leaves": leaves, "min_data_in_leaf": fewest, "num_threads": 1, "verbose": -1}
        data = lightgbm.Dataset(
            np.vstack(self._inputs), np.concatenate(self._rewards), categorical_feature=[0]
        )
        self._model = lightgbm.train(settings, data, 50)

    def _pairs(self, contexts: Floats, actions: list[str]) -> Floats:
        parts = [
            np.array([[self._codes.setdefault(action, len(self._codes))] for action in actions]),
            contexts,
        ]
        if self._items:
            parts.append(np.array([self._items[action] for action in actions]))
        return np.hstack(parts).astype(np.float32)


class Vowpal(Peer):
    """Vowpal Wabbit's SquareCB. The setting is the scale of gamma, and the learning rate."""

    SETTINGS = ((10, 0.5), (1000, 0.5), (10000, 0.5), (100, 0.02), (1000, 0.05))

    def __init__(self, world: World, setting: Any, seed: int) -> None:
        super().__init__(world, setting, seed)
        gamma, rate = setting
        self._vw = Workspace(
            f"--cb_explore_adf -q sa --squarecb --gamma_scale {gamma} -l {rate} -b 20 --quiet"
        )
        self._items = {name: " ".join([f"|a {name}", *tokens(item)]) for name, item in world.items.items()}

    def chances(self, window: Window) -> Floats:
        examples = list(map(tuple, self._examples(window)))
        answers = {example: self._vw.predict(list(example)) for example in dict.fromkeys(examples)}
        chances = np.array([answers[example] for example in examples]).clip(1e-9)
        return chances / chances.sum(axis=1, keepdims=True)

    def learn(self, window: Window, taken: Indices, chances: Floats, rewards: Floats) -> None:
        for lines, place, chance, reward in zip(self._examples(window), taken, chances, rewards, strict=True):
            lines[1 + place] = f"0:{-reward}:{chance} {lines[1 + place]}"
            self._vw.learn(lines)

    def _examples(self, window: Window) -> Iterator[list[str]]:
        for observation, menu in zip(window.observations, window.menus, strict=True):
            numbers = (f"{key}:{value:.4f}" for key, value in self.encoder.numbers(observation).items())
            shared = " ".join(["shared |s", *tokens(observation), *numbers])
            yield [shared, *(self._items.get(action, f"|a {action}") for action in menu)]


PEERS = {peer.__name__.lower(): peer for peer in (Thompson, Linear, Trees, Vowpal)}
