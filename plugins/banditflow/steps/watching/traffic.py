"""Findings about what the windows hold."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise, takewhile

from banditflow.steps.watching.drops import SURE, USUAL_WINDOWS, Reward, drops
from banditflow.store.ledger.records import Finding, Join, spoken
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span, show_time

ENOUGH = 20  # decisions or rewards, for their absence to be no chance


def traffic_findings(store: Store, state: State) -> Iterator[Finding]:
    busy = [join for join in state.windows(ALL_TIME) if join.rows or join.held_back]
    if busy:
        yield from _stopped(store, state, busy)
        yield from _unusable(state, busy)
        yield from _fallen(store, state)
        usable = list({each.join.id: each.join for each in state.usable(ALL_TIME) if each.join.rows}.values())
        yield from _changed_inputs(
            [join for join in busy if join.watch and join.span.without(state.excluded)]
        )
        yield from _broken_guardrails(store, usable)


def _stopped(store: Store, state: State, busy: list[Join]) -> Iterator[Finding]:
    """Beyond any pause that this experiment has had before, such as its nights."""
    quiet = Span(start=busy[-1].end, end=state.timeline[-1].end)
    pause = max((later.start - earlier.end for earlier, later in pairwise(busy)), default=timedelta())
    rate = sum(join.rows for join in busy[-3:]) / (busy[-1].end - busy[-3:][0].start).total_seconds()
    if quiet.end - quiet.start > 1.5 * pause and rate * (quiet.end - quiet.start).total_seconds() >= ENOUGH:
        sentence = (
            f"No decision has been logged since {show_time(quiet.start)} UTC. "
            "The application has stopped asking, "
            f"or the server cannot write to {store.logs.of_decisions}. Check both."
        )
        yield Finding(kind="no_decisions", level="alarm", sentence=sentence, since=quiet.start)


def _unusable(state: State, busy: list[Join]) -> Iterator[Finding]:
    last = busy[-1]
    if last.held_back and last.span.without(state.excluded):
        since = list(takewhile(lambda join: join.held_back, reversed(busy)))[-1].start
        silent = set(last.held_back) == {"match_rate"}
        cause = "The reward feed is failing, or the model's choices have stopped paying. " * silent
        yield Finding(
            kind="no_rewards" if silent else "held_back",
            level="alarm",
            sentence=f"Nothing has been learned since {show_time(since)} UTC, as its windows are held back. "
            f"{' '.join(last.held_back.values())} {cause}Mend the logs, or join again and ignore the check "
            f"{', '.join(last.held_back)}.",
            since=since,
        )
    elif (rows := sum(join.rows for join in busy)) >= ENOUGH and not any(join.matched for join in busy):
        strays = sum(join.profile.counts.get("rewards_unmatched", 0) for join in busy if join.profile)
        cause = (
            f"{strays:,} rewards name no decision: send each with its decision's event_id."
            if strays
            else "Check that the application reports rewards, and logs.rewards."
        )
        yield Finding(
            kind="no_rewards",
            level="alarm" if strays >= ENOUGH or rows >= 10 * ENOUGH else "warning",
            sentence=f"None of {rows:,} decisions since {show_time(busy[0].start)} UTC got a reward. {cause}",
            since=busy[0].start,
        )


def _fallen(store: Store, state: State) -> Iterator[Finding]:
    for drop in (each for each in drops(state)[-1:] if not each.over):
        now, usual = Reward.of(drop.windows[-1]).mean, drop.usual.mean
        recovers = drop.level == "alarm" and store.experiment.monitor.recover
        advice = "Training now takes the rows since then. " * recovers
        yield Finding(
            kind="reward_drop",
            level=drop.level,
            sentence=f"Reward has been down since {show_time(drop.start)} UTC: "
            f"{now:.3g} in the last window, against "
            f"{usual:.3g} before, first under {drop.model_id or spoken(state.serving.live)}. "
            f"Likely cause: {drop.why}. "
            f"{advice}Check what changed in the application; if that data is wrong, exclude it.",
            since=drop.start,
        )


def _changed_inputs(watched: list[Join]) -> Iterator[Finding]:
    changed = list(takewhile(lambda join: join.watch and join.watch.changes, reversed(watched)))
    if changed and changed[0].watch:
        changes = changed[0].watch.changes
        yield Finding(
            kind="feature_change",
            level="alarm" if any(change.severe for change in changes) else "warning",
            sentence=f"{'. '.join(change.what for change in changes)}. "
            f"That began at {show_time(changed[-1].start)} UTC, "
            "and the live model goes by it. The application has likely changed what it sends: undo that, "
            "or let "
            "a new model learn it.",
            since=changed[-1].start,
        )


def _broken_guardrails(store: Store, usable: list[Join]) -> Iterator[Finding]:
    """Against the windows before the breach, so that it lasts until the metric is back."""
    for name, limits in store.experiment.guardrails.items():
        sound: list[Reward] = []
        breach: list[Join] = []
        said = None
        for join in (join for join in usable if name in join.metrics):
            now, said = Reward(join.rows, *join.metrics[name]), None
            if sound and (usual := Reward.pooled(sound[-USUAL_WINDOWS:])).mean:
                reach = (0 if breach else SURE) * (now.error**2 + usual.error**2) ** 0.5
                change, size = now.mean - usual.mean, abs(usual.mean)
                if limit := limits.exceeded((change - reach) / size, (change + reach) / size):
                    said = (
                        f"{now.mean:.3g} a decision in the last window, "
                        f"against {usual.mean:.3g} before and {limit}"
                    )
            breach = [*breach, join] if said else []
            sound += [] if said else [now]
        if said:
            since = breach[0].start
            sentence = (
                f"The guardrail {name} has been broken since {show_time(since)} UTC: {said}. "
                "The live model or "
                "the world has changed. If a deploy came just before, roll it back."
            )
            yield Finding(kind="guardrail", level="alarm", sentence=sentence, since=since, subject=name)
