"""`banditflow demo`: backdated traffic through the real server, and a run of the real DAG per window."""

import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import httpx
import uvicorn

from banditflow.config.experiment import Experiment, last_closed_window
from banditflow.demo import home as files
from banditflow.demo.runs import airflow_runs, forget_earlier_demo, latest_outcome
from banditflow.demo.shop import Shop
from banditflow.demo.simulation import WindowOutcome
from banditflow.demo.traffic import browse, visit
from banditflow.demo.world import SHUTTLE, World
from banditflow.serving.app import Server
from banditflow.store.store import Store
from banditflow.times import SetClock, now

EVENTS = 1000
HOUR = timedelta(hours=1)


def replay(home: files.Home, windows: int, *, catalogue: bool = False) -> Iterator[WindowOutcome]:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    home.empty()
    template = files.SHOP if catalogue else files.SHUTTLE
    home.furnish(template.format(schedule="@hourly", wait="10m", grace="2m", port=listener.getsockname()[1]))
    if catalogue:
        (shop := Shop(seed=0)).write_catalogue(home.config.with_name("items.csv"))
        act = partial(browse, shop=shop)
    else:
        act = partial(visit, world=World(SHUTTLE, seed=0))
    experiment = Experiment.load(home.config)
    forget_earlier_demo(store := Store(experiment))
    first = last_closed_window(experiment, now()).end - windows * HOUR
    server = Server(Store(experiment, clock := SetClock(first)))
    with (
        airflow_runs(home, {}) as run,
        _serving(server, listener),
        httpx.Client(base_url=experiment.serving.url or "", trust_env=False, timeout=60) as client,
    ):
        for number in range(windows):
            start, paid = first + number * HOUR, 0
            for event in range(EVENTS):
                clock.time = start + HOUR * event / EVENTS
                paid += act(client, event_id=f"{number}-{event}")
            server.spool.ship()
            run(experiment.name, start + HOUR)
            yield latest_outcome(store, paid / EVENTS)
    # Its server has ended, which `status` would take for an outage.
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
