import subprocess
import sys

import numpy as np
import pytest

from banditflow import BanditflowError, Client
from tests.serving.servers import eventually, free_port, in_thread, logged


def test_it_decides_and_rewards(rig):
    with (
        in_thread(rig.store, token="sesame") as http,
        Client(str(http.base_url), token="sesame", timeout=60) as client,
    ):
        decision = client.decide(
            {"age": np.int64(3), "spend": np.nan}, baseline_action="a", unit_id=7, actions=["a", "b"]
        )
        client.reward(decision.event_id, 2)
    [line], [reward] = logged(rig, "decisions"), logged(rig, "rewards")
    assert (decision.action, decision.action_prob, decision.fallback) == (line["action"], 0.5, False)
    assert line["observation"] == {"age": 3, "spend": None}
    assert (line["unit_id"], reward["event_id"], reward["reward"]) == (7, decision.event_id, 2)


def test_it_falls_back_while_the_server_is_away_and_reports_later(rig):
    port = free_port()
    with Client(f"http://127.0.0.1:{port}", timeout=60) as client:
        missed = client.decide([1], baseline_action="b")
        client.reward("earlier", 1)
        with pytest.raises(ConnectionError):
            client.decide([1], event_id="to be retried")
        with pytest.raises(ConnectionError):
            client.flush()
        with in_thread(rig.store, port=port):
            eventually(lambda: not client.decide([1], baseline_action="b").fallback)
    assert (missed.action, missed.fallback, missed.action_prob) == ("b", True, None)
    reports = {line["event_id"]: line for line in logged(rig, "rewards")}
    assert reports[missed.event_id]["shown"] is False
    assert reports["earlier"]["reward"] == 1
    assert "to be retried" not in reports


def test_reports_that_waited_outlast_a_server_with_another_token(rig):
    port = free_port()
    with Client(f"http://127.0.0.1:{port}", timeout=60) as client:
        client.reward("earlier", 1)
        with in_thread(rig.store, port=port, token="sesame"), pytest.raises(BanditflowError, match="401"):
            client.flush()
        with in_thread(rig.store, port=port):
            client.flush()
    assert [line["event_id"] for line in logged(rig, "rewards")] == ["earlier"]


def test_a_refusal_is_raised_and_not_hidden_by_the_fallback(rig):
    with in_thread(rig.store, token="sesame") as http:
        with Client(str(http.base_url), timeout=60) as client, pytest.raises(BanditflowError, match="401"):
            client.decide([1], baseline_action="a")
        with Client(str(http.base_url), token="sesame", timeout=60) as client:
            with pytest.raises(BanditflowError, match="observation"):
                client.decide("text", baseline_action="a")
            with pytest.raises(BanditflowError, match="reward is nan"):
                client.reward("e", float("nan"))


def test_it_loads_nothing_heavy():
    code = (
        "import sys; from banditflow import Client; print({'numpy', 'airflow', 'duckdb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
