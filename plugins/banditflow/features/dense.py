"""The dense output: numbers and one-hot categories as a matrix. docs/features.md describes the rules.

True and false are 1 and 0. A string is a category; under the key `_text`, every word is one. A number in
quotes is that number, and since it may be a code, also a category. The letter case of a key does not count.
Null, NaN, infinity and an absent key are missing. A key or category that training did not see is ignored.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
from pydantic import BaseModel, field_serializer

from banditflow.features.arrays import Features, Floats, Matrix, batch_slices
from banditflow.features.columns import FeatureColumns
from banditflow.features.paths import Leaf, by_path, leaves, told_apart_by_case
from banditflow.features.scaling import CLIP, FEW_ROWS, LARGEST, finite, number_scaling, standardise
from banditflow.features.spelling import composed, label_of, may_be_codes, number_in
from banditflow.runtime import cached_property

MAX_COLUMNS = 512
SAMPLE_ROWS, BATCH_ROWS = 50_000, 2048
MIN_ROWS_BY_FIELD = 16  # fewer are quicker to read row by row
CACHED_NAMES, CACHED_LENGTH = 10_000, 200  # requests may spell a name or a number in very many ways
WORDS_KEY = "_text"
_Feature = tuple[str, str | None]  # a path, and a category or None for a number
_Field = dict[str | None, int]  # a field's columns: by the digest of a category, or by None for its number
_Cells = list[tuple[int, float]]  # columns of the matrix, with their values
_IsCode = Callable[[str, Any], bool]  # whether a number at a path is also a category
_NUMBER_TYPES = {int, float, bool, NoneType}
_SCALAR_TYPES = {str, *_NUMBER_TYPES}
_DIGEST_MARK, _DIGEST_LENGTH = "#blake2:", 32


def hash_text(text: str) -> str:
    """Return a digest to store in place of a user's text. A digest is returned as it is."""
    if len(text) == _DIGEST_LENGTH and text.startswith(_DIGEST_MARK):
        return text
    digest = hashlib.blake2s(text.encode(errors="surrogatepass")).hexdigest()
    return (_DIGEST_MARK + digest)[:_DIGEST_LENGTH]


def _digest_of(text: str | None) -> str | None:
    return None if text is None else hash_text(text)


class Column(BaseModel):
    """One column of the matrix: a number, or one category of a field."""

    name: str
    category: str | None = None
    centre: float = 0
    scale: float = 1
    constant: bool = False  # it has shown one value so far, so its scale is a guess

    @field_serializer("name", "category")
    def _as_digest(self, text: str | None) -> str | None:
        return _digest_of(text)


class Encoder(BaseModel):
    """Turns observations into a matrix. Start with `Encoder().extended(observations)`."""

    columns: tuple[Column, ...] = ()
    # Which ways of `flatten` fill the columns. The first release's models did not merge, and must not change.
    reads_literally: bool = True
    reads_merged: bool = False
    # Whether it reads all spellings of a feature alike. Older models did not, and must not change.
    normalises: bool = False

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
        readings["normalises"] = True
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
        self._fill_by_row(matrix, observations)
        return matrix

    def standardise(self, matrix: Matrix) -> Matrix:
        """Return an encoded `matrix` for linear models: centred, scaled and clipped. A missing value is 0."""
        return standardise(matrix, *self._scaling)

    def _fill_by_row(self, matrix: Matrix, observations: Sequence[Features]) -> None:
        is_code = self._has_categories if self.normalises else None
        number_column, text_cells = self._number_columns.get, self._text_cells.get
        for merging in self._merging_modes:
            merge = _merge_for(merging, is_code)
            for row, features in enumerate(observations):
                cells = matrix[row]
                for leaf in leaves(features, merge, unpacks=self.normalises):
                    path, _, value = leaf
                    if value is None:
                        continue
                    if isinstance(value, str):
                        known = text_cells((merging, leaf))
                    elif (column := number_column(path)) is not None and -LARGEST <= value <= LARGEST:
                        cells[column] = value
                        continue
                    else:
                        known = None
                    for column, number in self._cells_of(leaf, merging) if known is None else known:
                        cells[column] = number

    def _cells_of(self, leaf: Leaf, merging: bool) -> _Cells:
        """Return the columns that one value fills, and remember them for the next request."""
        path, _, value = leaf
        if not (field := self._field(path)):
            return []
        features = _features_of([leaf], merging, self._has_categories if self.normalises else None)
        columns = ((field.get(_digest_of(category)), number) for (_, category), number in features)
        cells = [(column, number) for column, number in columns if column is not None]
        if not isinstance(value, str):
            if not self._has_categories(path) and len(self._number_columns) < CACHED_NAMES:
                self._number_columns[path] = field[None]
        elif cells and len(value) <= CACHED_LENGTH and len(self._text_cells) < CACHED_NAMES:
            self._text_cells[merging, leaf] = cells
        return cells

    def _fill_by_column(self, matrix: Matrix, observations: Sequence[Features]) -> Sequence[Features]:
        """Fill in what can be read a whole column at a time. Return what is left of the rows."""
        if (numbers := _as_numbers(observations)) is not None:
            places = {self._field(str(n)).get(None): n for n in range(numbers.shape[1])}
            known = {column: position for column, position in places.items() if column is not None}
            matrix[:, list(known)] = finite(numbers)[:, list(known.values())]
            for position in range(numbers.shape[1]):
                if self._has_categories(str(position)):
                    self._fill_field(matrix, str(position), numbers[:, position].tolist())
            return []
        if len(observations) < MIN_ROWS_BY_FIELD:
            return observations
        fields, rest = _split_fields(observations)
        for name, values in fields.items():
            self._fill_field(matrix, name, values)
        return rest

    def _fill_field(self, matrix: Matrix, name: str, values: list[Any]) -> None:
        if not (columns := list(self._field(name).values())):
            return
        if not self._has_categories(name) and (numbers := _as_number_column(values)) is not None:
            matrix[:, columns[0]] = finite(numbers)
            return
        positions = {value: position for position, value in enumerate(set(values))}
        encoded = self._blank_row.repeat(len(positions), axis=0)
        self._fill_by_row(encoded, [{name: value} for value in positions])
        matrix[:, columns] = encoded[:, columns][
            np.fromiter(map(positions.get, values), np.intp, len(values))
        ]

    def _commonest_new(self, sample: Sequence[Features]) -> list[_Feature]:
        spelled = Counter[_Feature]()
        for batch in batch_slices(len(sample), BATCH_ROWS):
            spelled.update(_count_features(_decoded(sample[batch])))
        names, counts = self._stored_names({name for name, _ in spelled}, sample), Counter[_Feature]()
        for (name, category), count in spelled.items():
            counts[names[name], category] += count
        for feature in _quantities(counts):
            del counts[feature]
        # What one row alone has, such as a request's id, can teach nothing.
        new = [
            (name, category)
            for (name, category), count in counts.items()
            if (count > 1 or (category is None and len(sample) < FEW_ROWS))
            and _digest_of(category) not in self._columns_by_digest.get(hash_text(name), {})
        ]
        new.sort(key=lambda feature: (-counts[feature], len(feature[0]), feature[0], feature[1] or ""))
        return new[: MAX_COLUMNS - len(self.columns)]

    def _stored_names(self, names: set[str], sample: Sequence[Features]) -> dict[str, str]:
        """Return the name of each field's columns: in lower case, unless its case counts or it has some."""
        as_spelled = {name for name in names if hash_text(name) in self._columns_by_digest}
        if len({name.casefold() for name in names}) < len(names):
            as_spelled |= told_apart_by_case(by_path(sample, unpacks=True))
        return {name: name if name in as_spelled else name.casefold() for name in names}

    def _field(self, name: str) -> _Field:
        if (field := self._field_cache.get(name)) is None:
            field = self._columns_by_digest.get(hash_text(name), {})
            if not field and self.normalises and (folded := name.casefold()) != name:
                field = self._columns_by_digest.get(hash_text(folded), {})
            if len(self._field_cache) < CACHED_NAMES and len(name) <= CACHED_LENGTH:
                self._field_cache[name] = field
        return field

    def _has_categories(self, name: str, _value: Any = None) -> bool:
        field = self._field(name)
        return len(field) > (None in field)

    @cached_property
    def _columns_by_digest(self) -> dict[str, _Field]:
        """The columns of every field, by the digest of its name."""
        fields: dict[str, _Field] = defaultdict(dict)
        for position, column in enumerate(self.columns):
            fields[hash_text(column.name)][_digest_of(column.category)] = position
        return fields

    @cached_property
    def _field_cache(self) -> dict[str, _Field]:
        return {}

    @cached_property
    def _number_columns(self) -> dict[str, int]:
        """The columns of the fields that hold numbers alone, by the paths that were looked up before."""
        return {}

    @cached_property
    def _text_cells(self) -> dict[tuple[bool, Leaf], _Cells]:
        """The columns of the texts that were looked up before, and so need no digest again."""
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


def flatten(
    features: Features, merging: bool = True, is_code: _IsCode | None = None
) -> Iterator[tuple[_Feature, float]]:
    """Yield the path and category of every feature, with its value.

    Without `merging`, an array of objects is read by position, and `_text` is a category like any other.
    With `is_code`, a number in quotes is a number, and an array of keys and values is an object.
    """
    all_leaves = leaves(features, _merge_for(merging, is_code), unpacks=bool(is_code))
    return _features_of(all_leaves, merging, is_code)


def _merge_for(merging: bool, is_code: _IsCode | None) -> Callable[[list[Leaf]], list[Leaf]] | None:
    if merging and is_code:
        return lambda merged: _merge_leaves(_unquoted(merged, is_code))
    return _merge_leaves if merging else None


def _features_of(
    all_leaves: list[Leaf], merging: bool, is_code: _IsCode | None
) -> Iterator[tuple[_Feature, float]]:
    for path, keys, value in _unquoted(all_leaves, is_code) if is_code else all_leaves:
        if isinstance(value, str):
            if merging and keys and keys[-1] == WORDS_KEY:
                yield from (((path, word), 1.0) for word in value.split())
            else:
                yield (path, value), 1.0
        elif value is not None and (-LARGEST <= value <= LARGEST or (value := _clipped(value))):
            yield (path, None), value


def _unquoted(spelled: list[Leaf], is_code: _IsCode) -> list[Leaf]:
    """Replace text by the number that it holds, and give a number that is a code its category too."""
    result = []
    for leaf in spelled:
        path, keys, value = leaf
        number = number_in(value) if isinstance(value, str) else value
        if number is None or (keys and keys[-1] == WORDS_KEY):
            result.append((path, keys, composed(value)) if isinstance(value, str) else leaf)
            continue
        if is_code(path, value):
            result.append((path, keys, label_of(value)))
        result.append((path, keys, number))
    return result


def _is_quoted(_path: str, value: Any) -> bool:
    return isinstance(value, str)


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
    return (
        observations if isinstance(observations, (list, np.ndarray, FeatureColumns)) else list(observations)
    )


def _as_numbers(observations: Sequence[Features]) -> Floats | None:
    """Return the rows as a matrix, if they are arrays of equal length that hold numbers alone."""
    if isinstance(observations, np.ndarray):
        return observations
    if isinstance(observations, FeatureColumns):
        return None
    if set(map(type, observations)) != {list} or len(set(map(len, observations))) > 1:
        return None
    if not set(map(type, chain.from_iterable(observations))) <= {int, float, bool}:
        return None
    try:
        return np.array(observations, float)
    except OverflowError:  # an integer beyond any float, which `flatten` clips
        return None


def _as_number_column(values: list[Any]) -> Floats | None:
    if set(map(type, values)) <= _NUMBER_TYPES:
        with suppress(OverflowError):  # an integer beyond any float, which `flatten` clips
            return np.array(values, float)
    return None


def _split_fields(rows: Sequence[Any]) -> tuple[dict[str, list[Any]], Sequence[Features]]:
    """Take the plain fields out of objects, as columns, which is several times quicker than `flatten`.

    Return those fields, and what is left of each row, if anything.
    """
    if isinstance(rows, FeatureColumns):
        if len(_independent(set(rows.columns))) == len(rows.columns):
            return rows.columns, []
        rows = list(rows)
    if set(map(type, rows)) != {dict}:
        return {}, rows
    names = set().union(*rows)
    is_sparse = len(names) * len(rows) > 4 * sum(map(len, rows))
    if is_sparse or set(map(type, names)) != {str}:
        return {}, rows
    columns = ((name, list(map(dict.get, rows, repeat(name)))) for name in _independent(names))
    fields = {name: values for name, values in columns if set(map(type, values)) <= _SCALAR_TYPES}
    others = names - fields.keys()
    return fields, [{name: row[name] for name in row if name in others} for row in rows] if others else []


def _independent(names: set[str]) -> list[str]:
    """Return the names whose field no other name can reach, by its letter case or by a nested value."""
    spellings = Counter(name.casefold() for name in names)
    shared = {name for name, count in spellings.items() if count > 1}
    for name in spellings:
        if "." in name:
            parents = {name[:position] for position, letter in enumerate(name) if letter == "."}
            if parents := parents.intersection(spellings):
                shared |= {name, *parents}
    return [name for name in names if name.casefold() not in shared]


def _count_features(observations: Sequence[Features]) -> Counter[_Feature]:
    """Count the rows that have each feature."""
    if (matrix := _as_numbers(observations)) is not None:
        return Counter({(str(position), None): len(matrix) for position in range(matrix.shape[1])})
    fields, rest = _split_fields(observations)
    counts = Counter(chain.from_iterable(dict(flatten(row, is_code=_is_quoted)).keys() for row in rest))
    for name, values in fields.items():
        if (numbers := _as_number_column(values)) is not None:
            counts[name, None] += int(np.isfinite(numbers).sum())
            continue
        for value, count in Counter(values).items():
            for feature in dict(flatten({name: value}, is_code=_is_quoted)):
                counts[feature] += count
    return +counts


def _quantities(counts: Counter[_Feature]) -> Iterator[_Feature]:
    """Yield the categories that are numbers in quotes, in fields where those cannot be codes."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for name, category in counts:
        if category is not None and (name, None) in counts and number_in(category) is not None:
            by_name[name].append(category)
    for name, categories in by_name.items():
        if not may_be_codes(categories):
            yield from ((name, category) for category in categories)
