"""Work out for the Learning page what was served when, and on what evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Self

from banditflow.evaluation.estimators import Z_95
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.monitoring.summary import LISTED
from banditflow.store.ledger.profile import Served
from banditflow.store.ledger.records import Deployment, Evaluation, Join, Serving
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, from_ms

JudgementsOf = Callable[[str | None], dict[str, Judgement]]  # from an evaluation's id, by model


@dataclass(frozen=True)
class ServedChange:
    """A deployment, with what kind of change it was and when it took effect."""

    deployment: Deployment
    kind: str
    first_served: datetime  # by the logs, if they show it yet


@dataclass(frozen=True)
class LivePeriod:
    """One model's time as the live one."""

    change: ServedChange
    predicted: Judgement | None
    seen: float | None
    rows: int


@dataclass(frozen=True)
class EvaluationOutcome:
    """What an evaluation led to for one model."""

    model_id: str
    judgement: Judgement | None
    words: str
    tone: str  # a CSS class


def changes(state: State) -> list[ServedChange]:
    """Return the recent changes, and the one that made the live model live, oldest first."""
    served, recent = _by_revision(state), state.deployments

    def change(deployment: Deployment, before: Serving) -> ServedChange:
        parts = served.get(deployment.serving.revision)
        at = from_ms(min(part.first_ms for part in parts)) if parts else deployment.at
        return ServedChange(deployment, _kind(before, deployment), at)

    first = recent[0] if _has_all_deployments(state) and recent else state.went_live
    oldest = [change(first, Serving())] if first and first not in recent[1:] else []
    return oldest + [change(this, before.serving) for before, this in pairwise(recent)]


def live_periods(state: State, judgements_of: JudgementsOf) -> list[LivePeriod]:
    """Return the latest live models, newest first, with their predicted and their seen reward."""
    served, periods = _by_revision(state), []
    starts = [
        change for change in changes(state) if change.kind in ("promotion", "forced", "rollback", "start")
    ]
    starts = starts[-LISTED:]
    ends = [*(change.deployment.serving.revision for change in starts), state.serving.revision + 1]
    for change, (first, following) in zip(starts, pairwise(ends), strict=True):
        parts = [
            part for revision, joins in served.items() if first <= revision < following for part in joins
        ]
        rows, deployment = sum(part.rows for part in parts), change.deployment
        predicted = judgements_of(deployment.evaluation_id).get(deployment.serving.live or "")
        seen = sum(part.reward_sum for part in parts) / rows if rows else None
        periods.append(LivePeriod(change, predicted, seen, rows))
    return periods[::-1]


def evaluations(
    state: State, judgements_of: JudgementsOf
) -> list[tuple[Evaluation, datetime | None, list[EvaluationOutcome]]]:
    """Return the latest evaluations, newest first, each with its time and its outcome for each model."""
    times = {job.output: job.started for job in state.jobs.values()}
    by_revision = {change.serving.revision: change.serving for change in state.deployments}
    applied = {change.evaluation_id for change in state.deployments}
    rows = []
    for evaluation in list(state.evaluations.values())[-LISTED:][::-1]:
        judgements, outcomes = judgements_of(evaluation.id), []
        before = by_revision.get(evaluation.against_revision, Serving())
        canary = [before.canary.model_id] if before.canary else []
        for model_id in dict.fromkeys([*canary, *judgements, evaluation.model_id]):
            judgement = judgements.get(model_id)
            words, tone = _describe_outcome(evaluation, model_id, judgement, before, evaluation.id in applied)
            outcomes.append(EvaluationOutcome(model_id, judgement, words, tone))
        rows.append((evaluation, times.get(evaluation.id), outcomes))
    return rows


def _describe_outcome(
    evaluation: Evaluation, model_id: str, judgement: Judgement | None, before: Serving, applied: bool
) -> tuple[str, str]:
    """Return a few words on what became of a model, and their CSS class."""
    after, was_canary = evaluation.proposal or before, model_id in before.shares
    verdict = evaluation.verdict if model_id == evaluation.model_id else judgement and judgement.verdict
    if model_id in evaluation.withdrawn:
        return "taken out" if applied else "should be taken out", "bad"
    if verdict == "already_live":
        return "was live already", ""
    if model_id == after.live:
        canary = " after its canary" if was_canary else ""
        refit = " as a refit" if evaluation.replaces else ""
        return (f"went live{canary}{refit}", "good") if applied else ("passed, not deployed", "")
    if after.canary and model_id == after.canary.model_id:
        share = f"{after.canary.share:.0%}"
        if after.canary == before.canary:
            return f"stays canary on {share}", "unsure"
        return (f"canary on {share}" if applied else f"proposed as canary on {share}"), "unsure"
    if verdict == "promote":
        return ("passed, but a newer one did too" if was_canary else "passed, not deployed"), ""
    if was_canary:
        return ("canary ended" if applied else "canary should end"), "bad" if verdict == "reject" else ""
    return ("rejected", "bad") if verdict == "reject" else ("not proved", "")


def read_judgements(store: Store, evaluation_id: str | None) -> dict[str, Judgement]:
    """Return an evaluation's figures by model, or none if its files have been pruned."""
    if not (manifest := evaluation_id and store.outputs.find(evaluation_id)):
        return {}
    result = EvaluateResult.model_validate(manifest.result)
    return {judgement.model_id: judgement for judgement in (result.canary, result.candidate) if judgement}


def _has_all_deployments(state: State) -> bool:
    """Return whether the deployments go back to the first."""
    return not state.deployments or state.deployments[0].serving.revision <= 1


def _by_revision(state: State) -> dict[int, list[Served]]:
    served: dict[int, list[Served]] = {}
    for join in state.windows(ALL_TIME):
        if join.profile:
            for revision, part in join.profile.revisions.items():
                served.setdefault(revision, []).append(part)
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


@dataclass(frozen=True)
class PooledReward:
    """The mean reward of some windows, taken together."""

    windows: int
    rows: int
    mean: float
    half_width: float  # of the mean's 95% interval

    @classmethod
    def of(cls, joins: Sequence[Join]) -> Self:
        """Pool these joins."""
        rows = sum(join.rows for join in joins)
        mean = sum(join.reward_sum for join in joins) / rows
        squares = sum(join.profile.reward_squares for join in joins if join.profile)
        variance = max(squares / rows - mean**2, 0) / max(rows - 1, 1)
        return cls(len(joins), rows, mean, Z_95 * variance**0.5)
