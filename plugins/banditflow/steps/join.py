"""The join step: run the joins that join_plan.py plans, and record each with its health."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from banditflow.backends.runner import Runner
from banditflow.config.experiment import windows_of
from banditflow.config.health import Check
from banditflow.errors import DataError, HealthError
from banditflow.health.checks import check_join
from banditflow.health.missing_logs import describe_missing
from banditflow.jobs.join.spec import LINE_STATUSES, VALUED_STATUSES, JoinResult, JoinSpec
from banditflow.monitoring.reward_with_parts import measure_total
from banditflow.retention import erase, prune
from banditflow.steps.join_plan import plan_catch_up, plan_range
from banditflow.steps.options import JoinOptions
from banditflow.storage.digests import digest
from banditflow.storage.duckdb_engine import one_engine
from banditflow.storage.parquet import open_parquet
from banditflow.store.ledger.join_stats import RewardRule
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import Segment, State
from banditflow.store.machine import KnownStore
from banditflow.store.outputs import Manifest, folder_of
from banditflow.store.profiling import profile_rows
from banditflow.store.rows import ROWS_FILE, RowRange, row_files
from banditflow.store.store import Store
from banditflow.times import Span, show_time


@dataclass(frozen=True)
class Joined:
    """What came of one window's join."""

    join: Join  # the join that the ledger now has for the window
    result: JoinResult  # of the join that was just made
    stops_the_run: bool = False
    kept_because: Literal["newer_join", "lost_logs"] | None = None  # if `join` is not the one just made
    kept_span: Span | None = None  # the range of the earlier join that was kept
    missing: str | None = None  # what the logs have lost

    @property
    def counts(self) -> dict[str, int]:
        """The number of lines under each status."""
        return self.result.counts

    def __str__(self) -> str:
        join = self.join
        if self.kept_because == "newer_join":
            return f"A later run has joined {self.kept_span}, so {join.id} is kept."
        if self.kept_because == "lost_logs":
            return f"Logs of {self.kept_span} are gone or damaged: {self.missing}, so {join.id} is kept."
        sums = {status: f" (sum {value:,.6g})" for status, value in self.result.values.items()}
        lines = ", ".join(
            f"{count:,} {status}{sums.get(status, '')}"
            for status, count in self.counts.items()
            if count and not status.endswith("_outside_window")
        )
        kind = "plain reward" if join.total else "reward"
        mean = f", mean {kind} {join.mean_reward:.4g}" if join.rows else ""
        still_open = f" Still open: {', '.join(join.open_metrics)}." if join.open_metrics else ""
        return (
            f"{join.id}, {join.span}: {join.rows:,} rows, {join.matched:,} with a "
            f"reward{mean}. Lines of this window: {lines or 'none'}.{still_open}"
        )


def run(store: Store, options: JoinOptions, runner: Runner | None = None) -> list[Joined]:
    """Plan, run and record the joins. Once all are recorded, raise if a requested window is unhealthy."""
    runner, joins = runner or Runner(store), []
    # Without this check, an empty mount would get a new ledger.
    KnownStore(store).checked_state(remember=False)
    plan = plan_catch_up if options.catch_up else plan_range
    with one_engine(store.experiment.join.memory_mb):
        specs = runner.plan_once(JoinSpec, lambda: plan(store, options, runner))
        for manifest, spec in zip(runner.run_all(specs), specs, strict=True):
            joined = record(store, spec, manifest)
            joins.append(joined)
            runner.log(str(joined), warning=bool(joined.kept_because))
    runner.on_recorded([joined.join for joined in joins])
    prune.after_joins(store, specs, runner)
    _require_healthy(joins)
    return joins


def record(store: Store, spec: JoinSpec, manifest: Manifest) -> Joined:
    """Put the join in the ledger, unless the one there is newer, or had lines that are gone since."""
    outcomes: list[tuple[list[Segment], Joined]] = []  # `entry` runs again after a lost race

    def entry(state: State) -> Join | None:
        erase.finish(store, state)  # first, so that rows which await erasure do not count as lost
        covered = store.ledger.since(spec.window.start).segments(spec.window)
        if not outcomes or outcomes[-1][0] != covered:  # judge again only if the timeline has changed
            outcomes.append((covered, _outcome(store, spec, manifest, covered)))
        joined = outcomes[-1][1]
        is_recorded = [(old.span, old.join) for old in covered] == [(spec.window, joined.join)]
        return None if joined.kept_because or is_recorded else joined.join

    store.ledger.commit(entry)
    return outcomes[-1][1]


def _outcome(store: Store, spec: JoinSpec, manifest: Manifest, covered: list[Segment]) -> Joined:
    """Decide whether a new join replaces the `covered` stretches of the timeline."""
    result = JoinResult.model_validate(manifest.result)
    _require_rows(store, manifest)
    if newer := [old for old in covered if old.join.id != manifest.id and old.join.as_of >= spec.as_of]:
        leaves_gap = spec.asked and bool(result.rows and spec.window.without(newer))
        return Joined(newer[0].join, result, leaves_gap, kept_because="newer_join", kept_span=newer[0].span)
    for old in covered:
        if missing := describe_missing(store, spec, result, old):
            return Joined(
                old.join, result, spec.asked, kept_because="lost_logs", kept_span=old.span, missing=missing
            )
    previous = next((old.join for old in covered if old.span == spec.window), None)
    ignored = {*spec.ignore_checks, *(previous.ignored if previous else ())}
    join = _checked_join(store, spec, manifest, result, ignored)
    # Keep the record of a repeated join, so that windows joined since cannot make a healthy one fail.
    if (
        previous
        and previous.id == join.id
        and (not previous.held_back or previous.held_back == join.held_back)
    ):
        join = previous.model_copy(update={"as_of": max(previous.as_of, spec.as_of)})  # so older plans lose
    # A catch-up fails on an unhealthy window only once, or every later run would fail too.
    already_reported = any(old.join.failed_checks for old in covered)
    stops_the_run = bool(join.failed_checks) and (spec.asked or not already_reported)
    return Joined(join, result, stops_the_run)


def _require_rows(store: Store, manifest: Manifest) -> None:
    advice = f"Restore it, or delete {store.root / folder_of(manifest.id)} and join again."
    for rows in row_files(store.root, manifest):
        with open_parquet(rows, advice):
            pass


def _checked_join(
    store: Store, spec: JoinSpec, manifest: Manifest, result: JoinResult, ignored: set[Check]
) -> Join:
    """Run the health checks, and return the join's record for the ledger."""
    state = store.ledger.since(spec.window.start)
    problems, window_stats, lateness = check_join(store, state, spec, result, manifest)
    rows = RowRange(output=spec.id, start=spec.window.start, end=spec.window.end)
    profile = result.profile or profile_rows(store.root / manifest.path(ROWS_FILE), rows, result.counts)
    return Join(
        id=spec.id,
        start=spec.window.start,
        end=spec.window.end,
        **result.model_dump(include=set(Join.model_fields) - {"profile"}),
        files_digest=digest(spec.files),
        rewards_from=spec.rewards_from,
        problems=dict.fromkeys(problems, ""),
        messages=problems,
        watch=window_stats,
        profile=profile.model_copy(update={"lateness": lateness}),
        ignored=sorted(ignored & set(problems)),
        wait_ms=spec.wait_ms,
        reward_rule=RewardRule(**spec.model_dump(include=set(RewardRule.model_fields))),
        zones=spec.zones,
        as_of=spec.as_of,
        holdout_share=_holdout_share(store, state.windows(spec.window)),
        open_metrics=spec.open_metrics,
        metric_waits_ms=spec.metric_waits_ms,
        total=measure_total(store, state, spec, result, window_stats),
    )


def _holdout_share(store: Store, covered: Sequence[Join]) -> float:
    """Return the holdout's share in the file, as it was when the window was first joined."""
    recorded = (join.holdout_share for join in covered if join.rows and join.holdout_share is not None)
    return next(recorded, store.experiment.holdout_share)


def describe_empty(store: Store, span: Span) -> str:
    """Say where a join of `span` found no decisions, and which window it could not take yet."""
    delay = store.experiment.rewards.delay
    still_open = windows_of(store.experiment).around(store.clock() - delay)
    return (
        f"There are no decisions for {span} in {store.logs.decisions_label}. "
        f"The window {still_open} is still open, until {show_time(still_open.end + delay)}."
    )


def summarise(joins: Sequence[Joined]) -> dict[str, Any]:
    """Return the totals over the joins of one run, and the id of the newest."""
    return {
        "join_id": joins[-1].join.id if joins else None,
        "joins": len(joins),
        "rows": sum(joined.join.rows for joined in joins),
        "matched": sum(joined.join.matched for joined in joins),
        "reward_sum": sum(joined.join.reward_sum for joined in joins),
        "counts": {status: sum(joined.counts.get(status, 0) for joined in joins) for status in LINE_STATUSES},
        "values": {
            status: sum(joined.result.values.get(status, 0) for joined in joins) for status in VALUED_STATUSES
        },
    }


def _require_healthy(joins: Sequence[Joined]) -> None:
    for joined in reversed(joins):
        if joined.stops_the_run and joined.kept_because == "newer_join":
            raise DataError(f"{joined} Join the rest of this run's range again.")
        if joined.stops_the_run and joined.kept_because == "lost_logs":
            raise HealthError(
                f"{joined} Restore them, or choose a later start. "
                "If they were taken out on purpose, join again and ignore the check missing_logs."
            )
    if unhealthy := [joined.join for joined in joins if joined.stops_the_run]:
        findings = " ".join(f"{join.span}: {' '.join(join.held_back.values())}" for join in unhealthy[-5:])
        checks = ", ".join(sorted({check for join in unhealthy for check in join.failed_checks}))
        windows = "this window" if len(unhealthy) == 1 else f"these {len(unhealthy)} windows"
        raise HealthError(
            f"{findings} Nothing learns from {windows}. Mend that and join again, "
            f"or accept the logs as they are by ignoring the check: {checks}."
        )
