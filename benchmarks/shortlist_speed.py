"""Choosing three items of a whole catalogue, where visitors and items have embeddings of 64 numbers."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json
from threadpoolctl import threadpool_limits

from banditflow import Experiment, Simulation
from banditflow.serving.app import Server
from banditflow.store.store import Store
from benchmarks import report
from benchmarks.catalogue_speed import ask

ITEMS, WIDTH, BRANDS, SLOTS = 100_000, 64, 200, 3
EVENTS, REQUESTS, ROUNDS, SOLD_OUT = 2000, 100, 5, 100


class World:
    def __init__(self, file: Path) -> None:
        self.file, self.random = file, np.random.default_rng(0)
        self.vectors = (self.random.normal(size=(ITEMS, WIDTH)) / 8).astype(np.float32)
        self.stock = self.random.integers(0, 10, ITEMS)
        self.write()

    def write(self) -> None:
        columns = {
            "id": [f"item-{number:07d}" for number in range(ITEMS)],
            "brand": [f"brand-{number % BRANDS}" for number in range(ITEMS)],
            "stock": self.stock,
            "vector": pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), WIDTH),
        }
        pq.write_table(pa.table(columns), self.file)

    def arrive(self) -> dict[str, Any]:
        return {"taste": (self.random.normal(size=WIDTH) / 8).round(4).tolist()}

    def match(self, observation: dict[str, Any], item: object) -> float:
        return float(self.vectors[int(str(item)[5:])] @ observation["taste"])

    def top_k(self, observation: dict[str, Any]) -> np.ndarray:
        """The peer: no rules, no model, no probabilities and no log."""
        scores = self.vectors @ np.array(observation["taste"], np.float32)
        return np.argpartition(scores, -SLOTS)[-SLOTS:]


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def measure(world: World, store: Store) -> None:
    server, root = Server(store), Path(store.root.path)
    assert server.decider.serving.live
    ours, theirs = [], []
    for _ in range(ROUNDS):
        visitors = [world.arrive() for _ in range(REQUESTS)]
        bodies = [to_json({"observation": visitor, "slots": SLOTS}) for visitor in visitors]
        ours.append(report.cpu_seconds(lambda bodies=bodies: asyncio.run(ask(server, bodies))))  # type: ignore[misc]
        with threadpool_limits(1):  # its threads would take more processor time
            theirs.append(report.cpu_seconds(lambda seen=visitors: list(map(world.top_k, seen))))  # type: ignore[misc]
    server.spool.ship()
    texts = (line for file in root.glob("decisions/**/*.jsonl") for line in file.read_bytes().splitlines())
    lines = [line for line in map(from_json, texts) if line["model_id"]]
    our_ms, their_ms = (1000 * np.median(seconds) / REQUESTS for seconds in (ours, theirs))
    report.heading(f"{SLOTS} of {ITEMS:,} items, with `where` and `max_per`")
    report.figure(
        "processor time of /decide", our_ms, peer=f"NumPy's top-k {their_ms:.2f} ms", form="{:.2f} ms"
    )
    longest = max(len(to_json(line)) - len(to_json(line["observation"])) for line in lines)
    report.figure("the longest log line, without its observation", longest / 1000, form="{:.2f} kB")
    chosen = np.mean(
        [world.match(line["observation"], place["action"]) for line in lines for place in line["slate"]]
    )
    best = np.mean(
        [world.vectors[world.top_k(line["observation"])] @ line["observation"]["taste"] for line in lines]
    )
    report.figure("dot product of the items, after one window", chosen, peer=f"the best {best:.3g}")

    whole = bytes_in(root / "catalogues")
    world.stock[world.random.choice(ITEMS, SOLD_OUT)] = 0
    world.write()
    seconds = report.cpu_seconds(server.decider.follow_catalogue)
    report.figure(f"processor time to take up {SOLD_OUT} changes of stock", seconds, form="{:.1f} s")
    added = bytes_in(root / "catalogues") - whole
    report.figure(
        "stored for those", added / 1000, peer=f"all items {whole / 1000:,.0f} kB", form="{:.1f} kB"
    )


def main() -> None:
    with TemporaryDirectory() as folder:
        world = World(Path(folder, "items.parquet"))
        catalogue = {"file": str(world.file), "where": "stock > 0", "max_per": {"brand": 1}}
        with Simulation(Experiment(name="speed", store=folder, catalogue=catalogue)) as loop:
            for _ in range(EVENTS):
                decision = loop.decide(visitor := world.arrive(), slots=SLOTS)
                for item in decision.slate:
                    if world.random.random() < 1 / (1 + np.exp(2 - 8 * world.match(visitor, item))):
                        loop.reward(decision.event_id, 1, action=item)
            loop.end_window()
            serving = loop.experiment.serving.model_copy(update={"spool": f"{folder}/spool"})
            measure(world, Store(loop.experiment.model_copy(update={"serving": serving})))


if __name__ == "__main__":
    main()
