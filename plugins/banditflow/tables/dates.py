"""Read dates and times as spreadsheets write them. `times.read_time` reads ISO 8601 and Unix times."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Any

from dateutil import parser

from banditflow.errors import DataError
from banditflow.runtime import cached_property
from banditflow.tables.cells import as_number
from banditflow.times import EPOCH_UNITS, ISO_TIME, from_day_number, read_event_time, start_of, to_seconds

# Such as 01/03/2026, 1 Mar 2026 or 2026/3/1, with or without a time.
LOCAL_DATE = r"^(\d\d?[/. -](\d\d?|[A-Za-z]{3,9})[/. -]\d{4}|\d{4}/\d\d?/\d\d?)( \d\d?:\d\d.{0,9})?$"
_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_DEFAULT_DATE = datetime(1, 1, 1, tzinfo=UTC)
_DAY_NUMBERS = (36526, 54789)  # a spreadsheet's, from 2000 to 2049
_FIRST_UNIX_TIME = EPOCH_UNITS[0][0]


class TimeReader:
    """Reads the times of one column. `column` yields all its cells, which settle the ambiguous ones."""

    def __init__(self, column: Callable[[], Iterable[Any]], source: object, zone: str | None = "UTC") -> None:
        self._column, self._source, self._zone = column, source, zone

    def timestamp(self, value: Any, separator: str = ",") -> float | str:
        """Return an event's time as epoch seconds.

        Without a `zone`, a date, a midnight, or a time that names no zone stays ISO text.
        """
        moment = self._read(value, separator)
        if self._zone or (isinstance(moment, datetime) and moment.tzinfo and not _is_midnight(moment)):
            return to_seconds(start_of(moment, self._zone or "UTC"))
        return moment.isoformat()

    def respelled(self, value: Any) -> Any:
        """Return a feature such as 01/03/2026 in ISO 8601, and any other value as it is."""
        if isinstance(value, str) and re.match(LOCAL_DATE, value):
            with suppress(ValueError, OverflowError):
                return self._parse_text(value).replace(tzinfo=None).isoformat().removesuffix("T00:00:00")
        return value

    def _read(self, value: Any, separator: str) -> datetime | date:
        text = str(value).strip()
        if re.fullmatch(r"\d[.,]\d{1,6}E\+\d\d", text):
            raise ValueError("has been rounded by a spreadsheet")
        if (number := as_number(text, separator)) is None:
            return read_event_time(self._parse_if_not_iso(value))
        if not _is_day_number(number):
            return read_event_time(number)
        if not self._holds_day_numbers:
            raise ValueError(
                "is not a date, but a counter or a spreadsheet's day number that has lost its seconds "
                "(format the column as date and time)"
            )
        return from_day_number(number)

    def _parse_if_not_iso(self, value: Any) -> Any:
        """Return a time such as 1 Mar 2026 as a datetime or a date, and any other value as it is."""
        if isinstance(value, str) and not re.match(ISO_TIME, value.strip().upper()):
            with suppress(ValueError, OverflowError, TypeError):
                moment = self._parse_text(value.strip())
                return moment if ":" in value or not _is_midnight(moment) else moment.date()
        return value

    def _parse_text(self, text: str) -> datetime:
        """Parse a time in any usual spelling. The column's other dates settle whether the day comes first."""
        day_first = False
        if match := _DAY_AND_MONTH.search(text):
            day_first = match[2] == "." or (match[1] != match[3] and self._is_day_first(text))
        # dateutil reads GMT+1 as POSIX does, with the sign reversed.
        text = re.sub(r"(?i)(GMT|UTC)(?=[+-]\d)", "", text)
        return parser.parse(text, default=_DEFAULT_DATE, dayfirst=day_first, tzinfos=_require_offset)

    def _is_day_first(self, example: str) -> bool:
        if len(self._day_first_evidence) != 1:
            raise DataError(
                f"{self._source}: in {example!r}, the day may come first or second, and the other dates do "
                "not settle it. Write dates like 2026-03-01."
            )
        return True in self._day_first_evidence

    @cached_property
    def _day_first_evidence(self) -> set[bool]:
        """Whether the day comes first, according to each date in the column that has a number over 12."""
        dates = filter(None, (_DAY_AND_MONTH.search(str(value)) for value in self._column()))
        pairs = {(int(match[1]), int(match[3])) for match in dates}
        return {first > 12 for first, second in pairs if (first > 12) != (second > 12)}

    @cached_property
    def _holds_day_numbers(self) -> bool:
        """Whether the column holds a spreadsheet's days, to the second, rather than a counter."""
        inside = outside = 0
        has_seconds = False
        for days in filter(None, (as_number(str(value), ";") for value in self._column())):  # 0,5 or 0.5
            if _is_day_number(days):
                inside += 1
                # A second takes five decimals. A 32-bit float shows more, but moves in steps of 1/256.
                has_seconds = has_seconds or (round(days, 4) != days and not (days * 256).is_integer())
            else:
                outside += days < _FIRST_UNIX_TIME
        return has_seconds and inside >= 9 * outside  # at least nine in ten are in range


def _is_day_number(number: float) -> bool:
    return _DAY_NUMBERS[0] <= number < _DAY_NUMBERS[1]


def _is_midnight(moment: datetime | date) -> bool:
    return not isinstance(moment, datetime) or moment.time() == time()


def _require_offset(abbreviation: str | None, offset: int | None) -> int | None:
    """Return a zone's offset for dateutil. Raise for a bare abbreviation such as CST, which is ambiguous."""
    if abbreviation and offset is None:
        raise ValueError("several zones share such a name")
    return offset
