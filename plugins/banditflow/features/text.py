"""Split a text into words, and a time into its parts."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from math import nan
from typing import Any

from banditflow.times import from_day_number, read_time, start_of

MAX_CHARACTERS = 2000
# All but white space and punctuation, since \w would cut Hindi or Thai at each vowel sign.
_WORD = re.compile(r"[^\s\x00-/:-@\[-`{-\xbf\u060c\u061f\u0964\u2000-\u206f\u3000-\u3004\u3008-\u303f]+")
# Scripts without spaces between words, and emoji.
_UNSPACED = re.compile(
    r"([\u0e00-\u109f\u1780-\u17ff\u2600-\u27bf\u3005-\u9fff\uac00-\ud7af\U0001f300-\U0003134f])"
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_CLOCK = re.compile(r"\d\d:\d\d")
# A spreadsheet's days from 1930 to 2049. As Unix seconds, they would all lie in the first day of 1970.
_DAY_NUMBERS = (10959, 54789)


def words(text: str) -> list[str]:
    """Return the words of `text` in lower case. In a script without spaces, every character is a word."""
    text = text[:MAX_CHARACTERS]
    if not text.isascii():
        text = _UNSPACED.sub(r" \1 ", unicodedata.normalize("NFKC", text))
    return _WORD.findall(text.casefold())


def has_several_words(text: str) -> bool:
    """Whether `text` has several words, and is not just a code with hyphens or dots."""
    return bool(re.search(r"\S[\s|;,]+\S", text) or len(_UNSPACED.findall(text, 0, 50)) > 1)


def time_parts(value: Any) -> tuple[float, float, float, float] | None:
    """Return the days since 1970, the hour, the weekday and the month, in the time zone of `value`.

    A part that `value` lacks is NaN. Return None if `value` is no time.
    """
    try:
        if not isinstance(value, str):
            moment = _time_of_number(value)
        elif _DATE.match(value):
            moment = datetime.fromisoformat(value)
        elif _CLOCK.match(value):
            moment = datetime.fromisoformat(f"1970-01-01T{value}")
            return nan, moment.hour + moment.minute / 60, nan, nan
        else:
            return None
    except (ValueError, TypeError, OverflowError, OSError):
        return None
    hour = moment.hour + moment.minute / 60
    return moment.toordinal() - 719163 + hour / 24, hour, moment.weekday(), moment.month


def _time_of_number(number: float) -> datetime:
    """Read a spreadsheet's day number, a date such as 20260301, or a Unix time in seconds or finer."""
    if _DAY_NUMBERS[0] <= number < _DAY_NUMBERS[1]:
        return from_day_number(number)
    if 19000101 <= number < 21000101:
        with suppress(ValueError):
            return start_of(read_time(number), "UTC")
    per_second = next((unit for unit in (1, 1e3, 1e6) if abs(number) < 1e11 * unit), 1e9)
    return datetime.fromtimestamp(number / per_second, UTC)
