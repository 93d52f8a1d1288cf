"""Measure the lift, from the stored sums as far as they go."""

import logging

from pydantic import BaseModel

from banditflow.errors import ConfigError, DataError
from banditflow.monitoring.lift.accumulate import (
    Accumulator,
    CumulativeSums,
    against_of,
    settings_key,
    windows_in,
)
from banditflow.monitoring.lift.result import Lift, lift_of
from banditflow.monitoring.lift.stored import FOLDER, StoredSums
from banditflow.storage.caches import read_cache
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, Span, to_ms

log = logging.getLogger(__name__)


class _Latest(BaseModel):
    """The lift as the last run left it."""

    key: str
    lift: Lift


def lift_so_far(store: Store, state: State) -> Lift:
    """Return the lift since the experiment began. If a run has stored it, this reads one file."""
    return _latest(store, state) or _all_time_lift(store, state, save=False)


def update_lift(store: Store) -> None:
    """Add the windows that are new to the stored sums, and delete what erasure or retention has outdated."""
    if (state := store.ledger.state()).timeline and not _latest(store, state):
        try:
            latest = _Latest(key=_key(store, state), lift=_all_time_lift(store, state, save=True))
        except DataError as error:  # `status` and the page show it too, and the run has other work
            log.warning("The lift cannot be brought up to date: %s", error)
        else:
            _latest_file(store).replace(latest.model_dump_json().encode(), under=store.root)


def measure_lift(store: Store, by: str | None = None, span: Span = ALL_TIME) -> Lift:
    """Return the lift in a span of time, and for each value of the feature `by`. Either reads the rows."""
    state = store.ledger.state()
    if not by and span == ALL_TIME:
        return lift_so_far(store, state)
    state = _untrimmed(store, state)
    windows, left_out = windows_in(store.experiment, state, span)
    cumulative, units = CumulativeSums(), None
    if pruned := [window for window in windows if window.is_pruned]:  # only the store knows their units
        before, units, _ = StoredSums(store, state, pruned).resume()
        cumulative = CumulativeSums(share=before.share, known_share=before.known_share)
    accumulator = Accumulator(store, cumulative, units, span=span, by=by)
    for window in windows:
        accumulator.add(window)
    if by and list(cumulative.segments) == ["null"]:
        raise ConfigError(f"No decision has the feature {by!r}. Check its spelling; a nested one is a.b.")
    return lift_of(against_of(store.experiment), cumulative, left_out, by)


def _all_time_lift(store: Store, state: State, *, save: bool) -> Lift:
    state = _untrimmed(store, state)
    windows, left_out = windows_in(store.experiment, state, ALL_TIME)
    stored = StoredSums(store, state, windows)
    cumulative, units, remaining = stored.resume()
    accumulator = Accumulator(store, cumulative, units)
    try:
        for window in remaining:
            accumulator.add(window)
            if save:
                stored.save(window, cumulative)
    finally:  # erasure and retention must not wait for a damaged join
        if save:
            stored.save_units(accumulator)
            stored.delete_unneeded()
    return lift_of(against_of(store.experiment), cumulative, left_out)


def _untrimmed(store: Store, state: State) -> State:
    return state if state.trimmed_before == EPOCH else store.ledger.whole_state()


def _latest(store: Store, state: State) -> Lift | None:
    latest = read_cache(_latest_file(store), _Latest.model_validate_json) if state.timeline else None
    return latest.lift if latest and latest.key == _key(store, state) else None


def _latest_file(store: Store) -> Location:
    return store.root / FOLDER / "latest" / "lift.json"


def _key(store: Store, state: State) -> str:
    """Return a hash of all that the lift depends on, from the recent state alone."""
    return digest(
        [
            settings_key(store.experiment),
            store.experiment.holdout_share,
            [
                (to_ms(segment.start), segment.join.id, segment.join.failed_checks)
                for segment in state.timeline
            ],
            state.trimmed_since,
            [(to_ms(span.start), to_ms(span.end)) for span in state.excluded],
            [erasure.as_of for erasure in state.erasures.values()],
            to_ms(state.pruned_before),
        ]
    )
