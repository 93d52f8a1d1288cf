"""Units that keep one action, as in an A/B test by user. See docs/gate.md."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from banditflow.evaluation.assignment import keep_their_action
from banditflow.features.arrays import Indices
from banditflow.store.rows import RowRange

VISIT = ["unit_id", "time_ms", "event_id", "action", "action_prob"]


class LearnedUnits(BaseModel):
    """The data sets in which units keep one action, and the learned rows whose units to leave out there."""

    model_config = ConfigDict(frozen=True)
    datasets: tuple[str, ...]
    parts: tuple[RowRange, ...]


def assigned_by_unit(tables: dict[str, pa.Table]) -> set[str]:
    """Return the data sets in which units keep their action, within the set or from another set."""
    names = list(tables)
    numbered = [
        table.select(VISIT).append_column("dataset", pa.array(np.full(len(table), number)))
        for number, table in enumerate(tables.values())
    ]
    visits = pa.concat_tables(numbered, promote_options="permissive").filter(pc.field("unit_id").is_valid())
    visits = visits.sort_by([(column, "ascending") for column in ("unit_id", "time_ms", "event_id")])
    before, after = visits[:-1], visits[1:]

    def same(column: str) -> NDArray[np.bool_]:
        return np.asarray(pc.equal(before[column], after[column]).to_numpy(), bool)

    probability, same_action = np.asarray(after["action_prob"].to_numpy(), float), same("action")
    returns = same("unit_id") & ~same("event_id") & ~np.isnan(probability)
    pairs = before["dataset"].to_numpy() * len(names) + after["dataset"].to_numpy()
    datasets: set[str] = set()
    for pair in np.unique(pairs[returns]):
        rows = returns & (pairs == pair)
        if keep_their_action(same_action[rows], probability[rows]):
            datasets.update(names[number] for number in divmod(pair, len(names)))
    return datasets


def draws_of(table: pa.Table) -> Indices:
    """Return for each row the row that drew its action: itself, or its unit's first if units keep one."""
    rows = np.arange(len(table))
    if not assigned_by_unit({"": table}):
        return rows
    units = pc.index_in(table["unit_id"], table["unit_id"].unique()).to_numpy()
    first = np.unique(units, return_index=True)[1]
    return np.where(table["unit_id"].is_valid().to_numpy(), first[units], rows)
