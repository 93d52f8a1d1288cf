"""Promote, widen, keep or end the canary."""

from functools import partial

import numpy as np

from banditflow.evaluation import messages
from banditflow.evaluation.gate import OVERTIME_ERRORS, REFITS, canary_ends, debt_after
from banditflow.evaluation.messages import END_CANARY, Ruling
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.comparer import Comparer
from banditflow.jobs.evaluate.evidence import TrainingHistory, read_evidence, with_earlier
from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.store.ledger.records import Canary, Serving
from banditflow.store.rows import Rows
from banditflow.times import Span, to_ms


def review(comparer: Comparer) -> tuple[Serving, Judgement | None, Ruling | None]:
    """Gives what to serve afterwards, the canary's judgement, and what to say of it."""
    inputs = comparer.inputs
    serving, canary, gate = inputs.serving, inputs.serving.canary, inputs.gate
    if not canary or not (gate.enabled or inputs.canary_barred):
        return serving, None, None
    name, subject = f"the canary {canary.model_id}", inputs.subject(canary.model_id)
    ended = serving.model_copy(update={"canary": None})
    end = partial(Ruling, f"{END_CANARY} {canary.model_id}")
    keep = partial(Ruling, f"Keep {name} on {canary.share:.0%}")
    if inputs.canary_barred:
        return ended, None, end(f"{subject} may not be served: {inputs.canary_barred}")
    if inputs.unmeasured:
        return ended, None, end(inputs.not_measured)
    lessons, parts = inputs.canary_lessons or TrainingHistory(), inputs.canary_evidence
    rows, cause = read_evidence(comparer.read, parts, lessons, serving.live)
    if cause:
        return serving, None, keep(messages.no_evidence(subject, cause))
    if not rows or not _stage_is_over(rows, canary, inputs.newest_window):
        return serving, None, keep(f"{subject} is judged once a window served under it closes.")
    rows = rows.where(rows.numbers("revision") >= canary.first_revision)
    pair = canary.model_id, serving.live
    if not (evidence := with_earlier(comparer.read, rows, parts, inputs.canary_earlier, lessons, pair)):
        return serving, None, keep(f"{subject} is judged once it has filled some slates.")
    stage, stages = canary.stage + 1, gate.canary or (canary.share,)
    errors = OVERTIME_ERRORS if stage > len(stages) else STANDARD_ERRORS
    judged = comparer.judge(evidence, lessons, canary.model_id, serving, inputs.guardrails, errors)
    said = judged.sentence(subject)
    if judged.verdict == "promote":
        debt = debt_after(serving.debt, judged.comparison)
        return serving.promoted(canary.model_id, debt), judged, Ruling(f"Promote {name}", said)
    if judged.is_broken or (judged.is_suspect and stage >= len(stages)):
        why: str | None = "a guardrail stops it"
    else:
        why = canary_ends(
            judged.comparison,
            stages_left=stage < len(gate.canary),
            slates=bool(rows.are_slates.any()),
            doubted=inputs.canary_basis in REFITS,
        )
    if why := why or (None if gate.canary else "gate.canary is empty"):
        return ended, judged, end(judged.sentence(subject, messages.ending(why)))
    share = stages[min(stage, len(stages) - 1)]
    widened = canary.model_copy(
        update={"stage": stage, "share": share, "stage_revision": serving.revision + 1}
    )
    ruling = keep(said) if share == canary.share else Ruling(f"Move {name} to {share:.0%}", said)
    return serving.model_copy(update={"canary": widened}), judged, ruling


def _stage_is_over(rows: Rows, canary: Canary, newest_window: Span) -> bool:
    """Most of the newest window was served under this stage. The logs say so, not the clock."""
    newest = rows.numbers("revision")[rows.numbers("time_ms") >= to_ms(newest_window.start)]
    return bool(2 * np.count_nonzero(newest >= canary.stage_revision) > len(newest))
