"""One message when a finding opens, and one when it clears. Each is on record before it is sent."""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from banditflow.monitoring.infrastructure import memory_of
from banditflow.store.ledger.records import Alert, Event, Finding
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import EPOCH, show_time

log = logging.getLogger(__name__)
CLAIM = timedelta(minutes=2)  # after which a run that died while sending is taken over
Message = dict[str, Any]
Receivers = Mapping[str, Callable[[Message], None]]
_Alerts = TypeAdapter(list[Alert])


class _OnThisMachine:
    """Stands in for the ledger in alerts about the store, which cannot hold them."""

    def __init__(self, store: Store) -> None:
        self._file, self._state = memory_of(store, "alerts"), State()
        with suppress(OSError, ValidationError):
            for alert in _Alerts.validate_json(self._file.read() or b"[]"):
                self._state.apply(alert)

    def commit(self, decide: Callable[[State], Event | None]) -> State:
        if event := decide(self._state):
            self._state.apply(event)
            self._state.trim()
            with suppress(OSError):  # then each run tells it again
                self._file.replace(_Alerts.dump_json(list(self._state.alerts.values())))
        return self._state


def announce(store: Store, findings: Sequence[Finding], receivers: Receivers, *, readable: bool) -> int:
    """Record what has changed, and send all that these receivers are owed. Gives how many still wait."""
    owed = tuple(dict.fromkeys(("asset", "notifier 1", *receivers)))  # a command leaves those two to the DAG
    books = [(_OnThisMachine(store).commit, [] if readable else findings)]
    waiting = 0
    for commit, found in [*books, (store.ledger.commit, findings)] if readable else books:
        state, current = commit(lambda _: None), {finding.key: finding for finding in found}
        for key in {**state.findings, **current}:
            state = commit(partial(_change, store, key, current.get(key), owed))
        working = dict(receivers)
        for alert in list(state.alerts.values()):
            waiting += bool(set(alert.owed) & set(receivers)) and not _deliver(
                store, commit, alert, working, set(receivers)
            )
    return waiting


def _change(
    store: Store, key: str, finding: Finding | None, owed: tuple[str, ...], state: State
) -> Alert | None:
    known = state.findings.get(key)
    alert = partial(Alert, id=uuid.uuid4().hex, at=store.clock(), owed=owed, meant_for=owed)
    if finding and (not known or (known.level, finding.level) == ("warning", "alarm")):
        return alert(finding=finding, cleared=False)
    if known and not finding:
        return alert(finding=known, cleared=True)
    told = next((each for each in reversed(state.alerts.values()) if each.finding.key == key), None)
    if finding and told and (new := tuple(name for name in owed if name not in told.meant_for)):
        return told.model_copy(update={"owed": told.owed + new, "meant_for": told.meant_for + new})
    return None


def _deliver(
    store: Store,
    commit: Callable[..., State],
    alert: Alert,
    working: dict[str, Callable[[Message], None]],
    ours: set[str],
) -> bool:
    """A receiver that fails leaves `working`, so that no later alert overtakes this one."""
    claimed: Alert | None = None

    def claim(state: State) -> Alert | None:
        nonlocal claimed
        found = state.alerts[alert.id]
        free = found.claimed_until <= store.clock() and set(found.owed) & set(working)
        claimed = found.model_copy(update={"claimed_until": store.clock() + CLAIM}) if free else None
        return claimed

    if (found := commit(claim).alerts[alert.id]) and not claimed:
        if found.claimed_until > store.clock():  # another run is sending, in order
            working.clear()
        return not set(found.owed) & ours
    sent = []
    for name in (name for name in found.owed if name in working):
        try:
            working[name](message(store, alert))
            sent.append(name)
        except Exception as error:  # noqa: BLE001 - it stays owed, and learning goes on
            del working[name]
            log.warning("The %s did not take an alert, so the next run sends it again: %s", name, error)
    owed = tuple(name for name in found.owed if name not in sent)
    commit(lambda _: found.model_copy(update={"owed": owed, "claimed_until": EPOCH}))
    return not set(owed) & ours


def message(store: Store, alert: Alert) -> Message:
    name, finding = store.experiment.name, alert.finding
    text = (
        f"Cleared in {name}, at {show_time(alert.at)}: {finding.kind}. It was: {finding.sentence}"
        if alert.cleared
        else f"{finding.level.title()} in {name}: {finding.sentence}"
    )
    about = {
        "id": alert.id,
        "experiment": name,
        "state": "cleared" if alert.cleared else "open",
        "text": store.numbered(text),
    }
    return about | finding.model_dump(mode="json")
