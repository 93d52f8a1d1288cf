"""How rows are sampled when there are more than a limit. See docs/sampling.md.

First some row groups are chosen, so that the time to read does not grow with the history. Then their rows are
thinned by priority sampling (Duffield, Lund and Thorup, 2007). Every row that is kept knows its chance.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from banditflow.features.arrays import Floats, Mask

GROUP_ROWS = 120_000  # about as many as a join writes into one row group
HALF_AGE = 24  # a row that is so many windows old is half as likely to be kept as one of the newest
# Columns that a scan adds: the chance that the row's group was read, and a random number for the row.
GROUP_CHANCE, DRAW = "group_chance", "draw"
# Columns of a sample: the rows that each stands for, and the part of that which its reward accounts for.
COUNT, REWARD_WEIGHT = "count", "reward_weight"
PRIORITY_COLUMNS = ("reward", "action", "action_prob")


def recency(ages: NDArray[np.intp]) -> Floats:
    """Return how much rows are favoured, by the number of newer windows."""
    return np.asarray(HALF_AGE / (HALF_AGE + ages))


def shares_within(budget: float, rows: Floats, favour: Floats) -> Floats:
    """Return a share of each set of rows, in proportion to `favour` but at most 1, to take `budget` rows."""
    if rows.sum() <= budget:
        return np.ones(len(rows))
    order = np.argsort(-favour, kind="stable")
    # The scale if the first 0, 1, 2, ... sets are taken whole. The largest is the one that holds.
    left = budget - (rows[order].cumsum() - rows[order])
    scales = left / (rows * favour)[order][::-1].cumsum()[::-1]
    return np.asarray(np.minimum(scales.max() * favour, 1))


def systematic(chances: Floats, start: float) -> Mask:
    """Choose entries with these chances: wherever their running sum from `start` passes an integer."""
    return np.asarray(np.diff(np.floor(chances.cumsum() + start), prepend=0) > 0)


def self_weighted(counts: Floats) -> Mask:
    """Choose rows of a sample so that all stand for equally many, with the one that stands for most."""
    return systematic(counts / counts.max(), start=0.5)


@dataclass(frozen=True)
class Rarity:
    """What is usual among some rows, so that rare rewards and rare actions can be favoured."""

    usual_reward: float
    deviation: float  # of a reward from the usual one, on average
    actions: pa.Array
    frequencies: Floats  # of those actions, and last that of any other
    mean_inverse: float = 1  # of an action's chance

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        """Measure it in a batch of rows."""
        rewards, tally = table["reward"].to_numpy(), pc.value_counts(table["action"])
        usual = float(np.median(rewards))
        deviation = float(np.abs(rewards - usual).mean()) or 1 / len(table)
        frequencies = np.append(tally.field("counts").to_numpy(), 1) / len(table)
        fields = usual, deviation, tally.field("values"), frequencies
        return cls(*fields, float(cls(*fields).of_actions(table).mean()))

    def of_rewards(self, table: pa.Table) -> Floats:
        """Return how far each reward is from the usual one, in mean deviations, and at least 1."""
        return np.asarray(
            np.maximum(np.abs(table["reward"].to_numpy() - self.usual_reward) / self.deviation, 1)
        )

    def of_actions(self, table: pa.Table) -> Floats:
        """Return how many times rarer than usual each action is, in its context or at all, and at least 1."""
        frequency = self.frequencies[pc.index_in(table["action"], self.actions).fill_null(-1).to_numpy()]
        chance = np.fmin(frequency, np.asarray(table["action_prob"].to_numpy(), float))
        return np.asarray(np.maximum(1 / chance / self.mean_inverse, 1))


@dataclass(frozen=True)
class Priorities:
    """How much each row of a batch is favoured. The rows with the lowest keys are kept."""

    table: pa.Table
    by_context: Floats  # for its age and its action
    by_reward: Floats | float

    @classmethod
    def of(cls, table: pa.Table, favour: float, rarity: Rarity | None) -> Self:
        """Return the priorities of a batch. Rows of groups that are seldom read make up for that."""
        by_age = favour / table[GROUP_CHANCE].to_numpy()
        if not rarity:
            return cls(table, by_age, 1)
        return cls(table, by_age * rarity.of_actions(table), rarity.of_rewards(table))

    @property
    def keys(self) -> Floats:
        return np.asarray(self.table[DRAW].to_numpy() / (self.by_context * self.by_reward))

    def kept(self, threshold: float) -> pa.Table:
        """Return the rows whose keys are below the threshold, with their weights."""
        chance = np.minimum(self.by_context * self.by_reward * threshold, 1)
        return (
            self.table.append_column(COUNT, [1 / (chance * self.table[GROUP_CHANCE].to_numpy())])
            .append_column(REWARD_WEIGHT, [np.minimum(self.by_context * threshold, 1) / chance])
            .drop_columns([GROUP_CHANCE, DRAW])
            .filter(self.keys < threshold)
        )


def threshold_for(limit: int, keys: Iterable[Floats]) -> float:
    """Return the key below which there are `limit` others, or infinity if there are no more than that."""
    lowest, waiting, threshold = list[Floats](), 0, np.inf
    for batch in keys:
        lowest.append(batch[batch <= threshold])
        if (waiting := waiting + len(lowest[-1])) > 2 * limit:
            lowest, waiting = [np.partition(np.concatenate(lowest), limit)[: limit + 1]], limit + 1
            threshold = lowest[0][limit]
    return float(np.partition(np.concatenate(lowest), limit)[limit]) if waiting > limit else np.inf
