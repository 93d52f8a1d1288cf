"""The gate's rules: what becomes of the canary, and then of the candidate. See docs/gate.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from banditflow.evaluation.backtest import CLEAR_ERRORS, Backtest
from banditflow.evaluation.gate import (
    EXTRA_STAGE_ERRORS,
    REFITS,
    Basis,
    CanaryEnd,
    Verdict,
    canary_ends,
    debt_after,
)
from banditflow.evaluation.rulings import Ruling, RulingAction
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.comparer import Comparer
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.messages.message import Message
from banditflow.store.ledger.records import Canary, Serving
from banditflow.store.rows import Rows
from banditflow.times import Span, to_ms


@dataclass(frozen=True)
class Assessment:
    """What is known of the candidate."""

    basis: Basis | None = None
    judgement: Judgement | None = None
    messages: Sequence[Message] = ()  # its evidence, and what kind of candidate it is
    backtest: Backtest | None = None
    against_logs: Judgement | None = None  # of a first model
    notes: Sequence[Message] = ()  # for a verdict that does not reject a first model


@dataclass(frozen=True)
class CandidateOutcome:
    """The verdict on the candidate, and what is to be served after it."""

    verdict: Verdict
    serving: Serving
    action: RulingAction
    messages: Sequence[Message]

    def ruling(self, model_id: str) -> Ruling:
        """Return the outcome as the ledger records it."""
        share = self.serving.shares[model_id] if self.action == "try" else None
        return Ruling(action=self.action, model_id=model_id, messages=self.messages, share=share)


def review_canary(comparer: Comparer) -> tuple[Serving, Judgement | None, Ruling | None]:
    """Return what to serve once the canary is judged, its judgement, and the ruling on it."""
    inputs = comparer.inputs
    serving, canary, gate = inputs.serving, inputs.serving.canary, inputs.gate
    if not canary or not (gate.enabled or inputs.canary_barred or inputs.canary_predates_change):
        return serving, None, None
    end = partial(Ruling, action="end_canary", model_id=canary.model_id)
    ended = serving.model_copy(update={"canary": None})
    if inputs.canary_barred or inputs.unmeasured:
        messages = [inputs.canary_barred] if inputs.canary_barred else inputs.unmeasured_messages
        return ended, None, end(messages=messages)
    serving, judgement, ruling = _judge_canary(comparer, canary)
    # Unless it is proved now, it makes way for a candidate that has learned the change.
    if inputs.canary_predates_change and serving.canary:
        return ended, None, end(messages=[Message.of("barred_before_change")])
    return serving, judgement, ruling


def _judge_canary(comparer: Comparer, canary: Canary) -> tuple[Serving, Judgement | None, Ruling]:
    inputs = comparer.inputs
    serving, gate, ruling = inputs.serving, inputs.gate, partial(Ruling, model_id=canary.model_id)
    keep = partial(ruling, action="keep_canary", share=canary.share)
    ranges, history = inputs.canary_evidence, inputs.canary_history
    if isinstance(rows := comparer.rows(ranges, history, serving.live), Message):
        return serving, None, keep(messages=[rows])
    if not rows or not _stage_is_over(rows, canary, inputs.newest_window):
        return serving, None, keep(messages=[Message.of("canary_needs_window")])
    rows = rows.where(rows.numbers("revision") >= canary.first_revision)
    pair = canary.model_id, serving.live
    if not (evidence := comparer.evidence(rows, ranges, inputs.canary_earlier, history, pair)):
        return serving, None, keep(messages=[Message.of("canary_needs_slates")])

    stage, stages = canary.stage + 1, gate.canary or (canary.share,)
    errors = EXTRA_STAGE_ERRORS if stage > len(stages) else STANDARD_ERRORS
    judgement = comparer.judge(evidence, history, canary.model_id, serving, inputs.guardrails, errors)
    if judgement.verdict == "promote":
        promoted = serving.promoted(canary.model_id, debt_after(serving.debt, judgement.comparison))
        return promoted, judgement, ruling(action="promote_canary", messages=judgement.messages())
    if end := _why_it_ends(inputs, judgement, stage, slates=bool(rows.need_canary.any())):
        messages = judgement.messages(Message.of(f"canary_{end}"))
        ended = serving.model_copy(update={"canary": None})
        return ended, judgement, ruling(action="end_canary", canary_end=end, messages=messages)
    share = stages[min(stage, len(stages) - 1)]
    widened = canary.model_copy(
        update={"stage": stage, "share": share, "stage_revision": serving.revision + 1}
    )
    action = "keep_canary" if share == canary.share else "move_canary"
    continued = serving.model_copy(update={"canary": widened})
    return continued, judgement, ruling(action=action, share=share, messages=judgement.messages())


def _why_it_ends(inputs: GateInputs, judgement: Judgement, stage: int, *, slates: bool) -> CanaryEnd | None:
    stages_left = stage < len(inputs.gate.canary)
    if judgement.breaks_guardrail or (judgement.may_break_guardrail and not stages_left):
        return "guardrail"
    is_refit = inputs.canary_basis in REFITS
    end = canary_ends(judgement.comparison, stages_left=stages_left, slates=slates, is_refit=is_refit)
    return end or (None if inputs.gate.canary else "no_stages")


def _stage_is_over(rows: Rows, canary: Canary, newest_window: Span) -> bool:
    """Return whether most of the newest window was served under this stage, by the logs."""
    newest = rows.counts * (rows.numbers("time_ms") >= to_ms(newest_window.start))
    return bool(2 * newest @ (rows.numbers("revision") >= canary.stage_revision) > newest.sum())


def assess(comparer: Comparer, serving: Serving) -> Assessment:
    """Gather the evidence on the candidate. `serving` is what is served once the canary has been judged."""
    inputs = comparer.inputs
    if inputs.is_first(serving):
        return _assess_first(comparer, serving)
    basis = inputs.basis if serving.live == inputs.serving.live else inputs.basis_after_canary
    backtest = None
    if basis == "refit" and not inputs.barred:
        backtest = comparer.backtest(serving, inputs.backtested)
        basis = "refit" if backtest and not backtest.failure else "backtest"
    # Variation between windows only widens the interval, so a refit that passes without it needs none.
    skips_variation = basis == "refit" and not inputs.guardrails and not serving.canary
    result = comparer.candidate(serving, inputs.guardrails, with_variation=not skips_variation)
    if skips_variation and isinstance(result, Judgement) and result.verdict == "reject":
        result = comparer.candidate(serving, inputs.guardrails)
    judgement = result if isinstance(result, Judgement) else None
    looks_worse = backtest and (backtest.failure or (judgement and judgement.verdict == "reject"))
    keeps_guardrails = judgement and not (judgement.may_break_guardrail or judgement.breaks_guardrail)
    if looks_worse and (keeps_guardrails or not inputs.guardrails) and _leads_in_newest(comparer, serving):
        return Assessment("refit", None, [Message.of("refit_leads_now")], backtest)
    if basis == "refit" and inputs.guardrails and (isinstance(result, Message) or result.may_break_guardrail):
        basis = "guardrail"

    if isinstance(result, Message):
        messages = [] if basis == "refit" else [result]
        return Assessment(basis, None, messages + _basis_messages(basis, backtest, rejected=False), backtest)
    rejected = result.verdict == "reject"
    conclusion = None
    if basis == "refit" and not rejected:
        conclusion = Message.of("not_surely_less")
    elif result.verdict == "not_enough_evidence" and serving.canary:  # it will get no more events
        conclusion = Message.of("not_proved")
    messages = result.messages(conclusion) + _basis_messages(basis, backtest, rejected=rejected)
    return Assessment(basis, result, messages, backtest)


def _leads_in_newest(comparer: Comparer, serving: Serving) -> bool:
    """Return whether a refit surely earns more in the newest window, with its open parts at their worst.

    Closed windows are old, so without this a refit that follows a drift would wait for the longest part.
    """
    inputs = comparer.inputs
    if not inputs.newest_open or not (newest := comparer.backtest(serving, inputs.newest_open)):
        return False
    if not (on_open_parts := comparer.backtest(serving, inputs.open_parts)):
        return False
    [gain], worst = newest.windows, min(on_open_parts.windows, key=lambda gain: gain.value)
    return bool(gain.value + worst.value > CLEAR_ERRORS * np.hypot(gain.error, worst.error))


def decide(inputs: GateInputs, assessment: Assessment, serving: Serving) -> CandidateOutcome:
    """Apply the gate's rules to the evidence. A model with older data than the live one is not served."""
    outcome = _outcome_by_evidence(inputs, assessment, serving)
    if inputs.behind and outcome.serving != serving:
        messages = [*assessment.messages, Message.of("live_is_newer")]
        return CandidateOutcome(outcome.verdict, serving, "pass_over", messages)
    if outcome.verdict == "promote" or (assessment.against_logs and outcome.verdict != "reject"):
        return replace(outcome, messages=[*outcome.messages, *assessment.notes])
    return outcome


def _assess_first(comparer: Comparer, serving: Serving) -> Assessment:
    """Judge a first model against the uniform policy, and against the logging policy that it replaces."""
    inputs = comparer.inputs
    result = comparer.candidate(serving, guardrails={})
    if isinstance(result, Message):
        return Assessment("first_model", None, [result], notes=[result] if inputs.history.units else [])
    against_logs, on_logs = comparer.against_logs(inputs.guardrails)
    judgement = result.model_copy(update={"guardrails": against_logs.guardrails if against_logs else {}})
    notes = [Message.of("for_comparison"), *on_logs] if inputs.imported_rows else []
    return Assessment("first_model", judgement, judgement.messages(), against_logs=against_logs, notes=notes)


def _basis_messages(basis: Basis | None, backtest: Backtest | None, *, rejected: bool) -> list[Message]:
    """Say that the candidate is a refit, or why it needs proof."""
    if basis in (None, "first_model", "gate_off"):
        return []
    if basis == "refit":
        return [Message.of("refit_rejected" if rejected else "refit_passes")]
    if basis != "backtest":
        return [Message.of(f"needs_proof_{basis}")]
    if not backtest:
        return [Message.of("backtest_impossible")]
    return [Message.of(f"backtest_{backtest.failure}", loss=backtest.loss, rows=backtest.rows)]


def _outcome_by_evidence(inputs: GateInputs, assessment: Assessment, serving: Serving) -> CandidateOutcome:
    judgement, evidence, against_logs = assessment.judgement, assessment.messages, assessment.against_logs
    may_break_guardrail = bool(judgement and judgement.may_break_guardrail)
    verdict = judgement.verdict if judgement else "not_enough_evidence"

    def reject(*messages: Message) -> CandidateOutcome:
        return CandidateOutcome("reject", serving, "reject", messages)

    def promote(action: RulingAction, *messages: Message, debt: float = 0) -> CandidateOutcome:
        return CandidateOutcome("promote", serving.promoted(inputs.model_id, debt), action, messages)

    def undecided(action: RulingAction, *messages: Message) -> CandidateOutcome:
        return CandidateOutcome("not_enough_evidence", serving, action, messages)

    if inputs.barred:
        return reject(inputs.barred)
    if judgement and judgement.breaks_guardrail:
        return reject(*evidence)
    if against_logs and against_logs.comparison.verdict == "reject" and inputs.gate.enabled:
        return reject(*against_logs.messages(), Message.of("worse_than_logs"))
    if inputs.unmeasured:
        return undecided("hold", *inputs.unmeasured_messages)
    if (inputs.is_first(serving) and not may_break_guardrail) or not inputs.gate.enabled:
        return promote("promote", Message.of("nothing_live" if inputs.is_first(serving) else "gate_off"))
    if verdict == "reject":
        return reject(*evidence)
    if assessment.basis == "refit":
        # Hold a refit back while a canary is on trial: it has learned the rows that judge the canary.
        canary_on_trial = serving.canary and inputs.canary_basis not in (*REFITS, "older_data")
        if canary_on_trial and not inputs.must_replace and not (judgement and judgement.comparison.low > 0):
            return undecided("wait", *evidence, Message.of("waits_for_canary"))
        return promote("promote_refit", *evidence, debt=serving.debt)
    if judgement and verdict == "promote":
        return promote("promote", *evidence, debt=debt_after(serving.debt, judgement.comparison))
    if inputs.must_replace and not may_break_guardrail:
        return promote("promote_unproved", *evidence, Message.of("live_learned_erased"))
    # A learner that has done harm gets a canary in every other window at most.
    must_skip_canary = assessment.basis == "withdrawal" and inputs.serving.canary
    if serving.canary or must_skip_canary or inputs.had_canary or not inputs.gate.canary:
        return undecided("wait", *evidence)
    revision = inputs.serving.revision + 1
    canary = Canary(
        model_id=inputs.model_id,
        share=inputs.gate.canary[0],
        stage=0,
        first_revision=revision,
        stage_revision=revision,
        after=inputs.newest_window.end,
    )
    return replace(undecided("try", *evidence), serving=serving.model_copy(update={"canary": canary}))
