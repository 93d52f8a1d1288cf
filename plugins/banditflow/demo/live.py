"""`banditflow up`: Airflow, the model server and steady demo traffic, until interrupted."""

import signal
from collections.abc import Callable
from urllib.parse import urlsplit

import httpx

from banditflow.demo import home as files
from banditflow.demo.stack import Stack
from banditflow.demo.traffic import visit
from banditflow.demo.world import SHUTTLE, World
from banditflow.experiment import Experiment
from banditflow.store.store import Store
from banditflow.times import now, show_time

VISITS_A_SECOND = 20


def run(home: files.Home, port: int, say: Callable[[str], None], ready: Callable[[str, str], None]) -> None:
    files.free_port(port)
    home.furnish(files.SHUTTLE.format(schedule="* * * * *", wait="2s", grace="3s", port=files.free_port()))
    experiment = Experiment.load(home.config)
    server_url = experiment.serving.url or f"http://127.0.0.1:{files.free_port()}"
    server_port = files.free_port(urlsplit(server_url).port or 80)
    with Stack(home.folder, port) as stack:
        for interruption in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(interruption, lambda *_: stack.stopping.set())
        say(f"Starting Airflow, which takes about half a minute. Logs are in {home.logs}")
        stack.start("model-server", ["banditflow", "serve", str(home.config), "--port", str(server_port)])
        stack.start_airflow()
        stack.await_answer(f"{server_url}/ping")
        ready(stack.url, server_url)
        with httpx.Client(base_url=server_url, trust_env=False, timeout=30) as client:
            _send_traffic(stack, client, Store(experiment), say)
        say("Stopping.")


def _send_traffic(stack: Stack, client: httpx.Client, store: Store, say: Callable[[str], None]) -> None:
    world = World(SHUTTLE, seed=int(now().timestamp()))
    minute = now().replace(second=0, microsecond=0)
    rewards: list[int] = []
    told = set(store.ledger.state().evaluations)
    while not stack.stopping.wait(0.25):
        stack.require_running()
        if (current := now().replace(second=0, microsecond=0)) > minute and rewards:
            serving = store.ledger.state().serving
            say(
                f"{show_time(minute)}  reward {sum(rewards) / len(rewards):.3f} over "
                f"{len(rewards)} decisions; serving {serving}"
            )
            minute, rewards = current, []
        rewards += [visit(client, world) for _ in range(VISITS_A_SECOND // 4)]
        for evaluation in store.ledger.state().evaluations.values():
            if evaluation.id not in told:
                told.add(evaluation.id)
                say(f"  {evaluation.sentence}")
