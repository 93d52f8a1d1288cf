"""Check the last refit, judge the canary and then the candidate, and propose what to serve."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel

from banditflow.evaluation.backtest import Backtest, Gain
from banditflow.evaluation.gate import Basis, Verdict
from banditflow.evaluation.guardrails import Unmeasured
from banditflow.evaluation.rulings import Ruling
from banditflow.jobs.evaluate.backtest import SuspectRefit
from banditflow.jobs.evaluate.comparer import Comparer
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.jobs.evaluate.rules import Assessment, assess, decide, review_canary
from banditflow.jobs.spec import Spec
from banditflow.messages.message import Message
from banditflow.store.ledger.records import Serving
from banditflow.store.store import StoreFiles


class EvaluateResult(BaseModel):
    """The verdict with all its figures, as the evaluation's manifest holds it."""

    verdict: Verdict | Literal["already_live"]
    rulings: tuple[Ruling, ...] = ()
    proposal: Serving | None = None
    candidate: Judgement | None = None
    canary: Judgement | None = None
    against_logs: Judgement | None = None  # of a first model
    unmeasured: dict[str, Unmeasured] = {}  # the guardrails that stop any promotion
    basis: Basis | None = None
    backtest: Backtest | None = None
    gap: Gain | None = None  # of the model that a suspect refit replaced, over that refit
    replaces: str | None = None  # the model whose place the candidate takes as a refit
    withdrawn: tuple[str, ...] = ()


class EvaluateSpec(Spec, GateInputs):
    """The job of one evaluation."""

    prefix: ClassVar[str] = "evaluation"
    version: int = 5

    def run(self, files: StoreFiles, folder: Path) -> EvaluateResult:
        """Make the comparisons, and return the verdict with its proposal."""
        comparer = Comparer(self, files)
        comparer.load(self.model_id)  # a model that does not load must not get a verdict
        if self.against_logs:
            return self._against_logs(comparer)
        gap = comparer.gain_over_refit(self.suspect) if self.suspect else None
        if self.suspect and gap and self.suspect.fall.is_explained_by(gap):
            return self._withdrawal(self.suspect, gap)
        serving, canary_judgement, canary_ruling = review_canary(comparer)
        verdict: Verdict | Literal["already_live"]
        assessment, ruling, replaces = Assessment(), None, None
        if self.model_id == self.serving.live:
            verdict = "already_live"
            ruling = Ruling(action="keep", model_id=self.model_id, messages=[Message.of("already_live")])
        elif self.serving.canary and self.model_id == self.serving.canary.model_id and self.gate.enabled:
            must_end = self.canary_barred or self.canary_predates_change
            undecided: Verdict = "reject" if must_end else "not_enough_evidence"
            verdict = canary_judgement.verdict if canary_judgement else undecided
        else:
            assessment = assess(comparer, serving)
            outcome = decide(self, assessment, serving)
            if canary_ruling and serving.canary and not outcome.serving.canary:
                canary_ruling = canary_ruling.model_copy(update={"action": "end_canary", "share": None})
            if assessment.basis == "refit" and outcome.serving.live == self.model_id:
                replaces = serving.live
            verdict, serving, ruling = outcome.verdict, outcome.serving, outcome.ruling(self.model_id)
        return EvaluateResult(
            verdict=verdict,
            rulings=list(filter(None, (canary_ruling, ruling))),
            proposal=self._proposal(serving),
            candidate=assessment.judgement,
            canary=canary_judgement,
            against_logs=assessment.against_logs,
            unmeasured=self.unmeasured,
            basis=assessment.basis,
            backtest=assessment.backtest,
            gap=gap,
            replaces=replaces,
        )

    def _proposal(self, serving: Serving) -> Serving | None:
        changed = serving != self.serving
        return serving.model_copy(update={"revision": self.serving.revision + 1}) if changed else None

    def _against_logs(self, comparer: Comparer) -> EvaluateResult:
        judgement, messages = comparer.against_logs(guardrails={})
        verdict = judgement.verdict if judgement else "not_enough_evidence"
        action = {"promote": "would_pass", "reject": "would_fail"}.get(verdict, "unproved")
        ruling = Ruling(action=action, model_id=self.model_id, messages=messages)
        return EvaluateResult(verdict=verdict, rulings=[ruling], candidate=judgement)

    def _withdrawal(self, suspect: SuspectRefit, gap: Gain) -> EvaluateResult:
        """Go back to the model that a refit replaced. Later candidates are judged against that one."""
        fall = suspect.fall
        message = Message.of(
            "refit_did_worse", model_id=suspect.model_id, before=fall.before, after=fall.after
        )
        return EvaluateResult(
            verdict="reject" if self.model_id in suspect.with_descendants else "not_enough_evidence",
            rulings=[Ruling(action="go_back", model_id=suspect.replaced, messages=[message])],
            proposal=self._proposal(self.serving.promoted(suspect.replaced, self.serving.debt)),
            basis="withdrawal",
            gap=gap,
            withdrawn=suspect.with_descendants,
        )
