"""What one cell of a user's table means. Each reader raises ValueError with what it wanted."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from dateutil import parser
from pydantic_core import from_json

from banditflow.errors import DataError

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "\\n"})
_FLAGS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?", re.ASCII)
_CODE = re.compile(r"0\d+")  # such as a postcode
_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_UNSET = datetime(1, 1, 1, tzinfo=UTC)


def as_number(text: str, separator: str) -> float | None:
    """None if it is not one. A decimal comma counts unless commas separate the columns."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text):
        return float(text)
    return float(text.replace(",", ".")) if separator != "," and _DECIMAL_COMMA.fullmatch(text) else None


def feature(text: str, separator: str) -> float | bool | str | None:
    """A CSV cell as an application would send it: a number, true or false, a category, or missing."""
    if (value := as_number(text, separator)) is not None and not _CODE.fullmatch(text):
        return value
    lower = text.lower()
    return None if lower in MISSING else _FLAGS[lower] if lower in ("true", "false") else text


def number(value: Any, separator: str) -> float:
    if isinstance(value, str):
        value = _FLAGS.get(value.lower(), as_number(value.strip(), separator))
    if not isinstance(value, int | float | Decimal) or not -1e15 <= value <= 1e15:
        raise ValueError("is not a plain number")
    return float(value)


def name(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | dict | float) or len(str(value)) > 1000:
        raise ValueError("is not text of up to 1000 characters, or a whole number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def flag(value: Any) -> bool:
    if (found := _FLAGS.get(str(value).lower().removesuffix(".0"))) is None:
        raise ValueError("is not true or false")
    return found


def nested(value: Any) -> list[Any] | dict[str, Any]:
    try:
        value = from_json(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, list | dict):
        raise ValueError("is not a JSON array or object")
    return value


class Times:
    """Reads one column's times as epoch seconds. A time without a zone is UTC."""

    def __init__(self, column: Callable[[], Iterable[Any]], source: object) -> None:
        self._column, self._source = column, source

    def __call__(self, value: Any, separator: str) -> float:
        try:
            seconds = self._seconds(value, separator)
        except (ValueError, OverflowError, TypeError):
            seconds = 0
        if not 1e8 <= seconds < 1e11:  # smaller numbers are a spreadsheet's days, or a counter
            raise ValueError("is not a date, or a time since 1970 in seconds or finer")
        return seconds

    def _seconds(self, value: Any, separator: str) -> float:
        if isinstance(value, date):
            value = value.isoformat()
        text = str(value).strip()
        if not re.fullmatch(r"(19|20)\d{6}", text) and (amount := as_number(text, separator)) is not None:
            if re.fullmatch(r"\d[.,]\d{1,6}E\+\d\d", text):
                raise ValueError("a spreadsheet has rounded it")
            return next((amount / unit for unit in (1, 1e3, 1e6, 1e9) if amount / unit < 1e11), 0)
        try:
            moment = datetime.fromisoformat(text.upper())
        except ValueError:
            moment = self._spelled(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _spelled(self, text: str) -> datetime:
        day_first = False
        if found := _DAY_AND_MONTH.search(text):
            day_first = found[2] == "." or (found[1] != found[3] and self._is_day_first(text))
        # dateutil reads GMT+1 as POSIX does, with the sign reversed.
        text = re.sub(r"(?i)(GMT|UTC)(?=[+-]\d)", "", text)
        return parser.parse(text, default=_UNSET, dayfirst=day_first, tzinfos=_zone)

    def _is_day_first(self, example: str) -> bool:
        if len(self._orders) != 1:
            raise DataError(
                f"{self._source}: in {example!r}, the day may come first or second, and the other dates do "
                "not settle it. Write dates like 2026-03-01."
            )
        return True in self._orders

    @cached_property
    def _orders(self) -> set[bool]:
        dates = filter(None, (_DAY_AND_MONTH.search(str(value)) for value in self._column()))
        pairs = {(int(found[1]), int(found[3])) for found in dates}
        return {first > 12 for first, second in pairs if (first > 12) != (second > 12)}


def _zone(abbreviation: str | None, offset: int | None) -> int:
    if abbreviation and offset is None:
        raise ValueError("several zones share such a name")
    return offset or 0
