"""What a report needs to know of a join. It is kept in the ledger, so that a report reads no rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from banditflow.schema import MAX_SLOTS
from banditflow.storage.location import Location

COMMONEST_ACTIONS = 12
DELAY_EDGES = (1, 3, 10, 30, 60, 180, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86400, 3 * 86400)  # seconds


class Served(BaseModel):
    """The rows of one revision, without the holdout's."""

    first_ms: int
    rows: int
    reward_sum: float


class Lateness(BaseModel):
    """How much of the reward, or of a metric, was in time and how much was late. Sums are without signs."""

    used: float
    late: float  # of the late lines whose own time lies in the window, so that windows add up
    largest: float  # of those lines
    lines: int
    wait_ms: int  # that would have caught 95% of it


class Profile(BaseModel):
    """A join's counts and totals: by line status, action, reward delay, revision and place."""

    counts: dict[str, int]
    lateness: dict[str, Lateness] = {}  # by metric, with "" for the reward
    reward_squares: float
    actions: dict[str, int]
    delays: dict[int, int]  # rewards by the longest of DELAY_EDGES that their delay exceeds, or 0
    revisions: dict[int, Served]
    places: list[tuple[int, float]] = []  # of slates: how often each was filled, and what it earned

    @classmethod
    def of(
        cls,
        counts: Mapping[str, int],
        squares: float,
        actions: Mapping[str, int],
        delays: Mapping[int, int],
        revisions: Mapping[int, Served],
        places: Iterable[Sequence[float]],
    ) -> Self:
        """Return a profile that is cut to a size that the ledger can keep for every window."""
        return cls(
            counts=+Counter(counts),  # the + drops zeros
            reward_squares=squares,
            actions=dict(sorted(actions.items(), key=lambda pair: (-pair[1], pair[0]))[:COMMONEST_ACTIONS]),
            delays=dict(sorted((+Counter(delays)).items())),
            revisions=dict(sorted(revisions.items())[-50:]),
            places=[(filled, earned) for filled, earned in places if filled],
        )


def profile_rows(rows_file: Location, counts: dict[str, int]) -> Profile:
    """Read a join's rows, and return their profile."""
    squares = 0.0
    actions: Counter[str] = Counter()
    delays: Counter[int] = Counter()
    revisions: dict[int, Served] = {}
    places = np.zeros((2, MAX_SLOTS))
    with rows_file.open() as file:
        columns = ["time_ms", "action", "reward", "reward_delay_ms", "revision", "holdout", "slate_rewards"]
        for batch in pq.ParquetFile(file).iter_batches(500_000, columns=columns):
            squares += float(np.square(batch["reward"].to_numpy()).sum())
            for action in pc.value_counts(batch["action"]).to_pylist():
                actions[action["values"]] += action["counts"]
            if "slate_rewards" in batch.schema.names:
                places += _by_place(batch["slate_rewards"].drop_null())
            seconds = batch["reward_delay_ms"].drop_null().to_numpy() / 1000
            tally = np.bincount(np.searchsorted(DELAY_EDGES, seconds)).tolist()
            delays.update(dict(zip((0, *DELAY_EDGES), tally, strict=False)))
            add_by_revision(revisions, pa.table(batch))
    return Profile.of(counts, squares, actions, delays, revisions, places.T.tolist())


def add_by_revision(revisions: dict[int, Served], rows: pa.Table) -> None:
    """Add these rows, without the holdout's, to the totals of their revisions."""
    by_revision = rows.filter(~pc.field("holdout")).group_by("revision")
    groups = by_revision.aggregate([("time_ms", "min"), ("reward", "count"), ("reward", "sum")])
    for group in groups.drop_null().to_pylist():
        served = revisions.setdefault(
            group["revision"], Served(first_ms=group["time_ms_min"], rows=0, reward_sum=0)
        )
        served.first_ms = min(served.first_ms, group["time_ms_min"])
        served.rows += group["reward_count"]
        served.reward_sum += group["reward_sum"]


def _by_place(rewards: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(rewards).to_numpy()
    places = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    filled = np.bincount(places, minlength=MAX_SLOTS)
    return np.array([filled, np.bincount(places, rewards.flatten().to_numpy(), MAX_SLOTS)])
