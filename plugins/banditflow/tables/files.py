"""Open a CSV, Parquet or JSON-lines file, gzipped or not, and read it in chunks of rows."""

import codecs
import io
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa

from banditflow.errors import DataError
from banditflow.schema import MAX_LINE_BYTES
from banditflow.storage.compression import GZIP_ERRORS, decompressed
from banditflow.storage.location import Location
from banditflow.storage.parquet import damage_as_invalid
from banditflow.tables import repeated_keys
from banditflow.tables.delimited import CsvReader
from banditflow.tables.header import SAMPLED_LINES
from banditflow.tables.names import name_key
from banditflow.tables.parquet import parquet_chunks
from banditflow.tables.raw_chunks import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    TOO_LONG,
    CellFormat,
    Format,
    LineError,
    RawChunk,
    Row,
)

PARQUET_MAGIC = b"PAR1"
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook or a zip archive. Save or unpack it as CSV.",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "is compressed, but not with gzip. Unpack it.",
    rb"ORC[\x00-\x08\x0b-\x1f]|Obj\x01": "is ORC or Avro. Export it as Parquet.",
}


class DamagedFileError(DataError):
    """A file is cut off, or its compression or its pages are broken."""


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
        self._needed = [name for name in needed if name_key(name) not in map(name_key, self._partition)]
        self.csv: CsvReader | None = None  # of the latest pass
        self.blank = 0  # empty rows, titles and repeated headers, in the latest pass
        with self._opened() as file:
            start = file.read(4096)
        self.is_empty = len(start) < 4096 and not start.removeprefix(codecs.BOM_UTF8).strip()
        self.format = self._format_of(start)

    def __str__(self) -> str:
        return str(self.location)

    @property
    def separator(self) -> str:
        """The separator that the latest pass found."""
        return self.csv.separator if self.csv else ","

    def raw_chunks(self) -> Iterator[RawChunk]:
        """Yield the rows in chunks, and count the blank ones in `blank`."""
        self.blank = 0
        with self._opened() as file:
            if self.format == "parquet":
                raw_chunks = parquet_chunks(file, self)
            else:
                text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
                raw_chunks = self._csv_chunks(text) if self.format == "csv" else self._json_chunks(text)
            yield from map(self._with_partition, raw_chunks)

    def rows(self) -> Iterator[Row]:
        """Yield the rows one by one."""
        for raw in self.raw_chunks():
            yield from raw.rows()

    def lines(self) -> Iterator[str]:
        """Yield the lines of a text file, with their line ends."""
        with self._opened() as file:
            yield from self._lines(io.TextIOWrapper(file, encoding="utf-8-sig", newline=""))

    def error_at(self, line: int, problem: str) -> LineError:
        """Return an error that names this file and one of its lines."""
        return LineError(self, line, problem)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with self.location.open() as file, damage_as_invalid():
                yield decompressed(file)
        except UnicodeDecodeError:
            raise DataError(f"{self} is not UTF-8 text. Save it in UTF-8.") from None
        except (FileNotFoundError, IsADirectoryError) as error:
            raise DataError(f"{self} cannot be read: {error.strerror or 'no such file'}.") from None
        except (*GZIP_ERRORS, pa.ArrowInvalid) as error:
            raise DamagedFileError(
                f"{self} is cut off or damaged ({error}). Copy or export it again."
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
                raise self.error_at(number, TOO_LONG)
            yield line.removeprefix("\ufeff")  # concatenated files may each have a byte order mark

    def _with_partition(self, raw: RawChunk) -> RawChunk:
        """Add the columns that the file's folders give, unless the file has them itself."""
        present = set(map(name_key, raw.columns))
        added = {name: value for name, value in self._partition.items() if name_key(name) not in present}
        raw.partition_columns = added.keys()
        if raw.objects is None:
            raw.columns |= {name: pa.repeat(value, len(raw)) for name, value in added.items()}
        elif added:
            for cells in raw.objects:
                cells.update({name: value for name, value in added.items() if name not in cells})
        return raw

    def _csv_chunks(self, text: IO[str]) -> Iterator[RawChunk]:
        self.csv = CsvReader(_sample(self._lines(text)), self._needed, self, self._backslashes)
        yield from self.csv.raw_chunks(text)
        self.blank = self.csv.blank

    def _json_chunks(self, text: IO[str]) -> Iterator[RawChunk]:
        """Parse each line by itself. Arrow's reader refuses a key that changes its type or repeats."""
        numbers, objects, faults, size = list[int](), list[dict[str, Any]](), dict[int, str](), 0
        for number, line in enumerate(self._lines(text), 1):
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
            if size >= CHUNK_BYTES or len(objects) == CHUNK_ROWS:
                yield RawChunk(CellFormat("jsonl"), np.array(numbers), objects=objects, faults=faults)
                numbers, objects, faults, size = [], [], {}, 0
        if objects:
            yield RawChunk(CellFormat("jsonl"), np.array(numbers), objects=objects, faults=faults)


def _sample(lines: Iterator[str]) -> list[str]:
    """Return the first lines, or fewer of them where they are very long."""
    top, size = [], 0
    for line in islice(lines, SAMPLED_LINES):
        top.append(line)
        size += len(line)
        if size > MAX_LINE_BYTES:
            break
    return top
