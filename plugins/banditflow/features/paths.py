"""Nested features as columns, each named by its dotted path."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from banditflow.features.arrays import Features
from banditflow.schema import MAX_DEPTH

WHOLE = ""  # the path of an array that is all of a row's features
_Keeps = Callable[[str, Any], bool]


class Values(NamedTuple):
    rows: list[int]  # a row is there several times if several of its objects have this key
    values: list[Any]


def by_path(rows: Iterable[Features], keeps: _Keeps) -> dict[str, Values]:
    """An array of plain values is one value if `keeps` says so. Otherwise its items go by position."""
    columns: dict[str, Values] = defaultdict(lambda: Values([], []))

    for row, features in enumerate(rows):
        if _is_flat(features) and keeps(WHOLE, features):
            columns[WHOLE].rows.append(row)
            columns[WHOLE].values.append(features)
        else:
            _collect(columns, keeps, features, "", row, 1)
    return columns


def _collect(columns: dict[str, Values], keeps: _Keeps, nest: Any, prefix: str, row: int, depth: int) -> None:
    named = isinstance(nest, dict | Mapping)
    if not named and set(map(type, nest)) == {dict}:
        uses = Counter(chain.from_iterable(nest))
        records = [item for item in nest if any(uses[key] > 1 for key in item)]
        for item in nest:
            _collect(columns, keeps, item, prefix, row, depth + 1)
        for place, item in enumerate(records):
            _collect(columns, keeps, item, f"{prefix}{place}.", row, depth + 1)
        return
    for key, value in nest.items() if named else enumerate(nest):
        path = f"{prefix}{key}"
        if value is None:
            columns[path]  # so that it can be named as unused
        elif isinstance(value, (str, float, int)) or (_is_flat(value) and keeps(path, value)):
            places, values = columns[path]
            places.append(row)
            values.append(value)
        elif depth < MAX_DEPTH:
            _collect(columns, keeps, value, f"{path}.", row, depth + 1)


def _is_flat(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and bool(value) and {dict, list}.isdisjoint(map(type, value))


def drop_paths(features: Any, paths: Collection[str]) -> Any:
    """A copy without these paths. An array's item becomes null, so that the others keep their place."""
    return _without(features, {path.casefold() for path in paths}, "") if paths else features


def _without(features: Any, paths: set[str], prefix: str) -> Any:
    if not isinstance(features, dict | list) or not any(path.startswith(prefix) for path in paths):
        return features
    if isinstance(features, dict):
        named = ((key, f"{prefix}{key}".casefold()) for key in features)
        return {
            key: _without(features[key], paths, f"{path}.")
            for key, path in named
            if not _is_under(path, paths)
        }
    # An object in an array also goes by the array's own path.
    merged = (_without(item, paths, prefix) if isinstance(item, dict) else item for item in features)
    return [
        None if f"{prefix}{place}" in paths else _without(item, paths, f"{prefix}{place}.")
        for place, item in enumerate(merged)
    ]


def _is_under(path: str, paths: set[str]) -> bool:
    """A flattened table spells a nested field as one dotted key."""
    return path in paths or ("." in path and any(path.startswith(f"{each}.") for each in paths))
