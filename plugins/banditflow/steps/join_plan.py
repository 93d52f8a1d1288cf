"""Decide which windows to join, and with which log files."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from itertools import takewhile

from banditflow.backends.runner import Runner
from banditflow.config.experiment import decisions_time_range, max_reward_lead_time, windows_of
from banditflow.config.health import Check
from banditflow.errors import ConfigError
from banditflow.jobs.join.parsing import LineParser
from banditflow.jobs.join.spec import JoinSpec
from banditflow.logs.selection import LogSelection
from banditflow.retention import erase
from banditflow.steps.options import JoinOptions
from banditflow.storage.digests import digest
from banditflow.store import query_logs
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import State
from banditflow.store.log_format import log_format_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, MILLISECOND, Span, from_ms, show_time


def plan_range(store: Store, options: JoinOptions, runner: Runner | None = None) -> list[JoinSpec]:
    """Plan to join a range afresh under today's rules: as one join, or as one for each window."""
    span, rewards_from = options.span, tuple(options.rewards_from)
    _require_closed(store, span)
    for name in rewards_from:
        if not store.locate(name).exists():
            raise ConfigError(f"The rewards location {store.locate(name)} does not exist.")
    state = store.ledger.since(span.start)
    planner = _Planner(store, state, span, options.ignore_checks, runner)
    pieces = (
        planner.by_window(span, from_first_decision=span.start == EPOCH, rewards_from=rewards_from)
        if options.by_window
        else [span]
    )
    if rewards_from:
        return [planner.spec(piece, rewards_from) for piece in pieces]
    return [planner.spec(*pair) for piece in pieces for pair in _by_rewards_location(state, piece)]


def plan_catch_up(store: Store, options: JoinOptions, runner: Runner | None = None) -> list[JoinSpec]:
    """Plan to join the window, each earlier one that was missed, and each recent one that has changed.

    A window has changed if its files have, or if a metric has closed since it was joined.
    """
    window, state = options.span, store.ledger.state()
    _require_closed(store, window)
    horizon, timeline = store.experiment.join.horizon, state.timeline
    # Until some window has decisions, look for logs of any age.
    has_rows = any(segment.join.rows for segment in timeline)
    first = min(timeline[0].start, window.start - horizon) if has_rows else EPOCH
    past = Span(start=max(first, state.trimmed_before), end=window.start)
    missed = past.without(timeline)
    # Count the horizon back from the last join, since files may have landed while the DAG was paused.
    earlier = state.segments(past)
    joined_until = min(window.start, earlier[-1].end) if earlier else window.start
    since = joined_until - horizon - (store.experiment.longest_wait - store.experiment.rewards.wait)
    # Older windows are still open if a wait has been shortened, or a metric removed.
    older = (segment for segment in reversed(earlier) if segment.start < since)
    since = min([since, *(old.start for old in takewhile(lambda old: old.join.open_metrics, older))])
    recent = state.segments(Span(start=since, end=window.end))
    earliest = min(span.start for span in (window, *missed[:1], *(segment.join for segment in recent)))
    latest = max(span.end for span in (window, *(segment.join for segment in recent)))
    planner = _Planner(store, state, Span(start=earliest, end=latest), options.ignore_checks, runner)

    # Each range to join, with the locations of its rewards.
    to_join: list[tuple[Span, tuple[str, ...]]] = [
        (piece, ())
        for gap in missed
        for piece in planner.by_window(gap, from_first_decision=not timeline or gap.start < timeline[0].start)
    ]
    for segment in recent:
        join = segment.join
        if planner.has_changed(join):
            to_join += [(piece, join.rewards_from) for piece in segment.span.without([window])]
    to_join += _by_rewards_location(state, window)
    return [
        planner.spec(span, rewards_from, requested=window.contains(span))
        for span, rewards_from in sorted(to_join, key=lambda pair: pair[0].start)
    ]


def _require_closed(store: Store, span: Span) -> None:
    closes = span.end + store.experiment.rewards.delay
    if closes > store.clock():
        raise ConfigError(
            f"{span} is still open: its rewards may arrive until {show_time(closes)}. "
            "Join it then, or choose an earlier end."
        )


def _by_rewards_location(state: State, span: Span) -> list[tuple[Span, tuple[str, ...]]]:
    """Split a span by where its rewards are read: a range keeps the locations of its last join."""
    redirected = [
        segment.within(span.start, span.end) for segment in state.segments(span) if segment.join.rewards_from
    ]
    pairs = [(segment.span, segment.join.rewards_from) for segment in redirected]
    return sorted(
        [*pairs, *((rest, ()) for rest in span.without(redirected))], key=lambda pair: pair[0].start
    )


class _Planner:
    """Makes the specs of one run, from one listing of the logs."""

    def __init__(
        self, store: Store, state: State, span: Span, ignore_checks: Sequence[Check], runner: Runner | None
    ) -> None:
        erase.finish(store, state)  # before the logs are listed, since it changes them
        self._store, self._runner, self._span = store, runner or Runner(store), span
        self._now = store.clock()
        self._as_of, self._erasures = state.length, len(state.erasures)
        self._ignore_checks, self._may_be_gone = ignore_checks, "missing_logs" in ignore_checks
        self._actions = store.experiment.action_names or None
        self._logs: dict[tuple[str, ...], LogSelection] = {}
        self._log_format = log_format_of(store, state, afresh=self._may_be_gone and span.start == EPOCH)
        self._fetch_queries()

    def _fetch_queries(self) -> None:
        store, experiment, span = self._store, self._store.experiment, self._span
        fetch = partial(query_logs.fetch, store, log_format=self._log_format, may_be_gone=self._may_be_gone)
        decision_span = decisions_time_range(experiment, span)
        fetch("decisions", decision_span)
        # Rewards from before the first decision are of no use.
        if span.start == EPOCH and store.logs.queries("rewards"):
            times = LogSelection(store.logs, span, self._log_format).decision_times(span)
            decision_span = decision_span.within(
                from_ms(times[0][0]) if times else span.end, decision_span.end
            )
        last_closed = min(span.end + experiment.longest_wait, self._now - experiment.rewards.grace)
        reward_span = Span(start=decision_span.start - max_reward_lead_time(experiment), end=last_closed)
        fetch("rewards", reward_span)

    def logs(self, rewards_from: tuple[str, ...]) -> LogSelection:
        """Return the log files, with rewards from the given locations, or else from the experiment's."""
        if rewards_from not in self._logs:
            experiment, span = self._store.experiment, self._span
            arrivals = Span(
                start=span.start, end=span.end + experiment.longest_wait + experiment.rewards.grace
            )
            scan_locally = partial(LineParser(self._actions).scan, arrivals)
            self._logs[rewards_from] = LogSelection(
                self._store.logs,
                span,
                self._log_format,
                rewards_from,
                may_be_gone=self._may_be_gone,
                scanner=self._runner.scanner(repr(rewards_from)) or scan_locally,
            )
        return self._logs[rewards_from]

    def by_window(
        self, span: Span, *, from_first_decision: bool, rewards_from: tuple[str, ...] = ()
    ) -> Iterator[Span]:
        """Yield each window that may hold decisions, and each quiet stretch between them as one piece."""
        windows, cursor = windows_of(self._store.experiment), span.start
        include_quiet = not from_first_decision
        for first, last in self.logs(rewards_from).decision_times(span):
            start, end = max(from_ms(first), cursor), min(from_ms(last) + MILLISECOND, span.end)
            if start < end:
                busy = Span(start=windows.tick_at_or_before(start), end=windows.tick_after(end - MILLISECOND))
                busy = busy.within(cursor, span.end)
                if include_quiet and cursor < busy.start:
                    yield Span(start=cursor, end=busy.start)
                yield from windows.split(busy)
                cursor, include_quiet = busy.end, True
        if include_quiet and cursor < span.end:
            yield Span(start=cursor, end=span.end)

    def has_changed(self, join: Join) -> bool:
        """Return whether a join lacks a metric that it need no longer wait for, or its files have changed."""
        experiment, closed = self._store.experiment, self._closed_metrics(join)
        lacking = {*join.open_metrics, *experiment.rewards.parts} - join.metrics.keys()
        files = self.logs(join.rewards_from).files_for(join, self._longest(closed))
        return not lacking <= experiment.metric_waits.keys() - closed or digest(files) != join.files_digest

    def _closed_metrics(self, window: Span) -> dict[str, timedelta]:
        """Return the wait of each metric that has closed for a window."""
        experiment = self._store.experiment
        waited = self._now - experiment.rewards.grace - window.end
        return {
            name: wait
            for name, wait in experiment.metric_waits.items()
            if wait <= max(waited, experiment.rewards.wait)
        }

    def _longest(self, waits: dict[str, timedelta]) -> timedelta:
        return max([self._store.experiment.rewards.wait, *waits.values()])

    def spec(self, window: Span, rewards_from: tuple[str, ...], requested: bool = True) -> JoinSpec:
        """Return the spec of one window's join."""
        experiment, closed = self._store.experiment, self._closed_metrics(window)
        return JoinSpec(
            window=window,
            files=self.logs(rewards_from).files_for(window, self._longest(closed)),
            actions=self._actions,
            wait_ms=experiment.rewards.wait // MILLISECOND,
            reach=self.logs(rewards_from).decisions_time_range(window, self._longest(closed)),
            early_ms=max_reward_lead_time(experiment) // MILLISECOND,
            default=experiment.rewards.default,
            combine=experiment.rewards.combine,
            memory_mb=experiment.join.memory_mb,
            tables=experiment.logs.tables,
            rewards_from=rewards_from,
            unquotable=[name for name in rewards_from if not self._store.logs.is_configured(name)],
            ignore_checks=self._ignore_checks,
            asked=requested,
            as_of=self._as_of,
            metrics=sorted(closed),
            metric_waits_ms={
                name: wait // MILLISECOND for name, wait in closed.items() if wait != experiment.rewards.wait
            },
            open_metrics=sorted(experiment.metric_waits.keys() - closed),
            parts=sorted(experiment.rewards.parts.keys() & closed),
            features=self._log_format.features,
            zones=self._log_format.zones,
            erasures=self._erasures,
            credit=experiment.rewards.credit if self._log_format.by_unit else None,
        )
