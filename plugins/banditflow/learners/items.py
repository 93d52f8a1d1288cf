"""Catalogue items and observations that are decoded on demand, and selections that leave them undecoded."""

from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import from_json

from banditflow.features.arrays import Features, Indices, Mask
from banditflow.features.paths import drop_paths
from banditflow.learners.base import Contexts, Examples


class CatalogueItems(Sequence[Features]):
    """The features of every item in one version of a catalogue. They stay JSON text until they are read."""

    def __init__(self, version: str, ids: list[str], texts: list[str]) -> None:
        self.version, self.ids, self.texts = version, ids, texts
        self.rows = {name: row for row, name in enumerate(ids)}
        self._dropped: tuple[str, ...] = ()
        self._views: dict[tuple[str, ...], CatalogueItems] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return [self[row] for row in range(len(self))[rows]]
        return drop_paths(from_json(self.texts[rows]), self._dropped)

    def offer(self, menu: Sequence[str]) -> "MenuFeatures":
        """Return the features of a menu. Raise KeyError for an id that this version lacks."""
        return MenuFeatures(self, [self.rows[name] for name in menu])

    def without(self, paths: tuple[str, ...]) -> "CatalogueItems":
        """Return a view without these fields. It is always one object, since models cache by identity."""
        if paths not in self._views:
            view = copy(self)
            view._dropped, view._views = paths, {}
            self._views[paths] = view
        return self._views[paths]


class MenuFeatures(Sequence[Features]):
    """The features of one menu, as rows of a catalogue. A model need not encode those rows again."""

    __slots__ = ("items", "rows")

    def __init__(self, items: CatalogueItems, rows: ArrayLike) -> None:
        self.items, self.rows = items, np.asarray(rows, np.int32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, columns: Any) -> Any:
        rows = self.rows[columns].tolist()
        return [self.items[row] for row in rows] if isinstance(columns, slice) else self.items[rows]


class LazySelection(Sequence[Features]):
    """Some rows of `source`, without some fields. A row is fetched whenever it is read, and is not held."""

    def __init__(self, source: Sequence[Features], rows: Indices, dropped: tuple[str, ...] = ()) -> None:
        self._source, self._rows, self._dropped = source, rows, dropped

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return LazySelection(self._source, self._rows[rows], self._dropped)
        return drop_paths(self._source[int(self._rows[rows])], self._dropped)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def select_rows(source: Sequence[Features], rows: Indices) -> Sequence[Features]:
    """Return these rows of `source`, without decoding any."""
    if isinstance(source, np.ndarray):
        return source[rows]
    return [source[row] for row in rows.tolist()] if isinstance(source, list) else LazySelection(source, rows)


def action_features_without(
    features: Sequence[Features] | None, paths: tuple[str, ...]
) -> Sequence[Features] | None:
    """Return the features of a menu's actions without these fields."""
    if not (features and paths):
        return features
    if isinstance(features, MenuFeatures):
        return MenuFeatures(features.items.without(paths), features.rows)
    return [drop_paths(action, paths) for action in features]


def contexts_without(contexts: Contexts, paths: tuple[str, ...]) -> Contexts:
    """Return the contexts without these fields, in observations and in actions."""
    if not paths:
        return contexts
    observations = LazySelection(contexts.observations, np.arange(len(contexts)), paths)
    return Contexts(
        list(observations) if isinstance(contexts.observations, list | tuple) else observations,
        contexts.actions,
        [action_features_without(features, paths) for features in contexts.action_features],
        contexts.baseline_actions,
    )


def with_overrides(items: Sequence[Any], overrides: Sequence[Any] | None) -> Sequence[Features]:
    """Return a menu's items with the features that a request gave them, which win over the catalogue's."""
    if not overrides:
        return items
    objects = (
        features if isinstance(features, dict) else {str(n): value for n, value in enumerate(features)}
        for features in overrides
    )
    return [item | override for item, override in zip(items, objects, strict=True)]


def select_actions(features: Sequence[Features] | None, columns: list[int]) -> Sequence[Features] | None:
    """Return the features of some of a menu's actions."""
    if isinstance(features, MenuFeatures):
        return MenuFeatures(features.items, features.rows[columns])
    return features and [features[column] for column in columns]


def with_shorter_menus(contexts: Contexts, available: Mask) -> Contexts:
    """Return the contexts with only the available actions in their menus."""
    columns = [np.flatnonzero(row).tolist() for row in available]
    menus = [tuple(menu[n] for n in row) for menu, row in zip(contexts.actions, columns, strict=True)]
    return Contexts(
        contexts.observations, menus, list(map(select_actions, contexts.action_features, columns))
    )


class DistinctActions(NamedTuple):
    """Actions without repeats, so that each is encoded once. A name recurs if its features have changed."""

    names: list[str]
    features: list[Features | None]
    positions: Indices  # in these lists, of every action that was listed

    @property
    def rows(self) -> list[Features]:
        """The features, with an empty row for an action that has none."""
        return [features or () for features in self.features]


def distinct_taken(examples: Examples) -> DistinctActions:
    """Return the actions that were taken, with a position for every example."""
    if any(examples.contexts.action_features):
        return _distinct(examples.taken_with_features)
    names, positions = examples.taken
    return DistinctActions(names, [None] * len(names), positions)


def distinct_eligible(contexts: Contexts) -> DistinctActions:
    """Return the eligible actions, with a position for every action of every menu in turn."""
    menus = zip(contexts.actions, contexts.action_features, strict=True)
    pairs = (zip(menu, features or repeat(None), strict=False) for menu, features in menus)
    return _distinct(chain.from_iterable(pairs))


def _distinct(actions: Iterable[tuple[str, Features | None]]) -> DistinctActions:
    latest: dict[str, int] = {}
    names: list[str] = []
    versions: list[Features | None] = []
    positions = []
    for name, features in actions:
        position = latest.get(name)
        if position is None or not (versions[position] is features or versions[position] == features):
            position = latest[name] = len(names)
            names.append(name)
            versions.append(features)
        positions.append(position)
    return DistinctActions(names, versions, np.array(positions, np.intp))
