"""A refused reward takes no other with it, and a resend is told from a second reward."""

import gc
from contextlib import contextmanager
from datetime import timedelta

import pytest

from banditflow import BanditflowError, Client, LocalClient
from banditflow.serving import app
from banditflow.times import Span, now
from tests.rig import HOUR, START
from tests.serving.servers import in_thread, logged


@pytest.fixture(params=["over HTTP", "in process"])
def connected(request, rig):
    @contextmanager
    def connected():
        if request.param == "in process":
            with LocalClient(rig.config) as client:
                yield client
        else:
            with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
                yield client

    return connected


def hold(client, *event_ids):
    """Report while the server counts as away. None stands for a reward that only names a unit."""
    client._backoff_until = float("inf")
    for event_id in event_ids:
        client.reward(event_id, 3, unit_id="shopper")
    client._backoff_until = 0


def ids(rig):
    return [line["event_id"] for line in logged(rig, "rewards")]


def test_an_array_is_logged_but_for_the_items_that_the_answer_names(rig):
    items = [{"event_id": "a", "reward": 1}, {"event_id": "b"}, 7, {"unit_id": "u", "reward": 1}]
    with in_thread(rig.store) as http:
        reply = http.post("/reward", json=[*items, {"event_id": "c", "reward": 2, "sku": 9}])
        assert http.post("/reward", json=items[1:]).json()["logged"] == 0
        assert "refused" not in http.post("/reward", json=[]).json()
    answer = reply.json()
    assert (reply.status_code, answer["logged"], answer["ignored"]) == (422, 2, ["sku"])
    assert [item["index"] for item in answer["refused"]] == [1, 2, 3]
    assert [item["detail"].split()[0] for item in answer["refused"]] == ["reward", "Send", "event_id"]
    assert ids(rig) == ["a", "c"]


def test_flush_names_the_refused_and_logs_the_others_once(rig, connected):
    good = [f"order-{number}" for number in range(700)]
    with connected() as client:
        # A lone surrogate makes the whole body unreadable, so the server cannot name that item.
        hold(client, None, *good[:300], "half of \ud83d", *good[300:], None)
        with pytest.raises(BanditflowError) as caught:
            client.flush()
        client.flush()
    assert [report.get("event_id") for report, _ in caught.value.refused] == [None, "half of \ud83d", None]
    assert "event_id" in caught.value.refused[0].reason
    assert ids(rig) == good


def test_a_later_call_and_closing_send_past_a_refused_reward(rig, connected, caplog):
    with pytest.raises(BanditflowError) as caught, connected() as client:
        hold(client, "a", None, "b")
        client.reward("c", 1)
        assert [record.levelname for record in caplog.records if "shopper" in record.message] == ["ERROR"]
        hold(client, None, "d")
    assert len(caught.value.refused) == 1
    assert ids(rig) == ["c", "a", "b", "d"]


def test_a_local_client_that_is_never_closed_logs_past_a_refused_reward(rig):
    hold(LocalClient(rig.config), "a", None, "b")
    gc.collect()
    assert ids(rig) == ["a", "b"]


def test_rewards_that_are_too_large_together_go_in_parts(rig, monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 1000)
    with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
        hold(client, *"abcdefghijklmnopqrstuvwxyz")
    assert "".join(ids(rig)) == "abcdefghijklmnopqrstuvwxyz"


def test_equal_calls_are_two_rewards_and_a_resend_is_one(rig, connected, monkeypatch):
    rig.configure(rewards={"combine": "sum"}).clock.time = began = now()
    with connected() as client, monkeypatch.context() as patch:
        for event_id in ("twice", "resent", "named"):
            client.decide([1], event_id=event_id)
        instant, post = now().timestamp(), client._post
        patch.setattr("banditflow.client.time.time", lambda: instant)
        for _ in range(2):
            client.reward("twice", 5)
            client.reward("named", 5, reward_id="order-1")

        def lose_the_answer(route, body):
            post(route, body)
            raise ConnectionError

        with monkeypatch.context() as outage:
            outage.setattr(client, "_post", lose_the_answer)
            client.reward("resent", 5)
    assert ids(rig).count("resent") == 2
    rig.clock.time += 2 * HOUR
    rows = rig.rows(rig.join(Span(start=began - timedelta(seconds=1), end=began + timedelta(minutes=5))))
    assert {event_id: row["reward"] for event_id, row in rows.items()} == {
        "twice": 10,
        "resent": 5,
        "named": 5,
    }


def test_over_http_only_equal_bodies_are_one_reward(rig):
    rig.configure(rewards={"combine": "sum"}).clock.time = START
    bodies = {
        "equal": [{}, {}],
        "by id": [{"reward_id": 1}, {"reward_id": 2}, {"reward_id": 2, "attempt": 2}],
        "by order": [{"order": "A", "x": None}, {"order": "B", "x": None}, {"x": None, "order": "B"}],
    }
    with in_thread(rig.store) as http:
        for event_id, more in bodies.items():
            http.post("/decide", json={"observation": [1], "event_id": event_id})
            for fields in more:
                rig.clock.time += timedelta(seconds=1)
                http.post("/reward", json={"event_id": event_id, "reward": 4} | fields).raise_for_status()
    equal = [line | {"received_at": 0} for line in logged(rig, "rewards") if line["event_id"] == "equal"]
    assert equal[0] == equal[1]
    rig.clock.time += 2 * HOUR
    rows = rig.rows(rig.join())
    assert (rows["by id"]["reward"], rows["by order"]["reward"]) == (8, 8)
