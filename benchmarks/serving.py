"""/decide on one worker, with the default model on shuttle and logging on, beside a constant answer."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import uvloop
from fastapi import FastAPI

from banditflow.config.experiment import Experiment
from banditflow.demo.world import SHUTTLE, World
from banditflow.serving.requests import DecisionRequest
from banditflow.simulation import Simulation
from benchmarks.report import figure, heading

CONNECTIONS = 64
SECONDS = 3
ROUNDS = 3
STEADY_RATE, STEADY_ROUNDS = 1200, 9
peer = FastAPI()


@peer.post("/decide")
async def constant(request: DecisionRequest) -> dict[str, str | float]:
    return {"action": "1", "action_prob": 0.5, "event_id": "e", "model_id": "m"}


def train(config: Path, world: World) -> None:
    config.write_text(
        json.dumps({"name": "bench", "store": "store", "actions": world.actions, "gate": False})
    )
    with Simulation(config) as loop:
        for _ in range(5):
            for observation, best in [world.arrive() for _ in range(2000)]:
                decision = loop.decide(observation)
                loop.reward(decision.event_id, world.pay(decision.action, best))
            loop.end_window()
        shutil.copytree(loop.experiment.store, Experiment.load(config).store)


@contextmanager
def serving(*command: str) -> Iterator[tuple[int, int]]:
    """Gives the port and the process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    whole = [sys.executable, "-m", *command, "--port", str(port)]
    with subprocess.Popen(whole, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not _listens(port):
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def load(port: int, requests: Iterator[bytes], rate: float | None = None) -> list[float]:
    """Each request's latency. With a rate, that counts from when it was due, so no stall is hidden."""
    began, latencies = time.perf_counter() + 0.1, []
    schedule = iter(began + np.arange(int(rate * SECONDS)) / rate) if rate else None

    async def connection() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.sleep(began - time.perf_counter())
        while (due := next(schedule, np.inf) if schedule else time.perf_counter()) < began + SECONDS:
            if due > time.perf_counter():
                await asyncio.sleep(due - time.perf_counter())
            due = min(due, time.perf_counter())
            writer.write(next(requests))
            assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
            latencies.append(time.perf_counter() - due)
        writer.close()

    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return latencies


def rates(port: int, process: int, requests: Iterator[bytes]) -> tuple[float, float]:
    """Requests a second, and a second of the server's processor time, which other load hardly changes."""

    def used() -> float:
        fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before, count = used(), len(uvloop.run(load(port, requests)))
    return count / SECONDS, count / (used() - before)


def main() -> None:
    world = World(SHUTTLE, seed=0)
    head = b"POST /decide HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    bodies = [json.dumps({"observation": world.arrive()[0]}).encode() for _ in range(1000)]
    requests = cycle([head % len(body) + body for body in bodies])
    with TemporaryDirectory() as folder:
        train(config := Path(folder) / "bench.yaml", world)
        with (
            serving("banditflow", "serve", str(config)) as ours,
            serving("uvicorn", "benchmarks.serving:peer", "--no-access-log") as theirs,
        ):
            rounds = [(rates(*ours, requests), rates(*theirs, requests)) for _ in range(ROUNDS)]
            (rate, by_cpu), (peer_rate, peer_by_cpu) = np.median(rounds, axis=0)
            steady = [
                [
                    np.quantile(uvloop.run(load(port, requests, STEADY_RATE)), 0.99)
                    for port, _ in (ours, theirs)
                ]
                for _ in range(STEADY_ROUNDS)
            ]
            p99, peer_p99 = 1000 * np.median(steady, axis=0)
    heading(f"/decide, one worker, {CONNECTIONS} connections")
    figure(
        "Requests a second",
        rate,
        peer=f"constant answer: {peer_rate:,.0f}",
        form="{:,.0f}",
    )
    figure("Requests a processor second", by_cpu, peer=f"constant answer: {peer_by_cpu:,.0f}", form="{:,.0f}")
    figure(
        f"p99 at {STEADY_RATE:,} a second ({p99:.1f} ms): times the peer's",
        p99 / peer_p99,
        peer=f"constant answer: {peer_p99:.1f} ms",
    )


if __name__ == "__main__":
    main()
