"""Read one cell of a user's table. Each reader raises ValueError, saying what the cell is not."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cached_property
from typing import Any

from dateutil import parser

from banditflow.errors import DataError
from banditflow.schema import MAX_NAME, MAX_REWARD
from banditflow.tables import repeated_keys
from banditflow.times import ISO_TIME, read_event_time, start_of, to_ms

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "\\n"})
# In a column of ids, only as programs write them: a customer may be called Nan.
MISSING_NAMES = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N"})
_FLAGS = dict.fromkeys(("true", "t", "yes", "1"), True) | dict.fromkeys(("false", "f", "no", "0"), False)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?", re.ASCII)
_WITH_THOUSANDS = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<mark>[.,' \xa0\u202f])\d{3}((?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d+)?"
)
ERROR_VALUES = frozenset({"inf", "-inf", "#div/0!", "#value!", "#num!", "#ref!"})
_LEADING_ZERO = re.compile(r"0\d+")  # a code, such as a postcode, and not a number
_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_SERIAL_DAYS = range(36526, 54789)  # a spreadsheet's numbers for the days of 2000 to 2049
_SERIAL_DAY_OF_1970 = 25569
_DEFAULT_DATE = datetime(1, 1, 1, tzinfo=UTC)


def as_number(text: str, separator: str) -> float | None:
    """Return text as a number, or None. A decimal comma counts unless commas separate the columns."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text):
        return float(text)
    return float(text.replace(",", ".")) if separator != "," and _DECIMAL_COMMA.fullmatch(text) else None


class Numbers:
    """Reads one table's numbers. Its other cells settle whether 1.200 or 1,200 is over a thousand."""

    def __init__(self, separator: str, values: Callable[[], Iterable[Any]], source: object) -> None:
        self._separator, self._values, self._source = separator, values, source

    def __call__(self, value: Any) -> float:
        if isinstance(value, str):
            value = _FLAGS[value.lower()] if value.lower() in _FLAGS else self._read(value.strip())
        return number(value)

    def feature(self, text: str) -> float | bool | str | None:
        """Return a CSV cell as an application would send it: a number, a boolean, a category or None."""
        if (value := self._read(text)) is not None and not _LEADING_ZERO.fullmatch(text):
            return value
        lower = text.lower()
        if lower in MISSING or lower in ERROR_VALUES:
            return None
        return _FLAGS[lower] if lower in ("true", "false") else text

    def _read(self, text: str) -> float | None:
        grouped = _WITH_THOUSANDS.fullmatch(text)
        if grouped and (grouped["decimals"] or self._separates_thousands(grouped["mark"], text)):
            return float(text.replace(grouped["mark"], "").replace(",", "."))
        return as_number(text, self._separator)

    def _separates_thousands(self, mark: str, example: str) -> bool:
        """Return whether a mark separates thousands in this file."""
        if mark == ".":
            return self._separator != "," and "," in self._decimal_marks
        if mark == "," and self._separator != "," and not self._decimal_marks:
            raise DataError(
                f"{self._source}: the comma in {example!r} may mark decimals or thousands, and the other "
                "numbers do not settle it. Write numbers like 1234.5."
            )
        return mark != "," or "," not in self._decimal_marks

    @cached_property
    def _decimal_marks(self) -> set[str]:
        texts = (text for text in map(str, self._values()) if not _WITH_THOUSANDS.fullmatch(text))
        return {match[1] for text in texts if (match := re.fullmatch(r"[-+]?\d+([.,])\d+", text))}


def number(value: Any) -> float:
    """Return a value as a float, if it is a number within the limit for rewards."""
    if not isinstance(value, int | float | Decimal) or not -MAX_REWARD <= value <= MAX_REWARD:
        raise ValueError("is not a plain number")
    return float(value)


def name(value: Any) -> str:
    """Return a value as an id or an action."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | dict | float) or len(str(value)) > MAX_NAME:
        raise ValueError(f"is not text of up to {MAX_NAME} characters, or a whole number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def flag(value: Any) -> bool:
    """Return a value such as yes, 0 or TRUE as a boolean."""
    if (parsed := _FLAGS.get(str(value).lower().removesuffix(".0"))) is None:
        raise ValueError("is not true or false")
    return parsed


def from_json_text(text: str) -> list[Any] | dict[str, Any] | None:
    """Return the JSON array or object that text holds, or None."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        parsed: list[Any] | dict[str, Any] = repeated_keys.parse(text.encode())[0]
    except ValueError:
        return None
    return parsed


def nested(value: Any) -> list[Any] | dict[str, Any]:
    """Return a value, or its JSON text, as a list or a dictionary."""
    value = from_json_text(value) if isinstance(value, str) else value
    if not isinstance(value, list | dict):
        raise ValueError("is not a JSON array or object")
    return value


class Times:
    """Reads one column's times as epoch seconds. It also knows the spellings that spreadsheets write.

    Without a `zone`, a date, a midnight, or a time that names no zone stays ISO text.
    """

    def __init__(self, column: Callable[[], Iterable[Any]], source: object, zone: str | None = "UTC") -> None:
        self._column, self._source, self._zone = column, source, zone
        self._holds_serial_days: bool | None = None

    def __call__(self, value: Any, separator: str) -> float | str:
        moment = self._read(value, separator)
        if self._zone or (isinstance(moment, datetime) and moment.tzinfo and not _is_midnight(moment)):
            return to_ms(start_of(moment, self._zone or "UTC")) / 1000
        return moment.isoformat()

    def _read(self, value: Any, separator: str) -> datetime | date:
        text = str(value).strip()
        if re.fullmatch(r"\d[.,]\d{1,6}E\+\d\d", text):
            raise ValueError("has been rounded by a spreadsheet")
        if (number := as_number(text, separator)) is None:
            return read_event_time(self._parse_if_not_iso(value))
        if _SERIAL_DAYS.start <= number < _SERIAL_DAYS.stop:
            return datetime.fromtimestamp(self._from_serial_days(number, separator), UTC).replace(tzinfo=None)
        return read_event_time(number)

    def _parse_if_not_iso(self, value: Any) -> Any:
        """Return a time such as 1 Mar 2026 as a datetime or a date, and any other value as it is."""
        if isinstance(value, str) and not re.match(ISO_TIME, value.strip().upper()):
            with suppress(ValueError, OverflowError, TypeError):
                moment = self.parse_text(value.strip())
                return moment if ":" in value or not _is_midnight(moment) else moment.date()
        return value

    def _from_serial_days(self, days: float, separator: str) -> float:
        if self._holds_serial_days is None:
            self._holds_serial_days = _are_serial_days(
                as_number(str(value), separator) for value in self._column()
            )
        if not self._holds_serial_days:
            raise ValueError(
                "is not a date, but a counter or a spreadsheet's day number that has lost its seconds "
                "(format the column as date and time)"
            )
        return round((days - _SERIAL_DAY_OF_1970) * 86400, 3)

    def parse_text(self, text: str) -> datetime:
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


def _is_midnight(moment: datetime | date) -> bool:
    return not isinstance(moment, datetime) or moment.time() == time()


def _are_serial_days(column: Iterable[float | None]) -> bool:
    """Return whether a column holds a spreadsheet's days, to the second, rather than a counter."""
    inside = outside = 0
    has_seconds = False
    for days in filter(None, column):
        if _SERIAL_DAYS.start <= days < _SERIAL_DAYS.stop:
            inside += 1
            # A second takes five decimals. A 32-bit float shows more, but moves in steps of 1/256.
            has_seconds = has_seconds or (round(days, 4) != days and not (days * 256).is_integer())
        else:
            outside += days < 1e8  # larger numbers are Unix times
    return has_seconds and inside >= 9 * outside  # at least nine in ten are in range


def _require_offset(abbreviation: str | None, offset: int | None) -> int | None:
    """Return a zone's offset for dateutil. Raise for a bare abbreviation such as CST, which is ambiguous."""
    if abbreviation and offset is None:
        raise ValueError("several zones share such a name")
    return offset
