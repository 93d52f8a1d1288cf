"""Read a Parquet file in chunks of rows."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.errors import DataError
from banditflow.storage.arrays import JSON, to_values
from banditflow.tables.raw_chunks import CHUNK_BYTES, CHUNK_ROWS, CellFormat, RawChunk


def parquet_chunks(file: IO[bytes], source: object) -> Iterator[RawChunk]:
    """Yield the rows, whose numbers stand for their lines."""
    parquet = pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False)
    names = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
    if len(set(names)) < len(names):
        [(repeated, _)] = Counter(names).most_common(1)
        raise DataError(f"{source}: two columns are named {repeated!r}. Rename one.")
    in_utc, first = spark_times(parquet), 1
    for batch in filter(len, parquet.iter_batches(_rows_at_once(parquet.metadata), use_threads=False)):
        batch.validate(full=True)  # that its text is UTF-8
        columns = {name: _in_usual_type(batch[name]) for name in names}
        for name, column in columns.items():
            _require_python_values(column, f"{source}: the column {name}")
        yield RawChunk(CellFormat("parquet"), first + np.arange(len(batch)), columns, in_utc=in_utc)
        first += len(batch)


def spark_times(parquet: pq.ParquetFile) -> list[str]:
    """Return the paths of the times that Spark wrote as INT96. They are in UTC, but name no zone."""
    is_from_spark = b"org.apache.spark.version" in (parquet.metadata.metadata or {})
    return [column.path for column in parquet.schema if is_from_spark and column.physical_type == "INT96"]


def _rows_at_once(metadata: pq.FileMetaData) -> int:
    """Return how many rows make a chunk, by their size and their number of values."""
    if not metadata.num_rows:
        return CHUNK_ROWS
    group = max(map(metadata.row_group, range(metadata.num_row_groups)), key=lambda group: group.num_rows)
    values = sum(group.column(number).num_values for number in range(group.num_columns))
    size = max(group.total_byte_size, 8 * values, 1)
    return int(np.clip(CHUNK_BYTES * group.num_rows // size, 1, CHUNK_ROWS))


def _require_python_values(column: pa.Array, where: str) -> None:
    """Raise if Python cannot represent a value, such as the year 5,000,000 or a list as a map's key."""
    if not re.search(r"\b(date\d\d|time\d\d|timestamp|duration)\[|\bmap<", str(column.type)):
        return
    has_order = pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type)
    try:
        pc.min_max(column).as_py() if has_order else to_values(column)
    except (OverflowError, ValueError, TypeError) as error:
        raise DataError(f"{where} has a value that cannot be read ({error}). Export it as text.") from None


def _in_usual_type(column: pa.Array) -> pa.Array:
    """Return a column in one type for each kind of value."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if isinstance(kind, pa.JsonType):
        return JSON.wrap_array(column.storage.cast(pa.string()))
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return column.cast(pa.string())
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale):
        return column.cast(pa.float64(), safe=False)
    return column.cast(_in_microseconds(kind), safe=False)


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Return the type with microseconds for nanoseconds, which Python's times cannot hold."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_in_microseconds(field.type))

    if "[ns" not in str(kind):
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    if pa.types.is_duration(kind):
        return pa.duration("us")
    if pa.types.is_time64(kind):
        return pa.time64("us")
    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field))
    return pa.large_list(inner(kind.value_field)) if hasattr(kind, "value_field") else kind
