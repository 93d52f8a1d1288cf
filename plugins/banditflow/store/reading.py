"""Read joined rows in bounded memory: `scan` streams columns, and the other readers are built on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.config.learner import MEMORY_MB
from banditflow.errors import DataError
from banditflow.features.arrays import Floats
from banditflow.schema import CATALOGUE_VERSION
from banditflow.store.duplicates import IDENTITY_COLUMNS, LearnedUnits, find_duplicates
from banditflow.store.ledger.records import LOGS
from banditflow.store.rows import COLUMNS, RowRange, Rows, SpillFile, opened, row_files
from banditflow.store.store import StoreFiles
from banditflow.times import to_ms

BATCH_ROWS, BATCH_BYTES = 65_536, 8 * 2**20
PREVIEW_ROWS, PREVIEW_BYTES = 120_000, 64 * 2**20
# The measured memory of a row: a fixed part, factors for each byte of text, and bytes for an action's name.
ROW_BYTES, TEXT_FACTOR, DECODED_FACTOR, NAME_BYTES = 700, 2, 9, 64
MIN_ROWS_FOR_THREADS = 20_000  # in a row group; for fewer, threads cost more than they save
HAS_UNIT = pc.field("unit_id").is_valid()
_BYTES = "estimated_bytes"  # a working column


def scan(
    files: StoreFiles,
    parts: Sequence[RowRange],
    columns: Sequence[str],
    *,
    with_holdout: bool = False,
    batch_rows: int = BATCH_ROWS,
    since_ms: Callable[[], int] = lambda: 0,
) -> Iterator[pa.Table]:
    """Yield these columns of the parts' rows in batches, without the columns that a file lacks.

    Each file starts with an empty batch, which carries the schema. Its newest row groups come next, so a
    caller that wants only recent rows can skip the others by raising the time that `since_ms` returns.
    """
    for part in parts:
        start, end = to_ms(part.start), to_ms(part.end)
        for file in row_files(files.root, files.outputs.get(part.output)):
            try:
                with opened(file) as parquet:
                    empty = parquet.schema_arrow.empty_table()
                    present = [name for name in columns if name in empty.column_names]
                    to_read = list({*present, "time_ms", "sample_prob", "holdout"})
                    yield empty.select(present)
                    for last, first, group in sorted(_row_groups(parquet), reverse=True):
                        if last >= max(start, since_ms()) and first < end:
                            for batch in _batches(parquet, group, to_read, batch_rows):
                                wanted = _in_part(batch, part, since_ms(), with_holdout=with_holdout)
                                yield pa.table(batch).select(present).filter(wanted)
            except (FileNotFoundError, pa.ArrowInvalid) as error:
                message = f"{file} cannot be read ({error}). Restore it, or exclude {part.span}."
                raise DataError(message) from None


def scan_table(
    files: StoreFiles,
    part: RowRange,
    columns: Sequence[str],
    where: pc.Expression | None = None,
    *,
    with_holdout: bool = False,
    max_rows: float = math.inf,
    max_bytes: float = math.inf,
) -> pa.Table:
    """Return the rows of a scan that match `where`. The scan stops at the batch that reaches a limit."""
    batches, rows, size = [], 0, 0
    for batch in scan(files, [part], columns, with_holdout=with_holdout):
        batches.append(batch if where is None else batch.filter(where))
        rows += len(batch)
        size += batch.nbytes
        if rows >= max_rows or size >= max_bytes:
            break
    return _concat(batches)


def newest_rows(
    files: StoreFiles,
    parts: Sequence[RowRange],
    limit: int,
    without: Sequence[RowRange] = (),
    *,
    without_units: LearnedUnits | None = None,
    lean: bool = False,
    memory_mb: int = MEMORY_MB,
    share: float = 0.5,
    action_bytes: int = 0,
) -> Rows:
    """Return the parts' newest rows, oldest first: up to `limit`, and as many as fit `share` of `memory_mb`.

    Left out are holdout traffic, duplicates of a decision, decisions that another data set has in `without`,
    and the rows of the units in `without_units`.
    `lean` leaves out a catalogue's long menus, for a learner that needs only the actions taken.
    `action_bytes` is the memory that the caller will spend on each action of each menu.
    """
    free_bytes = int(share * memory_mb * 2**20)
    spill = SpillFile(allowance=free_bytes // 20)
    count, crowded_out = 0, False
    columns = [name for name in COLUMNS if not (lean and name == "action_probs")]
    tables: list[tuple[str, pa.Table]] = []
    for part in sorted(parts, key=lambda part: (part.end, part.dataset), reverse=True):
        if count >= limit or crowded_out:
            break
        newest = _NewestRows(limit - count, free_bytes)
        for batch in scan(files, [part], columns, since_ms=newest.since_ms):
            newest.add(_with_sizes(_without_menus(batch) if lean else batch, spill, action_bytes))
        table = newest.trim()
        count += len(table)
        free_bytes -= newest.size
        crowded_out = newest.crowded_out
        tables.append((part.dataset, table.drop_columns(_BYTES)))
    if without_units:
        tables = _without_learned_units(files, tables, without_units)
    count_of_new_units = sum(len(table) for _, table in tables)
    tables.sort(key=lambda pair: (pair[0] != LOGS, pair[0]))  # the first of two duplicates is kept
    table = _concat([table for _, table in tables])
    if without or len({dataset for dataset, _ in tables}) > 1:
        same_id = pc.field("event_id").isin(table["event_id"].unique())
        known = [(part.dataset, scan_table(files, part, IDENTITY_COLUMNS, same_id)) for part in without]
        table = table.filter(~find_duplicates(tables, known, spill.text))
    table = _oldest_first(table)
    tables.clear()
    pa.default_memory_pool().release_unused()  # so that numpy can use that memory
    return Rows(
        table,
        files,
        repeated=count_of_new_units - len(table),
        spill=spill,
        crowded_out=crowded_out,
        of_learned_units=count - count_of_new_units,
    )


def sample_rows(files: StoreFiles, parts: Sequence[RowRange], limit: int, memory_mb: int = MEMORY_MB) -> Rows:
    """Return about `limit` rows from all over the newest parts, chosen by their sample_prob."""
    newest, total = list[RowRange](), 0
    for part in sorted(parts, key=lambda part: part.end, reverse=True):
        if total < limit:
            newest.append(part)
            total += sum(map(len, scan(files, [part], ["time_ms"])))
    share = min(limit / (total or 1), 1)
    thinned = [  # each keeps the lowest `share` of its range of sample_prob
        part.model_copy(update={"up_to": part.up_to - (1 - share) * (part.up_to - max(part.above, 0))})
        for part in newest
    ]
    read = partial(newest_rows, files, memory_mb=memory_mb, share=0.2)
    # Thinning may leave nothing, since imported rows may all have one sample_prob.
    return read(thinned, 2 * limit) or read(newest, limit)


def first_rows(files: StoreFiles, part: RowRange, limit: int) -> Rows:
    """Return up to `limit` rows of a part, from the first batch that has any."""
    batches = scan(files, [part], COLUMNS, batch_rows=limit)
    empty = next(batches)
    return Rows(next(filter(len, batches), empty), files)


def preview_rows(files: StoreFiles, part: RowRange, limit: int) -> Rows:
    """Return the newest `limit` rows of a part's first batches, so a large part costs no more."""
    table = scan_table(files, part, COLUMNS, max_rows=PREVIEW_ROWS, max_bytes=PREVIEW_BYTES)
    return Rows(_oldest_first(table, newest=limit), files)


class _NewestRows:
    """Collects batches, and keeps the newest rows that fit a number of rows and of bytes."""

    def __init__(self, max_rows: int, max_bytes: int) -> None:
        self._max_rows, self._max_bytes = max_rows, max_bytes
        self._tables: list[pa.Table] = []
        self._rows = self._since_ms = self.size = 0
        self.crowded_out = False  # whether rows were dropped for lack of memory

    def since_ms(self) -> int:
        """Return the time before which no row would be kept."""
        return self._since_ms

    def add(self, batch: pa.Table) -> None:
        self._tables.append(batch)
        self._rows += len(batch)
        self.size += _size_of(batch)
        if self._rows > 1.5 * self._max_rows or self.size > 1.25 * self._max_bytes:
            self.trim()

    def trim(self) -> pa.Table:
        """Drop the oldest rows until the others fit, and return those others."""
        table = _concat(self._tables)
        if self._rows > self._max_rows or self.size > self._max_bytes:
            sizes = _oldest_first(table.select(["time_ms", "event_id", _BYTES]))[_BYTES].to_numpy()
            fitting = max(int(sizes[::-1].cumsum().searchsorted(self._max_bytes, "right")), 1)
            table = _oldest_first(table, newest=min(fitting, self._max_rows))
            self.crowded_out = fitting < self._max_rows and (self.crowded_out or fitting < self._rows)
            self._tables, self._rows, self.size = [table], len(table), _size_of(table)
            self._since_ms = table["time_ms"][0].as_py()
        return table


def _with_sizes(table: pa.Table, spill: SpillFile, action_bytes: int) -> pa.Table:
    """Move long observations to the spill file, and add a column with the memory that each row will take."""

    def lengths(column: str) -> Floats:
        return np.asarray(pc.binary_length(table[column].cast(pa.string())).fill_null(0).to_numpy(), float)

    position = table.column_names.index("observation")
    table = table.set_column(position, "observation", spill.put(table["observation"]))
    menus = table["actions"].cast(pa.string())
    menu_sizes = pc.count_substring(menus, '",').fill_null(0).to_numpy() + 1  # without parsing the JSON
    distinct_share = pc.count_distinct(menus).as_py() / (len(table) or 1)  # equal menus become one object
    probability_bytes = 16 if "action_probs" in table.column_names else 0
    sizes = (
        ROW_BYTES
        + TEXT_FACTOR * (lengths("observation") + lengths("actions"))
        + DECODED_FACTOR * lengths("action_features")
        + menu_sizes * (action_bytes + NAME_BYTES * distinct_share + probability_bytes)
    )
    return table.append_column(_BYTES, pa.array(sizes.astype(np.int64)))


def _size_of(table: pa.Table) -> int:
    return int(pc.sum(table[_BYTES]).as_py() or 0)


def _in_part(batch: pa.RecordBatch, part: RowRange, since_ms: int, *, with_holdout: bool) -> pa.Array:
    """Mark the part's rows from `since_ms` on. An expression would start a query plan for each batch."""
    time, draw, start = batch["time_ms"], batch["sample_prob"], max(to_ms(part.start), since_ms)
    in_time = pc.and_(pc.greater_equal(time, start), pc.less(time, to_ms(part.end)))
    wanted = pc.and_(in_time, pc.and_(pc.greater(draw, part.above), pc.less_equal(draw, part.up_to)))
    return wanted if with_holdout else pc.and_not(wanted, batch["holdout"])


def _row_groups(parquet: pq.ParquetFile) -> Iterator[tuple[float, float, int]]:
    """Yield the last time, the first time and the number of each row group."""
    position = [column.path for column in parquet.schema].index("time_ms")
    for group in range(parquet.num_row_groups):
        times = parquet.metadata.row_group(group).column(position).statistics
        yield (times.max, times.min, group) if times and times.has_min_max else (np.inf, -np.inf, group)


def _batches(parquet: pq.ParquetFile, group: int, columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    """Read a row group in batches of at most this many rows, and about BATCH_BYTES."""
    metadata = parquet.metadata.row_group(group)
    if "observation" in columns and metadata.num_rows >= 1000:
        # Also measure a decoded sample, since the stored size hides a long text that many rows share.
        sample = next(parquet.iter_batches(100, [group], columns, use_threads=False))
        row_bytes = max(metadata.total_byte_size / metadata.num_rows, sample.nbytes / 100)
        rows = int(min(rows, BATCH_BYTES / row_bytes + 1))
    threads = metadata.num_rows >= MIN_ROWS_FOR_THREADS
    yield from parquet.iter_batches(rows, [group], columns, use_threads=threads)


def _without_menus(table: pa.Table) -> pa.Table:
    """Blank the menus of the rows whose action features come from a catalogue alone."""
    if "catalogue_version" not in table.column_names:
        return table
    has_catalogue = pc.match_substring_regex(table["catalogue_version"], f"^{CATALOGUE_VERSION}$").fill_null(
        False
    )
    blank = pc.and_(has_catalogue, table["action_features"].is_null())
    menus = pc.if_else(blank, None, table["actions"].cast(pa.string()))
    # The column is rebuilt, since the values under nulls would stay in memory.
    compact = pa.array(menus.to_pylist(), pa.string()) if menus.null_count else table["actions"]
    return table.set_column(table.column_names.index("actions"), "actions", compact)


def _without_learned_units(
    files: StoreFiles, tables: list[tuple[str, pa.Table]], learned: LearnedUnits
) -> list[tuple[str, pa.Table]]:
    """Drop the rows of learned units from the data sets in which units keep one action."""
    columns = [table["unit_id"].cast(pa.string()) for dataset, table in tables if dataset in learned.datasets]
    chunks = [chunk for column in columns for chunk in column.chunks]
    new_units = pa.chunked_array(chunks, pa.string()).unique().drop_null()
    for part in learned.parts:
        if not len(new_units):
            break
        for batch in scan(files, [part], ["unit_id"]):
            learned_units = batch["unit_id"].cast(pa.string()).combine_chunks()
            new_units = new_units.filter(pc.invert(pc.is_in(new_units, learned_units)))
    is_new = ~HAS_UNIT | pc.field("unit_id").isin(new_units)
    return [
        (dataset, table.filter(is_new) if dataset in learned.datasets else table) for dataset, table in tables
    ]


def _concat(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _oldest_first(table: pa.Table, newest: int | None = None) -> pa.Table:
    """Sort the rows by time. With `newest`, keep only that many of the last."""
    order = pc.sort_indices(table, [("time_ms", "ascending"), ("event_id", "ascending")])
    for position, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.type == pa.string() and column.nbytes > 2**30:  # beyond 2 GB, `take` would overflow
            table = table.set_column(position, name, column.cast(pa.large_string()))
    return table.take(order[-newest:] if newest else order)
