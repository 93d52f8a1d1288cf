"""Flatten a row into numbers and categories, for the dense output. docs/features.md describes the rules.

True and false are 1 and 0. A string is a category; under the key `_text`, every word is one. A number in
quotes is that number, and since it may be a code, also a category. Null, NaN and infinity are missing.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from banditflow.features.arrays import Features
from banditflow.features.paths import Leaf, Merge, leaves
from banditflow.features.scaling import LARGEST
from banditflow.features.spelling import label_of, number_in, to_nfc

WORDS_KEY = "_text"
Feature = tuple[str, str | None]  # a path, and a category or None for a number
_IsCode = Callable[[str, Any], bool]  # whether a number at a path is also a category


def flatten(
    features: Features, merging: bool = True, is_code: _IsCode | None = None
) -> Iterator[tuple[Feature, float]]:
    """Yield the path and category of every feature, with its value.

    Without `merging`, an array of objects is read by position, and `_text` is a category like any other.
    With `is_code`, a number in quotes is a number, and an array of keys and values is an object.
    """
    all_leaves = leaves(features, merge_for(merging, is_code), unpacks=bool(is_code))
    return leaf_features(all_leaves, merging, is_code)


def merge_for(merging: bool, is_code: _IsCode | None) -> Merge | None:
    """Return the function that merges the objects of an array, or None to read them by position."""
    if merging and is_code:
        return lambda merged: _merge_leaves(_unquoted(merged, is_code))
    return _merge_leaves if merging else None


def leaf_features(
    all_leaves: list[Leaf], merging: bool, is_code: _IsCode | None
) -> Iterator[tuple[Feature, float]]:
    """Yield the features that these leaves hold, as `flatten` does."""
    for path, keys, value in _unquoted(all_leaves, is_code) if is_code else all_leaves:
        if isinstance(value, str):
            if merging and keys and keys[-1] == WORDS_KEY:
                yield from (((path, word), 1.0) for word in value.split())
            else:
                yield (path, value), 1.0
        elif value is not None and (-LARGEST <= value <= LARGEST or (value := _clipped(value))):
            yield (path, None), value


def _unquoted(spelled: list[Leaf], is_code: _IsCode) -> list[Leaf]:
    """Replace text by the number that it holds, and give a number that is a code its category too."""
    result = []
    for leaf in spelled:
        path, keys, value = leaf
        number = number_in(value) if isinstance(value, str) else value
        if number is None or (keys and keys[-1] == WORDS_KEY):
            result.append((path, keys, to_nfc(value)) if isinstance(value, str) else leaf)
            continue
        if is_code(path, value):
            result.append((path, keys, label_of(value)))
        result.append((path, keys, number))
    return result


def is_quoted(_path: str, value: Any) -> bool:
    """Take every number in quotes for a code. This is `is_code` before any columns are known."""
    return isinstance(value, str)


def _merge_leaves(object_leaves: list[Leaf]) -> list[Leaf]:
    """Keep all the strings of a repeated key, and the mean of its numbers."""
    merged: dict[Any, Leaf] = {}
    numbers: dict[str, list[float]] = {}
    for path, keys, value in object_leaves:
        if isinstance(value, str):
            merged[path, value] = path, keys, value
        elif value is not None and (-LARGEST <= value <= LARGEST or (value := _clipped(value))):
            numbers.setdefault(path, []).append(value)
    for path, values in numbers.items():
        merged[path] = path, (), math.fsum(values) / len(values)
    return list(merged.values())


def _clipped(number: float) -> float | None:
    """Return ±LARGEST for a number beyond it, and None for NaN and infinity."""
    if number - number != 0:  # math.isfinite would overflow on a huge integer
        return None
    return LARGEST if number > 0 else -LARGEST
