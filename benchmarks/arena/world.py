"""What all worlds share. A world knows each action's mean reward, so regret is free of the rewards' noise."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditflow.features.arrays import Floats

Record = dict[str, Any]


@dataclass(frozen=True)
class Window:
    observations: list[Record]
    menus: list[list[str]]  # all of one length
    means: Floats  # a row for each observation, and a column for each place in its menu
    paid: Floats  # what each action would pay this time


class World(ABC):
    windows, events = 16, 2000

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng([seed, 7])
        self.items: dict[str, Record] = {}  # the actions' features, which the product gets as a catalogue

    @classmethod
    def missing_data(cls) -> str | None:
        """Say what it needs in order to run, if that is not there."""
        return None

    @abstractmethod
    def window(self, number: int) -> Window:
        """Draw the next window. Call it once for each, in order."""

    def clicks(self, chances: Floats) -> Floats:
        return (self.random.random(chances.shape) < chances) * 1.0


def records(**columns: Any) -> list[Record]:
    """Turn columns into observations of plain Python values."""
    lists = (np.asarray(column).tolist() for column in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def labels(prefix: str, numbers: Any) -> list[str]:
    return [f"{prefix}{number}" for number in numbers]


def rounded(values: Floats, digits: int) -> list[float]:
    return [round(value, digits) for value in values.tolist()]


def sigmoid(logits: Floats) -> Floats:
    return 1 / (1 + np.exp(-logits))
