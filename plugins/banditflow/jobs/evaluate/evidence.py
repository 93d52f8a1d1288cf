"""Read the rows on which one model is judged against another."""

from collections.abc import Callable
from functools import partial

from pydantic import BaseModel

from banditflow.evaluation.guardrails import MetricLevel
from banditflow.evaluation.outliers import Range
from banditflow.jobs.evaluate.judgement import Evidence
from banditflow.jobs.evaluate.slates import comparable
from banditflow.messages.message import Message
from banditflow.store.ledger.records import BASELINE, LOGS
from banditflow.store.rows import RowRange, Rows
from banditflow.store.units import LearnedUnits
from banditflow.times import Instant

MAX_EVIDENCE_ROWS, MAX_EARLIER_ROWS = 1_000_000, 200_000
ACTION_BYTES = 64  # in the matrices of a comparison, for each action on a row's menu
EARLIER_SHARE = 0.1  # of the memory
MIN_UNITS = 20  # that keep one action. Fewer say too little of how much units differ.
Read = Callable[..., Rows]


class TrainingHistory(BaseModel):
    """What one comparison needs beyond its rows: mostly, what its models have learned."""

    taught_range: Range | None = None
    twins: tuple[RowRange, ...] = ()  # rows of other data sets, which may be copies of the evidence
    units: LearnedUnits | None = None
    levels: dict[str, MetricLevel] = {}  # of each guardrail's metric, in the windows of the evidence
    learned_until: tuple[Instant, ...] = ()  # up to when each model has learned windows whole


def read_evidence(
    read: Read,
    parts: tuple[RowRange, ...],
    history: TrainingHistory,
    rival: str | None,
    limit: int = MAX_EVIDENCE_ROWS,
) -> tuple[Rows | None, Message | None]:
    """Return the rows on which a model can be judged; or None, with the cause if it is known."""
    if not parts:
        return None, None
    rows = read(parts, limit, without=history.twins, without_units=history.units)
    if not rows and rows.of_learned_units:
        return None, Message.of("all_units_learned")
    if not rows:
        return None, Message.of("all_repeated") if rows.repeated else None
    if not (rows := rows.having("action_prob")):
        return None, Message.of("no_probabilities")
    if rival == BASELINE and not (rows := rows.having("baseline_action")):
        return None, Message.of("no_baseline_action")
    if history.units and _draws(rows) < MIN_UNITS:
        return None, Message.of("few_units", least=MIN_UNITS)
    return rows, None


def _draws(rows: Rows) -> int:
    """Count the actions that were drawn, where a unit keeps one."""
    units = rows.table["unit_id"]
    return len(units.drop_null().unique()) + int(units.null_count)


def with_earlier(
    read: Read,
    rows: Rows,
    parts: tuple[RowRange, ...],
    earlier: tuple[RowRange, ...],
    history: TrainingHistory,
    pair: tuple[str, str | None],
) -> Evidence | None:
    """Return the rows that say something of this pair of models, with those of the windows before."""
    if not (useful := comparable(rows, *pair)):
        return None
    read = partial(read, share=EARLIER_SHARE)
    before = read_evidence(read, earlier, TrainingHistory(), pair[1], MAX_EARLIER_ROWS)[0]
    windows = {part.span for part in (*earlier, *parts) if part.dataset == LOGS}
    oldest_first = sorted(windows, key=lambda span: span.start)
    return Evidence(useful, before and comparable(before, *pair), oldest_first, history.learned_until)
