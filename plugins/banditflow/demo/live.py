"""`banditflow up`: Airflow, the model server and steady demo traffic, until interrupted."""

import re
import signal
from collections.abc import Callable

import httpx

from banditflow.client import token_from_environment
from banditflow.config.experiment import Experiment
from banditflow.demo.home import SHUTTLE_FILE, Home, free_port
from banditflow.demo.replay import forget_earlier_demo
from banditflow.demo.stack import SQLITE, Stack, postgresql
from banditflow.demo.traffic import visit
from banditflow.demo.world import SHUTTLE, World
from banditflow.errors import ConfigError, DataError
from banditflow.monitoring.alerts import payload_of
from banditflow.store.store import Store
from banditflow.times import now, show_time

VISITS_PER_SECOND = 20
TICKS_PER_SECOND = 4


def run(
    home: Home,
    port: int,
    database_url: str | None,
    report: Callable[[str], None],
    ready: Callable[[str, str], None],
) -> None:
    """Start everything, call `ready` with Airflow's and the server's address, and send traffic."""
    free_port(port, "Give another --port.")
    database = SQLITE if database_url is None else postgresql(database_url)
    home.write_project_files(
        SHUTTLE_FILE.format(schedule="* * * * *", wait="2s", grace="3s", port=free_port())
    )
    experiment = Experiment.load(home.config)
    server_port = _server_port(experiment, home)
    if not (home.folder / "store").exists() and experiment.store == str(home.folder / "store"):
        forget_earlier_demo(Store(experiment))
    server_url = f"http://127.0.0.1:{server_port}"
    token = token_from_environment()
    with Stack(home.folder, port, database=database) as stack:
        for interruption in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(interruption, lambda *_: stack.stopping.set())
        report(f"Starting Airflow, which takes about half a minute. Logs are in {home.logs}")
        stack.start("model-server", ["banditflow", "serve", str(home.config), "--port", str(server_port)])
        stack.start_airflow()
        stack.wait_until_responding(f"{server_url}/ping")
        ready(stack.url, server_url)
        headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
        with httpx.Client(base_url=server_url, headers=headers, trust_env=False, timeout=30) as client:
            _send_traffic(home, stack, client, Store(experiment), report)
        report("Stopping.")


def _server_port(experiment: Experiment, home: Home) -> int:
    if not (url := experiment.serving.url):
        return free_port()
    local = re.fullmatch(r"http://(?:127\.0\.0\.1|localhost)(?::([1-9]\d{0,4}))?", url)
    if not local or (port := int(local[1] or 80)) > 65535:
        raise ConfigError(
            f"{home.config}: serving.url is {url!r}, but `banditflow up` runs this server itself. "
            "Give one like http://127.0.0.1:8081."
        )
    return free_port(
        port, f"If `banditflow up` runs already, stop it; else change serving.url in {home.config}."
    )


def _send_traffic(
    home: Home, stack: Stack, client: httpx.Client, store: Store, report: Callable[[str], None]
) -> None:
    world = World(SHUTTLE, seed=int(now().timestamp()))
    minute = now().replace(second=0, microsecond=0)
    rewards: list[int] = []
    reported_ids = {*store.ledger.state().evaluations, *store.ledger.state().alerts}
    last_error = ""
    while not stack.stopping.wait(1 / TICKS_PER_SECOND):
        stack.require_running()
        if (current := now().replace(second=0, microsecond=0)) > minute and rewards:
            serving = store.ledger.state().serving
            report(
                f"{show_time(minute)}  reward {sum(rewards) / len(rewards):.3f} over "
                f"{len(rewards)} decisions; serving {store.numbered(serving)}"
            )
            minute, rewards = current, []
        try:
            rewards += [
                visit(client, world, broken=home.broken.exists())
                for _ in range(VISITS_PER_SECOND // TICKS_PER_SECOND)
            ]
            last_error = ""
        except DataError as error:  # no reason to stop Airflow, which may run other experiments
            if str(error) != last_error:
                last_error = str(error)
                report(last_error)
        state = store.ledger.state()
        for evaluation in state.evaluations.values():
            if evaluation.id not in reported_ids:
                report(f"  {store.numbered(evaluation.sentence)}")
        for alert in state.alerts.values():
            if alert.id not in reported_ids:
                report(f"  {payload_of(store, alert)['text']}")
        reported_ids.update(state.evaluations, state.alerts)
