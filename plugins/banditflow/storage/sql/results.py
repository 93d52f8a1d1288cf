"""Write the rows that a driver gives as one Parquet file, a chunk at a time."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.errors import DataError
from banditflow.storage.arrays import JSON, as_json, to_array
from banditflow.values import EXACT_FLOATS, BadValueError, are_scalars, as_plain

RawRows = Sequence[Sequence[Any]]  # as a driver gives them


def write_parquet(names: Sequence[str], chunks: Iterable[RawRows], target: Path) -> int:
    """Write the rows, and return their number. A column whose values are nested, or differ in type, is JSON.

    Drivers do not agree on how to describe a column, so its type is known only after its last value.
    """
    types: list[set[pa.DataType]] = [set() for _ in names]
    sizes = []
    with TemporaryFile(prefix="banditflow-") as spill:
        for rows in chunks:
            batch = pa.record_batch(list(map(_as_array, names, zip(*rows, strict=True))), list(names))
            with pa.ipc.new_stream(spill, batch.schema) as stream:
                stream.write_batch(batch)
            for seen, kind in zip(types, batch.schema.types, strict=True):
                seen.add(kind)
            sizes.append(len(rows))
        spill.seek(0)
        schema = pa.schema(zip(names, map(_common_type, types), strict=True))
        with pq.ParquetWriter(target, schema) as writer:
            for _ in sizes:
                [batch] = pa.ipc.open_stream(spill)
                writer.write_batch(pa.record_batch(list(map(_as_type, batch.columns, schema.types)), schema))
    return sum(sizes)


def _as_array(name: str, values: Sequence[Any]) -> pa.Array:
    if not are_scalars(values):
        try:
            values = list(map(_as_value, values))
        except BadValueError as error:
            raise DataError(f"The query's column {name}: {error} Cast it to text in the query.") from None
    array = to_array(values)
    return pa.nulls(len(array)) if array.null_count == len(array) else array


def _as_value(value: Any) -> Any:
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if not isinstance(value, Decimal):
        return as_plain(value)
    is_whole = value.is_finite() and value == value.to_integral_value()
    # Keep a price such as 5.00 a float like its neighbours, but never round an id.
    return int(value) if is_whole and (value.same_quantum(1) or abs(value) >= EXACT_FLOATS) else float(value)


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    types = types - {pa.null()}
    return JSON if len(types) > 1 else next(iter(types), pa.null())


def _as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    return pa.nulls(len(array), kind) if array.type == pa.null() else as_json(array)
