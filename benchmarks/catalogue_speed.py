"""Deciding and training among 100 catalogue items, where users and items have embeddings of 64 numbers."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import RootModel
from pydantic_core import to_json
from vowpalwabbit import Workspace

from banditflow.config.experiment import Experiment
from banditflow.jobs.train.spec import TrainSpec
from banditflow.serving.app import Server
from banditflow.store.catalogues import Catalogue
from banditflow.store.ledger.records import Serving
from banditflow.store.rows import ROWS_FILE, SCHEMA, RowRange
from banditflow.store.store import Store
from banditflow.times import from_ms
from benchmarks import report

ITEMS, OFFERED, WIDTH, USERS = 10_000, 100, 64, 100_000
ROWS, WINDOW_ROWS, PEER_ROWS, REQUESTS = 1_000_000, 250_000, 20_000, 2000
VW = "--cb_explore_adf --squarecb -q sa -b 22 --quiet"


class World:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.items, self.users = ((self.random.normal(size=(n, WIDTH)) / 8).round(4) for n in (ITEMS, USERS))
        self.ids = np.array([f"item-{number:05d}" for number in range(ITEMS)], object)

    def arrive(self) -> tuple[dict[str, Any], np.ndarray]:
        user, (first, step) = self.random.integers(USERS), self.random.integers(1, ITEMS // OFFERED, size=2)
        menu = (first * self.random.integers(ITEMS) + step * np.arange(OFFERED) + user) % ITEMS
        return {"user": f"user-{user}", "taste": self.users[user].tolist()}, menu

    def click(self, observation: dict[str, Any], item: int) -> float:
        return float(self.random.random() < 1 / (1 + np.exp(2 - 8 * self.items[item] @ observation["taste"])))

    def row(self, number: int, version: str) -> dict[str, Any]:
        observation, menu = self.arrive()
        chances = self.random.dirichlet(np.ones(OFFERED)).round(8).clip(1e-6)
        taken = int(chances.cumsum()[:-1].searchsorted(self.random.random()))
        return {
            **{"event_id": str(number), "time_ms": number, "sample_prob": 0, "holdout": False, "rewards": 1},
            "observation": to_json(observation).decode(),
            "actions": to_json(self.ids[menu].tolist()).decode(),
            "action": self.ids[menu[taken]],
            "action_prob": chances[taken],
            "action_probs": chances,
            "reward": self.click(observation, menu[taken]),
            "catalogue_version": version,
        }


def joined(store: Store, world: World, first: int) -> RowRange:
    """A window as a join leaves it, in no order."""
    version, numbers = (
        Catalogue(store).version(),
        first + world.random.permutation(min(WINDOW_ROWS, ROWS - first)),
    )
    with TemporaryDirectory() as folder:
        with pq.ParquetWriter(Path(folder, ROWS_FILE), SCHEMA, compression="zstd") as writer:
            for some in np.array_split(numbers, len(numbers) // 122_880 + 1):  # DuckDB's row group
                writer.write_table(
                    pa.Table.from_pylist([world.row(n, version) for n in some.tolist()], SCHEMA)
                )
        result = RootModel[dict[str, int]]({"rows": len(numbers)})
        store.outputs.publish(output := f"join-{first}", Path(folder), result)
    return RowRange(output=output, start=from_ms(first), end=from_ms(first + len(numbers)))


def train(experiment: Experiment, parts: list[RowRange]) -> tuple[int, float, float]:
    """In a process of its own: the rows learned, seconds and peak GB."""
    store, started = Store(experiment), time.process_time()
    spec = TrainSpec(
        learner=experiment.learner, training=experiment.train, parent=None, parts=parts, learned=(), as_of=0
    )
    with TemporaryDirectory() as folder:
        result = spec.run(store, Path(folder))
        store.outputs.publish("model-0", Path(folder), result)
    print(*result.readings, *result.notes, flush=True)
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return result.rows, time.process_time() - started, int(peak.split()[1]) * 1024 / 1e9


async def ask(server: Server, bodies: list[bytes]) -> None:
    """One at a time, through the whole application."""

    async def send(message: Any) -> None:
        assert message.get("status", 200) == 200

    for body in bodies:

        async def receive(body: bytes = body) -> dict[str, Any]:
            return {"type": "http.request", "body": body}

        scope = {"type": "http", "method": "POST", "path": "/decide", "headers": [], "query_string": b""}
        await server.app(scope, receive, send)


def as_vw(space: str, name: str, numbers: Any) -> str:
    return f"|{space} {name} " + " ".join(f"{place}:{number}" for place, number in enumerate(numbers))


def peer_seconds(world: World) -> tuple[float, float]:
    """For a decision; and to learn one, given the taken action alone, which is the quickest way."""
    vw, arrivals = Workspace(VW), [world.arrive() for _ in range(PEER_ROWS)]
    items = [as_vw("a", name, numbers) for name, numbers in zip(world.ids, world.items.tolist(), strict=True)]

    def shared(observation: dict[str, Any]) -> str:
        return "shared " + as_vw("s", observation["user"], observation["taste"])

    lessons = [(seen, f"0:{-world.click(seen, menu[0])}:0.01 {items[menu[0]]}") for seen, menu in arrivals]
    learning = report.cpu_seconds(lambda: [vw.learn([shared(seen), taken]) for seen, taken in lessons])
    asked = arrivals[: REQUESTS // 10 + 1]
    deciding = report.cpu_seconds(
        lambda: [vw.predict([shared(seen), *(items[n] for n in menu)]) for seen, menu in asked]
    )
    return deciding / len(asked), learning / len(lessons)


def main() -> None:
    world = World()
    with TemporaryDirectory() as folder:
        pq.write_table(pa.table({"id": world.ids, "vector": world.items.tolist()}), f"{folder}/items.parquet")
        store = Store(Experiment(name="speed", store=f"{folder}/store", catalogue=f"{folder}/items.parquet"))
        server = Server(store)
        parts = [joined(store, world, first) for first in range(0, ROWS, WINDOW_ROWS)]
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            rows, seconds, peak = process.submit(train, store.experiment, parts).result()
        arrivals = [world.arrive() for _ in range(REQUESTS)]
        server.decider.load(Serving(live="model-0"), store.outputs)
        bodies = [
            to_json({"observation": seen, "actions": world.ids[menu].tolist()}) for seen, menu in arrivals
        ]
        deciding = report.cpu_seconds(lambda: asyncio.run(ask(server, bodies))) / REQUESTS
        server.spool.ship()
        lines = [
            line
            for file in Path(folder).glob("store/decisions/**/*.jsonl")
            for line in file.read_bytes().splitlines()
        ]
    their_deciding, their_learning = peer_seconds(world)
    report.heading(f"Among {OFFERED} of {ITEMS:,} items")
    report.figure(
        "processor time of /decide",
        1000 * deciding,
        peer=f"VW's predict {1000 * their_deciding:.1f} ms",
        form="{:.2f} ms",
    )
    report.figure("the longest log line", max(map(len, lines)) / 1000, form="{:.2f} kB")
    report.figure(f"memory to train on {rows:,} decisions", peak, form="{:.2f} GB")
    theirs = f"VW {rows * their_learning:.0f} s, scaled from {PEER_ROWS:,} rows"
    report.figure(
        "processor time of that",
        seconds,
        peer=theirs,
        form="{:.0f} s",
    )


if __name__ == "__main__":
    main()
