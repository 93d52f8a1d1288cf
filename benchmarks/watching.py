"""Whether the monitor sees faults, keeps quiet without one, and recovers. The loop is the product's."""

import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.monitoring.window_stats import WindowSample
from banditflow.simulation import Simulation, WindowResult
from banditflow.steps import monitor
from banditflow.store.rows import RowRange
from banditflow.store.store import Store
from banditflow.times import Span
from benchmarks import report

SEEDS, HEALTHY_WINDOWS, DECISIONS = 20, 50, 1000
WARM_UP, DEAD_WINDOWS, RECOVERY_WINDOWS = 4, 6, 5
ACTIONS, PERCENT = list("abcde"), "{:.0%}"


@dataclass(frozen=True)
class World:
    """The best action goes by one feature of four. Only clicks are reported."""

    best: float = 0.3  # its chance of a click
    other: float = 0.05
    swing: float = 1  # the day's highest base rate over its lowest
    shift: int = 0  # moves every best action
    unit: float | None = 1  # of the key feature as it is sent; None sends null

    def chances(self, key: np.ndarray, hour: float) -> np.ndarray:
        is_best = (key // 20 + self.shift)[:, None] % len(ACTIONS) == np.arange(len(ACTIONS))
        return np.where(is_best, self.best, self.other) * self.swing ** (np.sin(hour * np.pi / 12) / 2)


FAULTS = {
    "a key feature goes null": World(unit=None),
    "its unit changes by 1,000 times": World(unit=1000),
    "the best actions change": World(shift=2),
    "they change, and clicks nearly stop": World(shift=2, other=0.002),
}
HEALTHY = World(swing=2), World(0.02, 0.005, swing=2)


class Loop:
    def __init__(self, seed: int, *, recover: bool = True) -> None:
        experiment = Experiment(name=f"seed-{seed}", store=".", actions=ACTIONS, monitor={"recover": recover})
        self.simulation, self.seed, self.hour = Simulation(experiment), seed, 0
        self.ledger = Store(self.simulation.experiment).ledger
        self.results: list[WindowResult] = []

    def serve(self, world: World) -> float:
        """One window's traffic. Gives the reward that its decisions could expect."""
        random = np.random.default_rng([self.seed, self.hour])
        keys = random.uniform(0, 100, DECISIONS)
        seen = [
            {
                "score": None if world.unit is None else key * world.unit,
                "age": int(random.integers(18, 80)),
                "spend": random.lognormal(3, 1),
                "device": ("phone", "desktop", "tablet")[random.integers(3)],
            }
            for key in keys.tolist()
        ]
        ids = [f"{self.hour}-{n}" for n in range(DECISIONS)]
        taken = [
            ACTIONS.index(self.simulation.decide(observation, event_id=event_id).action)
            for observation, event_id in zip(seen, ids, strict=True)
        ]
        chances = world.chances(keys, self.hour + self.seed)[np.arange(DECISIONS), taken]
        for n in np.flatnonzero(random.random(DECISIONS) < chances):
            self.simulation.reward(ids[n], 1)
        self.hour += 1
        return float(chances.mean())

    def cycle(self, world: World) -> float:
        reward = self.serve(world)
        self.results.append(self.simulation.end_window())
        return reward


def warmed_up(seed: int, *, recover: bool = True) -> tuple[Loop, float]:
    """Return a loop after a healthy start, which is the same for one seed, and its last reward."""
    loop = Loop(seed, recover=recover)
    return loop, [loop.cycle(World()) for _ in range(WARM_UP)][-1]


def troubled(seed: int) -> dict[str, Any]:
    """Each fault after the same healthy start."""
    results: dict[str, Any] = {}
    for name, world in FAULTS.items():
        loop, _ = warmed_up(seed)
        loop.cycle(world)
        results[name] = loop.results[-1].condition == "alarm", bool(loop.results[-1].held_back)
    for watched in (True, False):
        (loop, old), world = warmed_up(seed, recover=watched), [*FAULTS.values()][-1]
        results["recovery", watched] = [loop.cycle(world) / old for _ in range(RECOVERY_WINDOWS)]
    loop, _ = warmed_up(seed)
    for _ in range(DEAD_WINDOWS):
        loop.cycle(World(0, 0))
    before, after = loop.results[WARM_UP - 1], loop.results[-1]
    loop.cycle(World())
    learned = [span for model in loop.ledger.state().models.values() for span in model.learned]
    dead = Span(start=before.end, end=after.end)
    results["kept"] = after.live_model_id == before.live_model_id and not any(map(dead.overlaps, learned))
    return results


def healthy(world: World, seed: int) -> tuple[int, int, int]:
    """The windows with an alarm, with a warning, and with a reward 10% and 3 errors below the 3 before."""
    loop = Loop(seed)
    for _ in range(HEALTHY_WINDOWS):
        loop.cycle(world)
    levels = [result.condition for result in loop.results]
    rates = np.array([result.mean_reward for result in loop.results])
    before = np.convolve(rates, np.ones(3) / 3, "valid")[:-1]
    fallen = rates[3:] < np.minimum(0.9 * before, before - 3 * np.sqrt(before * (1 - before) / DECISIONS))
    return levels.count("alarm"), levels.count("warning"), int(fallen.sum())


def faults(pool: ProcessPoolExecutor) -> None:
    runs = list(pool.map(troubled, range(SEEDS)))
    report.heading(f"An alarm in the first window, of {SEEDS} seeds")
    for name in FAULTS:
        alarms, red = np.mean([run[name] for run in runs], axis=0)
        report.figure(name, alarms, peer=f"a red run {red:.0%}", form=PERCENT)
    report.heading("Share of the old reward, after the best actions change and clicks nearly stop")
    ours, theirs = (np.mean([run["recovery", watched] for run in runs], axis=0) for watched in (True, False))
    for n, (share, without) in enumerate(zip(ours, theirs, strict=True), 1):
        peer = f"without the monitor {without:.0%}"
        report.figure(f"window {n}", share, peer=peer, form=PERCENT)
    kept = np.mean([run["kept"] for run in runs])
    report.figure(
        f"a feed dead for {DEAD_WINDOWS} windows: unlearned, and the model stays",
        kept,
        form=PERCENT,
    )


def quiet(pool: ProcessPoolExecutor) -> None:
    report.heading(f"Of {SEEDS * HEALTHY_WINDOWS:,} healthy windows, half at 30% clicks and half at 2%")
    worlds = [HEALTHY[seed % 2] for seed in range(SEEDS)]
    alarms, warnings, plain = np.sum(list(pool.map(healthy, worlds, range(SEEDS))), axis=0)
    report.figure("with an alarm", alarms, peer=f"reward below the last 3 windows' {plain}")
    report.figure("with a warning", warnings)


def cost() -> None:
    """The monitor's step, and what the join does for it."""
    report.heading("The monitor's share of a cycle's processor time, without Airflow")
    loop, watching, whole = Loop(0), 0.0, 0.0
    store = Store(loop.simulation.experiment, lambda: loop.simulation.now)
    for _ in range(2 * WARM_UP):
        loop.cycle(World())
    for _ in range(SEEDS):
        loop.serve(World())
        whole += report.cpu_seconds(loop.simulation.end_window)
        state = store.ledger.state()
        newest = state.timeline[-1]
        sample = WindowSample(
            store, state, RowRange(output=newest.join.id, start=newest.start, end=newest.end)
        )
        sample.rows, sample.load(newest.join.watch.model_id)  # the health checks need these anyway
        watching += report.cpu_seconds(sample.stats)
        watching += report.cpu_seconds(lambda: monitor.run(store, may_deploy=False))
    peer = f"a cycle {whole / SEEDS:.2f} s"
    report.figure(f"{DECISIONS:,} decisions a window", watching / whole, peer=peer, form="{:.1%}")


def main() -> None:
    logging.disable(logging.WARNING)
    wanted = sys.argv[1:] or ["faults", "quiet", "cost"]
    with ProcessPoolExecutor() as pool:
        for part in (faults, quiet):
            if part.__name__ in wanted:
                part(pool)
    if "cost" in wanted:
        cost()


if __name__ == "__main__":
    main()
