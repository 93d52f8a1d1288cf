"""Regret of the default learner through the real simulation, beside Vowpal Wabbit.

With --picture, also draws docs/images/learning-curve.png.
"""

import argparse
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.demo.world import SHUTTLE, World, simulate
from banditflow.features.arrays import Floats
from benchmarks import peers, report

DATA = Path(__file__).with_name("data")
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "learning-curve.png"
WINDOWS = 20
SEEDS, RICH_SEEDS = (1, 2, 3), (11, 12, 13)
GAMMA_SCALES = (10, 100, 1000)
CLEAN = (0, 1)
RECOVERY_WINDOWS = 3


class DriftingWorld(World):
    """After `calm` arrivals, every row's best action becomes the next one in the list."""

    def __init__(self, path: Path, seed: int, calm: int) -> None:
        super().__init__(path, seed)
        self._calm = calm

    def arrive(self) -> tuple[list[Any], str]:
        observation, best = super().arrive()
        self._calm -= 1
        return observation, self.actions[(self.actions.index(best) + (self._calm < 0)) % len(self.actions)]


@dataclass(frozen=True)
class Case:
    path: Path
    events: int
    click_rates: tuple[float, float] = CLEAN
    drifts: bool = False
    rich_windows: int | None = None  # of data with text, ids or categories

    @property
    def windows(self) -> int:
        return self.rich_windows or WINDOWS

    @property
    def seeds(self) -> tuple[int, ...]:
        return RICH_SEEDS if self.rich_windows else SEEDS

    def __str__(self) -> str:
        clicks = "" if self.click_rates == CLEAN else ", clicks {}/{}".format(*self.click_rates)
        return f"{self.path.name.split('.')[0]}, {self.events}{clicks}{', drift' if self.drifts else ''}"

    def world(self, seed: int) -> World:
        if self.drifts:
            return DriftingWorld(self.path, seed, calm=self.events * WINDOWS // 2)
        return World(self.path, seed, self.click_rates)


TABLES = [
    Case(SHUTTLE, 1000),
    Case(DATA / "letter.csv.gz", 1000),
    Case(DATA / "satellite.csv.gz", 300),
    Case(SHUTTLE, 2900, (0.02, 0.06)),
    Case(DATA / "satellite.csv.gz", 300, (0.1, 0.5)),
    Case(DATA / "clinc.csv.gz", 1000, rich_windows=10),
    Case(DATA / "hpc.csv.gz", 430, rich_windows=10),
    Case(DATA / "flights.csv.gz", 2000, rich_windows=8),
]
DRIFT = Case(SHUTTLE, 1000, drifts=True)


def our_run(case: Case, seed: int) -> list[float]:
    world = case.world(seed)
    like = Experiment(name="simulation", store=".", actions=world.actions)
    return [
        outcome.regret
        for outcome in simulate(world, like, windows=case.windows, events=case.events, seed=seed)
    ]


def peer_run(case: Case, gamma_scale: float | None, seed: int) -> Floats:
    """Run SquareCB, or epsilon-greedy if there is no `gamma_scale`."""
    world = case.world(seed)
    count, bits = len(world.actions), 22 if case.rich_windows else 18
    learner = peers.SquareCB(count, gamma_scale, bits) if gamma_scale else peers.EpsilonGreedy(count)
    return peers.regrets(learner, world, case.windows, case.events, seed)


@cache
def ours(case: Case) -> Floats:
    """Return each window's regret, as a mean over the seeds."""
    return np.asarray(np.mean([our_run(case, seed) for seed in case.seeds], axis=0))


@cache
def peer(case: Case, gamma_scale: float | None) -> Floats:
    return np.asarray(np.mean([peer_run(case, gamma_scale, seed) for seed in case.seeds], axis=0))


def best_squarecb(case: Case) -> Floats:
    return min((peer(case, scale) for scale in GAMMA_SCALES), key=regret)


def regret(curve: Floats) -> float:
    return float(curve[1:].mean())


def recovered(curve: Floats) -> float:
    """The reward in the third window of the change, as a share of that in the three before it."""
    change = WINDOWS // 2
    return float((1 - curve[change + RECOVERY_WINDOWS - 1]) / (1 - curve[change - 3 : change].mean()))


def draw() -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(12, 3.3), layout="constrained")
    cases = [*TABLES[:3], DRIFT]
    for case, axes in zip(cases, picture.subplots(1, len(cases), sharey=True), strict=True):
        curves = [
            ("banditflow", ours(case), "#0b5fa5", "-"),
            ("Vowpal Wabbit, SquareCB (best of 3)", best_squarecb(case), "#d9730d", "-"),
            ("Vowpal Wabbit, epsilon-greedy", peer(case, None), "#808080", "-"),
        ]
        for label, curve, colour, style in curves:
            axes.plot(range(1, WINDOWS + 1), 1 - curve, style, color=colour, label=label)
        axes.set(title=str(case), xlabel="window", xticks=[1, 5, 10, 15, 20], ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    picture.axes[0].set_ylabel("share of best actions")
    picture.legend(handles=picture.axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    picture.savefig(PICTURE, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", action="store_true")
    picture = parser.parse_args().picture
    report.heading("Regret from window 2 on")
    for case in TABLES:
        theirs = f"SquareCB {regret(best_squarecb(case)):.3f}"
        if not case.rich_windows:
            theirs += f", epsilon {regret(peer(case, None)):.3f}"
        report.figure(str(case), regret(ours(case)), peer=theirs, form="{:.3f}")
    report.heading(f"Reward regained in window {RECOVERY_WINDOWS} after the best actions change")
    squarecb, greedy = recovered(best_squarecb(DRIFT)), recovered(peer(DRIFT, None))
    report.figure(
        str(DRIFT),
        recovered(ours(DRIFT)),
        peer=f"SquareCB {squarecb:.0%}, epsilon {greedy:.0%}",
        form="{:.0%}",
    )
    if picture:
        draw()


if __name__ == "__main__":
    main()
