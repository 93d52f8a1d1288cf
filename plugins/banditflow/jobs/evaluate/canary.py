"""Promote, widen, keep or end the canary."""

from functools import partial

import numpy as np

from banditflow.evaluation.gate import OVERTIME_ERRORS, REFITS, CanaryEnd, canary_ends, debt_after
from banditflow.evaluation.rulings import Ruling
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.comparer import Comparer
from banditflow.jobs.evaluate.evidence import read_evidence, with_earlier
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Evidence, Judgement
from banditflow.messages.message import Message
from banditflow.store.ledger.records import Canary, Serving
from banditflow.store.rows import Rows
from banditflow.times import Span, to_ms


def review(comparer: Comparer) -> tuple[Serving, Judgement | None, Ruling | None]:
    """Return what to serve once the canary is judged, its judgement, and the ruling on it."""
    inputs = comparer.inputs
    serving, canary, gate = inputs.serving, inputs.serving.canary, inputs.gate
    if not canary or not (gate.enabled or inputs.canary_barred):
        return serving, None, None
    ruling = partial(Ruling, model_id=canary.model_id)
    ended = serving.model_copy(update={"canary": None})
    if inputs.canary_barred or inputs.unmeasured:
        messages = [inputs.canary_barred] if inputs.canary_barred else inputs.unmeasured_messages
        return ended, None, ruling(action="end_canary", messages=messages)
    if isinstance(served := _evidence(comparer, canary), Message):
        return serving, None, ruling(action="keep_canary", share=canary.share, messages=[served])

    evidence, slates = served
    stage, stages = canary.stage + 1, gate.canary or (canary.share,)
    errors = OVERTIME_ERRORS if stage > len(stages) else STANDARD_ERRORS
    judgement = comparer.judge(
        evidence, inputs.canary_history, canary.model_id, serving, inputs.guardrails, errors
    )
    if judgement.verdict == "promote":
        promoted = serving.promoted(canary.model_id, debt_after(serving.debt, judgement.comparison))
        return promoted, judgement, ruling(action="promote_canary", messages=judgement.messages())
    if end := _why_it_ends(inputs, judgement, stage, slates=slates):
        messages = judgement.messages(Message.of(f"canary_{end}"))
        return ended, judgement, ruling(action="end_canary", canary_end=end, messages=messages)
    share = stages[min(stage, len(stages) - 1)]
    widened = canary.model_copy(
        update={"stage": stage, "share": share, "stage_revision": serving.revision + 1}
    )
    action = "keep_canary" if share == canary.share else "move_canary"
    continued = serving.model_copy(update={"canary": widened})
    return continued, judgement, ruling(action=action, share=share, messages=judgement.messages())


def _evidence(comparer: Comparer, canary: Canary) -> tuple[Evidence, bool] | Message:
    """Return the rows served under the canary and whether any is a slate; or why it cannot be judged yet."""
    inputs, parts, history = comparer.inputs, comparer.inputs.canary_evidence, comparer.inputs.canary_history
    rows, cause = read_evidence(comparer.read, parts, history, inputs.serving.live)
    if not rows or not _stage_is_over(rows, canary, inputs.newest_window):
        return cause or Message.of("canary_needs_window")
    rows = rows.where(rows.numbers("revision") >= canary.first_revision)
    pair = canary.model_id, inputs.serving.live
    evidence = with_earlier(comparer.read, rows, parts, inputs.canary_earlier, history, pair)
    return (evidence, bool(rows.are_slates.any())) if evidence else Message.of("canary_needs_slates")


def _why_it_ends(inputs: GateInputs, judgement: Judgement, stage: int, *, slates: bool) -> CanaryEnd | None:
    stages_left = stage < len(inputs.gate.canary)
    if judgement.is_broken or (judgement.is_suspect and not stages_left):
        return "guardrail"
    doubted = inputs.canary_basis in REFITS
    end = canary_ends(judgement.comparison, stages_left=stages_left, slates=slates, doubted=doubted)
    return end or (None if inputs.gate.canary else "no_stages")


def _stage_is_over(rows: Rows, canary: Canary, newest_window: Span) -> bool:
    """Return whether most of the newest window was served under this stage, by the logs."""
    newest = rows.numbers("revision")[rows.numbers("time_ms") >= to_ms(newest_window.start)]
    return bool(2 * np.count_nonzero(newest >= canary.stage_revision) > len(newest))
