"""Findings about what the windows hold."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise, takewhile

from banditflow.monitoring.change_detection import change_in
from banditflow.monitoring.reward_drop import Reward, chosen_by_hand, drops, watch_of
from banditflow.store.ledger.records import Finding, Join
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span, show_time

ENOUGH = 20  # decisions or rewards, for their absence to be no chance
REMEMBERED = timedelta(days=70)


def traffic_findings(store: Store, state: State) -> Iterator[Finding]:
    busy = [join for join in state.windows(ALL_TIME) if join.rows or join.held_back]
    if busy:
        yield from _stopped(store, state, busy)
        yield from _unusable(state, busy)
        yield from _fallen(store, state)
        yield from _changed_inputs(
            [join for join in busy if join.watch and join.span.without(state.excluded)]
        )


def _stopped(store: Store, state: State, busy: list[Join]) -> Iterator[Finding]:
    """Beyond any pause that has come twice of late, such as the nights. One outage sets no precedent."""
    quiet = Span(start=busy[-1].end, end=state.timeline[-1].end)
    pauses = [b.start - a.end for a, b in pairwise(busy) if b.start > quiet.start - REMEMBERED]
    pause = sorted([timedelta(), timedelta(), *pauses])[-2]
    rate = sum(join.rows for join in busy[-3:]) / sum(
        (join.end - join.start).total_seconds() for join in busy[-3:]
    )
    if quiet.end - quiet.start > 1.5 * pause and rate * (quiet.end - quiet.start).total_seconds() >= ENOUGH:
        sentence = (
            f"No decision has been logged since {show_time(quiet.start)}. "
            "The application has stopped asking, "
            f"or the server cannot write to {store.logs.of_decisions}. Check both."
        )
        yield Finding(kind="no_decisions", level="alarm", sentence=sentence, since=quiet.start)


def _unusable(state: State, busy: list[Join]) -> Iterator[Finding]:
    last = busy[-1]
    if not last.held_back and (unplaced := list(_unplaced(last))):
        yield from unplaced
        return
    if last.held_back and last.span.without(state.excluded):
        since = list(takewhile(lambda join: join.held_back, reversed(busy)))[-1].start
        silent = set(last.held_back) == {"match_rate"}
        cause = "The reward feed is failing, or the model's choices have stopped paying. " * silent
        yield Finding(
            kind="no_rewards" if silent else "held_back",
            level="alarm",
            sentence=f"Nothing has been learned since {show_time(since)}, as its windows are held back. "
            f"{' '.join(last.held_back.values())} {cause}Mend the logs, or join again and ignore the check "
            f"{', '.join(last.held_back)}.",
            since=since,
        )
        return
    rows, matched = sum(join.rows for join in busy), sum(join.matched for join in busy)
    strays = sum(join.profile.counts.get("rewards_unmatched", 0) for join in busy if join.profile)
    # From ENOUGH matches on, the check match_rate has a past to go by.
    if rows >= ENOUGH > matched and strays >= ENOUGH * matched:
        cause = (
            f"{strays:,} rewards name no decision: send each with its decision's event_id."
            if strays
            else _why_unrewarded(busy)
        )
        yield Finding(
            kind="no_rewards",
            level="alarm" if strays >= ENOUGH or rows >= 10 * ENOUGH else "warning",
            sentence=f"{matched or 'None'} of {rows:,} decisions since {show_time(busy[0].start)} got a "
            f"reward. {cause}",
            since=busy[0].start,
        )


def _why_unrewarded(joins: list[Join]) -> str:
    causes = {
        "metrics_unnamed": "lines have a `metric`, so they are no rewards: send a reward without one.",
        "rewards_unprompted": "rewards follow no decision of their unit: check how unit_id is spelled.",
    }
    for fate, cause in causes.items():
        if lines := sum(join.profile.counts.get(fate, 0) for join in joins if join.profile):
            return f"{lines:,} {cause}"
    return "Check that the application reports rewards, and logs.rewards."


def _unplaced(last: Join) -> Iterator[Finding]:
    counts = last.profile.counts if last.profile else {}
    lost, used = counts.get("rewards_unplaced", 0), counts.get("rewards_used", 0)
    # By unit, these may be orders of other products, which only the health check can tell.
    if last.orders is None and lost >= max(ENOUGH, used / 10):
        yield Finding(
            kind="unplaced_rewards",
            level="alarm" if lost > used else "warning",
            sentence=f"{lost:,} of {lost + used:,} rewards since {show_time(last.start)} name no item that "
            "their decision showed, so they do not count. Send each with `action`, the item that earned it.",
            since=last.start,
        )


def _fallen(store: Store, state: State) -> Iterator[Finding]:
    for drop in (each for each in drops(state)[-1:] if not each.over):
        now, usual = Reward.of(drop.windows[-1]).mean, drop.usual.mean
        under = f", first under {drop.model_id}" if drop.model_id else ""
        why, advice = drop.why, "Check what changed in the application; if that data is wrong, exclude it."
        if chosen_by_hand(state, drop):
            why, advice = (
                "a forced deploy or a rollback",
                "If that was not meant, deploy the model before it.",
            )
        elif not change_in(state, drop):
            if _still_ranks(drop.windows):
                why = "the base rate, or a part of the reward feed, since the model still tells good from bad"
        elif store.experiment.monitor.recover:
            why, advice = "the best actions have changed", f"Training now leaves older rows out. {advice}"
        sentence = (
            f"Reward has been down since {show_time(drop.start)}: {now:.3g} in the last window, "
            f"against {usual:.3g} before{under}. Likely cause: {why}. {advice}"
        )
        yield Finding(kind="reward_drop", level=drop.level, sentence=sentence, since=drop.start)


def _still_ranks(joins: list[Join]) -> bool:
    watches = list(map(watch_of, joins))
    return not watches[-1].changes and any(
        watch.edge and watch.edge[0] > 2 * watch.edge[1] for watch in watches
    )


def _changed_inputs(watched: list[Join]) -> Iterator[Finding]:
    changed = list(takewhile(lambda join: join.watch and join.watch.changes, reversed(watched)))
    if changed and changed[0].watch:
        changes = changed[0].watch.changes
        yield Finding(
            kind="feature_change",
            level="alarm" if any(change.severe for change in changes) else "warning",
            sentence=f"{'. '.join(change.what for change in changes)}. "
            f"That began at {show_time(changed[-1].start)}, "
            "and the live model goes by it. The application has likely changed what it sends: undo that, "
            "or let "
            "a new model learn it.",
            since=changed[-1].start,
        )
