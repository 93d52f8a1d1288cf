"""Find rows that are not independent: a decision in two data sets, or a unit that keeps one action.

Neither may count as new evidence. See docs/gate.md.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from banditflow.evaluation.assignment import units_repeat_actions
from banditflow.features.arrays import Indices, Mask
from banditflow.store.ledger.records import LOGS
from banditflow.store.rows import RowRange
from banditflow.times import DAY_MS

IDENTITY_COLUMNS = ["event_id", "time_ms", "action", "reward", "observation", "action_prob"]
TIME_RESOLUTIONS_MS = (1000, 60_000, 3_600_000, DAY_MS)  # to which an export may have rounded its times
MIN_AGREEMENT = 0.9  # of the rows that share an id, before two data sets count as using the same ids
Tables = Sequence[tuple[str, pa.Table]]  # each with the name of its data set
TextOf = Callable[[str], str | bytes]  # of an observation, which may lie on disk
VISIT_COLUMNS = ["unit_id", "time_ms", "event_id", "action", "action_prob"]


def find_duplicates(new: Tables, known: Tables, text_of: TextOf = str, *, has_parts: bool = False) -> Mask:
    """Mark the rows of `new` whose decision another data set also has, in `known` or in `new`.

    Of duplicates in `new`, the one with a probability stays, then the one with a time, then the first.
    With `has_parts`, the logs' rewards include parts that an import lacks, so they are not compared.
    """
    tables = [*new, *known]
    new_count = sum(table.num_rows for _, table in new)
    names = [dataset for dataset, _ in tables]
    datasets = np.repeat(list(map(names.index, names)), [table.num_rows for _, table in tables])
    rows = pa.concat_tables(
        [table.select(IDENTITY_COLUMNS) for _, table in tables], promote_options="permissive"
    )
    ids = pc.index_in(rows["event_id"], rows["event_id"].unique()).to_numpy()
    positions = np.flatnonzero(np.bincount(ids)[ids] > 1)  # of the rows that share an id, which is rare
    shared = rows.take(positions).combine_chunks()
    times = shared["time_ms"].to_numpy()
    # Of two duplicates, the lower rank stays. Known rows rank lowest; a time of 0 means that there is none.
    penalty = 2 * shared["action_prob"].is_null().to_numpy() + (times == 0)
    rank = np.where(positions < new_count, penalty * new_count + positions, -1)

    # For each data set: its name, its rows with a shared id, and the range of their times.
    groups: list[tuple[str, pa.Table, float, float]] = []
    shared_datasets = datasets[positions]
    for dataset in np.unique(shared_datasets):
        members = np.flatnonzero(shared_datasets == dataset)
        first, last = times[members].min(), times[members].max()
        start, end = (first - DAY_MS, last) if first else (-np.inf, np.inf)
        groups.append((names[dataset], pa.table({"id": ids[positions[members]], "row": members}), start, end))
    duplicate = np.zeros(rows.num_rows, bool)
    for (name, one, start, end), (other_name, other, other_start, other_end) in combinations(groups, 2):
        if start < other_end and other_start < end:
            pairs = one.join(other, "id", join_type="inner", right_suffix="_other", use_threads=False)
            left, right = pairs["row"].to_numpy(), pairs["row_other"].to_numpy()
            any_reward = has_parts and LOGS in (name, other_name)
            same = _are_same_decision(shared.take(left), shared.take(right), text_of, any_reward=any_reward)
            duplicate[positions[np.where(rank[left] > rank[right], left, right)[same]]] = True
    return duplicate[:new_count]


def _are_same_decision(left: pa.Table, right: pa.Table, text_of: TextOf, *, any_reward: bool) -> Mask:
    """Mark the pairs of rows that are one decision. Each pair shares an id, and is from two data sets."""

    def equal(column: str) -> Mask:
        return np.array(pc.equal(left[column], right[column]).fill_null(False), bool)

    times = np.array([left["time_ms"].to_numpy(), right["time_ms"].to_numpy()])
    # The coarsest step to which either time of a pair may have been rounded.
    resolution = np.max(
        [np.where((times % step == 0).any(axis=0), step, 1) for step in TIME_RESOLUTIONS_MS], axis=0
    )
    timeless = (times == 0).any(axis=0)
    times_match = timeless | (np.abs(times[0] - times[1]) < resolution)
    alike = times_match & equal("action")
    # Ids such as 1, 2, 3 agree in some rows by chance, so the data sets as a whole must agree.
    required = MIN_AGREEMENT * times_match.sum()
    if alike.sum() >= required:
        if (alike & ~timeless & (resolution < DAY_MS)).sum() >= required:
            return np.asarray(alike)  # matching times of day are proof enough
        if (agreeing := alike & (equal("reward") | any_reward)).sum() >= required:
            texts_differ = agreeing & ~equal("observation")
            texts = (
                map(text_of, side["observation"].filter(texts_differ).to_pylist()) for side in (left, right)
            )
            agreeing[texts_differ] = list(map(_same_json, *texts))
            if agreeing.sum() >= required:
                return np.asarray(alike)
    # The data sets do not agree as a whole, so only pairs with the very same millisecond count.
    return np.asarray(alike & ~timeless & (resolution == 1))


def _same_json(one: str | bytes, other: str | bytes) -> bool:
    """Return whether two observations are equal. A table's empty cell equals a key that was not sent."""
    try:
        return _without_nulls(from_json(one)) == _without_nulls(from_json(other))
    except ValueError:  # a damaged row is reported when it is decoded
        return False


def _without_nulls(features: object) -> object:
    if isinstance(features, dict):
        return {name: value for name, value in features.items() if value is not None}
    return features


class LearnedUnits(BaseModel):
    """The data sets in which units keep one action, and the learned rows whose units to leave out there."""

    model_config = ConfigDict(frozen=True)
    datasets: tuple[str, ...]
    parts: tuple[RowRange, ...]  # the learned rows


def assigned_by_unit(tables: dict[str, pa.Table]) -> set[str]:
    """Return the data sets in which units keep their action, within the set or from another set."""
    names = list(tables)
    numbered = [
        table.select(VISIT_COLUMNS).append_column("dataset", pa.array(np.full(len(table), number)))
        for number, table in enumerate(tables.values())
    ]
    visits = pa.concat_tables(numbered, promote_options="permissive").filter(pc.field("unit_id").is_valid())
    visits = visits.sort_by([(column, "ascending") for column in ("unit_id", "time_ms", "event_id")])
    before, after = visits[:-1], visits[1:]

    def same(column: str) -> Mask:
        return np.asarray(pc.equal(before[column], after[column]).to_numpy(), bool)

    probability, same_action = np.asarray(after["action_prob"].to_numpy(), float), same("action")
    is_return_visit = same("unit_id") & ~same("event_id") & ~np.isnan(probability)
    # One number for the data sets of two successive visits, which divmod takes apart below.
    pairs = before["dataset"].to_numpy() * len(names) + after["dataset"].to_numpy()
    datasets: set[str] = set()
    for pair in np.unique(pairs[is_return_visit]):
        rows = is_return_visit & (pairs == pair)
        if units_repeat_actions(same_action[rows], probability[rows]):
            datasets.update(names[number] for number in divmod(pair, len(names)))
    return datasets


def drawing_rows(table: pa.Table) -> Indices:
    """Return for each row the row that drew its action: itself, or its unit's first if units keep one."""
    rows = np.arange(len(table))
    if not assigned_by_unit({"": table}):
        return rows
    units = pc.index_in(table["unit_id"], table["unit_id"].unique()).to_numpy()
    first = np.unique(units, return_index=True)[1]
    return np.where(table["unit_id"].is_valid().to_numpy(), first[units], rows)
