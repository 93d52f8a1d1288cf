"""Stream the joined rows of some ranges in batches: all of them, or a sample. See also reading.py."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.store import sampling
from banditflow.store.ledger.records import LOGS
from banditflow.store.reward_parts import PART_PREFIX, RewardParts
from banditflow.store.rows import RowRange, opened, row_files
from banditflow.store.sampling import DRAW, GROUP_CHANCE, PRIORITY_COLUMNS, Priorities, Rarity
from banditflow.store.store import StoreFiles
from banditflow.times import to_ms

BATCH_ROWS, BATCH_BYTES = 65_536, 8 * 2**20
MIN_ROWS_FOR_THREADS = 20_000  # in a row group; for fewer, threads cost more than they save
SCANNED_PER_KEPT = 8  # rows that a sample may look at, for each that it keeps


class RowFile(NamedTuple):
    """One file of a range's rows, and how much of it is read."""

    part: RowRange
    location: Location
    chance: float | None = None  # that a sample had of opening it; None outside a sample
    share: float = 1  # of its row groups
    favour: float = 1  # of its rows, for their age


def scan_file(
    file: RowFile, columns: Sequence[str], *, with_holdout: bool = False, batch_rows: int = BATCH_ROWS
) -> Iterator[pa.Table]:
    """Yield an empty batch, which carries the schema, and then the file's rows, the newest groups first.

    The rewards include the parts that the range names. With the column `metrics`, each part has a column too.
    """
    part, parts = file.part, RewardParts(dict(file.part.weights) if "reward" in columns else {})

    def selected(table: pa.Table) -> pa.Table:
        table = parts.added_to(table) if parts else table
        of_parts = [
            name for name in table.column_names if name.startswith(PART_PREFIX) and "metrics" in columns
        ]
        return table.select(
            [name for name in (*columns, *of_parts, GROUP_CHANCE, DRAW) if name in table.schema.names]
        )

    try:
        with opened(file.location) as parquet:
            needed = {*columns, *parts.columns, "time_ms", "sample_prob", "holdout"}
            to_read = [name for name in parquet.schema_arrow.names if name in needed]
            yield selected(parquet.schema_arrow.empty_table().select(to_read))
            for group, chance, draws in _chosen_groups(file, parquet):
                for batch in _batches(parquet, group, to_read, batch_rows):
                    table = pa.table(batch)
                    if draws:
                        table = table.append_column(GROUP_CHANCE, [np.full(len(table), chance)])
                        table = table.append_column(DRAW, [draws.random(len(table))])
                    wanted = _in_part(batch, part, with_holdout=with_holdout)
                    yield selected(table if wanted.true_count == len(table) else table.filter(wanted))
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
        message = f"{file.location} cannot be read ({cause}). Restore it, or exclude {part.span}."
        raise DataError(message) from None


class Sampler:
    """Reads all rows of some ranges, or a sample with weights if they are more than a limit."""

    def __init__(
        self, files: StoreFiles, parts: Sequence[RowRange], *, keep_rare: bool, min_scanned: int
    ) -> None:
        """`keep_rare` favours rare rewards and actions. At least `min_scanned` rows are looked at."""
        self._keep_rare, self._min_scanned = keep_rare, min_scanned
        self._files: list[RowFile] = []
        self._rarities: dict[RowRange, Rarity] = {}
        ends, rows = sorted({to_ms(part.end) for part in parts if part.dataset == LOGS}), []
        ages = len(ends) - np.searchsorted(ends, [to_ms(part.end) for part in parts], "right")
        for part, favour in zip(parts, sampling.recency(ages), strict=True):
            manifest = files.outputs.get(part.output)
            locations = row_files(files.root, manifest)
            self._files += [RowFile(part, location, favour=favour) for location in locations]
            rows += [max(manifest.result["rows"], 1) / len(locations) for _ in locations]
        self._rows = np.array(rows)

    def batches(self, columns: Sequence[str], limit: int) -> Iterator[tuple[RowRange, pa.Table]]:
        """Yield up to `limit` rows in batches. The same ranges and limit always give the same rows."""
        files = self._chosen_files(limit) if self._rows.sum() > limit else []
        keys = (
            self._priorities(file, batch).keys
            for file in files
            for batch in scan_file(file, PRIORITY_COLUMNS)
            if len(batch)
        )
        threshold = sampling.threshold_for(limit, keys)
        if threshold == np.inf and all(file.share == file.chance == 1 for file in files):
            yield from ((file.part, batch) for file in self._files for batch in scan_file(file, columns))
            return
        for file in files:
            batches = scan_file(file, columns)
            yield file.part, next(batches)  # the schema
            for batch in filter(len, batches):
                yield file.part, self._priorities(file, batch).kept(threshold)

    def _chosen_files(self, limit: int) -> list[RowFile]:
        """Choose the files to open. One that is due less than a row group is opened only by chance."""
        in_split = np.array([file.part.up_to - max(file.part.above, 0) for file in self._files])
        enough = 1.5 * limit / np.average(in_split, weights=self._rows)  # so that the limit is reached
        # With less than two row groups to spend, it could happen that no file is opened.
        budget = max(SCANNED_PER_KEPT * limit, self._min_scanned, enough, 2 * sampling.GROUP_ROWS)
        due = sampling.shares_within(budget, self._rows, np.array([file.favour for file in self._files]))
        shares = np.clip(sampling.GROUP_ROWS / self._rows, due, 1)
        is_opened = sampling.systematic(due / shares, _generator(self._files[-1].part.output).random())
        return [
            file._replace(chance=chance, share=share)
            for file, chance, share, opens in zip(self._files, due / shares, shares, is_opened, strict=True)
            if opens
        ]

    def _priorities(self, file: RowFile, batch: pa.Table) -> Priorities:
        if self._keep_rare and file.part not in self._rarities:
            self._rarities[file.part] = Rarity.of(batch)
        return Priorities.of(batch, file.favour, self._rarities.get(file.part))


def _chosen_groups(
    file: RowFile, parquet: pq.ParquetFile
) -> Iterator[tuple[int, float, np.random.Generator | None]]:
    """Yield each row group to read, the newest first, with its chance, and in a sample its random numbers."""
    start, end = to_ms(file.part.start), to_ms(file.part.end)
    groups = [
        group
        for last, first, group in sorted(_row_groups(parquet), reverse=True)
        if last >= start and first < end
    ]
    if file.chance is None or not groups:
        yield from ((group, 1, None) for group in groups)
        return
    share, name = max(file.share, 1 / len(groups)), f"{file.part.output}/{file.location.name}"
    is_read = sampling.systematic(np.full(len(groups), share), _generator(name).random())
    for group in np.array(groups)[is_read].tolist():
        yield group, file.chance * share, _generator(f"{name}/{group}")


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _in_part(batch: pa.RecordBatch, part: RowRange, *, with_holdout: bool) -> pa.Array:
    """Mark the part's rows. An expression would start a query plan for each batch."""
    time, draw = batch["time_ms"], batch["sample_prob"]
    in_time = pc.and_(pc.greater_equal(time, to_ms(part.start)), pc.less(time, to_ms(part.end)))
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
