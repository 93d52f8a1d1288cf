"""Work out what each column of a header is for: a field, a feature, or nothing."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from banditflow.errors import DataError
from banditflow.tables.cells import from_json_text
from banditflow.tables.header import columns_on_path, plain

MAX_UNUSED = 100
Path = tuple[str, ...]  # a column, and then the keys that lead to a value inside it


class Plan(NamedTuple):
    """What each column of one header is for."""

    fields: dict[str, Path]
    features: dict[str, Path] | None  # by the feature's name; None if one column holds them all
    inner_fields: list[Path]  # the fields that lie inside a column, and so are no part of its features
    negate_reward: bool  # its column holds a cost
    others: list[tuple[str, str]]  # the plain and the original name of each column that is not a field


class ColumnNames:
    """The names that a user gave for fields and features, and how they match a header."""

    def __init__(
        self, source: object, fields: Mapping[str, str], wanted: Collection[str], features: Sequence[str]
    ) -> None:
        """`fields` has a column's name for every field, wanted or not, or "" for none."""
        self._source, self._fields, self._wanted, self._features = source, fields, wanted, features
        self.unused: dict[str, None] = {}  # an ordered set
        self.plan = lru_cache(maxsize=1000)(self._plan)

    def _plan(self, header: tuple[str, ...]) -> Plan:
        matched = {
            field: path for field, name in self._fields.items() if name and (path := find(name, header))
        }
        alias = find("excludedActions", header) if self._fields.get("exclude") == "exclude" else None
        if alias and matched.setdefault("exclude", alias) != alias:
            raise DataError(
                f"{self._source} has {matched['exclude'][0]} and {alias[0]}, which mean the same. Keep one."
            )
        negated = [
            field for field, path in matched.items() if _minuses(self._fields[field]) > _minuses(path[0])
        ]
        if wrong := next((field for field in negated if field != "reward"), None):
            raise DataError(
                f"{self._source} has no column {self._fields[wrong]}. "
                f"Only a reward can be negated, not {wrong}."
            )
        fields = {field: path for field, path in matched.items() if field in self._wanted}
        features = None
        if "observation" in self._wanted and ("observation" not in matched or self._features):
            fields.pop("observation", None)
            features = self._feature_paths(header, taken=matched.values())
        if len(self.unused) < MAX_UNUSED:
            used = {path[0] for path in (*fields.values(), *(features or {}).values())}
            self.unused |= {column: None for column in header if column not in used}
        skipped = {*fields.values(), find("received_at", header)}
        others = sorted((plain(column), column) for column in header if (column,) not in skipped)
        inner_fields = [path for path in matched.values() if len(path) > 1]
        return Plan(fields, features, inner_fields, negate_reward=bool(negated), others=others)

    def _feature_paths(self, header: tuple[str, ...], taken: Collection[Path]) -> dict[str, Path]:
        features: dict[str, Path] = {}
        for name in self._features or ["*"]:
            if "*" in name and (columns := matching(name, header)):
                features |= {column: (column,) for column in columns if (column,) not in taken}
            elif path := find(name.removesuffix(".*"), header):
                features[name.removesuffix(".*")] = path
        return features


def find(name: str, header: Collection[str]) -> Path | None:
    """Return the path that a name stands for. A leading minus is dropped, unless the column has it too."""
    if name in header:
        return (name,)
    if name.startswith("-"):
        same = ((column,) for column in header if column.casefold() == name.casefold())
        return next(same, None) or find(name[1:], header)
    by_plain_name = _by_plain_name(tuple(header))
    for start in columns_on_path(name):
        if (column := by_plain_name.get(plain(start))) and "*" not in name.removeprefix(start):
            return column, *name.removeprefix(start).split(".")[1:]
    return None


def matching(pattern: str, header: Collection[str]) -> list[str]:
    """Return the columns that match a name with the wildcard `*`."""
    return [column for column in header if fnmatchcase(plain(column), plain(pattern).replace("[", "[[]"))]


def value_at(value: Any, keys: Sequence[str]) -> Any:
    """Return what lies under these keys in a nested value or in its JSON text, or None."""
    for key in keys:
        nest = from_json_text(value) if isinstance(value, str) else value
        if (inner := _key_in(nest, key)) is None:
            return None
        value = nest[inner]  # type: ignore[index]
    return value


def without(value: Any, keys: Sequence[str]) -> Any:
    """Return a copy of a nested value without what lies under these keys."""
    nest: Any = from_json_text(value) if isinstance(value, str) else value
    if (key := _key_in(nest, keys[0])) is None:
        return value
    nest = nest.copy()
    nest[key] = without(nest[key], keys[1:]) if keys[1:] else None
    if isinstance(nest, dict) and not keys[1:]:
        del nest[key]
    return nest


def _key_in(nest: Any, name: str) -> str | int | None:
    """Return the key or position that a name stands for, whatever its letter case and spacing."""
    if isinstance(nest, dict):
        return name if name in nest else next((key for key in nest if plain(str(key)) == plain(name)), None)
    return int(name) if isinstance(nest, list) and name.isdecimal() and int(name) < len(nest) else None


@lru_cache(maxsize=1)
def _by_plain_name(header: tuple[str, ...]) -> dict[str, str]:
    return {plain(column): column for column in header}


def _minuses(name: str) -> int:
    return len(name) - len(name.lstrip("-"))
