"""Add the parts of the reward to joined rows. Joins store no weight: it is applied here alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Floats, Indices

PLAIN = ""  # names the plain reward among weights. Its weight is 1 unless it is named.
PART_PREFIX = "part:"  # of the columns that `RewardParts.added_to` appends


@dataclass(frozen=True)
class RewardParts:
    """The weight of each part of the reward. It is false if there are no parts."""

    weights: Mapping[str, float]

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        """Return the parts that an experiment names."""
        return cls(experiment.rewards.weights)

    def __bool__(self) -> bool:
        return bool(self.weights)

    @property
    def columns(self) -> tuple[str, ...]:
        """The stored columns that the other methods need."""
        return ("reward", "rewards", "slate_rewards", "metrics", "slate_metrics") if self else ()

    @staticmethod
    def values(table: pa.Table, name: str) -> Floats:
        """Return a metric for each row, without its weight. It is NaN in rows that were joined without it."""
        if "metrics" not in table.column_names or table["metrics"].null_count == len(table):
            return np.full(len(table), np.nan)
        return _floats(pc.map_lookup(table["metrics"], name, "first"))

    def total(self, table: pa.Table) -> Floats:
        """Return each row's reward with all these parts. It is NaN where one of them is unknown."""
        plain = self.weights.get(PLAIN, 1) * _floats(table["reward"])
        return sum((self.weights[name] * self.values(table, name) for name in self._names), plain)

    def added_to(self, table: pa.Table) -> pa.Table:
        """Return the rows with these parts in their rewards, and a column for each weighted part by place."""
        sizes = place_counts(table)
        parts = {name: self.weights[name] * self._by_place(table, name, sizes) for name in self._names}
        paid = sum(self.values(table, name) != 0 for name in self._names)
        columns = {name: table[name] for name in table.column_names if name != "slate_metrics"}
        columns["reward"] = self.total(table)
        columns["rewards"] = (table["rewards"].to_numpy() + paid).astype(np.int32)
        if "slate_rewards" in columns and table["slate_rewards"].null_count < len(table):
            plain = self.weights.get(PLAIN, 1) * np.nan_to_num(flattened(table["slate_rewards"], sizes))
            is_single = table["slate_rewards"].is_null().combine_chunks()
            slates = _as_lists(sum(parts.values(), plain), sizes)
            columns["slate_rewards"] = pc.if_else(is_single, pa.scalar(None, slates.type), slates)
        return pa.table(columns | {PART_PREFIX + name: _as_lists(parts[name], sizes) for name in parts})

    @property
    def _names(self) -> list[str]:
        return [name for name in self.weights if name != PLAIN]

    def _by_place(self, table: pa.Table, name: str, sizes: Indices) -> Floats:
        """Return a metric for each place of each row. The places share what names no item evenly."""
        named = np.zeros(sizes.sum())
        if "slate_metrics" in table.column_names and table["slate_metrics"].null_count < len(table):
            named = np.nan_to_num(flattened(pc.map_lookup(table["slate_metrics"], name, "first"), sizes))
        rows = np.arange(len(table)).repeat(sizes)
        unnamed = self.values(table, name) - np.bincount(rows, named, len(table))
        return np.asarray(named + (unnamed / sizes)[rows])


def place_counts(table: pa.Table) -> Indices:
    """Return the number of places in each row, which is 1 unless the row is a slate."""
    if "slate_rewards" not in table.column_names:
        return np.ones(len(table), np.intp)
    return np.asarray(pc.list_value_length(table["slate_rewards"]).fill_null(1).to_numpy(), np.intp)


def flattened(lists: pa.ChunkedArray, sizes: Indices) -> Floats:
    """Return lists with a number for each place as one array, with NaN for the places of a null."""
    numbers = np.full(sizes.sum(), np.nan)
    numbers[np.repeat(lists.is_valid().to_numpy(), sizes)] = _floats(pc.list_flatten(lists))
    return numbers


def _as_lists(numbers: Floats, sizes: Indices) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.append(0, sizes.cumsum()).astype(np.int32), numbers)


def _floats(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.to_numpy(), dtype=float)
