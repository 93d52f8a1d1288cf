"""A unit keeps its action, its first choice is the one decision, and its rewards reach that decision."""

import json
import os
import time
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditflow import BanditflowError, Client, LocalClient, Simulation
from banditflow.serving import sticky as sticky_module
from banditflow.serving.engine import Engine
from banditflow.serving.requests import DecisionRequest, RequestError
from banditflow.steps import deploy, release
from banditflow.store.assignments.sql import SqliteTable
from banditflow.times import now
from benchmarks.gate_sticky import interval
from tests.rig import START, Rig, banditflow
from tests.serving.servers import in_thread, logged, metric, two_models
from tests.store.test_assignments import on_dynamodb
from tests.test_docs import examples

UNITS = [f"customer-{number}" for number in range(40)]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, sticky="28d")
    rig.clock.time = START + timedelta(minutes=1)
    return rig


def visit(engine, unit_id="kim", **fields):
    return engine.decide([DecisionRequest(**{"observation": [1], "unit_id": unit_id} | fields)])[0]


def actions(engine, **fields):
    return [visit(engine, unit, **fields)["action"] for unit in UNITS]


def rows(rig, *engines):
    for engine in engines:
        engine.spool.ship()
    rig.clock.time += timedelta(hours=2)
    return rig.rows(rig.join())


def test_a_unit_keeps_its_action_through_features_models_and_restarts_until_its_time_is_up(rig):
    rig.clock.time += timedelta(hours=3)
    _, always_c = two_models(rig)
    first = actions(Engine(rig.store))
    deploy.force(rig.store, always_c, "", "test")
    rig.clock.time += timedelta(days=28, seconds=-1)
    restarted = Engine(rig.store)
    assert actions(restarted, observation=[-1, 7]) == first
    rig.clock.time += timedelta(seconds=1)
    again = [visit(restarted, unit) for unit in UNITS]
    assert {(line["model_id"], line.get("repeat_of")) for line in again} == {(always_c, None)}
    assert actions(restarted) == [line["action"] for line in again] != first


MENUS = st.lists(st.sampled_from("abc"), min_size=1, unique=True)
VISITS = st.lists(
    st.tuples(st.sampled_from([7, "7", "x\0"]), MENUS, st.integers(1, 2)), min_size=1, max_size=6
)


@settings(max_examples=15)
@given(st.lists(VISITS, max_size=5))
def test_a_unit_is_chosen_for_again_only_if_what_it_holds_will_not_do(tmp_path_factory, batches):
    rig = Rig(tmp_path_factory.mktemp("sticky"), sticky="28d")
    engines, held, decided = [Engine(rig.store), Engine(rig.store)], {}, []
    for number, batch in enumerate(batches):
        requests = [
            DecisionRequest(observation=[1], unit_id=unit, actions=menu, slots=min(slots, len(menu)))
            for unit, menu, slots in batch
        ]
        for request, line in zip(requests, engines[number % 2].decide(requests), strict=True):
            shown = [place["action"] for place in line.get("slate", [line])]
            first_id, kept = held.get(str(request.unit_id), (None, []))
            if len(kept) >= request.slots and set(kept[: request.slots]) <= set(request.actions):
                assert (line["repeat_of"], shown) == (first_id, kept[: request.slots])
            else:
                assert "repeat_of" not in line
                held[str(request.unit_id)] = line["event_id"], shown
                decided.append(line["event_id"])
    for engine in engines:
        engine.close()
    assert sorted(line["event_id"] for line in logged(rig, "decisions")) == sorted(decided)


def test_equal_purchases_on_several_visits_all_reach_the_first_decision(rig):
    with in_thread(rig.store) as http:
        body = {"observation": [1], "unit_id": "kim"}
        answers = [http.post("/decide", json=body | more).json() for more in ({}, {}, {"event_id": "mine"})]
        answers += http.post("/decide", json=[body, body]).json()
        answers.append(http.post("/invocations", json=body).json())
        for answer in answers * 2:  # each is sent twice, and counts once
            assert http.post("/reward", json={"event_id": answer["event_id"], "reward": 10}).is_success
        assert [metric(http, f"{name}_total") for name in ("decisions", "repeats")] == [1, 5]
    first = answers[0]
    assert [answer["repeat_of"] for answer in answers[:3]] == [None, first["event_id"], first["event_id"]]
    assert {(answer["action"], answer["action_prob"]) for answer in answers} == {
        (first["action"], 0.33333333333)
    }
    assert {name: row["reward"] for name, row in rows(rig).items()} == {first["event_id"]: 60}


@pytest.mark.slow
def test_a_simulation_goes_by_its_clock_and_never_reaches_the_real_database(rig):
    rig.configure(sticky={"duration": "3h", "postgres": "unset"}, rewards={"wait": "90m"})
    with Simulation(rig.config) as loop:
        visits, results = [], []
        for _ in range(4):
            visits.append(loop.decide([1], unit_id="kim"))
            loop.reward(visits[-1].event_id, 5)
            results.append(loop.end_window())
    assert [decision.repeat_of for decision in visits] == [None, *[visits[0].event_id] * 2, None]
    assert [(result.rows, result.mean_reward) for result in results if result.rows] == [(1, 10)]


@pytest.mark.slow
def test_a_purchase_hours_after_a_repeat_holds_no_window_back(rig):
    with Simulation(rig.configure(rewards={"wait": "6h"}).config) as loop:
        results = []
        for hour in range(13):
            for unit in UNITS if hour < 2 else ():
                if (decision := loop.decide([1], unit_id=unit)).repeat_of:
                    loop.reward(decision.event_id, 1, after="4h")
            results.append(loop.end_window())
    assert [(result.rows, result.mean_reward) for result in results if result.rows] == [(40, 1)]
    assert [result.held_back for result in results if result.held_back] == []


def test_a_unit_of_the_holdout_has_one_decision_too_and_keeps_what_the_rule_first_gave(rig):
    engine = Engine(rig.configure(baseline={"holdout": 0.5}).store)
    first = actions(engine, baseline_action="a")
    assert actions(engine, baseline_action="b") == first
    joined = rows(rig, engine).values()
    assert (len(joined), {row["action"] for row in joined if row["holdout"]}) == (len(UNITS), {"a"})


def test_a_request_without_a_unit_is_refused_and_assigns_nobody(rig):
    engine, known = Engine(rig.store), DecisionRequest(observation=[1], unit_id="kim")
    with pytest.raises(RequestError, match="Item 2: unit_id is missing") as refused:
        engine.decide([known, DecisionRequest(observation=[1])])
    assert (refused.value.status, visit(engine).get("repeat_of")) == (422, None)


def test_the_loser_of_a_race_answers_as_the_winner_did_and_logs_no_decision(rig, monkeypatch):
    winner, loser, won = Engine(rig.store), Engine(rig.store), []

    def overtaken(requests, planned, decide=loser.decider.decide_columns):
        won.append(visit(winner, requests.unit_ids[0]))
        return decide(requests, planned)

    monkeypatch.setattr(loser.decider, "decide_columns", overtaken)
    assert actions(loser) == [line["action"] for line in won]
    winner.close(), loser.close()
    assert [line["event_id"] for line in logged(rig, "decisions")] == [line["event_id"] for line in won]


@pytest.mark.parametrize(
    ("database", "then"),
    [
        *(("sqlite", then) for then in ("repeats", "retries", "is chosen for again")),
        pytest.param("dynamodb", "repeats", marks=pytest.mark.slow),
    ],
)
def test_a_crash_between_the_insert_and_the_log_keeps_the_action_and_the_decision(
    rig, request, monkeypatch, database, then
):
    if database == "dynamodb":
        rig = on_dynamodb(request.getfixturevalue("cloud"))
        rig.clock.time = START
    crashed, other = Engine(rig.store), Engine(rig.store)
    monkeypatch.setattr(crashed.spool, "write", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        visit(crashed, event_id="first", actions=["a"])
    fields = {"repeats": {}, "retries": {"event_id": "first"}, "is chosen for again": {"actions": ["b"]}}[
        then
    ]
    line = visit(other, **fields)
    other.reward({"event_id": line["event_id"], "reward": 1})
    rig.clock.time += timedelta(seconds=31)
    other.sticky.log_abandoned()
    earned = {name: (row["action"], row["reward"]) for name, row in rows(rig, other).items()}
    chosen_again = {"first": ("a", 0), line["event_id"]: ("b", 1)}
    assert earned == (chosen_again if "actions" in fields else {"first": ("a", 1)})
    assert other.sticky.assignments.unlogged() == []


def test_while_the_database_is_away_a_client_falls_back_on_what_it_last_got(rig, monkeypatch):
    rig.clock.time = now()
    monkeypatch.setattr(sticky_module, "PAUSE_SECONDS", 0)
    with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
        client.decide([1], unit_id="kim", actions=["a"])
        with monkeypatch.context() as outage:
            outage.setattr(SqliteTable, "look_up", lambda *_: 1 / 0)
            assert http.post("/decide", json={"observation": [1], "unit_id": "kim"}).status_code == 503
            assert http.post("/reward", json={"event_id": "earlier", "reward": 1}).is_success
            asked = [{}, {"unit_id": "lee"}, {"exclude": ["a"]}, {"actions": ["b", "c"]}]
            got = [client.decide([1], **{"unit_id": "kim", "baseline_action": "b"} | more) for more in asked]
        assert [(one.action, one.fallback) for one in got] == [("a", True), *[("b", True)] * 3]
        assert client.decide([1], unit_id="kim").action == "a"
    assert len(logged(rig, "decisions")) == 1


@pytest.mark.parametrize("catalogue", [None, "items.csv"])
def test_a_clients_fallback_keeps_an_action_by_the_servers_rules(tmp_path, monkeypatch, catalogue):
    (tmp_path / "items.csv").write_text("id,price\na,1\nb,2\nc,3\nd,4\ne,5\n")
    rig = Rig(tmp_path, actions=None if catalogue else list("abcde"), sticky="28d", catalogue=catalogue)
    requests = [
        {"action_features": {"c": {"discount": 1}}},  # the menu, unless there is a catalogue
        {"unit_id": " Zoe\u0308"},
        {"slots": 2},
        {"slots": 3},
    ]
    with LocalClient(rig.config) as client:
        held = client.decide([1], unit_id="Zo\u00eb", actions=["a", "b"], slots=2).slate
        assert client.decide([1], unit_id="Zo\u00eb").action == held[0]  # a repeat of one place
        monkeypatch.setattr(SqliteTable, "look_up", lambda *_: 1 / 0)
        usual = {"unit_id": "Zo\u00eb", "baseline_action": ["c", "d", "e"], "slots": 1}
        got = [client.decide([1], **usual | fields) for fields in requests]
    assert all(decision.fallback for decision in got)
    expected = [held[:1] if catalogue else ("c",), held[:1], held, ("c", "d", "e")]
    assert [decision.slate for decision in got] == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_local_client_shares_its_units_with_its_parent(rig):
    file = rig.folder / "child.json"
    with LocalClient(rig.config) as client:
        before = [client.decide([1], unit_id=unit).action for unit in UNITS[:20]]
        if not (child := os.fork()):
            try:
                client.decide([1], unit_id="someone")
                time.sleep(0.3)  # so that the parent has closed its connection
                file.write_text(json.dumps([client.decide([1], unit_id=unit).action for unit in UNITS]))
            finally:
                os._exit(0)
    os.waitpid(child, 0)
    with LocalClient(rig.config) as client:
        after = [client.decide([1], unit_id=unit).action for unit in UNITS]
        with pytest.raises(BanditflowError, match="unit_id is missing"):
            client.decide([1])
    assert (json.loads(file.read_text()), after[:20]) == (after, before)


@pytest.mark.slow
def test_a_rollback_counts_the_units_of_the_bad_model_and_can_release_them(rig, monkeypatch):
    monkeypatch.setattr(release, "SERVER_LAG_SECONDS", 0)
    rig.clock.time = now()
    good, bad = two_models(rig)
    for model_id, units in ((good, UNITS[:10]), (bad, UNITS[10:])):
        deploy.force(rig.store, model_id, "", model_id)
        engine = Engine(rig.store)
        for unit in units:
            visit(engine, unit)
    with monkeypatch.context() as outage:
        outage.setattr(SqliteTable, "page", lambda *_: 1 / 0)
        unreached = banditflow("rollback", rig.config, "--release")
    assert (unreached["live_model_id"], unreached["units_holding"], unreached["units_released"]) == (
        good,
        None,
        0,
    )
    assert banditflow("rollback", rig.config, "--from", bad)["units_holding"] == 30
    assert banditflow("release", rig.config, "--dry-run") == {"units_holding": 30, "units_released": 0}
    assert banditflow("rollback", rig.config, "--from", bad, "--release")["units_released"] == 30
    lines = [visit(Engine(rig.store), unit) for unit in UNITS[9:11]]
    assert [(line["model_id"], "repeat_of" in line) for line in lines] == [(good, True), (good, False)]
    assert banditflow("release", rig.config, "--all")["units_released"] == 40


def test_erasure_pruning_and_export_reach_the_assignments(rig):
    rig.clock.time = now() - timedelta(days=29)
    visit(engine := Engine(rig.store), "long-gone")
    rig.clock.time = now()
    stays = visit(engine, "lee")
    for event_id in ("kims-first", "kims-second"):
        visit(engine, event_id=event_id)
        engine.reward({"event_id": event_id, "reward": 1})
    engine.spool.ship()
    erased = banditflow("erase", rig.config, "--unit", "kim")
    assert (erased["assignments"], erased["decisions"]) == (1, 1)
    files = [file for file in (rig.folder / "store").rglob("*") if file.is_file()]
    assert [file for file in files if b"kims-" in file.read_bytes()] == []
    [held] = banditflow("assignments", rig.config, "--unit", "kim", "lee", "long-gone")["assignments"]
    assert (held["unit_id"], held["actions"], held["event_id"]) == (
        "lee",
        [stays["action"]],
        stays["event_id"],
    )
    assert [banditflow("prune", rig.config)["assignments"] for _ in range(2)] == [1, 0]


def test_a_held_item_is_kept_from_a_whole_catalogue_until_it_sells_out(tmp_path):
    def stock(sold_out=None):
        lines = (f"{number},{int(str(number) != sold_out)}\n" for number in range(1200))
        (tmp_path / "items.csv").write_text("id,stock\n" + "".join(lines))
        return Engine(Rig(tmp_path, actions=None, sticky="28d", catalogue=catalogue).store)

    catalogue = {"file": "items.csv", "where": "stock > 0"}
    first = visit(engine := stock(), slots=2)
    items = [place["action"] for place in first["slate"]]
    assert [place["action"] for place in visit(engine, slots=2)["slate"]] == items
    engine = stock(sold_out=items[1])
    assert visit(engine, actions=[items[1]])["action"] is None
    assert visit(engine)["repeat_of"] == first["event_id"]
    assert "repeat_of" not in visit(engine, slots=2)


@pytest.mark.slow
def test_windows_of_repeats_alone_raise_no_alarm_but_silence_does(rig):
    with Simulation(rig.config) as loop:
        kinds = []
        for window in range(7):
            for unit in UNITS if window < 4 else ():
                if not (decision := loop.decide([1], unit_id=unit)).repeat_of:
                    loop.reward(decision.event_id, 1)
            kinds.append({finding["kind"] for finding in loop.end_window().findings})
    assert (kinds[:4], kinds[-1]) == ([set()] * 4, {"no_decisions"})


@pytest.mark.slow
def test_the_gate_finds_no_false_gain_where_an_application_that_keeps_prices_itself_would():
    sticky, unaided = (
        [interval(seed, sticky=sticky)[0] > 0 for seed in range(2)] for sticky in (True, False)
    )
    assert (sum(sticky), sum(unaided)) == (0, 2)


@pytest.mark.slow
def test_the_price_test_of_the_docs_finds_each_kinds_price(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prices.yaml").write_text(examples("yaml", "price-test.md")[0])
    exec(examples("python", "price-test.md")[0], names := {})
    for kind, budget in names["budgets"].items():
        prices = [price for _, of_kind, price in names["yesterday"] if of_kind == kind]
        assert prices.count(budget) > 0.7 * len(prices)
