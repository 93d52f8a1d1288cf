"""Arithmetic on what models have learned: ranges of time, each with a share of its rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from banditflow.store.ledger.records import Learned
from banditflow.store.rows import Part


def unlearned(part: Part, learned: Iterable[Learned]) -> Iterator[Part]:
    """The rows of `part` that none of `learned` covers."""
    touching = [span for span in learned if span.overlaps(part)]
    edges = {part.start, part.end, *(edge for span in touching for edge in (span.start, span.end))}
    for start, end in pairwise(sorted(edge for edge in edges if part.start <= edge <= part.end)):
        above = max([part.above, *(span.split for span in touching if span.start <= start < span.end)])
        if above < part.up_to:
            yield part.model_copy(update={"start": start, "end": end, "above": above})


def together(spans: Sequence[Learned]) -> tuple[Learned, ...]:
    """The same rows in the fewest spans, so that a long history stays short."""
    merged: list[Learned] = []
    for dataset in sorted({span.dataset for span in spans}):
        waiting = sorted(
            (span for span in spans if span.dataset == dataset), key=lambda span: span.start, reverse=True
        )
        open_spans: list[Learned] = []
        for start, end in pairwise(sorted({edge for span in waiting for edge in (span.start, span.end)})):
            while waiting and waiting[-1].start <= start:
                open_spans.append(waiting.pop())
            open_spans = [span for span in open_spans if span.end > start]
            if not open_spans:
                continue
            split = max(span.split for span in open_spans)
            if merged and (merged[-1].dataset, merged[-1].end, merged[-1].split) == (dataset, start, split):
                start = merged.pop().start
            merged.append(Learned(dataset=dataset, start=start, end=end, split=split))
    return tuple(merged)
