"""Notes on left-out rows as text, for callers that do not take messages."""

from banditflow.evaluation.rulings import left_out
from banditflow.messages import verdicts
from banditflow.messages.message import text_of

SPLIT_BY_UNIT = verdicts.SPLIT_BY_UNIT


def parts_of(sentence: str) -> tuple[str, str]:
    decision, _, evidence = sentence.partition(". ")
    return decision.removesuffix("."), evidence


def repeats(count: int) -> str:
    return text_of(left_out(repeated=count))


def of_learned_units(count: int) -> str:
    return text_of(left_out(of_learned_units=count))


def crowded(rows: int) -> str:
    return text_of(left_out(fit_in_memory=rows))
