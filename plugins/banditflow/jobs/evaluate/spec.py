"""Check the last refit, judge the canary and then the candidate, and propose what to serve."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel

from banditflow.evaluation import messages
from banditflow.evaluation.backtest import Backtest, Gain
from banditflow.evaluation.gate import Basis, Verdict
from banditflow.evaluation.guardrails import Unmeasured
from banditflow.evaluation.messages import END_CANARY, Ruling
from banditflow.jobs.evaluate.backtest import Suspect
from banditflow.jobs.evaluate.canary import review
from banditflow.jobs.evaluate.candidate import Case, decide, examine
from banditflow.jobs.evaluate.comparer import Comparer
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.jobs.spec import Spec
from banditflow.store.ledger.records import Serving
from banditflow.store.store import StoreFiles


class EvaluateResult(BaseModel):
    verdict: Verdict | Literal["already_live"]
    sentence: str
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
    prefix: ClassVar[str] = "evaluation"
    version: int = 4

    def run(self, files: StoreFiles, folder: Path) -> EvaluateResult:
        comparer = Comparer(self, files)
        comparer.load(self.model_id)  # a model that does not load must not get a verdict
        if self.against_logs:
            return self._against_logs(comparer)
        gap = comparer.gap(self.suspect) if self.suspect else None
        if self.suspect and gap and self.suspect.fall.is_explained_by(gap):
            return self._withdrawal(self.suspect, gap)
        serving, canary, on_canary = review(comparer)
        verdict: Verdict | Literal["already_live"]
        case, ruling, replaces = Case(None, None, ""), None, None
        if self.model_id == self.serving.live:
            verdict = "already_live"
            said = f"{self.subject(self.model_id)} is live already."
            ruling = Ruling(f"Keep {self.model_id}", said, idle=True)
        elif self.serving.canary and self.model_id == self.serving.canary.model_id and self.gate.enabled:
            undecided: Verdict = "reject" if self.canary_barred else "not_enough_evidence"
            verdict = canary.verdict if canary else undecided
        else:
            decision = decide(self, case := examine(comparer, serving), serving)
            if on_canary and serving.canary and not decision.serving.canary:
                on_canary = replace(on_canary, decision=f"{END_CANARY} {serving.canary.model_id}", idle=False)
            if case.basis == "refit" and decision.serving.live == self.model_id:
                replaces = serving.live
            verdict, serving, ruling = decision.verdict, decision.serving, decision.ruling
        return EvaluateResult(
            verdict=verdict,
            sentence=messages.verdict(on_canary, ruling),
            proposal=self._proposal(serving),
            candidate=case.judged,
            canary=canary,
            against_logs=case.logs,
            unmeasured=self.unmeasured,
            basis=case.basis,
            backtest=case.backtest,
            gap=gap,
            replaces=replaces,
        )

    def _proposal(self, serving: Serving) -> Serving | None:
        changed = serving != self.serving
        return serving.model_copy(update={"revision": self.serving.revision + 1}) if changed else None

    def _against_logs(self, comparer: Comparer) -> EvaluateResult:
        judged, said = comparer.against_logs({})
        verdict = judged.verdict if judged else "not_enough_evidence"
        outcome = {"promote": "would pass", "reject": "would be rejected"}.get(verdict, "is not proved")
        sentence = messages.verdict(Ruling(f"{self.model_id} {outcome}", said))
        return EvaluateResult(verdict=verdict, sentence=sentence, candidate=judged)

    def _withdrawal(self, suspect: Suspect, gap: Gain) -> EvaluateResult:
        """Go back to the model that a refit replaced. Later candidates are judged against that one."""
        ruling = Ruling(f"Go back to {suspect.replaced}", messages.did_worse(suspect.model_id, suspect.fall))
        return EvaluateResult(
            verdict="reject" if self.model_id in suspect.with_descendants else "not_enough_evidence",
            sentence=messages.verdict(ruling),
            proposal=self._proposal(self.serving.promoted(suspect.replaced, self.serving.debt)),
            basis="withdrawal",
            gap=gap,
            withdrawn=suspect.with_descendants,
        )
