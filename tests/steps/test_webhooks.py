"""What receivers of alerts really answer, and what they need."""

import time
from email.utils import formatdate

import pytest

from banditflow.messages.message import Message
from banditflow.monitoring import alerts
from banditflow.store.ledger.records import Finding
from tests.rig import START

TEAMS = (
    b"Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error %d with ..."
)


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(alerts.time, "sleep", waits.append)
    return waits


@pytest.fixture
def announce(rig, receiver):
    """Announce that these kinds of finding are open. Gives how many alerts still wait."""

    def announce(*kinds):
        messages = [Message.of("erasure_running")]
        findings = [Finding(kind=kind, level="alarm", messages=messages, since=START) for kind in kinds]
        receivers = {"webhook": lambda alert: alerts.post_to_webhook(receiver.url, alert)}
        return alerts.announce(rig.store, findings, receivers, readable=True)

    return announce


@pytest.mark.parametrize(
    ("refusals", "expected_waits"),
    [
        ([(429, {"Retry-After": "7"}, b"")], [7]),
        ([(429, {}, b""), (429, {"Retry-After": "soon"}, b"")], [1, 2]),
        ([(503, {"Retry-After": "Sat, 01 Mar 2025 00:00:00 GMT"}, b"")], [0]),
        ([(200, {}, TEAMS % 429)], [1]),
    ],
)
def test_a_receiver_that_asks_to_wait_gets_all_alerts_in_the_same_run(
    announce, receiver, waits, refusals, expected_waits
):
    receiver.refusals = list(refusals)
    assert announce("server", "erasure") == 0
    assert (receiver.told, waits) == ([("server", "open"), ("erasure", "open")], expected_waits)


@pytest.mark.parametrize(
    "refusals",
    [
        [(200, {}, TEAMS % 413)],
        [(200, {}, b"Microsoft Teams endpoint returned HTTP error 403")],
        [(200, {}, b"Webhook message delivery failed")],
        [(429, {"Retry-After": "1"}, b"")] * 4,
        [(429, {"Retry-After": "40"}, b"")] * 2,
        [(429, {"Retry-After": formatdate(time.time() + 86400, usegmt=True)}, b"")],
    ],
)
def test_an_alert_that_was_not_taken_stays_owed_and_the_wait_is_bounded(announce, receiver, waits, refusals):
    receiver.refusals = list(refusals)
    assert (announce("server"), receiver.told, receiver.refusals) == (1, [], [])
    assert sum(waits) <= 60
    assert (announce("server"), receiver.told) == (0, [("server", "open")])


def test_an_alert_clears_under_the_key_that_it_opened_with(announce, receiver):
    announce("server", "erasure"), announce("erasure")
    opened, other, cleared = (body["alert"] for body in receiver.bodies)
    assert (opened["kind"], cleared["kind"], cleared["state"]) == ("server", "server", "cleared")
    assert opened["key"] == cleared["key"] != other["key"]
    assert opened["id"] != cleared["id"]
