"""Read one cell of a user's table. Each reader raises ValueError, saying what the cell is not."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, TypeVar

from banditflow.errors import DataError
from banditflow.runtime import cached_property
from banditflow.schema import MAX_NAME, MAX_REWARD
from banditflow.tables import repeated_keys
from banditflow.values import EXACT_FLOATS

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
_Value = TypeVar("_Value")


def as_number(text: str, separator: str) -> float | None:
    """Return text as a number, or None. A decimal comma counts unless commas separate the columns."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text):
        return float(text)
    return float(text.replace(",", ".")) if separator != "," and _DECIMAL_COMMA.fullmatch(text) else None


class NumberReader:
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


def read_as(what: str, read: Callable[[Any], _Value], value: Any) -> _Value:
    """Apply a reader. Its error then names `what` the value is, and has the value as a second argument."""
    try:
        return read(value)
    except ValueError as error:
        raise ValueError(f"{what} {error}", value) from None


def number(value: Any) -> float:
    """Return a value as a float, if it is a number within the limit for rewards."""
    if not isinstance(value, int | float | Decimal) or not -MAX_REWARD <= value <= MAX_REWARD:
        raise ValueError("is not a plain number")
    return float(value)


def name(value: Any) -> str:
    """Return a value as an id or an action."""
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_FLOATS:
        value = int(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | dict | float) or len(str(value)) > MAX_NAME:
        raise ValueError(f"is not text of up to {MAX_NAME} characters, or a whole number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def flag(value: Any) -> bool:
    """Return a value such as yes, 0 or TRUE as a boolean."""
    if (truth := _FLAGS.get(str(value).lower().removesuffix(".0"))) is None:
        raise ValueError("is not true or false")
    return truth


def parsed(value: Any) -> Any:
    """Return the JSON array or object that a text holds, or else None. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return repeated_keys.parse(value.encode())[0] if value.lstrip().startswith(("[", "{")) else None
    except ValueError:
        return None


def nested(value: Any) -> list[Any] | dict[str, Any]:
    """Return a value, or its JSON text, as a list or a dictionary."""
    if not isinstance(container := parsed(value), list | dict):
        raise ValueError("is not a JSON array or object")
    return container
