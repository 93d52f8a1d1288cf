"""Real servers for tests: in a thread, or as the command's own processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from banditflow.serving.access import Access
from banditflow.serving.app import Server
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from tests.rig import hours


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connect(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)


def in_thread(store, token=None, port=None, guarded=False):
    return app_in_thread(Server(store, Access(token, guarded)).app, port)


@contextmanager
def app_in_thread(app, port=None):
    port = port or free_port()
    http = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, access_log=False))
    thread = threading.Thread(target=http.run, daemon=True)
    thread.start()
    try:
        eventually(lambda: http.started)
        with connect(port) as client:
            yield client
    finally:
        http.should_exit = True
        thread.join()


@contextmanager
def as_process(config, port, *options):
    command = [sys.executable, "-m", "banditflow", "serve", str(config), "--port", str(port), *options]
    with (config.parent / "server.log").open("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        eventually(lambda: answers(port) or process.poll() is not None)
        assert process.poll() is None, (config.parent / "server.log").read_text()
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(port):
    try:
        with connect(port) as client:
            return client.get("/ping").is_success
    except httpx.TransportError:
        return False


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"banditflow_{name}" and labels.items() <= sample.labels.items()
    )


def logged(rig, role):
    files = [file for file in (rig.store.root / role).files() if file.name.endswith(".jsonl")]
    return [json.loads(line) for file in files for line in file.read().splitlines()]


def two_models(rig):
    """Two models that disagree: the second learned that c always pays."""
    rig.serve(0)
    rig.join(hours(0))
    first = train.run(rig.store, TrainOptions())
    rig.serve(1, pay=lambda _, action: int(action == "c"))
    rig.join(hours(1))
    return first.id, train.run(rig.store, TrainOptions(span=hours(1))).id
