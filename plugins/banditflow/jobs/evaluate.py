"""Judge the canary, then the candidate, and propose what to serve."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel

from banditflow.evaluation.estimators import Interval, Logged, estimate
from banditflow.evaluation.gate import Comparison, Verdict, compare, debt_after
from banditflow.evaluation.sentences import NO_EVIDENCE, describe
from banditflow.jobs.spec import Spec
from banditflow.learners.base import Examples, Floats
from banditflow.learners.policy import Chooser, Policy
from banditflow.settings import DefaultLearner, Gate
from banditflow.store.models import load_chooser
from banditflow.store.records import Canary, Serving
from banditflow.store.rows import Part, Rows, read_rows
from banditflow.store.store import Files
from banditflow.times import Instant, Span, to_ms

MAX_EVIDENCE_ROWS = 1_000_000
_Load = Callable[[str | None], Chooser]


class Judgement(BaseModel):
    model_id: str
    rival: str | None
    comparison: Comparison
    estimates: dict[str, Interval]
    rival_estimates: dict[str, Interval]


class EvaluateResult(BaseModel):
    verdict: Verdict | Literal["already_live"]
    sentence: str
    proposal: Serving | None
    candidate: Judgement | None
    canary: Judgement | None


class EvaluateSpec(Spec):
    prefix: ClassVar[str] = "evaluation"
    model_id: str
    serving: Serving
    gate: Gate
    evidence: tuple[Part, ...]
    canary_evidence: tuple[Part, ...]
    newest_window: Span
    reward_range: tuple[float, float]
    barred: str | None  # why the candidate may not be served, whatever the evidence
    behind: bool  # the live model has learned newer data, so the verdict is for information
    had_canary: bool

    def run(self, files: Files, folder: Path) -> EvaluateResult:
        load: _Load = cache(partial(load_chooser, files.outputs))
        load(self.model_id)  # a model that does not load must not get a verdict
        serving, canary, canary_news = self._look_at_canary(files, load)
        verdict: Verdict | Literal["already_live"]
        candidate, news = None, ""
        if self.model_id == self.serving.live:
            verdict, news = "already_live", f"{self.model_id} is live already."
        elif self.serving.canary and self.model_id == self.serving.canary.model_id and self.gate.enabled:
            verdict = canary.comparison.verdict if canary else "not_enough_evidence"
        else:
            if self.evidence and (rows := read_rows(files, self.evidence, MAX_EVIDENCE_ROWS)):
                candidate = self._judge(rows, self.model_id, serving, load)
            verdict, proposed, news = self._decide(candidate, serving)
            if self.behind and proposed != serving:
                news += " It is not proposed, since the live model has learned newer data."
            elif proposed != serving:
                serving = proposed
                news += (
                    f" It is proposed as a canary on {proposed.canary.share:.0%}." if proposed.canary else ""
                )
        changed = serving != self.serving
        return EvaluateResult(
            verdict=verdict,
            sentence=f"{canary_news} {news}".strip(),
            proposal=serving.model_copy(update={"revision": self.serving.revision + 1}) if changed else None,
            candidate=candidate,
            canary=canary,
        )

    def _look_at_canary(self, files: Files, load: _Load) -> tuple[Serving, Judgement | None, str]:
        serving, canary = self.serving, self.serving.canary
        if not canary or not self.gate.enabled:
            return serving, None, ""
        name = f"The canary {canary.model_id}"
        rows = read_rows(files, self.canary_evidence, MAX_EVIDENCE_ROWS) if self.canary_evidence else None
        if not rows or not self._stage_is_over(rows, canary):
            return serving, None, f"{name} stays on {canary.share:.0%} until a window served under it closes."
        judged = self._judge(
            rows.where(rows.numbers("revision") >= canary.first_revision), canary.model_id, serving, load
        )
        comparison, stage = judged.comparison, canary.stage + 1
        said = describe(name, serving.live, comparison)
        if comparison.verdict == "promote":
            return _promoted(serving, canary.model_id, comparison), judged, said
        if comparison.difference < 0 or stage >= len(self.gate.canary):
            return serving.model_copy(update={"canary": None}), judged, f"{said} Its canary ends."
        share = self.gate.canary[stage]
        widened = canary.model_copy(
            update={"stage": stage, "share": share, "stage_revision": serving.revision + 1}
        )
        return (
            serving.model_copy(update={"canary": widened}),
            judged,
            f"{said} It goes on with {share:.0%} of traffic.",
        )

    def _stage_is_over(self, rows: Rows, canary: Canary) -> bool:
        """Most of the newest window was served under this stage. The logs say so, not the clock."""
        newest = rows.numbers("revision")[rows.numbers("time_ms") >= to_ms(self.newest_window.start)]
        return bool(2 * np.count_nonzero(newest >= canary.stage_revision) > len(newest))

    def _decide(self, judged: Judgement | None, serving: Serving) -> tuple[Verdict, Serving, str]:
        model_id, comparison = self.model_id, judged.comparison if judged else None
        if self.barred:
            return "reject", serving, f"{model_id} is not proposed: {self.barred}"
        if not serving.live or not self.gate.enabled:
            why = "the gate is off" if serving.live else "no model is live yet"
            return "promote", _promoted(serving, model_id, None), f"{model_id} passes, since {why}."
        said = describe(model_id, serving.live, comparison) if comparison else NO_EVIDENCE.format(model_id)
        if comparison and comparison.verdict == "promote":
            return "promote", _promoted(serving, model_id, comparison), said
        if comparison and comparison.verdict == "reject":
            return "reject", serving, said
        if serving.canary or self.had_canary or not self.gate.canary:
            return "not_enough_evidence", serving, said
        canary = _first_stage(
            model_id, self.gate.canary[0], self.serving.revision + 1, self.newest_window.end
        )
        return "not_enough_evidence", serving.model_copy(update={"canary": canary}), said

    def _judge(self, rows: Rows, model_id: str, serving: Serving, load: _Load) -> Judgement:
        examples = rows.examples()
        ours, theirs = (load(each).probabilities(examples.contexts) for each in (model_id, serving.live))
        predicted = _predict_rewards(load(model_id), examples)
        logged = Logged(
            examples.chosen, examples.probability, examples.reward, predicted, rows.served(ours.shape[1])
        )
        allowance = self.gate.margin - serving.debt
        return Judgement(
            model_id=model_id,
            rival=serving.live,
            comparison=compare(logged, ours, theirs, reward_range=self.reward_range, allowance=allowance),
            estimates=estimate(logged, ours),
            rival_estimates=estimate(logged, theirs),
        )


def _first_stage(model_id: str, share: float, revision: int, after: Instant) -> Canary:
    return Canary(
        model_id=model_id, share=share, stage=0, first_revision=revision, stage_revision=revision, after=after
    )


def _promoted(serving: Serving, model_id: str, comparison: Comparison | None) -> Serving:
    debt = debt_after(serving.debt, comparison) if comparison else 0
    return serving.model_copy(update={"live": model_id, "canary": None, "debt": debt})


def _predict_rewards(model: Chooser, examples: Examples) -> Floats:
    """By the model itself if it can; else each half of the rows by a model fitted to the other half."""
    if isinstance(model, Policy) and (predicted := model.rewards(examples.contexts)) is not None:
        return predicted
    predicted = np.zeros(examples.contexts.eligible.shape)
    halves = slice(0, None, 2), slice(1, None, 2)
    for taught, asked in (halves, halves[::-1]) if len(examples) > 1 else ():
        helper = Policy(DefaultLearner(), seed=0)
        helper.learn(examples[taught])
        half = helper.rewards(examples.contexts[asked])
        assert half is not None
        predicted[asked, : half.shape[1]] = half
    return predicted
