"""A version of a catalogue. Its items stay JSON text until one is asked for."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic_core import from_json

from banditflow.features.arrays import Features, Indices
from banditflow.features.paths import drop_paths
from banditflow.learners.base import Contexts, Examples


class Items(Sequence[Features]):
    def __init__(self, version: str, ids: list[str], texts: list[str]) -> None:
        self.version, self.ids, self.texts = version, ids, texts
        self.rows = {name: row for row, name in enumerate(ids)}
        self._dropped: tuple[str, ...] = ()
        self._views: dict[tuple[str, ...], Items] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return [self[row] for row in range(len(self))[rows]]
        return drop_paths(from_json(self.texts[rows]), self._dropped)

    def offer(self, menu: Sequence[str]) -> "Offered":
        """Raises KeyError for an id that this version lacks."""
        return Offered(self, [self.rows[name] for name in menu])

    def without(self, paths: tuple[str, ...]) -> "Items":
        """The same object each time, since models remember what they have read of it."""
        if paths not in self._views:
            view = copy(self)
            view._dropped, view._views = paths, {}
            self._views[paths] = view
        return self._views[paths]


class Offered(Sequence[Features]):
    """The features of one menu. A model that knows these items need not read them again."""

    __slots__ = ("items", "rows")

    def __init__(self, items: Items, rows: ArrayLike) -> None:
        self.items, self.rows = items, np.asarray(rows, np.int32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, places: Any) -> Any:
        rows = self.rows[places].tolist()
        return [self.items[row] for row in rows] if isinstance(places, slice) else self.items[rows]


class Picked(Sequence[Features]):
    """Some observations, without some paths. Each is fetched when it is asked for, and not held."""

    def __init__(self, every: Sequence[Features], rows: Indices, dropped: tuple[str, ...] = ()) -> None:
        self._every, self._rows, self._dropped = every, rows, dropped

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return Picked(self._every, self._rows[rows], self._dropped)
        return drop_paths(self._every[int(self._rows[rows])], self._dropped)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def picked(every: Sequence[Features], rows: Indices) -> Sequence[Features]:
    if isinstance(every, np.ndarray):
        return every[rows]
    return [every[row] for row in rows.tolist()] if isinstance(every, list) else Picked(every, rows)


def described_without(
    described: Sequence[Features] | None, paths: tuple[str, ...]
) -> Sequence[Features] | None:
    if not (described and paths):
        return described
    if isinstance(described, Offered):
        return Offered(described.items.without(paths), described.rows)
    return [drop_paths(own, paths) for own in described]


def contexts_without(contexts: Contexts, paths: tuple[str, ...]) -> Contexts:
    if not paths:
        return contexts
    every = contexts.observations
    kept = Picked(every, np.arange(len(every)), paths)
    return Contexts(
        list(kept) if isinstance(every, list | tuple) else kept,
        contexts.actions,
        [described_without(described, paths) for described in contexts.action_features],
        contexts.baseline_actions,
    )


def distinct(
    pairs: Iterable[tuple[str, Features | None]],
) -> tuple[list[str], list[Features | None], Indices]:
    """Of actions and their features: those that differ from the last of that name, and each pair's place."""
    latest: dict[str, int] = {}
    names: list[str] = []
    features: list[Features | None] = []
    places = []
    for name, own in pairs:
        if (place := latest.get(name)) is None or not (features[place] is own or features[place] == own):
            place = latest[name] = len(names)
            names.append(name)
            features.append(own)
        places.append(place)
    return names, features, np.array(places, np.intp)


def distinct_taken(examples: Examples) -> tuple[Sequence[str], Sequence[Features | None], Indices]:
    """As `distinct`, for the actions that were taken."""
    if any(examples.contexts.action_features):
        return distinct(examples.taken_with_features)
    names, taken = examples.taken
    return names, [None] * len(names), taken


def overlaid(items: Sequence[Any], own: Sequence[Any] | None) -> Sequence[Features]:
    """Items with the features that one request gave them, which win over the catalogue's."""
    if not own:
        return items
    named = (
        each if isinstance(each, dict) else {str(n): value for n, value in enumerate(each)} for each in own
    )
    return [item | more for item, more in zip(items, named, strict=True)]


def part_of(described: Sequence[Features] | None, columns: list[int]) -> Sequence[Features] | None:
    if isinstance(described, Offered):
        return Offered(described.items, described.rows[columns])
    return described and [described[column] for column in columns]


def narrowed(contexts: Contexts, left: NDArray[np.bool_]) -> Contexts:
    """With these actions alone."""
    kept = [np.flatnonzero(row).tolist() for row in left]
    return Contexts(
        contexts.observations,
        [tuple(menu[column] for column in own) for menu, own in zip(contexts.actions, kept, strict=True)],
        list(map(part_of, contexts.action_features, kept)),
    )
