"""A verdict as fields: what becomes of each model, and the messages that say why."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

from banditflow.evaluation.gate import CanaryEnd, Comparison
from banditflow.messages.message import Message, text_of

RulingAction = Literal[
    "promote", "promote_refit", "promote_unproved", "try", "reject", "wait", "hold", "pass_over", "keep",
    "promote_canary", "move_canary", "keep_canary", "end_canary", "go_back",
    "would_pass", "would_fail", "unproved",
]  # fmt: skip
_HEADLINES: dict[RulingAction, str] = {
    "promote": "promote {model}",
    "promote_refit": "promote {model} as a refit",
    "promote_unproved": "promote {model} unproved",
    "try": "try {model} on {share:.0%} of traffic",
    "reject": "reject {model}",
    "wait": "do not promote {model} yet",
    "hold": "do not promote {model}",
    "pass_over": "do not serve {model}",
    "keep": "keep {model}",
    "promote_canary": "promote the canary {model}",
    "move_canary": "move the canary {model} to {share:.0%}",
    "keep_canary": "keep the canary {model} on {share:.0%}",
    "end_canary": "end the canary {model}",
    "go_back": "go back to {model}",
    "would_pass": "{model} would pass",
    "would_fail": "{model} would be rejected",
    "unproved": "{model} is not proved",
}
_AGAINST_LOGS = ("would_pass", "would_fail", "unproved")  # their headlines open with an id
_IDLE = ("wait", "pass_over", "keep")  # left out of a headline that has another action


class Ruling(BaseModel):
    """What becomes of one model, and why. A verdict has one for the canary and one for the candidate."""

    model_config = ConfigDict(frozen=True)
    action: RulingAction
    model_id: str
    messages: tuple[Message, ...] = ()
    share: float | None = None  # of traffic, for a canary
    canary_end: CanaryEnd | None = None  # if the canary's comparison ends it


def headline_of(rulings: Sequence[Ruling]) -> str:
    """Write a verdict's actions in a few words, without a full stop."""
    shown = [ruling for ruling in rulings if ruling.action not in _IDLE] or rulings[:1]
    headline = ", then ".join(
        _HEADLINES[ruling.action].format(model=ruling.model_id, share=ruling.share) for ruling in shown
    )
    return headline if shown[0].action in _AGAINST_LOGS else headline[0].upper() + headline[1:]


def sentence_of(rulings: Sequence[Ruling]) -> str:
    """Write a verdict in full. Its evidence names a model only if the verdict is on two."""
    is_on_two = len({ruling.model_id for ruling in rulings}) > 1
    evidence = (
        text_of(ruling.messages, subject=ruling.model_id if is_on_two else "It") for ruling in rulings
    )
    return " ".join([f"{headline_of(rulings)}.", *evidence])


def describe(comparison: Comparison, rival: str | None, conclusion: Message | None = None) -> Message:
    """Return the message with a comparison's figures. By default it concludes from the verdict."""
    return Message.of(
        "comparison_without_estimate" if comparison.guessed else "comparison",
        rival=rival,
        conclusion=conclusion or _conclusion(comparison),
        **comparison.model_dump(include={"difference", "low", "high", "rows"}),
    )


def left_out(*, repeated: int = 0, of_learned_units: int = 0, fit_in_memory: int = 0) -> list[Message]:
    """Return a message for each of these counts of rows that is not 0."""
    counts = {"repeated_rows": repeated, "learned_unit_rows": of_learned_units, "memory_full": fit_in_memory}
    return [Message.of(code, rows=rows) for code, rows in counts.items() if rows]


def _conclusion(comparison: Comparison) -> Message:
    if comparison.verdict == "reject":
        return Message.of("surely_less")
    if comparison.verdict == "promote" and comparison.low > 0:
        return Message.of("surely_more")
    if comparison.verdict == "promote":
        return Message.of("within_allowance", allowance=comparison.allowance)
    code = "needs_canary_events" if comparison.needs_canary else "needs_events"
    return Message.of(code, events=comparison.more_events)
