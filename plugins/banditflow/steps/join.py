"""Decide which windows to join, and record each join with its health."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from banditflow.errors import ConfigError, DataError, HealthError
from banditflow.experiment import windows_of
from banditflow.jobs.join import FATES, JoinResult, JoinSpec
from banditflow.settings import Check
from banditflow.steps.health import check_join
from banditflow.steps.jobs import COMMAND_LINE, run_job
from banditflow.store.logs import LogFile, Logs
from banditflow.store.outputs import Manifest, digest
from banditflow.store.profile import profile_rows
from banditflow.store.records import Join
from banditflow.store.rows import ROWS_FILE
from banditflow.store.state import State
from banditflow.store.store import Store
from banditflow.times import EPOCH, MILLISECOND, Span, from_ms, show_time

_OWN_DECISIONS = (
    "decisions_used",
    "decisions_duplicate",
    "decisions_conflicting",
    "decisions_not_shown",
    "malformed",
)
_OWN_REWARDS = ("rewards_used", "rewards_late", "rewards_set_aside", "malformed")


@dataclass(frozen=True)
class Joined:
    join: Join
    counts: dict[str, int]
    stops_the_run: bool = False
    logs_gone: bool = False  # so `join` is the earlier one, which is kept

    def __str__(self) -> str:
        join = self.join
        if self.logs_gone:
            return f"The logs of {join.span} are gone, so its earlier join is kept."
        lines = ", ".join(f"{count:,} {fate}" for fate, count in self.counts.items() if count) or "none"
        mean = f", mean reward {join.reward_sum / join.rows:.4g}" if join.rows else ""
        return (
            f"{join.id}, {join.span}: {join.rows:,} rows, {join.matched:,} with a "
            f"reward{mean}. Lines read: {lines}."
        )


def plan_range(
    store: Store,
    span: Span,
    *,
    by_window: bool,
    rewards_from: Sequence[str] = (),
    ignore_checks: Sequence[Check] = (),
) -> list[JoinSpec]:
    """Join a range afresh under today's rules: as one join, or as one for each window."""
    _require_closed(store, span)
    for name in rewards_from:
        if not store.locate(name).exists():
            raise ConfigError(f"The rewards location {store.locate(name)} does not exist.")
    logs = Logs(store, span, rewards_from)
    pieces = _by_window(store, logs, span, from_first_decision=span.start == EPOCH) if by_window else [span]
    return [_spec(store, piece, logs.bearing_on(piece), rewards_from, ignore_checks) for piece in pieces]


def plan_catch_up(store: Store, window: Span, *, ignore_checks: Sequence[Check] = ()) -> list[JoinSpec]:
    """Join `window`, each earlier one that was missed, and each recent one that has gained files."""
    _require_closed(store, window)
    state = store.ledger.state()
    horizon, timeline = store.experiment.join.horizon, state.timeline
    # Until some window has decisions, logs of any age are looked for.
    first = (
        min(timeline[0].start, window.start - horizon) if any(each.join.rows for each in timeline) else EPOCH
    )
    past = Span(start=max(first, state.trimmed_before), end=window.start)
    missed = past.without(timeline)
    # After a pause, files may have landed for the windows that were recent when it began.
    resumed = min([window.start, *(each.end for each in state.segments(past)[-1:])])
    recent = state.segments(Span(start=resumed - horizon, end=window.end))
    earliest = min(span.start for span in (window, *missed[:1], *(segment.join for segment in recent)))
    latest = max(span.end for span in (window, *(segment.join for segment in recent)))
    logs = cache(lambda rewards_from: Logs(store, Span(start=earliest, end=latest), rewards_from))

    wanted: list[tuple[Span, tuple[str, ...]]] = [
        (piece, ())
        for gap in missed
        for piece in _by_window(
            store, logs(()), gap, from_first_decision=not timeline or gap.start < timeline[0].start
        )
    ]
    for segment in recent:
        join = segment.join
        if digest(logs(join.rewards_from).bearing_on(join)) != join.files_digest:
            wanted += [(piece, join.rewards_from) for piece in segment.span.without([window])]
    wanted.append((window, next((own.join.rewards_from for own in state.segments(window)), ())))
    return [
        _spec(
            store,
            span,
            logs(rewards_from).bearing_on(span),
            rewards_from,
            ignore_checks,
            asked=span == window,
        )
        for span, rewards_from in sorted(wanted, key=lambda pair: pair[0].start)
    ]


def record(store: Store, spec: JoinSpec, manifest: Manifest) -> Joined:
    result = JoinResult.model_validate(manifest.result)
    state = state_since(store, spec.window.start)
    covered = state.segments(spec.window)
    if kept := next((old.join for old in covered if _would_lose(spec, result, old.join)), None):
        return Joined(kept, result.counts, stops_the_run=spec.asked, logs_gone=True)
    problems = check_join(store, state, spec.window, result, manifest)
    ignored = {
        *spec.ignore_checks,
        *(check for old in covered if old.span == spec.window for check in old.join.ignored),
    }
    join = Join(
        id=spec.id,
        start=spec.window.start,
        end=spec.window.end,
        **result.model_dump(include=set(Join.model_fields)),
        files_digest=digest(spec.files),
        rewards_from=spec.rewards_from,
        problems=problems,
        profile=profile_rows(store.root / manifest.path(ROWS_FILE), result.counts),
        ignored=sorted(ignored & set(problems)),
    )
    standing = [old.join for old in covered if old.span == spec.window and old.join.id == join.id]
    # A healthy join stays so when repeated, whatever has been joined before it since.
    if standing and (not standing[0].held_back or standing[0] == join):
        join = standing[0]
    else:
        store.ledger.add(join)
    # A window that an earlier run has reported must not turn every later one red.
    reported = any(old.join.held_back for old in covered)
    return Joined(join, result.counts, stops_the_run=bool(join.held_back) and (spec.asked or not reported))


def _would_lose(spec: JoinSpec, result: JoinResult, old: Join) -> bool:
    """Whether a join found none of the decisions, or none of the rewards, that an earlier one had."""
    decisions, rewards = (
        sum(result.counts[fate] for fate in fates) for fates in (_OWN_DECISIONS, _OWN_REWARDS)
    )
    lost_rewards = old.matched and not rewards and "match_rate" not in spec.ignore_checks
    return spec.window.contains(old) and bool((old.rows and not decisions) or lost_rewards)


def summarise(joins: Sequence[Joined]) -> dict[str, Any]:
    """Totals over the joins of one run, and the id of the newest."""
    return {
        "join_id": joins[-1].join.id if joins else None,
        "joins": len(joins),
        "rows": sum(joined.join.rows for joined in joins),
        "matched": sum(joined.join.matched for joined in joins),
        "reward_sum": sum(joined.join.reward_sum for joined in joins),
        "counts": {fate: sum(joined.counts[fate] for joined in joins) for fate in FATES},
    }


def require_healthy(joins: Sequence[Joined]) -> None:
    if gone := [joined for joined in joins if joined.stops_the_run and joined.logs_gone]:
        raise DataError(f"{gone[-1]} Restore them, or choose a later start.")
    unhealthy = [joined.join for joined in joins if joined.stops_the_run]
    if unhealthy:
        findings = " ".join(f"{join.span}: {' '.join(join.held_back.values())}" for join in unhealthy[-5:])
        checks = ", ".join(sorted({check for join in unhealthy for check in join.held_back}))
        raise HealthError(
            f"{findings} Nothing learns from "
            f"{'this window' if len(unhealthy) == 1 else f'these {len(unhealthy)} windows'}"
            f". Mend the logs, or accept them by joining again and ignoring the check: {checks}."
        )


def run(store: Store, specs: Sequence[JoinSpec], owner: str = COMMAND_LINE) -> list[Joined]:
    joins = [record(store, spec, run_job(store, spec, owner)) for spec in specs]
    require_healthy(joins)
    return joins


def state_since(store: Store, moment: datetime) -> State:
    state = store.ledger.state()
    return state if state.trimmed_before <= moment else store.ledger.whole_state()


def _require_closed(store: Store, span: Span) -> None:
    closes = span.end + store.experiment.rewards.delay
    if closes > store.clock():
        raise ConfigError(
            f"{span} is still open: its rewards may arrive until {show_time(closes)} UTC. "
            "Join it then, or choose an earlier end."
        )


def _by_window(store: Store, logs: Logs, span: Span, *, from_first_decision: bool) -> Iterator[Span]:
    """Each window that may hold decisions, and each quiet stretch between them as one piece."""
    windows, done = windows_of(store.experiment), span.start
    begun = not from_first_decision
    for first, last in logs.decision_times():
        start, end = max(from_ms(first), done), min(from_ms(last) + MILLISECOND, span.end)
        if start < end:
            busy = Span(start=windows.tick_at_or_before(start), end=windows.tick_after(end - MILLISECOND))
            busy = busy.within(done, span.end)
            if begun and done < busy.start:
                yield Span(start=done, end=busy.start)
            yield from windows.split(busy)
            done, begun = busy.end, True
    if begun and done < span.end:
        yield Span(start=done, end=span.end)


def _spec(
    store: Store,
    window: Span,
    files: Sequence[LogFile],
    rewards_from: Sequence[str],
    ignore_checks: Sequence[Check],
    asked: bool = True,
) -> JoinSpec:
    experiment = store.experiment
    return JoinSpec(
        window=window,
        files=files,
        actions=experiment.actions and tuple(map(str, experiment.actions)),
        wait_ms=experiment.rewards.wait // MILLISECOND,
        default=experiment.rewards.default,
        combine=experiment.rewards.combine,
        memory_mb=experiment.join.memory_mb,
        tables=experiment.logs.tables,
        rewards_from=rewards_from,
        ignore_checks=ignore_checks,
        asked=asked,
    )
