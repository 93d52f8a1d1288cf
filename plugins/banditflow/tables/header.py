"""Find a CSV file's separator and header row, and recognise rows of units and totals.

DuckDB's `sniff_csv` is not enough: it takes a spreadsheet's padded title for the header, and one ragged row
makes it choose the wrong separator.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import zip_longest
from statistics import median_high
from typing import NamedTuple

from banditflow.errors import DataError
from banditflow.schema import FIELDS
from banditflow.tables.cells import MISSING
from banditflow.tables.names import columns_on_path, name_key
from banditflow.tables.quoting import with_doubled_quotes

SEPARATORS = ",;\t|"
TITLE_LINES = 30
SAMPLED_LINES = 100
_FIELD_NAMES = frozenset(map(name_key, (*FIELDS, "id")))


class MissingColumnError(DataError):
    """A table lacks a column that is needed."""


class CsvRecord(NamedTuple):
    """One row of a CSV file that is not empty."""

    line: int  # where it ends
    line_count: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell)

    @property
    def has_number(self) -> bool:
        """Whether any cell is a number."""
        return any(map(_is_number, self.cells))


class Header(NamedTuple):
    """A row that may be the header, under one separator, with the sampled rows around it."""

    separator: str
    above: list[CsvRecord]
    record: CsvRecord
    below: list[CsvRecord]

    def fits(self, cells: list[str]) -> bool:
        """Return whether a row has a cell for each named column, and no value beyond the header."""
        return not any(cells[len(self.record.cells) :]) and not any(self.record.cells[len(cells) :])

    @property
    def support(self) -> int:
        """The number of rows that fit this header, less the number that do not."""
        return 1 + sum(1 if self.fits(record.cells) else -1 for record in self.below)

    def units_line(self) -> int | None:
        """Return the line of a first row that is empty but for text such as kg above columns of numbers."""
        if len(self.below) < 3 or all(self.below[0].cells[: self.record.width]):
            return None
        columns = zip_longest(*(record.cells for record in self.below), fillvalue="")
        are_units = (
            not re.search(r"\d", cell)
            and cell.lower() not in MISSING
            and any(values)
            and all(map(_is_number, filter(None, values)))
            for cell, *values in columns
            if cell
        )
        return self.below[0].line if all(are_units) else None


def is_total(cells: list[str]) -> bool:
    """Return whether a row is the word Total, and then nothing but numbers."""
    label, *sums = list(filter(None, cells)) or [""]
    return bool(re.fullmatch(r"(?i)(grand )?totals?:?|sum", label) and sums and all(map(_is_number, sums)))


def find_header(top: list[str], needed: Collection[str], source: object) -> Header:
    """Return the first row with every `needed` column, or without any, the first as wide as the rest."""
    by_separator = {separator: records for separator in SEPARATORS if (records := _records(top, separator))}
    if "," not in by_separator:
        raise DataError(f"{source} is empty.")
    header = _by_shape(by_separator)
    if not needed:
        _require_unambiguous(header, source)
        return header

    def lacking(candidate: Header) -> list[str]:
        names = set(map(name_key, candidate.record.cells))
        return [name for name in needed if names.isdisjoint(map(name_key, columns_on_path(name)))]

    def score(candidate: Header) -> tuple[int, bool]:
        """Return the number of needed columns in a row, and whether it has several cells."""
        return len(needed) - len(lacking(candidate)), candidate.record.width > 1

    candidates = [
        _header_at(index, separator, records)
        for index in range(TITLE_LINES + 1)
        for separator, records in by_separator.items()
        if index < len(records)
    ]
    best = max(candidates, key=score)
    needed_in_best, _ = score(best)
    if needed_in_best and (score(best) > score(header) or best.record.line < header.record.line):
        header = best
    if missing := lacking(header):
        seen = ", ".join(filter(None, header.record.cells))[:300]
        raise MissingColumnError(
            f"{source} has no header row with the column {', '.join(missing)}; "
            f"line {header.record.line} has {seen}."
        )
    return header


def _records(top: list[str], separator: str) -> list[CsvRecord]:
    lines = io.StringIO(with_doubled_quotes("".join(top), separator), newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records, line = [], 0
    with suppress(csv.Error):  # if this is the separator, reading the rows reports the error
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                records.append(CsvRecord(reader.line_num, reader.line_num - line, cells))
            line = reader.line_num
    return records


def _header_at(index: int, separator: str, records: Sequence[CsvRecord]) -> Header:
    return Header(separator, list(records[:index]), records[index], list(records[index + 1 :]))


def _by_shape(by_separator: dict[str, list[CsvRecord]]) -> Header:
    """Choose the separator whose first wide row fits most of the rows below it."""
    headers = filter(None, (_first_wide(separator, records) for separator, records in by_separator.items()))
    return max(
        (header for header in headers if header.support > 0 or not header.above),
        key=lambda header: (header.support, -header.record.line, header.record.width),
        default=_header_at(0, ",", by_separator[","]),  # a table of one column
    )


def _first_wide(separator: str, records: list[CsvRecord]) -> Header | None:
    """Return the first row of at least the median width as a header, or None if there is none."""
    first = next((index for index, record in enumerate(records) if len(record.cells) > 1), None)
    if first is None or first > TITLE_LINES:
        return None
    median_width = median_high(record.width for record in records[first:])
    index, *later = (index for index in range(first, len(records)) if records[index].width >= median_width)
    for following in later:
        # A title can be that wide too, so move on while the next row has more names and holds only words.
        # The first column is not counted, since a header may leave it unnamed.
        cells, next_cells = records[index].cells, records[following].cells
        has_more_names = sum(map(bool, next_cells[1:])) > sum(map(bool, cells[1:]))
        if not (has_more_names and all(map(_is_word, filter(None, next_cells)))):
            break
        index = following
    return _header_at(index, separator, records)


def _require_unambiguous(header: Header, source: object) -> None:
    """Raise if a header that was chosen by its shape may be data, with the real header above it."""
    if not any(map(_is_word, header.record.cells)):
        raise DataError(f"{source} has no header row. Add one that names the columns.")
    if _is_like_rows_below(header):
        raise DataError(
            f"{source}, line {header.record.line}: this looks like a row of data, so the file has no header "
            "row. Add one that names the columns. If this is the header, name some with --features."
        )
    if not header.above:
        return
    last = header.above[-1]
    adjoins = last.line + 1 == header.record.line
    like_data = header.record.has_number or any('"' in name for name in header.record.cells)
    like_header = last.width > 1 or bool(re.search(f"[{SEPARATORS}]", last.cells[0]))
    outnumbered = len(header.above) > min(len(header.below) + 1, TITLE_LINES)
    if adjoins and (outnumbered or (like_data and like_header)):
        raise DataError(
            f"{source}: the header may be line {header.record.line}, or a line above it with fewer cells. "
            "Give every column a name, or put an empty line under the title."
        )


def _is_like_rows_below(header: Header) -> bool:
    """Return whether more of a row's cells are like the values below them than unlike, so that it is data."""
    names = header.record.cells
    if not _FIELD_NAMES.isdisjoint(map(name_key, names)):
        return False
    rows = [record.cells for record in header.below if record.cells != names]
    columns = zip_longest(names, *rows, fillvalue="")
    return sum(_similarity(name, list(filter(None, values))) for name, *values in columns if name) > 0


def _similarity(cell: str, values: list[str]) -> int:
    """Return 1 if a cell is like a column's values, -1 if it is unlike them, and 0 if they do not tell."""
    if cell in values:
        return 1
    shapes = Counter(map(_shape, values))
    if 2 * shapes[_shape(cell)] > len(values) and _shape(cell):
        return 1
    have_shapes = 2 * shapes[""] < len(values)
    are_categories = 0 < 5 * len(set(values)) <= len(values)
    return -1 if have_shapes or are_categories else 0


def _shape(cell: str) -> str:
    """Return what an id, a number, a date or an address shares with others of its kind. A word has none."""
    if re.fullmatch(r"\S+@\S+", cell):
        return "@"
    if not re.search(r"\d", cell):
        return ""
    if re.fullmatch(r"[-+]?[\d.,]+", cell):
        return "0"
    return "hash" if re.fullmatch(r"[\da-fA-F-]{16,}", cell) else re.sub(r"\d+", "0", cell)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d", cell))


def _is_word(cell: str) -> bool:
    """Return whether a cell holds a letter."""
    return bool(re.search(r"[^\W\d]", cell))
