"""Log files as a SQL table of lines, so that each line can be accounted for."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import IO

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.errors import DataError
from banditflow.settings import Tables
from banditflow.store.location import Location
from banditflow.store.records import Role
from banditflow.store.tables.as_logs import is_table, table_lines

MAX_LINE_BYTES = 4 * 2**20
BLOCK_BYTES = 8 * 2**20
_SCHEMA = pa.schema(
    [("file", pa.int32()), ("line", pa.int64()), ("in_rewards", pa.bool_()), ("raw", pa.binary())]
)

_MACROS = """
CREATE MACRO plausible(ms) AS CASE WHEN ms BETWEEN 0 AND 1e14 THEN round(ms)::BIGINT END;
-- A cast that fails is slow, and DuckDB may work out both sides of a coalesce, so each gets its own text.
CREATE MACRO seconds(text) AS try_cast(CASE WHEN NOT contains(text, ':') THEN text END AS DOUBLE);
CREATE MACRO time_ms(text) AS plausible(coalesce(
    seconds(text) * 1000,
    epoch_ms(try_cast(upper(CASE WHEN seconds(text) IS NULL THEN text END) AS TIMESTAMPTZ))));
-- A line's own `type` counts first, then its location. Rewards may also lie among the decisions.
CREATE MACRO is_reward(j, in_rewards) AS CASE
    WHEN j.type IN ('rewards', 'reward') THEN true
    WHEN j.type = 'actions' THEN false
    ELSE in_rewards OR (j.action IS NULL AND (j.reward IS NOT NULL OR j.shown IS NOT NULL)) END;
"""


@contextmanager
def database(memory_mb: int = 1024) -> Iterator[duckdb.DuckDBPyConnection]:
    """A scratch DuckDB that spills to disk beyond `memory_mb`, and never downloads anything."""
    with TemporaryDirectory(prefix="banditflow-") as spill:
        options: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": f"{memory_mb}MB",
            "temp_directory": spill,
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=options) as connection:
            connection.execute(f"SET TimeZone = 'UTC'; SET enable_progress_bar = false; {_MACROS}")
            yield connection


@contextmanager
def log_lines(
    connection: duckdb.DuckDBPyConnection, files: Sequence[tuple[Location, int, Role]], tables: Tables
) -> Iterator[None]:
    """Offer the table `log_lines` for one scan. Each file comes with its size when it was listed."""
    faults: list[OSError | DataError] = []

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for number, (location, size, role) in enumerate(files):
                for places, lines in _numbered_lines(location, size, role, tables):
                    whose = np.full(len(lines), number, np.int32), np.full(len(lines), role == "rewards")
                    yield pa.record_batch([whose[0], places, whose[1], lines], schema=_SCHEMA)
        except (OSError, DataError) as fault:  # DuckDB would pass on its text alone
            faults.append(fault)

    connection.register("log_lines", pa.RecordBatchReader.from_batches(_SCHEMA, batches()))
    yield
    if faults:
        raise faults[0]


def _numbered_lines(
    location: Location, size: int, role: Role, tables: Tables
) -> Iterator[tuple[np.ndarray, pa.Array]]:
    if is_table(location.name):
        for batch in table_lines(location, role, tables):
            places, texts = zip(*batch, strict=True)
            yield np.array(places), pa.array(texts, pa.binary())
        return
    first = 1
    for block in _blocks(location, size):
        bounds = np.array([0, len(block) - block.endswith(b"\n")], np.int32)
        uncopied = pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(bounds), pa.py_buffer(block)])
        lines = pc.split_pattern(uncopied, b"\n").values
        yield np.arange(first, first + len(lines)), lines
        first += len(lines)


def _blocks(location: Location, size: int) -> Iterator[bytes]:
    """Whole lines. Bytes that a plain file gained after it was listed are left for the next join."""
    with io.BytesIO((location.read_existing())[:size]) if size <= BLOCK_BYTES else location.open() as file:
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        if not packed:
            yield from _split(file, size)
            return
        try:
            yield from _split(gzip.GzipFile(fileobj=file), 2**62)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            yield b"<the rest of this gzip file is cut off or damaged>"


def _split(file: IO[bytes] | gzip.GzipFile, remaining: int) -> Iterator[bytes]:
    while block := file.read(min(BLOCK_BYTES, remaining)):
        remaining -= len(block)
        tail = b"" if block.endswith(b"\n") else file.readline(min(MAX_LINE_BYTES + 1, remaining))
        remaining -= len(tail)
        yield (block + tail).removeprefix(b"\xef\xbb\xbf")
        while len(tail) > MAX_LINE_BYTES and not tail.endswith(b"\n"):  # skip the rest of an endless line
            tail = file.readline(min(MAX_LINE_BYTES + 1, remaining))
            remaining -= len(tail)
