"""What receivers of alerts really answer, and what they need."""

import json
import ssl
import subprocess
import time
from email.utils import formatdate

import pytest

from banditflow.airflow.connections import ConnectionSession
from banditflow.errors import ConfigError
from banditflow.messages.message import Message
from banditflow.monitoring import alerts
from banditflow.monitoring.webhook import post_to_webhook
from banditflow.storage.connections import Webhook
from banditflow.storage.session import Session
from banditflow.store.ledger.records import Finding
from tests.receiver import receiving
from tests.rig import START

TEAMS = (
    b"Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error %d with ..."
)


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.fixture
def announce(rig, receiver):
    """Announce that these kinds of finding are open. Gives how many alerts still wait."""

    def announce(*kinds):
        messages = [Message.of("erasure_running")]
        findings = [Finding(kind=kind, level="alarm", messages=messages, since=START) for kind in kinds]
        receivers = {"webhook": lambda alert: post_to_webhook(Webhook(receiver.url), alert)}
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


@pytest.fixture(params=["command", "task"])
def post(request, monkeypatch):
    """Post through a connection, which is a URI or the fields of one."""
    session = Session() if request.param == "command" else ConnectionSession(None, None)

    def post(connection):
        text = connection if isinstance(connection, str) else json.dumps(connection)
        monkeypatch.setenv("AIRFLOW_CONN_CHAT", text)
        post_to_webhook(session.webhook("chat"), {"text": "hello"})

    return post


def test_a_connections_login_and_headers_are_sent(post, receiver):
    extra = {"X-Api-Key": "key", "timeout": 5}
    post({"conn_type": "http", "host": receiver.url, "login": "ann", "password": "p:w", "extra": extra})
    post(receiver.url.replace("//", "//ann:p%3Aw@"))
    [by_fields, by_uri] = receiver.headers
    assert by_fields["Authorization"] == by_uri["Authorization"] == "Basic YW5uOnA6dw=="
    assert (by_fields["X-Api-Key"], by_fields["timeout"], by_uri["sig"]) == ("key", None, None)


def test_a_connections_proxy_is_used(post, receiver, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    proxy, closed = f"http://127.0.0.1:{receiver.server_port}", "http://127.0.0.1:9/hooks/s3cret?sig=1"
    post({"conn_type": "slackwebhook", "password": closed, "extra": {"proxy": proxy}})
    post({"conn_type": "http", "host": closed, "extra": json.dumps({"proxies": {"http": proxy}})})
    assert [headers["Host"] for headers in receiver.headers] == 2 * ["127.0.0.1:9"]


def test_a_connection_with_a_client_certificate_is_refused(post, receiver):
    with pytest.raises(ConfigError, match="cert"):
        post({"conn_type": "http", "host": receiver.url, "extra": {"cert": "client.pem"}})
    assert not receiver.bodies


def test_a_connection_says_which_certificates_to_trust(post, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with receiving(tls) as receiver:
        connection = {"conn_type": "http", "host": receiver.url.replace("http:", "https:")}
        with pytest.raises(ConnectionError, match="SSLCertVerificationError"):
            post(connection)
        for verify in (str(certificate), False):
            post(connection | {"extra": {"verify": verify}})
    assert len(receiver.bodies) == 2
