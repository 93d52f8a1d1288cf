"""The one summary of an experiment, behind `status`, the Learning page, the list and the metrics."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from pydantic import ValidationError

from banditflow.errors import BanditflowError
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.learners.explain import Explanation
from banditflow.monitoring import details
from banditflow.monitoring.condition import Condition, check_condition
from banditflow.monitoring.deployments import LivePeriod, live_periods
from banditflow.monitoring.lift import result
from banditflow.monitoring.lift.accumulate import against_of
from banditflow.monitoring.lift.measure import lift_so_far
from banditflow.monitoring.parts import KnownParts, PartSummary, part_summaries
from banditflow.runtime import cached_property
from banditflow.store.checkpoints import TrialFolder
from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.records import (
    Choice,
    Deployment,
    Evaluation,
    Job,
    Join,
    Serving,
    Trial,
    initial_serving,
)
from banditflow.store.ledger.state import Segment, State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME

LISTED = 10  # of each kind of record, in JSON and on the page
CHARTED_ACTIONS = 8
_Result = TypeVar("_Result")


class ExperimentSummary:
    """How an experiment is, and what has happened in it. Lists are oldest first.

    If the ledger cannot be read, the state is empty. If an output cannot be read, only the section that
    needs it is incomplete, and `unreadable` says why.
    """

    def __init__(self, store: Store, condition: Condition | None = None) -> None:
        self.store, self.condition = store, condition or check_condition(store)
        self.state, self.now = self.condition.state or State(), store.clock()
        self._errors: dict[str, str] = {}

    @property
    def serving(self) -> Serving:
        """What is served, which before the first deployment may be the baseline rule."""
        return (
            self.state.serving if self.state.deployments else initial_serving(self.store.experiment.baseline)
        )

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
    def latest_reward(self) -> float | None:
        """The mean reward of the newest window that waits for no part of the reward."""
        parts = self.store.experiment.rewards.weights.keys()
        closed = [join for join in self.joins if parts.isdisjoint(join.open_metrics)]
        return self.known_parts.mean_reward(closed[-1]) if closed else None

    @cached_property
    def live_periods(self) -> list[LivePeriod]:
        return live_periods(self.state, self.known_parts, LISTED)

    @cached_property
    def commonest_actions(self) -> list[str]:
        """The actions that the windows took most often."""
        counts = Counter[str]()
        for join in self.joins:
            counts.update(join.profile.actions if join.profile else {})
        return [action for action, _ in counts.most_common(CHARTED_ACTIONS)]

    @cached_property
    def latest_cycle(self) -> tuple[list[Trial], Choice | None]:
        """The trials of the latest cycle, with earlier ones that took part in it, and its choice."""
        trials, choices = list(self.state.trials.values()), self.state.choices
        if not trials:
            return [], None
        cycle = trials[-1].cycle
        choice, newest = choices.get(cycle), next(reversed(choices.values()), None)
        if choice and newest and newest.cycle not in {trial.cycle for trial in trials}:
            choice = newest  # of a cycle in which nothing had to be trained
        ranked = choice.rewards if choice else {}
        return [
            trial for trial in trials if trial.cycle == cycle or trial.id in ranked or trial.state == "paused"
        ], choice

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
    def parts(self) -> list[PartSummary]:
        return part_summaries(self.store.experiment, self.state)

    @cached_property
    def known_parts(self) -> KnownParts:
        return KnownParts(self.store.experiment, self.state)

    @cached_property
    def lift(self) -> result.Lift:
        lift = self.condition.state and self._read("lift", lift_so_far, self.store, self.state)
        fault = self._errors.get("lift", "")
        return lift or result.Lift(
            against=against_of(self.store.experiment), unknown="unreadable", fault=fault
        )

    @cached_property
    def actions(self) -> details.ActionTotals:
        totals = self._read("actions", details.read_action_totals, self.store, self.state, self.known_parts)
        return totals or details.ActionTotals()

    @cached_property
    def explanation(self) -> Explanation | None:
        return self._read("explanation", details.read_explanation, self.store, self.state)

    @cached_property
    def titles(self) -> dict[str, str]:
        """What each action in the summary is called: its title in the catalogue, or else its id."""
        ids = {*self.commonest_actions, *dict(self.actions.commonest)}
        ids.update(*(audience.actions for audience in self.explanation.audiences) if self.explanation else ())
        titles = self._read("actions", details.read_titles, self.store, ids) or {}
        return {action: titles.get(action, action) for action in ids}

    @cached_property
    def judgements(self) -> dict[str, dict[str, Judgement]]:
        """The gate's figures by evaluation and model, for the latest evaluations and live models."""
        needed: dict[str, list[str | None]] = {
            "evaluations": [evaluation.id for evaluation in self.evaluations[-LISTED:]],
            "live_models": [period.change.deployment.evaluation_id for period in self.live_periods],
        }
        judgements: dict[str, dict[str, Judgement]] = {}
        for section, ids in needed.items():
            for output in filter(None, ids):
                if not judgements.get(output):
                    judgements[output] = (
                        self._read(section, details.read_judgements, self.store, output) or {}
                    )
        return judgements

    @cached_property
    def unreadable(self) -> dict[str, str]:
        """For each section that needs an output which cannot be read, the error. This reads them all."""
        _ = self.lift, self.titles, self.judgements
        for trial in self.latest_cycle[0]:
            self._read("trials", TrialFolder(self.store.root, trial.id).progress)
        return self._errors

    @property
    def unreadable_sentence(self) -> str:
        """What all screens say if outputs cannot be read. It is empty if they can."""
        errors = " ".join(dict.fromkeys(self.unreadable.values()))
        return errors and f"Some figures cannot be shown. {errors}"

    def _read(self, section: str, read: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """Return the function's result, or record its error under the section and return None."""
        try:
            return read(*arguments)
        except (BanditflowError, OSError) as error:
            self._errors.setdefault(section, f"{str(error).strip().rstrip('.')}.")
        except ValidationError as error:
            self._errors.setdefault(section, f"A stored {error.title} is damaged. Restore it from a backup.")
        return None

    def as_json(self) -> dict[str, Any]:
        """Return what `status --json` prints."""
        state, serving, newest = self.state, self.serving, self.state.newest_first()
        return {
            "experiment": self.store.experiment.name,
            **self.condition.summary(),
            "unreadable": self.unreadable,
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
