"""Parse JSON that repeats a key inside one object, as Vowpal Wabbit allows. Other parsers keep the last.

Among features, such an object becomes a list of objects, whose keys the encoder reads together.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json

_ESCAPED_COLON = re.compile(rb"\\u003[aA]")


class MultiDict(dict[str, Any]):
    """An object with each key's last value, and the other values beside it."""

    earlier: list[tuple[str, Any]]


def parse(content: bytes) -> tuple[Any, bool]:
    """Return the value, and whether it may hold a `MultiDict`. Raise ValueError unless it is JSON."""
    value, colons = from_json(content), content.count(b":")
    # Detect a dropped key by counting colons before and after parsing, which is far quicker than a hook.
    top_level_keys = len(value) if isinstance(value, dict) else 0
    if colons <= top_level_keys:
        return value, False
    if colons == to_json(value).count(b":") and not _ESCAPED_COLON.search(content):
        return value, False
    return json.loads(content, object_pairs_hook=from_pairs), True


def from_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dictionary, which is a `MultiDict` if a key has several values."""
    last = dict(pairs)
    if len(last) == len(pairs):
        return last
    multi = MultiDict(last)
    multi.earlier = [
        (key, value)
        for key, value in pairs
        if value is not last[key] and (value != last[key] or isinstance(value, list | dict))
    ]
    return multi if multi.earlier else last


def pairs_of(value: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """Return all of an object's keys and values, the repeated ones too."""
    return [*value.earlier, *value.items()] if isinstance(value, MultiDict) else value.items()


def earlier_pairs(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the keys and values that a later value of the same key hides."""
    return value.earlier if isinstance(value, MultiDict) else []


def repeated_keys(value: dict[str, Any]) -> list[str]:
    """Return the keys that have several values."""
    return list(dict.fromkeys(key for key, _ in earlier_pairs(value)))


def expand(features: Any) -> Any:
    """Return the same features in a form that any JSON parser keeps whole."""
    if isinstance(features, MultiDict):
        return [*({key: expand(value)} for key, value in features.earlier), expand(dict(features))]
    if isinstance(features, dict):
        return {key: expand(value) for key, value in features.items()}
    if not isinstance(features, list) or not any(isinstance(item, list | dict) for item in features):
        return features
    if all(isinstance(item, dict) for item in features):
        return [part for item in map(expand, features) for part in (item if type(item) is list else [item])]
    return list(map(expand, features))


def expand_by_action(action_features: Any) -> Any:
    """Expand the features of each action, which come in a list or by name."""
    if isinstance(action_features, list):
        return list(map(expand, action_features))
    if not isinstance(action_features, dict):
        return action_features
    if not isinstance(action_features, MultiDict):
        return {action: expand(features) for action, features in action_features.items()}
    parts: dict[str, list[Any]] = {action: [] for action in action_features}
    for action, features in pairs_of(action_features):
        parts[action].append(features)
    return {
        action: expand(features if len(features) > 1 else features[0]) for action, features in parts.items()
    }
