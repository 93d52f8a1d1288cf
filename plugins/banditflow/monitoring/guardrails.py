"""Guardrails whose metric has left its limits under what is served, or does not arrive."""

from collections.abc import Iterator, Sequence

from banditflow.config.monitor import Guardrail
from banditflow.evaluation.guardrails import not_measured
from banditflow.monitoring.guardrail_levels import (
    guarded_windows,
    level,
    metric_of,
    recorded_reference,
    swing_of,
    unmeasured,
)
from banditflow.monitoring.reward_drop import NEW_NORMAL, POOLED, SURE, USUAL_WINDOWS, Reward
from banditflow.store.ledger.records import Finding
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, show_time


def breaches(store: Store, state: State) -> Iterator[Finding]:
    usable = {each.join.id: each.join for each in state.usable(ALL_TIME) if each.join.rows}.values()
    for name, limits in store.experiment.guardrails.items():
        joins = [join for join in usable if name in join.metrics]
        if breach := open_breach([metric_of(join, name) for join in joins], limits):
            since = joins[breach[0]].start
            sentence = (
                f"The guardrail {name} has been broken since {show_time(since)}: {breach[1]}. "
                "The live model or the world has changed. If a deploy came just before, roll it back."
            )
            yield Finding(kind="guardrail", level="alarm", sentence=sentence, since=since, subject=name)
        elif finding := _beyond_reference(state, name, limits):
            yield finding
        elif joins and (why := unmeasured(state, name)):
            sentence = f"No model is promoted. {not_measured(name, why)}"
            known = state.findings.get(f"guardrail/{name}")
            since = known.since if known else joins[-1].start
            yield Finding(kind="guardrail", level="warning", sentence=sentence, since=since, subject=name)


def _beyond_reference(state: State, name: str, limits: Guardrail) -> Finding | None:
    """Find a slow creep, which a comparison with the windows just before would hide."""
    if not (reference := recorded_reference(state, name)) or not reference.mean:
        return None
    first = reference.start if reference.holdout_share else reference.end
    joins = [join for join in guarded_windows(state, name) if join.start >= first]
    if not joins:
        return None
    # The holdout is measured in the same windows, so all of them count.
    recent = joins[-USUAL_WINDOWS:] if reference.holdout_share else joins[-POOLED[-1] :]
    now, newest = level(recent, name, reference), level(joins[-1:], name, reference)

    def exceeded(mean: float, reach: float) -> str | None:
        change, size = mean - reference.mean, abs(reference.mean)
        return limits.exceeded((change - reach) / size, (change + reach) / size)

    # Once open, it lasts while the estimate is beyond the limit, unless the newest window is surely back.
    known = state.findings.get(f"guardrail/{name}")
    known = known if known and known.level == "alarm" else None
    limit = exceeded(now.mean, 0 if known else SURE * (now.error**2 + reference.swing) ** 0.5)
    if not limit or not exceeded(newest.mean, -SURE * newest.error):
        return None
    since = known.since if known else recent[0].start
    source = "in the holdout" if reference.holdout_share else f"from {reference.span}"
    sentence = (
        f"The guardrail {name} has been broken since {show_time(since)}: {now.mean:.3g} a decision, against "
        f"{reference.mean:.3g} {source} and {limit}. The models or the world have changed. Roll back, "
        "or take the guardrail out for one window to measure its reference afresh."
    )
    return Finding(kind="guardrail", level="alarm", sentence=sentence, since=since, subject=name)


def open_breach(windows: Sequence[Reward], limits: Guardrail) -> tuple[int, str] | None:
    """The window in which it began, and its figures. It is held against the windows before it."""
    sound: list[Reward] = []
    first, pooled, said = 0, 0, None
    for number, window in enumerate(windows):
        if said:
            said = _beyond(windows[number + 1 - pooled : number + 1], sound, limits, 0)
            if number - first >= NEW_NORMAL:
                sound, said = [], None
            continue
        sound.append(window)
        for pooled in (count for count in POOLED if count < len(sound)):
            if said := _beyond(sound[-pooled:], sound[:-pooled], limits, SURE):
                first = number + 1 - pooled
                del sound[-pooled:]
                break
    return (first, said) if said else None


def _beyond(
    recent: Sequence[Reward], sound: Sequence[Reward], limits: Guardrail, errors: float
) -> str | None:
    before = sound[-USUAL_WINDOWS:]
    now, usual = Reward.pooled(recent), Reward.pooled(before)
    change, size = now.mean - usual.mean, abs(usual.mean) or 1e-12
    if not limits.exceeded(change / size, change / size):
        return None
    reach = errors * (max(now.variance, usual.variance) / now.rows + usual.error**2 + swing_of(before)) ** 0.5
    limit = limits.exceeded((change - reach) / size, (change + reach) / size)
    return limit and f"{now.mean:.3g} a decision, against {usual.mean:.3g} before and {limit}"
