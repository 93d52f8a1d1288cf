"""Read joined rows in bounded memory.

`scan` streams some columns, and `scan_table` collects that stream. `read_rows` holds whole rows, or a sample
of them. `sample_newest` and `first_rows` are for callers that need only a few contexts.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.config.learner import MEMORY_MB
from banditflow.features.arrays import Floats
from banditflow.schema import CATALOGUE_VERSION
from banditflow.store.duplicates import IDENTITY_COLUMNS, LearnedUnits, find_duplicates
from banditflow.store.ledger.records import LOGS
from banditflow.store.rows import COLUMNS, COUNT, RowRange, Rows, row_files
from banditflow.store.sampling import RowSampler
from banditflow.store.scanning import BATCH_ROWS, scan_file
from banditflow.store.spill import SpillFile
from banditflow.store.store import StoreFiles

# The rows that a sample looks at, at least: enough row groups to cover a history, and to backtest a window.
SCANNED_OF_HISTORY, SCANNED_OF_WINDOW = 2_000_000, 400_000
# The measured memory of a row: a fixed part, factors for each byte of text, and bytes for an action's name.
ROW_BYTES, TEXT_FACTOR, DECODED_FACTOR, NAME_BYTES = 700, 2, 9, 64
HAS_UNIT = pc.field("unit_id").is_valid()


def scan(
    files: StoreFiles,
    ranges: Sequence[RowRange],
    columns: Sequence[str],
    *,
    with_holdout: bool = False,
    batch_rows: int = BATCH_ROWS,
) -> Iterator[pa.Table]:
    """Yield these columns of the ranges' rows in batches, without the columns that a file lacks.

    Each file starts with an empty batch, which carries the schema. Its newest row groups come next.
    """
    for row_range in ranges:
        for location in row_files(files.root, files.outputs.get(row_range.output)):
            yield from scan_file(
                location, row_range, columns, with_holdout=with_holdout, batch_rows=batch_rows
            )


def scan_table(
    files: StoreFiles,
    row_range: RowRange,
    columns: Sequence[str],
    where: pc.Expression | None = None,
    *,
    with_holdout: bool = False,
    max_rows: float = math.inf,
    max_bytes: float = math.inf,
) -> pa.Table:
    """Return the rows of a scan that match `where`. The scan stops at the batch that reaches a limit."""
    batches, rows, size = [], 0, 0
    for batch in scan(files, [row_range], columns, with_holdout=with_holdout):
        batches.append(batch if where is None else batch.filter(where))
        rows += len(batch)
        size += batch.nbytes
        if rows >= max_rows or size >= max_bytes:
            break
    return _concat(batches)


def read_rows(
    files: StoreFiles,
    ranges: Sequence[RowRange],
    limit: int,
    without: Sequence[RowRange] = (),
    *,
    without_units: LearnedUnits | None = None,
    skip_menus: bool = False,
    keep_rare: bool = False,
    memory_mb: int = MEMORY_MB,
    share: float = 0.5,
    action_bytes: int = 0,
    min_scanned: int = SCANNED_OF_HISTORY,
) -> Rows:
    """Return the ranges' rows, oldest first; or a sample, if they exceed `limit` or `share` of `memory_mb`.

    A sample favours recent windows, and with `keep_rare` also rare rewards and actions: see `Rows.counts`.
    Left out are holdout traffic, duplicates of a decision, decisions that another data set has in `without`,
    and the rows of the units in `without_units`.
    `skip_menus` leaves out a catalogue's long menus, for a learner that needs only the actions taken.
    `action_bytes` is the memory that the caller will spend on each action of each menu.
    """
    free_bytes, exceeded_memory = int(share * memory_mb * 2**20), False
    columns = [name for name in COLUMNS if not (skip_menus and name == "action_probs")]
    newest_first = sorted(ranges, key=lambda row_range: (row_range.end, row_range.dataset), reverse=True)
    sampler = RowSampler(files, newest_first, keep_rare=keep_rare, min_scanned=min_scanned)
    while True:  # until the rows fit
        spill, count, size = SpillFile(allowance=free_bytes // 20), 0, 0
        batches: dict[RowRange, list[pa.Table]] = {}
        for row_range, batch in sampler.batches(columns, limit):
            table = _spilled(_without_menus(batch) if skip_menus else batch, spill)
            batches.setdefault(row_range, []).append(table)
            count, size = count + len(table), size + _size_of(table, action_bytes)
            if size > free_bytes and count > 1:
                break
        else:
            break
        # The first rows may be narrower than the rest, so each further try leaves some room.
        limit, exceeded_memory = (
            max(int(count * free_bytes / size * (0.9 if exceeded_memory else 1)), 1),
            True,
        )
    tables = [(row_range.dataset, _concat(batches.pop(row_range))) for row_range in list(batches)]
    if without_units:
        tables = _without_learned_units(files, tables, without_units)
    count_of_new_units = sum(len(table) for _, table in tables)
    tables.sort(key=lambda pair: (pair[0] != LOGS, pair[0]))  # the first of two duplicates is kept
    table = _concat([table for _, table in tables])
    if without or len({dataset for dataset, _ in tables}) > 1:
        same_id = pc.field("event_id").isin(table["event_id"].unique())
        known = [
            (row_range.dataset, scan_table(files, row_range, IDENTITY_COLUMNS, same_id))
            for row_range in without
        ]
        has_parts = any(row_range.weights for row_range in (*ranges, *without))
        table = table.filter(~find_duplicates(tables, known, spill.text, has_parts=has_parts))
    table = _oldest_first(table)
    if COUNT in table.column_names and len(table):
        counts = table[COUNT].to_numpy()
        table = table.drop_columns(COUNT).append_column(COUNT, [counts / counts.min()])
    tables.clear()
    pa.default_memory_pool().release_unused()  # so that numpy can use that memory
    return Rows(
        table,
        files,
        repeated=count_of_new_units - len(table),
        spill=spill,
        exceeded_memory=exceeded_memory,
        of_learned_units=count - count_of_new_units,
    )


def sample_newest(
    files: StoreFiles, ranges: Sequence[RowRange], limit: int, memory_mb: int = MEMORY_MB
) -> Rows:
    """Return up to `limit` rows from all over the newest ranges that hold as many."""
    newest, total = list[RowRange](), 0.0
    for row_range in sorted(ranges, key=lambda row_range: row_range.end, reverse=True):
        if total < limit:
            newest.append(row_range)
            total += len(scan_table(files, row_range, ["time_ms"], max_rows=limit))
    return read_rows(files, newest, limit, memory_mb=memory_mb, share=0.2, min_scanned=SCANNED_OF_WINDOW)


def first_rows(files: StoreFiles, row_range: RowRange, limit: int) -> Rows:
    """Return up to `limit` adjacent rows of a range. This reads one batch, far less than a sample."""
    batches = scan(files, [row_range], COLUMNS, batch_rows=limit)
    empty = next(batches)
    return Rows(next(filter(len, batches), empty), files)


def _spilled(table: pa.Table, spill: SpillFile) -> pa.Table:
    """Move long observations to the spill file."""
    position = table.column_names.index("observation")
    return table.set_column(position, "observation", spill.put(table["observation"]))


def _size_of(table: pa.Table, action_bytes: int) -> int:
    """Return the memory that these rows will take."""

    def lengths(column: str) -> Floats:
        return np.asarray(pc.binary_length(table[column].cast(pa.string())).fill_null(0).to_numpy(), float)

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
    return int(sizes.sum())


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
    for row_range in learned.parts:
        if not len(new_units):
            break
        for batch in scan(files, [row_range], ["unit_id"]):
            learned_units = batch["unit_id"].cast(pa.string()).combine_chunks()
            new_units = new_units.filter(pc.invert(pc.is_in(new_units, learned_units)))
    is_new = ~HAS_UNIT | pc.field("unit_id").isin(new_units)
    return [
        (dataset, table.filter(is_new) if dataset in learned.datasets else table) for dataset, table in tables
    ]


def _concat(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _oldest_first(table: pa.Table) -> pa.Table:
    """Sort the rows by time."""
    order = pc.sort_indices(table, [("time_ms", "ascending"), ("event_id", "ascending")])
    for position, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.type == pa.string() and column.nbytes > 2**30:  # beyond 2 GB, `take` would overflow
            table = table.set_column(position, name, column.cast(pa.large_string()))
    return table.take(order)
