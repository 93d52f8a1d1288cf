"""Monitor each guardrail's metric: whether it arrives, its reference level, and whether it is broken."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.config.monitor import Guardrail
from banditflow.evaluation.guardrails import MetricLevel, Unmeasured, not_measured
from banditflow.evaluation.variance import Totals, variance_of_mean
from banditflow.messages.message import Message
from banditflow.monitoring.findings import open_finding
from banditflow.monitoring.joins import (
    MIN_EVENTS,
    USUAL_WINDOWS,
    joins_with_rows,
    metric_totals,
    usable_joins,
)
from banditflow.monitoring.outages import current_outage, has_arrived
from banditflow.monitoring.reward_drop import NEW_NORMAL, POOL_SIZES, Z_THRESHOLD
from banditflow.store.ledger.records import Finding, Join, Level, Reference
from banditflow.store.ledger.state import KEPT_RECORDS, State
from banditflow.store.reading import scan_table
from banditflow.store.reward_parts import RewardParts
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, Span

MIN_UNITS = 20  # in a holdout, for its level to be the reference


def breaches(store: Store, state: State) -> Iterator[Finding]:
    """Yield a finding for each guardrail that is broken or not measured."""
    for name, limits in store.experiment.guardrails.items():
        breach = _sudden_breach(state, name, limits) or _gradual_breach(state, name, limits)
        if finding := breach or _missing_metric(state, name):
            yield finding


def unmeasured(state: State, name: str, span: Span = ALL_TIME) -> Unmeasured | None:
    """Return why the metric cannot be trusted to arrive, or None. Windows that are held back count too."""
    joins = [join for join in joins_with_rows(state, span) if name in join.metrics]
    if not joins:
        return "not_joined"
    late = used = 0
    for join in takewhile(lambda join: join.wait_of(name) == joins[-1].wait_of(name), joins[::-1]):
        if late + used < MIN_EVENTS:
            late += join.lines("metrics_late")
            used += join.lines("metrics_used")
    if late > used and late > 1:
        return "late"
    if not (outage := current_outage(joins, name)):
        return None
    return "late" if late and outage.cause == "never_seen" else outage.cause


def reference(store: Store, state: State, name: str) -> Reference | None:
    """Return the holdout's level in the newest windows; or without one, that from before the first model."""
    from_holdout = _holdout_reference(store, state, name) if store.experiment.holdout_share else None
    return from_holdout or _first_reference(state, name)


def level(joins: Sequence[Join], name: str, against: Reference) -> MetricLevel:
    """Return the metric's mean outside the holdout in these windows, beside its reference."""
    pooled, share = Totals.pooled([metric_totals(join, name) for join in joins]), against.holdout_share
    variance = max(pooled.variance, against.variance) / pooled.rows + against.error**2
    mean = (pooled.mean - share * against.mean) / (1 - share)
    return MetricLevel(mean=mean, reference=against.mean, error=variance**0.5)


def _between_window_variance(windows: Sequence[Totals]) -> float:
    """Return the variance between windows beyond chance, as through a day, which does not average out."""
    pooled = Totals.pooled(windows)
    excess = max(np.var([window.mean for window in windows]) - pooled.error**2 * (len(windows) - 1), 0)
    prior = 0.2 * pooled.mean if len(windows) < USUAL_WINDOWS else 0  # while windows are few
    return float(excess + prior**2)


def _guarded_windows(state: State, name: str) -> list[Join]:
    """Return the healthy windows since the guardrail was last added."""
    healthy = [
        join for join in joins_with_rows(state) if not join.failed_checks and name not in join.open_metrics
    ]
    return list(takewhile(lambda join: name in join.metrics, healthy[::-1]))[::-1]


def _first_reference(state: State, name: str) -> Reference | None:
    """Return the level in the last windows of the first policy under which the metric was seen."""
    joins, recorded = _guarded_windows(state, name), _recorded_reference(state, name)
    is_trimmed = state.trimmed_before > EPOCH or len(state.deployments) >= KEPT_RECORDS
    if recorded and is_trimmed and not recorded.holdout_share and recorded.without(state.excluded):
        later = (
            join for join in joins_with_rows(state) if join.end > recorded.start and not join.failed_checks
        )
        if all(name in (*join.metrics, *join.open_metrics) for join in later):
            return recorded
    first_served: dict[str | None, Span] = {}
    for change in state.deployments:
        if change.serving.live in change.serving.models:
            first_served.setdefault(change.serving.live, Span(start=change.at, end=ALL_TIME.end))

    def policy(join: Join) -> tuple[str | None, int]:
        """Return the logged model, and how many had gone live by then, since logs need not name one."""
        return join.watch.model_id if join.watch else None, sum(map(join.overlaps, first_served.values()))

    for _, run in groupby(joins, policy):
        last = list(run)[-USUAL_WINDOWS:]
        if any(has_arrived(join, name) for join in last):
            windows = [metric_totals(join, name) for join in last]
            pooled = Totals.pooled(windows)
            return Reference(
                start=last[0].start,
                end=last[-1].end,
                mean=pooled.mean,
                variance=pooled.variance,
                error=pooled.error,
                swing=_between_window_variance(windows),
            )
    return None


def _holdout_reference(store: Store, state: State, name: str) -> Reference | None:
    closed = [
        segment for segment in state.usable_with_rows(ALL_TIME) if name not in segment.join.open_metrics
    ]
    segments = [segment for segment in closed[-USUAL_WINDOWS:] if name in segment.join.metrics]
    columns, in_holdout = ["unit_id", "holdout", "metrics"], pc.field("holdout")
    ranges = [source_of(segment).row_range() for segment in segments]
    tables = [scan_table(store, row_range, columns, in_holdout, with_holdout=True) for row_range in ranges]
    with_holdout = [(segment, table) for segment, table in zip(segments, tables, strict=True) if len(table)]
    if not with_holdout:
        return None
    rows = pa.concat_tables([table for _, table in with_holdout], promote_options="permissive")
    metric = RewardParts.values(rows, name)
    units = rows["unit_id"].unique()
    joins = list({segment.join.id: segment.join for segment, _ in with_holdout}.values())
    share = len(rows) / sum(join.rows for join in joins)
    if len(units) < MIN_UNITS or not metric.any() or share >= 1:
        return None
    return Reference(
        start=with_holdout[0][0].start,
        end=with_holdout[-1][0].end,
        mean=metric.mean(),
        variance=metric.var(),
        error=variance_of_mean(metric, np.ones(len(metric)), pc.index_in(rows["unit_id"], units).to_numpy())
        ** 0.5,
        holdout_share=share,
    )


def _recorded_reference(state: State, name: str) -> Reference | None:
    evaluations = reversed(state.evaluations.values())
    return next((past.references[name] for past in evaluations if name in past.references), None)


def _sudden_breach(state: State, name: str, limits: Guardrail) -> Finding | None:
    """Find a sudden change, against the windows just before it."""
    joins = [join for join in usable_joins(state) if name in join.metrics]
    if not (breach := open_breach([metric_totals(join, name) for join in joins], limits)):
        return None
    first, figures = breach
    return _finding("alarm", name, joins[first].start, Message.of("guardrail_step", metric=name, **figures))


def _gradual_breach(state: State, name: str, limits: Guardrail) -> Finding | None:
    """Find a slow change, against the fixed reference."""
    # The ledger has the holdout's level as the last evaluation measured it.
    fixed = _recorded_reference(state, name)
    if not (fixed and fixed.holdout_share):
        fixed = _first_reference(state, name)
    if not fixed or not fixed.mean:
        return None
    first = fixed.start if fixed.holdout_share else fixed.end
    if not (joins := [join for join in _guarded_windows(state, name) if join.start >= first]):
        return None
    # The holdout is measured in the same windows, so all of them count.
    recent = joins[-USUAL_WINDOWS:] if fixed.holdout_share else joins[-POOL_SIZES[-1] :]
    now, newest = level(recent, name, fixed), level(joins[-1:], name, fixed)

    # Once open, it lasts while the estimate is beyond the limit, unless the newest window is surely back.
    open_alarm = open_finding(state, "guardrail", name)
    open_alarm = open_alarm if open_alarm and open_alarm.level == "alarm" else None
    half_width = 0 if open_alarm else Z_THRESHOLD * (now.error**2 + fixed.swing) ** 0.5
    limit = _exceeded(limits, now.mean, fixed.mean, half_width)
    if not limit or not _exceeded(limits, newest.mean, fixed.mean, -Z_THRESHOLD * newest.error):
        return None
    code = "guardrail_beyond_holdout" if fixed.holdout_share else "guardrail_beyond_reference"
    message = Message.of(code, metric=name, mean=now.mean, reference=fixed.mean, span=fixed.span, limit=limit)
    return _finding("alarm", name, open_alarm.since if open_alarm else recent[0].start, message)


def _missing_metric(state: State, name: str) -> Finding | None:
    """Find a metric that does not arrive."""
    joins = [join for join in usable_joins(state) if name in join.metrics]
    if not joins or not (cause := unmeasured(state, name)):
        return None
    since = known.since if (known := open_finding(state, "guardrail", name)) else joins[-1].start
    return _finding("warning", name, since, Message.of("nothing_promoted"), not_measured(name, cause))


def _exceeded(limits: Guardrail, mean: float, usual: float, half_width: float) -> Message | None:
    """Return the limit on the change from `usual` that the whole interval around `mean` is beyond."""
    change, size = mean - usual, abs(usual) or 1e-12
    return limits.exceeded((change - half_width) / size, (change + half_width) / size)


def _finding(severity: Level, name: str, since: datetime, *messages: Message) -> Finding:
    return Finding(kind="guardrail", level=severity, messages=messages, since=since, subject=name)


def open_breach(windows: Sequence[Totals], limits: Guardrail) -> tuple[int, dict[str, Any]] | None:
    """Return the window in which a breach that still lasts began, and the values for its message."""
    normal: list[Totals] = []
    first, pool_size, figures = 0, 0, None
    for index, window in enumerate(windows):
        if figures:
            figures = _breach_figures(windows[index + 1 - pool_size : index + 1], normal, limits, errors=0)
            if index - first >= NEW_NORMAL:
                normal, figures = [], None
            continue
        normal.append(window)
        for pool_size in (count for count in POOL_SIZES if count < len(normal)):
            if figures := _breach_figures(normal[-pool_size:], normal[:-pool_size], limits, Z_THRESHOLD):
                first = index + 1 - pool_size
                del normal[-pool_size:]
                break
    return (first, figures) if figures else None


def _breach_figures(
    recent: Sequence[Totals], normal: Sequence[Totals], limits: Guardrail, errors: float
) -> dict[str, Any] | None:
    """Return the values for a message if `recent` is beyond a limit by `errors` standard errors."""
    before = normal[-USUAL_WINDOWS:]
    now, usual = Totals.pooled(recent), Totals.pooled(before)
    if not _exceeded(limits, now.mean, usual.mean, 0):
        return None
    sampling_variance = max(now.variance, usual.variance) / now.rows + usual.error**2
    half_width = errors * (sampling_variance + _between_window_variance(before)) ** 0.5
    limit = _exceeded(limits, now.mean, usual.mean, half_width)
    return {"mean": now.mean, "reference": usual.mean, "limit": limit} if limit else None
