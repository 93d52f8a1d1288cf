import itertools
import os
import signal
import threading
from datetime import timedelta

import httpx
import pytest

from banditflow.errors import DataError
from banditflow.serving.app import Server
from banditflow.serving.spool import Spool
from banditflow.steps import deploy
from banditflow.times import Span, now
from tests.rig import HOUR
from tests.serving.servers import (
    answers,
    as_process,
    connect,
    eventually,
    free_port,
    in_thread,
    logged,
    metric,
    two_models,
)


class Outage:
    """Puts a file where the store's folder was, so that nothing in it can be read or written."""

    def __init__(self, rig):
        self._store, self._aside = rig.folder / "store", rig.folder / "aside"

    def __enter__(self):
        self._store.rename(self._aside)
        self._store.write_bytes(b"")

    def __exit__(self, *_):
        self._store.unlink()
        self._aside.rename(self._store)


class Load:
    """Clients that keep asking, and note what was acknowledged."""

    def __init__(self, port):
        self.decided, self.rewarded, self.faults = {}, set(), []
        self._port, self._numbers, self._done = port, itertools.count(), threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(6)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def goes_on(self):
        target = len(self.rewarded) + 200
        eventually(lambda: len(self.rewarded) > target)

    def was_answered_by(self, model_id):
        eventually(lambda: model_id in [answer["model_id"] for answer in list(self.decided.values())[-20:]])

    def _run(self):
        with connect(self._port) as http:
            while not self._done.is_set():
                event_id = f"load-{next(self._numbers)}"
                try:
                    reply = http.post("/decide", json={"observation": [1, 0.5], "event_id": event_id})
                    self.decided[event_id] = reply.raise_for_status().json()
                    http.post("/reward", json={"event_id": event_id, "reward": 1}).raise_for_status()
                    self.rewarded.add(event_id)
                except httpx.HTTPError as fault:
                    self.faults.append(fault)
                    self._done.wait(0.1)


@pytest.mark.slow
def test_every_acknowledged_event_is_joined_once_after_swaps_an_outage_and_kill_9(rig):
    rig.configure(serving={"spool": "spool", "flush": "0.25s"})
    first, second = two_models(rig)
    port, began = free_port(), now()
    with Load(port) as load:
        with as_process(rig.config, port, "--workers", "2") as server:
            load.goes_on()
            load.faults.clear()
            for model_id in (first, second):
                deploy.force(rig.store, model_id, "", owner=model_id)
                load.was_answered_by(model_id)
            with connect(port) as http:
                eventually(lambda: metric(http, "revision") == 2)
                assert len(load.decided) <= metric(http, "decisions_total")  # over both workers
                eventually(lambda: second in (rig.folder / "spool/test/last-good/serving.json").read_text())
                (outage := Outage(rig)).__enter__()
                eventually(lambda: metric(http, "ship_failures_total") and metric(http, "model_stale"))
            load.goes_on()
            assert not load.faults
            os.killpg(server.pid, signal.SIGKILL)
        with as_process(rig.config, port, "--workers", "2") as server:  # the store is still away
            load.goes_on()
            load.was_answered_by(second)
            outage.__exit__()
            load.goes_on()
            server.kill()  # the supervisor alone: its workers must ship, and let go of the port
            eventually(lambda: not answers(port))
            eventually(lambda: not list((rig.folder / "spool/test").glob("*.jsonl")))
    assert load.faults
    rig.clock.time = now() + 2 * HOUR
    joined = rig.join(Span(start=began, end=now() + timedelta(minutes=1)))
    rows = rig.rows(joined)
    assert {event_id: rows[event_id]["action"] for event_id in load.decided} == {
        event_id: answer["action"] for event_id, answer in load.decided.items()
    }
    assert {rows[event_id]["rewards"] for event_id in load.rewarded} == {1}
    assert {fate for fate, count in joined.counts.items() if count} == {"decisions_used", "rewards_used"}


@pytest.mark.parametrize("harm", [lambda file: file.write_text("{}"), lambda file: file.unlink()])
@pytest.mark.slow
def test_a_model_that_does_not_load_leaves_the_last_good_one(rig, caplog, harm):
    first, second = two_models(rig)
    deploy.force(rig.store, first, "", owner="first")
    server = Server(rig.store)
    deploy.force(rig.store, second, "", owner="second")
    [file] = (rig.folder / "store/models" / second).glob("*/policy.json")
    whole = file.read_bytes()
    harm(file)
    with pytest.raises(DataError, match=second):
        server.decider.refresh()
    assert server.decider.serving.live == first
    with in_thread(rig.store) as http:  # a restart, too
        eventually(lambda: "stays in service" in caplog.text)
        assert metric(http, "model_stale") == 1
        assert metric(http, "model_load_failures_total") > 1
        assert http.post("/decide", json={"observation": [1, 0]}).json()["model_id"] == first
        assert second in caplog.text
        file.write_bytes(whole)
        eventually(
            lambda: http.get("/model").json()["model_id"] == second and not metric(http, "model_stale")
        )


def test_a_full_spool_refuses_loudly_until_the_store_is_back(rig, caplog):
    rig.configure(serving={"spool": "spool", "spool_mb": 1, "flush": "0.25s"})
    rig.serve(0, events=1)
    body = {"observation": ["x" * 300_000]}
    with in_thread(rig.store) as http:
        with Outage(rig):
            replies = [http.post("/decide", json=body | {"event_id": n}) for n in range(5)]
            eventually(lambda: metric(http, "spool_bytes") > 900_000)
        eventually(lambda: http.post("/decide", json=body | {"event_id": "later"}).is_success)
    assert [reply.status_code for reply in replies] == [200, 200, 200, 503, 503]
    assert "serving.spool_mb" in replies[3].json()["detail"]
    assert "the spool is full" in caplog.text
    assert [line["event_id"] for line in logged(rig, "decisions")] == ["0-0", "0", "1", "2", "later"]


def test_files_ship_oldest_first_and_a_torn_line_does_not(rig, monkeypatch):
    rig.configure(serving={"spool": "spool"}).serve(0, events=1)
    spool, shipped = Spool(rig.store), []
    with Outage(rig):
        for number in range(3):
            spool.write("decisions", [{"n": number}])
            with pytest.raises(OSError, match="directory"):
                spool.ship()
    with max(spool.folder.glob("*.jsonl")).open("ab") as file:
        file.write(b'{"n": ')
    monkeypatch.setattr(rig.store.logs, "append", lambda role, name, lines, *_: shipped.append(lines))
    Spool(rig.store).ship()
    assert shipped == [b'{"n":0}\n', b'{"n":1}\n', b'{"n":2}\n']
