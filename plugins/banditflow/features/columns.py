"""Observations as columns, which are several times quicker to encode than rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic_core import from_json

from banditflow.features.arrays import Features, Floats
from banditflow.values import are_scalars

if TYPE_CHECKING:
    import pyarrow as pa

_NUMBER_TYPES = {int, float, bool, NoneType}


class FeatureColumns(Sequence[Features]):
    """A table's observations. The encoders read `columns`; any other reader gets rows parsed from JSON.

    :param columns: By name, every row's number, text or None.
    :param texts: Every row as JSON, as it is logged.
    """

    def __init__(self, columns: dict[str, list[Any]], texts: "pa.StringArray") -> None:
        self.columns, self.texts = columns, texts

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            columns = {name: values[rows] for name, values in self.columns.items()}
            return FeatureColumns(columns, self.texts[rows])
        return from_json(self.texts[rows].as_py())

    def __iter__(self) -> Iterator[Features]:
        return map(from_json, self.texts.to_pylist())


def as_matrix(observations: Sequence[Features]) -> Floats | None:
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


def as_number_column(values: list[Any]) -> Floats | None:
    """Return the values as floats, if they are all numbers or null."""
    if set(map(type, values)) <= _NUMBER_TYPES:
        with suppress(OverflowError):  # an integer beyond any float, which `flatten` clips
            return np.array(values, float)
    return None


def split_fields(rows: Sequence[Any]) -> tuple[dict[str, list[Any]], Sequence[Features]]:
    """Return the objects' top-level scalar fields as columns, and what is left of each row, if anything."""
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
    fields = {name: values for name, values in columns if are_scalars(values)}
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
