"""JSON that repeats a key inside one object, as Vowpal Wabbit allows. Other parsers keep the last alone.

Among features, such an object becomes a list of objects, whose keys the encoder reads together.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json

_ESCAPED_COLON = re.compile(rb"\\u003[aA]")


class Repeating(dict[str, Any]):
    """An object with each key's last value, and the other values beside it."""

    earlier: list[tuple[str, Any]]


def parse(content: bytes) -> tuple[Any, bool]:
    """The value, and whether it may hold a `Repeating`. Raises ValueError unless it is JSON."""
    value, colons = from_json(content), content.count(b":")
    # A key that was lost took its colon with it. Counting is far quicker than looking at each object.
    if colons <= (len(value) if isinstance(value, dict) else 0) or (
        colons == to_json(value).count(b":") and not _ESCAPED_COLON.search(content)
    ):
        return value, False
    return json.loads(content, object_pairs_hook=from_pairs), True


def from_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    last = dict(pairs)
    if len(last) == len(pairs):
        return last
    found = Repeating(last)
    found.earlier = [
        (key, value)
        for key, value in pairs
        if value is not last[key] and (value != last[key] or isinstance(value, list | dict))
    ]
    return found if found.earlier else last


def pairs_of(value: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    return [*value.earlier, *value.items()] if isinstance(value, Repeating) else value.items()


def repeated_keys(value: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(key for key, _ in value.earlier)) if isinstance(value, Repeating) else []


def spread(features: Any) -> Any:
    """The same features, in a form that any JSON parser keeps whole."""
    if isinstance(features, Repeating):
        return [*({key: spread(value)} for key, value in features.earlier), spread(dict(features))]
    if isinstance(features, dict):
        return {key: spread(value) for key, value in features.items()}
    if not isinstance(features, list) or not any(isinstance(each, list | dict) for each in features):
        return features
    if all(isinstance(each, dict) for each in features):
        return [part for each in map(spread, features) for part in (each if type(each) is list else [each])]
    return list(map(spread, features))


def spread_each(described: Any) -> Any:
    """The features of each action, in order or by name."""
    if isinstance(described, list):
        return list(map(spread, described))
    if not isinstance(described, dict):
        return described
    if not isinstance(described, Repeating):
        return {action: spread(own) for action, own in described.items()}
    parts: dict[str, list[Any]] = {action: [] for action in described}
    for action, own in pairs_of(described):
        parts[action].append(own)
    return {action: spread(own if len(own) > 1 else own[0]) for action, own in parts.items()}
