"""Convert between log lines as columns and as bytes."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from banditflow.features.columns import FeatureColumns
from banditflow.serving.log_lines import NULLABLE, Line, LineColumns
from banditflow.tables.arrays import JSON, to_array, to_json_objects
from banditflow.values import SCALARS

_to_json = partial(to_json, inf_nan_mode="null")


def line_texts(columns: LineColumns) -> pa.Array:
    """Return each line exactly as a server logs it."""
    arrays = {field: _as_array(values) for field, values in columns.items()}
    return to_json_objects(arrays, len(columns["event_id"]), with_nulls=NULLABLE)


def parse_lines(content: bytes) -> list[Line]:
    """Return the lines of a batch's file."""
    return [from_json(line) for line in content.splitlines() if line.strip()]


def columns_of(lines: Sequence[Line], fields: Iterable[str]) -> LineColumns:
    """Return some fields of these lines as columns."""
    return {field: [line.get(field) for line in lines] for field in fields}


def _as_array(values: Sequence[Any]) -> pa.Array:
    if isinstance(values, FeatureColumns):
        return JSON.wrap_array(values.texts)
    if all(map(is_, values, repeat(values[0]))):  # such as the menu, or a field that no line has
        return to_array(values[:1])
    if set(map(type, values)).issubset(SCALARS):
        return to_array(values)
    texts = pa.array(map(_to_json, values), pa.string(), size=len(values))
    return JSON.wrap_array(pc.if_else(pc.equal(texts, "null"), None, texts))
