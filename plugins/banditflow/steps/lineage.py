"""Work out which rows, units and rewards a model has learned, so that later steps can leave them out."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import pairwise

import pyarrow as pa

from banditflow.jobs.train.spec import TrainResult
from banditflow.store.duplicates import VISIT_COLUMNS, LearnedUnits, assigned_by_unit
from banditflow.store.ledger.records import ELSEWHERE, LOGS, Learned, Model
from banditflow.store.ledger.state import State
from banditflow.store.reading import HAS_UNIT, scan_table
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, Span

_MAX_TIME_ROUNDING = timedelta(days=1)  # a copy of a decision may have only its date
# How much is read to tell whether each unit keeps one action.
SAMPLED_WINDOWS = 8
SAMPLED_ROWS_PER_WINDOW = 100_000
SAMPLED_ROWS_PER_IMPORT = 500_000


def learned_reward_range(store: Store, model: Model) -> tuple[float, float]:
    """Return the lowest and highest reward that the model learned, including those it inherited."""
    result = TrainResult.model_validate(store.outputs.get(model.id).result)
    return result.taught_range or model.reward_range


def row_ranges_of(store: Store, state: State, spans: Iterable[Learned]) -> list[RowRange]:
    """Return the ranges of stored rows that these learned spans stand for."""
    ranges = []
    for span in spans:
        if span.dataset == LOGS:
            if span.start < state.trimmed_before:
                state = store.ledger.whole_state()
            segments = (
                segment.within(span.start, span.end)
                for segment in state.segments(span)
                if segment.join.rows and segment.join.end > state.pruned_before
            )
            ranges += [source_of(segment).row_range(span.split) for segment in segments]
        elif span.dataset != ELSEWHERE:
            name = span.dataset
            ranges.append(
                RowRange(output=name, dataset=name, start=span.start, end=span.end, up_to=span.split)
            )
    return ranges


def possible_duplicates(
    store: Store, state: State, ranges: Sequence[RowRange], learned: Sequence[Learned]
) -> list[RowRange]:
    """Return the learned rows of other data sets that may be copies of decisions in `ranges`."""
    near: list[Learned] = []
    for span in merge_spans(learned):
        for row_range in ranges:
            if row_range.dataset == span.dataset:
                continue
            if EPOCH in (row_range.start, span.start):  # one of them has no times
                searched = ALL_TIME
            else:
                searched = Span(
                    start=row_range.start - _MAX_TIME_ROUNDING, end=row_range.end + _MAX_TIME_ROUNDING
                )
            if span.overlaps(searched):
                near.append(span.within(searched.start, searched.end))
    return row_ranges_of(store, state, merge_spans(near))


def learned_units(
    store: Store, state: State, ranges: Sequence[RowRange], learned: Sequence[Learned]
) -> LearnedUnits | None:
    """Return the learned rows whose units must be left out of `ranges`, if units there keep one action."""
    visits: dict[RowRange, pa.Table] = {}

    def read_visits(to_read: Sequence[RowRange]) -> None:
        """Add to `visits` the newest windows and all imports among `to_read`, on both sides of the split."""
        whole = dict.fromkeys(row_range.unsplit() for row_range in to_read)
        windows = sorted(
            (row_range for row_range in whole if row_range.dataset == LOGS),
            key=lambda row_range: row_range.end,
        )
        imports = [row_range for row_range in whole if row_range.dataset != LOGS]
        for row_range in (*windows[-SAMPLED_WINDOWS:], *imports):
            if row_range not in visits:
                limit = SAMPLED_ROWS_PER_WINDOW if row_range.dataset == LOGS else SAMPLED_ROWS_PER_IMPORT
                visits[row_range] = scan_table(store, row_range, VISIT_COLUMNS, HAS_UNIT, max_rows=limit)

    read_visits(ranges)
    if not any(map(len, visits.values())):
        return None
    learned_ranges = row_ranges_of(store, state, merge_spans(learned))
    read_visits(learned_ranges)
    tables = {
        dataset: pa.concat_tables(
            [table for row_range, table in visits.items() if row_range.dataset == dataset],
            promote_options="permissive",
        )
        for dataset in sorted({row_range.dataset for row_range in visits})
    }
    datasets = assigned_by_unit(tables) & {row_range.dataset for row_range in ranges}
    return LearnedUnits(datasets=sorted(datasets), parts=learned_ranges) if datasets else None


def unlearned(row_range: RowRange, learned: Iterable[Learned]) -> Iterator[RowRange]:
    """Yield the ranges of `row_range` that none of `learned` covers."""
    overlapping = [span for span in learned if span.overlaps(row_range)]
    edges = {
        row_range.start,
        row_range.end,
        *(edge for span in overlapping for edge in (span.start, span.end)),
    }
    for start, end in pairwise(sorted(edge for edge in edges if row_range.start <= edge <= row_range.end)):
        above = max(
            [row_range.above, *(span.split for span in overlapping if span.start <= start < span.end)]
        )
        if above < row_range.up_to:
            yield row_range.model_copy(update={"start": start, "end": end, "above": above})


def merge_spans(spans: Sequence[Learned]) -> tuple[Learned, ...]:
    """Merge spans into the fewest that cover the same rows, so that a long history stays short."""
    merged: list[Learned] = []
    for dataset in sorted({span.dataset for span in spans}):
        upcoming = sorted(
            (span for span in spans if span.dataset == dataset), key=lambda span: span.start, reverse=True
        )
        # Sweep from edge to edge. Each stretch gets the highest split of the spans that cover it.
        open_spans: list[Learned] = []
        for start, end in pairwise(sorted({edge for span in upcoming for edge in (span.start, span.end)})):
            while upcoming and upcoming[-1].start <= start:
                open_spans.append(upcoming.pop())
            open_spans = [span for span in open_spans if span.end > start]
            if not open_spans:
                continue
            split = max(span.split for span in open_spans)
            if merged and (merged[-1].dataset, merged[-1].end, merged[-1].split) == (dataset, start, split):
                start = merged.pop().start
            merged.append(Learned(dataset=dataset, start=start, end=end, split=split))
    return tuple(merged)


def learned_by(models: Sequence[Model]) -> list[Learned]:
    """Return the rows that trained or chose these models, in any data set, since data sets can overlap."""
    return [span for model in models for span in (*model.learned, *model.chosen_on)]
