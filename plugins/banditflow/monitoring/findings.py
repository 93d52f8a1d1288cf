"""Findings from the ledger: about what the windows hold, and about whether the loop makes progress."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import pairwise, takewhile

from banditflow.config.experiment import last_closed_window, latest_end, windows_of
from banditflow.messages.message import Message
from banditflow.monitoring.change_detection import change_in
from banditflow.monitoring.joins import MIN_EVENTS, stats_of
from banditflow.monitoring.parts import missing_parts
from banditflow.monitoring.reward_drop import Drop, adjusted_totals, chosen_by_hand, drops
from banditflow.store.ledger.join_stats import InputChange
from banditflow.store.ledger.records import Deployment, Finding, Join, Level
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, Span

STALL_LIMIT = 3  # windows or verdicts without progress that make a finding
PAUSE_LOOKBACK = timedelta(days=70)


def open_finding(state: State, kind: str, subject: str = "") -> Finding | None:
    """Return the finding of this kind and subject that the ledger holds as open."""
    return next(
        (past for past in state.findings.values() if (past.kind, past.subject) == (kind, subject)), None
    )


def is_stale(store: Store, joined_until: datetime) -> bool:
    """Return whether STALL_LIMIT windows have closed since this time."""
    window = last_closed_window(store.experiment, store.clock())
    for _ in range(STALL_LIMIT - 1):
        window = windows_of(store.experiment).last_ended(window.start)
    return joined_until < window.end


def progress_findings(store: Store, state: State, joined_until: datetime | None) -> Iterator[Finding]:
    """Yield the findings about excluded data, stalled learning, failures and overdue joins."""
    yield from _excluded(store, state)
    yield from _stalled(store, state)
    yield from _failures(state)
    if joined_until and store.experiment.schedule and is_stale(store, joined_until):
        yield Finding(kind="overdue", level="alarm", messages=[Message.of("overdue")], since=joined_until)


def _warning(kind: str, subject: str, since: datetime, message: Message) -> Finding:
    return Finding(kind=kind, level="warning", messages=[message], since=since, subject=subject)


def _excluded(store: Store, state: State) -> Iterator[Finding]:
    if live := state.models.get(state.serving.live or ""):
        if excluded := next(filter(None, map(state.exclusion_in, live.learned)), None):
            message = Message.of("learned_excluded", model_id=live.id, span=excluded.span)
            yield _warning("excluded_data", "", excluded.start, message)
        if state.learned_erased(live):
            message = Message.of("learned_erased", model_id=live.id)
            yield _warning("excluded_data", "erasure", live.learned_until, message)
    # An exclusion of the future is refused, but a store may hold one already.
    last = max(state.excluded, key=lambda exclusion: exclusion.end, default=None)
    if last and last.end > store.clock() and last.end > latest_end(store.experiment, store.clock()):
        messages = [Message.of("future_excluded", span=last.span)]
        since = last.at or min(last.start, store.clock())
        yield Finding(kind="excluded_data", subject="future", level="alarm", messages=messages, since=since)


def _stalled(store: Store, state: State) -> Iterator[Finding]:
    if (freeze := state.freeze) and _has_lasted(store, state, freeze):
        reason = Message.of("in_brackets", text=freeze.message or freeze.text) if freeze.reason else None
        yield _warning("frozen", "", freeze.at, Message.of("frozen", reason=reason))
    if state.serving.frozen or not (changes := state.live_period):
        return
    if (first := changes[-1]).cause == "rollback" and _has_lasted(store, state, first):
        revision = first.serving.revision
        was_proposed = any(approval.against_revision >= revision for approval in state.approvals.values())
        message = Message.of("no_model_approved" if was_proposed else "no_model_passes")
        yield _warning("stalled", "rollback", first.at, message)
    ended = [change for change in changes if change.rulings and change.rulings[0].action == "end_canary"]
    # Count only canaries that ran out of stages. Ones that trail are normal once the model has converged.
    undecided = list(takewhile(lambda change: change.rulings[0].canary_end == "ran_out", ended))
    if len(undecided) > STALL_LIMIT:
        message = Message.of("canaries_undecided", count=len(undecided))
        yield _warning("stalled", "canaries", undecided[-1].at, message)


def _has_lasted(store: Store, state: State, change: Deployment) -> bool:
    verdicts = sum(past.against_revision >= change.serving.revision for past in state.evaluations.values())
    return (
        verdicts >= STALL_LIMIT
        or store.clock() - change.at >= STALL_LIMIT * windows_of(store.experiment).median_length
    )


def _failures(state: State) -> Iterator[Finding]:
    ended = [job for job in state.jobs.values() if job.outcome in ("succeeded", "failed")]
    last_of_step = {job.output.partition("-")[0]: job for job in ended if job.output not in state.trials}
    for step, job in last_of_step.items():
        if job.outcome == "failed":
            message = Message.of("job_failed", output=job.output, error=job.error)
            yield _warning("stalled", step, job.started, message)
    started = {job.output: job.started for job in state.jobs.values()}
    newest = next(reversed(state.trials.values()), None)
    for trial in state.trials.values():
        if newest and (trial.state == "paused" or (trial.state, trial.cycle) == ("error", newest.cycle)):
            code = "trial_failed" if trial.state == "error" else "trial_paused"
            message = Message.of(code, label=trial.label, error=trial.error)
            since = started.get(trial.id) or max(started.values(), default=EPOCH)
            yield _warning("stalled", f"trial {trial.label}", since, message)


def traffic_findings(store: Store, state: State) -> Iterator[Finding]:
    """Yield the findings about missing decisions, missing rewards, a drop in reward and changed features."""
    active = [join for join in state.windows(ALL_TIME) if join.rows or join.failed_checks]
    if active:
        yield from _no_decisions(store, state)
        yield from _unusable_window(state, active)
        yield from _reward_drop(store, state, active[-1])
        yield from _changed_inputs(state, active)
        yield from missing_parts(store.experiment, state)


def _no_decisions(store: Store, state: State) -> Iterator[Finding]:
    """Find a pause in requests that is longer than those that recur, such as the nights."""
    active = [join for join in state.windows(ALL_TIME) if _requests(join) or join.failed_checks]
    quiet = Span(start=active[-1].end, end=state.timeline[-1].end)
    pauses = [b.start - a.end for a, b in pairwise(active) if b.start > quiet.start - PAUSE_LOOKBACK]
    recurring_pause = sorted([timedelta(), timedelta(), *pauses])[-2]  # the second longest, or 0
    seconds = sum((join.end - join.start).total_seconds() for join in active[-3:])
    rate = sum(map(_requests, active[-3:])) / seconds
    silence = quiet.end - quiet.start
    if silence > 1.5 * recurring_pause and rate * silence.total_seconds() >= MIN_EVENTS:
        messages = [Message.of("no_decisions", location=str(store.logs.decisions_label))]
        yield Finding(kind="no_decisions", level="alarm", messages=messages, since=quiet.start)


def _requests(join: Join) -> int:
    return join.rows + join.lines("repeats")


def _unusable_window(state: State, active: list[Join]) -> Iterator[Finding]:
    """Yield the first finding that says why the newest window teaches little or nothing."""
    last, closed = active[-1], [join for join in active if not join.open_metrics]
    if not last.failed_checks and (finding := _unplaced(last)):
        yield finding
    elif last.failed_checks and last.span.without(state.excluded):
        yield _held_back(active)
    elif closed and closed[-1].failed_checks and closed[-1].span.without(state.excluded):
        yield _held_back(closed)
    elif finding := _never_rewarded(closed if last.total else active):
        yield finding


def _held_back(active: list[Join]) -> Finding:
    failing = list(takewhile(lambda join: join.failed_checks, reversed(active)))
    last, since = active[-1], failing[-1].start
    messages = [Message.of("held_back")]
    for check in last.failed_checks:
        messages += last.messages_of(check)
    if is_silent := set(last.failed_checks) == {"match_rate"}:
        messages.append(Message.of("feed_failing"))
    messages.append(Message.of("mend_logs", checks=", ".join(last.failed_checks)))
    return Finding(
        kind="no_rewards" if is_silent else "held_back", level="alarm", messages=messages, since=since
    )


def has_only_zeros(joins: Iterable[Join]) -> bool:
    """Return whether rewards have arrived in these joins, and every one was 0, with all its parts."""
    matched = 0
    for join in joins:
        if any(join.reward_range) or (join.total and any(join.total.reward_range)):
            return False
        matched += 0 if join.total and join.open_metrics else join.matched
    return matched >= MIN_EVENTS


def _never_rewarded(active: list[Join]) -> Finding | None:
    rows, matched = sum(join.rows for join in active), sum(join.matched for join in active)
    matched += sum(join.lines("metrics_used") for join in active if join.total)
    unmatched = sum(join.lines("rewards_unmatched") for join in active)
    level: Level = "alarm" if unmatched >= MIN_EVENTS or rows >= 10 * MIN_EVENTS else "warning"
    if has_only_zeros(active):
        messages = [Message.of("always_zero", matched=matched)]
        return Finding(kind="no_rewards", level=level, messages=messages, since=active[0].start)
    # From MIN_EVENTS matches on, the health check match_rate knows the usual rate, and takes over.
    if rows < MIN_EVENTS or matched >= MIN_EVENTS or unmatched < MIN_EVENTS * matched:
        return None
    observed = Message.of("few_rewards" if matched else "no_rewards", matched=matched, rows=rows)
    return Finding(
        kind="no_rewards", level=level, messages=[observed, _why_unrewarded(active)], since=active[0].start
    )


def _why_unrewarded(joins: list[Join]) -> Message:
    for status in ("rewards_unmatched", "metrics_unnamed", "rewards_unprompted"):
        if lines := sum(join.lines(status) for join in joins):
            return Message.of(f"cause_{status}", lines=lines)
    return Message.of("check_rewards")


def _unplaced(last: Join) -> Finding | None:
    lost, used = last.lines("rewards_unplaced"), last.lines("rewards_used")
    # Leave joins by unit to the health check, which can tell orders of other products from lost rewards.
    if last.orders is not None or lost < max(MIN_EVENTS, used / 10):
        return None
    messages = [Message.of("unplaced_rewards", unplaced=lost, rewards=lost + used)]
    level = "alarm" if lost > used else "warning"
    return Finding(kind="unplaced_rewards", level=level, messages=messages, since=last.start)


def _reward_drop(store: Store, state: State, newest: Join) -> Iterator[Finding]:
    """Find a drop in the reward; and while parts are open, one in the plain reward, which shows sooner."""
    detected = {"": drops(state), "plain": [] if newest.is_comparable else drops(state, plain=True)}
    for subject, drop in ((subject, series[-1]) for subject, series in detected.items() if series):
        if not drop.over:
            mean, cause = adjusted_totals(drop.windows[-1]).mean, _cause_of(store, state, drop)
            under = Message.of("first_under", model_id=drop.model_id) if drop.model_id else None
            messages = [
                Message.of("reward_drop", mean=mean, usual=drop.usual.mean, under=under),
                *([Message.of("plain_reward_only")] if subject else []),
                Message.of(cause),
            ]
            if cause != "drop_by_hand":
                messages.append(Message.of("check_application"))
            yield Finding(
                kind="reward_drop", level=drop.level, messages=messages, since=drop.start, subject=subject
            )


def _cause_of(store: Store, state: State, drop: Drop) -> str:
    """Return the code of the message that gives a drop's likely cause."""
    if chosen_by_hand(state, drop):
        return "drop_by_hand"
    if change_in(state, drop):
        return "drop_best_actions" if store.experiment.monitor.recover else drop.cause
    stats = list(map(stats_of, drop.windows))
    still_ranks = any(window.edge and window.edge[0] > 2 * window.edge[1] for window in stats)
    return "drop_base_rate" if still_ranks and not stats[-1].changes else drop.cause


def _changed_inputs(state: State, active: list[Join]) -> Iterator[Finding]:
    measured = [join for join in active if join.watch and join.span.without(state.excluded)]
    if changed := list(takewhile(lambda join: stats_of(join).changes, reversed(measured))):
        changes = stats_of(changed[0]).changes
        yield Finding(
            kind="feature_change",
            level="alarm" if any(change.severe for change in changes) else "warning",
            messages=[*_grouped(changes), Message.of("feature_change")],
            since=changed[-1].start,
        )


def _grouped(changes: Iterable[InputChange]) -> Iterator[Message]:
    """Yield the first change of each kind in full, and then the names of the features that changed alike."""
    by_code: dict[str, list[Message]] = {}
    for change in changes:
        if change.message:
            by_code.setdefault(change.message.code, []).append(change.message)
        else:
            yield Message.of("stored_text", text=f"{change.text}.")
    for first, *alike in by_code.values():
        yield first
        features = [message.values["feature"] for message in alike]
        if names := [str(feature.values["name"]) for feature in features if isinstance(feature, Message)]:
            yield Message.of("features_alike", names=", ".join(names))
