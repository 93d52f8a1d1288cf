"""Read a CSV, Parquet or JSON-lines file, gzipped or not, in blocks of rows.

A CSV file may have any usual separator, blank rows, and a title above its header.
"""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, Literal, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.errors import DataError
from banditflow.schema import MAX_LINE_BYTES
from banditflow.storage.location import Location
from banditflow.tables import repeated_keys
from banditflow.tables.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Row
from banditflow.tables.columns import JSON, UnreadableColumnError
from banditflow.tables.delimited import CsvBody, count_lines
from banditflow.tables.header import SAMPLED_LINES, Header, find_header, plain

__all__ = ["Row"]
Format = Literal["csv", "jsonl", "parquet"]
GZIP_MAGIC, PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook or a zip archive. Save or unpack it as CSV.",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "is compressed, but not with gzip. Unpack it.",
    rb"ORC[\x00-\x08\x0b-\x1f]|Obj\x01": "is ORC or Avro. Export it as Parquet.",
}
_TOO_LONG = "it is over 4 MiB. Remove or shorten it."


class DamagedFileError(DataError):
    """A file is cut off, or its compression or its pages are broken."""


class LineError(DataError):
    """One line of a table is wrong."""

    line: int


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a reader of the file's content, which unpacks gzip whatever the file's name."""
    is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


class TableFile:
    """A table's file. Its format is told by its content, and its rows can be read more than once."""

    def __init__(
        self,
        location: Location,
        needed: Collection[str] = (),
        partition: Mapping[str, str] | None = None,
        *,
        backslashes: bool = True,
    ) -> None:
        """A CSV header is the first row that has every `needed` column. `partition` adds columns."""
        self.location, self._partition, self._backslashes = location, partition or {}, backslashes
        self._needed = [name for name in needed if plain(name) not in map(plain, self._partition)]
        self.separator = ","
        # What the latest pass has seen:
        self.blank = 0  # empty rows, titles and repeated headers
        self.unnamed: set[int] = set()  # the numbers of columns that have values, but no name
        self.added: set[str] = set()  # the columns that come from `partition`
        self.in_utc: set[str] = set()  # the paths of times that are in UTC, though their type has no zone
        self.had_backslashes = False
        self._title: list[str] = []
        with self._opened() as file:
            start = file.read(4096)
        self.is_empty = len(start) < 4096 and not start.removeprefix(codecs.BOM_UTF8).strip()
        self.format = self._format_of(start)

    def __str__(self) -> str:
        return str(self.location)

    def blocks(self) -> Iterator[Block]:
        """Yield the rows in blocks, and count the blank ones in `blank`."""
        self.blank = 0
        read = {"csv": self._csv_blocks, "jsonl": self._json_blocks, "parquet": self._parquet_blocks}
        for block in read[self.format]():
            if self._partition:
                self._add_partition(block)
            yield block

    def rows(self) -> Iterator[Row]:
        """Yield the rows one by one."""
        for block in self.blocks():
            with self.naming_unreadable():
                yield from block.rows()

    def lines(self) -> Iterator[str]:
        """Yield the lines of a text file, with their line ends."""
        with self._opened() as file:
            yield from self._lines(io.TextIOWrapper(file, encoding="utf-8-sig", newline=""))

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the file was read."""
        if self._title:
            more = f" and {len(self._title) - 1} more lines" if len(self._title) > 1 else ""
            yield f"Read as a title above the header: {self._title[0][:80]!r}{more}."

    def error_at(self, line: int, problem: str) -> LineError:
        """Return an error that names this file and one of its lines."""
        error = LineError(f"{self}, line {line}: {problem}")
        error.line = line
        return error

    @contextmanager
    def naming_unreadable(self, column: str = "") -> Iterator[None]:
        """Name this file and the column if a value cannot be represented, as the year 5,000,000 cannot."""
        try:
            yield
        except UnreadableColumnError as error:
            cause, name, *_ = *error.args, column
            raise DataError(
                f"{self}: the column {name} has a value that cannot be read ({cause}). Export it as text."
            ) from None

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with self.location.open() as file:
                yield decompressed(file)
        except UnicodeDecodeError:
            raise DataError(f"{self} is not UTF-8 text. Save it in UTF-8.") from None
        except (FileNotFoundError, IsADirectoryError) as error:
            raise DataError(f"{self} cannot be read: {error.strerror or 'no such file'}.") from None
        except (*GZIP_ERRORS, pa.ArrowInvalid) as error:
            raise DamagedFileError(
                f"{self} is cut off or damaged ({error}). Copy or export it again."
            ) from None
        except OSError as error:
            # Arrow reports a bad page as a bare OSError. Any other comes from the disk or the bucket.
            if type(error) is not OSError or error.errno or error.__cause__:
                raise
            raise DamagedFileError(
                f"{self} is damaged ({str(error).strip()}). Copy or export it again."
            ) from None

    def _format_of(self, start: bytes) -> Format:
        text = start.removeprefix(codecs.BOM_UTF8).lstrip()
        if start.startswith(PARQUET_MAGIC):
            return "parquet"
        for magic, problem in _OTHER_FORMATS.items():
            if re.match(magic, start):
                raise DataError(f"{self} {problem}")
        if re.match(rb"\[\s*\{|\{\s*\n", text):
            raise DataError(f"{self} is one JSON document. Save it as JSON lines: one object on each line.")
        has_json_suffix = re.search(r"\.(jsonl?|ndjson|dsjson)(\.gz)?$", self.location.name.lower())
        return "jsonl" if has_json_suffix or text.startswith(b"{") else "csv"

    def _lines(self, text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise self.error_at(number, _TOO_LONG)
            yield line.removeprefix("\ufeff")  # concatenated files may each have a byte order mark

    def _add_partition(self, block: Block) -> None:
        """Add the columns that the file's folders give, unless the file has them itself."""
        present = set(map(plain, block.columns))
        added = {name: value for name, value in self._partition.items() if plain(name) not in present}
        self.added = set(added)
        if block.objects is None:
            block.columns |= {name: pa.repeat(value, len(block)) for name, value in added.items()}
        for cells in block.objects or ():
            cells.update({name: value for name, value in added.items() if name not in cells})

    def _json_blocks(self) -> Iterator[Block]:
        """Parse each line by itself. Arrow's reader refuses a key that changes its type or repeats."""
        numbers, objects, faults, size = list[int](), list[dict[str, Any]](), dict[int, str](), 0
        for number, line in enumerate(self.lines(), 1):
            if not line.strip():
                self.blank += 1
                continue
            try:
                cells, _ = repeated_keys.parse(line.encode())
            except ValueError:
                cells = None
            if not isinstance(cells, dict):
                cells, faults[len(objects)] = {}, "not one JSON object"
            numbers.append(number)
            objects.append(cells)
            size += len(line)
            if size >= BLOCK_BYTES or len(objects) == BLOCK_ROWS:
                yield Block(np.array(numbers), objects=objects, faults=faults)
                numbers, objects, faults, size = [], [], {}, 0
        if objects:
            yield Block(np.array(numbers), objects=objects, faults=faults)

    def _parquet_blocks(self) -> Iterator[Block]:
        with self._opened() as file:
            parquet = pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False)
            metadata, row_count = parquet.metadata, 0
            names = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
            if len(set(names)) < len(names):
                [(repeated, _)] = Counter(names).most_common(1)
                raise DataError(f"{self}: two columns are named {repeated!r}. Rename one.")
            if b"org.apache.spark.version" in (metadata.metadata or {}):
                self.in_utc = {column.path for column in parquet.schema if column.physical_type == "INT96"}
            for batch in parquet.iter_batches(_rows_at_once(metadata), use_threads=False):
                if len(batch):
                    columns = {name: _in_usual_type(batch[name]) for name in names}
                    yield Block(row_count + 1 + np.arange(len(batch)), columns)
                row_count += len(batch)

    def _csv_blocks(self) -> Iterator[Block]:
        with self._opened() as file:
            text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
            top = _sample(self._lines(text))
            header = find_header(top, self._needed, self)
            self.separator = header.separator
            body = CsvBody(header, self.error_at, self._backslashes)
            if above := self._rows_above(header):
                yield above
            texts = self._texts(text, "".join(top[header.record.line :]), header.record.line)
            yield from body.blocks(texts)
            self.blank += body.blank
            self.unnamed, self.had_backslashes = body.unnamed, body.had_backslashes

    def _texts(self, file: IO[str], start: str, line: int) -> Iterator[str]:
        """Yield `start`, which follows `line`, and the rest of the file, in stretches of whole lines."""
        mean_length = len(start) // max(count_lines(start), 1) or BLOCK_BYTES
        size = min(BLOCK_BYTES, BLOCK_ROWS * mean_length)
        for text in filter(None, chain([start + file.read(size)], iter(lambda: file.read(size), ""))):
            last_line_start = max(text.rfind("\n"), text.rfind("\r")) + 1
            whole = text + file.readline(MAX_LINE_BYTES + 1)
            if len(whole) - last_line_start > MAX_LINE_BYTES:
                raise self.error_at(line + count_lines(text) + 1, _TOO_LONG)
            if "\ufeff" in whole:
                whole = re.sub("(?<![^\r\n])\ufeff", "", whole)
            line += count_lines(whole)
            yield whole if whole.endswith(("\n", "\r")) else f"{whole}\n"

    def _rows_above(self, header: Header) -> Block:
        """Return the lines above the header that look like data, as faulty rows. The rest is a title."""
        width = header.record.width
        rows = [record for record in header.above if record.width == width and record.has_number]
        titles = (record for record in header.above if record not in rows)
        self._title = [header.separator.join(record.cells[: record.width]) for record in titles]
        self.blank += header.record.line - header.record.line_count - len(rows)
        fault = f"the row lies above the header, which is line {header.record.line}"
        return Block(
            np.array([record.line for record in rows]),
            {name: pa.repeat("", len(rows)) for name in header.record.cells if name},
            faults=dict.fromkeys(range(len(rows)), fault),
            line_counts={row: record.line_count for row, record in enumerate(rows)},
        )


def _sample(lines: Iterator[str]) -> list[str]:
    """Return the first lines, or fewer of them where they are very long."""
    top, size = [], 0
    for line in islice(lines, SAMPLED_LINES):
        top.append(line)
        size += len(line)
        if size > MAX_LINE_BYTES:
            break
    return top


def _rows_at_once(metadata: pq.FileMetaData) -> int:
    """Return how many rows of a Parquet file make a block, by their size and their number of values."""
    if not metadata.num_rows:
        return BLOCK_ROWS
    group = max(map(metadata.row_group, range(metadata.num_row_groups)), key=lambda group: group.num_rows)
    values = sum(group.column(number).num_values for number in range(group.num_columns))
    size = max(group.total_byte_size, 8 * values, 1)
    return int(np.clip(BLOCK_BYTES * group.num_rows // size, 1, BLOCK_ROWS))


def _in_usual_type(column: pa.Array) -> pa.Array:
    """Return a Parquet column in one type for each kind of value."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if isinstance(kind, pa.JsonType):
        return JSON.wrap_array(column.storage.cast(pa.string()))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        column.validate(full=True)  # that it is UTF-8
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
