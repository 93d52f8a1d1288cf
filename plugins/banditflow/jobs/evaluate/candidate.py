"""Decide what becomes of the candidate: it is trusted as a refit, proved, tried as a canary, or rejected."""

from dataclasses import dataclass, replace
from functools import partial

from banditflow.evaluation import messages
from banditflow.evaluation.backtest import Backtest
from banditflow.evaluation.gate import REFITS, Basis, Verdict, debt_after
from banditflow.evaluation.messages import Ruling
from banditflow.jobs.evaluate.comparer import Comparer
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.store.ledger.records import Canary, Serving


@dataclass(frozen=True)
class Case:
    """What is known of the candidate."""

    basis: Basis | None
    judged: Judgement | None
    said: str  # what kind of candidate it is, and its evidence
    backtest: Backtest | None = None
    logs: Judgement | None = None  # of a first model
    aside: str = ""  # for a verdict that passes a first model


@dataclass(frozen=True)
class CandidateOutcome:
    verdict: Verdict
    serving: Serving
    ruling: Ruling


def examine(comparer: Comparer, serving: Serving) -> Case:
    """`serving` is what is served once the canary has been judged."""
    inputs = comparer.inputs
    if inputs.is_first(serving):
        return _examine_first(comparer, serving)
    basis = inputs.basis if serving.live == inputs.serving.live else inputs.basis_after_canary
    backtest = None
    if basis == "refit" and not inputs.barred:
        backtest = comparer.backtest(serving)
        basis = "refit" if backtest and not backtest.objection else "backtest"
    # Variation between windows only widens the interval, so a refit that passes without it needs none.
    is_plain = basis == "refit" and not inputs.guardrails and not serving.canary
    judged, cause = comparer.candidate(serving, inputs.guardrails, with_variation=not is_plain)
    if is_plain and judged and judged.verdict == "reject":
        judged, cause = comparer.candidate(serving, inputs.guardrails)
    if basis == "refit" and inputs.guardrails and (not judged or judged.is_suspect):
        basis = "guardrail"
    subject = inputs.subject(inputs.model_id)
    if not judged:
        evidence = "" if basis == "refit" else messages.no_evidence(subject, cause)
    elif basis == "refit" and judged.verdict != "reject":
        evidence = judged.sentence(subject, messages.NOT_AGAINST)
    elif judged.verdict != "not_enough_evidence":
        evidence = judged.sentence(subject)
    else:  # beside a canary it will get no more events
        evidence = judged.sentence(subject, messages.UNPROVED if serving.canary else None)
    kind = messages.basis(subject, basis, backtest, rejected=bool(judged and judged.verdict == "reject"))
    return Case(basis, judged, f"{evidence} {kind}".strip(), backtest)


def decide(inputs: GateInputs, case: Case, serving: Serving) -> CandidateOutcome:
    decision = _on_its_merits(inputs, case, serving)
    if inputs.behind and decision.serving != serving:
        why = f"{case.said} The live model has learned newer data."
        return CandidateOutcome(
            decision.verdict, serving, Ruling(f"Do not serve {inputs.model_id}", why, idle=True)
        )
    if decision.verdict == "promote" or (case.logs and decision.verdict != "reject"):
        evidence = f"{decision.ruling.evidence} {case.aside}".strip()
        return replace(decision, ruling=replace(decision.ruling, evidence=evidence))
    return decision


def _examine_first(comparer: Comparer, serving: Serving) -> Case:
    """Judge it against the uniform policy and against what made the logs, whose place it would take."""
    inputs, subject = comparer.inputs, comparer.inputs.subject(comparer.inputs.model_id)
    judged, cause = comparer.candidate(serving, {})
    if not judged:
        said = messages.no_evidence(subject, cause)
        return Case("first_model", None, said, aside=said if inputs.lessons and inputs.lessons.units else "")
    logs, of_logs = comparer.against_logs(inputs.guardrails)
    judged = judged.model_copy(update={"guardrails": logs.guardrails if logs else {}})
    aside = f"For comparison: {of_logs}" if inputs.imported_rows else ""
    return Case("first_model", judged, judged.sentence(subject), logs=logs, aside=aside)


def _on_its_merits(inputs: GateInputs, case: Case, serving: Serving) -> CandidateOutcome:
    model_id, judged, said, logs = inputs.model_id, case.judged, case.said, case.logs
    subject, is_suspect = inputs.subject(model_id), bool(judged and judged.is_suspect)
    verdict = judged.verdict if judged else "not_enough_evidence"
    undecided = partial(CandidateOutcome, "not_enough_evidence")

    def reject(why: str) -> CandidateOutcome:
        return CandidateOutcome("reject", serving, Ruling(f"Reject {model_id}", why))

    def promote(why: str, debt: float = 0, how: str = "") -> CandidateOutcome:
        return CandidateOutcome(
            "promote", serving.promoted(model_id, debt), Ruling(f"Promote {model_id}{how}", why)
        )

    def wait(why: str) -> CandidateOutcome:
        return undecided(serving, Ruling(f"Do not promote {model_id} yet", why, idle=True))

    if inputs.barred:
        return reject(f"{subject} may not be served: {inputs.barred}")
    if judged and judged.is_broken:
        return reject(said)
    if logs and logs.comparison.verdict == "reject" and inputs.gate.enabled:
        return reject(f"{logs.sentence(subject)} {messages.WORSE_THAN_LOGS}")
    if inputs.unmeasured:
        return undecided(serving, Ruling(f"Do not promote {model_id}", inputs.not_measured))
    if (inputs.is_first(serving) and not is_suspect) or not inputs.gate.enabled:
        return promote("No model is live yet." if inputs.is_first(serving) else "The gate is off.")
    if verdict == "reject":
        return reject(said)
    if case.basis == "refit":
        # A new live model would have learned the rows on which the canary is judged.
        on_trial = serving.canary and inputs.canary_basis not in (*REFITS, "older_data")
        if on_trial and not inputs.must_replace and not (judged and judged.comparison.low > 0):
            return wait(f"{said} {messages.WAITS_FOR_CANARY}")
        return promote(said, serving.debt, " as a refit")
    if judged and verdict == "promote":
        return promote(said, debt_after(serving.debt, judged.comparison))
    if inputs.must_replace and not is_suspect:
        return promote(f"{said} The live model learned from units that have been erased.", how=" unproved")
    # A learner that has done harm gets a canary in every other window at most.
    rests = case.basis == "withdrawal" and inputs.serving.canary
    if serving.canary or rests or inputs.had_canary or not inputs.gate.canary:
        return wait(said)
    revision = inputs.serving.revision + 1
    canary = Canary(
        model_id=model_id,
        share=inputs.gate.canary[0],
        stage=0,
        first_revision=revision,
        stage_revision=revision,
        after=inputs.newest_window.end,
    )
    tried = Ruling(f"Try {model_id} on {canary.share:.0%} of traffic", said)
    return undecided(serving.model_copy(update={"canary": canary}), tried)
