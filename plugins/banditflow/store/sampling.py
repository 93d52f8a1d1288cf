"""How rows are sampled when there are more than a limit. See docs/sampling.md.

First some row groups are chosen, so that the time to read does not grow with the history. Then their rows are
thinned by priority sampling (Duffield, Lund and Thorup, 2007). Each kept row is weighted by its chance.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.features.arrays import Floats, Mask
from banditflow.storage.location import Location
from banditflow.store.ledger.records import LOGS
from banditflow.store.rows import COUNT, GROUP, GROUP_CHANCE, REWARD_WEIGHT, RowRange, row_files
from banditflow.store.scanning import open_rows, scan_file
from banditflow.store.store import StoreFiles
from banditflow.times import to_ms

GROUP_ROWS = 120_000  # about as many as a join writes into one row group
HALF_AGE = 24  # a row that is so many windows old is half as likely to be kept as one of the newest
SCANNED_PER_KEPT = 8  # rows that a sample may look at, for each that it keeps
PRIORITY_COLUMNS = ("reward", "action", "action_prob")


def shares_within(budget: float, rows: Floats, priority: Floats) -> Floats:
    """Return a share of each set of rows, in proportion to `priority` but at most 1, for `budget` rows."""
    if rows.sum() <= budget:
        return np.ones(len(rows))
    order = np.argsort(-priority, kind="stable")
    # The scale if the first 0, 1, 2, ... sets are taken whole. The largest is the one that holds.
    left = budget - (rows[order].cumsum() - rows[order])
    scales = left / (rows * priority)[order][::-1].cumsum()[::-1]
    return np.asarray(np.minimum(scales.max() * priority, 1))


def systematic(chances: Floats, start: float) -> Mask:
    """Choose entries with these chances: wherever their running sum from `start` passes an integer."""
    return np.asarray(np.diff(np.floor(chances.cumsum() + start), prepend=0) > 0)


def self_weighted(counts: Floats) -> Mask:
    """Thin a weighted sample, so that all rows that remain have the same weight."""
    return systematic(counts / counts.max(), start=0.5)


@dataclass(frozen=True)
class _Rarity:
    """What is usual among some rows, so that rare rewards and rare actions can be favoured."""

    usual_reward: float
    deviation: float  # of a reward from the usual one, on average
    actions: pa.Array
    frequencies: Floats  # of those actions, and last that of any other
    mean_inverse: float = 1  # of an action's chance

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        """Measure what is usual in a batch of rows."""
        rewards, actions = table["reward"].to_numpy(), pc.value_counts(table["action"])
        usual = float(np.median(rewards))
        deviation = float(np.abs(rewards - usual).mean()) or 1 / len(table)
        frequencies = np.append(actions.field("counts").to_numpy(), 1) / len(table)
        fields = usual, deviation, actions.field("values"), frequencies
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


def _threshold(limit: int, keys: Iterable[Floats]) -> float:
    """Return the key below which there are `limit` others, or infinity if there are no more than that."""
    lowest, waiting, threshold = list[Floats](), 0, np.inf
    for batch in keys:
        lowest.append(batch[batch <= threshold])
        if (waiting := waiting + len(lowest[-1])) > 2 * limit:
            lowest, waiting = [np.partition(np.concatenate(lowest), limit)[: limit + 1]], limit + 1
            threshold = lowest[0][limit]
    return float(np.partition(np.concatenate(lowest), limit)[limit]) if waiting > limit else np.inf


class _File(NamedTuple):
    """One file of a range's rows, and how much of it a sample reads."""

    row_range: RowRange
    location: Location
    rows: float
    recency: float  # the priority that its rows have for their age
    chance: float = 1  # that it is opened
    share: float = 1  # of its row groups that are then read


class _Batch(NamedTuple):
    """Rows that a sample looks at, with their priorities. The rows with the lowest keys are kept."""

    table: pa.Table
    group_chance: float  # that their row group was read
    by_context: Floats | float  # the priority for a row's age and its action
    by_reward: Floats | float
    keys: Floats

    def kept(self, threshold: float, group: int) -> pa.Table:
        """Return the rows whose keys are below the threshold, with the columns of a sample."""
        chance = np.minimum(self.by_context * self.by_reward * threshold, 1)
        columns = {
            COUNT: 1 / (chance * self.group_chance),
            REWARD_WEIGHT: np.minimum(self.by_context * threshold, 1) / chance,
            GROUP: group,
            GROUP_CHANCE: self.group_chance,
        }
        is_kept = self.keys < threshold
        table = self.table.filter(is_kept)
        for name, values in columns.items():
            table = table.append_column(name, [np.full(len(is_kept), values, float)[is_kept]])
        return table


class RowSampler:
    """Reads all rows of some ranges, or a sample with weights if they are more than a limit."""

    def __init__(
        self, files: StoreFiles, ranges: Sequence[RowRange], *, keep_rare: bool, min_scanned: int
    ) -> None:
        """`keep_rare` favours rare rewards and actions. At least `min_scanned` rows are looked at."""
        self._keep_rare, self._min_scanned = keep_rare, min_scanned
        self._files: list[_File] = []
        self._rarities: dict[RowRange, _Rarity] = {}
        ends = sorted({to_ms(row_range.end) for row_range in ranges if row_range.dataset == LOGS})
        for row_range in ranges:
            age = len(ends) - bisect_right(ends, to_ms(row_range.end))  # the number of newer windows
            manifest = files.outputs.get(row_range.output)
            locations, rows = row_files(files.root, manifest), max(manifest.result["rows"], 1)
            self._files += [
                _File(row_range, location, rows / len(locations), HALF_AGE / (HALF_AGE + age))
                for location in locations
            ]

    def batches(self, columns: Sequence[str], limit: int) -> Iterator[tuple[RowRange, pa.Table]]:
        """Yield up to `limit` rows in batches. The same ranges and limit always give the same rows."""
        files = self._chosen_files(limit) if sum(file.rows for file in self._files) > limit else []
        threshold = _threshold(limit, (batch.keys for *_, batch in self._read(files, PRIORITY_COLUMNS)))
        if threshold == np.inf and all(file.share == file.chance == 1 for file in files):
            for file in self._files:
                yield from (
                    (file.row_range, batch) for batch in scan_file(file.location, file.row_range, columns)
                )
            return
        for row_range, group, batch in self._read(files, columns):
            yield row_range, batch.kept(threshold, group)

    def _chosen_files(self, limit: int) -> list[_File]:
        """Choose the files to open. One that is due less than a row group is opened only by chance."""
        rows = np.array([file.rows for file in self._files])
        in_split = [file.row_range.up_to - max(file.row_range.above, 0) for file in self._files]
        enough = 1.5 * limit / np.average(in_split, weights=rows)  # so that the limit is reached
        # With less than two row groups to spend, it could happen that no file is opened.
        budget = max(SCANNED_PER_KEPT * limit, self._min_scanned, enough, 2 * GROUP_ROWS)
        due = shares_within(budget, rows, np.array([file.recency for file in self._files]))
        shares = np.clip(GROUP_ROWS / rows, due, 1)
        is_opened = systematic(due / shares, _generator(self._files[-1].row_range.output).random())
        return [
            file._replace(chance=chance, share=share)
            for file, chance, share, opens in zip(self._files, due / shares, shares, is_opened, strict=True)
            if opens
        ]

    def _read(self, files: Sequence[_File], columns: Sequence[str]) -> Iterator[tuple[RowRange, int, _Batch]]:
        """Yield the batches of the chosen row groups, which are numbered in that order."""
        number = 0
        for file in files:
            name = f"{file.row_range.output}/{file.location.name}"
            with open_rows(file.location, file.row_range, columns) as rows:
                yield file.row_range, number, _Batch(rows.empty_batch(), 1, 1, 1, np.zeros(0))
                groups = np.array(rows.groups(), int)
                share = max(file.share, 1 / max(len(groups), 1))
                for group in groups[
                    systematic(np.full(len(groups), share), _generator(name).random())
                ].tolist():
                    number, draws = number + 1, _generator(f"{name}/{group}")
                    for table in filter(len, rows.batches(group)):
                        yield (
                            file.row_range,
                            number,
                            self._prioritised(file, table, file.chance * share, draws),
                        )

    def _prioritised(
        self, file: _File, table: pa.Table, group_chance: float, draws: np.random.Generator
    ) -> _Batch:
        """Give rows their priorities. Those of a group that is seldom read make up for that."""
        by_context: Floats | float = file.recency / group_chance
        by_reward: Floats | float = 1
        if self._keep_rare:
            if file.row_range not in self._rarities:
                self._rarities[file.row_range] = _Rarity.of(table)
            rarity = self._rarities[file.row_range]
            by_context, by_reward = by_context * rarity.of_actions(table), rarity.of_rewards(table)
        keys = draws.random(len(table)) / (by_context * by_reward)
        return _Batch(table, group_chance, by_context, by_reward, keys)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
