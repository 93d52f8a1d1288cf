"""The dense output: numbers and one-hot categories as a matrix. docs/features.md describes the rules.

True and false are 1 and 0. A string is a category, even "5"; under the key `_text`, every word is one.
Null, NaN, infinity and an absent key are missing. A key or category that training did not see is ignored.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
from pydantic import BaseModel, field_serializer

from banditflow.features.arrays import Features, Floats, Matrix, batch_slices
from banditflow.features.paths import Leaf, leaves
from banditflow.features.scaling import CLIP, FEW_ROWS, LARGEST, finite, number_scaling, standardise
from banditflow.runtime import cached_property

MAX_COLUMNS = 512
SAMPLE_ROWS, BATCH_ROWS = 50_000, 2048
MIN_ROWS_BY_FIELD = 16  # fewer are quicker to read row by row
WORDS_KEY = "_text"
_Feature = tuple[str, str | None]  # a path, and a category or None for a number
_NUMBER_TYPES, _TEXT_TYPES = {int, float, bool, NoneType}, {str, NoneType}
_DIGEST_MARK, _DIGEST_LENGTH = "#blake2:", 32


def hash_text(text: str) -> str:
    """Return a digest to store in place of a user's text. A digest is returned as it is."""
    if len(text) == _DIGEST_LENGTH and text.startswith(_DIGEST_MARK):
        return text
    digest = hashlib.blake2s(text.encode(errors="surrogatepass")).hexdigest()
    return (_DIGEST_MARK + digest)[:_DIGEST_LENGTH]


class Column(BaseModel):
    """One column of the matrix: a number, or one category of a field."""

    name: str
    category: str | None = None
    centre: float = 0
    scale: float = 1
    constant: bool = False  # it has shown one value so far, so its scale is a guess

    @field_serializer("name", "category")
    def _as_digest(self, text: str | None) -> str | None:
        return None if text is None else hash_text(text)


class Encoder(BaseModel):
    """Turns observations into a matrix. Start with `Encoder().extended(observations)`."""

    columns: tuple[Column, ...] = ()
    # Which ways of `flatten` fill the columns. The first release's models did not merge, and must not change.
    reads_literally: bool = True
    reads_merged: bool = False

    def extended(self, observations: Sequence[Features]) -> "Encoder":
        """Return an encoder that also has the commonest new features of `observations`.

        Existing columns keep their position, and their scale unless that was a guess which these rows refute.
        """
        sample = observations[:: math.ceil(len(observations) / SAMPLE_ROWS) or 1]
        known = list(self.columns)
        if not self.reads_merged:  # the first release did not mark a guessed scale, but it was always 1
            known = [column.model_copy(update={"constant": column.scale == 1}) for column in known]
        added = [Column(name=name, category=category) for name, category in self._commonest_new(sample)]
        readings = {"reads_literally": self.reads_literally and bool(known), "reads_merged": True}
        values = Encoder(columns=(*known, *added), **readings).encode(sample).T
        columns = (*map(_rescaled, known, values), *map(_scaled, added, values[len(known) :]))
        return Encoder(columns=columns, **readings)

    def encode(self, observations: Sequence[Features]) -> Matrix:
        """Return `observations` as unscaled rows: NaN for a missing number, 0 or 1 for a category."""
        matrix = self._blank_row.repeat(len(observations), axis=0)
        if len(observations) > BATCH_ROWS:
            for batch in batch_slices(len(observations), BATCH_ROWS):
                matrix[batch] = self.encode(observations[batch])
            return matrix
        if len(observations) > 2 or isinstance(observations, np.ndarray):
            observations = self._fill_by_column(matrix, _decoded(observations))
        cached_column = self._column_cache.get
        for merging in self._merging_modes:
            for row, features in enumerate(observations):
                cells = matrix[row]
                for feature, value in flatten(features, merging):
                    column = cached_column(feature)
                    if column is not None or (column := self._column_of(feature)) is not None:
                        cells[column] = value
        return matrix

    def standardise(self, matrix: Matrix) -> Matrix:
        """Return an encoded `matrix` for linear models: centred, scaled and clipped. A missing value is 0."""
        return standardise(matrix, *self._scaling)

    def _fill_by_column(self, matrix: Matrix, observations: Sequence[Features]) -> Sequence[Features]:
        """Fill in what can be read a whole column at a time. Return what is left of the rows."""
        if (numbers := _as_numbers(observations)) is not None:
            places = {self._column_of((str(n), None)): n for n in range(numbers.shape[1])}
            known = {column: position for column, position in places.items() if column is not None}
            matrix[:, list(known)] = finite(numbers)[:, list(known.values())]
            return []
        if len(observations) < MIN_ROWS_BY_FIELD:
            return observations
        numeric, categorical, rest = _split_fields(observations)
        for name, numbers in numeric.items():
            if (column := self._column_of((name, None))) is not None:
                matrix[:, column] = finite(numbers)
        for name, texts in categorical.items():
            if hash_text(name) in self._columns_by_digest:
                by_text = {text: self._column_of((name, text)) for text in set(texts) - {None}}
                numbered = {text: -1 if column is None else column for text, column in by_text.items()}
                columns = np.fromiter(map(numbered.get, texts, repeat(-1)), np.intp, len(texts))
                matrix[columns >= 0, columns[columns >= 0]] = 1
        return rest

    def _commonest_new(self, sample: Sequence[Features]) -> list[_Feature]:
        counts = Counter[_Feature]()
        for batch in batch_slices(len(sample), BATCH_ROWS):
            counts.update(_count_features(_decoded(sample[batch])))
        # What one row alone has, such as a request's id, can teach nothing.
        new = [
            feature
            for feature, count in counts.items()
            if (count > 1 or (feature[1] is None and len(sample) < FEW_ROWS))
            and self._column_of(feature) is None
        ]
        new.sort(key=lambda feature: (-counts[feature], len(feature[0]), feature[0], feature[1] or ""))
        return new[: MAX_COLUMNS - len(self.columns)]

    def _column_of(self, feature: _Feature) -> int | None:
        if (column := self._column_cache.get(feature)) is None:
            name, category = feature
            if (by_category := self._columns_by_digest.get(hash_text(name))) is not None:
                column = by_category.get(None if category is None else hash_text(category))
            if column is not None:
                self._column_cache[feature] = column
        return column

    @cached_property
    def _columns_by_digest(self) -> dict[str, dict[str | None, int]]:
        """The position of every column, by the digests of its name and its category."""
        positions: dict[str, dict[str | None, int]] = defaultdict(dict)
        for position, column in enumerate(self.columns):
            category = None if column.category is None else hash_text(column.category)
            positions[hash_text(column.name)][category] = position
        return positions

    @cached_property
    def _column_cache(self) -> dict[_Feature, int]:
        """The positions that were looked up before, and so need no digest again."""
        return {}

    @cached_property
    def _merging_modes(self) -> list[bool]:
        is_used = {True: self.reads_merged, False: self.reads_literally}
        return [merging for merging in is_used if is_used[merging]]

    @cached_property
    def _blank_row(self) -> Matrix:
        return np.array([[np.nan if column.category is None else 0 for column in self.columns]], np.float32)

    @cached_property
    def _scaling(self) -> tuple[Floats, Floats]:
        centre = np.array([column.centre for column in self.columns], float)
        return centre, np.array([column.scale for column in self.columns], float)


def flatten(features: Features, merging: bool = True) -> Iterator[tuple[_Feature, float]]:
    """Yield the path and category of every feature, with its value.

    Without `merging`, an array of objects is read by position, and `_text` is a category like any other.
    """
    for path, keys, value in leaves(features, _merge_leaves if merging else None):
        if isinstance(value, str):
            if merging and keys[-1] == WORDS_KEY:
                yield from (((path, word), 1.0) for word in value.split())
            else:
                yield (path, value), 1.0
        elif value is not None and (-LARGEST <= value <= LARGEST or (value := _clipped(value))):
            yield (path, None), value


def _merge_leaves(object_leaves: list[Leaf]) -> list[Leaf]:
    """Keep all the strings of a repeated key, and the mean of its numbers."""
    merged: dict[Any, Leaf] = {}
    numbers: dict[str, list[float]] = {}
    for path, keys, value in object_leaves:
        if isinstance(value, str):
            merged[path, value] = path, keys, value
        elif value is not None and (-LARGEST <= value <= LARGEST or (value := _clipped(value))):
            numbers.setdefault(path, []).append(value)
    for path, values in numbers.items():
        merged[path] = path, (), math.fsum(values) / len(values)
    return list(merged.values())


def _clipped(number: float) -> float | None:
    """Return ±LARGEST for a number beyond it, and None for NaN and infinity."""
    if number - number != 0:  # math.isfinite would overflow on a huge integer
        return None
    return LARGEST if number > 0 else -LARGEST


def _scaled(column: Column, values: Matrix) -> Column:
    return Column(name=column.name, **number_scaling(values)._asdict()) if column.category is None else column


def _rescaled(column: Column, values: Matrix) -> Column:
    """Replace a guessed scale only if it does not suit `values`, since a learner's weights rest on it."""
    if not column.constant or column.category is not None or np.isnan(values).all():
        return column
    fresh = _scaled(column, values)
    if fresh.constant:
        looks_missing = np.isnan(values).any() and np.nanmedian(values) == column.centre
        return fresh if looks_missing else column
    is_near = abs(fresh.centre - column.centre) + fresh.scale < CLIP * column.scale / 2
    suits = is_near and fresh.scale > column.scale / CLIP
    return column.model_copy(update={"constant": False}) if suits else fresh


def _decoded(observations: Sequence[Features]) -> Sequence[Features]:
    """Put rows that are decoded on demand in a list, or every pass would decode them again."""
    return observations if isinstance(observations, (list, np.ndarray)) else list(observations)


def _as_numbers(observations: Sequence[Features]) -> Floats | None:
    """Return the rows as a matrix, if they are arrays of equal length that hold numbers alone."""
    if isinstance(observations, np.ndarray):
        return observations
    if set(map(type, observations)) != {list} or len(set(map(len, observations))) > 1:
        return None
    if not set(map(type, chain.from_iterable(observations))) <= {int, float, bool}:
        return None
    try:
        return np.array(observations, float)
    except OverflowError:  # an integer beyond any float, which `flatten` clips
        return None


def _split_fields(
    rows: Sequence[Any],
) -> tuple[dict[str, Floats], dict[str, list[str | None]], Sequence[Features]]:
    """Take the plain fields out of objects, as columns, which is several times quicker than `flatten`.

    Return the fields of numbers, the fields of categories, and what is left of each row, if anything.
    """
    if set(map(type, rows)) != {dict}:
        return {}, {}, rows
    names = set().union(*rows)
    is_sparse = len(names) * len(rows) > 4 * sum(map(len, rows))
    if is_sparse or set(map(type, names)) != {str}:
        return {}, {}, rows
    numeric, categorical = {}, {}
    for name in names - {WORDS_KEY}:
        if "." in name and _has_parent(name, names):
            continue
        values = list(map(dict.get, rows, repeat(name)))
        if (types := set(map(type, values))) <= _TEXT_TYPES:
            categorical[name] = values
        elif types <= _NUMBER_TYPES:
            with suppress(OverflowError):  # an integer beyond any float, which `flatten` clips
                numeric[name] = np.array(values, float)
    others = names - numeric.keys() - categorical.keys()
    rest = [{name: row[name] for name in row if name in others} for row in rows] if others else []
    return numeric, categorical, rest


def _has_parent(name: str, names: set[str]) -> bool:
    """Whether a nested value could have this name as its path. The later one in a row then wins."""
    return any(name[:position] in names for position, letter in enumerate(name) if letter == ".")


def _count_features(observations: Sequence[Features]) -> Counter[_Feature]:
    """Count the rows that have each feature."""
    if (matrix := _as_numbers(observations)) is not None:
        return Counter({(str(position), None): len(matrix) for position in range(matrix.shape[1])})
    numeric, categorical, rest = _split_fields(observations)
    counts = Counter(chain.from_iterable(dict(flatten(features)).keys() for features in rest))
    for name, numbers in numeric.items():
        counts[name, None] = int(np.isfinite(numbers).sum())
    for name, texts in categorical.items():
        counts.update({(name, text): count for text, count in Counter(texts).items() if text is not None})
    return +counts
