"""Joined rows in memory, for training, evaluation and checks. store/reading.py reads them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.features.arrays import Features, Floats
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.items import overlaid
from banditflow.schema import CARRIED
from banditflow.store.lazy_rows import SpillFile, decoded_on_demand
from banditflow.store.ledger.records import LOGS, Learned
from banditflow.store.offers import offers
from banditflow.store.slates import item_of
from banditflow.store.store import StoreFiles
from banditflow.times import Span, from_ms

_TYPES = {"name": pa.string(), "whole": pa.int64(), "number": pa.float64(), "flag": pa.bool_()}
SCHEMA = pa.schema(
    {
        "event_id": pa.string(),
        "time_ms": pa.int64(),
        "observation": pa.string(),
        "actions": pa.string(),
        "action_features": pa.string(),
        "action": pa.string(),
        "action_prob": pa.float64(),
        "action_probs": pa.list_(pa.float64()),
        "reward": pa.float64(),
        "rewards": pa.int32(),
        "sample_prob": pa.float64(),
        **{each.name: _TYPES[each.kind] for each in CARRIED},
        "slate": pa.string(),
        "slate_rewards": pa.list_(pa.float64()),
    }
)
LATER_COLUMNS = ("metrics", "catalogue_version", "slate", "slate_rewards")  # stored rows may lack these
DECODED_AT_ONCE = 1000
# What training and judging read.
COLUMNS = [
    *("event_id", "time_ms", "observation", "actions", "action_features", "action", "action_prob"),
    *("action_probs", "reward", "rewards", "sample_prob", "model_id", "revision", "baseline_action"),
    *("unit_id", *LATER_COLUMNS),
]


def sample_prob(key: str) -> float:
    """As the join derives it for a line that has none, from its unit_id or else its event_id."""
    return int.from_bytes(hashlib.md5(key.encode(), usedforsecurity=False).digest()[:4]) / 2**32


def metric_in(table: pa.Table, name: str) -> Floats:
    """A guardrail's metric, with NaN in rows that were joined without it."""
    if "metrics" not in table.column_names:
        return np.full(len(table), np.nan)
    return np.asarray(pc.map_lookup(table["metrics"], name, "first").to_numpy(), dtype=float)


class RowRange(Span):
    """The rows of one output in a range of time, with sample_prob in (above, up_to]."""

    output: str
    dataset: str = LOGS
    above: float = -1
    up_to: float = 1

    def as_learned(self) -> Learned:
        return Learned(dataset=self.dataset, start=self.start, end=self.end, split=self.up_to)


@dataclass(frozen=True)
class Rows:
    table: pa.Table
    files: StoreFiles
    repeated: int = 0  # rows that were left out, as copies of a decision in another data set
    shelf: SpillFile = field(default_factory=SpillFile)
    crowded_out: bool = False  # older rows were left out for lack of memory
    of_learned_units: int = 0  # rows that were left out, since their unit keeps one action and was learned

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def where(self, keep: np.ndarray) -> "Rows":
        return replace(self, table=self.table.filter(keep))

    def having(self, column: str) -> "Rows":
        return self.where(self.table[column].is_valid()) if self.table[column].null_count else self

    @property
    def are_slates(self) -> NDArray[np.bool_]:
        return np.asarray(self._later("slate").is_valid().to_numpy(), bool)

    def by_width(self) -> Iterator["Rows"]:
        """Groups in which no menu is twice as long as another, so that padding never outgrows the cells."""
        menus = self.table["actions"].unique()
        sizes = np.array([len(from_json(menu)).bit_length() for menu in menus.to_pylist()], int)
        own = sizes[pc.index_in(self.table["actions"], menus).to_numpy()]
        for size in np.unique(sizes):
            yield self if (own == size).all() else self.where(own == size)

    def numbers(self, column: str) -> Floats:
        """A column, with NaN for null."""
        return np.asarray(self.table[column].to_numpy(), dtype=float)

    def metric(self, name: str) -> Floats:
        return metric_in(self.table, name)

    def examples(self, cap: float | None = None) -> Examples:
        """Of a slate, the first place. A row that was imported without a probability gets no extra weight."""
        taken, menus = _shared(self.table["action"]), self._menus()
        described = map(_in_order, self._decoded("action_features"), menus)
        offered = offers(self.files, _shared(self._later("catalogue_version")), menus)
        texts, reward = self.table["observation"], self.numbers("reward")
        if (slates := self.are_slates).any():
            reward = np.where(slates, pc.list_element(self.table["slate_rewards"], 0).to_numpy(), reward)
        return Examples(
            Contexts(
                self._decoded("observation")
                if self.shelf.may_decode(texts)
                else decoded_on_demand(texts, self.shelf),
                menus,
                [
                    overlaid(items, own) if items else own
                    for items, own in zip(offered, described, strict=True)
                ],
                _shared(self.table["baseline_action"]),
            ),
            chosen=np.array([menu.index(action) for menu, action in zip(menus, taken, strict=True)], np.intp),
            probability=np.nan_to_num(self.numbers("action_prob"), nan=1),
            reward=np.minimum(reward, np.inf if cap is None else cap),
        )

    def served(self, width: int) -> Floats:
        """The distributions sampled from, padded to `width`; NaN in rows that did not log theirs."""
        logged = self.table["action_probs"].combine_chunks()
        lengths = pc.list_value_length(logged).fill_null(0).to_numpy()
        matrix = np.zeros((len(self), width))
        matrix[np.arange(width) < lengths[:, None]] = logged.flatten().to_numpy()
        matrix[lengths == 0] = np.nan
        return matrix

    def _later(self, column: str) -> pa.ChunkedArray:
        absent = column not in self.table.column_names
        return pa.chunked_array([pa.nulls(len(self), pa.string())]) if absent else self.table[column]

    def _menus(self) -> list[tuple[str, ...]]:
        """One that was not read holds just what was taken."""

        @cache
        def menu_of(text: str | None, action: str | None) -> tuple[str, ...]:
            return tuple(from_json(text)) if text else (str(action),)

        rows = zip(
            *map(_shared, (self.table["actions"], self.table["action"], self._later("slate"))), strict=True
        )
        return [
            tuple(map(item_of, from_json(slate)))
            if slate and not text
            else menu_of(text, None if text else action)
            for text, action, slate in rows
        ]

    def _decoded(self, column: str) -> list[Any]:
        if self.table[column].null_count == len(self):
            return [None] * len(self)
        decoded: list[Any] = []
        try:
            for start in range(0, len(self), DECODED_AT_ONCE):
                texts = self.table[column].slice(start, DECODED_AT_ONCE).to_pylist()
                decoded.extend(_as_one_array(texts) or (text and from_json(text) for text in texts))
        except ValueError as error:
            [row] = self.table.slice(len(decoded), 1).to_pylist()
            raise DataError(
                f"The {column} of event {row['event_id']!r}, at "
                f"{from_ms(row['time_ms']).isoformat()}, cannot "
                f"be read: {error}. Mend its line and join again, or exclude that instant."
            ) from None
        return decoded


def _as_one_array(texts: list[Any]) -> list[Any] | None:
    """Decode JSON texts in one call, which is quicker. Return None if any is missing or damaged."""
    with suppress(TypeError, ValueError):
        if len(values := from_json(f"[{','.join(texts)}]")) == len(texts):
            return list(values)
    return None


def _shared(column: pa.ChunkedArray) -> list[Any]:
    """Its values, of which equal ones are one object."""
    if column.null_count == len(column):
        return [None] * len(column)
    values = column.unique()
    return list(map(values.to_pylist().__getitem__, pc.index_in(column, values).to_numpy().tolist()))


def _in_order(features: Any, menu: tuple[str, ...]) -> Sequence[Features] | None:
    """Action features are logged in the order of the actions, or by their names."""
    if not features:
        return None
    listed = [features.get(action) for action in menu] if isinstance(features, dict) else features
    return [own if isinstance(own, list | dict) else () for own in listed]
