"""Refuse a feature that predicts the action better than the logged probability does.

Nothing that was known at a decision can, so such a feature was most likely filled in afterwards.
A model that learned it would seem to gain, and could never be given it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.evaluation.assignment import SURE, predictability
from banditflow.learners.features.paths import Values, by_path
from banditflow.store.units import assigned_by_unit
from banditflow.tables.survey import some_of

MAX_ROWS, MAX_BYTES = 100_000, 16 * 2**20  # of the sample that is tested
COMMONEST = 30  # values of a feature, each tested alone
QUANTILES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
MIN_ROWS = 5
MIN_GAIN = 0.01  # of the log loss, so that probabilities which were rounded or estimated may pass
Flags = NDArray[np.bool_]


class Leak(NamedTuple):
    evidence: float  # the log e-value
    feature: str
    where: str  # the condition on it
    draws: int  # rows that meet it; or units, where those keep one action
    action: str  # whose share differs most
    share: float  # of that action in them
    overall: float


def require_no_leak(table: pa.Table, source: object) -> None:
    if not (leaks := find_leaks(table)):
        return
    first, names = leaks[0], some_of([leak.feature for leak in leaks])
    without_units = " If users kept one action, name their column with --column unit_id=NAME."
    raise DataError(
        f"{source}: the action can be told from {names}, beyond what its probability allows. Where "
        f"{first.feature[:80]} {first.where}, {first.action[:80]!r} was drawn {first.share:.0%} of "
        f"{first.draws:,} times, against {first.overall:.0%} in all. A feature that was known only after the "
        "decision makes a false gain: leave it out of --features, or list it under features.drop. If the "
        "choice did depend on it, give each row its true action_prob."
        + (without_units if table["unit_id"].null_count == len(table) else "")
    )


def find_leaks(table: pa.Table) -> list[Leak]:
    """The features that give the action away, the plainest first."""
    table = table.filter(pc.field("action_prob").is_valid() & ~pc.field("holdout"))
    if len(table) < MIN_ROWS:
        return []
    by_unit = bool(assigned_by_unit({"": table}))
    size = min(len(table), MAX_ROWS, len(table) * MAX_BYTES // table["observation"].nbytes + 1)
    table = table.take(np.sort(np.random.default_rng(0).choice(len(table), size, replace=False)))
    draw_of_row, draws = _draws(table, by_unit)
    names = draws["action"].unique()
    actions = pc.index_in(draws["action"], names).to_numpy().astype(np.intp)
    probability, overall = draws["action_prob"].to_numpy(), np.bincount(actions) / len(actions)

    tests, strongest = 0, dict[str, Leak]()
    for feature, column in by_path(
        map(from_json, table["observation"].to_pylist()), lambda *_: False
    ).items():
        for where, rows in _conditions(column, len(table)):
            meets = np.zeros(len(draws), bool)
            meets[draw_of_row[rows]] = True
            if (count := int(meets.sum())) < MIN_ROWS:
                continue
            tests += 1
            evidence, loss = predictability(actions[meets], probability[meets], overall)
            if evidence > max(MIN_GAIN * loss, strongest[feature].evidence if feature in strongest else SURE):
                shares = np.bincount(actions[meets], minlength=len(names)) / count
                odd = int(np.abs(shares - overall).argmax())
                strongest[feature] = Leak(
                    evidence, feature, where, count, names[odd].as_py(), shares[odd], overall[odd]
                )
    return sorted((leak for leak in strongest.values() if leak.evidence > SURE + np.log(tests)), reverse=True)


def _draws(table: pa.Table, by_unit: bool) -> tuple[NDArray[np.intp], pa.Table]:
    """Each row's draw of an action, and a row for each draw. A unit that keeps its action has one draw."""
    keys = np.arange(len(table))
    if by_unit:
        units = pc.index_in(table["unit_id"], table["unit_id"].unique().drop_null()).fill_null(-1).to_numpy()
        keys = np.where(units < 0, keys + len(table), units)
    _, first, draw_of_row = np.unique(keys, return_index=True, return_inverse=True)
    return draw_of_row, table.select(["action", "action_prob"]).take(first)


def _conditions(column: Values, length: int) -> Iterator[tuple[str, Flags]]:
    """Groups of rows by a feature: whether it is there, its commonest values, and its size."""
    rows = np.array(column.rows, np.intp)

    def among_all(flags: Flags | bool) -> Flags:
        group = np.zeros(length, bool)
        group[rows[np.broadcast_to(flags, len(rows))]] = True
        return group

    if not (filled := among_all(True)).all():
        yield "is filled", filled
        yield "is empty", ~filled
    commonest = [value for value, count in Counter(column.values).most_common(COMMONEST) if count >= MIN_ROWS]
    places = {value: place for place, value in enumerate(commonest)}
    codes = np.array([places.get(value, -1) for value in column.values])
    for place, value in enumerate(commonest):
        yield f"is {value!r:.80}", among_all(codes == place)
    if commonest:
        yield f"is not {commonest[0]!r:.80}", among_all(codes != 0)
    numbers = np.array(
        [np.nan if isinstance(value, str) or abs(value) > 1e300 else value for value in column.values], float
    )
    if not np.isnan(numbers).all():
        for edge in np.unique(np.nanquantile(numbers, QUANTILES, method="lower")):
            yield f"is at most {edge:g}", among_all(numbers <= edge)
            yield f"is above {edge:g}", among_all(numbers > edge)
