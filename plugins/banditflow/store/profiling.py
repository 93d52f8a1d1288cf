"""Work out a join's profile from its rows."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.schema import MAX_SLOTS
from banditflow.storage.location import Location
from banditflow.store.ledger.profile import DELAY_EDGES, Profile, RevisionTotals
from banditflow.store.rows import RowRange
from banditflow.store.scanning import scan_file

_COLUMNS = ["time_ms", "action", "reward", "reward_delay_ms", "revision", "holdout", "slate_rewards"]


def profile_rows(rows_file: Location, window: RowRange, counts: dict[str, int]) -> Profile:
    """Read a join's rows, and return their profile."""
    squares = 0.0
    actions: Counter[str] = Counter()
    delays: Counter[int] = Counter()
    revisions: dict[int, RevisionTotals] = {}
    places = np.zeros((2, MAX_SLOTS))
    for batch in filter(len, scan_file(rows_file, window, _COLUMNS, with_holdout=True)):
        squares += float(np.square(batch["reward"].to_numpy()).sum())
        for action in pc.value_counts(batch["action"]).to_pylist():
            actions[action["values"]] += action["counts"]
        if "slate_rewards" in batch.schema.names:
            places += _by_place(batch["slate_rewards"].drop_null())
        seconds = batch["reward_delay_ms"].drop_null().to_numpy() / 1000
        by_delay = np.bincount(np.searchsorted(DELAY_EDGES, seconds)).tolist()
        delays.update(dict(zip((0, *DELAY_EDGES), by_delay, strict=False)))
        add_by_revision(revisions, batch)
    return Profile.of(counts, squares, actions, delays, revisions, places.T.tolist())


def add_by_revision(revisions: dict[int, RevisionTotals], rows: pa.Table) -> None:
    """Add these rows, without the holdout's, to the totals of their revisions."""
    by_revision = rows.filter(~pc.field("holdout")).group_by("revision")
    groups = by_revision.aggregate([("time_ms", "min"), ("reward", "count"), ("reward", "sum")])
    for group in groups.drop_null().to_pylist():
        served = revisions.setdefault(
            group["revision"], RevisionTotals(first_ms=group["time_ms_min"], rows=0, reward_sum=0)
        )
        served.first_ms = min(served.first_ms, group["time_ms_min"])
        served.rows += group["reward_count"]
        served.reward_sum += group["reward_sum"]


def _by_place(rewards: pa.ChunkedArray) -> np.ndarray:
    lengths = pc.list_value_length(rewards).to_numpy()
    places = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    filled = np.bincount(places, minlength=MAX_SLOTS)
    return np.array([filled, np.bincount(places, pc.list_flatten(rewards).to_numpy(), MAX_SLOTS)])
