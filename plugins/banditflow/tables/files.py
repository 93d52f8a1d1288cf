"""Read the rows of a CSV, Parquet or JSON-lines file, gzipped or not, as people save them.

A CSV file may have any usual separator, blank rows, and a title above its header.
"""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, Literal, NamedTuple, cast

import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.errors import DataError
from banditflow.schema import MAX_LINE_BYTES
from banditflow.storage.location import Location
from banditflow.tables import repeated_keys
from banditflow.tables.header import SAMPLED_LINES, Header, find_header

Format = Literal["csv", "jsonl", "parquet"]
GZIP_MAGIC = b"\x1f\x8b"
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
_SENTINEL = "\0"


class Row(NamedTuple):
    """One row of a table, as the file has it."""

    line: int  # where it ends; in Parquet, its number
    cells: dict[str, Any]  # by column, as the file spells it
    fault: str | None = None  # why it has no cells
    line_count: int = 1  # a quoted cell may span several lines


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

    def __init__(self, location: Location, needed: Collection[str] = ()) -> None:
        """A CSV header is the first row that has every `needed` column."""
        self.location, self._needed = location, needed
        self.separator = ","
        self.blank = 0  # empty rows, titles and repeated headers, in the latest pass
        self.unnamed: set[int] = set()  # the numbers of columns that have values, but no name
        self._title: list[str] = []
        with self._opened() as file:
            self.format = self._format_of(file.read(4096))

    def __str__(self) -> str:
        return str(self.location)

    def rows(self) -> Iterator[Row]:
        """Yield the rows, and count the blank ones in `blank`."""
        self.blank = 0
        if self.format == "parquet":
            return self._parquet_rows()
        return self._csv_rows(self.lines()) if self.format == "csv" else self._json_rows(self.lines())

    def lines(self) -> Iterator[str]:
        """Yield the lines of a text file, with their line ends."""
        with self._opened() as file:
            text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise self.error_at(number, "it is over 4 MiB. Remove or shorten it.")
                yield line.removeprefix("\ufeff")  # concatenated files may each have a byte order mark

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
        if start.startswith(b"PAR1"):
            return "parquet"
        if start.startswith(b"PK\x03\x04"):
            raise DataError(f"{self} is a workbook or a zip archive. Save or unpack it as CSV.")
        if re.match(rb"\[\s*\{|\{\s*\n", text):
            raise DataError(f"{self} is one JSON document. Save it as JSON lines: one object on each line.")
        has_json_suffix = re.search(r"\.(jsonl?|ndjson|dsjson)(\.gz)?$", self.location.name.lower())
        return "jsonl" if has_json_suffix or text.startswith(b"{") else "csv"

    def _json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                self.blank += 1
                continue
            try:
                cells, _ = repeated_keys.parse(line.encode())
            except ValueError:
                cells = None
            yield Row(number, cells) if isinstance(cells, dict) else Row(number, {}, "not one JSON object")

    def _parquet_rows(self) -> Iterator[Row]:
        number = 0
        with self._opened() as file:
            for batch in pq.ParquetFile(file).iter_batches(10_000):
                names = [name for name in batch.schema.names if not name.startswith("__index_level_")]
                if len(set(names)) < len(names):
                    [(repeated, _)] = Counter(names).most_common(1)
                    raise DataError(f"{self}: two columns are named {repeated!r}. Rename one.")
                columns = [self._values(batch[name], name) for name in names]
                for cells in zip(*columns, strict=True):
                    number += 1
                    yield Row(number, dict(zip(names, cells, strict=True)))

    def _values(self, column: pa.Array, name: str) -> list[Any]:
        has_decimals = pa.types.is_decimal(column.type) and column.type.scale
        target_type = pa.float64() if has_decimals else _in_microseconds(column.type)
        try:
            return list(column.cast(target_type, safe=False).to_pylist(maps_as_pydicts="lossy"))
        except (OverflowError, ValueError, TypeError, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"{self}: the column {name} has a value that cannot be read ({error}). Export it as text."
            ) from None

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(MAX_LINE_BYTES)
        top = _sample(lines)
        header = find_header(top, self._needed, self)
        self.separator = header.separator
        header_line, names = header.record.line, header.record.cells
        named = [(index, name) for index, name in enumerate(names) if name]
        unnamed = [index for index, name in enumerate(names) if not name]
        repeated, count = Counter(name.casefold() for _, name in named).most_common(1)[0]
        if count > 1:
            raise self.error_at(header_line, f"two columns are named {repeated!r}. Rename one.")
        yield from self._rows_above(header)
        # Add a sentinel line. If it ends up inside a cell, a quote was left open.
        body = chain(top[header_line:], lines, [_SENTINEL])
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True)
        line = header_line
        try:
            for row in reader:
                if row == [_SENTINEL]:
                    return
                start, line = line + 1, header_line + reader.line_num
                cells = [cell.strip() for cell in row]
                fits = header.fits(cells)
                if start < line and (not fits or row[-1].endswith(_SENTINEL)):
                    raise self.error_at(start, "a quote is left open. Close or remove it.")
                if not any(cells) or cells == names:
                    self.blank += 1
                elif fits:
                    self.unnamed.update(index + 1 for index in unnamed if any(cells[index : index + 1]))
                    yield Row(
                        line, {name: cells[index] for index, name in named}, line_count=line - start + 1
                    )
                else:
                    yield Row(line, {}, f"{len(cells)} values for {len(named)} columns")
        except csv.Error as error:
            raise self.error_at(line + 1, f"{error}. Is a quote left open?") from None

    def _rows_above(self, header: Header) -> Iterator[Row]:
        """Yield a faulty row for each line above the header that looks like data. The rest is a title."""
        self._title = []
        self.blank += header.record.line - header.record.line_count
        for record in header.above:
            if record.width == header.record.width and record.has_number:
                self.blank -= 1
                fault = f"the row lies above the header, which is line {header.record.line}"
                yield Row(record.line, {}, fault, record.line_count)
            else:
                self._title.append(header.separator.join(record.cells[: record.width]))


def _sample(lines: Iterator[str]) -> list[str]:
    """Return the first lines, or fewer of them where they are very long."""
    top, size = [], 0
    for line in islice(lines, SAMPLED_LINES):
        top.append(line)
        size += len(line)
        if size > MAX_LINE_BYTES:
            break
    return top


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
