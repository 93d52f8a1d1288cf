"""On `banditflow up`: how long after a window closes its model is served."""

import json
import signal
import statistics
import subprocess
import sys
import time
from datetime import datetime
from tempfile import TemporaryDirectory

import httpx

from banditflow.config.experiment import Experiment
from banditflow.demo.home import free_port
from banditflow.store.store import Store
from banditflow.times import now
from benchmarks.report import figure, heading

DEPLOYS = 3
GIVE_UP_SECONDS = 900


def first_seen(server: str) -> dict[int, datetime]:
    """When the server first answered with each revision."""
    seen: dict[int, datetime] = {}
    deadline = time.monotonic() + GIVE_UP_SECONDS
    with httpx.Client(trust_env=False) as client:
        while len(seen) <= DEPLOYS and time.monotonic() < deadline:
            seen.setdefault(client.get(f"{server}/model").json()["revision"], now())
            time.sleep(0.1)
    return seen


def main() -> None:
    with TemporaryDirectory() as home:
        command = [
            sys.executable,
            "-m",
            "banditflow",
            "up",
            "--home",
            home,
            "--port",
            str(free_port()),
            "--json",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as up:
            assert up.stdout
            try:
                addresses = json.loads(up.stdout.readline())
                seen = first_seen(addresses["server"])
            finally:
                up.send_signal(signal.SIGINT)
        store = Store(Experiment.load(addresses["config"]))
        state, delays = store.ledger.state(), []
        for deployment in state.deployments[:DEPLOYS]:
            model = state.models[state.evaluations[deployment.evaluation_id or ""].model_id]
            closed = model.learned_until + store.experiment.rewards.delay
            delays.append((seen[deployment.serving.revision] - closed).total_seconds())
    heading("From a window's close to its model being served")
    figure(f"Median of {len(delays)} deploys", statistics.median(delays), form="{:.1f} s")
    figure("Slowest", max(delays), form="{:.1f} s")


if __name__ == "__main__":
    main()
