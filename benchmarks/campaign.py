"""A campaign's batch, its join by unit, and how well a limit is kept and used."""

import json
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
import numpy as np
import yaml

from banditflow.config.experiment import Experiment, windows_of
from banditflow.simulation import Simulation
from banditflow.steps import join_plan
from banditflow.steps.options import JoinOptions
from banditflow.store.store import Store
from banditflow.times import SetClock
from benchmarks import report

CUSTOMERS, EVENTS, WINDOWS, SEEDS, LIMIT = 1_000_000, 10_000, 4, 5, 0.2
ACTIONS = ("nothing", "reminder", "coupon")
CUSTOMERS_QUERY = """
SELECT 'customer-' || n AS unit_id, ['new', 'regular', 'lapsed'][n % 3 + 1] AS segment, random() AS thrift,
    n % 90 AS days, ['FR', 'BE'][n % 2 + 1] AS country FROM range($count) AS _(n)
"""
COMMAND = "from banditflow.cli import main; main()"
_PEAK = """
import atexit, sys
def print_peak():
    [peak] = (line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(peak, file=sys.stderr)
atexit.register(print_peak)
"""


class Measured(NamedTuple):
    output: str
    seconds: float
    processor: float
    gigabytes: float


def measured(program: str, arguments: list[str], folder: str) -> Measured:
    """Run a Python program in a new process."""
    began, before = time.monotonic(), sum(os.times()[2:4])
    command = [sys.executable, "-c", _PEAK + program, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    seconds, processor = time.monotonic() - began, sum(os.times()[2:4]) - before
    return Measured(done.stdout, seconds, processor, int(done.stderr.split()[-1]) / 1e6)


def configured(folder: str, **settings: Any) -> Experiment:
    given = {"name": "campaign", "store": "store", "actions": list(ACTIONS), "max_share": {"coupon": LIMIT}}
    (config := Path(folder, "campaign.yaml")).write_text(yaml.safe_dump(given | settings))
    return Experiment.load(config)


def windows(loop: Simulation, seed: int, count: int) -> list[tuple[float, float]]:
    """For each, the coupon's share; and its gain over a random allocation, as a part of the best one's."""
    random, results = np.random.default_rng(seed), []
    for number in range(count):
        segment, thrift, days = (
            random.integers(3, size=EVENTS),
            random.random(EVENTS),
            random.integers(90, size=EVENTS),
        )
        gain = 0.05 + 0.25 * thrift + 0.15 * (segment == 2)  # the coupon helps everybody
        seen = zip(
            np.array(["new", "regular", "lapsed"])[segment].tolist(),
            thrift.tolist(),
            days.tolist(),
            strict=True,
        )
        decisions = [
            loop.decide({"segment": a, "thrift": b, "days": c}, event_id=f"{seed}-{number}-{n}")
            for n, (a, b, c) in enumerate(seen)
        ]
        given = np.array([decision.action == "coupon" for decision in decisions])
        for n in np.flatnonzero(random.random(EVENTS) < 0.05 + 0.1 * (segment == 1) + gain * given):
            loop.reward(decisions[n].event_id, 1)
        loop.end_window()
        best = np.sort(gain)[-given.sum() :]
        results.append((given.mean(), (gain[given].mean() - gain.mean()) / (best.mean() - gain.mean())))
    return results


def limit() -> None:
    runs = []
    for seed in range(SEEDS):
        with TemporaryDirectory() as folder, Simulation(configured(folder)) as loop:
            runs.append(windows(loop, seed, WINDOWS))
    shares, gains = np.transpose(runs)
    report.heading(f"A limit of {LIMIT:.0%}, in {WINDOWS} windows of {EVENTS:,} decisions with {SEEDS} seeds")
    report.figure("the furthest that a window's share is off, in points", 100 * np.abs(shares - LIMIT).max())
    for case, part in (("second window", gains[1]), ("all later windows", gains[2:])):
        report.figure(
            f"of the best allocation's gain, {case}",
            part.mean(),
            peer="at random 0%",
            form="{:.1%}",
        )


def batch_and_joins() -> None:
    with TemporaryDirectory() as folder:
        with Simulation(experiment := configured(folder)) as loop:
            windows(loop, 0, 1)
            shutil.copytree(loop.experiment.store, experiment.store)
        duckdb.sql(CUSTOMERS_QUERY, params={"count": CUSTOMERS}).to_parquet(f"{folder}/customers.parquet")
        arguments = ["decide", "campaign.yaml", "customers.parquet", "out.parquet", "--json"]
        batch = json.loads(measured(COMMAND, arguments, folder).output)
        copies = sum(
            file.read_bytes().count(b'"customer-7"') for file in Path(folder, "store").rglob("*.jsonl")
        )
        report.heading(f"A batch of {CUSTOMERS:,} customers, by a model with a limit")
        report.figure("copies of a decision in the store", copies)
        times = {match: _join_seconds(folder, match, batch) for match in ("event_id", "unit_id")}
        peer = f"by event {times['event_id']:.1f} s"
        report.figure(
            "their join by unit, with 30% orders",
            times["unit_id"],
            peer=peer,
            form="{:.1f} s",
        )


def _join_seconds(folder: str, match: str, batch: dict[str, Any]) -> float:
    experiment, at = (
        configured(folder, rewards={"match": match, "wait": "1d"}, logs={"rewards": match}),
        datetime.fromisoformat(batch["decided_at"]),
    )
    Path(folder, match).mkdir()
    orders = f"SELECT {match}, 1 AS reward, {at.timestamp()} + 3600 * (1 + random()) AS timestamp"
    duckdb.sql(
        f"COPY ({orders} FROM '{folder}/out.parquet' WHERE hash(unit_id) % 10 < 3) "
        f"TO '{folder}/{match}/orders.json'"
    )
    store = Store(experiment, SetClock(at + timedelta(days=2)))
    [spec] = join_plan.plan_range(store, JoinOptions(windows_of(store.experiment).around(at)))
    with TemporaryDirectory() as output:
        return report.cpu_seconds(lambda: spec.run(store, Path(output)))


def main() -> None:
    limit()
    batch_and_joins()


if __name__ == "__main__":
    main()
