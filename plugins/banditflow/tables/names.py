"""Match the names that a user gives to a table's columns, and to dotted paths inside their cells."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from banditflow.features.spelling import to_nfc
from banditflow.tables.cells import parsed

ColumnPath = tuple[str, ...]  # a column, and then the keys that lead to a value inside it


@lru_cache(maxsize=10_000)
def name_key(column: str) -> str:
    """Return a column's name without case and spacing, so that `Event ID` and `eventId` match `event_id`."""
    return re.sub(r"[\s_-]+", "", to_nfc(column)).casefold()


def snake_case(column: str) -> str:
    """Return a column's name in lower case, with underscores for its spaces."""
    return "_".join(column.lower().split())


def columns_on_path(name: str) -> list[str]:
    """Return the columns that may hold a dotted path, the longest first: a.b.c, a.b and a."""
    keys = name.split(".")
    return [".".join(keys[:length]) for length in range(len(keys), 0, -1)]


def find(name: str, header: Collection[str]) -> ColumnPath | None:
    """Return the path that a name stands for. A leading minus is dropped, unless the column has it too."""
    if name in header:
        return (name,)
    if name.startswith("-"):
        same = ((column,) for column in header if column.casefold() == name.casefold())
        return next(same, None) or find(name[1:], header)
    by_name_key = _by_name_key(tuple(header))
    for start in columns_on_path(name):
        if (column := by_name_key.get(name_key(start))) and "*" not in name.removeprefix(start):
            return column, *name.removeprefix(start).split(".")[1:]
    return None


def matching(pattern: str, header: Collection[str]) -> list[str]:
    """Return the columns that match a name with the wildcard `*`."""
    return [
        column for column in header if fnmatchcase(name_key(column), name_key(pattern).replace("[", "[[]"))
    ]


def value_at(value: Any, keys: Sequence[str]) -> Any:
    """Return what lies under these keys in a nested value or in its JSON text, or None."""
    for key in keys:
        container = parsed(value)
        if (inner := _key_in(container, key)) is None:
            return None
        value = container[inner]
    return value


def without_path(value: Any, keys: Sequence[str]) -> Any:
    """Return a copy of a nested value without what lies under these keys."""
    container = parsed(value)
    if (key := _key_in(container, keys[0])) is None:
        return value
    container = container.copy()
    container[key] = without_path(container[key], keys[1:]) if keys[1:] else None
    if isinstance(container, dict) and not keys[1:]:
        del container[key]
    return container


def _key_in(container: Any, name: str) -> str | int | None:
    """Return the key or position that a name stands for, whatever its letter case and spacing."""
    if isinstance(container, list):
        return int(name) if name.isdecimal() and int(name) < len(container) else None
    if not isinstance(container, dict):
        return None
    if name in container:
        return name
    return next((key for key in container if name_key(str(key)) == name_key(name)), None)


@lru_cache(maxsize=1)
def _by_name_key(header: tuple[str, ...]) -> dict[str, str]:
    return {name_key(column): column for column in header}
