"""Stream one Parquet file of joined rows, a row group at a time. reading.py and sampling.py build on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.storage.location import Location
from banditflow.storage.parquet import open_parquet
from banditflow.store.reward_parts import PART_PREFIX, RewardParts
from banditflow.store.rows import RowRange
from banditflow.times import to_ms

BATCH_ROWS, BATCH_BYTES = 65_536, 8 * 2**20
MIN_ROWS_FOR_THREADS = 20_000  # in a row group; for fewer, threads cost more than they save


class RowFile:
    """Some columns of a range's rows in an open file. A column that the file lacks is left out.

    The rewards include the parts that the range names. With the column `metrics`, each part has a column too.
    """

    def __init__(self, parquet: pq.ParquetFile, row_range: RowRange, columns: Sequence[str]) -> None:
        self._parquet, self._range, self._columns = parquet, row_range, columns
        self._parts = RewardParts(dict(row_range.weights) if "reward" in columns else {})
        needed = {*columns, *self._parts.columns, "time_ms", "sample_prob", "holdout"}
        self._stored_columns = [name for name in parquet.schema_arrow.names if name in needed]

    def empty_batch(self) -> pa.Table:
        """Return a batch without rows, which carries the schema."""
        return self._selected(self._parquet.schema_arrow.empty_table().select(self._stored_columns))

    def groups(self) -> list[int]:
        """Return the numbers of the row groups that may hold rows of the range, the newest first."""
        start, end = to_ms(self._range.start), to_ms(self._range.end)
        newest_first = sorted(self._group_times(), reverse=True)
        return [group for last, first, group in newest_first if last >= start and first < end]

    def batches(
        self, group: int, max_rows: int = BATCH_ROWS, *, with_holdout: bool = False
    ) -> Iterator[pa.Table]:
        """Yield the range's rows in a row group, in batches of at most `max_rows` and about BATCH_BYTES."""
        parquet, columns = self._parquet, self._stored_columns
        metadata = parquet.metadata.row_group(group)
        if "observation" in columns and metadata.num_rows >= 1000:
            # Also measure a decoded sample, since the stored size hides a long text that many rows share.
            sample = next(parquet.iter_batches(100, [group], columns, use_threads=False))
            row_bytes = max(metadata.total_byte_size / metadata.num_rows, sample.nbytes / 100)
            max_rows = int(min(max_rows, BATCH_BYTES / row_bytes + 1))
        threads = metadata.num_rows >= MIN_ROWS_FOR_THREADS
        for batch in parquet.iter_batches(max_rows, [group], columns, use_threads=threads):
            table, wanted = pa.table(batch), _in_range(batch, self._range, with_holdout=with_holdout)
            yield self._selected(table if wanted.true_count == len(table) else table.filter(wanted))

    def _selected(self, table: pa.Table) -> pa.Table:
        table = self._parts.added_to(table) if self._parts else table
        stored = table.column_names
        of_parts = [name for name in stored if name.startswith(PART_PREFIX) and "metrics" in self._columns]
        return table.select([name for name in (*self._columns, *of_parts) if name in stored])

    def _group_times(self) -> Iterator[tuple[float, float, int]]:
        """Yield the last time, the first time and the number of each row group."""
        position = [column.path for column in self._parquet.schema].index("time_ms")
        for group in range(self._parquet.num_row_groups):
            times = self._parquet.metadata.row_group(group).column(position).statistics
            yield (times.max, times.min, group) if times and times.has_min_max else (np.inf, -np.inf, group)


@contextmanager
def open_rows(location: Location, row_range: RowRange, columns: Sequence[str]) -> Iterator[RowFile]:
    """Open a file of a range's rows. Raise DataError if it is missing, or turns out to be damaged."""
    with open_parquet(location, f"Restore it, or exclude {row_range.span}.") as parquet:
        yield RowFile(parquet, row_range, columns)


def scan_file(
    location: Location,
    row_range: RowRange,
    columns: Sequence[str],
    *,
    with_holdout: bool = False,
    batch_rows: int = BATCH_ROWS,
) -> Iterator[pa.Table]:
    """Yield an empty batch, which carries the schema, and then the file's rows, the newest groups first."""
    with open_rows(location, row_range, columns) as file:
        yield file.empty_batch()
        for group in file.groups():
            yield from file.batches(group, batch_rows, with_holdout=with_holdout)


def _in_range(batch: pa.RecordBatch, row_range: RowRange, *, with_holdout: bool) -> pa.Array:
    """Mark the range's rows. An expression would start a query plan for each batch."""
    time, draw = batch["time_ms"], batch["sample_prob"]
    in_time = pc.and_(pc.greater_equal(time, to_ms(row_range.start)), pc.less(time, to_ms(row_range.end)))
    in_split = pc.and_(pc.greater(draw, row_range.above), pc.less_equal(draw, row_range.up_to))
    wanted = pc.and_(in_time, in_split)
    return wanted if with_holdout else pc.and_not(wanted, batch["holdout"])
