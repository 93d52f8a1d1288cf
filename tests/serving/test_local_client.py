import gc
import inspect
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from banditflow import BanditflowError, Client, Contexts, LocalClient
from banditflow.serving.spool import locked
from banditflow.steps import deploy
from tests.serving.servers import eventually, in_thread, logged, two_models

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def ids(rig, role):
    return sorted(line["event_id"] for line in logged(rig, role) if not line["event_id"][0].isdecimal())


def visit(client, event_id):
    decision = client.decide([1, 0.5], event_id=event_id)
    client.reward(event_id, 1)
    return decision


def test_it_answers_and_logs_as_the_server_does(rig):
    rig.configure(baseline={"holdout": 0.5})
    options = {"baseline_action": "a", "event_id": "same", "unit_id": 7.0, "exclude": {"c"}}
    with in_thread(rig.store) as server, Client(str(server.base_url), timeout=60) as remote:
        theirs = remote.decide({"x": np.float32(0.5), "y": (1, float("nan"))}, **options)
    with LocalClient(rig.config) as client:
        assert client.decide({"x": np.float32(0.5), "y": (1, float("nan"))}, **options) == theirs
        with pytest.raises(BanditflowError, match="baseline_action is missing"):
            client.decide([1])
    one, other = (line | {"timestamp": 0} for line in logged(rig, "decisions"))
    assert one == other
    with pytest.raises(BanditflowError, match="closed"):
        client.reward("same", 1)
    for name in ("decide", "reward", "flush", "close"):
        assert inspect.signature(getattr(LocalClient, name)) == inspect.signature(getattr(Client, name))


@pytest.mark.slow
def test_threads_lose_nothing_while_it_follows_the_ledger_and_ships(rig):
    first, second = two_models(rig)
    deploy.force(rig.store, first, "", "first")
    threads = set(threading.enumerate())
    with LocalClient(rig.configure(serving={"flush": 0}).config) as client, ThreadPoolExecutor(8) as pool:
        sent = []

        def models():
            sent.extend(batch := [f"v{len(sent) + n}" for n in range(100)])
            return {decision.model_id for decision in pool.map(lambda name: visit(client, name), batch)}

        assert models() == {first}
        deploy.force(rig.store, second, "", "second")
        eventually(lambda: models() == {second})
        eventually(lambda: ids(rig, "decisions") == ids(rig, "rewards") == sorted(sent))
    assert set(threading.enumerate()) <= threads


@pytest.mark.slow
def test_forked_processes_decide_follow_and_ship_each_line_once(rig):
    first, second = two_models(rig)
    deploy.force(rig.store, first, "", "first")
    fork = multiprocessing.get_context("fork")
    swapped = fork.Event()

    def child(name):
        assert visit(client, name).model_id in (first, second)
        swapped.wait()
        eventually(lambda: client._engine.decider.serving.live == second)
        client.close()

    with LocalClient(rig.config) as client:
        visit(client, "parent")
        children = [fork.Process(target=child, args=(f"child-{n}",), daemon=True) for n in range(3)]
        spool = client._engine.spool
        with spool._lock, client._send_lock, locked(spool.folder / "shipping.lock"):  # as its threads may
            for child in children:
                child.start()
        client.flush()
        assert "parent" in ids(rig, "decisions")
        deploy.force(rig.store, second, "", "second")
        swapped.set()
        for child in children:
            child.join(120)
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert ids(rig, "decisions") == ids(rig, "rewards") == ["child-0", "child-1", "child-2", "parent"]


def test_a_killed_parents_lines_are_shipped_although_its_child_lives(rig):
    fork = multiprocessing.get_context("fork")
    child = fork.Value("i", 0)

    def parent():
        client = LocalClient(rig.config)
        visit(client, "orphaned")
        if not os.fork():
            child.value = os.getpid()
            signal.pause()
        eventually(lambda: child.value)
        os.kill(os.getpid(), signal.SIGKILL)

    (process := fork.Process(target=parent)).start()
    eventually(lambda: process.exitcode is not None)
    try:
        LocalClient(rig.config).close()
    finally:
        os.kill(eventually(lambda: child.value), signal.SIGKILL)
    assert ids(rig, "decisions") == ["orphaned"]


def test_an_outage_falls_back_once_the_spool_is_full_and_loses_nothing(rig):
    client = LocalClient(rig.configure(serving={"spool": "spool", "spool_mb": 1, "flush": "1h"}).config)
    (rig.folder / "store").rename(rig.folder / "away")
    big = {"text": "x" * 600_000}
    assert not client.decide(big, event_id="kept", baseline_action="a").fallback
    assert client.decide(big, event_id="refused", baseline_action="a").fallback
    with pytest.raises(ConnectionError, match="spool is full"):
        client.decide(big, event_id="refused")
    with pytest.raises(ConnectionError, match="stay in the spool"):
        client.flush()
    (rig.folder / "away").rename(rig.folder / "store")
    client.reward("kept", 1)  # it waits in memory, so soon after a refusal
    del client
    gc.collect()  # one that is never closed ships too
    assert (ids(rig, "decisions"), ids(rig, "rewards")) == (["kept"], ["kept", "refused"])


def test_a_fork_while_another_thread_is_inside_a_decision_does_not_hang(rig, monkeypatch):
    inside, go = threading.Event(), threading.Event()
    compute, parent = Contexts._lengths.func, os.getpid()

    def slowly(contexts):
        if os.getpid() == parent:
            inside.set(), go.wait(60)
        return compute(contexts)

    two_models(rig)
    with LocalClient(rig.config) as client, ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(Contexts._lengths, "func", slowly)
        thread.submit(visit, client, "parent")
        assert inside.wait(60)
        child = multiprocessing.get_context("fork").Process(target=visit, args=(client, "child"))
        child.start(), child.join(30)
        go.set(), child.kill()
    assert child.exitcode == 0
