"""Work out how the experiment's logs are read, from its settings and the zones of its earlier joins."""

from banditflow.config.features import FeatureConfig
from banditflow.config.logs import LogFormat
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import Period, Zones, to_ms, wall_clock


def log_format_of(store: Store, state: State, *, afresh: bool = False) -> LogFormat:
    """Return the format for the next join. `afresh` reads the whole past in today's zone."""
    experiment = store.experiment
    zones = _zones(state, experiment.timezone, afresh)
    ids, times = experiment.features.ids, experiment.features.times
    features = FeatureConfig(ids=ids, times=times) if ids or times else None
    return LogFormat(experiment.logs.tables, zones, experiment.rewards.match == "unit_id", features)


def _zones(state: State, zone: str, afresh: bool) -> Zones:
    """Return the logs' zones. A new one starts at the last join's end, so that no decision changes window."""
    if afresh or not any(segment.join.matched for segment in state.timeline):
        return () if zone == "UTC" else (Period(0, zone),)
    last = state.timeline[-1]
    periods = last.join.zones
    if (previous_zone := periods[-1].zone if periods else "UTC") == zone:
        return periods
    return *periods, Period(to_ms(wall_clock(last.end, previous_zone)), zone)
