"""Work out how the experiment's logs are read, from its settings and the zones of its earlier joins."""

from banditflow.config.logs import Dialect
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import Period, Zones, to_ms, wall_clock


def dialect_of(store: Store, state: State, *, afresh: bool = False) -> Dialect:
    """Return the dialect for the next join. `afresh` reads the whole past in today's zone."""
    experiment = store.experiment
    zones = _zones(state, experiment.timezone, afresh)
    return Dialect(experiment.logs.tables, zones, experiment.rewards.match == "unit_id")


def _zones(state: State, zone: str, afresh: bool) -> Zones:
    """A new zone holds from the last join's end: any earlier, it would move decisions between windows."""
    if afresh or not any(segment.join.matched for segment in state.timeline):
        return () if zone == "UTC" else (Period(0, zone),)
    last = state.timeline[-1]
    known = last.join.zones
    if (before := known[-1].zone if known else "UTC") == zone:
        return known
    return *known, Period(to_ms(wall_clock(last.end, before)), zone)
