"""Servers that share a real PostgreSQL give each unit one action, whatever happens to them or to it."""

import itertools
import json
import os
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import httpx
import psycopg
import pytest

from banditflow import Client
from banditflow.serving import sticky
from banditflow.serving.decider import Decider
from banditflow.serving.engine import Engine
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, release
from banditflow.store.assignments.sql import TABLE
from banditflow.times import now
from tests.airflow.test_dag import run as run
from tests.live.airflow import sql
from tests.rig import Rig, banditflow
from tests.serving.servers import as_process, connect, eventually, free_port, in_thread, logged, two_models
from tests.store.test_assignments import on_postgres

pytestmark = pytest.mark.slow
CUT = """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
WHERE datname = '{}' AND pid <> pg_backend_pid()"""


@pytest.fixture
def rig(rig, postgres, monkeypatch):
    rig.clock.time = now()
    return on_postgres(rig, postgres, monkeypatch)


def ask(port, unit_id, **fields):
    with connect(port) as http:
        return http.post("/decide", json={"observation": [1, 0], "unit_id": unit_id} | fields)


@contextmanager
def locked(url, mode):
    with psycopg.connect(url) as connection:
        connection.execute(f"LOCK TABLE {TABLE} IN {mode} MODE")
        yield


def waiting(url):
    return sql(url, f"SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{TABLE}'::regclass")[0][
        0
    ]


def test_of_two_servers_that_insert_at_once_one_wins(rig, postgres):
    lines = Decider(rig.store).decide([DecisionRequest(observation=[1], event_id=n) for n in range(20)])
    drawing = {line["action"]: line["event_id"] for line in lines}
    with in_thread(rig.store) as one, in_thread(rig.store) as other, ThreadPoolExecutor() as threads:
        with locked(postgres, "EXCLUSIVE"):  # both may look, find nothing and draw, but neither may insert
            calls = [
                threads.submit(ask, http.base_url.port, "kim", event_id=event_id)
                for http, event_id in ((one, drawing["a"]), (other, drawing["b"]))
            ]
            eventually(lambda: waiting(postgres) == 2)
        winner, loser = sorted(
            (call.result().json() for call in calls), key=lambda one: bool(one["repeat_of"])
        )
    assert (loser["action"], loser["repeat_of"]) == (winner["action"], winner["event_id"])
    assert [line["event_id"] for line in logged(rig, "decisions")] == [winner["event_id"]]


def test_no_unit_changes_its_action_through_kills_deploys_and_cut_connections(rig, postgres):
    models, ports, done = two_models(rig), [free_port(), free_port()], threading.Event()
    settings = rig.store.experiment.model_dump(mode="json", include={"store", "sticky"})
    machines = [Rig(rig.folder / str(port), serving={"spool": "spool"}, **settings) for port in ports]
    answers, units = [], [itertools.count() for _ in ports]

    def visit(port, numbers):
        """Ask for new units, as the other server's callers do, and for old ones with other features."""
        with connect(port) as http:
            while not done.wait(0.02):
                newest = next(numbers)
                for unit in (newest, newest // 2):
                    body = {"observation": [(-1) ** len(answers), 0], "unit_id": unit}
                    with suppress(httpx.TransportError):
                        answers.append((port, unit, http.post("/decide", json=body)))

    def await_decisions(model_id, port=None):
        """Wait until a server has made further first choices by this model."""
        start = len(answers)

        def count():
            bodies = (
                answer.json() for at, _, answer in answers[start:] if port in (None, at) and answer.is_success
            )
            return sum((body["model_id"], body["repeat_of"]) == (model_id, None) for body in bodies)

        eventually(lambda: count() >= 20)

    with ExitStack() as running, ThreadPoolExecutor(4) as threads:

        def start(index):
            return running.enter_context(as_process(machines[index].config, ports[index]))

        servers = [start(0), start(1)]
        callers = [threads.submit(visit, *pair) for pair in list(zip(ports, units, strict=True)) * 2]
        try:
            await_decisions(None)
            for index, model_id in enumerate(models):
                os.kill(servers[index].pid, signal.SIGKILL), servers[index].wait()
                deploy.force(rig.store, model_id, "a test", model_id)
                await_decisions(model_id, ports[1 - index])
                servers[index] = start(index)
                sql(postgres, CUT.format(postgres.rpartition("/")[2]))
                await_decisions(model_id)
            deploy.rollback(rig.store, None, "a test", "back")
            await_decisions(models[0])
        finally:
            done.set()
        [caller.result() for caller in callers]
        [(server.terminate(), server.wait(60)) for server in servers]
    rig.clock.time = now() + timedelta(seconds=sticky.FOR_REQUESTS.log_within_seconds)
    later = Engine(rig.store)
    later.sticky.log_abandoned(), later.close()

    given, decided = defaultdict(set), defaultdict(set)
    for _, unit, answer in answers:
        if answer.is_success:
            body = answer.json()
            given[unit].add((body["action"], body["repeat_of"] or body["event_id"]))
    for line in logged(rig, "decisions"):
        if "unit_id" in line:
            decided[line["unit_id"]].add((line["action"], line["event_id"]))
    assert {answer.status_code for *_, answer in answers} <= {200, 503}
    assert {len(choices) for choices in decided.values()} == {1}
    assert given == {unit: decided[unit] for unit in given}
    assert len(answers) > 2 * len(given) > 200


def test_while_the_database_is_away_nobody_gets_a_second_price(rig, postgres, postgres_server, monkeypatch):
    monkeypatch.setattr(sticky, "PAUSE_SECONDS", 0)
    name = postgres.rpartition("/")[2]
    with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
        client.decide([1], unit_id="kim", actions=["a"])
        sql(postgres_server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        sql(postgres_server, CUT.format(name))
        with in_thread(rig.store) as restarted:
            refusals = [ask(one.base_url.port, unit) for one in (http, restarted) for unit in ("kim", "lee")]
            fallback = client.decide([1], unit_id="kim", baseline_action="b")
            sql(postgres_server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
            assert [ask(one.base_url.port, "kim").json()["action"] for one in (http, restarted)] == ["a", "a"]
    assert [refusal.status_code for refusal in refusals] == [503] * 4
    assert psycopg.conninfo.conninfo_to_dict(postgres)["password"] not in refusals[-1].text
    assert (fallback.action, fallback.fallback, len(logged(rig, "decisions"))) == ("a", True, 1)


def test_a_database_that_hangs_gives_a_503_and_holds_up_no_other_route(rig, postgres):
    with in_thread(rig.store) as http, ThreadPoolExecutor() as threads, locked(postgres, "ACCESS EXCLUSIVE"):
        call = threads.submit(ask, http.base_url.port, "kim")
        eventually(lambda: waiting(postgres))
        assert http.post("/reward", json={"event_id": "earlier", "reward": 1}).is_success
        assert not call.done()
        assert call.result().status_code == 503


def test_an_emptied_database_is_no_new_start(rig, postgres):
    with in_thread(rig.store) as http:
        assert ask(http.base_url.port, "kim").is_success
        assert banditflow("doctor", rig.config)["ok"]
        sql(postgres, f"TRUNCATE {TABLE}")
        assert ask(http.base_url.port, "kim").status_code == 503
    checks = json.loads(banditflow("doctor", rig.config, check=False).stdout)["checks"]
    assert [check["setting"] for check in checks if not check["ok"]] == ["sticky"]


def test_a_server_that_starts_without_its_store_goes_on_with_the_database(rig):
    rig.configure(serving={"spool": "spool"})
    deploy.force(rig.store, two_models(rig)[0], "a test", "first")
    with in_thread(rig.store) as http:
        first = ask(http.base_url.port, "kim").json()
    (rig.folder / "store").rename(rig.folder / "away")
    with in_thread(rig.configure().store) as http:
        assert ask(http.base_url.port, "kim").json()["repeat_of"] == first["event_id"]
        assert ask(http.base_url.port, "lee").json()["model_id"] == first["model_id"]
    assert not (rig.folder / "store").exists()


@pytest.mark.xdist_group("dag")
def test_a_rollback_from_the_form_releases_units_through_airflows_connection(rig, run, monkeypatch):
    monkeypatch.setattr(release, "SERVER_LAG_SECONDS", 0)
    deploy.force(rig.store, two_models(rig)[1], "a test", "bad")
    with in_thread(rig.store) as http:
        assert ask(http.base_url.port, "kim").json()["model_id"]
    assert run(action="rollback", model_id="uniform", release=True)["deploy"] == "success"
    with in_thread(rig.configure().store) as http:
        answer = ask(http.base_url.port, "kim").json()
    assert (answer["model_id"], answer["repeat_of"]) == (None, None)
