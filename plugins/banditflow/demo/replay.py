"""`banditflow demo`: replay past traffic, and run the real DAG after each window."""

import json
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import uvicorn

from banditflow.config.experiment import Experiment, last_closed_window, windows_of
from banditflow.demo.home import SHOP_FILE, SHUTTLE_FILE, Home, airflow_environment, write
from banditflow.demo.traffic import PURCHASE_WEIGHT, Customers, Shop, visit
from banditflow.demo.world import SHUTTLE, WindowOutcome, World
from banditflow.errors import DataError
from banditflow.serving.app import Server
from banditflow.store.machine import accept_store, spool_folder
from banditflow.store.store import Store
from banditflow.times import MILLISECOND, SetClock, now, show_time

EVENTS = 1000
_CAMPAIGN = Path(__file__).with_name("campaign")
HOUR = timedelta(hours=1)


def replay(home: Home, windows: int, *, catalogue: bool = False) -> Iterator[WindowOutcome]:
    """Replay hours of traffic through the real server, and yield the outcome of each."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    home.empty()
    port = listener.getsockname()[1]
    if catalogue:
        home.write_project_files(SHOP_FILE.format(purchase_weight=PURCHASE_WEIGHT, port=port))
    else:
        home.write_project_files(SHUTTLE_FILE.format(schedule="@hourly", wait="10m", grace="2m", port=port))
    world = Shop(home.config.with_name("items.csv"), seed=0) if catalogue else World(SHUTTLE, seed=0)
    experiment = Experiment.load(home.config)
    store = Store(experiment)
    forget_earlier_demo(store)
    first_start = last_closed_window(experiment, now()).end - windows * HOUR
    clock = SetClock(first_start)
    server = Server(Store(experiment, clock))
    with (
        _airflow_runs(home, variables={}) as run_dag,
        _serving(server, listener),
        httpx.Client(base_url=experiment.serving.url or "", trust_env=False, timeout=60) as client,
    ):
        for number in range(windows):
            start = first_start + number * HOUR
            total_reward = 0.0
            for event in range(EVENTS):
                clock.time, event_id = start + HOUR * event / EVENTS, f"{number}-{event}"
                if isinstance(world, Shop):
                    total_reward += world.browse(client, event_id, clock.time)
                else:
                    total_reward += visit(client, world, event_id)
            server.spool.ship()
            if isinstance(world, Shop):
                world.update_catalogue()
            # The DAG gets the replay's time, or it would take purchases that are yet to come for missing.
            run_dag(
                experiment.name,
                start + HOUR,
                clock=start + HOUR + experiment.rewards.delay if catalogue else None,
            )
            reward = total_reward / EVENTS
            yield _latest_outcome(store, reward, None if catalogue else 1 - reward)
    # Remove `serving` from the file, or `status` would report the stopped server as an outage.
    home.config.write_text(re.sub(r"(?m)^serving:.*\n( .*\n)*", "", home.config.read_text()))


@contextmanager
def _serving(server: Server, listener: socket.socket) -> Iterator[None]:
    http = uvicorn.Server(uvicorn.Config(server.app, log_level="warning", timeout_keep_alive=600))
    thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        http.should_exit = True
        thread.join()


def replay_campaign(home: Home, days: int) -> Iterator[WindowOutcome]:
    """Replay days of the e-mail campaign, each with a run of both DAGs, and yield their outcomes."""
    home.empty()
    home.write_project_files((_CAMPAIGN / "campaign.yaml").read_text(encoding="utf-8"))
    write(home.dag_file, (_CAMPAIGN / "campaign.py").read_text(encoding="utf-8"))
    experiment, database = Experiment.load(home.config), home.folder / "include" / "warehouse.db"
    store, customers = Store(experiment), Customers(database)
    forget_earlier_demo(store)
    windows = [last_closed_window(experiment, now())]
    while len(windows) < days:
        windows.insert(0, windows_of(experiment).around(windows[0].start - MILLISECOND))
    connection = {"AIRFLOW_CONN_WAREHOUSE": json.dumps({"conn_type": "sqlite", "host": str(database)})}
    with _airflow_runs(home, connection) as run_dag:

        def send(morning: datetime) -> tuple[float, float]:
            run_dag("campaign_send", morning, clock=morning + timedelta(seconds=1))
            return customers.respond(morning)

        pending_results = [send(windows[0].start)]
        for window in windows:
            # The next morning's e-mail goes out before this window's wait is over.
            if window != windows[-1]:
                pending_results.append(send(window.end))
            margin, coupon_share = pending_results.pop(0)
            run_dag("campaign", window.end, clock=window.end + experiment.rewards.delay)
            yield _latest_outcome(store, margin, None, f"{coupon_share:.1%} got a coupon. ")


@contextmanager
def _airflow_runs(home: Home, variables: Mapping[str, str]) -> Iterator[Callable[..., None]]:
    """Start `dag_runner`, and yield a function that has it run a DAG for a date."""
    log = home.logs / "airflow.log"
    command = [sys.executable, "-m", "banditflow.demo.dag_runner", str(home.dag_file)]
    environment, pipe = {**airflow_environment(home.folder), **variables}, subprocess.PIPE
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=output, text=True, env=environment
        ) as airflow,
    ):

        def run_dag(dag_id: str, date: datetime, clock: datetime | None = None) -> None:
            assert airflow.stdin and airflow.stdout
            times = [moment.isoformat() for moment in (date, clock) if moment]
            print(dag_id, *times, file=airflow.stdin, flush=True)
            if not airflow.stdout.readline().strip().lower().endswith("success"):
                raise DataError(f"The run of {dag_id} for {show_time(date)} failed. Its log is {log}.")

        yield run_dag


def forget_earlier_demo(store: Store) -> None:
    """Drop what this machine keeps of a demo whose store lay at the same path, unshipped lines included."""
    accept_store(store)
    for file in spool_folder(store).glob("*.jsonl"):
        file.unlink()


def _latest_outcome(store: Store, reward: float, regret: float | None, note: str = "") -> WindowOutcome:
    state = store.ledger.state()
    evaluation = list(state.evaluations.values())[-1]
    return WindowOutcome(
        reward=reward,
        regret=regret,
        verdict=evaluation.verdict,
        sentence=note + evaluation.sentence,
        live_model_id=state.serving.live,
        headline=state.numbered(evaluation.headline),
    )
