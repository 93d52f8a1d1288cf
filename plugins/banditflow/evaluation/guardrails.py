"""Check what a candidate does to a guardrail's metric, with the same bound as for the reward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from banditflow.config.monitor import Guardrail
from banditflow.evaluation.gate import compare_blocks
from banditflow.evaluation.scores import Block
from banditflow.features.arrays import Floats
from banditflow.messages.message import Message

Unmeasured = Literal["not_joined", "late", "misnamed", "stopped", "never_seen"]
SUSPECT_ERRORS, BROKEN_ERRORS = 1, 3  # standard errors of a level that are put down to chance


class MetricLevel(BaseModel):
    """A metric's mean under what was served in the windows of the evidence, beside its fixed reference."""

    mean: float
    reference: float
    error: float  # of their difference


class GuardrailResult(BaseModel):
    """Whether a candidate keeps to one guardrail."""

    broken: bool  # the whole interval is beyond a limit
    suspect: bool  # the estimate is beyond a limit, or there is no estimate
    messages: tuple[Message, ...] = ()
    limits: Guardrail | None = None  # the part of the limits that the rival has not used


def not_measured(name: str, cause: Unmeasured) -> Message:
    """Return the message for a guardrail whose metric does not arrive."""
    return Message.of(f"unmeasured_{cause}", metric=name)


def check_guardrail(
    name: str,
    limits: Guardrail,
    blocks: Sequence[Block],
    values: Sequence[Floats],
    level: MetricLevel | None = None,
) -> GuardrailResult:
    """Hold the candidate to the limits against its rival, and against the reference in `level`.

    `values` has the metric for each block's rows, and NaN where it was not joined.
    """
    known = np.concatenate(values)
    known = known[~np.isnan(known)]
    if not len(known):
        return GuardrailResult(broken=False, suspect=True, messages=[not_measured(name, "not_joined")])
    measured = [
        replace(
            block,
            logged=replace(
                block.logged, reward=metric, predicted=np.full_like(block.candidate, known.mean())
            ),
        ).where(~np.isnan(metric))
        for block, metric in zip(blocks, values, strict=True)
        if not np.isnan(metric).all()
    ]
    change = compare_blocks(measured, reward_range=(0, 0), allowance=0)
    level = level and _under_rival(level, measured)
    remaining = _remaining_limits(limits, level, SUSPECT_ERRORS)
    broken = _remaining_limits(limits, level, BROKEN_ERRORS).exceeded(change.low, change.high)
    suspect = remaining.exceeded(change.difference, change.difference)
    conclusion = Message.of("within_limit")
    if broken or suspect:
        conclusion = Message.of("surely_beyond" if broken else "perhaps_beyond", limit=broken or suspect)
    figures = change.model_dump(include={"difference", "low", "high"})
    messages = [Message.of("metric_change", metric=name, conclusion=conclusion, **figures)]
    if not known.any():
        messages = [Message.of("metric_absent", metric=name)]
    if level and remaining != limits:
        messages.append(Message.of("limit_used", mean=level.mean, reference=level.reference))
    return GuardrailResult(broken=bool(broken), suspect=bool(suspect), messages=messages, limits=remaining)


def _under_rival(level: MetricLevel, blocks: Sequence[Block]) -> MetricLevel:
    """Shift the level to the rival's, which differs if a canary or an older model also served."""
    counts = np.concatenate([block.counts for block in blocks])
    weights = counts * np.concatenate([np.minimum(block.live_weight, block.cap) for block in blocks])
    values = np.concatenate([block.logged.reward for block in blocks])
    shift = weights @ values / weights.sum() - np.average(values, weights=counts) if weights.any() else 0
    return level.model_copy(update={"mean": level.mean + float(shift)})


def _remaining_limits(limits: Guardrail, level: MetricLevel | None, errors: float) -> Guardrail:
    """Return the limits less what the rival has used. They stay at least 0, so an equal model can pass."""
    if not level or not level.mean:
        return limits

    def remaining(limit: float | None, sign: int) -> float | None:
        used = sign * (level.mean - level.reference) - errors * level.error
        if limit is None or used <= 0:
            return limit
        return float(np.clip((limit * abs(level.reference) - used) / abs(level.mean), 0, limit))

    return Guardrail(
        max_increase=remaining(limits.max_increase, 1), max_decrease=remaining(limits.max_decrease, -1)
    )
