"""Trials on a real Ray head, through a live Airflow."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from banditflow.demo import home
from tests.learners.own import scripted, visits_in
from tests.live.airflow import eventually, running
from tests.rig import HOUR, START, Rig
from tests.steps.test_trials import shown

pytestmark = pytest.mark.skipif("BANDITFLOW_RAY" not in os.environ, reason="needs .ci/suites/ray.sh")
TOKEN = secrets.token_hex(32)


@pytest.fixture
def head():
    """Ray looks for cloud metadata and an outward address unless all of this is set."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with tempfile.TemporaryDirectory() as folder:  # a short path, for Ray's sockets
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": TOKEN,
        }
        port = home.free_port()
        options = (
            f"--node-ip-address=127.0.0.1 --dashboard-host=127.0.0.1 --dashboard-port={port} --num-cpus=3"
        )
        command = f"start --head --block --disable-usage-stats {options} --object-store-memory=100000000"
        ray = str(Path(sys.executable).with_name("ray"))
        url, token = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {TOKEN}"}
        for _ in range(3):  # Ray gives its own node 30 seconds to register, which a busy machine can miss
            with (
                subprocess.Popen([ray, *command.split(), f"--temp-dir={folder}"], env=environment) as process,
                httpx.Client(base_url=url, headers=token) as client,
            ):
                try:
                    if started(process, client):
                        yield client
                        return
                finally:
                    process.terminate()
        pytest.fail("Ray did not start.")


def started(process, client):
    """The dashboard answers before the node has registered."""

    def has_a_node():
        with suppress(httpx.TransportError):
            return "ALIVE" in client.get("/api/v0/nodes").text

    eventually(lambda: process.poll() is not None or has_a_node(), "Ray", 120)
    return process.poll() is None


def test_three_trials_of_which_one_fails_one_is_cleared_and_preempted_and_the_best_is_deployed(
    head, tmp_path
):
    notes, project = tmp_path / "notes", tmp_path / "project"
    candidates = [
        {"name": "aimless", "learner": {"floor": 1}, "cpus": 0.5},
        {"name": "broken", "learner": scripted(tmp_path / "broken", script={"2": "raise"})},
        {"name": "good", "learner": scripted(notes, script={"3": "wait"}, times=2)},
    ]
    rig = Rig(
        tmp_path,
        store=str(tmp_path / "store"),
        schedule=None,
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
        run = airflow.trigger("test", logical_date=START + HOUR)
        assert run.finish("failed")["pick_winner"] == "upstream_failed"
        assert "Give the cluster's token" in shown(rig, "good")["error"]

        airflow.call("PATCH", "/connections/ray_default", **connection, password=TOKEN)
        run.clear("trial")
        eventually(lambda: visits_in(notes) == [1, 2, 3], "the third iteration")
        eventually(
            lambda: run.mapped("trial") == {"aimless": "success", "broken": "failed", "good": "deferred"},
            "two to end",
        )
        assert run.get("/taskInstances/trial/links?map_index=2")["extra_links"]["Remote job"].endswith(
            jobs("good")[0]["submission_id"]
        )
        run.clear(["trial", 2])
        eventually(
            lambda: visits_in(notes) == [1, 2, 3, 3] and jobs("good")[0]["status"] == "STOPPED", "a new job"
        )

        supervisor = eventually(lambda: supervisor_of(head, jobs("good")[1]), "the job's supervisor")
        supervisor.kill()  # as when its node is taken away
        assert run.finish()["deploy"] == "success"
        assert TOKEN not in run.log("trial") and "the weights diverged" in run.log("trial")

    good = shown(rig, "good")
    assert rig.state.serving.live == good["id"]
    assert visits_in(notes) == [1, 2, 3, 3, 3, 4, 5, 6]
    assert [job["status"] for job in jobs("good")] == ["STOPPED", "FAILED", "SUCCEEDED"]
    assert (good["failures"], good["interruptions"]) == (0, 1)
    assert "Traceback" in shown(rig, "broken")["incidents"][-1]["traceback"]
    assert [
        job["status"] for job in head.get("/api/jobs/").json() if "evaluation" in job["submission_id"]
    ] == ["SUCCEEDED"]


def supervisor_of(head, job):
    actors = head.get("/api/v0/actors").json()["data"]["result"]["result"]
    named = {actor["pid"] for actor in actors if actor["name"].endswith(job["submission_id"])}
    return next((ours for ours in psutil.Process().children(recursive=True) if ours.pid in named), None)
