"""Convert a batch's Arrow rows to the decider's columns, and its log lines to JSON and back."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.batch.rows import FEATURE, bad_row
from banditflow.features.columns import FeatureColumns
from banditflow.learners.share_limits import Limits
from banditflow.serving.decider import Decider
from banditflow.serving.log_lines import NULLABLE, Line, LineColumns
from banditflow.serving.requests import DecisionRequest, RequestError, validated
from banditflow.serving.resolved_request import RequestColumns
from banditflow.storage.arrays import JSON, to_array, to_json_objects

_PLACEHOLDERS = {"observation": {}, "event_id": "any"}  # each row has its own


def requests_of(rows: pa.Table, batch_id: str, decider: Decider, limits: Limits) -> RequestColumns:
    """Return the rows as resolved requests, or raise BadRowError. Rows with equal options resolve once."""
    options = rows["options"].combine_chunks().dictionary_encode()
    codes, resolved, baseline_actions = options.indices.to_numpy(), [], []
    for code, text in enumerate(options.dictionary.to_pylist()):
        try:
            columns = decider.resolve([validated(DecisionRequest, from_json(text) | _PLACEHOLDERS)])
            if limits and columns.resolved[0].is_empty:
                raise RequestError("no item is eligible. Under max_share, leave the row out")
        except RequestError as error:
            raise bad_row(rows, int(np.argmax(codes == code)), error) from None
        resolved.append(columns.resolved[0])
        baseline_actions.append(columns.baseline_actions[0])
    numbered = pc.binary_join_element_wise(batch_id, rows["number"].cast(pa.string()), "-")
    positions = codes.tolist()
    return RequestColumns(
        _as_list(pc.coalesce(rows["event_id"], numbered)),
        _as_list(rows["unit_id"]),
        list(map(baseline_actions.__getitem__, positions)),
        observations_of(rows),
        list(map(resolved.__getitem__, positions)),
        decider.items.version if decider.items else None,
    )


def observations_of(rows: pa.Table) -> FeatureColumns | list[Any]:
    """Return the rows' observations: as columns, unless some are nested or differ in their keys."""
    texts = rows["observation"].combine_chunks()
    names = [name for name in rows.column_names if name.startswith(FEATURE)]
    if not names:
        return list(map(from_json, _as_list(texts)))
    return FeatureColumns({name.removeprefix(FEATURE): _as_list(rows[name]) for name in names}, texts)


def line_texts(columns: LineColumns) -> pa.Array:
    """Return each line exactly as `log_lines.encode` writes it, but a column at a time."""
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
    return to_array(values)


def _as_list(column: pa.ChunkedArray) -> list[Any]:
    """Return a column's values by way of NumPy, which is quicker than `to_pylist`."""
    if column.null_count and column.type != pa.string():  # NumPy would turn a null into NaN
        return list(column.to_pylist())
    return list(column.to_numpy(zero_copy_only=False).tolist())
