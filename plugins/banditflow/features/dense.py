"""The dense output: numbers and one-hot categories as a matrix. What training did not see is ignored."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from pydantic import BaseModel, field_serializer

from banditflow.features.arrays import Features, Floats, Matrix, batch_slices, even_sample
from banditflow.features.columns import FeatureColumns, as_matrix, as_number_column, split_fields
from banditflow.features.digests import CACHE_SIZE, CACHED_LENGTH, FieldsByPath, hash_text
from banditflow.features.flatten import Feature, flatten, is_quoted, leaf_features, merge_for
from banditflow.features.paths import Leaf, by_path, case_sensitive_paths, leaves
from banditflow.features.scaling import CLIP, FEW_ROWS, LARGEST, finite, number_scaling, standardise
from banditflow.features.spelling import may_be_codes, number_in
from banditflow.runtime import cached_property

MAX_COLUMNS = 512
SAMPLE_ROWS, BATCH_ROWS = 50_000, 2048
MIN_ROWS_BY_FIELD = 16  # fewer are quicker to read row by row
_Field = dict[str | None, int]  # a field's columns: by the digest of a category, or by None for its number
_Cells = list[tuple[int, float]]  # columns of the matrix, with their values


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
    # A stored model must keep its answers, so it records how it reads. The defaults are those of the oldest.
    reads_literally: bool = True  # an array of objects by position
    reads_merged: bool = False  # an array of objects as one object
    normalises: bool = False  # all spellings of a feature alike

    def extended(self, observations: Sequence[Features]) -> "Encoder":
        """Return an encoder that also has the commonest new features of `observations`.

        Existing columns keep their position. They keep their scale too, unless it was a wrong guess.
        """
        sample = even_sample(observations, SAMPLE_ROWS)
        known = list(self.columns)
        if not self.reads_merged:  # the oldest encoders do not mark a guessed scale, but it is always 1
            known = [column.model_copy(update={"constant": column.scale == 1}) for column in known]
        added = [Column(name=name, category=category) for name, category in self._commonest_new(sample)]
        reads_literally = self.reads_literally and bool(known)
        encoder_of = partial(Encoder, reads_literally=reads_literally, reads_merged=True, normalises=True)
        values = encoder_of(columns=(*known, *added)).encode(sample).T
        scaled = (*map(_rescaled, known, values), *map(_scaled, added, values[len(known) :]))
        return encoder_of(columns=scaled)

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
            merge = merge_for(merging, is_code)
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
        if not (field := self._fields[path]):
            return []
        features = leaf_features([leaf], merging, self._has_categories if self.normalises else None)
        columns = ((field.get(_digest_of(category)), number) for (_, category), number in features)
        cells = [(column, number) for column, number in columns if column is not None]
        if not isinstance(value, str):
            if not self._has_categories(path) and len(self._number_columns) < CACHE_SIZE:
                self._number_columns[path] = field[None]
        elif cells and len(value) <= CACHED_LENGTH and len(self._text_cells) < CACHE_SIZE:
            self._text_cells[merging, leaf] = cells
        return cells

    def _fill_by_column(self, matrix: Matrix, observations: Sequence[Features]) -> Sequence[Features]:
        """Fill in what can be read a whole column at a time. Return what is left of the rows."""
        if (numbers := as_matrix(observations)) is not None:
            places = {self._fields[str(n)].get(None): n for n in range(numbers.shape[1])}
            known = {column: position for column, position in places.items() if column is not None}
            matrix[:, list(known)] = finite(numbers)[:, list(known.values())]
            for position in range(numbers.shape[1]):
                if self._has_categories(str(position)):
                    self._fill_field(matrix, str(position), numbers[:, position].tolist())
            return []
        if len(observations) < MIN_ROWS_BY_FIELD:
            return observations
        fields, rest = split_fields(observations)
        for name, values in fields.items():
            self._fill_field(matrix, name, values)
        return rest

    def _fill_field(self, matrix: Matrix, name: str, values: list[Any]) -> None:
        """Fill in one field of all rows. Each distinct value is encoded once, as a row of its own."""
        if not (columns := list(self._fields[name].values())):
            return
        if not self._has_categories(name) and (numbers := as_number_column(values)) is not None:
            matrix[:, columns[0]] = finite(numbers)
            return
        positions = {value: position for position, value in enumerate(set(values))}
        encoded = self._blank_row.repeat(len(positions), axis=0)
        self._fill_by_row(encoded, [{name: value} for value in positions])
        rows = np.fromiter(map(positions.get, values), np.intp, len(values))
        matrix[:, columns] = encoded[:, columns][rows]

    def _commonest_new(self, sample: Sequence[Features]) -> list[Feature]:
        spelled = Counter[Feature]()
        for batch in batch_slices(len(sample), BATCH_ROWS):
            spelled.update(_count_features(_decoded(sample[batch])))
        names, counts = self._stored_names({name for name, _ in spelled}, sample), Counter[Feature]()
        for (name, category), count in spelled.items():
            counts[names[name], category] += count
        for feature in _quoted_quantities(counts):
            del counts[feature]
        # What one row alone has, such as a request's id, cannot be learned from.
        new = [
            (name, category)
            for (name, category), count in counts.items()
            if (count > 1 or (category is None and len(sample) < FEW_ROWS))
            and _digest_of(category) not in self._fields.by_digest.get(hash_text(name), {})
        ]
        new.sort(key=lambda feature: (-counts[feature], len(feature[0]), feature[0], feature[1] or ""))
        return new[: MAX_COLUMNS - len(self.columns)]

    def _stored_names(self, names: set[str], sample: Sequence[Features]) -> dict[str, str]:
        """Return each field's stored name: in lower case, unless its case counts or is stored already."""
        as_spelled = {name for name in names if hash_text(name) in self._fields.by_digest}
        if len({name.casefold() for name in names}) < len(names):
            as_spelled |= case_sensitive_paths(by_path(sample, unpacks=True))
        return {name: name if name in as_spelled else name.casefold() for name in names}

    def _has_categories(self, name: str, _value: Any = None) -> bool:
        field = self._fields[name]
        return len(field) > (None in field)

    @cached_property
    def _fields(self) -> FieldsByPath[_Field]:
        fields: dict[str, _Field] = defaultdict(dict)
        for position, column in enumerate(self.columns):
            fields[hash_text(column.name)][_digest_of(column.category)] = position
        return FieldsByPath(fields, {}, self.normalises)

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
    is_decoded = isinstance(observations, (list, np.ndarray, FeatureColumns))
    return observations if is_decoded else list(observations)


def _count_features(observations: Sequence[Features]) -> Counter[Feature]:
    """Count the rows that have each feature."""
    if (matrix := as_matrix(observations)) is not None:
        return Counter({(str(position), None): len(matrix) for position in range(matrix.shape[1])})
    fields, rest = split_fields(observations)
    counts = Counter(chain.from_iterable(dict(flatten(row, is_code=is_quoted)).keys() for row in rest))
    for name, values in fields.items():
        if (numbers := as_number_column(values)) is not None:
            counts[name, None] += int(np.isfinite(numbers).sum())
            continue
        for value, count in Counter(values).items():
            for feature in dict(flatten({name: value}, is_code=is_quoted)):
                counts[feature] += count
    return +counts


def _quoted_quantities(counts: Counter[Feature]) -> Iterator[Feature]:
    """Yield the categories that are numbers in quotes, in fields where those cannot be codes."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for name, category in counts:
        if category is not None and (name, None) in counts and number_in(category) is not None:
            by_name[name].append(category)
    for name, categories in by_name.items():
        if not may_be_codes(categories):
            yield from ((name, category) for category in categories)
