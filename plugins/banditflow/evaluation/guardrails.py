"""What a candidate does to a metric other than the reward, by the reward's bound."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from banditflow.config.monitor import Guardrail
from banditflow.evaluation.estimators import Floats
from banditflow.evaluation.gate import compare_blocks
from banditflow.evaluation.scores import Block

Unmeasured = Literal["not_joined", "late", "misnamed", "stopped", "never_seen"]
SUSPECT_ERRORS, BROKEN_ERRORS = 1, 3  # standard errors of a level that are put down to chance
_REMEDIES: dict[Unmeasured, str] = {
    "not_joined": "No row has been joined with the guardrail {name} yet. Wait for the next window.",
    "late": "The guardrail {name} is not measured, as most metrics come too late. Raise rewards.wait.",
    "misnamed": "The guardrail {name} gets no lines, while some come with a metric that no guardrail names. "
    "Give the guardrail the name that the application sends.",
    "stopped": "The guardrail {name} has stopped getting lines. Mend their feed, or remove the guardrail.",
    "never_seen": "The guardrail {name} has never had a line. Send reward lines with that metric within "
    "rewards.wait, or remove the guardrail.",
}


class Level(BaseModel):
    """A metric's mean under what was served in the windows of the evidence, beside its fixed reference."""

    mean: float
    reference: float
    error: float  # of their difference


class Guarded(BaseModel):
    broken: bool  # surely
    suspect: bool  # by the estimate, or for want of one
    sentence: str
    limits: Guardrail | None = None  # what the reference leaves of them


def not_measured(name: str, why: Unmeasured) -> str:
    return _REMEDIES[why].format(name=name)


def guard(
    name: str,
    limits: Guardrail,
    blocks: Sequence[Block],
    values: Sequence[Floats],
    level: Level | None = None,
) -> Guarded:
    """Hold the candidate to the limits against its rival, and against the reference in `level`.

    `values` has the metric for each block's rows, and NaN where it was not joined.
    """
    known = np.concatenate(values)
    if not len(known := known[~np.isnan(known)]):
        return Guarded(broken=False, suspect=True, sentence=not_measured(name, "not_joined"))
    measured = [
        replace(
            block,
            logged=replace(block.logged, reward=own, predicted=np.full_like(block.candidate, known.mean())),
        ).where(~np.isnan(own))
        for block, own in zip(blocks, values, strict=True)
        if not np.isnan(own).all()
    ]
    change = compare_blocks(measured, reward_range=(0, 0), allowance=0)
    level = level and _under_rival(level, measured)
    left = _left_of(limits, level, SUSPECT_ERRORS)
    broken = _left_of(limits, level, BROKEN_ERRORS).exceeded(change.low, change.high)
    suspect = left.exceeded(change.difference, change.difference)
    doubt = f"perhaps beyond {suspect}" if suspect else "probably within its limit"
    standing = f"surely beyond {broken}" if broken else doubt
    between = f"between {change.low:+z.1%} and {change.high:+z.1%}"
    sentence = (
        f"It changes {name} by {change.difference:+z.1%} ({between}), {standing}."
        if known.any()
        else f"None of these decisions has any {name}."
    )
    if level and left != limits:
        sentence += (
            f" Its rival has used part or all of the limit, with {level.mean:.3g} a decision "
            f"against the reference's {level.reference:.3g}."
        )
    return Guarded(broken=bool(broken), suspect=bool(suspect), sentence=sentence, limits=left)


def _under_rival(level: Level, blocks: Sequence[Block]) -> Level:
    """The rival is not all that was served if there was a canary, or if it has only just gone live."""
    weights = np.concatenate([np.minimum(block.live_weight, block.cap) for block in blocks])
    values = np.concatenate([block.logged.reward for block in blocks])
    shift = weights @ values / weights.sum() - values.mean() if weights.any() else 0
    return level.model_copy(update={"mean": level.mean + float(shift)})


def _left_of(limits: Guardrail, level: Level | None, errors: float) -> Guardrail:
    """The limits less what the rival has used. Never below 0, so a model that does no worse can pass."""
    if not level or not level.mean:
        return limits

    def left(limit: float | None, sign: int) -> float | None:
        used = sign * (level.mean - level.reference) - errors * level.error
        if limit is None or used <= 0:
            return limit
        return float(np.clip((limit * abs(level.reference) - used) / abs(level.mean), 0, limit))

    return Guardrail(max_increase=left(limits.max_increase, 1), max_decrease=left(limits.max_decrease, -1))
