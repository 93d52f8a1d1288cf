"""Offer log files to DuckDB as a table of raw lines, so that each line can be accounted for."""

import codecs
import gzip
import io
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.config.logs import LogFormat
from banditflow.errors import DataError
from banditflow.logs.from_tables import is_table, starts_like_table, table_lines
from banditflow.logs.line_fields import FAULT
from banditflow.schema import MAX_LINE_BYTES, Role
from banditflow.storage.batching import batched_by_size
from banditflow.storage.compression import GZIP_ERRORS, decompressed
from banditflow.storage.duckdb_engine import Connection
from banditflow.storage.location import Location
from banditflow.tables.files import DamagedFileError
from banditflow.tables.raw_chunks import LineError

BLOCK_BYTES = 2 * 2**20
SMALL_BYTES = 8 * 2**20  # a file up to this size is read in one request
_BATCH_OVERHEAD_BYTES = 1000
_NO_LIMIT = 2**62
_DAMAGED = "is cut off or damaged"
_SCHEMA = pa.schema(
    [("file", pa.int32()), ("line", pa.int64()), ("in_rewards", pa.bool_()), ("raw", pa.binary())]
)
_MACROS = """
CREATE MACRO IF NOT EXISTS regexp_like(text, pattern) AS regexp_matches(text, pattern);
-- Check validity first: with `try`, one bad line would have 2,048 lines transformed one by one.
CREATE MACRO IF NOT EXISTS fields_of(text, fields) AS
    json_transform(CASE WHEN json_valid(text) THEN text END, fields);
-- A line's `type` counts first, then its location. Rewards may also lie among the decisions.
CREATE MACRO IF NOT EXISTS is_reward(j, in_rewards, raw) AS CASE
    WHEN j.type IN ('rewards', 'reward') THEN true
    WHEN j.type = 'actions' THEN false
    WHEN in_rewards OR (j.reward IS NULL AND j.shown IS NULL) THEN in_rewards
    ELSE j.action IS NULL OR NOT regexp_matches(try(decode(raw)), '"(observation|action_prob)"') END;
"""


class LogSource(NamedTuple):
    """A log file to be read."""

    location: Location
    size: int  # when it was listed
    role: Role
    quotable: bool  # it lies in a place that the experiment names, so its text may be kept and shown


class _UnreadError(Exception):
    """The rest of a file cannot be read, so the number of its lines is unknown."""


@contextmanager
def log_lines(
    connection: Connection, files: Mapping[int, LogSource], log_format: LogFormat
) -> Iterator[dict[int, str]]:
    """Register the table `log_lines`, for one scan.

    Yield a dictionary that the scan fills: by file number, why a file was not read to its end.
    """
    faults: list[OSError | DataError] = []
    unread: dict[int, str] = {}

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for number, file in files.items():
                last_line = 0
                try:
                    for line_numbers, lines in _numbered_lines(file, log_format):
                        last_line = line_numbers[-1]
                        yield _batch(number, file.role, line_numbers, lines)
                except _UnreadError as reason:
                    unread[number] = str(reason)
                    fault_line = json.dumps({FAULT: f"the file {reason}"}).encode()
                    yield _batch(number, file.role, np.array([last_line + 1]), pa.array([fault_line]))
        except (OSError, DataError) as fault:  # raise it after the scan: DuckDB would keep only its text
            faults.append(fault)

    _register(connection, pa.RecordBatchReader.from_batches(_SCHEMA, _merged(batches())))
    yield unread
    if faults:
        raise faults[0]


def register_lines(connection: Connection, lines: Sequence[bytes]) -> None:
    """Register decision lines from memory as the table `log_lines`."""
    batch = _batch(0, "decisions", np.arange(len(lines)), pa.array(lines, pa.binary()))
    _register(connection, pa.Table.from_batches([batch]))


def _register(connection: Connection, lines: pa.Table | pa.RecordBatchReader) -> None:
    """Register the table `log_lines`, with the macros that queries on it use."""
    connection.execute(_MACROS)
    connection.register("log_lines", lines)


def _merged(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Merge small batches: each costs DuckDB as much as 200 lines, and a file may hold only a few."""
    for group in batched_by_size(batches, _size_with_overhead, BLOCK_BYTES):
        yield pa.concat_batches(group) if len(group) > 1 else group[0]


def _size_with_overhead(batch: pa.RecordBatch) -> int:
    return int(batch.get_total_buffer_size()) + _BATCH_OVERHEAD_BYTES


def _batch(file_number: int, role: Role, line_numbers: np.ndarray, lines: pa.Array) -> pa.RecordBatch:
    files, in_rewards = np.full(len(lines), file_number, np.int32), np.full(len(lines), role == "rewards")
    return pa.record_batch([files, line_numbers, in_rewards, lines], schema=_SCHEMA)


def _numbered_lines(file: LogSource, log_format: LogFormat) -> Iterator[tuple[np.ndarray, pa.Array]]:
    blocks, named_as_table = _blocks(file), is_table(file.location.name)
    start = [] if named_as_table else list(islice(blocks, 1))
    if named_as_table or (start and starts_like_table(start[0], file.location, file.role, log_format)):
        blocks.close()
        yield from _checked_table_lines(file, log_format)
        return
    first_line = 1
    for block in chain(start, blocks):
        offsets = np.array([0, len(block) - block.endswith(b"\n")], np.int32)
        zero_copy = pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(block)])
        lines = pc.split_pattern(zero_copy, b"\n").values
        yield np.arange(first_line, first_line + len(lines)), lines
        first_line += len(lines)


def _checked_table_lines(file: LogSource, log_format: LogFormat) -> Iterator[tuple[np.ndarray, pa.Array]]:
    with _opened(file):  # for its check of the size
        pass
    try:
        yield from table_lines(file.location, file.role, log_format)
    except DamagedFileError:
        raise _UnreadError(_DAMAGED) from None
    except DataError as error:
        if file.quotable:
            raise
        line = f", line {error.line}" if isinstance(error, LineError) else ""
        raise DataError(
            f"{file.location}{line} cannot be read as a table with the columns event_id "
            "and reward. To see why, name its place in logs.rewards: no text is shown from any other."
        ) from None


@contextmanager
def _opened(source: LogSource) -> Iterator[IO[bytes]]:
    """Open a log file. Raise if it has gone or shrunk, since a join's id hashes the files as listed."""
    location, advice = source.location, "Join again, or clear the task, so that the logs are listed afresh."
    try:
        is_small = source.size <= SMALL_BYTES
        # A bucket's file object has no `readline` with a limit.
        file = io.BytesIO(location.read_existing()) if is_small else io.BufferedReader(location.open())  # type: ignore[type-var]
    except FileNotFoundError:
        raise DataError(f"{location} has gone since it was listed. {advice}") from None
    with file:
        # Confirm with a new listing: a bucket may unpack gzip as it is read, which can shorten a small file.
        if file.seek(0, io.SEEK_END) < source.size and location.entries()[0].size != source.size:
            raise DataError(f"{location} has shrunk since it was listed. {advice}")
        file.seek(0)
        yield file


def _blocks(source: LogSource) -> Generator[bytes, None, None]:
    """Yield blocks of whole lines. What a plain local file gained since it was listed is left out.

    A bucket's object is read to its end: one with `Content-Encoding: gzip` holds more than its listed size.
    """
    with _opened(source) as file:
        if not isinstance(content := decompressed(file), gzip.GzipFile):
            yield from _line_blocks(file, source.size if source.location.is_local else _NO_LIMIT)
            return
        unpacked = _TolerantGzipReader(content)
        yield from _line_blocks(io.BufferedReader(unpacked), _NO_LIMIT)
        if unpacked.damaged:
            raise _UnreadError(_DAMAGED)


class _TolerantGzipReader(io.RawIOBase):
    """Reads a gzip file up to any damage, in small steps, since a failed read loses what it had unpacked."""

    def __init__(self, packed: gzip.GzipFile) -> None:
        self._packed, self.damaged = packed, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.damaged else self._packed.readinto1(memoryview(buffer)[: 2**16])
        except GZIP_ERRORS:
            self.damaged = True
            return 0


def _line_blocks(file: IO[bytes], remaining: int) -> Iterator[bytes]:
    while block := file.read(min(BLOCK_BYTES, remaining)):
        remaining -= len(block)
        tail = b"" if block.endswith(b"\n") else file.readline(min(MAX_LINE_BYTES + 1, remaining))
        remaining -= len(tail)
        yield (block + tail).removeprefix(codecs.BOM_UTF8)
        while len(tail) > MAX_LINE_BYTES and not tail.endswith(b"\n"):  # skip the rest of an endless line
            tail = file.readline(min(MAX_LINE_BYTES + 1, remaining))
            remaining -= len(tail)
