"""The rows of a CSV, Parquet or JSON-lines file, gzipped or not, as people save them.

A CSV file may have any usual separator, blank rows, and a title above its header.
"""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from typing import IO, Any, Literal, NamedTuple, cast

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.store.location import Location

LONGEST_LINE = 4 * 2**20
SEPARATORS = ",;\t|"
TITLE_LINES = 30
Format = Literal["csv", "jsonl", "parquet"]


class Row(NamedTuple):
    line: int  # where it ends; in Parquet, its number
    cells: dict[str, Any]  # by column, as the file spells it
    fault: str | None = None  # why it has no cells


class MissingColumnError(DataError):
    pass


@lru_cache(maxsize=10_000)
def plain(column: str) -> str:
    """A column's name, whatever its letter case and spacing: `Event ID`, `event_id` and `eventId` are one."""
    return re.sub(r"[\s_-]+", "", column).casefold()


class TableFile:
    def __init__(self, location: Location, needed: Collection[str] = ()) -> None:
        """A CSV header is the first row that has every `needed` column."""
        self.location, self._needed = location, needed
        self.separator = ","
        self.blank = 0  # empty rows and repeated headers, in the latest pass
        with self._opened() as file:
            self.format = self._format_of(file.read(4096))

    def __str__(self) -> str:
        return str(self.location)

    def rows(self) -> Iterator[Row]:
        self.blank = 0
        with self._opened() as file:
            if self.format == "parquet":
                yield from self._parquet_rows(file)
            else:
                lines = self._lines(io.TextIOWrapper(file, encoding="utf-8-sig", newline=""))
                yield from self._csv_rows(lines) if self.format == "csv" else self._json_rows(lines)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with self.location.open() as file:
                packed = file.read(2) == b"\x1f\x8b"
                file.seek(0)
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
        except UnicodeDecodeError:
            raise DataError(f"{self} is not UTF-8 text. Save it in UTF-8.") from None
        except (FileNotFoundError, IsADirectoryError) as error:
            raise DataError(f"{self} cannot be read: {error.strerror or 'no such file'}.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error, pa.ArrowInvalid) as error:
            raise DataError(f"{self} is cut off or damaged ({error}). Copy or export it again.") from None

    def _format_of(self, start: bytes) -> Format:
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
        if start.startswith(b"PAR1"):
            return "parquet"
        if start.startswith(b"PK\x03\x04"):
            raise DataError(f"{self} is a workbook or a zip archive. Save or unpack it as CSV.")
        if re.match(rb"\[\s*\{|\{\s*\n", text):
            raise DataError(f"{self} is one JSON document. Save it as JSON lines: one object on each line.")
        named = re.search(r"\.(jsonl?|ndjson|dsjson)(\.gz)?$", self.location.name.lower())
        return "jsonl" if named or text.startswith(b"{") else "csv"

    def _lines(self, text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise DataError(f"{self}, line {number}: it is over 4 MiB. Remove or shorten it.")
            yield line.removeprefix("\ufeff")  # files that were joined end to end keep their marks

    def _json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                self.blank += 1
                continue
            try:
                cells = from_json(line)
            except ValueError:
                cells = None
            yield Row(number, cells) if isinstance(cells, dict) else Row(number, {}, "not one JSON object")

    def _parquet_rows(self, file: IO[bytes]) -> Iterator[Row]:
        number = 0
        for batch in pq.ParquetFile(file).iter_batches(10_000):
            schema = pa.schema([field.with_type(_for_python(field.type)) for field in batch.schema])
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            for cells in batch.cast(schema, safe=False).select(names).to_pylist(maps_as_pydicts="lossy"):
                yield Row(number := number + 1, cells)

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(LONGEST_LINE)
        top = list(islice(lines, TITLE_LINES))
        first, header = self._find_header(top)
        named = [(place, name) for place, name in enumerate(header) if name]
        repeated, times = Counter(name.casefold() for _, name in named).most_common(1)[0]
        if times > 1:
            raise DataError(f"{self}, line {first}: two columns are named {repeated!r}. Rename one.")
        # A quote that is never closed swallows this last line too, and so shows.
        body = chain(top[first:], lines, ["\0"])
        reader, line = csv.reader(body, delimiter=self.separator, skipinitialspace=True), first
        try:
            for row in reader:
                if row == ["\0"]:
                    return
                start, line = line + 1, first + reader.line_num
                cells = [cell.strip() for cell in row]
                fits = not any(cells[len(header) :]) and not any(header[len(cells) :])
                if start < line and (not fits or row[-1].endswith("\0")):
                    raise DataError(f"{self}, line {start}: a quote is left open. Close or remove it.")
                if not any(cells) or cells == header:
                    self.blank += 1
                elif fits:
                    yield Row(line, {name: cells[place] for place, name in named})
                else:
                    yield Row(line, {}, f"{len(cells)} values for {len(named)} columns")
        except csv.Error as error:
            raise DataError(f"{self}, line {line + 1}: {error}. Is a quote left open?") from None

    def _find_header(self, top: list[str]) -> tuple[int, list[str]]:
        """Without needed columns to go by, it is the first of the widest rows."""
        candidates = [
            (number, separator, [cell.strip() for cell in cells])
            for number, line in enumerate(top, 1)
            for separator in SEPARATORS
            for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
            if line.strip()
        ]
        if not any(any(names) for _, _, names in candidates):
            raise DataError(f"{self} is empty.")
        needed = set(map(plain, self._needed))

        def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
            names = candidate[2]
            wordy = sum(bool(re.search(r"[^\W\d]", name)) and '"' not in name for name in names)
            return len(needed & set(map(plain, names))), wordy

        number, self.separator, header = max(candidates, key=merit)
        if missing := [name for name in self._needed if plain(name) not in map(plain, header)]:
            seen = ", ".join(filter(None, header))[:300]
            raise MissingColumnError(
                f"{self} has no header row with the column {', '.join(missing)}; line {number} has {seen}."
            )
        if not any(re.search(r"[^\W\d]", name) for name in header):
            raise DataError(f"{self} has no header row. Add one that names the columns.")
        return number, header


def _for_python(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    if pa.types.is_decimal(kind) and kind.scale:
        return pa.float64()
    return kind
