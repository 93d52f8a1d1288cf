"""Work out from the ledger what was served when, and what it earned."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from banditflow.monitoring.parts import KnownParts
from banditflow.store.ledger.profile import RevisionTotals
from banditflow.store.ledger.records import Deployment, Join, Serving
from banditflow.store.ledger.state import State
from banditflow.times import ALL_TIME, from_ms


@dataclass(frozen=True)
class ServedChange:
    """A deployment, with what kind of change it was and when it took effect."""

    deployment: Deployment
    kind: str
    first_served: datetime  # by the logs, if they show it yet
    keeps_live: bool  # the live model stayed, as when only its canary was rolled back


@dataclass(frozen=True)
class LivePeriod:
    """One model's time as the live one."""

    change: ServedChange
    rows: int
    mean_reward: float | None  # None until a healthy window has its whole reward


def served_changes(state: State) -> list[ServedChange]:
    """Return the recent changes, and the one that made the live model live, oldest first."""
    served, recent = _by_revision(state.windows(ALL_TIME)), state.deployments

    def change(deployment: Deployment, before: Serving) -> ServedChange:
        totals = served.get(deployment.serving.revision)
        at = from_ms(min(total.first_ms for total in totals)) if totals else deployment.at
        keeps_live = deployment is not first and deployment.serving.live == before.live
        return ServedChange(deployment, _kind(before, deployment), at, keeps_live)

    first = recent[0] if recent and recent[0].serving.revision <= 1 else state.went_live
    oldest = [change(first, Serving())] if first and first not in recent[1:] else []
    return oldest + [change(this, before.serving) for before, this in pairwise(recent)]


def live_periods(state: State, known_parts: KnownParts, count: int) -> list[LivePeriod]:
    """Return the periods of the last `count` live models, oldest first."""
    joins = state.windows(ALL_TIME)
    healthy = (known_parts.added_to(join) for join in joins if not join.failed_checks)
    served, rewarded = _by_revision(joins), _by_revision(filter(None, healthy))
    kinds = ("promotion", "forced", "rollback", "start")
    changes = served_changes(state)
    starts = [change for change in changes if change.kind in kinds and not change.keeps_live][-count:]
    edges = [*(change.deployment.serving.revision for change in starts), state.serving.revision + 1]
    periods = []
    for change, (first, following) in zip(starts, pairwise(edges), strict=True):
        revisions = range(first, following)
        rows = sum(total.rows for revision in revisions for total in served.get(revision, ()))
        known = [total for revision in revisions for total in rewarded.get(revision, ())]
        known_rows = sum(total.rows for total in known)
        mean = sum(total.reward_sum for total in known) / known_rows if known_rows else None
        periods.append(LivePeriod(change, rows, mean))
    return periods


def _by_revision(joins: Iterable[Join]) -> dict[int, list[RevisionTotals]]:
    served: dict[int, list[RevisionTotals]] = {}
    for join in joins:
        if join.profile:
            for revision, total in join.profile.revisions.items():
                served.setdefault(revision, []).append(total)
    return served


def _kind(before: Serving, deployment: Deployment) -> str:
    after = deployment.serving
    if deployment.cause != "gate":
        return "forced" if deployment.cause == "force" else deployment.cause
    if deployment.rolled_back:
        return "rollback"
    if after.live != before.live:
        return "promotion"
    return "canary" if after.canary else "canary ended"
