"""Select joins from the ledger, and read the sums that they recorded."""

from banditflow.evaluation.variance import Totals
from banditflow.store.ledger.join_stats import WindowStats
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import State
from banditflow.times import ALL_TIME, Span

USUAL_WINDOWS = 24  # the recent windows that tell what is usual
MIN_EVENTS = 20  # expected decisions or lines, from which their lateness or absence is not chance


def joins_with_rows(state: State, span: Span = ALL_TIME) -> list[Join]:
    """Return the joins with decisions that are not excluded, even if they are held back or pruned."""
    segments = (segment for segment in state.segments(span) if segment.without(state.excluded))
    return list({segment.join.id: segment.join for segment in segments if segment.join.rows}.values())


def usable_joins(state: State, span: Span = ALL_TIME) -> list[Join]:
    """Return each usable join with decisions once, oldest first."""
    return list({segment.join.id: segment.join for segment in state.usable_with_rows(span)}.values())


def comparable_joins(state: State, span: Span = ALL_TIME) -> list[Join]:
    """Return the usable joins whose whole reward is known, with its parts in their figures."""
    return [join.in_total() for join in usable_joins(state, span) if join.is_comparable]


def stats_of(join: Join) -> WindowStats:
    """Return a join's statistics, or empty ones if it has none."""
    return join.watch or WindowStats()


def reward_totals(join: Join) -> Totals:
    """Return the totals of a join's reward."""
    return Totals(join.rows, join.reward_sum, join.profile.reward_squares if join.profile else 0)


def metric_totals(join: Join, name: str) -> Totals:
    """Return the totals of one of a join's metrics."""
    return Totals(join.rows, *join.metrics[name])
