"""Judge the canary, then the candidate, and propose what to serve."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel, Field

from banditflow.config.gate import Gate
from banditflow.config.learner import MEMORY_MB
from banditflow.config.monitor import Guardrails
from banditflow.config.serving import Baseline
from banditflow.errors import DataError
from banditflow.evaluation import sentences
from banditflow.evaluation.gate import OVERTIME_ERRORS, Comparison, Verdict, canary_ends, debt_after
from banditflow.evaluation.guardrails import Unmeasured, not_measured
from banditflow.evaluation.outliers import Range, tame
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.evaluation.sentences import END_CANARY, Ruling
from banditflow.jobs.evidence import Lessons, Read, read_evidence, with_earlier
from banditflow.jobs.extended import Extended
from banditflow.jobs.judging import Evidence, Judgement, Rules, judge
from banditflow.jobs.spec import Spec
from banditflow.learners.policy import Chooser
from banditflow.store.ledger.records import Canary, Reference, Serving
from banditflow.store.models import load_chooser
from banditflow.store.reading import read_rows
from banditflow.store.rows import Part, Rows
from banditflow.store.store import Files
from banditflow.times import Instant, Span, to_ms

LOGGING_POLICY = "the logging policy"
ACTION_BYTES = 64  # in the matrices of a comparison, for each action on a row's menu
_Load = Callable[[str | None], Chooser]


class EvaluateResult(BaseModel):
    verdict: Verdict | Literal["already_live"]
    sentence: str
    proposal: Serving | None
    candidate: Judgement | None
    canary: Judgement | None
    against_logs: Judgement | None = None  # of a first model
    unmeasured: dict[str, Unmeasured] = {}  # the guardrails that stop any promotion


class EvaluateSpec(Spec, Extended):
    prefix: ClassVar[str] = "evaluation"
    added: ClassVar[set[str]] = {
        "lessons",
        "canary_lessons",
        "usual",
        "lacking",
        "earlier",
        "canary_earlier",
        "guardrails",
        "unmeasured",
        "references",
        "recovering",
        "max_share",
        "must_replace",
        "memory_mb",
    }
    version: int = 4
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
    canary_barred: str | None = None
    first_model: bool = True  # nothing has ever been live
    baseline: Baseline | None = None
    cap: float | None = None
    against_logs: bool = False  # the rival is whatever made the logged decisions, and nothing is proposed
    imported_rows: int = 0  # of the imports that the evidence comes from
    imported_rewarded: int = 0
    lessons: Lessons | None = None
    canary_lessons: Lessons | None = None
    usual: Range | None = None  # of the rewards, if some are outliers
    lacking: str | None = None  # why `evidence` holds no row, should it hold none
    earlier: tuple[Part, ...] = ()  # before the evidence, to tell how much a gain varies by window
    canary_earlier: tuple[Part, ...] = ()
    guardrails: Guardrails = Field(default_factory=dict)
    unmeasured: dict[str, Unmeasured] = Field(default_factory=dict)  # guardrails whose metric does not arrive
    references: dict[str, Reference] = Field(default_factory=dict)  # for the ledger
    recovering: bool = False  # the reward has just collapsed, so the live model is not worth protecting
    max_share: dict[str, float] = Field(default_factory=dict)
    must_replace: bool = False  # the live model learned from units that have been erased
    memory_mb: int | None = None  # unless it is the default

    def run(self, files: Files, folder: Path) -> EvaluateResult:
        load: _Load = cache(
            partial(load_chooser, files.outputs, rule=self.baseline, max_share=self.max_share)
        )
        load(self.model_id)  # a model that does not load must not get a verdict
        if self.against_logs:
            return self._against_logs(files, load)
        serving, canary, on_canary = self._look_at_canary(files, load)
        verdict: Verdict | Literal["already_live"]
        candidate, logs, ruling, subject = None, None, None, self._subject(self.model_id)
        if self.model_id == self.serving.live:
            verdict = "already_live"
            ruling = Ruling(f"Keep {self.model_id}", f"{subject} is live already.", idle=True)
        elif self.serving.canary and self.model_id == self.serving.canary.model_id and self.gate.enabled:
            undecided: Verdict = "reject" if self.canary_barred else "not_enough_evidence"
            verdict = canary.verdict if canary else undecided
        else:
            if self._is_first(serving):
                candidate, logs, said, aside = self._look_at_first_model(files, serving, load)
            else:
                (candidate, said), aside = self._look_at_candidate(files, serving, load, self.guardrails), ""
            verdict, proposed, ruling = self._decide(candidate, logs, said, serving)
            if verdict == "promote" or (logs and verdict != "reject"):
                ruling = replace(ruling, evidence=f"{ruling.evidence} {aside}".strip())
            if self.behind and proposed != serving:
                why = "The live model has learned newer data."
                ruling = Ruling(f"Do not serve {self.model_id}", f"{said} {why}", idle=True)
            else:
                if on_canary and serving.canary and not proposed.canary:
                    on_canary = replace(
                        on_canary, decision=f"{END_CANARY} {serving.canary.model_id}", idle=False
                    )
                serving = proposed
        changed = serving != self.serving
        return EvaluateResult(
            verdict=verdict,
            sentence=sentences.verdict(on_canary, ruling),
            proposal=serving.model_copy(update={"revision": self.serving.revision + 1}) if changed else None,
            candidate=candidate,
            canary=canary,
            against_logs=logs,
            unmeasured=self.unmeasured,
        )

    def _reader(self, files: Files) -> Read:
        return partial(read_rows, files, memory_mb=self.memory_mb or MEMORY_MB, action_bytes=ACTION_BYTES)

    @property
    def _not_measured(self) -> str:
        return " ".join(not_measured(name, why) for name, why in self.unmeasured.items())

    def _is_first(self, serving: Serving) -> bool:
        """Not if the canary has just become the first."""
        return self.first_model and not serving.live

    def _subject(self, model_id: str) -> str:
        """The evidence names its model only if the verdict is on two."""
        canary = None if self.against_logs else self.serving.canary
        return model_id if canary and canary.model_id != self.model_id else "It"

    def _against_logs(self, files: Files, load: _Load) -> EvaluateResult:
        judged, said = self._look_at_logs(files, load, {})
        verdict = judged.verdict if judged else "not_enough_evidence"
        outcome = {"promote": "would pass", "reject": "would be rejected"}.get(verdict, "is not proved")
        sentence = sentences.verdict(Ruling(f"{self.model_id} {outcome}", said))
        return EvaluateResult(
            verdict=verdict, sentence=sentence, proposal=None, candidate=judged, canary=None
        )

    def _look_at_first_model(
        self, files: Files, serving: Serving, load: _Load
    ) -> tuple[Judgement | None, Judgement | None, str, str]:
        """Judge it against the uniform policy and against what made the logs, whose place it would take.

        Gives both judgements, the sentence on the first, and what a verdict that passes it should add.
        """
        candidate, said = self._look_at_candidate(files, serving, load, {})
        if not candidate:
            return None, None, said, said if self.lessons and self.lessons.units else ""
        logs, of_logs = self._look_at_logs(files, load, self.guardrails)
        candidate = candidate.model_copy(update={"guardrails": logs.guardrails if logs else {}})
        aside = f"For comparison: {of_logs}" if self.imported_rows else ""
        return candidate, logs, candidate.sentence(self._subject(self.model_id)), aside

    def _look_at_logs(
        self, files: Files, load: _Load, guardrails: Guardrails
    ) -> tuple[Judgement | None, str]:
        judged, said = self._look_at_candidate(files, Serving(live=LOGGING_POLICY), load, guardrails)
        return judged, said + _history_needed(self, judged) if judged else said

    def _look_at_candidate(
        self, files: Files, serving: Serving, load: _Load, guardrails: Guardrails
    ) -> tuple[Judgement | None, str]:
        subject, pair = self._subject(self.model_id), (self.model_id, serving.live)
        read, lessons = self._reader(files), self.lessons or Lessons()
        rows, cause = read_evidence(read, self.evidence, lessons, serving.live)
        if not rows:
            return None, sentences.no_evidence(subject, cause or self.lacking or sentences.TOO_FEW)
        if not (evidence := with_earlier(read, rows, self.evidence, self.earlier, lessons, pair)):
            return None, sentences.no_evidence(subject, sentences.SLATES)
        judged = self._judge(evidence, lessons, self.model_id, serving, load, guardrails)
        waits = serving.canary and judged.verdict == "not_enough_evidence"  # so it will get no more events
        return judged, judged.sentence(subject, sentences.UNPROVED if waits else None)

    def _look_at_canary(self, files: Files, load: _Load) -> tuple[Serving, Judgement | None, Ruling | None]:
        serving, canary = self.serving, self.serving.canary
        if not canary or not (self.gate.enabled or self.canary_barred):
            return serving, None, None
        name, subject = f"the canary {canary.model_id}", self._subject(canary.model_id)
        ended = serving.model_copy(update={"canary": None})
        end = partial(Ruling, f"{END_CANARY} {canary.model_id}")
        keep = partial(Ruling, f"Keep {name} on {canary.share:.0%}")
        if self.canary_barred:
            return ended, None, end(f"{subject} may not be served: {self.canary_barred}")
        if self.unmeasured:
            return ended, None, end(self._not_measured)
        read, lessons = self._reader(files), self.canary_lessons or Lessons()
        rows, cause = read_evidence(read, self.canary_evidence, lessons, serving.live)
        if cause:
            return serving, None, keep(sentences.no_evidence(subject, cause))
        if not rows or not self._stage_is_over(rows, canary):
            return serving, None, keep(f"{subject} is judged once a window served under it closes.")
        rows = rows.where(rows.numbers("revision") >= canary.first_revision)
        pair = canary.model_id, serving.live
        if not (
            evidence := with_earlier(read, rows, self.canary_evidence, self.canary_earlier, lessons, pair)
        ):
            return serving, None, keep(f"{subject} is judged once it has filled some slates.")
        stage, stages = canary.stage + 1, self.gate.canary or (canary.share,)
        errors = OVERTIME_ERRORS if stage > len(stages) else STANDARD_ERRORS
        judged = self._judge(evidence, lessons, canary.model_id, serving, load, self.guardrails, errors)
        said = judged.sentence(subject)
        if judged.verdict == "promote":
            promoted = _promoted(serving, canary.model_id, judged.comparison)
            return promoted, judged, Ruling(f"Promote {name}", said)
        guarded = judged.is_broken or (judged.is_suspect and stage >= len(stages))
        why = canary_ends(
            judged.comparison, stages_left=stage < len(self.gate.canary), slates=bool(rows.are_slates.any())
        )
        if (
            why := "a guardrail stops it"
            if guarded
            else why or ("gate.canary is empty" if not self.gate.canary else None)
        ):
            return ended, judged, end(judged.sentence(subject, sentences.ending(why)))
        share = stages[min(stage, len(stages) - 1)]
        widened = canary.model_copy(
            update={"stage": stage, "share": share, "stage_revision": serving.revision + 1}
        )
        ruling = keep(said) if share == canary.share else Ruling(f"Move {name} to {share:.0%}", said)
        return serving.model_copy(update={"canary": widened}), judged, ruling

    def _stage_is_over(self, rows: Rows, canary: Canary) -> bool:
        """Most of the newest window was served under this stage. The logs say so, not the clock."""
        newest = rows.numbers("revision")[rows.numbers("time_ms") >= to_ms(self.newest_window.start)]
        return bool(2 * np.count_nonzero(newest >= canary.stage_revision) > len(newest))

    def _decide(
        self, judged: Judgement | None, logs: Judgement | None, said: str, serving: Serving
    ) -> tuple[Verdict, Serving, Ruling]:
        model_id, subject = self.model_id, self._subject(self.model_id)
        reject, unproved = (
            partial(Ruling, f"Reject {model_id}"),
            partial(Ruling, f"Promote {model_id} unproved"),
        )
        promote, promoted = partial(Ruling, f"Promote {model_id}"), _promoted(serving, model_id, None)
        if self.barred:
            return "reject", serving, reject(f"{subject} may not be served: {self.barred}")
        if judged and judged.is_broken:
            return "reject", serving, reject(said)
        if logs and logs.comparison.verdict == "reject" and self.gate.enabled:
            return "reject", serving, reject(f"{logs.sentence(subject)} {sentences.WORSE_THAN_LOGS}")
        if self.unmeasured:
            return "not_enough_evidence", serving, Ruling(f"Do not promote {model_id}", self._not_measured)
        if (self._is_first(serving) and not (judged and judged.is_suspect)) or not self.gate.enabled:
            why = "No model is live yet." if self._is_first(serving) else "The gate is off."
            return "promote", promoted, promote(why)
        if self.must_replace and not (
            judged and (judged.verdict != "not_enough_evidence" or judged.is_suspect)
        ):
            why = "The live model learned from units that have been erased."
            return "promote", promoted, unproved(f"{said} {why}")
        if judged and judged.verdict == "promote":
            return "promote", _promoted(serving, model_id, judged.comparison), promote(said)
        if judged and self.recovering and not judged.is_suspect and judged.comparison.difference > 0:
            return "promote", promoted, unproved(f"{said} But the reward has collapsed, and it is ahead.")
        if judged and judged.verdict == "reject":
            return "reject", serving, reject(said)
        if serving.canary or self.had_canary or not self.gate.canary:
            return "not_enough_evidence", serving, Ruling(f"Do not promote {model_id} yet", said, idle=True)
        canary = _first_stage(
            model_id, self.gate.canary[0], self.serving.revision + 1, self.newest_window.end
        )
        tried = Ruling(f"Try {model_id} on {canary.share:.0%} of traffic", said)
        return "not_enough_evidence", serving.model_copy(update={"canary": canary}), tried

    def _judge(
        self,
        evidence: Evidence,
        lessons: Lessons,
        model_id: str,
        serving: Serving,
        load: _Load,
        guardrails: Guardrails,
        errors: float = STANDARD_ERRORS,
    ) -> Judgement:
        known, rival = lessons.taught_range or self.reward_range, serving.live
        tamed = tame(evidence.rows.numbers("reward"), self.usual, cap=self.cap, known=known)
        try:
            theirs = None if rival == LOGGING_POLICY else load(rival)
        except DataError as error:
            raise DataError(
                f"The live model {error} If its learner's code has changed, judge the new model with "
                "`evaluate --against-logs`, and serve it with `deploy --force`."
            ) from None
        # Slates that explore are alike under both models, so they shrink any difference.
        diluted = 1 - self.serving.explore * float(evidence.rows.are_slates.mean())
        rules = Rules(
            tamed,
            (self.gate.margin - serving.debt) * diluted,
            errors,
            guardrails,
            (self.memory_mb or MEMORY_MB) * 2**18,
            lessons.levels,
        )
        return judge(evidence, (model_id, load(model_id)), (rival, theirs), rules)


def _history_needed(spec: EvaluateSpec, judged: Judgement) -> str:
    """The gate counts held-out rows; a person who brings a file thinks of all of it."""
    rows, rewarded, comparison = spec.imported_rows, spec.imported_rewarded, judged.comparison
    if not comparison.more_events or comparison.needs_canary or rows < comparison.rows:
        return ""
    times = 1 + comparison.more_events / comparison.rows
    more_rows, more_rewarded = (int(float(f"{count * times:.2g}")) for count in (rows, rewarded))
    return (
        f" The imported history, with {rewarded:,} rewards in {rows:,} decisions, is not enough evidence: "
        "since only the rows held out of training count, and if the estimate holds, it "
        f"would take about {more_rewarded:,} rewards "
        f"in {more_rows:,} decisions."
    )


def _first_stage(model_id: str, share: float, revision: int, after: Instant) -> Canary:
    return Canary(
        model_id=model_id, share=share, stage=0, first_revision=revision, stage_revision=revision, after=after
    )


def _promoted(serving: Serving, model_id: str, comparison: Comparison | None) -> Serving:
    debt = debt_after(serving.debt, comparison) if comparison else 0
    return serving.model_copy(update={"live": model_id, "canary": None, "debt": debt})
