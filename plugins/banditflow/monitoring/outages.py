"""Find the windows in which a metric, of a guardrail or of a part of the reward, gets no lines."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from banditflow.evaluation.variance import Totals
from banditflow.monitoring.joins import MIN_EVENTS, USUAL_WINDOWS, metric_totals
from banditflow.store.ledger.records import Join


class Outage(NamedTuple):
    """Successive joins without a line of a metric, although many were expected or none has ever come."""

    joins: list[Join]
    cause: Literal["misnamed", "stopped", "never_seen"]


def outages(joins: Sequence[Join], name: str) -> Iterator[Outage]:
    """Yield the outages among these joins of the metric, newest first."""
    return filter(None, _runs(joins, name))


def current_outage(joins: Sequence[Join], name: str) -> Outage | None:
    """Return the outage that the newest of these joins is in, if it is in one."""
    return next(_runs(joins, name), None)


def has_arrived(join: Join, name: str) -> bool:
    """Return whether the join has the metric. Lines with the value 0 show only for a lone metric."""
    return join.metrics[name][1] > 0 or (len(join.metrics) == 1 and join.lines("metrics_used") > 0)


def usual_rate(joins: Sequence[Join], name: str) -> float:
    """Return the metric's lines per decision. It is the lowest recent rate, since the rate may be falling."""
    recent = joins[-USUAL_WINDOWS:]
    return min(_rate(recent[first:], name) for first in range(len(recent)))


def _rate(joins: Sequence[Join], name: str) -> float:
    return Totals.pooled([metric_totals(join, name) for join in joins]).event_rate


def _runs(joins: Sequence[Join], name: str) -> Iterator[Outage | None]:
    """Yield for each run of joins with lines or without, newest first, the outage that it is, or None."""
    end = len(joins)
    for arrived, newest_first in groupby(reversed(joins), lambda join: has_arrived(join, name)):
        run = list(newest_first)[::-1]
        start = end - len(run)
        before, after = joins[max(start - USUAL_WINDOWS, 0) : start], joins[end : end + USUAL_WINDOWS]
        if arrived or ((before or after) and _expected_lines(run, name, before, after) < MIN_EVENTS):
            yield None
        else:
            is_misnamed = any(join.lines("metrics_unnamed") for join in run)
            yield Outage(run, "misnamed" if is_misnamed else "stopped" if before else "never_seen")
        end = start


def _expected_lines(run: Sequence[Join], name: str, before: Sequence[Join], after: Sequence[Join]) -> float:
    """Return the lines expected in these joins: as they recorded it, or else at their neighbours' rate."""
    recorded = [join.total.lines_due.get(name) if join.total else None for join in run]
    rows = sum(join.rows for join, lines in zip(run, recorded, strict=True) if lines is None)
    by_rate = rows and rows * (usual_rate(before, name) if before else _rate(after, name))
    return sum(filter(None, recorded)) + by_rate
