"""Numbers and categories as a matrix, for serving, training and evaluation alike.

A number is a number, and true and false are 1 and 0. Text is a category, even "5"; under `_text`, each word
is. Null, NaN, infinity and an absent key are missing. A key or category that training did not see is
ignored. Items of an array are named by position, nested values by their path, and an array of objects reads
as one object.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, field_serializer

from banditflow.caching import cached_property
from banditflow.features.arrays import Features, Floats
from banditflow.schema import MAX_DEPTH

MAX_COLUMNS = 512
LARGEST = 1e30  # leaves room for arithmetic in 32 bits
CLIP_DEVIATIONS = 4
SURVEY_ROWS, ROWS_AT_ONCE = 50_000, 2048
FEW_ROWS = 10
MIN_ROWS_BY_FIELD = 16  # fewer are quicker to read row by row
WILD_SHARE = 0.01  # of a column's values, at each end
WORDS_KEY = "_text"
Matrix = NDArray[np.float32]
_Key = tuple[str, str | None]
_NUMBER_TYPES, _TEXT_TYPES = {int, float, bool, NoneType}, {str, NoneType}
_DIGEST_MARK, _DIGEST_LENGTH = "#blake2:", 32


def hash_text(text: str) -> str:
    """A digest to store in place of a user's text. It is its own digest, so the encoder reads both alike."""
    if len(text) == _DIGEST_LENGTH and text.startswith(_DIGEST_MARK):
        return text
    digest = hashlib.blake2s(text.encode(errors="surrogatepass")).hexdigest()
    return (_DIGEST_MARK + digest)[:_DIGEST_LENGTH]


class Column(BaseModel):
    name: str
    category: str | None = None
    centre: float = 0
    scale: float = 1
    constant: bool = False  # it has shown one value so far, so its scale is a guess

    @field_serializer("name", "category")
    def _stored(self, text: str | None) -> str | None:
        return None if text is None else hash_text(text)


class Encoder(BaseModel):
    """Turns observations into a matrix. Start with `Encoder().extended(observations)`."""

    columns: tuple[Column, ...] = ()
    # Columns from before `flatten` merged objects and split words go on being filled as they were learned.
    reads_literally: bool = True
    reads_merged: bool = False

    def extended(self, observations: Sequence[Features]) -> "Encoder":
        """An encoder that also has the commonest new features of `observations`.

        Existing columns keep their place, and their scale unless that was a guess which these rows refute.
        """
        sample = observations[:: math.ceil(len(observations) / SURVEY_ROWS) or 1]
        known = [
            # An encoder of the first kind did not mark its guesses, but they were all 1.
            each if self.reads_merged else each.model_copy(update={"constant": each.scale == 1})
            for each in self.columns
        ]
        added = [Column(name=name, category=category) for name, category in self._commonest_new(sample)]
        readings = {"reads_literally": self.reads_literally and bool(known), "reads_merged": True}
        values = Encoder(columns=(*known, *added), **readings).encode(sample).T
        columns = (*map(_revised, known, values), *map(with_scale, added, values[len(known) :]))
        return Encoder(columns=columns, **readings)

    def encode(self, observations: Sequence[Features]) -> Matrix:
        """The values of `observations` as given: NaN for a missing number, and 0 or 1 for a category."""
        matrix = self._blank.repeat(len(observations), axis=0)
        if len(observations) > ROWS_AT_ONCE:
            for start in range(0, len(observations), ROWS_AT_ONCE):
                matrix[start : start + ROWS_AT_ONCE] = self.encode(observations[start : start + ROWS_AT_ONCE])
            return matrix
        observations = _at_hand(observations)
        pays = len(observations) > 2 or isinstance(observations, np.ndarray)
        numbers = _as_numbers(observations) if pays else None
        if numbers is not None:
            columns, positions = self._by_position(numbers.shape[1])
            finite = np.where(np.isfinite(numbers), numbers, np.nan)
            matrix[:, columns] = finite[:, positions].clip(-LARGEST, LARGEST)
            return matrix
        if len(observations) >= MIN_ROWS_BY_FIELD and self._readings:
            numeric, categorical, observations = _split_fields(observations)
            self._fill_fields(matrix, numeric, categorical)
        recognised = self._recognised.get
        for merging in self._readings:
            for row, features in enumerate(observations):
                cells = matrix[row]
                for key, value in flatten(features, merging):
                    if (column := recognised(key)) is not None or (column := self._find(key)) is not None:
                        cells[column] = value
        return matrix

    def standardise(self, matrix: Matrix) -> Matrix:
        """An encoded `matrix` for linear models: centred, scaled and clipped. A missing value is 0."""
        centre, scale = self._scaling
        scaled = np.minimum(np.maximum((matrix - centre) / scale, -CLIP_DEVIATIONS), CLIP_DEVIATIONS)
        scaled[np.isnan(scaled)] = 0
        return np.asarray(scaled, np.float32)

    def _fill_fields(
        self, matrix: Matrix, numeric: dict[str, Floats], categorical: dict[str, list[str | None]]
    ) -> None:
        for name, numbers in numeric.items():
            if (column := self._find((name, None))) is not None:
                known = np.isfinite(numbers)
                matrix[known, column] = numbers[known].clip(-LARGEST, LARGEST)
        for name, texts in categorical.items():
            if hash_text(name) in self._places:
                places = {text: self._find((name, text)) for text in set(texts) - {None}}
                numbered = {text: -1 if place is None else place for text, place in places.items()}
                columns = np.fromiter(map(numbered.get, texts, repeat(-1)), np.intp, len(texts))
                matrix[columns >= 0, columns[columns >= 0]] = 1

    def _commonest_new(self, sample: Sequence[Features]) -> list[_Key]:
        seen = Counter[_Key]()
        for start in range(0, len(sample), ROWS_AT_ONCE):
            some = _at_hand(sample[start : start + ROWS_AT_ONCE])
            if (numbers := _as_numbers(some)) is None:
                seen.update(_count_keys(some))
            else:
                seen.update({(str(position), None): len(some) for position in range(numbers.shape[1])})
        # What one row alone has, such as a request's id, can teach nothing.
        new = [
            key
            for key, count in seen.items()
            if (count > 1 or (key[1] is None and len(sample) < FEW_ROWS)) and self._find(key) is None
        ]
        new.sort(key=lambda key: (-seen[key], len(key[0]), key[0], key[1] or ""))
        return new[: MAX_COLUMNS - len(self.columns)]

    def _find(self, key: _Key) -> int | None:
        if (column := self._recognised.get(key)) is None:
            name, category = key
            if (places := self._places.get(hash_text(name))) is not None:
                column = places.get(None if category is None else hash_text(category))
            if column is not None:
                self._recognised[key] = column
        return column

    def _by_position(self, width: int) -> tuple[list[int], list[int]]:
        found = {position: self._find((str(position), None)) for position in range(width)}
        columns = {column: position for position, column in found.items() if column is not None}
        return list(columns), list(columns.values())

    @cached_property
    def _places(self) -> dict[str, dict[str | None, int]]:
        """By the digests of name and category."""
        places: dict[str, dict[str | None, int]] = defaultdict(dict)
        for place, column in enumerate(self.columns):
            places[hash_text(column.name)][
                None if column.category is None else hash_text(column.category)
            ] = place
        return places

    @cached_property
    def _recognised(self) -> dict[_Key, int]:
        """Keys that were found before, and need no digest again."""
        return {}

    @cached_property
    def _readings(self) -> list[bool]:
        return [True] * self.reads_merged + [False] * self.reads_literally

    @cached_property
    def _blank(self) -> Matrix:
        return np.array([[np.nan if column.category is None else 0 for column in self.columns]], np.float32)

    @cached_property
    def _scaling(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return np.array([each.centre for each in self.columns]), np.array(
            [each.scale for each in self.columns]
        )


def with_scale(column: Column, values: Matrix) -> Column:
    known = np.sort(values[~np.isnan(values)].astype(float))
    if column.category is not None:
        return column
    if not len(known):
        return Column(name=column.name, constant=True)
    # A few wild values must not squeeze all the others together.
    wild = max(round(WILD_SHARE * len(known)), 1) if len(known) >= FEW_ROWS else 0
    tamed = known.clip(known[wild], known[-1 - wild])
    if tamed[0] < tamed[-1]:
        return Column(name=column.name, centre=tamed.mean(), scale=tamed.std())
    usual, missing = tamed[0], len(values) - len(known)
    unusual: Floats = np.abs(known[known != usual] - usual)
    if missing > len(unusual):  # being there is what tells: one step from the centre, where the missing lie
        return Column(name=column.name, centre=0 if usual else -1, scale=abs(usual) or 1, constant=True)
    if len(unusual) < 2:
        return Column(name=column.name, centre=usual, constant=True)
    step = np.quantile(unusual, 0.5, method="lower")
    return Column(name=column.name, centre=usual, scale=step * math.sqrt(len(unusual) / len(known)))


def _revised(column: Column, values: Matrix) -> Column:
    """A guess that serves is kept, since a learner's weights rest on it."""
    if not column.constant or column.category is not None or np.isnan(values).all():
        return column
    fresh = with_scale(column, values)
    if fresh.constant:
        blind = np.isnan(values).any() and np.nanmedian(values) == column.centre
        return fresh if blind else column
    near = abs(fresh.centre - column.centre) + fresh.scale < CLIP_DEVIATIONS * column.scale / 2
    serves = near and fresh.scale > column.scale / CLIP_DEVIATIONS
    return column.model_copy(update={"constant": False}) if serves else fresh


def _at_hand(observations: Sequence[Features]) -> Sequence[Features]:
    """Rows that are decoded on demand would be decoded again for each pass."""
    return observations if isinstance(observations, list | np.ndarray) else list(observations)


def _as_numbers(observations: Sequence[Features]) -> NDArray[np.float64] | None:
    """The common case in one step: arrays of equal length that hold numbers alone."""
    if isinstance(observations, np.ndarray):
        return observations
    if set(map(type, observations)) != {list} or len(set(map(len, observations))) > 1:
        return None
    if not set(map(type, chain.from_iterable(observations))) <= {int, float, bool}:
        return None
    try:
        return np.array(observations, float)
    except OverflowError:  # an integer beyond any float; the slow way clips it
        return None


def _split_fields(
    observations: Sequence[Features],
) -> tuple[dict[str, Floats], dict[str, list[str | None]], Sequence[Features]]:
    """Take the plain fields out of objects, as columns, which is several times quicker than `flatten`.

    Returns the fields of numbers, the fields of categories, and what is left of each row, if anything.
    """
    rows: Sequence[Any] = observations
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
    """Whether a nested value could have this name as its path, so that their order in a row matters."""
    return any(name[:place] in names for place, letter in enumerate(name) if letter == ".")


def _count_keys(observations: Sequence[Features]) -> Counter[_Key]:
    """Count the rows that have each feature."""
    numeric, categorical, rest = _split_fields(observations)
    counts = Counter(chain.from_iterable(dict(flatten(features)).keys() for features in rest))
    for name, numbers in numeric.items():
        counts[name, None] = int(np.isfinite(numbers).sum())
    for name, texts in categorical.items():
        counts.update({(name, text): count for text, count in Counter(texts).items() if text is not None})
    return +counts


def flatten(
    features: Any, merging: bool = True, path: str = "", depth: int = 1
) -> Iterator[tuple[_Key, float]]:
    """Each feature's name and category, and its value. Without `merging`, only positions and paths count."""
    named = type(features) is dict or (type(features) is not list and isinstance(features, Mapping))
    if merging and not named and set(map(type, features)) == {dict}:
        yield from _merged(features, path, depth) if depth < MAX_DEPTH else ()
        return
    for key, value in features.items() if named else enumerate(features):
        name = f"{path}{key}"
        if isinstance(value, str):
            if merging and key == WORDS_KEY:
                yield from (((name, word), 1.0) for word in value.split())
            else:
                yield (name, value), 1.0
        elif isinstance(value, (int, float)):
            if -LARGEST <= value <= LARGEST:
                yield (name, None), value
            elif value - value == 0:  # neither NaN nor infinite
                yield (name, None), LARGEST if value > 0 else -LARGEST
        elif value is not None and depth < MAX_DEPTH:
            yield from flatten(value, merging, f"{name}.", depth + 1)


def _merged(items: Sequence[Mapping[str, Any]], path: str, depth: int) -> Iterator[tuple[_Key, float]]:
    """As one object, with all the categories of a repeated key and the mean of its numbers.

    Items that share a key may be records whose order matters, so these are also named by their order.
    """
    uses = Counter(chain.from_iterable(items))
    values: dict[_Key, list[float]] = defaultdict(list)
    place = 0
    for item in items:
        is_record = any(uses[key] > 1 for key in item)
        for (name, category), value in flatten(item, depth=depth + 1):
            values[path + name, category].append(value)
            if is_record:
                yield (f"{path}{place}.{name}", category), value
        place += is_record
    for key, each in values.items():
        yield key, math.fsum(each) / len(each)
