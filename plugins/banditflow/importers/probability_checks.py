"""Refuse an import whose actions do not fit their probabilities.

Nothing that was known at a decision predicts the action better than the logged probability does. A feature
that does was most likely filled in afterwards: a model that learned it would seem to gain, but could never be
given it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.evaluation.assignment import LOG_E_THRESHOLD, predictability
from banditflow.features.arrays import Indices
from banditflow.features.paths import PathValues, by_path
from banditflow.formatting import truncated_list
from banditflow.store.duplicates import drawing_rows

MAX_ROWS, MAX_BYTES = 100_000, 16 * 2**20  # of the sample that is tested
MAX_TESTED_VALUES = 30  # a feature's commonest values are each tested alone
QUANTILES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
MIN_ROWS = 5
MIN_GAIN = 0.01  # of the log loss, so that probabilities which were rounded or estimated may pass


class Leak(NamedTuple):
    """A condition on one feature under which the actions are not drawn as their probabilities say."""

    evidence: float  # the log e-value
    feature: str
    where: str  # the condition on it
    draws: int  # rows that meet it; or units, where those keep one action
    action: str  # whose share differs most
    share: float  # of that action in them
    overall: float


def require_no_leak(table: pa.Table, source: object) -> None:
    """Raise if a feature gives the action away, and name the feature."""
    if not (leaks := find_leaks(table)):
        return
    first, names = leaks[0], truncated_list([leak.feature for leak in leaks])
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
    """Return the features that give the action away, the strongest evidence first."""
    table = table.filter(pc.field("action_prob").is_valid() & ~pc.field("holdout"))
    if len(table) < MIN_ROWS:
        return []
    size = min(len(table), MAX_ROWS, len(table) * MAX_BYTES // table["observation"].nbytes + 1)
    sample = np.sort(np.random.default_rng(0).choice(len(table), size, replace=False))
    draw_rows, draw_of_row = np.unique(drawing_rows(table)[sample], return_inverse=True)
    draws = table.select(["action", "action_prob"]).take(draw_rows)
    action_names = draws["action"].unique()
    actions = pc.index_in(draws["action"], action_names).to_numpy().astype(np.intp)
    probability, overall = draws["action_prob"].to_numpy(), np.bincount(actions) / len(actions)

    tests, strongest = 0, dict[str, Leak]()
    columns = by_path(map(from_json, table["observation"].take(sample).to_pylist()))
    for feature, column in columns.items():
        if len(column.rows) < MIN_ROWS:
            continue
        for where, rows in _conditions(column, size):
            matching = np.sort(draw_of_row[rows])
            matching = matching[np.diff(matching, prepend=-1) > 0]  # each draw once
            if (count := len(matching)) < MIN_ROWS:
                continue
            tests += 1
            evidence, loss = predictability(actions[matching], probability[matching], overall)
            to_beat = strongest[feature].evidence if feature in strongest else LOG_E_THRESHOLD
            if evidence > max(MIN_GAIN * loss, to_beat):
                shares = np.bincount(actions[matching], minlength=len(action_names)) / count
                most_shifted = int(np.abs(shares - overall).argmax())
                strongest[feature] = Leak(
                    evidence,
                    feature,
                    where,
                    count,
                    action_names[most_shifted].as_py(),
                    shares[most_shifted],
                    overall[most_shifted],
                )
    # Adding log(tests) is the Bonferroni correction.
    return sorted(
        (leak for leak in strongest.values() if leak.evidence > LOG_E_THRESHOLD + np.log(tests)), reverse=True
    )


def _conditions(column: PathValues, length: int) -> Iterator[tuple[str, Indices]]:
    """Yield groups of rows by a feature: by whether it is filled, by its commonest values, and by size."""
    rows, counts = np.array(column.rows, np.intp), Counter(column.values)
    yield "is filled", rows
    # Skip this test for a rare feature: there may be thousands, each empty in nearly all rows.
    if len(rows) > MIN_GAIN * length:
        yield "is empty", np.flatnonzero(np.bincount(rows, minlength=length) == 0)
    if len(counts) < 2:
        return
    commonest = [value for value, count in counts.most_common(MAX_TESTED_VALUES) if count >= MIN_ROWS]
    code_of = {value: code for code, value in enumerate(commonest)}
    codes = np.array([code_of.get(value, -1) for value in column.values])
    for code, value in enumerate(commonest):
        yield f"is {value!r:.80}", rows[codes == code]
    if commonest:
        yield f"is not {commonest[0]!r:.80}", rows[codes != 0]
    numbers = np.array([_as_float(value) for value in column.values])
    if not np.isnan(numbers).all():
        for edge in np.unique(np.nanquantile(numbers, QUANTILES, method="lower")):
            yield f"is at most {edge:g}", rows[numbers <= edge]
            yield f"is above {edge:g}", rows[numbers > edge]


def _as_float(value: str | float) -> float:
    """NaN for text, and for a whole number too large for a float."""
    return np.nan if isinstance(value, str) or abs(value) > 1e300 else float(value)
