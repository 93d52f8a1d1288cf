"""Joined rows: their files and columns, and `Rows`, which holds them in memory. See also reading.py."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field
from pydantic_core import from_json, to_json

from banditflow.errors import DataError
from banditflow.features.arrays import Features, Floats, Indices
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.items import with_overrides
from banditflow.schema import CARRIED
from banditflow.storage.location import Location
from banditflow.store.catalogues import logged_menu_features
from banditflow.store.ledger.records import LOGS, Learned
from banditflow.store.outputs import Manifest
from banditflow.store.reward_parts import PART_PREFIX, RewardParts, flattened, place_counts
from banditflow.store.spill import SpillFile, decoded_on_demand
from banditflow.store.store import StoreFiles
from banditflow.times import Span, from_ms

# The local join and an import write one file of rows. Athena writes a folder of them.
ROWS_FILE, UNLOADED_ROWS = "rows.parquet", "part=rows/"
REPEATS_FILE, UNLOADED_REPEATS = "repeats.parquet", "part=repeats/"
MALFORMED_FILE, SET_ASIDE_FILE = "malformed.jsonl", "set_aside.parquet"
_TYPES = {"name": pa.string(), "integer": pa.int64(), "number": pa.float64(), "flag": pa.bool_()}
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
        **{column.name: _TYPES[column.kind] for column in CARRIED},
        "slate": pa.string(),
        "slate_rewards": pa.list_(pa.float64()),
    }
)
# Stored rows may lack these.
OPTIONAL_COLUMNS = (
    "metrics",
    "slate_metrics",
    "catalogue_version",
    "slate",
    "slate_rewards",
    "random_actions",
)
DECODED_AT_ONCE = 1000
# The columns that training and evaluation read.
COLUMNS = [
    *("event_id", "time_ms", "observation", "actions", "action_features", "action", "action_prob"),
    *("action_probs", "reward", "rewards", "sample_prob", "model_id", "revision", "baseline_action"),
    *("unit_id", *OPTIONAL_COLUMNS),
]
# Columns that a sample adds: how many rows each stands for, and the factor in that for its reward alone;
COUNT, REWARD_WEIGHT = "count", "reward_weight"
GROUP, GROUP_CHANCE = "group", "group_chance"  # its row group's number, and the chance that this was read


def holds_rows(path: str) -> bool:
    """Return whether this file of an output holds its rows."""
    return path.rpartition("/")[2] == ROWS_FILE or f"/{UNLOADED_ROWS}" in f"/{path}"


def holds_repeats(path: str) -> bool:
    """Return whether this file of a join lists the window's repeats of sticky actions."""
    return path.rpartition("/")[2] == REPEATS_FILE or f"/{UNLOADED_REPEATS}" in f"/{path}"


def row_files(root: Location, manifest: Manifest) -> list[Location]:
    """Return the Parquet files with the rows of a join or an import."""
    return [root / manifest.path(name) for name in sorted(manifest.files) if holds_rows(name)]


def sample_prob(key: str) -> float:
    """Return the number in [0, 1) that the join derives from a line's unit_id, or else its event_id."""
    return int.from_bytes(hashlib.md5(key.encode(), usedforsecurity=False).digest()[:4]) / 2**32


class RowRange(Span):
    """The rows of one output in a range of time, with sample_prob in (above, up_to]."""

    output: str
    dataset: str = LOGS
    above: float = -1
    up_to: float = 1
    # The parts that reading adds to the reward of these rows, with their weights. Any other is unknown here.
    weights: tuple[tuple[str, float], ...] = Field((), exclude_if=lambda weights: not weights)

    def with_weights(self, weights: Mapping[str, float]) -> Self:
        """Return the same rows, to be read with these parts in their reward."""
        return self.model_copy(update={"weights": tuple(weights.items())})

    def unsplit(self) -> Self:
        """Return all rows of this time, whatever their sample_prob."""
        return self.model_copy(update={"above": -1, "up_to": 1})

    def as_learned(self) -> Learned:
        """Return the record which says that a model has learned these rows."""
        return Learned(dataset=self.dataset, start=self.start, end=self.end, split=self.up_to)


@dataclass(frozen=True)
class Rows:
    """Joined rows in memory, with counts of the rows that reading left out."""

    table: pa.Table
    files: StoreFiles
    repeated: int = 0  # rows that were left out, as duplicates of a decision in another data set
    spill: SpillFile = field(default_factory=SpillFile)
    exceeded_memory: bool = False  # the rows are a sample for lack of memory
    of_learned_units: int = 0  # rows that were left out, since their unit keeps one action and was learned

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def is_sample(self) -> bool:
        return COUNT in self.table.column_names

    @property
    def counts(self) -> Floats:
        """How many rows each stands for, relative to the rows that were surest to be kept."""
        return self.numbers(COUNT) if self.is_sample else np.ones(len(self))

    @property
    def groups(self) -> Floats:
        """For each row, the number of its row group and the chance that a sample read that group."""
        if not self.is_sample:
            return np.ones((len(self), 2))
        return np.column_stack([self.numbers(GROUP), self.numbers(GROUP_CHANCE)])

    def parts_by_place(self) -> list[Floats]:
        """Return each weighted part for each place of each row, with NaN where it is unknown."""
        names = (name for name in self.table.column_names if name.startswith(PART_PREFIX))
        return [flattened(self.table[name], place_counts(self.table)) for name in sorted(names)]

    def where(self, keep: np.ndarray) -> "Rows":
        """Return the rows that a mask selects."""
        return replace(self, table=self.table.filter(keep))

    def having(self, column: str) -> "Rows":
        """Return the rows in which this column is not null."""
        return self.where(self.table[column].is_valid()) if self.table[column].null_count else self

    @property
    def are_slates(self) -> NDArray[np.bool_]:
        return np.asarray(self._optional("slate").is_valid().to_numpy(), bool)

    @property
    def are_shortlisted(self) -> NDArray[np.bool_]:
        return np.asarray(self._optional("random_actions").is_valid().to_numpy(), bool)

    @property
    def need_canary(self) -> NDArray[np.bool_]:
        """Which rows compare two models only if both served: slates, and choices from a model's shortlist."""
        return self.are_slates | self.are_shortlisted

    def by_width(self) -> Iterator["Rows"]:
        """Yield groups in which no menu is twice as long as another, so that padding costs little."""
        exponents = np.frexp(self.menu_sizes())[1]  # equal between the same two powers of two
        for exponent in np.unique(exponents):
            yield self if (exponents == exponent).all() else self.where(exponents == exponent)

    def menu_sizes(self) -> Indices:
        """Return the number of each row's eligible actions."""
        menus = self.table["actions"].unique()
        sizes = np.array([len(from_json(menu)) for menu in menus.to_pylist()], np.intp)
        return np.asarray(sizes[pc.index_in(self.table["actions"], menus).to_numpy()])

    def numbers(self, column: str) -> Floats:
        """Return a column as floats, with NaN for null."""
        return np.asarray(self.table[column].to_numpy(), dtype=float)

    def metric(self, name: str) -> Floats:
        """Return a guardrail's metric, with NaN where it is missing."""
        return RewardParts.values(self.table, name)

    def examples(self) -> Examples:
        """Return the rows as a learner takes them.

        A slate gives its first place. A row that was imported without a probability gets no extra weight.
        In a sample, weights undo the preference for rare rewards. Preferring contexts biases no regression.
        """
        taken, menus = _interned(self.table["action"]), self._menus()
        logged_features = map(_in_menu_order, self._decoded("action_features"), menus)
        catalogue_features = logged_menu_features(
            self.files, _interned(self._optional("catalogue_version")), menus
        )
        texts, reward = self.table["observation"], self.numbers("reward")
        if (slates := self.are_slates).any():
            reward = np.where(slates, pc.list_element(self.table["slate_rewards"], 0).to_numpy(), reward)
        is_small = self.spill.may_decode(texts)
        observations = self._decoded("observation") if is_small else decoded_on_demand(texts, self.spill)
        action_features = [
            with_overrides(items, logged) if items else logged
            for items, logged in zip(catalogue_features, logged_features, strict=True)
        ]
        return Examples(
            Contexts(observations, menus, action_features, _interned(self.table["baseline_action"])),
            chosen=np.array([menu.index(action) for menu, action in zip(menus, taken, strict=True)], np.intp),
            probability=np.nan_to_num(self.numbers("action_prob"), nan=1),
            reward=reward,
            sample_weight=self.numbers(REWARD_WEIGHT) if self.is_sample else None,
        )

    def served(self, width: int) -> Floats:
        """Return the logged distributions, padded to `width`, with NaN in rows that logged none."""
        logged = self.table["action_probs"].combine_chunks()
        lengths = pc.list_value_length(logged).fill_null(0).to_numpy()
        matrix = np.zeros((len(self), width))
        matrix[np.arange(width) < lengths[:, None]] = logged.flatten().to_numpy()
        matrix[lengths == 0] = np.nan
        return matrix

    def _optional(self, column: str) -> pa.ChunkedArray:
        absent = column not in self.table.column_names
        return pa.chunked_array([pa.nulls(len(self), pa.string())]) if absent else self.table[column]

    def _menus(self) -> list[tuple[str, ...]]:
        """Return each row's eligible actions. A menu that was not read holds only the actions taken."""

        @cache
        def menu_of(text: str | None, action: str | None) -> tuple[str, ...]:
            return tuple(from_json(text)) if text else (str(action),)

        columns = self.table["actions"], self.table["action"], self._optional("slate")
        return [
            tuple(map(item_of, from_json(slate)))
            if slate and not text
            else menu_of(text, None if text else action)
            for text, action, slate in zip(*map(_interned, columns), strict=True)
        ]

    def _decoded(self, column: str) -> list[Any]:
        if self.table[column].null_count == len(self):
            return [None] * len(self)
        decoded: list[Any] = []
        try:
            for start in range(0, len(self), DECODED_AT_ONCE):
                texts = self.table[column].slice(start, DECODED_AT_ONCE).to_pylist()
                # The fallback decodes one by one, so on a failure `decoded` ends just before the bad row.
                decoded.extend(_as_one_array(texts) or (text and from_json(text) for text in texts))
        except ValueError as error:
            [row] = self.table.slice(len(decoded), 1).to_pylist()
            raise DataError(
                f"The {column} of event {row['event_id']!r}, at "
                f"{from_ms(row['time_ms']).isoformat()}, cannot "
                f"be read: {error}. Mend its line and join again, or exclude that instant."
            ) from None
        return decoded


@dataclass(frozen=True)
class Places:
    """Arrays with an entry for each place of each row, in the order of the rows."""

    rows: Indices
    places: Indices  # from 0
    actions: list[str]
    probability: Floats  # of the action, given the places above it
    order: Floats  # the chance that it and the next action come in this order; NaN if not logged
    reward: Floats

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        """Return the places of these joined rows."""
        names: dict[str, str] = {}  # so that equal names are one object
        actions: list[str] = []
        batches, first_row = [], 0
        columns = ["slate", "slate_rewards", "action", "action_prob", "reward"]
        for batch in table.select(columns).to_batches(10_000):
            numbers = []
            records = zip(*batch.to_pydict().values(), strict=True)
            for row, (slate, rewards, action, action_prob, total) in enumerate(records, first_row):
                entries = from_json(slate) if slate else [{"action": action, "action_prob": action_prob or 1}]
                for place, (entry, reward) in enumerate(zip(entries, rewards or [total], strict=True)):
                    name = item_of(entry)
                    actions.append(names.setdefault(name, name))
                    order_prob = _probability(entry.get("order_prob"))
                    numbers.append((row, place, float(entry["action_prob"]), order_prob, reward))
            batches.append(np.array(numbers).reshape(-1, 5))
            first_row += len(batch)
        rows, places, probability, order, reward = np.concatenate(batches).T
        return cls(rows.astype(np.intp), places.astype(np.intp), actions, probability, order, reward)


def item_of(place: dict[str, Any]) -> str:
    """Return the action of a logged place, spelled as the join spells it in the menu."""
    return action if isinstance(action := place["action"], str) else to_json(action).decode()


def _probability(value: Any) -> float:
    return value if isinstance(value, int | float) and 0 <= value <= 1 else np.nan


def _as_one_array(texts: list[Any]) -> list[Any] | None:
    """Decode JSON texts in one call, which is quicker. Return None if any is missing or damaged."""
    with suppress(TypeError, ValueError):
        if len(values := from_json(f"[{','.join(texts)}]")) == len(texts):
            return list(values)
    return None


def _interned(column: pa.ChunkedArray) -> list[Any]:
    """Return a column's values as a list in which equal values are one object."""
    if column.null_count == len(column):
        return [None] * len(column)
    values = column.unique()
    return list(map(values.to_pylist().__getitem__, pc.index_in(column, values).to_numpy().tolist()))


def _in_menu_order(features: Any, menu: tuple[str, ...]) -> Sequence[Features] | None:
    """Return action features in the menu's order. They are logged in that order, or by name."""
    if not features:
        return None
    listed = [features.get(action) for action in menu] if isinstance(features, dict) else features
    return [entry if isinstance(entry, list | dict) else () for entry in listed]
