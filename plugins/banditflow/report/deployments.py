"""What was served when, and on what evidence."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.store.ledger.profile import Served
from banditflow.store.ledger.records import Deployment, Evaluation, Serving, opening
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, from_ms

LISTED = 10


@dataclass(frozen=True)
class Change:
    deployment: Deployment
    kind: str
    first_served: datetime  # by the logs, if they show it yet


@dataclass(frozen=True)
class LivePeriod:
    """One model's time as the live one."""

    change: Change
    predicted: Judgement | None
    seen: float | None
    rows: int


@dataclass(frozen=True)
class EvaluationOutcome:
    """What an evaluation led to for one model."""

    model_id: str
    judged: Judgement | None
    words: str
    tone: str = ""


def serving(store: Store, state: State) -> Serving:
    return state.serving if state.deployments else opening(store.experiment.baseline)


def changes(state: State) -> list[Change]:
    """The recent ones, and the one that made the live model live."""
    served, recent = _by_revision(state), state.deployments

    def change(deployment: Deployment, before: Serving) -> Change:
        parts = served.get(deployment.serving.revision)
        at = from_ms(min(each.first_ms for each in parts)) if parts else deployment.at
        return Change(deployment, _kind(before, deployment), at)

    first = recent[0] if _is_whole(state) and recent else state.went_live
    oldest = [change(first, Serving())] if first and first not in recent[1:] else []
    return oldest + [change(this, before.serving) for before, this in pairwise(recent)]


def first_model_served(state: State) -> datetime | None:
    """None if no model has been. The epoch if the state does not reach back that far."""
    if not _is_whole(state):
        return EPOCH
    first = next((each for each in changes(state) if each.deployment.serving.models), None)
    if not first:
        return None
    later = [
        part
        for key, parts in _by_revision(state).items()
        if key >= first.deployment.serving.revision
        for part in parts
    ]
    return from_ms(min(part.first_ms for part in later)) if later else first.first_served


def reigns(store: Store, state: State) -> list[LivePeriod]:
    """Newest first: what the evaluation predicted, and what was earned until the live model next changed."""
    served, found = _by_revision(state), []
    starts = [each for each in changes(state) if each.kind in ("promotion", "forced", "rollback", "start")]
    starts = starts[-LISTED:]
    ends = [*(change.deployment.serving.revision for change in starts), state.serving.revision + 1]
    for change, (first, following) in zip(starts, pairwise(ends), strict=True):
        parts = [part for revision, own in served.items() if first <= revision < following for part in own]
        rows, deployment = sum(part.rows for part in parts), change.deployment
        predicted = _judgements(store, deployment.evaluation_id).get(deployment.serving.live or "")
        seen = sum(part.reward_sum for part in parts) / rows if rows else None
        found.append(LivePeriod(change, predicted, seen, rows))
    return found[::-1]


def evaluations(
    store: Store, state: State
) -> list[tuple[Evaluation, datetime | None, list[EvaluationOutcome]]]:
    """Newest first. One evaluation judges the canary, and then the candidate."""
    times = {job.output: job.started for job in state.jobs.values()}
    by_revision = {each.serving.revision: each.serving for each in state.deployments}
    applied = {each.evaluation_id for each in state.deployments}
    found = []
    for each in list(state.evaluations.values())[-LISTED:][::-1]:
        judged, before = _judgements(store, each.id), by_revision.get(each.against_revision, Serving())
        canary = [before.canary.model_id] if before.canary else []
        outcomes = [
            EvaluationOutcome(
                model_id,
                judged.get(model_id),
                *_led_to(each, model_id, judged.get(model_id), before, each.id in applied),
            )
            for model_id in dict.fromkeys([*canary, *judged, each.model_id])
        ]
        found.append((each, times.get(each.id), outcomes))
    return found


def _led_to(
    evaluation: Evaluation, model_id: str, judged: Judgement | None, before: Serving, applied: bool
) -> tuple[str, str]:
    after, was_canary = evaluation.proposal or before, model_id in before.shares
    own = evaluation.verdict if model_id == evaluation.model_id else None
    verdict = own or (judged and judged.verdict)
    if model_id in evaluation.withdrawn:
        return "taken out" if applied else "should be taken out", "bad"
    if verdict == "already_live":
        return "was live already", ""
    if model_id == after.live:
        return (
            (
                "went live" + " after its canary" * was_canary + " as a refit" * bool(evaluation.replaces),
                "good",
            )
            if applied
            else ("passed, not deployed", "")
        )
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


def _judgements(store: Store, evaluation_id: str | None) -> dict[str, Judgement]:
    if not (manifest := evaluation_id and store.outputs.find(evaluation_id)):
        return {}
    result = EvaluateResult.model_validate(manifest.result)
    return {each.model_id: each for each in (result.canary, result.candidate) if each}


def _is_whole(state: State) -> bool:
    """Whether the deployments go back to the first."""
    return not state.deployments or state.deployments[0].serving.revision <= 1


def _by_revision(state: State) -> dict[int, list[Served]]:
    served: dict[int, list[Served]] = {}
    for join in state.windows(ALL_TIME):
        for revision, part in join.profile.revisions.items() if join.profile else ():
            served.setdefault(revision, []).append(part)
    return served


def _kind(before: Serving, deployment: Deployment) -> str:
    after = deployment.serving
    if deployment.cause != "gate":
        return "forced" if deployment.cause == "force" else deployment.cause
    if deployment.rolled_back:
        return "rollback"
    return "promotion" if after.live != before.live else "canary" if after.canary else "canary ended"
