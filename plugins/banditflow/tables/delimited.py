"""Read the rows of a CSV file, below its header.

Arrow parses each stretch of text strictly. It cannot say in which line a row lies, so a stretch in which a
row is not one line with the header's width goes through Python's `csv`, which can.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from banditflow.errors import DataError
from banditflow.schema import MAX_LINE_BYTES
from banditflow.tables.blocks import Block
from banditflow.tables.columns import rows_where
from banditflow.tables.header import Header
from banditflow.tables.quoting import may_be_rows, with_doubled_quotes

_SENTINEL = "\0"  # a last line. If it ends up inside a cell, a quote is still open.
_OPEN_QUOTE = "a quote is left open. Close or remove it."


def count_lines(text: str) -> int:
    """Return the number of line ends in a text."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


class CsvBody:
    """One pass over the rows of a CSV file."""

    def __init__(self, header: Header, error_at: Callable[[int, str], DataError], backslashes: bool) -> None:
        """With `backslashes`, a row may write a quote inside a cell as Spark does."""
        self._header, self._error_at, self._backslashes = header, error_at, backslashes
        self._names, self._separator = header.record.cells, header.separator
        self._line = header.record.line  # the last that has been read
        self.blank = 0  # empty rows and repeated headers
        self.unnamed: set[int] = set()  # the numbers of columns that have values, but no name
        self.had_backslashes = False
        repeated, count = Counter(name.casefold() for name in self._names if name).most_common(1)[0]
        if count > 1:
            raise error_at(self._line, f"two columns are named {repeated!r}. Rename one.")

    def blocks(self, texts: Iterable[str]) -> Iterator[Block]:
        """Yield the rows in these texts, each of which ends with a line."""
        unfinished = ""
        for text in texts:
            written, first_line = unfinished + text, self._line
            standard = with_doubled_quotes(written, self._separator) if self._backslashes else written
            self.had_backslashes |= standard != written
            line_count = count_lines(standard)
            block = self._regular(standard, line_count) or self._irregular(standard)
            unfinished = ""
            if self._line < first_line + line_count:
                unfinished = "".join(io.StringIO(written, newline="").readlines()[self._line - first_line :])
            if block:
                yield block
            if len(unfinished) > MAX_LINE_BYTES:
                break
        if unfinished:
            raise self._error_at(self._line + 1, _OPEN_QUOTE)

    def _regular(self, text: str, line_count: int) -> Block | None:
        """Return the rows if each is one line of the header's width, and none is blank."""
        numbers = [str(number) for number in range(len(self._names))]
        content = (text + self._separator.join(_SENTINEL * len(numbers))).encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=numbers, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator, newlines_in_values=True, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbers, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != line_count + 1:
            return None
        columns = [column.combine_chunks()[:-1] for column in table.columns]
        # Arrow takes a quote after a space for text.
        if ' "' in text and any(pc.match_substring_regex(cells, '^ +"').true_count for cells in columns):
            return None
        columns = [pc.utf8_trim_whitespace(cells) for cells in columns]
        lines = self._line + 1 + np.arange(line_count)
        is_blank = pc.or_(_all_equal(columns, [""] * len(columns)), _all_equal(columns, self._names))
        if is_blank.true_count == line_count:
            return None
        if is_blank.true_count:
            kept = rows_where(pc.invert(is_blank))
            columns, lines = [cells.take(kept) for cells in columns], lines[kept]
        self.blank += is_blank.true_count
        self._line += line_count
        return Block(lines, self._named(columns))

    def _irregular(self, text: str) -> Block:
        """Return the rows, up to one whose quote is still open at the end of the text."""
        csv.field_size_limit(MAX_LINE_BYTES)
        lines = [*io.StringIO(text, newline=""), _SENTINEL]
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        first_line, width = self._line, len(self._names)
        rows: list[list[str]] = []
        ends, faults, line_counts = [], {}, {}
        try:
            for row in reader:
                if reader.line_num == len(lines):
                    break
                start, self._line = self._line + 1, first_line + reader.line_num
                cells = [cell.strip() for cell in row]
                fits = self._header.fits(cells)
                if start < self._line:
                    self._require_closed_quotes(row, start, fits)
                if not any(cells) or cells == self._names:
                    self.blank += 1
                    continue
                if start < self._line:
                    line_counts[len(rows)] = self._line - start + 1
                if not fits:
                    faults[len(rows)] = f"{len(cells)} values for {sum(map(bool, self._names))} columns"
                    cells = []
                rows.append(cells if len(cells) == width else (cells + [""] * width)[:width])
                ends.append(self._line)
        except csv.Error as error:
            raise self._error_at(self._line + 1, f"{error}. Is a quote left open?") from None
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        return Block(np.array(ends), self._named(columns), faults=faults, line_counts=line_counts)

    def _require_closed_quotes(self, row: list[str], start: int, fits: bool) -> None:
        """Raise if a row of several lines may be several rows, between two quotes that mean nothing."""
        if not fits:
            raise self._error_at(start, _OPEN_QUOTE)
        for column, cell in enumerate(row):
            if may_be_rows(re.split(r"\r\n?|\n", cell), column, len(row), self._separator):
                raise self._error_at(
                    start,
                    f"a quote opens here and closes in line {self._line}, but the lines between look like "
                    "rows. Remove the quote, or save the table as Parquet.",
                )

    def _named(self, columns: list[pa.Array]) -> dict[str, pa.Array]:
        named = {}
        for number, (name, cells) in enumerate(zip(self._names, columns, strict=False), 1):
            if name:
                named[name] = cells
            elif pc.not_equal(cells, "").true_count:
                self.unnamed.add(number)
        return named


def _all_equal(columns: list[pa.Array], values: list[str]) -> pa.Array:
    """Return whether each row has exactly these values."""
    first = pc.equal(columns[0], values[0])
    return reduce(pc.and_, map(pc.equal, columns[1:], values[1:]), first) if first.true_count else first
