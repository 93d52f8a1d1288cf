"""What a report needs to know of a join. It is kept in the ledger, so that a report reads no rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pydantic import BaseModel

COMMONEST_ACTIONS = 12
DELAY_EDGES = (1, 3, 10, 30, 60, 180, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86400, 3 * 86400)  # seconds


class RevisionTotals(BaseModel):
    """The decisions of one revision in a join, without the holdout's."""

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
    revisions: dict[int, RevisionTotals]
    places: list[tuple[int, float]] = []  # of slates: how often each was filled, and what it earned

    @classmethod
    def of(
        cls,
        counts: Mapping[str, int],
        squares: float,
        actions: Mapping[str, int],
        delays: Mapping[int, int],
        revisions: Mapping[int, RevisionTotals],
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
