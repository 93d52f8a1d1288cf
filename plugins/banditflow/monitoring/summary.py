"""Where an experiment stands."""

from typing import Any

from banditflow.monitoring.lift import lift
from banditflow.monitoring.status import Condition, check_condition
from banditflow.store import approvals
from banditflow.store.ledger.records import Deployment, opening
from banditflow.store.store import Store
from banditflow.times import ALL_TIME

SHOWN = 10


def status(store: Store, condition: Condition | None = None) -> dict[str, Any]:
    condition = condition or check_condition(store)
    state = condition.state or store.ledger.state()
    serving = state.serving if state.deployments else opening(store.experiment.baseline)
    newest = state.newest_first()
    windows = [segment for segment in state.segments(ALL_TIME) if segment.join.rows or segment.join.held_back]
    return {
        "experiment": store.experiment.name,
        **condition.summary(),
        "undelivered": sum(
            "webhook" in each.owed for each in state.alerts.values() if store.experiment.monitor.webhook
        ),
        "live_model_id": serving.live,
        "canary": serving.canary_summary,
        "serving": str(serving),
        "lift": lift(store, state),
        "debt": serving.debt,
        "explore": serving.explore,
        "frozen": serving.frozen,
        "revision": serving.revision,
        "newest_model_id": newest[0].id if newest else None,
        "joined_until": state.timeline[-1].end if state.timeline else None,
        "windows": [
            {
                "start": window.start,
                "end": window.end,
                "join_id": window.join.id,
                "rows": window.join.rows,
                "matched": window.join.matched,
                "reward": window.join.reward_sum / window.join.rows if window.join.rows else None,
            }
            for window in windows[-SHOWN:]
        ],
        "imports": [
            each.model_dump(include={"id", "file", "rows", "reward_sum"}) for each in state.imports.values()
        ],
        "held_back": [
            {"start": window.start, "end": window.end, "problems": window.join.held_back}
            for window in windows
            if window.join.held_back
        ],
        "excluded": [
            exclusion.model_dump(include={"start", "end", "reason", "by"}) for exclusion in state.excluded
        ],
        "evaluations": [
            evaluation.model_dump(include={"id", "model_id", "verdict", "sentence"})
            for evaluation in list(state.evaluations.values())[-SHOWN:]
        ],
        "approvals": [
            {"serving": str(approval.serving), **approval.model_dump(exclude={"kind", "serving"})}
            for approval in approvals.recent(state, store.clock())[-SHOWN:]
        ],
        "deployments": list(map(_deployment, state.deployments[-SHOWN:])),
        "jobs": [
            job.model_dump(exclude={"kind"}) for job in state.jobs.values() if job.outcome != "succeeded"
        ][-SHOWN:],
    }


def monitor_changes(store: Store, condition: Condition) -> list[dict[str, Any]]:
    """What the monitor has changed since it judged this condition."""
    if not condition.state:
        return []
    return [
        _deployment(change)
        for change in store.ledger.state().deployments
        if change.serving.revision > condition.state.serving.revision
        and change.by
        and change.by.kind == "monitor"
    ]


def _deployment(change: Deployment) -> dict[str, Any]:
    return {
        "revision": change.serving.revision,
        "serving": str(change.serving),
        **change.model_dump(include={"at", "cause", "reason", "by"}),
    }
