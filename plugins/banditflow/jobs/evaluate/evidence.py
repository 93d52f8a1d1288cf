"""Read the rows on which one model is judged against another."""

from collections.abc import Callable
from functools import partial

from pydantic import BaseModel

from banditflow.evaluation import messages
from banditflow.evaluation.guardrails import Level
from banditflow.evaluation.outliers import Range
from banditflow.jobs.evaluate.judgement import Evidence
from banditflow.jobs.evaluate.slates import comparable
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
    levels: dict[str, Level] = {}  # of each guardrail's metric, in the windows of the evidence
    # Up to when each model has learned windows whole. Left out while empty, so that specs keep their ids.
    learned_until: tuple[Instant, ...] = ()


def read_evidence(
    read: Read,
    parts: tuple[RowRange, ...],
    lessons: TrainingHistory,
    rival: str | None,
    limit: int = MAX_EVIDENCE_ROWS,
) -> tuple[Rows | None, str | None]:
    """Rows with a true probability and a known choice of the rival's; or what all of them lack."""
    if not parts:
        return None, None
    rows = read(parts, limit, without=lessons.twins, without_units=lessons.units)
    if not rows and rows.of_learned_units:
        return None, messages.ALL_UNITS_LEARNED
    if not rows:
        return None, messages.ALL_REPEATED if rows.repeated else None
    if not (rows := rows.having("action_prob")):
        return None, messages.NO_PROBABILITIES
    if rival == BASELINE and not (rows := rows.having("baseline_action")):
        return None, messages.NO_BASELINE_ACTION
    if lessons.units and _draws(rows) < MIN_UNITS:
        return None, messages.few_units(MIN_UNITS)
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
    lessons: TrainingHistory,
    pair: tuple[str, str | None],
) -> Evidence | None:
    """The rows that say something of this pair of models, with those of the windows before."""
    if not (kept := comparable(rows, *pair)):
        return None
    read = partial(read, share=EARLIER_SHARE)
    before = read_evidence(read, earlier, TrainingHistory(), pair[1], MAX_EARLIER_ROWS)[0]
    windows = {part.span for part in (*earlier, *parts) if part.dataset == LOGS}
    oldest_first = sorted(windows, key=lambda span: span.start)
    return Evidence(kept, before and comparable(before, *pair), oldest_first, lessons.learned_until)
