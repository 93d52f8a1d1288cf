"""Add up an experiment's windows for the lift, oldest first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, DataError
from banditflow.monitoring.lift import holdout, uniform
from banditflow.monitoring.lift.holdout import KNOWN_UNITS, HoldoutShare, KnownUnits, ShareCheck, WindowUnits
from banditflow.monitoring.lift.sums import Sums, Terms
from banditflow.monitoring.lift.window_rows import WindowRows, read_window
from banditflow.monitoring.parts import KnownParts
from banditflow.storage.digests import digest
from banditflow.store.ledger.state import Segment, State
from banditflow.store.reading import HAS_UNIT
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span, to_ms

VERSION = 1  # renumber when the sums change their meaning
MAX_SEGMENTS = 200
Against = Literal["holdout", "uniform"]
LeftOutReason = Literal["held_back", "excluded", "open_parts", "pruned", "wrong_share", "no_holdout"]


@dataclass(frozen=True)
class LiftWindow:
    """A range of one join, and whether it counts towards the lift."""

    row_range: RowRange
    rows: int
    holdout: float  # the share in the experiment's file when it was joined
    is_counted: bool  # if not, it only tells which units have come
    is_pruned: bool
    key: str  # a hash of all that the sums up to here depend on


class CumulativeSums(BaseModel):
    """The sums of all windows so far."""

    sums: Sums = Sums()
    segments: dict[str, Sums] = Field(default_factory=dict)
    span: Span | None = None
    windows: int = 0
    left_out: Counter[LeftOutReason] = Field(default_factory=Counter)  # windows
    without_unit: int = 0  # decisions, which a holdout cannot hold
    check: ShareCheck = ShareCheck()
    share: HoldoutShare | None = None  # of the newest window
    known_share: float = 1  # see KnownUnits.share


def against_of(experiment: Experiment) -> Against:
    """Return what the experiment is compared with."""
    return "holdout" if experiment.holdout_share else "uniform"


def settings_key(experiment: Experiment) -> str:
    """Return a hash of the settings that change every window's sums."""
    limits = experiment.max_share if against_of(experiment) == "uniform" else None
    return digest([VERSION, against_of(experiment), experiment.rewards.weights, limits])


def windows_in(
    experiment: Experiment, state: State, span: Span
) -> tuple[list[LiftWindow], Counter[LeftOutReason]]:
    """Return the windows up to the span's end, and count those in the span that cannot be used.

    With a holdout, those are returned too: a unit that came in one is no longer new.
    """
    known, key = KnownParts(experiment, state), settings_key(experiment)
    windows, left_out = list[LiftWindow](), Counter[LeftOutReason]()
    for piece, reason in _stretches(state, span.end, known):
        join, is_counted = piece.join, reason is None
        if reason:
            left_out[reason] += piece.overlaps(span)
            if against_of(experiment) == "uniform":
                continue
        share = experiment.holdout_share if join.holdout_share is None else join.holdout_share
        weights = experiment.rewards.weights if is_counted else {}
        of_parts = [join.metrics[name] for name in weights] if is_counted else None
        key = digest([key, to_ms(piece.start), to_ms(piece.end), join.rows_digest, of_parts, share])
        row_range = source_of(piece).row_range().with_weights(weights)
        windows.append(
            LiftWindow(row_range, join.rows, share, is_counted, join.end <= state.pruned_before, key)
        )
    while windows and not (windows[-1].is_counted or windows[-1].is_pruned):  # such as those with open parts
        windows.pop()
    return windows, +left_out


def _stretches(
    state: State, end: datetime, known: KnownParts
) -> Iterator[tuple[Segment, LeftOutReason | None]]:
    """Yield the joined stretches of time up to `end`, each with the reason why it does not count."""
    for segment in state.segments(Span(start=ALL_TIME.start, end=end)):
        join, whole = segment.join, segment.within(segment.start, end)
        if join.rows and join.failed_checks:
            yield whole, "held_back"
        elif join.rows:
            kept = whole.without(state.excluded)
            for piece in sorted([*kept, *whole.without(kept)], key=lambda piece: piece.start):
                if piece not in kept:
                    yield piece, "excluded"
                else:
                    yield piece, None if known.is_complete(join.id) else "open_parts"


class Accumulator:
    """Adds up windows. Only decisions in `span` count, but earlier ones tell which units are new."""

    def __init__(
        self,
        store: Store,
        cumulative: CumulativeSums | None = None,
        units: pa.Table | None = None,
        *,
        span: Span = ALL_TIME,
        by: str | None = None,
    ) -> None:
        self._store, self._span, self._by, self.cumulative = store, span, by, cumulative or CumulativeSums()
        self.known = KnownUnits(
            KNOWN_UNITS.empty_table() if units is None else units, self.cumulative.known_share
        )

    def add(self, window: LiftWindow) -> None:
        """Add the window that follows those added so far."""
        if not window.is_counted:
            self._remember_units(window)
        elif window.is_pruned:
            self._leave_out(window, "pruned")
        elif against_of(self._store.experiment) == "holdout":
            self._add_against_holdout(window)
        elif window.row_range.overlaps(self._span):
            reduce = partial(uniform.with_weights, self._store.experiment)
            rows = self._read(window, more_columns=uniform.COLUMNS, reduce=reduce)
            self._count(window, rows, uniform.terms_of(rows))
        self.cumulative.known_share = self.known.share

    def _remember_units(self, window: LiftWindow) -> None:
        """Remember who came in a window that does not count, since its actions may bring them back."""
        if window.is_pruned:
            return
        try:
            all_rows = self._read(window)
        except DataError:  # a damaged join that was excluded: any unit may have come in it
            self.known.share = 0
            return
        rows = replace(all_rows, table=all_rows.table.filter(HAS_UNIT))
        has_begun = rows.numbers("holdout").any() or (self.cumulative.share and self.cumulative.share.value)
        if len(rows.table) and has_begun:
            self.known.share = min(self.known.share, rows.share)
            self.known.add(
                units := WindowUnits.of(rows), self.known.new_among(units), to_ms(window.row_range.end)
            )

    def _add_against_holdout(self, window: LiftWindow) -> None:
        cumulative, all_rows = self.cumulative, self._read(window)
        rows = replace(all_rows, table=all_rows.table.filter(HAS_UNIT))
        if window.row_range.overlaps(self._span):
            cumulative.without_unit += round((len(all_rows.table) - len(rows.table)) / rows.share)
        if not len(rows.table):
            return self._leave_out(window, "no_holdout") if len(all_rows.table) else None
        self.known.share = min(self.known.share, rows.share)
        is_new = self.known.new_among(units := WindowUnits.of(rows))
        name = self._store.experiment.name
        cumulative.share = share = holdout.share_in(name, units, is_new, window.holdout, cumulative.share)
        if share.fits and not share.value:
            return self._leave_out(window, "no_holdout")
        self.known.add(units, is_new, to_ms(window.row_range.end))
        if not share.fits:
            return self._leave_out(window, "wrong_share")
        if window.row_range.overlaps(self._span):
            cumulative.check = cumulative.check.plus(units.held[is_new], share.value)
            self._count(window, rows, holdout.terms_of(rows, units, is_new, share.value))
        return None

    def _read(self, window: LiftWindow, **options: Any) -> WindowRows:
        is_counted = window.is_counted and window.row_range.overlaps(self._span)
        by = self._by if is_counted else None
        return read_window(
            self._store, window.row_range, window.rows, by=by, with_features=is_counted, **options
        )

    def _leave_out(self, window: LiftWindow, reason: LeftOutReason) -> None:
        if window.row_range.overlaps(self._span):
            self.cumulative.left_out[reason] += 1

    def _count(self, window: LiftWindow, rows: WindowRows, terms: Terms) -> None:
        cumulative, counted = self.cumulative, window.row_range.within(self._span.start, self._span.end)
        wanted = np.flatnonzero(rows.numbers("time_ms") >= to_ms(self._span.start))
        cumulative.sums += Sums.of(terms if len(wanted) == len(rows.table) else terms.take(wanted))
        cumulative.span = Span(start=(cumulative.span or counted).start, end=counted.end)
        cumulative.windows += 1
        if self._by:
            segments = rows.table["segment"].take(wanted)
            values = segments.unique()
            if len({*cumulative.segments, *values.to_pylist()}) > MAX_SEGMENTS:
                raise ConfigError(
                    f"The feature {self._by!r} has over {MAX_SEGMENTS} values, which is too many to give "
                    "each a lift. Choose a feature with fewer, such as a region or a tier."
                )
            numbers = pc.index_in(segments, values).to_numpy()
            for number, value in enumerate(values.to_pylist()):
                sums = Sums.of(terms.take(wanted[numbers == number]))
                cumulative.segments[value] = cumulative.segments.get(value, Sums()) + sums
