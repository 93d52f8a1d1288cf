"""Decide which windows to join, and record each join with its health."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.backends.local import LocalRunner
from banditflow.backends.runner import Runner
from banditflow.config.experiment import earliest_reward, reach_of_decisions, windows_of
from banditflow.config.health import Check
from banditflow.errors import ConfigError, DataError, HealthError
from banditflow.health.checks import check_join
from banditflow.health.missing_logs import loss
from banditflow.jobs.join.parsing import Checks
from banditflow.jobs.join.spec import LINE_STATUSES, VALUED_FATES, JoinResult, JoinSpec
from banditflow.logs.database import one_engine
from banditflow.logs.selection import LogSelection
from banditflow.monitoring.infrastructure import lost_entries
from banditflow.retention import erase, prune
from banditflow.steps.options import JoinOptions
from banditflow.storage.digests import digest
from banditflow.store import query_logs
from banditflow.store.ledger.profile import profile_rows
from banditflow.store.ledger.records import Join, RewardRule
from banditflow.store.ledger.state import Segment, State
from banditflow.store.log_dialect import dialect_of
from banditflow.store.outputs import Manifest, folder_of
from banditflow.store.row_files import ROWS_FILE, row_files
from banditflow.store.store import Store
from banditflow.times import EPOCH, MILLISECOND, Span, from_ms, show_time

_RESTORE = (
    "Restore them, or choose a later start. "
    "If they were taken out on purpose, join again and ignore the check missing_logs."
)


@dataclass(frozen=True)
class Joined:
    join: Join
    result: JoinResult  # of the join that was just made
    stops_the_run: bool = False
    kept: str | None = None  # why `join` is another one, which stays in the ledger
    remedy: str = ""

    @property
    def counts(self) -> dict[str, int]:
        return self.result.counts

    def __str__(self) -> str:
        join = self.join
        if self.kept:
            return f"{self.kept}, so {join.id} is kept."
        sums = {fate: f" (sum {value:,.6g})" for fate, value in self.result.values.items()}
        lines = ", ".join(
            f"{count:,} {fate}{sums.get(fate, '')}" for fate, count in self.counts.items() if count
        )
        mean = f", mean reward {join.reward_sum / join.rows:.4g}" if join.rows else ""
        return (
            f"{join.id}, {join.span}: {join.rows:,} rows, {join.matched:,} with a "
            f"reward{mean}. Lines read: {lines or 'none'}."
        )


def run(store: Store, order: JoinOptions, runner: Runner | None = None) -> list[Joined]:
    """Raises if a window that was asked for is unhealthy, once every join is on record."""
    runner, joins = runner or LocalRunner(store), []
    # Otherwise a new ledger would begin in an empty mount.
    if lost := lost_entries(store, store.ledger.state(), remember=False):
        raise DataError(lost)
    plan = plan_catch_up if order.catch_up else plan_range
    with one_engine(store.experiment.join.memory_mb):
        specs = runner.plan_once(JoinSpec, lambda: plan(store, order, runner))
        for manifest, spec in zip(runner.run_all(specs), specs, strict=True):
            joins.append(joined := record(store, spec, manifest))
            runner.log(str(joined), warning=bool(joined.kept))
    runner.on_recorded([joined.join for joined in joins])
    prune.after_joins(store, specs, runner)
    require_healthy(joins)
    return joins


def plan_range(store: Store, order: JoinOptions, runner: Runner | None = None) -> list[JoinSpec]:
    """Join a range afresh under today's rules: as one join, or as one for each window."""
    span, given = order.span, tuple(order.rewards_from)
    _require_closed(store, span)
    for name in given:
        if not store.locate(name).exists():
            raise ConfigError(f"The rewards location {store.locate(name)} does not exist.")
    state = store.ledger.since(span.start)
    planner = _Planner(store, state, span, order.ignore_checks, runner).fetch_queries()
    pieces = (
        planner.by_window(span, from_first_decision=span.start == EPOCH, rewards_from=given)
        if order.by_window
        else [span]
    )
    if given:
        return [planner.spec(piece, given) for piece in pieces]
    return [planner.spec(*part) for piece in pieces for part in _by_rewards_place(state, piece)]


def plan_catch_up(store: Store, order: JoinOptions, runner: Runner | None = None) -> list[JoinSpec]:
    """Join the window, each earlier one that was missed, and each recent one that has gained files."""
    window, state = order.span, store.ledger.state()
    _require_closed(store, window)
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
    planner = _Planner(
        store, state, Span(start=earliest, end=latest), order.ignore_checks, runner
    ).fetch_queries()

    wanted: list[tuple[Span, tuple[str, ...]]] = [
        (piece, ())
        for gap in missed
        for piece in planner.by_window(gap, from_first_decision=not timeline or gap.start < timeline[0].start)
    ]
    for given in {segment.join.rewards_from for segment in recent}:
        own = [segment for segment in recent if segment.join.rewards_from == given]
        for segment, files in zip(own, planner.logs(given).digests([each.join for each in own]), strict=True):
            if files != segment.join.files_digest:
                wanted += [(piece, given) for piece in segment.span.without([window])]
    wanted += _by_rewards_place(state, window)
    return [
        planner.spec(span, rewards_from, asked=window.contains(span))
        for span, rewards_from in sorted(wanted, key=lambda pair: pair[0].start)
    ]


def record(store: Store, spec: JoinSpec, manifest: Manifest) -> Joined:
    """Put the join in the ledger, unless what stands there is newer, or has lines that are gone since."""
    judged: list[tuple[list[Segment], Joined]] = []

    def entry(state: State) -> Join | None:
        erase.finish(store, state)  # or the rows that it has yet to remove would count as lost
        covered = store.ledger.since(spec.window.start).segments(spec.window)
        if not judged or judged[-1][0] != covered:  # a lost race seldom changes what stands
            judged.append((covered, _outcome(store, spec, manifest, covered)))
        joined = judged[-1][1]
        stands = [(old.span, old.join) for old in covered] == [(spec.window, joined.join)]
        return None if joined.kept or stands else joined.join

    store.ledger.commit(entry)
    return judged[-1][1]


def _outcome(store: Store, spec: JoinSpec, manifest: Manifest, covered: list[Segment]) -> Joined:
    result = JoinResult.model_validate(manifest.result)
    _require_rows(store, manifest)
    if newer := [old for old in covered if old.join.id != manifest.id and old.join.as_of >= spec.as_of]:
        undone = spec.asked and bool(result.rows and spec.window.without(newer))
        why = f"A later run has joined {newer[0].span}"
        return Joined(newer[0].join, result, undone, why, f"Join the rest of {spec.window} again.")
    for old in covered:
        if lost := loss(store, spec, manifest, old):
            why = f"Logs of {old.span} are gone or damaged: {lost}"
            return Joined(old.join, result, spec.asked, why, _RESTORE)
    own = next((old.join for old in covered if old.span == spec.window), None)
    join = _checked(store, spec, manifest, ignored={*spec.ignore_checks, *(own.ignored if own else ())})
    # A healthy join stays so when repeated, whatever has been joined before it since.
    if own and own.id == join.id and (not own.held_back or own.held_back == join.held_back):
        join = own.model_copy(update={"as_of": max(own.as_of, spec.as_of)})  # older plans must still lose
    # A window that an earlier run has reported must not turn every later one red.
    reported = any(old.join.held_back for old in covered)
    return Joined(join, result, stops_the_run=bool(join.held_back) and (spec.asked or not reported))


def _require_rows(store: Store, manifest: Manifest) -> None:
    for rows in row_files(store.root, manifest):
        try:
            with rows.open() as file:
                pq.read_metadata(file)
        except (FileNotFoundError, pa.ArrowInvalid):
            folder = store.root / folder_of(manifest.id)
            raise DataError(
                f"{rows} is missing or damaged. Restore it, or delete {folder} and join again."
            ) from None


def _checked(store: Store, spec: JoinSpec, manifest: Manifest, ignored: set[Check]) -> Join:
    result = JoinResult.model_validate(manifest.result)
    state = store.ledger.since(spec.window.start)
    problems, watch, lateness = check_join(store, state, spec, result, manifest)
    profile = result.profile or profile_rows(store.root / manifest.path(ROWS_FILE), result.counts)
    return Join(
        id=spec.id,
        start=spec.window.start,
        end=spec.window.end,
        **result.model_dump(include=set(Join.model_fields) - {"profile"}),
        files_digest=digest(spec.files),
        rewards_from=spec.rewards_from,
        problems=problems,
        watch=watch,
        profile=profile.model_copy(update={"lateness": lateness}),
        ignored=sorted(ignored & set(problems)),
        wait_ms=spec.wait_ms,
        reward_rule=RewardRule(**spec.model_dump(include=set(RewardRule.model_fields))),
        zones=spec.zones,
        as_of=spec.as_of,
    )


def summarise(joins: Sequence[Joined]) -> dict[str, Any]:
    """Totals over the joins of one run, and the id of the newest."""
    return {
        "join_id": joins[-1].join.id if joins else None,
        "joins": len(joins),
        "rows": sum(joined.join.rows for joined in joins),
        "matched": sum(joined.join.matched for joined in joins),
        "reward_sum": sum(joined.join.reward_sum for joined in joins),
        "counts": {fate: sum(joined.counts.get(fate, 0) for joined in joins) for fate in LINE_STATUSES},
        "values": {fate: sum(joined.result.values.get(fate, 0) for joined in joins) for fate in VALUED_FATES},
    }


def require_healthy(joins: Sequence[Joined]) -> None:
    if gone := [joined for joined in joins if joined.stops_the_run and joined.kept]:
        raise DataError(f"{gone[-1]} {gone[-1].remedy}")
    unhealthy = [joined.join for joined in joins if joined.stops_the_run]
    if unhealthy:
        findings = " ".join(f"{join.span}: {' '.join(join.held_back.values())}" for join in unhealthy[-5:])
        checks = ", ".join(sorted({check for join in unhealthy for check in join.held_back}))
        raise HealthError(
            f"{findings} Nothing learns from "
            f"{'this window' if len(unhealthy) == 1 else f'these {len(unhealthy)} windows'}"
            f". Mend that and join again, or accept the logs as they are by ignoring the check: {checks}."
        )


def _require_closed(store: Store, span: Span) -> None:
    closes = span.end + store.experiment.rewards.delay
    if closes > store.clock():
        raise ConfigError(
            f"{span} is still open: its rewards may arrive until {show_time(closes)}. "
            "Join it then, or choose an earlier end."
        )


def _by_rewards_place(state: State, span: Span) -> list[tuple[Span, tuple[str, ...]]]:
    """A place that someone gave for a range's rewards holds until they give another."""
    given = [each.within(span.start, span.end) for each in state.segments(span) if each.join.rewards_from]
    parts = [(each.span, each.join.rewards_from) for each in given]
    return sorted([*parts, *((rest, ()) for rest in span.without(given))], key=lambda part: part[0].start)


class _Planner:
    """Makes the specs of one run, from one listing of the logs."""

    def __init__(
        self, store: Store, state: State, span: Span, ignore_checks: Sequence[Check], runner: Runner | None
    ) -> None:
        erase.finish(store, state)  # before the logs are listed, since it changes them
        self._runner = runner or LocalRunner(store)
        self._store, self._as_of, self._span, self._ignored = store, state.length, span, ignore_checks
        self._actions = tuple(map(str, store.experiment.actions)) if store.experiment.actions else None
        self._erasures = len(state.erasures)
        self._logs: dict[tuple[str, ...], LogSelection] = {}
        self._dialect = dialect_of(
            store, state, afresh="missing_logs" in ignore_checks and span.start == EPOCH
        )

    def fetch_queries(self) -> Self:
        store, experiment, span = self._store, self._store.experiment, self._span
        fetch = partial(
            query_logs.fetch, store, dialect=self._dialect, may_be_gone="missing_logs" in self._ignored
        )
        reach = reach_of_decisions(experiment, span)
        fetch("decisions", reach)
        if span.start == EPOCH and store.logs.queries(
            "rewards"
        ):  # orders from before any decision are of no use
            times = LogSelection(store.logs, span, self._dialect).decision_times(span)
            reach = reach.within(min(from_ms(times[0][0]) if times else span.end, span.end), reach.end)
        near = Span(start=reach.start - earliest_reward(experiment), end=span.end + experiment.rewards.wait)
        fetch("rewards", near)
        return self

    def logs(self, rewards_from: tuple[str, ...]) -> LogSelection:
        if rewards_from not in self._logs:
            experiment, span = self._store.experiment, self._span
            near = Span(start=span.start, end=span.end + experiment.rewards.delay)
            self._logs[rewards_from] = LogSelection(
                self._store.logs,
                span,
                self._dialect,
                rewards_from,
                may_be_gone="missing_logs" in self._ignored,
                scanner=self._runner.scanner(repr(rewards_from)) or partial(Checks(self._actions).scan, near),
            )
        return self._logs[rewards_from]

    def by_window(
        self, span: Span, *, from_first_decision: bool, rewards_from: tuple[str, ...] = ()
    ) -> Iterator[Span]:
        """Each window that may hold decisions, and each quiet stretch between them as one piece."""
        windows, done = windows_of(self._store.experiment), span.start
        begun = not from_first_decision
        for first, last in self.logs(rewards_from).decision_times(span):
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

    def spec(self, window: Span, rewards_from: tuple[str, ...], asked: bool = True) -> JoinSpec:
        experiment = self._store.experiment
        return JoinSpec(
            window=window,
            files=self.logs(rewards_from).bearing_on(window),
            actions=self._actions,
            wait_ms=experiment.rewards.wait // MILLISECOND,
            reach=self.logs(rewards_from).reach_of_decisions(window),
            early_ms=earliest_reward(experiment) // MILLISECOND,
            default=experiment.rewards.default,
            combine=experiment.rewards.combine,
            memory_mb=experiment.join.memory_mb,
            tables=experiment.logs.tables,
            rewards_from=rewards_from,
            unquotable=[name for name in rewards_from if not self._store.logs.include(name)],
            ignore_checks=self._ignored,
            asked=asked,
            as_of=self._as_of,
            metrics=sorted(experiment.guardrails),
            zones=self._dialect.zones,
            erasures=self._erasures,
            credit=experiment.rewards.credit if self._dialect.by_unit else None,
        )
