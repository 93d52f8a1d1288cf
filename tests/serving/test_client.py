import subprocess
import sys
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest

from banditflow import BanditflowError, Client
from banditflow.values import BadValueError, as_plain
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


FRAME = pd.DataFrame(
    {
        "age": pd.array([41, None], "Int64"),
        "city": ["Lyon", None],
        "seen": pd.to_datetime(["2026-01-02 03:04:05.000000001", None], utc=True),
        "waited": pd.to_timedelta([90, None], "s"),
    },
    index=[7, 9],
)


def test_a_row_is_the_same_however_pandas_gives_it(rig):
    forms = [
        [row for _, row in FRAME.iterrows()],
        list(FRAME.itertuples()),
        list(FRAME.itertuples(index=False, name="Customer")),
        FRAME.to_dict("records"),
        [FRAME[:1], FRAME[1:]],
    ]
    with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
        for row in (row for rows in forms for row in rows):
            client.decide(row)
    first = {"age": 41, "city": "Lyon", "seen": "2026-01-02T03:04:05Z", "waited": 90}
    assert [line["observation"] for line in logged(rig, "decisions")] == [first, dict.fromkeys(first)] * 5


def test_numpy_and_pandas_values_serve_anywhere(rig):
    items = pd.DataFrame({"id": [5, 6, 7], "price": [1, 2, 3]}, index=[3, 1, 2])
    with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
        for described in (items[["price"]], items.set_index("id")[::-1]):
            decision = client.decide(
                {np.int64(1): np.float32(0.5), np.str_("day"): np.datetime64("2026-01-02T03", "ns")},
                actions=items["id"],
                action_features=described,
                exclude={np.int64(6)},
                baseline_action=np.float64(5),
                event_id=np.float64(12),
                unit_id=pd.NA,
            )
        client.reward(np.int64(12), np.bool_(True), reward_id=np.nan)
    line, again = logged(rig, "decisions")
    assert line["observation"] == {"1": 0.5, "day": "2026-01-02T03:00:00"}
    assert (line["actions"], line["baseline_action"], "unit_id" in line) == ([5, 7], 5, False)
    assert line["action_features"] == again["action_features"] == [{"price": 1}, {"price": 3}]
    [reward] = logged(rig, "rewards")
    assert (decision.event_id, reward["event_id"], reward["reward"]) == ("12", "12", 1)
    assert len(reward["reward_id"]) == 32  # the client's own, as NaN gives none


def test_what_has_no_names_of_pandas_stays_an_array():
    rows = [pd.Series([1, 2]), next(pd.DataFrame([[1, 2]]).itertuples()), namedtuple("Own", "a b")(1, 2)]
    assert as_plain(rows) == [[1, 2]] * 3


def test_a_bad_value_is_refused_before_anything_is_sent():
    with Client(f"http://127.0.0.1:{free_port()}") as client:
        renamed = next(pd.DataFrame({"a": [1], "user age": [2]}).itertuples())
        for observation in ({"x": object()}, FRAME, renamed, pd.Series([1, 2], ["a", "a"])):
            with pytest.raises(BadValueError):
                client.decide(observation, baseline_action="a")
        for event_id, reward in [("e", pd.NA), ("e", "much"), (pd.NA, 1), (np.nan, 1)]:
            with pytest.raises(BanditflowError):
                client.reward(event_id, reward)


def test_a_fallback_never_shows_an_excluded_action():
    with Client(f"http://127.0.0.1:{free_port()}") as client:
        decision = client.decide([1], baseline_action=[7, "b", "c"], exclude=["7"], slots=3)
        assert (decision.action, decision.slate, decision.fallback) == ("b", ("b", "c"), True)
        with pytest.raises(ConnectionError):
            client.decide([1], baseline_action="a", exclude=["a"])


def test_it_loads_nothing_heavy():
    heavy = {"numpy", "pandas", "airflow", "duckdb"}
    code = f"import sys; from banditflow import Client; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
