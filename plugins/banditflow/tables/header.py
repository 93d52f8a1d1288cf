"""Which row of a CSV file is its header, and what separates its columns."""

import csv
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from statistics import median_high
from typing import NamedTuple

from banditflow.errors import DataError

SEPARATORS = ",;\t|"
TITLE_LINES = 30
SAMPLED_LINES = 100


class MissingColumnError(DataError):
    pass


class CsvRecord(NamedTuple):
    line: int  # where it ends
    cells: list[str]

    @property
    def reach(self) -> int:
        """How many cells it has, without the empty ones at its end."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell)

    @property
    def has_number(self) -> bool:
        return any(re.fullmatch(r"[-+]?[\d.,]*\d", cell) for cell in self.cells)


class Header(NamedTuple):
    separator: str
    above: list[CsvRecord]  # without empty rows, as are those below
    own: CsvRecord
    below: list[CsvRecord]

    def fits(self, cells: list[str]) -> bool:
        return not any(cells[len(self.own.cells) :]) and not any(self.own.cells[len(cells) :])

    @property
    def support(self) -> int:
        """The rows that it explains, less those that it does not."""
        return 1 + sum(1 if self.fits(record.cells) else -1 for record in self.below)


@lru_cache(maxsize=10_000)
def plain(column: str) -> str:
    """A column's name, whatever its letter case and spacing: `Event ID`, `event_id` and `eventId` are one."""
    return re.sub(r"[\s_-]+", "", column).casefold()


def find_header(top: list[str], needed: Collection[str], source: object) -> Header:
    """The first row with every `needed` column. With none to go by, the first that is as wide as the rest."""
    readings = {separator: records for separator in SEPARATORS if (records := _records(top, separator))}
    if "," not in readings:
        raise DataError(f"{source} is empty.")
    header = _by_shape(readings)
    if not needed:
        _require_certainty(header, source)
        return header
    wanted = set(map(plain, needed))

    def merit(each: Header) -> tuple[int, bool]:
        return len(wanted.intersection(map(plain, each.own.cells))), each.own.reach > 1

    others = [
        _at(place, separator, records)
        for place in range(TITLE_LINES + 1)
        for separator, records in readings.items()
        if place < len(records)
    ]
    best = max(others, key=merit)
    if merit(best)[0] and (merit(best) > merit(header) or best.own.line < header.own.line):
        header = best
    if missing := [name for name in needed if plain(name) not in map(plain, header.own.cells)]:
        seen = ", ".join(filter(None, header.own.cells))[:300]
        raise MissingColumnError(
            f"{source} has no header row with the column {', '.join(missing)}; "
            f"line {header.own.line} has {seen}."
        )
    return header


def _records(top: list[str], separator: str) -> list[CsvRecord]:
    reader, records = csv.reader(top, delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):  # reading the rows meets it again, if this is the separator
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                records.append(CsvRecord(reader.line_num, cells))
    return records


def _at(place: int, separator: str, records: Sequence[CsvRecord]) -> Header:
    return Header(separator, list(records[:place]), records[place], list(records[place + 1 :]))


def _by_shape(readings: dict[str, list[CsvRecord]]) -> Header:
    found = filter(None, (_first_wide(separator, records) for separator, records in readings.items()))
    likely = [each for each in found if each.support > 0 or not each.above]
    one_column = _at(0, ",", readings[","])
    return max(likely, key=lambda each: (each.support, -each.own.line, each.own.reach), default=one_column)


def _first_wide(separator: str, records: list[CsvRecord]) -> Header | None:
    first = next((place for place, record in enumerate(records) if len(record.cells) > 1), None)
    if first is None or first > TITLE_LINES:
        return None
    usual = median_high(record.reach for record in records[first:])
    place, *later = (place for place in range(first, len(records)) if records[place].reach >= usual)
    for following in later:
        # A title may be as wide as rows that end in empty cells. The first column of a header may be unnamed.
        own, other = records[place].cells, records[following].cells
        if sum(map(bool, other[1:])) <= sum(map(bool, own[1:])) or not all(
            map(_is_word, filter(None, other))
        ):
            break
        place = following
    return _at(place, separator, records)


def _require_certainty(header: Header, source: object) -> None:
    if not any(map(_is_word, header.own.cells)):
        raise DataError(f"{source} has no header row. Add one that names the columns.")
    if not header.above:
        return
    last = header.above[-1]
    adjoins = last.line + 1 == header.own.line
    like_data = header.own.has_number or any('"' in name for name in header.own.cells)
    like_header = last.reach > 1 or bool(re.search(f"[{SEPARATORS}]", last.cells[0]))
    outnumbered = len(header.above) > min(len(header.below) + 1, TITLE_LINES)
    if adjoins and (outnumbered or (like_data and like_header)):
        raise DataError(
            f"{source}: the header may be line {header.own.line}, or a line above it that has fewer cells. "
            "Give every column a name, or put an empty line under the title."
        )


def _is_word(cell: str) -> bool:
    return bool(re.search(r"[^\W\d]", cell))
