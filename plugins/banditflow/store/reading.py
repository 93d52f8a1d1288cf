"""Reads joined rows back, within a number of rows and of bytes."""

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
from banditflow.store.duplicates import IDENTITY, copies
from banditflow.store.lazy_rows import SpillFile
from banditflow.store.ledger.records import LOGS
from banditflow.store.row_files import opened, row_files
from banditflow.store.rows import COLUMNS, RowRange, Rows, metric_in
from banditflow.store.store import StoreFiles
from banditflow.store.units import VISIT, LearnedUnits
from banditflow.times import to_ms

ROWS_AT_ONCE, BYTES_AT_ONCE = 65_536, 8 * 2**20
GLANCED_ROWS, GLANCED_BYTES = 120_000, 64 * 2**20
# What a row comes to take, as measured: in all cases, and for each byte of text or action on its menu.
ROW_BYTES, TEXT_TIMES, DECODED_TIMES, NAME_BYTES = 700, 2, 9, 64
MIN_ROWS_FOR_THREADS = 20_000  # in a group; for fewer, threads cost more than they save
EXTREMES = 200  # at each end of a batch
_WEIGHT = "weight"


def read_rows(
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
    """The newest rows of these parts, oldest first: up to `limit`, and as many as fit a share of `memory_mb`.

    Holdout traffic is left out. So are further copies of one decision, and copies of those that another data
    set has in `without`, and rows of the units in `without_units`.
    `lean` is for a learner that needs only the actions taken: a catalogue's long menus are then left out.
    `action_bytes` is what the caller will spend on each action of each menu.
    """
    room = int(share * memory_mb * 2**20)
    shelf, held, crowded = SpillFile(room // 20), 0, False
    found: list[tuple[str, pa.Table]] = []
    for part in sorted(parts, key=lambda part: (part.end, part.dataset), reverse=True):
        if held < limit and not crowded:
            newest = _Newest(limit - held, room, partial(_weighed, shelf=shelf, action_bytes=action_bytes))
            wanted = [name for name in COLUMNS if not (lean and name == "action_probs")]
            for batch in _batches(files, part, wanted, since=newest.since):
                newest.add(_without_menus(batch) if lean else batch)
            table = newest.trimmed()
            held, room, crowded = held + len(table), room - newest.weight, newest.crowded
            found.append((part.dataset, table.drop_columns(_WEIGHT)))
    if without_units:
        found = _of_new_units(files, found, without_units)
    of_new_units = sum(len(table) for _, table in found)
    found.sort(key=lambda each: (each[0] != LOGS, each[0]))  # the first copy is kept
    table = pa.concat_tables([table for _, table in found], promote_options="permissive")
    if without or len({dataset for dataset, _ in found}) > 1:
        ids = table["event_id"].unique()
        known = [(part.dataset, _read_shared(files, part, ids)) for part in without]
        table = table.filter(~copies(found, known, shelf.text))
    table = _oldest_first(table)
    found.clear()
    pa.default_memory_pool().release_unused()  # which numpy could not use
    return Rows(table, files, of_new_units - table.num_rows, shelf, crowded, held - of_new_units)


def glance_at_rows(files: StoreFiles, part: RowRange, limit: int) -> Rows:
    """The newest rows of those that come first, at a cost that does not grow with the part."""
    seen, size = [], 0
    for batch in _batches(files, part, COLUMNS):
        seen.append(batch)
        size += batch.nbytes
        if sum(map(len, seen)) >= GLANCED_ROWS or size >= GLANCED_BYTES:
            break
    return Rows(_oldest_first(pa.concat_tables(seen, promote_options="permissive"), limit), files)


def first_rows(files: StoreFiles, part: RowRange, limit: int) -> Rows:
    """Some of a part's rows, without reading them all."""
    batches = _batches(files, part, COLUMNS, limit)
    none = next(batches)
    return Rows(next(filter(len, batches), none), files)


def sample_rows(files: StoreFiles, parts: Sequence[RowRange], limit: int, memory_mb: int = MEMORY_MB) -> Rows:
    """About `limit` rows from all over the newest parts. The end of a sorted batch would be no sample."""
    chosen, total = list[RowRange](), 0
    for part in sorted(parts, key=lambda part: part.end, reverse=True):
        if total < limit:
            chosen.append(part)
            total += len(read_rewards(files, [part]))
    share = min(limit / (total or 1), 1)
    thinned = [
        each.model_copy(update={"up_to": each.up_to - (1 - share) * (each.up_to - max(each.above, 0))})
        for each in chosen
    ]
    # Imported rows may all have one sample_prob.
    read = partial(read_rows, files, memory_mb=memory_mb, share=0.2)
    return read(thinned, 2 * limit) or read(chosen, limit)


def read_rewards(files: StoreFiles, parts: Sequence[RowRange]) -> Floats:
    rewards = [np.zeros(0)]
    for part in parts:
        rewards += [batch["reward"].to_numpy() for batch in _batches(files, part, ["reward"])]
    return np.concatenate(rewards)


def read_extremes(files: StoreFiles, parts: Sequence[RowRange], *, by_unit: bool) -> Floats:
    """The highest and lowest rewards of these parts, holdout traffic included.

    A decision that two data sets hold counts once. With `by_unit`, so does a unit's repeated reward.
    """
    rewards: set[tuple[str, float]] = set()
    for part in parts:
        for batch in _batches(files, part, ["event_id", "unit_id", "reward"], holdout=True):
            order = np.argsort(batch["reward"].to_numpy(), kind="stable")
            ends = batch.take(np.union1d(order[:EXTREMES], order[-EXTREMES:]))
            keys = pc.coalesce(ends["unit_id"], ends["event_id"]) if by_unit else ends["event_id"]
            rewards.update(zip(keys.to_pylist(), ends["reward"].to_pylist(), strict=True))
    return np.array([reward for _, reward in rewards], float)


def read_units(files: StoreFiles, part: RowRange) -> pa.Table:
    """The unit_id, holdout and reward of the rows that name a unit, holdout traffic included."""
    batches = _batches(files, part, ["time_ms", "unit_id", "holdout", "reward"], holdout=True)
    return pa.concat_tables(batch.filter(pc.field("unit_id").is_valid()) for batch in batches)


def read_visits(files: StoreFiles, part: RowRange, limit: int) -> pa.Table:
    """Who got which action, for the rows that name a unit among about the first `limit`."""
    batches, rows = [], 0
    for batch in _batches(files, part, VISIT):
        batches.append(batch.filter(pc.field("unit_id").is_valid()))
        if (rows := rows + len(batch)) >= limit:
            break
    return pa.concat_tables(batches, promote_options="permissive")


def read_holdout_metric(files: StoreFiles, part: RowRange, name: str) -> pa.Table:
    """The unit_id of each row in the holdout, and its value of a guardrail's metric as `metric`."""
    batches = _batches(files, part, ["unit_id", "holdout", "metrics"], holdout=True)
    rows = pa.concat_tables(batch.filter(pc.field("holdout")) for batch in batches)
    return pa.table({"unit_id": rows["unit_id"], "metric": metric_in(rows, name)})


def read_actions(files: StoreFiles, part: RowRange) -> Iterator[pa.Table]:
    """The action and reward of the rows outside the holdout, in batches."""
    return _batches(files, part, ["action", "reward"])


class _Newest:
    """Of the rows that it is given, it keeps the newest that fit."""

    def __init__(self, limit: int, room: int, weighed: Callable[[pa.Table], pa.Table]) -> None:
        self._limit, self._room, self._weighed = limit, room, weighed
        self._tables: list[pa.Table] = []
        self._rows = self._since = self.weight = 0
        self.crowded = False

    def since(self) -> int:
        """No earlier row would be kept."""
        return self._since

    def add(self, batch: pa.Table) -> None:
        self._tables.append(table := self._weighed(batch))
        self._rows, self.weight = self._rows + len(table), self.weight + _weight_of(table)
        if self._rows > 1.5 * self._limit or self.weight > 1.25 * self._room:
            self.trimmed()

    def trimmed(self) -> pa.Table:
        table = pa.concat_tables(self._tables, promote_options="permissive")
        if self._rows > self._limit or self.weight > self._room:
            weights = _oldest_first(table.select(["time_ms", "event_id", _WEIGHT]))[_WEIGHT].to_numpy()
            fitting = max(int(weights[::-1].cumsum().searchsorted(self._room, "right")), 1)
            table = _oldest_first(table, min(fitting, self._limit))
            self.crowded = fitting < min(self._rows, self._limit) or (self.crowded and fitting < self._limit)
            self._tables, self._rows, self.weight = [table], len(table), _weight_of(table)
            self._since = table["time_ms"][0].as_py()
        return table


def _weighed(table: pa.Table, shelf: SpillFile, action_bytes: int) -> pa.Table:
    def lengths(column: str) -> Floats:
        return np.asarray(pc.binary_length(table[column].cast(pa.string())).fill_null(0).to_numpy(), float)

    place = table.column_names.index("observation")
    table = table.set_column(place, "observation", shelf.put(table["observation"]))
    menus = table["actions"].cast(pa.string())
    actions = pc.count_substring(menus, '",').fill_null(0).to_numpy() + 1
    unshared = pc.count_distinct(menus).as_py() / (len(table) or 1)  # equal menus become one object
    weights = (
        ROW_BYTES
        + TEXT_TIMES * (lengths("observation") + lengths("actions"))
        + DECODED_TIMES * lengths("action_features")
        + actions * (action_bytes + NAME_BYTES * unshared + 16 * ("action_probs" in table.column_names))
    )
    return table.append_column(_WEIGHT, pa.array(weights.astype(np.int64)))


def _weight_of(table: pa.Table) -> int:
    return int(pc.sum(table[_WEIGHT]).as_py() or 0)


def _batches(
    files: StoreFiles,
    part: RowRange,
    columns: Sequence[str],
    size: int = ROWS_AT_ONCE,
    *,
    since: Callable[[], int] = int,
    holdout: bool = False,
) -> Iterator[pa.Table]:
    """The first is empty. A file's newest groups of rows come first, so that `since` can spare the others."""
    start, end = to_ms(part.start), to_ms(part.end)
    for file in row_files(files.root, files.outputs.get(part.output)):
        try:
            with opened(file) as parquet:
                empty = parquet.schema_arrow.empty_table()
                columns = [name for name in columns if name in empty.schema.names]
                read = [*{*columns, "time_ms", "sample_prob", "holdout"}]
                yield empty.select(columns)
                for last, first, group in sorted(_groups(parquet), reverse=True):
                    if last < max(start, since()) or first >= end:
                        continue
                    threads = parquet.metadata.row_group(group).num_rows >= MIN_ROWS_FOR_THREADS
                    fitting = _fitting(parquet, group, read, size)
                    for batch in parquet.iter_batches(fitting, [group], read, use_threads=threads):
                        wanted = _in_part(batch, part, max(start, since()), holdout=holdout)
                        yield pa.table(batch).select(columns).filter(wanted)
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise DataError(f"{file} cannot be read ({error}). Restore it, or exclude {part.span}.") from None


def _in_part(batch: pa.RecordBatch, part: RowRange, start: int, *, holdout: bool) -> pa.Array:
    """Mark the part's rows from `start` on. An expression would start a query plan for each batch."""
    time, draw = batch["time_ms"], batch["sample_prob"]
    in_time = pc.and_(pc.greater_equal(time, start), pc.less(time, to_ms(part.end)))
    wanted = pc.and_(in_time, pc.and_(pc.greater(draw, part.above), pc.less_equal(draw, part.up_to)))
    return wanted if holdout else pc.and_not(wanted, batch["holdout"])


def _groups(parquet: pq.ParquetFile) -> Iterator[tuple[float, float, int]]:
    """Each group of rows, after its last and first time."""
    column = [each.path for each in parquet.schema].index("time_ms")
    for group in range(parquet.num_row_groups):
        times = parquet.metadata.row_group(group).column(column).statistics
        yield (times.max, times.min, group) if times and times.has_min_max else (np.inf, -np.inf, group)


def _fitting(parquet: pq.ParquetFile, group: int, columns: list[str], size: int) -> int:
    """How many rows to read at once. Their stored size alone would hide a long text that many share."""
    about = parquet.metadata.row_group(group)
    if "observation" not in columns or about.num_rows < 1000:
        return size
    some = next(parquet.iter_batches(100, [group], columns, use_threads=False))
    return int(min(size, BYTES_AT_ONCE / max(about.total_byte_size / about.num_rows, some.nbytes / 100) + 1))


def _without_menus(table: pa.Table) -> pa.Table:
    if "catalogue_version" not in table.column_names:
        return table
    listed = pc.match_substring_regex(table["catalogue_version"], f"^{CATALOGUE_VERSION}$").fill_null(False)
    menus = table["actions"].cast(pa.string())
    kept = pc.if_else(pc.and_(listed, table["action_features"].is_null()), None, menus)
    # Rebuilt, since the values under nulls would stay in memory.
    compact = pa.array(kept.to_pylist(), pa.string()) if kept.null_count else table["actions"]
    return table.set_column(table.column_names.index("actions"), "actions", compact)


def _of_new_units(
    files: StoreFiles, tables: list[tuple[str, pa.Table]], learned: LearnedUnits
) -> list[tuple[str, pa.Table]]:
    """Without the rows of learned units, in the data sets where units keep one action."""
    named = [table["unit_id"].cast(pa.string()) for dataset, table in tables if dataset in learned.datasets]
    new = pa.chunked_array([chunk for units in named for chunk in units.chunks], pa.string()).unique()
    new = new.drop_null()
    for part in learned.parts:
        for batch in _batches(files, part, ["unit_id"]) if len(new) else ():
            new = new.filter(pc.invert(pc.is_in(new, batch["unit_id"].cast(pa.string()).combine_chunks())))
    is_new = pc.field("unit_id").is_null() | pc.field("unit_id").isin(new)
    return [
        (dataset, table.filter(is_new) if dataset in learned.datasets else table) for dataset, table in tables
    ]


def _read_shared(files: StoreFiles, part: RowRange, ids: pa.Array) -> pa.Table:
    """The rows that have one of these ids."""
    shared = pc.field("event_id").isin(ids)
    return pa.concat_tables(batch.filter(shared) for batch in _batches(files, part, IDENTITY))


def _oldest_first(table: pa.Table, newest: int | None = None) -> pa.Table:
    order = pc.sort_indices(table, [("time_ms", "ascending"), ("event_id", "ascending")])
    for place, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.type == pa.string() and column.nbytes > 2**30:  # beyond 2 GB, `take` would overflow
            table = table.set_column(place, name, column.cast(pa.large_string()))
    return table.take(order[-newest:] if newest else order)
