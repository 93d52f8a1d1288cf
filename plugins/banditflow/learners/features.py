"""The one feature encoder, for serving, training and evaluation alike.

A number is a number, and true and false are 1 and 0. Text is a category, even "5". Null, NaN, infinity
and an absent key are missing. A key or category that training did not see is ignored. Items of an array
are named by position, and nested values by their path.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.learners.base import Features

MAX_COLUMNS = 512
MAX_DEPTH = 8
LARGEST = 1e30  # leaves room for arithmetic in 32 bits
CLIP_DEVIATIONS = 4
SURVEY_ROWS = 50_000
Matrix = NDArray[np.float32]
_Key = tuple[str, str | None]


class Column(BaseModel):
    name: str
    category: str | None = None
    centre: float = 0
    scale: float = 1


class Encoder(BaseModel):
    columns: tuple[Column, ...] = ()

    def extended(self, observations: Sequence[Features]) -> "Encoder":
        """An encoder that also has the commonest new features. Existing columns keep place and scale."""
        sample = observations[:: math.ceil(len(observations) / SURVEY_ROWS) or 1]
        numbers = _as_numbers(sample)
        if numbers is None:
            seen = Counter(key for features in sample for key, _ in _flatten(features))
        else:
            seen = Counter({(str(position), None): len(sample) for position in range(numbers.shape[1])})
        # A category seen once, such as a request's id, can teach nothing.
        new = [
            key for key, count in seen.items() if key not in self._positions and (key[1] is None or count > 1)
        ]
        new.sort(key=lambda key: (-seen[key], len(key[0]), key[0], key[1] or ""))
        added = Encoder(
            columns=[Column(name=n, category=c) for n, c in new[: MAX_COLUMNS - len(self.columns)]]
        )
        scaled = map(_with_scale, added.columns, added.encode(sample).T)
        return Encoder(columns=(*self.columns, *scaled))

    def encode(self, observations: Sequence[Features]) -> Matrix:
        """Values as given: NaN for a missing number, and 0 or 1 for a category."""
        matrix = self._blank.repeat(len(observations), axis=0)
        numbers = _as_numbers(observations) if len(observations) > 2 else None  # it pays from a few rows on
        if numbers is not None:
            columns, positions = self._by_position
            present = positions < numbers.shape[1]
            finite = np.where(np.isfinite(numbers), numbers, np.nan)
            matrix[:, columns[present]] = finite[:, positions[present]].clip(-LARGEST, LARGEST)
            return matrix
        column_of = self._positions.get
        for row, features in zip(matrix, observations, strict=True):
            for key, value in _flatten(features):
                if (column := column_of(key)) is not None:
                    row[column] = value
        return matrix

    def standardise(self, matrix: Matrix) -> Matrix:
        """For linear models: centred, scaled and clipped, with a missing value at the centre."""
        centre, scale = self._scaling
        scaled = np.minimum(np.maximum((matrix - centre) / scale, -CLIP_DEVIATIONS), CLIP_DEVIATIONS)
        scaled[np.isnan(scaled)] = 0
        return np.asarray(scaled, np.float32)

    @cached_property
    def _positions(self) -> dict[_Key, int]:
        return {(column.name, column.category): place for place, column in enumerate(self.columns)}

    @cached_property
    def _by_position(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        pairs = [
            (place, int(name))
            for (name, category), place in self._positions.items()
            if category is None and name.isdecimal() and len(name) < 10 and name == str(int(name))
        ]
        table = np.array(pairs, dtype=np.intp).reshape(-1, 2)
        return table[:, 0], table[:, 1]

    @cached_property
    def _blank(self) -> Matrix:
        return np.array([[np.nan if column.category is None else 0 for column in self.columns]], np.float32)

    @cached_property
    def _scaling(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return np.array([each.centre for each in self.columns]), np.array(
            [each.scale for each in self.columns]
        )


def _with_scale(column: Column, values: Matrix) -> Column:
    known = values[~np.isnan(values)].astype(float)
    if column.category is not None or not len(known):
        return column
    # A few wild values must not squeeze all the others together.
    tamed = known.clip(*np.quantile(known, [0.01, 0.99], method="nearest"))
    return Column(name=column.name, centre=tamed.mean(), scale=tamed.std() or known.std() or 1)


def _as_numbers(observations: Sequence[Features]) -> NDArray[np.float64] | None:
    """The common case in one step: arrays of equal length that hold numbers alone."""
    if set(map(type, observations)) != {list} or len(set(map(len, observations))) > 1:
        return None
    if not set(map(type, chain.from_iterable(observations))) <= {int, float, bool}:
        return None
    try:
        return np.array(observations, float)
    except OverflowError:  # an integer beyond any float; the slow way clips it
        return None


def _flatten(features: Any, path: str = "", depth: int = 1) -> Iterator[tuple[_Key, float]]:
    for key, value in features.items() if isinstance(features, Mapping) else enumerate(features):
        name = f"{path}{key}"
        if isinstance(value, str):
            yield (name, value), 1.0
        elif isinstance(value, int | float):
            if -LARGEST <= value <= LARGEST:
                yield (name, None), value
            elif value - value == 0:  # neither NaN nor infinite
                yield (name, None), LARGEST if value > 0 else -LARGEST
        elif value is not None and depth < MAX_DEPTH:
            yield from _flatten(value, f"{name}.", depth + 1)
