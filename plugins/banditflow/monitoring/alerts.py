"""Send one alert when a finding opens, and one when it clears. Each is recorded before it is sent."""

import json
import logging
import re
import ssl
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from html import escape
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import (
    HTTPRedirectHandler,
    HTTPSHandler,
    OpenerDirector,
    ProxyHandler,
    Request,
    build_opener,
)

from pydantic import TypeAdapter, ValidationError

from banditflow.storage.digests import digest
from banditflow.storage.webhooks import Webhook
from banditflow.store.ledger.records import Alert, Finding
from banditflow.store.ledger.state import Event, State
from banditflow.store.machine import memory_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, show_time

log = logging.getLogger(__name__)
LEASE = timedelta(minutes=2)  # after which a run that died while sending is taken over
WEBHOOK_TIMEOUT_SECONDS = 10
WEBHOOK_TRIES = 4
MAX_WAIT_SECONDS = 60  # between the tries of one alert, in all; with their timeouts, that is within the lease
# Teams' older connectors answer 200 whatever happens, and put a failure into the body.
_FAILURE_IN_BODY = re.compile(
    rb"\s*(?:[^{]*endpoint returned HTTP error (?P<status>\d{3})|Webhook message delivery failed)"
)
Payload = dict[str, Any]
Receivers = Mapping[str, Callable[[Payload], None]]
_Alerts = TypeAdapter(list[Alert])


class _StoreAlerts:
    """Stands in for the ledger, for alerts about an unreadable store."""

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
    """Record what has changed, and send what these receivers are owed. Return how many alerts still wait."""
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
    """Return the alert to record for one finding, if it has opened, worsened, cleared or a new receiver."""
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
    """Send an alert, and return the receivers that it is still owed to.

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
            working[name](message(store, alert))
            sent.append(name)
        except Exception as error:  # noqa: BLE001 - it stays owed, and learning goes on
            del working[name]
            log.warning("The %s did not take an alert, so the next run sends it again: %s", name, error)
    owed = tuple(name for name in recorded.owed if name not in sent)
    commit(lambda _: recorded.model_copy(update={"owed": owed, "claimed_until": EPOCH}))
    return set(owed)


def message(store: Store, alert: Alert) -> Payload:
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


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, whose success means nothing."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def post_to_webhook(webhook: Webhook, message: Payload) -> None:
    """Post an alert as JSON that Slack and Microsoft Teams both show as plain text.

    The address is a secret, so this uses no library that logs it, and no error repeats it.
    """
    text_block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": message["text"]}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [text_block]}
    body = {
        "text": escape(message["text"], quote=False),
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
        "alert": message,
    }
    seconds_left: float = MAX_WAIT_SECONDS
    for attempt in range(1, WEBHOOK_TRIES + 1):
        status, retry_after = _post(webhook, json.dumps(body).encode())
        if 200 <= status < 300:
            return
        wait = _seconds_asked(retry_after, default=2 ** (attempt - 1))
        asks_to_wait = status == 429 or (status == 503 and retry_after)
        if not asks_to_wait or attempt == WEBHOOK_TRIES or wait > seconds_left:
            raise ConnectionError(f"it answered {status}")
        seconds_left -= wait
        time.sleep(wait)


def _post(webhook: Webhook, body: bytes) -> tuple[int, str]:
    """Return the status of the delivery, and the header Retry-After."""
    try:
        request = Request(webhook.url, body, webhook.headers | {"Content-Type": "application/json"})
        with _opener(webhook).open(request, timeout=WEBHOOK_TIMEOUT_SECONDS) as answer:
            start = answer.read(1000)
    except HTTPError as error:
        return error.code, error.headers.get("Retry-After", "")
    except (OSError, ValueError, HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__
        raise ConnectionError(f"it cannot be reached ({cause})") from None
    failure = _FAILURE_IN_BODY.match(start)
    return int(failure["status"] or 502) if failure else answer.status, ""


def _opener(webhook: Webhook) -> OpenerDirector:
    tls = None  # the default
    if webhook.verify is not True:
        tls = ssl.create_default_context(cafile=webhook.verify or None)
        if not webhook.verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return build_opener(_NoRedirects, ProxyHandler(webhook.proxies), HTTPSHandler(context=tls))


def _seconds_asked(retry_after: str, default: float) -> float:
    """Read Retry-After, which is a number of seconds or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except ValueError:
        return default
