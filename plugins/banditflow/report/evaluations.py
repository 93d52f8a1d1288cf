"""Say in a few words what each evaluation led to, for the Learning page."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.monitoring.summary import LISTED, ExperimentSummary
from banditflow.store.ledger.records import Evaluation, Serving


@dataclass(frozen=True)
class EvaluationOutcome:
    """What an evaluation led to for one model."""

    model_id: str
    judgement: Judgement | None
    words: str
    css_class: str


def latest_evaluations(
    summary: ExperimentSummary,
) -> Iterator[tuple[Evaluation, datetime | None, list[EvaluationOutcome]]]:
    """Yield the latest evaluations, newest first, each with its time and its outcome for each model."""
    state = summary.state
    times = {job.output: job.started for job in state.jobs.values()}
    by_revision = {change.serving.revision: change.serving for change in state.deployments}
    applied = {change.evaluation_id for change in state.deployments}
    for evaluation in reversed(summary.evaluations[-LISTED:]):
        judgements, outcomes = summary.judgements[evaluation.id], []
        before = by_revision.get(evaluation.against_revision, Serving())
        canary = [before.canary.model_id] if before.canary else []
        for model_id in dict.fromkeys([*canary, *judgements, evaluation.model_id]):
            judgement = judgements.get(model_id)
            described = _describe_outcome(evaluation, model_id, judgement, before, evaluation.id in applied)
            outcomes.append(EvaluationOutcome(model_id, judgement, *described))
        yield evaluation, evaluation.at or times.get(evaluation.id), outcomes


def _describe_outcome(
    evaluation: Evaluation, model_id: str, judgement: Judgement | None, before: Serving, applied: bool
) -> tuple[str, str]:
    """Return a few words on what became of a model, and their CSS class."""
    after, was_canary = evaluation.proposal or before, model_id in before.shares
    verdict = evaluation.verdict if model_id == evaluation.model_id else judgement and judgement.verdict
    if model_id in evaluation.withdrawn:
        return "taken out" if applied else "should be taken out", "bad"
    if verdict == "already_live" or model_id == before.live:  # the latter, if it was judged against the logs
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
