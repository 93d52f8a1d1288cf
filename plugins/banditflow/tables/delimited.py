"""Read a CSV file in chunks of rows, with Arrow's parser, and keep the line of each row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import reduce
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from banditflow.schema import MAX_LINE_BYTES
from banditflow.storage.arrays import rows_where
from banditflow.tables.header import find_header, is_total
from banditflow.tables.quoting import may_be_rows, with_doubled_quotes, without_spaces_before_quotes
from banditflow.tables.raw_chunks import CHUNK_BYTES, CHUNK_ROWS, TOO_LONG, CellFormat, LineError, RawChunk

_OPEN_QUOTE = "a quote is left open. Close or remove it."
_LINE_END = r"\r\n?|\n"


class CsvReader:
    """One pass over a CSV file. Its attributes say what the pass has seen."""

    def __init__(self, top: list[str], needed: Collection[str], source: object, backslashes: bool) -> None:
        """Find the header in the `top` lines. With `backslashes`, a row may escape quotes as Spark does."""
        csv.field_size_limit(MAX_LINE_BYTES)
        self._header = header = find_header(top, needed, source)
        self._top, self._source, self._backslashes = top, source, backslashes
        self._names, self.separator = header.record.cells, header.separator
        self._line = header.record.line  # the last that has been read
        repeated, count = Counter(name.casefold() for name in self._names if name).most_common(1)[0]
        if count > 1:
            raise LineError(source, self._line, f"two columns are named {repeated!r}. Rename one.")
        # Lines above the header that look like data are faulty rows. The rest is a title.
        self._above = [row for row in header.above if row.width == header.record.width and row.has_number]
        titles = (row for row in header.above if row not in self._above)
        self.title = [self.separator.join(row.cells[: row.width]) for row in titles]
        self.blank = self._line - header.record.line_count - len(self._above)  # with titles and headers
        self.unnamed: set[int] = set()  # the numbers of columns that have values, but no name
        self.had_backslashes = False

    def raw_chunks(self, rest: IO[str]) -> Iterator[RawChunk]:
        """Yield the rows. `rest` is the file after the top lines."""
        if self._above:
            fault = f"the row lies above the header, which is line {self._line}"
            ends, spans = np.array([(row.line, row.line_count) for row in self._above]).T
            columns = [pa.repeat("", len(ends))] * len(self._names)
            yield self._raw_chunk(columns, ends, spans, np.full(len(ends), fault, object))
        units_line = self._header.units_line()
        unfinished = ""  # the lines of a row whose quote is still open
        for text, is_last in self._texts(rest):
            written, first_line = unfinished + text, self._line
            standard = with_doubled_quotes(written, self.separator) if self._backslashes else written
            self.had_backslashes |= standard != written
            line_count = _count_lines(standard)
            if raw := self._rows(without_spaces_before_quotes(standard, self.separator), line_count):
                if raw.lines[0] == units_line:
                    raw.faults[0] = "the row holds units, not data"
                if is_last and is_total([cells[-1].as_py() for cells in raw.columns.values()]):
                    raw.faults[len(raw) - 1] = "the row looks like a total of the others"
                yield raw
            lines_read, unfinished = self._line - first_line, ""
            if lines_read < line_count:
                unfinished = "".join(io.StringIO(written, newline="").readlines()[lines_read:])
            if len(unfinished) > MAX_LINE_BYTES:
                break
        if unfinished:
            raise LineError(self._source, self._line + 1, _OPEN_QUOTE)

    def _texts(self, rest: IO[str]) -> Iterator[tuple[str, bool]]:
        """Yield what lies below the header in stretches of whole lines, and whether each is the last."""
        top = self._top[self._line :]
        size = min(CHUNK_BYTES, CHUNK_ROWS * sum(map(len, top)) // len(top) if top else CHUNK_BYTES)
        text = "".join(top) + rest.read(size)
        while text:
            whole = text + rest.readline(MAX_LINE_BYTES + 1)
            if len(whole) - max(text.rfind("\n"), text.rfind("\r")) - 1 > MAX_LINE_BYTES:
                raise LineError(self._source, self._line + _count_lines(text) + 1, TOO_LONG)
            if "\ufeff" in whole:  # concatenated files may each have a byte order mark
                whole = re.sub("(?<![^\r\n])\ufeff", "", whole)
            text = rest.read(size)
            yield whole if whole.endswith(("\n", "\r")) else f"{whole}\n", not text

    def _rows(self, text: str, line_count: int) -> RawChunk:
        """Return the rows that are not blank, up to one whose quote is still open at the end of the text."""
        # Add a row to drop. It is the last one, or else the end of the one that is unfinished.
        columns, ragged = _parse(
            text + self.separator.join("-" * len(self._names)), self.separator, len(self._names)
        )
        spans = np.ones(len(columns[0]) - 1, np.int64)
        if len(spans) < line_count:
            for cells in columns:
                spans += pc.count_substring_regex(cells[:-1], _LINE_END).to_numpy()
        faults = np.full(len(spans), None, object)
        ragged.pop(len(spans), None)
        for row, cells in ragged.items():
            spans[row] = 1 + sum(map(_count_lines, cells))
            if not self._header.fits([cell.strip() for cell in cells]) and "".join(cells).strip():
                faults[row] = f"{len(cells)} values for {sum(map(bool, self._names))} columns"
        ends = self._line + np.cumsum(spans)
        self._line += int(spans.sum())
        several = np.flatnonzero(spans > 1)
        for row, *cells in zip(several, *(cells.take(several).to_pylist() for cells in columns), strict=True):
            self._require_closed_quotes(cells, ends[row] - spans[row] + 1, ends[row], faults[row])
        columns = [pc.utf8_trim_whitespace(cells[:-1]) for cells in columns]
        is_blank = pc.or_(_all_equal(columns, [""] * len(columns)), _all_equal(columns, self._names))
        if is_blank.true_count:
            kept = rows_where(pc.or_(pc.invert(is_blank), faults.astype(bool)))
            self.blank += len(spans) - len(kept)
            return self._raw_chunk(
                [cells.take(kept) for cells in columns], ends[kept], spans[kept], faults[kept]
            )
        return self._raw_chunk(columns, ends, spans, faults)

    def _require_closed_quotes(self, cells: list[str], start: int, end: int, fault: str | None) -> None:
        """Raise if a row of several lines may really be several rows between two stray quotes."""
        if fault:
            raise LineError(self._source, int(start), _OPEN_QUOTE)
        for column, cell in enumerate(cells):
            if may_be_rows(re.split(_LINE_END, cell), column, len(cells), self.separator):
                raise LineError(
                    self._source,
                    int(start),
                    f"a quote opens here and closes in line {end}, but the lines between look like "
                    "rows. Remove the quote, or save the table as Parquet.",
                )

    def _raw_chunk(
        self, columns: list[pa.Array], ends: np.ndarray, spans: np.ndarray, faults: np.ndarray
    ) -> RawChunk:
        raw = RawChunk(CellFormat("csv", self.separator), ends)
        raw.faults = {row: faults[row] for row in np.flatnonzero(faults).tolist()}
        raw.line_counts = {row: int(spans[row]) for row in np.flatnonzero(spans > 1).tolist()}
        for number, (name, cells) in enumerate(zip(self._names, columns, strict=True), 1):
            if raw.faults:
                cells = pc.if_else(faults.astype(bool), "", cells)
            if name:
                raw.columns[name] = cells
            elif pc.not_equal(cells, "").true_count:
                self.unnamed.add(number)
        return raw


def _parse(text: str, separator: str, width: int) -> tuple[list[pa.Array], dict[int, list[str]]]:
    """Return the columns of all rows, and by row the cells of those that had to be padded or cut."""
    ragged: dict[int, list[str]] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = next(csv.reader([row.text[:MAX_LINE_BYTES]], delimiter=separator))
        return "skip"

    content, names = text.encode(), [str(number) for number in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    columns = [column.combine_chunks() for column in table.columns]
    if not ragged:
        return columns, ragged
    padded = zip(*((cells + [""] * width)[:width] for cells in ragged.values()), strict=True)
    is_ragged = np.isin(np.arange(len(table) + len(ragged)), list(ragged))
    order = np.argsort(np.argsort(is_ragged, kind="stable"))  # from the file's order to Arrow's rows first
    both = zip(columns, padded, strict=True)
    return [pa.concat_arrays([first, pa.array(rest, "str")]).take(order) for first, rest in both], ragged


def _count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _all_equal(columns: list[pa.Array], values: list[str]) -> pa.Array:
    """Return whether each row has exactly these values."""
    first = pc.equal(columns[0], values[0])
    return reduce(pc.and_, map(pc.equal, columns[1:], values[1:]), first) if first.true_count else first
