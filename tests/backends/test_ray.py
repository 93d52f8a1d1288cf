"""Trials on a real Ray cluster of a head and two workers, through a live Airflow."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

import httpx
import psutil
import pytest

from banditflow.demo import home
from tests.learners.own import scripted, visits_in
from tests.live.airflow import eventually, running
from tests.rig import HOUR, START
from tests.steps.test_trials import shown

pytestmark = pytest.mark.skipif("BANDITFLOW_RAY" not in os.environ, reason="needs .ci/suites/ray.sh")
TOKEN = secrets.token_hex(32)


@pytest.fixture
def head(cloud):
    """Its nodes reach the fake S3. Ray looks for an outward address unless all of this is set."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    environment = os.environ | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": TOKEN,
    }
    port = home.free_port()
    url, token = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {TOKEN}"}
    for _ in range(3):  # Ray gives a node 30 seconds to register, which a busy machine can miss
        with tempfile.TemporaryDirectory() as folder:  # a short path, for Ray's sockets
            command = [sys.executable, "-m", "tests.backends.ray_cluster", folder, str(port)]
            with (
                subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process,
                httpx.Client(base_url=url, headers=token, timeout=60) as client,
            ):
                if started(process, client):
                    yield client
                    return
    pytest.fail("Ray did not start.")


def started(process, client):
    eventually(lambda: process.poll() is not None or living_nodes(client) == 3, "Ray", 120)
    return process.poll() is None


def living_nodes(client):
    with suppress(httpx.TransportError):
        return client.get("/api/v0/nodes").text.count('"ALIVE"')


def test_three_trials_of_which_one_fails_one_is_cleared_and_loses_its_worker_and_the_best_is_deployed(
    head, cloud, tmp_path
):
    notes, project = tmp_path / "notes", tmp_path / "project"
    candidates = [
        {"name": "aimless", "learner": {"floor": 1}, "cpus": 0.5},
        {"name": "broken", "learner": scripted(tmp_path / "broken", script={"2": "raise"})},
        {"name": "good", "learner": scripted(notes, script={"3": "wait"}, times=2)},
    ]
    rig = cloud.configure(
        aws={"region": "us-east-1"},
        train={"memory_mb": 512},
        trials={"candidates": candidates, "max_failures": 0},
        ray={"python": sys.executable, "poll": 1, "evaluate": True},
    )
    rig.serve(0, events=600)
    home.write(project / "include" / "experiments" / "ray.yaml", rig.config.read_text())

    def jobs(label):
        listed = sorted(head.get("/api/jobs/").json(), key=lambda job: job["start_time"])
        return [job for job in listed if shown(rig, label)["id"] in job["submission_id"]]

    with running(project) as airflow:
        connection = {
            "connection_id": "ray_default",
            "conn_type": "http",
            "host": "127.0.0.1",
            "port": head.base_url.port,
        }
        airflow.call("POST", "/connections", **connection, password="wrong")
        run = airflow.trigger(rig.name, logical_date=START + HOUR)
        assert run.finish("failed")["pick_winner"] == "upstream_failed"
        assert "Give the cluster's token" in shown(rig, "good")["error"]

        airflow.call("PATCH", "/connections/ray_default", **connection, password=TOKEN)
        run.clear("trial")
        eventually(lambda: visits_in(notes) == [1, 2, 3], "the third iteration")
        eventually(
            lambda: run.mapped("trial") == {"aimless": "success", "broken": "failed", "good": "deferred"},
            "two to end",
        )
        reserved = [actor["required_resources"] for actor in actors(head) if actor["state"] == "ALIVE"]
        assert {"CPU": 1, "memory": 512 * 2**20} in reserved
        assert run.get("/taskInstances/trial/links?map_index=2")["extra_links"]["Remote job"].endswith(
            jobs("good")[0]["submission_id"]
        )
        run.clear(["trial", 2])
        eventually(
            lambda: visits_in(notes) == [1, 2, 3, 3] and jobs("good")[0]["status"] == "STOPPED", "a new job"
        )

        kill_worker_of(jobs("good")[1])
        assert run.finish()["deploy"] == "success"
        assert TOKEN not in run.log("trial") and "the weights diverged" in run.log("trial")

    good = shown(rig, "good")
    assert rig.state.serving.live == good["id"], (good, rig.state.choices)
    assert visits_in(notes) == [1, 2, 3, 3, 3, 4, 5, 6]
    assert [job["status"] for job in jobs("good")] == ["STOPPED", "FAILED", "SUCCEEDED"]
    _, lost, resumed = jobs("good")
    assert living_nodes(head) == 2 and lost["driver_node_id"] != resumed["driver_node_id"]
    assert (good["failures"], good["interruptions"]) == (0, 1)
    assert "Traceback" in shown(rig, "broken")["incidents"][-1]["traceback"]
    assert [
        job["status"] for job in head.get("/api/jobs/").json() if "evaluation" in job["submission_id"]
    ] == ["SUCCEEDED"]


def actors(head):
    return head.get("/api/v0/actors?detail=1").json()["data"]["result"]["result"]


def kill_worker_of(job):
    """Kill the node on which a job runs with all its processes, as when its machine is taken away."""
    ours = psutil.Process().children(recursive=True)
    for raylet in ours:
        with suppress(psutil.NoSuchProcess):
            if f"--node_id={job['driver_node_id']}" in raylet.cmdline():
                break
    else:
        pytest.fail("The job's node is not among this test's processes.")
    assert raylet.cwd().endswith(("first", "second"))
    processes = [raylet, *raylet.children(recursive=True)]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):  # so that none can report another's end
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
