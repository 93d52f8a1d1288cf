import csv
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from banditflow.serving.sagemaker_protocol import answer_type
from banditflow.times import Span
from tests.rig import HOUR, START, Rig, hours
from tests.serving.servers import in_thread, logged, metric


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with in_thread(Rig(tmp_path_factory.mktemp("served"), actions=7).store) as client:
        yield client


def invoke(http, content, kind="application/json", accept=None):
    request = http.build_request("POST", "/invocations", content=content, headers={"Content-Type": kind})
    del request.headers["Accept"]
    request.headers.update({"Accept": accept} if accept else {})
    return http.send(request)


def test_a_decision_and_its_reward_reach_the_join(rig):
    rig.clock.time = START
    odd = {"city": 'a|b "x"\n\0é', "huge": 10**300, "nested": {"list": [1, None, True]}}
    with in_thread(rig.store) as http:
        answer = http.post("/decide", json={"observation": odd, "event_id": 2**127 + 1}).json()
        assert http.post("/reward", json={"event_id": answer["event_id"], "reward": 2.5}).is_success
        many = http.post(
            "/decide", json=[{"observation": [n], "actions": ["x", "y"]} for n in range(3)]
        ).json()
        http.post("/reward", json=[{"event_id": many[0]["event_id"], "shown": False}]).raise_for_status()
    rig.clock.time += 2 * HOUR
    joined = rig.join(hours(0))
    row = rig.rows(joined)[str(2**127 + 1)]
    assert answer == {
        "action": row["action"],
        "action_prob": pytest.approx(1 / 3),
        "event_id": row["event_id"],
        "model_id": None,
    }
    assert (row["reward"], json.loads(row["observation"])) == (2.5, odd)
    assert (joined.join.rows, joined.counts["decisions_not_shown"]) == (3, 1)
    assert {answer["action_prob"] for answer in many} == {0.5}


def test_a_retry_logs_the_same_line_in_whatever_batch(rig):
    rig.cycle(0)
    bodies = [{"observation": [n / 97 - 1, n / 211], "event_id": f"e{n}"} for n in range(200)]
    with in_thread(rig.store) as http:
        together = http.post("/decide", json=bodies).json()
        assert [http.post("/decide", json=body).json() for body in bodies] == together
    window = Span(start=rig.clock.time, end=rig.clock.time + HOUR)
    rig.clock.time += timedelta(days=1)
    counts = rig.join(window, ignore_checks=["match_rate"]).counts
    assert (counts["decisions_used"], counts["decisions_duplicate"]) == (200, 200)


def test_concurrent_requests_get_their_own_answers_and_faults(http):
    def ask(number):
        actions = ["same", "same"] if number % 5 == 0 else [f"only-{number}"]
        return http.post("/decide", json={"observation": [], "actions": actions})

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(ask, range(200)))
    assert [reply.json().get("action", reply.status_code) for reply in replies] == [
        422 if number % 5 == 0 else f"only-{number}" for number in range(200)
    ]
    assert replies[5].json()["detail"] == "actions: list each action once"


REFUSED = {
    "no JSON": ("/decide", b"{", 400, "not JSON"),
    "endless nesting": ("/decide", b"[" * 100_000, 400, "not JSON"),
    "not UTF-8": ("/decide", b'{"observation": ["\xff"]}', 400, "not JSON"),
    "a bare number": ("/decide", 5, 422, "JSON object"),
    "no observation": ("/decide", {}, 422, "observation is missing"),
    "text": ("/decide", {"observation": "x"}, 422, "observation is 'x': give an array or an object$"),
    "deep": ("/decide", b'{"observation": [[[[[[[[[1]]]]]]]]]}', 422, "observation.*at most 8 deep"),
    "wide": ("/decide", {"observation": [0] * 100_001}, 422, "observation.*100,000 features"),
    "endless number": ("/decide", {"observation": [10**400]}, 422, "observation.*1e308"),
    "long line": ("/decide", {"observation": ["x" * 5 * 2**20]}, 413, "observation.*4 MiB"),
    "large body": ("/decide", b" " * (6 * 2**20 + 1), 413, "6 MiB"),
    "a float id": ("/decide", {"observation": [], "event_id": 1.5}, 422, "event_id is 1.5: give text"),
    "no actions": ("/decide", {"observation": [], "actions": []}, 422, "actions is"),
    "too few described": ("/decide", {"observation": [], "action_features": [[1]]}, 422, "1 entries for 7"),
    "all excluded": ("/decide", {"observation": [], "actions": [1], "exclude": ["1"]}, 422, "every eligible"),
    "baseline excluded": (
        "/decide",
        {"observation": [], "baseline_action": 2, "exclude": [2]},
        422,
        "baseline_action is '2', which exclude takes out",
    ),
    "two ids": ("/decide", {"observation": [], "event_id": "a", "eventId": "b"}, 422, "eventId.*send one"),
    "two reward ids": ("/reward", {"reward": 1, "event_id": "a", "eventId": "b"}, 422, "eventId.*send one"),
    "two exclusions": (
        "/decide",
        {"observation": [], "exclude": [1], "excludedActions": [2]},
        422,
        "excludedActions.*send one",
    ),
    "one bad item": ("/decide", [{"observation": []}, {}], 422, "Item 2: observation"),
    "one unfit item": (
        "/decide",
        [{"observation": []}, {"observation": [], "actions": [1, 1]}],
        422,
        "Item 2: actions",
    ),
    "long batch": ("/decide", [{"observation": []}] * 10_001, 422, "10,000"),
    "no reward": ("/reward", {"event_id": "e"}, 422, "reward is missing"),
    "NaN": ("/reward", b'{"event_id": "e", "reward": NaN}', 422, "reward is nan"),
    "a date": (
        "/reward",
        {"event_id": "e", "reward": 1, "timestamp": "2026-03-01"},
        422,
        "timestamp.*time of day",
    ),
    "null observation": ("/invocations", {"observation": None}, 422, "observation is None"),
}


@pytest.mark.parametrize(("route", "body", "status", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_body_is_refused_by_name_and_not_logged(http, route, body, status, message):
    before = metric(http, "decisions_total"), metric(http, "rewards_total")
    reply = http.post(route, content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == status
    assert re.search(message, reply.json()["detail"])
    assert (metric(http, "decisions_total"), metric(http, "rewards_total")) == before
    assert metric(http, "request_seconds_count", route=route, status=str(status))


def test_excluded_actions_leave_the_menu_with_their_features(rig):
    bodies = [
        {"observation": [], "exclude": ["b", "sold out"], "action_features": [[1], [2], [3]]},
        {"observation": [], "excludedActions": ["2"], "actions": [1, 2, 3], "action_features": {"3": [3]}},
        {
            "observation": [],
            "exclude": ["x"],
            "excludedActions": ["x"],
            "action_features": {"x": [], "y": [2]},
        },
    ]
    with in_thread(rig.store) as http:
        assert not any("ignored" in answer for answer in http.post("/decide", json=bodies).json())
    lines = logged(rig, "decisions")
    assert [(line["actions"], line["action_probs"], line["action_features"]) for line in lines] == [
        (["a", "c"], [0.5, 0.5], [[1], [3]]),
        ([1, 3], [0.5, 0.5], [{}, [3]]),
        (["y"], [1], [[2]]),
    ]


def test_an_id_may_be_spelled_as_personalizer_does(rig):
    with in_thread(rig.store) as http:
        for route in ("/decide", "/invocations"):
            assert http.post(route, json={"observation": [], "eventId": "e"}).json()["event_id"] == "e"
        assert http.post("/reward", json={"eventId": "e", "reward": 1}).json() == {"status": "success"}
    assert [line["event_id"] for line in logged(rig, "rewards")] == ["e"]


def test_unknown_keys_are_named_counted_and_logged_once(rig, caplog):
    body = {"observation": [], "unitId": 1, "\x1b[2J": 1}
    with in_thread(rig.store) as http:
        assert http.post("/decide", json=body).json()["ignored"] == ["unitId", "\x1b[2J"]
        assert [
            "ignored" in answer for answer in http.post("/decide", json=[body, {"observation": []}]).json()
        ] == [
            True,
            False,
        ]
        assert http.post("/reward", json=[{"event_id": 1, "reward": 1, "n": 1}]).json()["ignored"] == ["n"]
        assert metric(http, "ignored_keys_total") == 5
        assert caplog.text.count("'unitId', which is ignored; did you mean 'unit_id'?") == 1
        assert "\x1b" not in "".join(caplog.messages)
        assert (
            invoke(http, json.dumps(body | {"request_type": "observation"})).json()["ignored"] == [*body][1:]
        )
        assert invoke(http, json.dumps(body), "application/jsonlines", "text/csv").text.count(",") == 5
        many = http.post("/decide", json={f"{n}{'x' * 500}": 1 for n in range(500)} | body).json()["ignored"]
        assert (len(many), len(many[0])) == (20, 100)


def test_a_repeated_key_is_kept_among_features_and_named_elsewhere(rig):
    body = """{"unit_id": 1, "unit_id": 2, "observation": {"t": "a", "t": "b", "time": "9\\u003a00"},
        "action_features": {"x": {"n": 1}, "x": {"m": 2}, "y": {"n": 1, "n": 1}}}"""
    with in_thread(rig.store) as http:
        assert http.post("/decide", content=body).json()["ignored"] == ["unit_id"]
    [line] = logged(rig, "decisions")
    assert line["observation"] == [{"t": "a"}, {"t": "b", "time": "9:00"}]
    assert (line["unit_id"], line["action_features"]) == (2, [[{"n": 1}, {"m": 2}], {"n": 1}])


def test_the_old_protocol_for_single_requests(rig):
    with in_thread(rig.configure(actions=7).store) as http:
        answer = invoke(http, '{"request_type": "OBSERVATION", "observation": [0.1, 2]}').json()
        paid = invoke(
            http, json.dumps({"request_type": "Reward", "event_id": answer["event_id"], "reward": "1.0"})
        )
        model = invoke(http, '{"request_type": "model_id"}').json()
        assert "banditflow_decisions_total 1.0" in invoke(http, '{"request_type": "metrics"}').text
        assert http.get("/execution-parameters").json()["MaxPayloadInMB"] == 6
        assert (invoke(http, "").status_code, invoke(http, "x", "image/png").status_code) == (204, 415)
    kinds = {"action": int, "action_prob": float, "event_id": int, "timestamp": int, "sample_prob": float}
    assert {key: type(value) for key, value in answer.items()} == kinds | {"model_id": type(None)}
    assert paid.json() == {"status": "success"}
    assert {"model_id", "soft_model_update_status", "revision"} <= model.keys()
    [decision], [reward] = logged(rig, "decisions"), logged(rig, "rewards")
    assert (decision["event_id"], reward["event_id"], reward["reward"]) == (*[str(answer["event_id"])] * 2, 1)


def test_the_old_protocol_for_batches(rig):
    with in_thread(rig.configure(actions=7).store) as http:
        as_json = invoke(http, "[1, 2]\n[3, 4]\n", "application/jsonlines")
        as_csv = invoke(http, "5\r\n6\r\n7", "text/csv; charset=utf-8", accept="*/*")
        assert "Line 2: value 2 is 'x'" in invoke(http, "1,2\n3,x", "text/csv").json()["detail"]
        assert invoke(http, "1\n" * 100_001, "text/csv").status_code == 413
    lines = logged(rig, "decisions")
    assert [line["observation"] for line in lines] == [[1, 2], [3, 4], [5], [6], [7]]
    assert [json.loads(text)["event_id"] for text in as_json.text.split("\n")] == [
        int(line["event_id"]) for line in lines[:2]
    ]
    assert as_csv.headers["content-type"] == "text/csv"
    assert as_csv.text.split("\n") == [
        "{action},{action_prob},{event_id},{timestamp:.0f},{sample_prob},".format_map(line)
        for line in lines[2:]
    ]


@pytest.mark.parametrize(
    ("accept", "sent", "answered"),
    [
        ("", "text/csv", "application/jsonlines"),
        ("*/*", "text/csv", "text/csv"),
        ("*/*", "application/jsonlines", "application/jsonlines"),
        ("application/*", "text/csv", "application/jsonlines"),
        ("Application/JSON; charset=utf-8", "text/csv", "application/json"),
        ("application/json, text/plain, */*", "text/csv", "application/json"),
        ("text/csv;q=0.2, application/x-ndjson;q=0.9", "text/csv", "application/x-ndjson"),
        ("text/csv;q=0, */*", "text/csv", "application/jsonlines"),
        ("text/plain", "application/jsonlines", "text/csv"),
    ],
)
def test_a_batch_is_answered_in_the_type_that_accept_likes_best(accept, sent, answered):
    assert answer_type(accept, sent) == answered


def test_batch_transform_can_pair_each_line_with_its_answer(rig, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    monkeypatch.setattr("os.cpu_count", lambda: 192)
    odd = json.dumps({"observation": [1], "event_id": "two\nlines"})
    with in_thread(rig.store) as http:
        limits = http.get("/execution-parameters").json()
        parts = [invoke(http, part, "text/csv", "*/*") for part in ("1,2\n\n,\r\n", "\n", "3,4")]
        as_json = invoke(http, "[5,\r6]\n \n[7]\n", "application/jsonlines", "*/*")
        as_csv = invoke(http, odd, "application/jsonlines", "text/csv")
    assert (limits["MaxConcurrentTransforms"], limits["MaxPayloadInMB"]) == (100, 1)
    sent = {line["event_id"]: line["observation"] for line in logged(rig, "decisions")}
    rows = csv.reader("".join(part.text for part in parts).splitlines())
    assert [row and sent[row[2]] for row in rows] == [[1, 2], [], [None, None], [], [3, 4]]
    lines = as_json.text.splitlines()
    assert [line and sent[str(json.loads(line)["event_id"])] for line in lines] == [[5, 6], "", [7]]
    assert as_json.headers["content-type"] == "application/jsonlines"
    [row] = csv.reader(as_csv.text.splitlines())
    assert json.loads(row[2]) == "two\nlines"


def test_a_token_guards_all_but_liveness_and_the_manual(rig):
    body = {"observation": [], "event_id": "e", "reward": 1}
    with in_thread(rig.store, token="sesame") as http:
        for header, status in {"": 401, "Bearer wrong": 401, "sesame": 401, "bearer sesame": 200}.items():
            headers = {"Authorization": header}
            replies = [
                http.post(route, json=body, headers=headers)
                for route in ("/decide", "/reward", "/invocations")
            ]
            assert {reply.status_code for reply in (*replies, http.get("/metrics", headers=headers))} == {
                status
            }
        assert all(http.get(route).is_success for route in ("/ping", "/model", "/docs"))
    assert len(logged(rig, "rewards")) == 1


def test_the_openapi_page_loads_from_this_server_alone(http):
    page = http.get("/docs").text
    addresses = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert "://" not in page
    assert len(addresses) == 4
    assert all(http.get(address).is_success for address in addresses)


def test_the_openapi_schemas_keep_their_released_names(http):
    document = http.get("/openapi.json")
    schemas = document.json()["components"]["schemas"].keys()
    released = {"Decision", "DecisionRequest", "Place", "Receipt", "Refusal", "RewardRequest", "Served"}
    assert released <= schemas
    assert set(re.findall(r"#/components/schemas/(\w+)", document.text)) == schemas


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_undocumented_reply(http, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{http.base_url}/openapi.json"]
    options = ["--checks", checks, "--phases", "examples,fuzzing", "--max-examples", "25", "--seed", "1"]
    before = metric(http, "decisions_total")
    done = subprocess.run(
        [*command, *options, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert metric(http, "decisions_total") > before


@pytest.mark.parametrize("settings", [{}, {"actions": None, "baseline": True, "sticky": "1d"}])
def test_each_example_on_the_docs_page_is_accepted(rig, settings):
    with in_thread(rig.configure(**settings).store) as http:
        paths = http.get("/openapi.json").json()["paths"]
        for path in ("/decide", "/reward", "/invocations"):
            example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
            assert http.post(path, json=example).status_code == 200
