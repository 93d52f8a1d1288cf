"""Spellings that mean the same feature: a number in quotes, and a list of keys and values."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

MAX_CATEGORIES = 100  # a field with more values holds ids
# As JSON writes a number. So 007 and +33612345678 stay text.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,39})(?P<fraction>(?:\.\d+)?(?:[eE][-+]?\d\d?)?)", re.ASCII)
_AMOUNT = r"(?P<whole>[1-9]\d{0,2}(?:,\d{3})+|\d{1,15})(?:[.,](?P<cents>\d\d?))?"
_PRICE = re.compile(rf"(?P<sign>[$€£¥] ?)?{_AMOUNT}(?(sign)|(?: ?[$€£¥]| [A-Z]{{3}}))", re.ASCII)
_ENTRY_KEYS = {"key", "value"}


def unquoted(value: Any) -> Any:
    """Return text such as "41" or "0.5" as that number, other text in NFC, and the rest as it is."""
    if not isinstance(value, str):
        return value
    if match := _NUMBER.fullmatch(value):
        return float(value) if match["fraction"] else int(value)
    return to_nfc(value)


def to_nfc(text: str) -> str:
    """Return text in Unicode's composed form, since macOS writes an accent as a character of its own."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def number_in(value: Any) -> Any:
    """Return the number in a value such as 41, "41" or "15.00 USD". Return None for any other text."""
    if not isinstance(value := unquoted(value), str):
        return value
    if match := _PRICE.fullmatch(value):
        return float(f"{match['whole'].replace(',', '')}.{match['cents'] or 0}")
    return None


def label_of(value: Any) -> str:
    """Return a number or text as a category. 7, 7.0, "7" and "7.0" give the same one."""
    value = unquoted(value)
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return str(int(value) if is_whole else value)


def may_be_codes(texts: Collection[str]) -> bool:
    """Whether the different numbers that a field has in quotes may name things, as postcodes do."""
    return len(texts) <= MAX_CATEGORIES or all(map(str.isdigit, texts))


def is_entry(item: Any) -> bool:
    """Whether an array's item is an object of `key` and `value`, as Google Analytics exports them."""
    return type(item) is dict and item.keys() == _ENTRY_KEYS and type(item["key"]) is str


def as_object(items: list[Any]) -> dict[str, Any] | None:
    """Return an array of entries as one object. Return None for any other array, or if a key repeats."""
    if not all(map(is_entry, items)):
        return None
    by_key = {item["key"]: _typed_value(item["value"]) for item in items}
    return by_key if len(by_key) == len(items) else None


def typed_keys(value: Any) -> list[str]:
    """Return the keys of an entry's value, if it is an object like {"string_value": null, "int_value": 7}."""
    return [key for key in value if key.endswith("_value")] if type(value) is dict else []


def _typed_value(value: Any) -> Any:
    """Return an entry's value, or what it has under the one typed key that is not null."""
    if not (keys := typed_keys(value)):
        return value
    return next((value[key] for key in keys if value[key] is not None), None)
