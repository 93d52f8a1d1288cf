"""Send one alert when a finding opens, and one when it clears. Each is recorded before it is sent."""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from banditflow.storage.digests import digest
from banditflow.store.ledger.records import Alert, Finding
from banditflow.store.ledger.state import Event, State
from banditflow.store.machine import memory_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, show_time

log = logging.getLogger(__name__)
LEASE = timedelta(minutes=2)  # after which a run that died while sending is taken over
Payload = dict[str, Any]
Receivers = Mapping[str, Callable[[Payload], None]]
_Alerts = TypeAdapter(list[Alert])


class _StoreAlerts:
    """Records the alerts about an unreadable store, which the ledger cannot hold."""

    def __init__(self, store: Store) -> None:
        self._memory, self._state = memory_of(store), State()
        with suppress(ValidationError):
            for alert in _Alerts.validate_json(self._memory.read("alerts") or "[]"):
                self._state.apply(alert)

    def commit(self, decide: Callable[[State], Event | None]) -> State:
        if event := decide(self._state):
            self._state.apply(event)
            self._state.trim()
            self._memory.write("alerts", _Alerts.dump_json(list(self._state.alerts.values())).decode())
        return self._state


def announce(store: Store, findings: Sequence[Finding], receivers: Receivers, *, readable: bool) -> int:
    """Record what has changed, and send these receivers their alerts. Return how many still wait."""
    # Always include the DAG's asset and first notifier, so that a run sends them what a command recorded.
    owed = tuple(dict.fromkeys(("asset", "notifier 1", *receivers)))
    ledgers = [(_StoreAlerts(store).commit, [] if readable else findings)]
    if readable:
        ledgers.append((store.ledger.commit, findings))
    waiting = 0
    for commit, open_findings in ledgers:
        state = commit(lambda _: None)  # only reads
        current = {finding.key: finding for finding in open_findings}
        for key in {**state.findings, **current}:
            state = commit(partial(_alert_for, store, key, current.get(key), owed))
        working = dict(receivers)
        for alert in list(state.alerts.values()):
            if set(alert.owed) & set(receivers):
                still_owed = _deliver(store, commit, alert, working)
                waiting += bool(still_owed & set(receivers))
    return waiting


def _alert_for(
    store: Store, key: str, finding: Finding | None, owed: tuple[str, ...], state: State
) -> Alert | None:
    """Return the alert to record if a finding has opened, worsened or cleared, or has a new receiver."""
    known = state.findings.get(key)
    alert = partial(Alert, id=uuid.uuid4().hex, at=store.clock(), owed=owed, meant_for=owed)
    if finding and (not known or (known.level, finding.level) == ("warning", "alarm")):
        return alert(finding=finding, cleared=False)
    if known and not finding:
        return alert(finding=known, cleared=True)
    last = next((past for past in reversed(state.alerts.values()) if past.finding.key == key), None)
    if finding and last and (new := tuple(name for name in owed if name not in last.meant_for)):
        return last.model_copy(update={"owed": last.owed + new, "meant_for": last.meant_for + new})
    return None


def _deliver(
    store: Store, commit: Callable[..., State], alert: Alert, working: dict[str, Callable[[Payload], None]]
) -> set[str]:
    """Send an alert, and return the receivers that still lack it.

    A receiver that fails is removed from `working`, so that no later alert overtakes this one.
    """
    claimed: Alert | None = None

    def claim(state: State) -> Alert | None:
        nonlocal claimed
        recorded = state.alerts[alert.id]
        free = recorded.claimed_until <= store.clock() and set(recorded.owed) & set(working)
        claimed = recorded.model_copy(update={"claimed_until": store.clock() + LEASE}) if free else None
        return claimed

    recorded = commit(claim).alerts[alert.id]
    if not claimed:
        if recorded.claimed_until > store.clock():  # another run is sending: leave it the later alerts too
            working.clear()
        return set(recorded.owed)
    sent = []
    for name in (name for name in recorded.owed if name in working):
        try:
            working[name](payload_of(store, alert))
            sent.append(name)
        except Exception as error:  # noqa: BLE001 - the alert is sent again later, and learning goes on
            del working[name]
            log.warning("The %s did not take an alert, so the next run sends it again: %s", name, error)
    owed = tuple(name for name in recorded.owed if name not in sent)
    commit(lambda _: recorded.model_copy(update={"owed": owed, "claimed_until": EPOCH}))
    return set(owed)


def payload_of(store: Store, alert: Alert) -> Payload:
    """Return an alert as receivers get it."""
    name, finding = store.experiment.name, alert.finding
    text = (
        f"Cleared in {name}, at {show_time(alert.at)}: {finding.kind}. It was: {finding.sentence}"
        if alert.cleared
        else f"{finding.level.title()} in {name}: {finding.sentence}"
    )
    about = {
        "id": alert.id,
        "key": f"banditflow-{digest([name, store.experiment.store, finding.key])}",  # the same when it clears
        "experiment": name,
        "state": "cleared" if alert.cleared else "open",
        "text": store.numbered(text),
    }
    return about | finding.summary()
