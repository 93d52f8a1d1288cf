"""Read one window for the lift, in bounded memory, and predict its rewards from its features."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Encoder
from banditflow.features.paths import leaves
from banditflow.monitoring.lift.sums import BUCKETS
from banditflow.store.reading import scan
from banditflow.store.rows import RowRange
from banditflow.store.store import Store

ROW_BYTES = 600  # of memory for each row, with its terms
# In a larger window, features are not used to narrow the interval.
MAX_PREDICTED_ROWS, MAX_PREDICTED_BYTES = 200_000, 64 * 2**20
FITTED_ROWS, PREDICTED_AT_ONCE, RIDGE = 5000, 10_000, 20
_COLUMNS = ("event_id", "unit_id", "time_ms", "holdout", "reward")


@dataclass(frozen=True)
class WindowRows:
    """The rows of a window. Of a window that would not fit in memory, those of a sample of its units."""

    table: pa.Table
    share: float  # the sample is the rows whose unit's hash (the column `draw`) is below this

    def numbers(self, column: str) -> Floats:
        """Return a column as floats."""
        return np.asarray(self.table[column].to_numpy(), float)

    @property
    def buckets(self) -> Indices:
        return np.asarray(self.numbers("draw") * 2**40 % BUCKETS, np.intp)

    def covariates(self, rows: Indices, targets: Floats) -> Floats:
        """Return three covariates for these rows: 1, the targets' mean, and what the features add to it.

        They are cross-fitted on two halves of the units, so that none depends on its row's random draw.
        """
        covariates = np.zeros((3, len(self.table)))
        covariates[0, rows] = 1
        is_odd = self.buckets[rows] % 2 == 1
        for half in (is_odd, ~is_odd) if 0 < is_odd.sum() < len(rows) else ():
            covariates[1, rows[half]] = level = targets[~half].mean()
            if "observation" in self.table.column_names:
                covariates[2, rows[half]] = self._predicted(rows[~half], targets[~half] - level, rows[half])
        return covariates

    def _predicted(self, known: Indices, targets: Floats, wanted: Indices) -> Floats:
        def observations(rows: Indices) -> list[Any]:
            return list(map(from_json, self.table["observation"].take(rows).to_pylist()))

        step = len(known) // FITTED_ROWS + 1
        encoder = Encoder().extended(fitted := observations(known[::step]))
        inputs = encoder.standardise(encoder.encode(fitted)).astype(float)
        inputs -= (centre := inputs.mean(axis=0))
        slopes = np.linalg.solve(inputs.T @ inputs + RIDGE * np.eye(len(centre)), inputs.T @ targets[::step])
        chunks = np.array_split(wanted, len(wanted) // PREDICTED_AT_ONCE + 1)
        matrices = (encoder.standardise(encoder.encode(observations(chunk))) for chunk in chunks)
        return np.concatenate([(matrix - centre) @ slopes for matrix in matrices])


def read_window(
    store: Store,
    row_range: RowRange,
    rows: int,
    *,
    by: str | None,
    with_features: bool,
    more_columns: tuple[str, ...] = (),
    reduce: Callable[[pa.Table], pa.Table] = lambda batch: batch,
) -> WindowRows:
    """Read a range of about so many `rows`, adding the unit's hash as `draw`, and `by` as `segment`.

    `reduce` replaces `more_columns` in each batch by what is needed of them.
    """
    max_rows = store.experiment.train.memory_mb * 2**20 // ROW_BYTES
    share = 0.5 ** max(np.ceil(np.log2(rows / max_rows)), 0)
    feature_bytes = MAX_PREDICTED_BYTES if with_features and rows <= MAX_PREDICTED_ROWS else -1
    columns = [*_COLUMNS, *more_columns, *(["observation"] if by or feature_bytes > 0 else [])]
    batches = []
    for batch in scan(store, [row_range], columns, with_holdout=True):
        units = batch["unit_id"].cast(pa.string())
        hashes = unit_hashes(pc.coalesce(units, batch["event_id"].cast(pa.string())))
        table = batch.drop_columns(["event_id", "unit_id"]).append_column("unit_id", units)
        table = table.append_column("draw", [hashes])
        table = reduce(table if share == 1 else table.filter(hashes < share))
        if by:
            segments = [_segment(text, by) for text in table["observation"].to_pylist()]
            table = table.append_column("segment", pa.array(segments, pa.string()))
        if "observation" in columns:
            feature_bytes -= table["observation"].nbytes
        batches.append(table if feature_bytes > 0 else _without_features(table))
    kept = batches if feature_bytes > 0 else map(_without_features, batches)
    return WindowRows(pa.concat_tables(kept, promote_options="permissive"), float(share))


def unit_hashes(names: pa.ChunkedArray) -> Floats:
    """Return for each name a hash in [0, 1), independent of the one that picks the holdout."""
    checksums = np.fromiter(map(zlib.crc32, names.cast(pa.binary()).to_pylist()), np.uint64, len(names))
    mixed = checksums * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray((mixed >> np.uint64(11)) / 2**53)


def _segment(observation: str, feature: str) -> str:
    """Return a feature's value as text, or "null" if the observation lacks it."""
    features = from_json(observation)
    if isinstance(features, dict) and feature in features:
        value = features[feature]
    else:
        value = next((value for path, _, value in leaves(features) if path == feature), None)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else to_json(value).decode()


def _without_features(table: pa.Table) -> pa.Table:
    return table.select([name for name in table.column_names if name != "observation"])
