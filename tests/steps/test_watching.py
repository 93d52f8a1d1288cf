"""The one judgement, its alerts, and recovery. Each test starts from a copy of one healthy experiment."""

import html
import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from banditflow.cli.commands import app
from banditflow.errors import ConfigError, HealthError
from banditflow.evaluation.rulings import Ruling
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.summary import ExperimentSummary, monitor_changes
from banditflow.report.page import render
from banditflow.steps import deploy, evaluate, monitor
from banditflow.storage.connections import webhook_of
from banditflow.store.ledger.records import Evaluation
from banditflow.times import to_ms
from tests.rig import HOUR, START, Rig, by_sign, decision, hours, reward
from tests.serving.servers import free_port, in_thread, metric
from tests.steps.fields import messages_in


def at(rig, hour):
    """Set the clock to when this hour's window has closed."""
    rig.clock.time = START + (hour + 1.5) * HOUR
    return rig


def cycle(rig, hour, **traffic):
    return at(rig, hour).cycle(hour, **traffic)


def joined(rig, hour, **traffic):
    at(rig, hour).serve(hour, **traffic)
    with suppress(HealthError):
        rig.join(hours(hour))
    return rig


def levels(rig):
    return {finding.kind: finding.level for finding in check_condition(rig.store).findings}


def clicks(pay):
    return lambda seen, action: pay(seen, action) or None


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("healthy"))
    for hour in range(2):
        cycle(rig, hour, pay=clicks(by_sign))
    return rig.folder / "store"


@pytest.fixture
def live(learned, rig):
    shutil.copytree(learned, rig.folder / "store", ignore=shutil.ignore_patterns("spool"))
    return at(rig.configure(), 1)


def test_without_traffic_it_waits_and_with_fresh_data_it_is_well(live, tmp_path):
    assert check_condition(Rig(tmp_path / "new").store).name == "waiting"
    assert check_condition(live.store).name == "ok"
    assert levels(at(live, 3)) == {}
    assert levels(at(live, 4)) == {"overdue": "alarm"}
    assert check_condition(live.configure(schedule=None).store).name == "waiting"


@pytest.mark.parametrize(
    ("traffic", "kinds", "code"),
    [
        ({"pay": lambda *seen: 0.3 * by_sign(*seen)}, {"reward_drop"}, "reward_drop"),
        ({"sent": lambda seen: [None, seen[1]]}, {"reward_drop", "feature_change"}, "feature_missing"),
        ({"sent": lambda seen: [seen[0] * 1000, seen[1]]}, {"feature_change"}, "feature_scale"),
        ({"events": 0}, {"no_decisions"}, "no_decisions"),
        ({"pay": lambda *_: None}, {"no_rewards"}, "feed_dead"),
        ({"pay": lambda *_: 0}, {"no_rewards"}, "only_zeros"),
        ({"delay": 900}, {"held_back"}, "came_late"),
    ],
)
def test_a_fault_is_an_alarm_in_its_first_window_and_clears(live, traffic, kinds, code):
    if traffic.get("events") == 0:
        at(live, 2).join(hours(2))
    else:
        joined(live, 2, **traffic)
    condition = check_condition(live.store)
    assert condition.name == "alarm"
    assert kinds <= set(levels(live))
    assert any(code in messages_in(finding) for finding in condition.findings)
    assert all(condition.lines())
    assert {finding.since for finding in condition.findings} == {hours(2).start}
    assert levels(joined(live, 3)) == {}


def test_an_unused_feature_and_a_lower_base_rate_are_no_finding(live):
    assert levels(joined(live, 2, sent=lambda seen: [seen[0], None])) == {}
    draws = random.Random(0)
    assert levels(joined(live, 3, pay=lambda *seen: by_sign(*seen) * (draws.random() < 0.6))) == {}


def test_numbers_in_quotes_are_no_finding_where_the_model_reads_them_alike(live):
    assert levels(joined(live, 2, sent=lambda seen: list(map(str, seen)))) == {}


def test_logs_that_were_never_usable_are_an_alarm(rig, tmp_path):
    at(rig, 0).log("decisions", [decision(n) for n in range(30)])
    rig.log("rewards", [reward(1), *(reward(f"other-{n}", second=1) for n in range(30))])
    rig.join(ignore_checks=["unplaced"])
    assert messages_in(check_condition(rig.store).findings[0])["cause_rewards_unmatched"] == {"lines": 30}
    assert levels(rig) == {"no_rewards": "alarm"}

    garbled = at(Rig(tmp_path / "garbled"), 0)
    garbled.log("decisions", [decision(n, action="z") for n in range(30)])
    with pytest.raises(HealthError):
        garbled.join()
    assert levels(garbled) == {"held_back": "alarm"}


def test_what_a_person_did_is_a_warning_once_it_has_lasted(live):
    deploy.exclude(live.store, hours(0), "bots")
    assert levels(live) == {"excluded_data": "warning"}
    deploy.exclude(live.store, hours(0), "", undo=True)
    deploy.rollback(live.store, "uniform", "", "someone")
    assert levels(live) == {}
    assert levels(joined(live, 4, events=20))["stalled"] == "warning"
    deploy.set_frozen(live.store, True, "sale", "someone")
    assert "frozen" not in levels(live)
    assert levels(joined(live, 7, events=20))["frozen"] == "warning"


def test_canaries_that_keep_running_out_are_a_warning(live):
    live.configure(gate={"canary": [0.5], "margin": 0})
    spec = evaluate.plan(live.store)
    for n, end in enumerate(["trails", *["ran_out"] * 4]):
        assert levels(live) == {}
        serving = live.state.serving
        ended = Evaluation(
            id=str(n),
            model_id=spec.model_id,
            verdict="not_enough_evidence",
            rulings=[Ruling(action="end_canary", model_id=spec.model_id, canary_end=end)],
            against_revision=serving.revision,
            proposal=serving,
        )
        deploy.apply(live.store, ended, str(n))
    assert levels(live) == {"stalled": "warning"}


def test_a_server_that_is_down_or_behind_is_an_alarm_and_its_metrics_hold_the_condition(live, tmp_path):
    assert levels(live.configure(serving={"url": f"http://127.0.0.1:{free_port()}"})) == {"server": "alarm"}
    behind = Rig(tmp_path / "behind")
    with in_thread(behind.store) as http:
        live.configure(serving={"url": str(http.base_url)})
        assert messages_in(check_condition(at(live, 2).store).findings[0])["server_behind"]["served"] == 0
        assert metric(http, "condition") == 1
    with in_thread(at(live, 5).store) as http:
        assert metric(http, "condition") == 3
        assert metric(http, "model_age_seconds") >= 4 * 3600
        assert metric(http, "window_reward") == live.state.timeline[-1].join.reward_sum / 300


def test_every_surface_shows_the_one_judgement(live):
    plain, checked = (
        CliRunner().invoke(app, ["status", str(live.config), "--json", *more]) for more in ([], ["--check"])
    )
    answer = json.loads(plain.stdout)
    assert (plain.exit_code, checked.exit_code, answer["condition"]) == (0, 1, "alarm")
    assert (
        json.loads(CliRunner().invoke(app, ["monitor", str(live.config), "--json"]).stdout)["findings"]
        == answer["findings"]
    )
    assert answer["findings"][0]["sentence"] in html.unescape(render(at(live, 9).store, "plotly.js"))


def test_one_message_opens_and_one_clears_and_an_outage_only_delays_them(live, receiver, caplog):
    monitor.run(at(live, 4).store)  # before there is a webhook
    live.configure(monitor={"webhook": "chat", "recover": False})
    with ThreadPoolExecutor(4) as runs:
        list(runs.map(monitor.run, [at(live, 4).configure().store for _ in range(4)]))
    assert receiver.told == [("overdue", "open")]
    [body] = receiver.bodies
    assert body["text"].startswith("Alarm in test: Nothing is joined after 2025-03-01 02:00")
    assert body["attachments"][0]["content"]["body"][0]["inlines"][0]["text"] == body["text"]

    for receiver.status, hour, pay in ((503, 4, lambda *_: None), (302, 5, by_sign)):
        monitor.run(joined(live, hour, pay=pay).store)
    assert (len(receiver.told), "s3cret" in caplog.text, "answered 503" in caplog.text) == (1, False, True)
    assert ExperimentSummary(live.store).as_json()["undelivered"] == 3
    receiver.status = 200
    monitor.run(live.store), monitor.run(live.store)
    assert receiver.told[1:] == [("overdue", "cleared"), ("no_rewards", "open"), ("no_rewards", "cleared")]


def test_a_store_that_has_gone_is_told_once_although_it_cannot_record_that(live, receiver):
    monitor.run(live.configure(monitor={"webhook": "chat"}).store)
    (live.folder / "store").rename(live.folder / "away")
    for _ in range(2):
        assert monitor.run(live.configure().store).findings[0].kind == "store"
    assert not (live.folder / "store").exists()
    (live.folder / "away").rename(live.folder / "store")
    assert monitor.run(live.configure().store).name == "ok"
    assert receiver.told == [("store", "open"), ("store", "cleared")]


def test_a_webhook_is_a_connection_in_any_of_its_spellings(rig, monkeypatch):
    with pytest.raises(ConfigError, match="secret") as refusal:
        rig.configure(monitor={"webhook": "https://chat.example/s3cret"})
    assert "s3cret" not in str(refusal.value)
    for fields in (
        {"conn_type": "slackwebhook", "host": "chat.example", "password": "a/b"},
        {"conn_type": "slackwebhook", "password": "https://chat.example/a/b"},
        {"conn_type": "http", "host": "https://chat.example/a/b"},
        {"conn_type": "http", "host": "chat.example/a/b", "schema": "https"},
    ):
        assert webhook_of(fields).url == "https://chat.example/a/b"
    for uri in ("slackwebhook://:a%2Fb@chat.example", "http://https%3A%2F%2Fchat.example%2Fa%2Fb"):
        monkeypatch.setenv("AIRFLOW_CONN_CHAT", uri)
        assert rig.store.session.webhook("chat").url == "https://chat.example/a/b"


def test_an_alarm_freezes_once_so_that_a_persons_word_stands(live):
    deploy.set_frozen(live.store, True, "", "alarm/scheduled__x/deploy/1")  # by a DAG of that name
    deploy.set_frozen(live.store, False, "", "alarm/99999999999999")
    joined(live.configure(monitor={"on_alarm": "freeze"}), 2, pay=lambda *seen: 0.1 * by_sign(*seen))
    [change] = monitor_changes(live.store, monitor.run(live.store))
    assert (change["cause"], change["by"]["kind"]) == ("freeze", "monitor")
    assert (live.state.serving.frozen, live.state.serving.explore) == (True, 0)
    deploy.set_frozen(live.store, False, "", "someone")
    monitor.run(joined(live, 3, pay=lambda *seen: 0.1 * by_sign(*seen)).store)
    assert not live.state.serving.frozen


def test_an_alarm_that_an_old_release_answered_is_not_answered_again(live):
    joined(live.configure(monitor={"on_alarm": "freeze"}), 2, pay=lambda *seen: 0.1 * by_sign(*seen))
    deploy.set_frozen(live.store, True, "An alarm: reward_drop.", f"alarm/{to_ms(hours(2).end)}")
    deploy.set_frozen(live.store, False, "", "someone")
    monitor.run(joined(live, 3, pay=lambda *seen: 0.1 * by_sign(*seen)).store)
    assert (levels(live)["reward_drop"], live.state.serving.frozen) == ("alarm", False)


def test_an_alarm_falls_back_to_the_rule(live):
    with pytest.raises(ConfigError, match="baseline"):
        live.configure(monitor={"on_alarm": "baseline"})
    live.configure(baseline=True)
    at(live, 2).log("decisions", [decision(f"x{n}", 7300) for n in range(300)], hour=2)
    live.log("rewards", [reward(f"x{n}", 0.1 * (n % 2), 7301) for n in range(300)], hour=2)
    live.join(hours(2))
    monitor.run(live.store)
    assert live.state.serving.live == "baseline"


def test_a_rollback_is_named_as_the_cause_and_freezes_nothing(live):
    deploy.rollback(live.configure(monitor={"on_alarm": "freeze"}).store, "uniform", "", "someone")
    condition = monitor.run(joined(live, 2).store)
    assert "drop_by_hand" in messages_in(condition.findings[0])
    assert not live.state.serving.frozen


def test_a_lost_feature_stays_an_alarm_while_much_of_the_reward_is_missing(live):
    joined(live, 2, sent=lambda seen: [None, seen[1]])
    assert levels(joined(live, 3, pay=lambda *_: 0.8)) == {"reward_drop": "alarm"}


def test_one_old_pause_hides_no_outage(live):
    at(joined(live, 240), 241).join(hours(241))
    assert levels(live) == {"no_decisions": "alarm"}


def test_a_cost_that_rises_is_a_fall(rig):
    for hour, every in enumerate((30, 30, 5)):
        calls = itertools.count()
        joined(rig, hour, pay=lambda *_, calls=calls, every=every: -int(next(calls) % every == 0))
    assert levels(rig) == {"reward_drop": "alarm"}
