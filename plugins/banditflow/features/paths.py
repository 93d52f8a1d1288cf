"""The walk over nested features, which names every value by its dotted path, such as `cart.0.price`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from banditflow.features.arrays import Features
from banditflow.features.columns import FeatureColumns
from banditflow.features.spelling import as_object, is_entry, typed_keys
from banditflow.schema import MAX_DEPTH

WHOLE, WHOLE_NAME = "", "the whole array"  # the path and name of an array that is all of a row's features
NAMED_SHARE = 0.05  # a key or value in fewer of the rows may identify a person
_ADDRESS = re.compile(r"[^.]@")  # as in an email address, but not in a key such as @type
Keys = tuple[str | int, ...]  # the keys and array positions that lead to a value
Leaf = tuple[str, Keys, Any]  # a dotted path, the keys, and the value
_CONTAINERS = frozenset({dict, list})
_Keeps = Callable[[str, Any], bool]
Merge = Callable[[list[Leaf]], list[Leaf]]


class PathValues(NamedTuple):
    """The values of one path in many rows."""

    rows: list[int]  # the row of each value; a row repeats if several of its objects have the key
    values: list[Any]


def leaves(
    features: Features, merge: Merge | None = None, keeps: _Keeps | None = None, *, unpacks: bool = False
) -> list[Leaf]:
    """Return every string, number and null in `features`, down to MAX_DEPTH.

    :param merge: If given, an array of objects reads as one object, whose leaves pass through this function.
        Objects that share a key may be records whose order matters, so they are also named by their order.
    :param keeps: Given a path and its array, says whether the whole array is one leaf.
    :param unpacks: Whether, with `merge`, an array of `key` and `value` objects reads as those keys' values.
    """
    if keeps and type(features) is not dict and keeps(WHOLE, features):
        return [(WHOLE, (), features)]
    return _walk(features, "", (), merge, keeps, unpacks)


def _walk(
    container: Any, prefix: str, parents: Keys, merge: Merge | None, keeps: _Keeps | None, unpacks: bool
) -> list[Leaf]:
    is_object = type(container) is dict or (type(container) is not list and isinstance(container, Mapping))
    if (
        merge
        and not is_object
        and len(container)
        and type(container[0]) is dict
        and set(map(type, container)) == {dict}
    ):
        if unpacks and (unpacked := as_object(container)):
            return _walk(unpacked, prefix, parents, merge, keeps, unpacks)
        if len(parents) + 1 >= MAX_DEPTH:
            return []
        return _walk_objects(container, prefix, parents, merge, keeps, unpacks)
    result = []
    for key, value in container.items() if is_object else enumerate(container):
        path, keys = f"{prefix}{key}", parents + (key,)  # noqa: RUF005 - quicker than unpacking
        is_scalar = isinstance(value, (float, str, int)) or value is None
        if is_scalar or (keeps and type(value) is not dict and keeps(path, value)):
            result.append((path, keys, value))
        elif len(keys) < MAX_DEPTH:
            result += _walk(value, f"{path}.", keys, merge, keeps, unpacks)
    return result


def _walk_objects(
    objects: Any, prefix: str, parents: Keys, merge: Merge, keeps: _Keeps | None, unpacks: bool
) -> list[Leaf]:
    all_keys: set[str] = set()
    shared_keys: set[str] = set()
    for item in objects:
        shared_keys |= all_keys.intersection(item)
        all_keys.update(item)
    merged, by_order, order = [], [], 0
    for position, item in enumerate(objects):
        merged += (item_leaves := _walk(item, prefix, (*parents, position), merge, keeps, unpacks))
        if shared_keys.isdisjoint(item):
            continue
        if keeps:  # its answer may depend on the path
            by_order += _walk(item, f"{prefix}{order}.", (*parents, position), merge, keeps, unpacks)
        else:
            for path, keys, value in item_leaves:
                by_order.append((f"{prefix}{order}.{path.removeprefix(prefix)}", keys, value))
        order += 1
    return merge(merged) + by_order


def by_path(
    rows: Iterable[Features], keeps: _Keeps | None = None, *, unpacks: bool = False
) -> dict[str, PathValues]:
    """Return the values of every path in `rows`. A path that is always null is listed, with no values.

    An array of plain values is one value if `keeps` says so. Otherwise its items are named by position.
    """
    if isinstance(rows, FeatureColumns):
        return {name: _filled(values) for name, values in rows.columns.items()}

    def is_one_value(path: str, array: Any) -> bool:
        is_flat = isinstance(array, (list, tuple)) and _CONTAINERS.isdisjoint(map(type, array))
        return bool(keeps and is_flat and array and keeps(path, array))

    columns: dict[str, PathValues] = defaultdict(lambda: PathValues([], []))
    for row, features in enumerate(rows):
        for path, _, value in leaves(features, list, is_one_value, unpacks=unpacks):
            row_numbers, values = columns[path]
            if value is not None:
                row_numbers.append(row)
                values.append(value)
    return columns


def _filled(values: list[Any]) -> PathValues:
    rows = [row for row, value in enumerate(values) if value is not None]
    return PathValues(rows, [values[row] for row in rows])


def merge_spellings(
    columns: Mapping[str, PathValues], field_of: Callable[[str], str]
) -> dict[str, PathValues]:
    """Join the columns whose paths belong to one field, under the first of those paths."""
    first_paths, merged = dict[str, str](), dict[str, PathValues]()
    for path, column in columns.items():
        first = first_paths.setdefault(field_of(path), path)
        if first == path:
            merged[path] = column
        else:
            merged[first].rows.extend(column.rows)
            merged[first].values.extend(column.values)
    return merged


def case_sensitive_paths(columns: Mapping[str, PathValues]) -> set[str]:
    """Return the paths whose letter case counts, since some row has values under two spellings of them."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for path in columns:
        spellings[path.casefold()].append(path)
    distinct: set[str] = set()
    for paths in spellings.values():
        row_sets = [set(columns[path].rows) for path in paths] if len(paths) > 1 else []
        if sum(map(len, row_sets)) > len(set().union(*row_sets)):
            distinct.update(paths)
    return distinct


def may_be_named(text: str, share: float) -> bool:
    """Whether a report may show a path or value that this share of the rows has, as it names no person."""
    return share >= NAMED_SHARE and not _ADDRESS.search(text)


def drop_paths(features: Any, paths: Collection[str]) -> Any:
    """Return a copy without these paths. An array's item becomes null, so the others keep their position."""
    return _without(features, {path.casefold() for path in paths}, "") if paths else features


def _without(features: Any, paths: set[str], prefix: str) -> Any:
    if not isinstance(features, dict | list) or not any(path.startswith(prefix) for path in paths):
        return features
    if isinstance(features, dict):
        named = ((key, f"{prefix}{key}".casefold()) for key in features)
        return {
            key: _without(features[key], paths, f"{path}.")
            for key, path in named
            if not is_under(path, paths)
        }
    if all(map(is_entry, features)):
        named = ((item, f"{prefix}{item['key']}".casefold()) for item in features)
        features = [
            item | {"value": _entry_value_without(item["value"], paths, f"{path}.")}
            for item, path in named
            if not is_under(path, paths)
        ]
    # An object in an array also goes by the array's path.
    merged = (_without(item, paths, prefix) if isinstance(item, dict) else item for item in features)
    return [
        None if f"{prefix}{position}" in paths else _without(item, paths, f"{prefix}{position}.")
        for position, item in enumerate(merged)
    ]


def _entry_value_without(value: Any, paths: set[str], prefix: str) -> Any:
    typed = {key: _without(value[key], paths, prefix) for key in typed_keys(value)}
    return _without(value | typed if typed else value, paths, prefix)


def is_under(path: str, paths: Collection[str]) -> bool:
    """Return whether a dotted path is one of `paths`, or lies under one. Give all in lower case."""
    return path in paths or ("." in path and any(path.startswith(f"{parent}.") for parent in paths))
