"""Vowpal Wabbit's contexts and actions, in any of its formats, as an application sends them to /decide."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from banditflow.features.flatten import WORDS_KEY
from banditflow.formatting import truncated_list
from banditflow.tables.repeated_keys import expand, from_pairs, pairs_of

MAX_METADATA = 100
_READ_ELSEWHERE = ("_multi", "_tag", "_label")
_Object = dict[str, Any]


class VwContextReader:
    """Reads the contexts of one file. `listed` are the experiment's actions. Only JSON has metadata."""

    def __init__(self, listed: Sequence[str], *, is_json: bool = True) -> None:
        self._listed = listed
        self._metadata_prefixes = ("_",) if is_json else _READ_ELSEWHERE
        self._known = frozenset(listed)
        self._metadata: dict[str, None] = {}
        self._by_place = self._in_order = self._described = 0

    def features(self, context: _Object) -> Any:
        """Return the features without the keys that Vowpal Wabbit takes for metadata."""
        return expand(self._without_metadata(context))

    def actions(self, actions: list[_Object]) -> tuple[list[str], list[Any]]:
        """Return the actions' names and features.

        The part that names an action is left out of its features, so that a request can send the name alone.
        """
        names = [action.get("_tag") or _service_id(action) for action in actions]
        if _are_names(names):
            actions = [_without_additions(action) for action in actions]
        elif _are_names(names := [self._spelled_in(action) for action in actions]):
            actions = list(map(_without_name, actions, names))
        else:
            names = list(range(1, len(actions) + 1))
            self._by_place += 1
        described = list(map(self.features, actions))
        self._described += any(described)
        return _made_unique(names), described

    def numbered(self, number: str) -> str:
        """Return the action that a label means. Where the listed actions are words, 1 is the first."""
        if not number.isdecimal() or not self._listed or any(map(str.isdecimal, self._listed)):
            return number
        if not int(number):
            raise LookupError(
                "the actions are counted from 0, and the experiment's are words. List them as 0, 1, ..."
            )
        self._in_order += 1
        return self._listed[int(number) - 1] if int(number) <= len(self._listed) else number

    def notes(self) -> Iterator[str]:
        """Yield sentences on how the file was read."""
        if self._metadata:
            yield f"Left out as metadata, as Vowpal Wabbit does: {truncated_list(list(self._metadata))}."
        if self._in_order:
            yield f"The actions 1, 2, ... are the experiment's, in its order: {truncated_list(self._listed)}."
        if self._by_place:
            yield f"In {self._by_place:,} events the actions have no names, and are 1, 2, ... by their place."
        if self._described:
            yield f"In {self._described:,} events the actions have features: send them as action_features."

    def _without_metadata(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._without_metadata, value))
        if not isinstance(value, dict):
            return value
        pairs = []
        for key, inner in pairs_of(value):
            if key == WORDS_KEY or not key.startswith(self._metadata_prefixes):
                pairs.append((key, self._without_metadata(inner)))
            elif not key.startswith(_READ_ELSEWHERE) and len(self._metadata) < MAX_METADATA:
                self._metadata[key] = None
        return from_pairs(pairs)

    def _spelled_in(self, action: _Object) -> str | None:
        """Return the listed action that these features spell, if there is exactly one."""
        names = self._known.intersection(_words(action)) if self._known else ()
        return next(iter(names)) if len(names) == 1 else None


def _are_names(names: list[Any]) -> bool:
    """Whether these name a menu's actions. An item may be there twice, but a tag on most is the event's."""
    return all(name not in (None, "") for name in names) and 2 * len(set(map(str, names))) > len(names)


def _made_unique(names: list[Any]) -> list[str]:
    counts: Counter[str] = Counter()
    unique = []
    for name in map(str, names):
        counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return unique


def _service_id(action: _Object) -> Any:
    return action["i"].get("id") if isinstance(action.get("i"), dict) else None


def _without_additions(action: _Object) -> _Object:
    """Take out `i: {constant, id}`, which the logging service adds to what the application sent."""
    pairs = []
    for key, value in pairs_of(action):
        if key != "i" or not isinstance(value, dict):
            pairs.append((key, value))
        elif sent := [pair for pair in pairs_of(value) if pair[0] not in ("constant", "id")]:
            pairs.append((key, from_pairs(sent)))
    return from_pairs(pairs)


def _word(key: str, value: Any) -> str | None:
    """Return the word that a feature spells: `offer: banner` and `banner: 1` both spell banner."""
    return value if isinstance(value, str) else key if value == 1 and not key.isdecimal() else None


def _words(value: Any) -> Iterator[str | None]:
    if isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif isinstance(value, dict):
        for key, inner in pairs_of(value):
            yield _word(key, inner)
            yield from _words(inner)


def _without_name(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [rest for item in value if (rest := _without_name(item, name)) != {}]
    if not isinstance(value, dict):
        return value
    pairs = ((key, _without_name(inner, name)) for key, inner in pairs_of(value) if _word(key, inner) != name)
    return from_pairs([(key, inner) for key, inner in pairs if inner not in ({}, [])])
