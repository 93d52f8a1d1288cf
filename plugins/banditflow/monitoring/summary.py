"""The one summary of an experiment, behind `status`, the Learning page, the list and the metrics."""

from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from banditflow.formatting import format_number
from banditflow.monitoring.condition import Condition, check_condition
from banditflow.monitoring.lift import result
from banditflow.monitoring.lift.measure import lift_so_far
from banditflow.monitoring.parts import KnownParts, PartSummary, part_summaries
from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.records import Deployment, Evaluation, Job, Join, Serving, opening
from banditflow.store.ledger.state import Segment, State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME

LISTED = 10  # of each kind of record, in JSON and on the page
CONDITIONS = ("alarm", "unknown", "warning", "waiting", "ok", "retired")  # worst first, as lists show them


class ExperimentSummary:
    """How an experiment is, and what has happened in it. Lists are oldest first.

    Only `lift` reads more than the ledger. If the store cannot be read, the state is empty.
    """

    def __init__(self, store: Store, condition: Condition | None = None) -> None:
        self.store, self.condition = store, condition or check_condition(store)
        self.state, self.now = self.condition.state or State(), store.clock()

    @property
    def headline(self) -> str:
        """The worst finding, or else the condition in words; and then a proposal that waits."""
        condition, proposal = self.condition, self.proposal
        worst = condition.findings[0] if condition.findings and not condition.is_store_missing else condition
        waiting = f" {proposal.sentence}" if proposal and not proposal.ended else ""
        return self.state.numbered(worst.sentence + waiting)

    @property
    def lift_in_short(self) -> str:
        """The lift as lists show it, with what it is measured against."""
        if not self.condition.state:
            return ""
        if not self.lift.total or result.is_all_uniform(self.lift):
            return "a join cannot be read" if self.lift.unknown == "unreadable" else ""
        value, low, high = (format_number(figure, signed=True) for _, figure in self.lift.total)
        rival = "the holdout" if self.lift.against == "holdout" else "uniform"
        return f"{value} ({low} to {high}) over {rival}"

    @property
    def serving(self) -> Serving:
        """What is served, which before the first deployment may be the baseline rule."""
        return self.state.serving if self.state.deployments else opening(self.store.experiment.baseline)

    @property
    def live_since(self) -> datetime | None:
        """When the live model went live; None under the uniform policy or the baseline rule."""
        went_live = self.state.went_live
        return went_live.at if went_live and self.serving.live in self.serving.models else None

    @property
    def joined_until(self) -> datetime | None:
        return self.state.timeline[-1].end if self.state.timeline else None

    @cached_property
    def windows(self) -> list[Segment]:
        """The windows that have decisions or are held back."""
        return [window for window in self.state.timeline if window.join.rows or window.join.failed_checks]

    @property
    def held_back(self) -> list[Segment]:
        return [window for window in self.windows if window.join.failed_checks]

    @cached_property
    def joins(self) -> list[Join]:
        """Each join with decisions that still covers some time."""
        return [join for join in self.state.windows(ALL_TIME) if join.rows]

    @property
    def evaluations(self) -> list[Evaluation]:
        return list(self.state.evaluations.values())

    @cached_property
    def approvals(self) -> list[Approval]:
        """The approvals as they stand now. Only the last can be waiting."""
        return [past.current(self.state.deployments, self.now) for past in self.state.approvals.values()]

    @property
    def proposal(self) -> Approval | None:
        """The last proposal that was put to a person."""
        return self.approvals[-1] if self.approvals else None

    @property
    def unfinished_jobs(self) -> list[Job]:
        """The jobs that are running, failed or were stopped."""
        return [job for job in self.state.jobs.values() if job.outcome != "succeeded"]

    @property
    def undelivered(self) -> int:
        """How many alerts the webhook has not taken."""
        has_webhook = self.store.experiment.monitor.webhook
        return sum("webhook" in alert.owed for alert in self.state.alerts.values()) if has_webhook else 0

    @cached_property
    def lift(self) -> result.Lift:
        return lift_so_far(self.store, self.state)

    @cached_property
    def parts(self) -> list[PartSummary]:
        return part_summaries(self.store.experiment, self.state)

    @cached_property
    def known_parts(self) -> KnownParts:
        return KnownParts(self.store.experiment, self.state)

    def as_json(self) -> dict[str, Any]:
        """Return what `status --json` prints."""
        state, serving, newest = self.state, self.serving, self.state.newest_first()
        return {
            "experiment": self.store.experiment.name,
            **self.condition.summary(),
            "undelivered": self.undelivered,
            "live_model_id": serving.live,
            "canary": serving.canary_summary,
            "serving": str(serving),
            "lift": result.as_json(self.lift),
            "parts": [part.model_dump() | {"wait": part.wait.total_seconds()} for part in self.parts],
            **serving.model_dump(include={"debt", "explore", "frozen", "revision"}),
            "newest_model_id": newest[0].id if newest else None,
            "joined_until": self.joined_until,
            "windows": [_window(window, self.known_parts) for window in self.windows[-LISTED:]],
            "imports": [
                imported.model_dump(include={"id", "file", "rows", "reward_sum"})
                for imported in state.imports.values()
            ],
            "held_back": [dict(window.span, problems=window.join.held_back) for window in self.held_back],
            "excluded": [
                exclusion.model_dump(include={"start", "end", "reason", "by"}) for exclusion in state.excluded
            ],
            "evaluations": [
                {**past.model_dump(include={"id", "model_id", "verdict"}), "sentence": past.sentence}
                for past in self.evaluations[-LISTED:]
            ],
            "approvals": [
                {"serving": str(approval.serving), **approval.model_dump(exclude={"kind", "serving"})}
                for approval in self.approvals[-LISTED:]
            ],
            "deployments": list(map(_deployment, state.deployments[-LISTED:])),
            "jobs": [job.model_dump(exclude={"kind"}) for job in self.unfinished_jobs[-LISTED:]],
        }


def read_summary(store: Store, condition: Condition) -> ExperimentSummary:
    """Return the summary, also of a store that has lost entries. Fail if the ledger cannot be read."""
    return ExperimentSummary(store, replace(condition, state=condition.state or store.ledger.state()))


def status(store: Store) -> dict[str, Any]:
    """Return what `status --json` prints."""
    return read_summary(store, check_condition(store)).as_json()


def monitor_changes(store: Store, condition: Condition) -> list[dict[str, Any]]:
    """Return the deployments that the monitor has made since it checked this condition."""
    if not condition.state:
        return []
    revision = condition.state.serving.revision
    later = [change for change in store.ledger.state().deployments if change.serving.revision > revision]
    return [_deployment(change) for change in later if change.by and change.by.kind == "monitor"]


def _window(window: Segment, known: KnownParts) -> dict[str, Any]:
    join = window.join
    reward = known.mean_reward(join)
    return dict(window.span, join_id=join.id, rows=join.rows, matched=join.matched, reward=reward)


def _deployment(change: Deployment) -> dict[str, Any]:
    return {
        "revision": change.serving.revision,
        "serving": str(change.serving),
        "reason": change.reason,
        **change.model_dump(include={"at", "cause", "by"}),
    }
