"""Whether the monitor sees faults, keeps quiet without one, and recovers. The loop is the product's."""

import logging
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.demo.simulation import START, SetClock
from banditflow.errors import HealthError, NoRowsError
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from banditflow.steps import deploy, evaluate, join, monitor, train
from banditflow.steps.orders import JoinOrder, TrainOrder
from banditflow.steps.watching.sample import Sample
from banditflow.store.rows import Part
from banditflow.store.store import Store
from banditflow.times import Span
from benchmarks import report

SEEDS, HEALTHY_WINDOWS, DECISIONS = 20, 50, 1000
WARM_UP, DEAD_WINDOWS, RECOVERY_WINDOWS = 4, 6, 5
ACTIONS, HOUR, PERCENT = list("abcde"), timedelta(hours=1), "{:.0%}"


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
    def __init__(self, folder: Path, seed: int, hour: int = 0, *, watched: bool = True) -> None:
        self.clock, self.seed, self.hour, self.watched = SetClock(START), seed, hour, watched
        settings: dict[str, Any] = {"store": str(folder), "actions": ACTIONS, "monitor": {"recover": watched}}
        self.store = Store(Experiment(name=f"seed-{seed}", **settings), self.clock)
        self.level = "ok"
        self.held_back = False

    def serve(self, world: World) -> float:
        """One window's traffic. Gives the reward that its decisions could expect."""
        random, self.window = np.random.default_rng([self.seed, self.hour]), self._window()
        self.clock.time = self.window.start + HOUR / 2
        decider, spool = Decider(self.store), Spool(self.store)
        decider.refresh()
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
        lines = decider.decide(
            [DecisionRequest(observation=each, event_id=f"{self.hour}-{n}") for n, each in enumerate(seen)]
        )
        taken = [ACTIONS.index(line["action"]) for line in lines]
        chances = world.chances(keys, self.hour + self.seed)[np.arange(DECISIONS), taken]
        clicked = [lines[n]["event_id"] for n in np.flatnonzero(random.random(DECISIONS) < chances)]
        spool.write("decisions", lines)
        spool.write("rewards", [decider.reward(RewardRequest(event_id=each, reward=1)) for each in clicked])
        spool.ship()
        self.clock.time, self.hour = self.window.end + self.store.experiment.rewards.delay, self.hour + 1
        return float(chances.mean())

    def join(self) -> None:
        try:
            join.run(self.store, JoinOrder(self.window, catch_up=True))
            self.held_back = False
        except HealthError:
            self.held_back = True

    def watch(self) -> None:
        if self.watched:
            self.level = monitor.run(self.store).name

    def learn(self) -> None:
        try:
            if not self.held_back:
                deploy.apply(
                    self.store, evaluate.run(self.store, train.run(self.store, TrainOrder()).id), "loop"
                )
        except NoRowsError:
            return

    def cycle(self, world: World) -> float:
        reward = self.serve(world)
        self.join(), self.watch(), self.learn()
        return reward

    def _window(self) -> Span:
        return Span(start=START + self.hour * HOUR, end=START + (self.hour + 1) * HOUR)


def troubled(seed: int) -> dict[str, Any]:
    """Each fault after the same healthy start."""
    found: dict[str, Any] = {}
    with TemporaryDirectory() as folder:
        loop = Loop(Path(folder, "start"), seed)
        old = [loop.cycle(World()) for _ in range(WARM_UP)][-1]
        live = loop.store.ledger.state().serving.live

        def branch(name: str, watched: bool = True) -> Loop:
            return Loop(
                shutil.copytree(Path(folder, "start"), Path(folder, name)), seed, WARM_UP, watched=watched
            )

        for name, world in FAULTS.items():
            (loop := branch(name)).serve(world)
            loop.join(), loop.watch()
            found[name] = loop.level == "alarm", loop.held_back
        for watched in (True, False):
            loop, world = branch(f"changed-{watched}", watched), [*FAULTS.values()][-1]
            found["recovery", watched] = [loop.cycle(world) / old for _ in range(RECOVERY_WINDOWS)]
        loop = branch("dead")
        for _ in range(DEAD_WINDOWS):
            loop.cycle(World(0, 0))
        state, dead = loop.store.ledger.state(), Span(start=START + WARM_UP * HOUR, end=loop.window.end)
        found["kept"] = state.serving.live == live
        loop.cycle(World())
        learned = [span for model in loop.store.ledger.state().models.values() for span in model.learned]
        found["kept"] &= not any(map(dead.overlaps, learned))
    return found


def healthy(world: World, seed: int) -> tuple[int, int, int]:
    """The windows with an alarm, with a warning, and with a reward 10% and 3 errors below the 3 before."""
    with TemporaryDirectory() as folder:
        loop, levels = Loop(Path(folder), seed), []
        for _ in range(HEALTHY_WINDOWS):
            loop.cycle(world)
            levels.append(loop.level)
        rates = np.array([each.join.reward_sum / DECISIONS for each in loop.store.ledger.state().timeline])
    before = np.convolve(rates, np.ones(3) / 3, "valid")[:-1]
    fallen = rates[3:] < np.minimum(0.9 * before, before - 3 * np.sqrt(before * (1 - before) / DECISIONS))
    return levels.count("alarm"), levels.count("warning"), int(fallen.sum())


def faults(pool: ProcessPoolExecutor) -> None:
    runs = list(pool.map(troubled, range(SEEDS)))
    report.heading(f"An alarm in the first window, of {SEEDS} seeds")
    for name in FAULTS:
        alarms, red = np.mean([run[name] for run in runs], axis=0)
        report.figure(name, alarms, peer=f"a red run {red:.0%}", at_least=0.95, form=PERCENT)
    report.heading("Share of the old reward, after the best actions change and clicks nearly stop")
    ours, theirs = (np.mean([run["recovery", watched] for run in runs], axis=0) for watched in (True, False))
    for n, (share, without) in enumerate(zip(ours, theirs, strict=True), 1):
        peer, bar = f"without the monitor {without:.0%}", 0.9 if n >= 4 else None
        report.figure(f"window {n}", share, peer=peer, at_least=bar, form=PERCENT)
    kept = np.mean([run["kept"] for run in runs])
    report.figure(
        f"a feed dead for {DEAD_WINDOWS} windows: unlearned, and the model stays",
        kept,
        at_least=1,
        form=PERCENT,
    )


def quiet(pool: ProcessPoolExecutor) -> None:
    report.heading(f"Of {SEEDS * HEALTHY_WINDOWS:,} healthy windows, half at 30% clicks and half at 2%")
    worlds = [HEALTHY[seed % 2] for seed in range(SEEDS)]
    alarms, warnings, plain = np.sum(list(pool.map(healthy, worlds, range(SEEDS))), axis=0)
    report.figure("with an alarm", alarms, peer=f"reward below the last 3 windows' {plain}", at_most=2)
    report.figure("with a warning", warnings, at_most=20)


def cost() -> None:
    """The monitor's step, and what the join does for it."""
    report.heading("The monitor's share of a cycle's processor time, without Airflow")
    with TemporaryDirectory() as folder:
        loop, own, whole = Loop(Path(folder), 0), 0.0, 0.0
        for _ in range(2 * WARM_UP):
            loop.cycle(World())
        for _ in range(SEEDS):
            loop.serve(World())
            whole += report.cpu_seconds(loop.join)
            state = loop.store.ledger.state()
            sample = Sample(loop.store, state, Part(output=state.timeline[-1].join.id, **dict(loop.window)))
            sample.rows, sample.load(state.serving.live)  # the health checks need these anyway
            own += report.cpu_seconds(sample.watch) + (watching := report.cpu_seconds(loop.watch))
            whole += watching + report.cpu_seconds(loop.learn)
        report.figure(
            f"{DECISIONS:,} decisions a window",
            own / whole,
            peer=f"a cycle {whole / SEEDS:.2f} s",
            at_most=0.1,
            form="{:.1%}",
        )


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
