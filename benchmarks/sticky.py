"""What a repeat costs, beside a decision. With BANDITFLOW_POSTGRES, on that database too."""

import asyncio
import os
import random
import time
import uuid
from tempfile import TemporaryDirectory
from typing import Any

from pydantic_core import to_json

from banditflow import Experiment, Simulation
from banditflow.serving.app import Server
from banditflow.store.store import Store
from benchmarks import report
from benchmarks.catalogue_speed import ask

EVENTS, REQUESTS, ROUNDS = 2000, 300, 7
PRICES = [9, 12, 15, 19]


def visitor(draws: random.Random) -> dict[str, Any]:
    return {"country": draws.choice(["de", "fr", "us"]), "age": draws.randrange(18, 80)}


def seconds(server: Server, bodies: list[bytes]) -> tuple[float, float]:
    """Return the processor time and the elapsed time of one request."""
    started = time.perf_counter()
    processor = report.cpu_seconds(lambda: asyncio.run(ask(server, bodies)))
    return processor / len(bodies), (time.perf_counter() - started) / len(bodies)


def main() -> None:
    draws = random.Random(0)
    settings: dict[str, Any] = {"without sticky": None, "SQLite": "28d"}
    if address := os.environ.get("BANDITFLOW_POSTGRES"):
        os.environ["AIRFLOW_CONN_BENCHMARK"] = address
        settings["PostgreSQL"] = {"duration": "28d", "postgres": "benchmark"}
    with Simulation(Experiment(name="prices", store="unused", actions=PRICES)) as loop:
        for _ in range(EVENTS):
            decision = loop.decide(seen := visitor(draws))
            loop.reward(decision.event_id, decision.action * (draws.random() < seen["age"] / 400))
        loop.end_window()
        trained, times = Store(loop.experiment), {}
        for database, sticky in settings.items():
            with TemporaryDirectory() as folder:
                places = {"store": f"{folder}/store", "serving": {"spool": f"{folder}/spool"}}
                server = Server(
                    Store(Experiment(name=uuid.uuid4().hex, actions=PRICES, sticky=sticky, **places))
                )
                server.decider.load(trained.ledger.state().serving, trained.outputs)
                for turn in range(ROUNDS):
                    units = (f"{turn}-{number}" for number in range(REQUESTS))
                    bodies = [to_json({"observation": visitor(draws), "unit_id": unit}) for unit in units]
                    for kind in ("decision", "repeat") if sticky else ("decision",):
                        times.setdefault(f"a {kind}, {database}", []).append(seconds(server, bodies))
                if server.sticky:
                    server.sticky.assignments.delete_all()
                server.close()
    for clock, title in enumerate(("Processor time", "Elapsed time")):
        report.heading(f"{title} of /decide, one request at a time; the best of {ROUNDS} rounds")
        best = {case: min(turn[clock] for turn in turns) for case, turns in times.items()}
        for case, spent in best.items():
            ratio = spent / best["a decision, without sticky"]
            report.figure(case, 1000 * spent, peer=f"{ratio:.2f} of a plain decision", form="{:.2f} ms")


if __name__ == "__main__":
    main()
