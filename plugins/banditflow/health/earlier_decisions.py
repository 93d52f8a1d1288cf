"""Look for a reward's decision in earlier windows, since a join reads only the decisions near its window."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta

import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.jobs.join.amounts import Amount
from banditflow.jobs.join.spec import JoinSpec
from banditflow.store.ledger.state import Segment, State
from banditflow.store.reading import scan
from banditflow.store.rows import RowRange
from banditflow.store.slates import item_of
from banditflow.store.store import Store
from banditflow.times import MILLISECOND, Span, to_ms

HOW_FAR = timedelta(days=7)  # beyond the wait
MAX_ROWS = 5_000_000
NEGLIGIBLE = 0.05  # of what was used. So little is not worth the search.
_UNEXPLAINED = ("rewards_unmatched", "rewards_unprompted")
_Shown = list[tuple[int, list[str]]]  # the time and the items of each decision


def traced(store: Store, state: State, spec: JoinSpec, amounts: Sequence[Amount]) -> list[Amount]:
    """Return the amounts, with what earlier windows tell about rewards that have no decision.

    One whose decision lies more than the wait back becomes late. One stays `rewards_unmatched` only if no
    decision within its wait has its id. The others are left out: an earlier window uses them, or may.
    """
    settled = [amount for amount in amounts if amount.fate not in _UNEXPLAINED]
    samples = _worth_a_search([amount for amount in amounts if amount.time_ms is not None], settled, spec)
    if not samples:
        return settled
    decisions, searched_from = _search(store, state, spec, samples)
    for sample in samples:
        time, by_unit = sample.time_ms or 0, sample.unit_id is not None
        delays = [
            time - decided
            for decided, items in decisions.get(_key(sample), ())
            if not (by_unit and sample.action) or sample.action in items
        ]
        if delays and min(delays) > spec.wait_ms:
            fate = "rewards_late" if sample.metric is None else "metrics_late"
            settled.append(sample._replace(fate=fate, delay_ms=min(delays), in_window=True))
        elif not (delays or by_unit) and time - spec.wait_ms >= searched_from and _is_past(sample, spec):
            settled.append(sample)
    return settled


def _worth_a_search(samples: Sequence[Amount], settled: Sequence[Amount], spec: JoinSpec) -> list[Amount]:
    def size(amounts: Sequence[Amount], metric: str | None) -> float:
        return sum(amount.size for amount in amounts if amount.metric == metric)

    used = [amount for amount in settled if amount.fate in ("rewards_used", "metrics_used")]
    wanted = [name for name in (None, *spec.metrics) if size(samples, name) > NEGLIGIBLE * size(used, name)]
    return [sample for sample in samples if sample.metric in wanted]


def _is_past(sample: Amount, spec: JoinSpec) -> bool:
    """Return whether the join has read every decision that a reward with only a date may be for."""
    return (sample.last_ms or 0) < to_ms(spec.reach.end)


def _key(sample: Amount) -> tuple[str, str]:
    return ("event_id", sample.event_id or "") if sample.unit_id is None else ("unit_id", sample.unit_id)


def _search(
    store: Store, state: State, spec: JoinSpec, samples: Sequence[Amount]
) -> tuple[dict[tuple[str, str], _Shown], int]:
    """Return the decisions that have these ids, and the time from which none can have been missed."""
    ids: dict[str, list[str]] = defaultdict(list)
    for column, name in set(map(_key, samples)):
        ids[column].append(name)
    decisions: dict[tuple[str, str], _Shown] = defaultdict(list)
    searched_from, rows = spec.window.start, 0
    earlier = Span(start=searched_from - HOW_FAR - spec.wait_ms * MILLISECOND, end=searched_from)
    for segment in reversed(state.segments(earlier)):
        if (rows := rows + segment.join.rows) > MAX_ROWS or segment.join.end <= state.pruned_before:
            break
        try:
            for key, time, items in _matches(store, segment, ids) if segment.join.rows else ():
                decisions[key].append((time, items))
        except DataError:
            break  # training reports a damaged join, and this window is not at fault
        if segment.end >= searched_from:
            searched_from = segment.start
    return decisions, to_ms(min(searched_from, spec.reach.start))


def _matches(
    store: Store, segment: Segment, ids: dict[str, list[str]]
) -> Iterator[tuple[tuple[str, str], int, list[str]]]:
    """Yield the id, time and items of each of a join's decisions that has one of these ids."""
    part = RowRange(output=segment.join.id, start=segment.join.start, end=segment.join.end)
    for batch in scan(store, [part], [*ids, "time_ms", "action", "slate"], with_holdout=True):
        for column, names in ids.items():
            for row in batch.filter(pc.field(column).isin(names)).to_pylist():
                places = from_json(row["slate"]) if row.get("slate") else ()
                yield (column, row[column]), row["time_ms"], [row["action"], *map(item_of, places)]
