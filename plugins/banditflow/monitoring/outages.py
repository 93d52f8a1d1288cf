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
    end = len(joins)
    for arrived, newest_first in groupby(reversed(joins), lambda join: has_arrived(join, name)):
        run = list(newest_first)[::-1]
        start = end - len(run)
        if not arrived:
            before, after = joins[max(start - USUAL_WINDOWS, 0) : start], joins[end : end + USUAL_WINDOWS]
            if not (before or after) or _expected_lines(run, name, before, after) >= MIN_EVENTS:
                is_misnamed = any(join.lines("metrics_unnamed") for join in run)
                yield Outage(run, "misnamed" if is_misnamed else "stopped" if before else "never_seen")
        end = start


def current_outage(joins: Sequence[Join], name: str) -> Outage | None:
    """Return the outage that the newest of these joins is in, if it is in one."""
    if not joins or has_arrived(joins[-1], name):
        return None
    newest = next(outages(joins, name), None)
    return newest if newest and newest.joins[-1] is joins[-1] else None


def has_arrived(join: Join, name: str) -> bool:
    """Return whether the join has the metric. Lines with the value 0 show only for a lone metric."""
    return join.metrics[name][1] > 0 or (len(join.metrics) == 1 and join.lines("metrics_used") > 0)


def usual_rate(joins: Sequence[Join], name: str) -> float:
    """Return the metric's lines per decision. It is the lowest recent rate, since the rate may be falling."""
    recent = [metric_totals(join, name) for join in joins[-USUAL_WINDOWS:]]
    return min(Totals.pooled(recent[first:]).event_rate for first in range(len(recent)))


def _expected_lines(run: Sequence[Join], name: str, before: Sequence[Join], after: Sequence[Join]) -> float:
    """Return the lines expected in these joins: as they recorded it, or else at their neighbours' rate."""
    recorded = {
        join.id: join.total.lines_due[name] for join in run if join.total and name in join.total.lines_due
    }
    if not (rows := sum(join.rows for join in run if join.id not in recorded)):
        return sum(recorded.values())
    rate = (
        usual_rate(before, name)
        if before
        else Totals.pooled([metric_totals(join, name) for join in after]).event_rate
    )
    return sum(recorded.values()) + rate * rows
