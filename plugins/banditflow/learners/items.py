"""A catalogue's items in memory, and operations on menus that leave the items undecoded."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic_core import from_json

from banditflow.features.arrays import Features, Indices, Mask
from banditflow.features.paths import drop_paths
from banditflow.features.selection import LazySelection
from banditflow.learners.base import Contexts
from banditflow.runtime import cached_property

# For every column of `max_per` and every item, a hash of the item's value. 0 stands for no value.
ValueCodes = NDArray[np.uint32]


class ItemRules(NamedTuple):
    """What the catalogue's `where` and `max_per` say of every item."""

    settings: Mapping[str, Any]  # as CatalogueConfig.rules has them
    eligible: Mask  # (items,)
    codes: ValueCodes  # (columns, items), with the columns sorted by name

    @classmethod
    def none(cls, items: int) -> "ItemRules":
        """Return rules that allow all of so many items."""
        return cls({}, np.ones(items, bool), np.zeros((0, items), np.uint32))

    @property
    def max_per(self) -> Mapping[str, int]:
        return dict(self.settings.get("max_per", {}))

    @property
    def limits(self) -> list[int]:
        """The limit for every row of `codes`."""
        return [limit for _, limit in sorted(self.max_per.items())]

    def take(self, rows: Indices) -> "ItemRules":
        """Return the rules for these items. `rows` may also be a matrix, of menus."""
        return ItemRules(self.settings, self.eligible[rows], self.codes.take(rows, axis=1))

    def followed_by(self, other: "ItemRules") -> "ItemRules":
        """Return the rules for these items, and then for the other's."""
        eligible = np.append(self.eligible, other.eligible)
        return ItemRules(self.settings, eligible, np.hstack([self.codes, other.codes]))


class SlateRules(NamedTuple):
    """Says which actions may come next in the slates of some menus."""

    eligible: Mask  # (menus, actions)
    codes: ValueCodes | None = None  # (columns, menus, actions)
    limits: Sequence[int] = ()

    @classmethod
    def of(cls, eligible: Mask, menus: Iterable[Sequence[Features] | None]) -> "SlateRules":
        """Return the rules of the catalogue that these menus are from, if any."""
        by_row = {row: menu for row, menu in enumerate(menus) if isinstance(menu, MenuFeatures)}
        if not by_row or not (limits := next(iter(by_row.values())).items.rules.limits):
            return cls(eligible)
        codes = np.zeros((len(limits), *eligible.shape), np.uint32)
        for row, menu in by_row.items():
            codes[:, row, : len(menu)] = menu.items.rules.codes[:, menu.rows]
        return cls(eligible, codes, limits)

    def after(self, chosen: Sequence[Indices]) -> Mask:
        """Return what is still available. `chosen` has, for every place so far, a column for every menu."""
        rows, available = np.arange(len(self.eligible)), self.eligible.copy()
        for columns in chosen:
            available[rows, columns] = False
        for codes, limit in zip(() if self.codes is None else self.codes, self.limits, strict=True):
            if len(chosen) >= limit:
                sharing = sum(codes == codes[rows, columns, None] for columns in chosen)
                available &= (sharing < limit) | (codes == 0)
        return available


class CatalogueItems(Sequence[Features]):
    """The features of every item in one version of a catalogue. They stay JSON text until they are read."""

    def __init__(
        self, version: str, ids: list[str], texts: list[str], rules: ItemRules | None = None
    ) -> None:
        self.version, self.ids, self.texts = version, ids, texts
        self.rules = rules or ItemRules.none(len(ids))
        self._dropped: tuple[str, ...] = ()
        self._views: dict[tuple[str, ...], CatalogueItems] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return [self[row] for row in range(len(self))[rows]]
        return drop_paths(from_json(self.texts[rows]), self._dropped)

    @cached_property
    def rows(self) -> dict[str, int]:
        """The row of every id."""
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    @cached_property
    def eligible_count(self) -> int:
        """How many items meet the catalogue's condition."""
        return int(np.count_nonzero(self.rules.eligible))

    def take(self, rows: list[int]) -> "CatalogueItems":
        """Return these items."""
        ids, texts = [self.ids[row] for row in rows], [self.texts[row] for row in rows]
        return CatalogueItems(self.version, ids, texts, self.rules.take(np.array(rows, np.intp)))

    def allows(self, name: str) -> bool:
        """Return whether this is the id of an item that meets the catalogue's condition."""
        return name in self.rows and bool(self.rules.eligible[self.rows[name]])

    def eligible_without(self, excluded: Collection[str]) -> Mask:
        """Return which items meet the catalogue's condition and are not among these ids."""
        eligible = self.rules.eligible.copy() if excluded else self.rules.eligible
        if rows := [self.rows[name] for name in excluded if name in self.rows]:
            eligible[rows] = False
        return eligible

    def rows_in(self, other: "CatalogueItems") -> tuple[Indices, Mask]:
        """Return every item's row in another version, or -1; and whether it has the same features there."""
        rows = range(len(self)) if self.ids == other.ids else [other.rows.get(name, -1) for name in self.ids]
        same = [row >= 0 and text == other.texts[row] for row, text in zip(rows, self.texts, strict=True)]
        return np.array(rows, np.intp), np.array(same, bool)

    def features_of(self, menu: Sequence[str]) -> "MenuFeatures":
        """Return the features of a menu. Raise KeyError for an id that this version lacks."""
        return MenuFeatures(self, [self.rows[name] for name in menu])

    def without(self, paths: tuple[str, ...]) -> "CatalogueItems":
        """Return a view without these fields. It is always one object, since models cache by identity."""
        if not paths:
            return self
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


def with_shorter_menus(contexts: Contexts, columns: list[list[int]]) -> Contexts:
    """Return the contexts with only these columns of each menu."""
    menus = [tuple(menu[n] for n in row) for menu, row in zip(contexts.actions, columns, strict=True)]
    return Contexts(
        contexts.observations, menus, list(map(select_actions, contexts.action_features, columns))
    )
