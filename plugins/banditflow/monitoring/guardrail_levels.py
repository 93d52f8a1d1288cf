"""Whether each guardrail's metric arrives, and the fixed reference that it is held against."""

from collections.abc import Sequence
from itertools import groupby, takewhile

import numpy as np
import pyarrow as pa

from banditflow.evaluation.guardrails import Level, Unmeasured
from banditflow.evaluation.lift import MIN_UNITS, Group
from banditflow.monitoring.reward_drop import USUAL_WINDOWS, Reward
from banditflow.store.ledger.records import Join, Reference
from banditflow.store.ledger.state import KEPT_RECORDS, State
from banditflow.store.reading import read_holdout_metric
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, Span

ENOUGH_EVENTS = 20  # to say that most are late, or that so many are missing


def unmeasured(state: State, name: str, span: Span = ALL_TIME) -> Unmeasured | None:
    """Why the metric cannot be trusted to arrive, if so. Windows that are held back count too."""
    joins = [join for join in _windows(state, span) if name in join.metrics]
    if not joins:
        return "not_joined"
    late = used = 0
    for join in takewhile(lambda join: join.wait_ms == joins[-1].wait_ms, joins[::-1]):
        if late + used < ENOUGH_EVENTS:
            late, used = late + _lines(join, "metrics_late"), used + _lines(join, "metrics_used")
    if late > used and late > 1:
        return "late"
    silent = list(takewhile(lambda join: not _has_arrived(join, name), joins[::-1]))
    if working := joins[: len(joins) - len(silent)]:
        rate = min(_event_rate(working[-count:], name) for count in (1, USUAL_WINDOWS))
        if rate * sum(join.rows for join in silent) < ENOUGH_EVENTS:
            return None
    if any(_lines(join, "metrics_unnamed") for join in silent):
        return "misnamed"
    return "stopped" if working else "late" if late else "never_seen"


def reference(store: Store, state: State, name: str) -> Reference | None:
    """The holdout's level in the newest windows; or without one, that from before the first model."""
    baseline = store.experiment.baseline
    from_holdout = _holdout_reference(store, state, name) if baseline and baseline.holdout else None
    return from_holdout or _first_reference(state, name)


def recorded_reference(state: State, name: str) -> Reference | None:
    """The same from the ledger alone, with the holdout as the newest evaluation measured it."""
    recorded = _recorded(state, name)
    return recorded if recorded and recorded.holdout_share else _first_reference(state, name)


def level(joins: Sequence[Join], name: str, against: Reference) -> Level:
    """The metric outside the holdout in these windows, beside its reference."""
    pooled, share = Reward.pooled([metric_of(join, name) for join in joins]), against.holdout_share
    variance = max(pooled.variance, against.variance) / pooled.rows + against.error**2
    mean = (pooled.mean - share * against.mean) / (1 - share)
    return Level(mean=mean, reference=against.mean, error=variance**0.5)


def metric_of(join: Join, name: str) -> Reward:
    return Reward(join.rows, *join.metrics[name])


def swing_of(windows: Sequence[Reward]) -> float:
    """The variance between windows beyond chance, as through a day, which does not average out."""
    pooled = Reward.pooled(windows)
    swing = max(np.var([window.mean for window in windows]) - pooled.error**2 * (len(windows) - 1), 0)
    unseen = 0.2 * pooled.mean if len(windows) < USUAL_WINDOWS else 0  # too few have shown it
    return float(swing + unseen**2)


def guarded_windows(state: State, name: str) -> list[Join]:
    """The healthy windows since the guardrail was last added."""
    healthy = [join for join in _windows(state, ALL_TIME) if not join.held_back]
    return list(takewhile(lambda join: name in join.metrics, healthy[::-1]))[::-1]


def _windows(state: State, span: Span) -> list[Join]:
    """Pruned ones too, since the ledger keeps their sums."""
    segments = (segment for segment in state.segments(span) if segment.without(state.excluded))
    return list({segment.join.id: segment.join for segment in segments if segment.join.rows}.values())


def _first_reference(state: State, name: str) -> Reference | None:
    """The last windows of the first policy under which the metric was seen."""
    joins, recorded = guarded_windows(state, name), _recorded(state, name)
    is_trimmed = state.trimmed_before > EPOCH or len(state.deployments) >= KEPT_RECORDS
    if recorded and is_trimmed and not recorded.holdout_share and recorded.without(state.excluded):
        later = (
            join for join in _windows(state, ALL_TIME) if join.end > recorded.start and not join.held_back
        )
        if all(name in join.metrics for join in later):
            return recorded
    first_served: dict[str | None, Span] = {}
    for change in state.deployments:
        if change.serving.live in change.serving.models:
            first_served.setdefault(change.serving.live, Span(start=change.at, end=ALL_TIME.end))

    def policy(join: Join) -> tuple[str | None, int]:
        """Logs need not name their model, so the ledger's promotions count too."""
        return join.watch.model_id if join.watch else None, sum(map(join.overlaps, first_served.values()))

    for _, run in groupby(joins, policy):
        last = list(run)[-USUAL_WINDOWS:]
        if any(_has_arrived(join, name) for join in last):
            windows = [metric_of(join, name) for join in last]
            pooled = Reward.pooled(windows)
            return Reference(
                start=last[0].start,
                end=last[-1].end,
                mean=pooled.mean,
                variance=pooled.variance,
                error=pooled.error,
                swing=swing_of(windows),
            )
    return None


def _holdout_reference(store: Store, state: State, name: str) -> Reference | None:
    segments = [segment for segment in state.usable(ALL_TIME) if segment.join.rows][-USUAL_WINDOWS:]
    segments = [segment for segment in segments if name in segment.join.metrics]
    tables = [read_holdout_metric(store, source_of(segment).part(), name) for segment in segments]
    held = [(segment, table) for segment, table in zip(segments, tables, strict=True) if len(table)]
    if not held:
        return None
    rows = pa.concat_tables([table for _, table in held], promote_options="permissive")
    units = rows.group_by("unit_id").aggregate([("metric", "sum"), ("metric", "count")])
    group = Group(units["metric_sum"].to_numpy(), units["metric_count"].to_numpy().astype(float))
    joins = list({segment.join.id: segment.join for segment, _ in held}.values())
    share = len(rows) / sum(join.rows for join in joins)
    if len(units) < MIN_UNITS or not group.rewards.any() or share >= 1:
        return None
    return Reference(
        start=held[0][0].start,
        end=held[-1][0].end,
        mean=group.mean,
        variance=float(np.var(rows["metric"].to_numpy())),
        error=group.variance**0.5,
        holdout_share=share,
    )


def _recorded(state: State, name: str) -> Reference | None:
    evaluations = reversed(state.evaluations.values())
    return next((past.references[name] for past in evaluations if name in past.references), None)


def _has_arrived(join: Join, name: str) -> bool:
    """Lines are not counted by metric, so those with the value 0 show only for a lone guardrail."""
    return join.metrics[name][1] > 0 or (len(join.metrics) == 1 and _lines(join, "metrics_used") > 0)


def _event_rate(joins: Sequence[Join], name: str) -> float:
    """For each decision. Events of unequal size count as fewer."""
    pooled = Reward.pooled([metric_of(join, name) for join in joins])
    return pooled.total**2 / (pooled.squares or 1) / pooled.rows


def _lines(join: Join, reason: str) -> int:
    return join.profile.counts.get(reason, 0) if join.profile else 0
