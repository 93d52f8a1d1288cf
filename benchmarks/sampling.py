"""A model from a sample of two days of heavy traffic, beside one from as many of the newest rows."""

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Floats, Indices
from banditflow.jobs.join.spec import JoinResult
from banditflow.learners.base import Contexts
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger.records import Join
from banditflow.store.models import load_model
from banditflow.store.rows import ROWS_FILE, SCHEMA
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span, from_ms, to_ms
from benchmarks.report import figure, heading

ROWS, MAX_ROWS = 20_000_000, 1_000_000
WINDOWS, CLICK_RATE = 48, 0.005
GROUP_ROWS, SCORED_ROWS = 120_000, 2000
START, HOUR = datetime(2025, 1, 1, tzinfo=UTC), timedelta(hours=1)
ACTIONS = tuple("abcdef")
REGIONS, DEVICES = ("asia", "europe", "america"), ("phone", "desktop")


class World:
    """Each region peaks at its own hour. An action's click rate depends on region, device and two numbers."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._effects = self.random.normal(0, 0.25, (len(REGIONS) + len(DEVICES) + 2, len(ACTIONS)))
        self._scale = 1.0
        self._scale = CLICK_RATE / np.mean([self.visitors(hour, 1000)[1].mean() for hour in range(24)])

    @staticmethod
    def traffic(hour: int) -> Floats:
        """Return the relative number of visitors from each region."""
        return np.asarray(np.exp(3 * np.cos((hour - np.array([4, 12, 20])) * np.pi / 12)) * [1, 1.5, 2])

    def visitors(self, hour: int, count: int) -> tuple[pa.Array, Floats]:
        """Return observations as JSON, and the chance of a click on each action."""
        traffic = self.traffic(hour)
        region = self.random.choice(len(REGIONS), count, p=traffic / traffic.sum())
        device = self.random.integers(len(DEVICES), size=count)
        numbers = self.random.normal(size=(3, count)).round(2)  # the last one is noise
        scores = self._effects[region] + self._effects[len(REGIONS) + device]
        scores += numbers[:2].T @ self._effects[-2:]
        age, spend, visits = (pa.array(column).cast(pa.string()) for column in numbers)
        observations = pc.binary_join_element_wise(
            *('{"region":"', pa.array(REGIONS).take(region), '","device":"', pa.array(DEVICES).take(device)),
            *('","age":', age, ',"spend":', spend, ',"visits":', visits, "}", ""),
        )
        return observations, self._scale * np.exp(scores)


def write_window(store: Store, world: World, hour: int, count: int) -> Indices:
    """Write a window of uniform choices as a join would, and record it. Return the rows' times."""
    window = Span(start=START + hour * HOUR, end=START + (hour + 1) * HOUR)
    observations, chances = world.visitors(hour, count)
    taken = world.random.integers(len(ACTIONS), size=count)
    clicks = world.random.random(count) < chances[np.arange(count), taken]
    times = to_ms(window.start) + np.arange(count) * 3_600_000 // count
    columns = {
        "event_id": pa.array(world.random.integers(2**63, size=count)).cast(pa.string()),
        "time_ms": times,
        "observation": observations,
        "actions": pa.repeat(json.dumps(ACTIONS, separators=(",", ":")), count),
        "action": pa.array(ACTIONS).take(taken),
        "action_prob": np.full(count, 1 / len(ACTIONS)),
        "action_probs": pa.repeat([1 / len(ACTIONS)] * len(ACTIONS), count),
        "reward": clicks.astype(float),
        "rewards": clicks.astype(np.int32),
        "sample_prob": world.random.random(count),
        "holdout": np.zeros(count, bool),
    }
    table = pa.table([columns.get(field.name, pa.nulls(count, field.type)) for field in SCHEMA], SCHEMA.names)
    name, paid = f"join-{hour:016x}", int(clicks.sum())
    totals = {"rows": count, "matched": paid, "reward_sum": paid, "reward_range": (0, 1), "rows_digest": name}
    with TemporaryDirectory() as folder:
        pq.write_table(table, Path(folder) / ROWS_FILE, GROUP_ROWS, compression="zstd", compression_level=1)
        store.outputs.publish(name, Path(folder), JoinResult(**totals, counts={}))
    store.ledger.add(Join(id=name, start=window.start, end=window.end, files_digest="", **totals))
    return times


def timed_training(store: Store, span: Span) -> tuple[str, float]:
    """Return the id of a model of this time, and the processor time that the step took."""
    start = time.process_time()
    return train.run(store, TrainOptions(span=span)).id, time.process_time() - start


def regret(store: Store, model_id: str, visitors: list[tuple[pa.Array, Floats]]) -> float:
    """Return the share of the attainable gain that a model misses: 0 is perfect, and 1 is chance."""
    observations = [json.loads(text) for texts, _ in visitors for text in texts.to_pylist()]
    chances = np.vstack([chances for _, chances in visitors])
    contexts = Contexts(observations, [ACTIONS] * len(chances), [None] * len(chances))
    earned = (load_model(store.outputs, model_id).probabilities(contexts) * chances).sum(axis=1)
    best = chances.max(axis=1)
    return float((best - earned).sum() / (best - chances.mean(axis=1)).sum())


def main(seed: int = 0) -> None:
    world = World(seed)
    traffic = np.array([world.traffic(hour).sum() for hour in range(WINDOWS)])
    counts = (ROWS * traffic / traffic.sum()).round().astype(int)
    with TemporaryDirectory() as folder:
        settings = {"name": "sampling", "store": folder, "actions": ACTIONS, "split": 1}
        store = Store(Experiment.model_validate(settings | {"train": {"max_rows": MAX_ROWS}}))
        store.ledger.state()  # before there are outputs, or the empty ledger would seem lost
        times = np.concatenate([write_window(store, world, *window) for window in enumerate(counts.tolist())])
        newest = Span(start=from_ms(int(times[-MAX_ROWS - 1]) + 1), end=START + WINDOWS * HOUR)
        timed_training(store, newest.within(from_ms(int(times[-1000])), newest.end))  # it loads the libraries
        (peer, peer_seconds), (model, seconds) = (timed_training(store, span) for span in (newest, ALL_TIME))
        day = [world.visitors(hour, int(SCORED_ROWS * traffic[hour] / traffic.mean())) for hour in range(24)]
        heading(f"{MAX_ROWS:,} of {ROWS:,} rows with {CLICK_RATE:.1%} clicks: a sample, beside the newest")
        for case, visitors in ("the next day", day), ("the next hour", day[WINDOWS % 24 :][:1]):
            theirs, ours = (regret(store, model_id, visitors) for model_id in (peer, model))
            figure(f"Regret over {case}", ours, peer=f"{theirs:.3f}", form="{:.3f}")
        figure(
            f"Processor time to train ({seconds:.1f} s): times the peer's",
            seconds / peer_seconds,
            peer=f"{peer_seconds:.1f} s",
        )


if __name__ == "__main__":
    main()
