"""Findings about what the windows hold."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise, takewhile

from banditflow.messages.message import Message
from banditflow.monitoring.change_detection import change_in
from banditflow.monitoring.reward_drop import Drop, RewardTotals, chosen_by_hand, drops, watch_of
from banditflow.store.ledger.records import Finding, Join
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span

ENOUGH = 20  # decisions or rewards, for their absence to be no chance
REMEMBERED = timedelta(days=70)


def traffic_findings(store: Store, state: State) -> Iterator[Finding]:
    """Yield the findings about missing decisions, missing rewards, a fall in reward and changed features."""
    busy = [join for join in state.windows(ALL_TIME) if join.rows or join.held_back]
    if busy:
        yield from _stopped(store, state, busy)
        yield from _unusable(state, busy)
        yield from _fallen(store, state)
        yield from _changed_inputs(state, busy)


def _stopped(store: Store, state: State, busy: list[Join]) -> Iterator[Finding]:
    """Find a pause in decisions that is longer than those that recur, such as the nights."""
    quiet = Span(start=busy[-1].end, end=state.timeline[-1].end)
    pauses = [b.start - a.end for a, b in pairwise(busy) if b.start > quiet.start - REMEMBERED]
    pause = sorted([timedelta(), timedelta(), *pauses])[-2]
    seconds = sum((join.end - join.start).total_seconds() for join in busy[-3:])
    rate = sum(join.rows for join in busy[-3:]) / seconds
    if quiet.end - quiet.start > 1.5 * pause and rate * (quiet.end - quiet.start).total_seconds() >= ENOUGH:
        messages = [Message.of("no_decisions", location=str(store.logs.of_decisions))]
        yield Finding(kind="no_decisions", level="alarm", messages=messages, since=quiet.start)


def _unusable(state: State, busy: list[Join]) -> Iterator[Finding]:
    """Yield the first finding that says why the newest window teaches little or nothing."""
    last = busy[-1]
    if not last.held_back and (finding := _unplaced(last)):
        yield finding
    elif last.held_back and last.span.without(state.excluded):
        yield _held_back(busy)
    elif finding := _never_rewarded(busy):
        yield finding


def _held_back(busy: list[Join]) -> Finding:
    last, since = busy[-1], list(takewhile(lambda join: join.held_back, reversed(busy)))[-1].start
    messages = [Message.of("held_back")]
    for check in last.held_back:
        messages += last.messages_of(check)
    if is_silent := set(last.held_back) == {"match_rate"}:
        messages.append(Message.of("feed_failing"))
    messages.append(Message.of("mend_logs", checks=", ".join(last.held_back)))
    return Finding(
        kind="no_rewards" if is_silent else "held_back", level="alarm", messages=messages, since=since
    )


def _never_rewarded(busy: list[Join]) -> Finding | None:
    rows, matched = sum(join.rows for join in busy), sum(join.matched for join in busy)
    strays = sum(join.lines("rewards_unmatched") for join in busy)
    # From ENOUGH matches on, the check match_rate has a past to go by.
    if not (rows >= ENOUGH > matched and strays >= ENOUGH * matched):
        return None
    seen = Message.of("few_rewards" if matched else "no_rewards", matched=matched, rows=rows)
    level = "alarm" if strays >= ENOUGH or rows >= 10 * ENOUGH else "warning"
    return Finding(
        kind="no_rewards", level=level, messages=[seen, _why_unrewarded(busy)], since=busy[0].start
    )


def _why_unrewarded(joins: list[Join]) -> Message:
    for status in ("rewards_unmatched", "metrics_unnamed", "rewards_unprompted"):
        if lines := sum(join.lines(status) for join in joins):
            return Message.of(f"cause_{status}", lines=lines)
    return Message.of("check_rewards")


def _unplaced(last: Join) -> Finding | None:
    lost, used = last.lines("rewards_unplaced"), last.lines("rewards_used")
    # By unit, these may be orders of other products, which only the health check can tell.
    if last.orders is not None or lost < max(ENOUGH, used / 10):
        return None
    messages = [Message.of("unplaced_rewards", unplaced=lost, rewards=lost + used)]
    level = "alarm" if lost > used else "warning"
    return Finding(kind="unplaced_rewards", level=level, messages=messages, since=last.start)


def _fallen(store: Store, state: State) -> Iterator[Finding]:
    for drop in drops(state)[-1:]:
        if not drop.over:
            mean, cause = RewardTotals.of(drop.windows[-1]).mean, _cause_of(store, state, drop)
            under = Message.of("first_under", model_id=drop.model_id) if drop.model_id else None
            messages = [
                Message.of("reward_drop", mean=mean, usual=drop.usual.mean, under=under),
                Message.of(cause),
            ]
            if cause != "drop_by_hand":
                messages.append(Message.of("check_application"))
            yield Finding(kind="reward_drop", level=drop.level, messages=messages, since=drop.start)


def _cause_of(store: Store, state: State, drop: Drop) -> str:
    """Return the code of the message that gives a fall's likely cause."""
    if chosen_by_hand(state, drop):
        return "drop_by_hand"
    if change_in(state, drop):
        return "drop_best_actions" if store.experiment.monitor.recover else drop.cause
    stats = list(map(watch_of, drop.windows))
    still_ranks = any(window.edge and window.edge[0] > 2 * window.edge[1] for window in stats)
    return "drop_base_rate" if still_ranks and not stats[-1].changes else drop.cause


def _changed_inputs(state: State, busy: list[Join]) -> Iterator[Finding]:
    watched = [join for join in busy if join.watch and join.span.without(state.excluded)]
    if changed := list(takewhile(lambda join: watch_of(join).changes, reversed(watched))):
        changes = watch_of(changed[0]).changes
        messages = [change.message or Message.of("stored_text", text=f"{change.text}.") for change in changes]
        yield Finding(
            kind="feature_change",
            level="alarm" if any(change.severe for change in changes) else "warning",
            messages=[*messages, Message.of("feature_change")],
            since=changed[-1].start,
        )
