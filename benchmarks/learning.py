"""Regret of the default learner through the real simulation, beside Vowpal Wabbit.

With --picture, also draws docs/learning-curve.png.
"""

import argparse
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.config.gate import Gate
from banditflow.demo.simulation import simulate
from banditflow.demo.world import SHUTTLE, World
from banditflow.learners.interface import Floats
from benchmarks import peers, report

DATA = Path(__file__).with_name("data")
PICTURE = Path(__file__).parents[1] / "docs" / "learning-curve.png"
WINDOWS = 20
SEEDS, RICH_SEEDS = (1, 2, 3), (11, 12, 13)
GAMMA_SCALES = (10, 100, 1000)
CLEAN = (0, 1)
RECOVERY_WINDOWS = 5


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


BARS = {
    Case(SHUTTLE, 1000): 0.018,
    Case(DATA / "letter.csv.gz", 1000): 0.30,
    Case(DATA / "satellite.csv.gz", 300): 0.12,
    Case(SHUTTLE, 2900, (0.02, 0.06)): 0.21,
    Case(DATA / "satellite.csv.gz", 300, (0.1, 0.5)): 0.32,
}
CLEAN_CASES = [case for case in BARS if case.click_rates == CLEAN]
DRIFT = Case(SHUTTLE, 1000, drifts=True)
CLINC = Case(DATA / "clinc.csv.gz", 1000, rich_windows=10)
HPC = Case(DATA / "hpc.csv.gz", 430, rich_windows=10)
FLIGHTS = Case(DATA / "flights.csv.gz", 2000, rich_windows=8)
RICH_BARS = {CLINC: 0.21, HPC: 0.28, FLIGHTS: 0.42}
RICH_GATED, TIMED = [CLINC, HPC], FLIGHTS


@cache
def our_run(case: Case, gate: bool, seed: int) -> tuple[list[float], float]:
    """Each window's regret, and the processor time of it all, from reading the data on."""
    start, world = time.process_time(), case.world(seed)
    like = Experiment(name="simulation", store=".", actions=world.actions, gate=Gate(enabled=gate))
    outcomes = simulate(world, like, windows=case.windows, events=case.events, seed=seed)
    return [outcome.regret for outcome in outcomes], time.process_time() - start


@cache
def peer_run(case: Case, gamma_scale: float | None, seed: int) -> tuple[Floats, float]:
    """The same for SquareCB, or for epsilon-greedy if there is no `gamma_scale`."""
    start, world = time.process_time(), case.world(seed)
    count, bits = len(world.actions), 22 if case.rich_windows else 18
    learner = peers.SquareCB(count, gamma_scale, bits) if gamma_scale else peers.EpsilonGreedy(count)
    return peers.regrets(learner, world, case.windows, case.events, seed), time.process_time() - start


def ours(case: Case, gate: bool) -> Floats:
    return np.asarray(np.mean([our_run(case, gate, seed)[0] for seed in case.seeds], axis=0))


def peer(case: Case, gamma_scale: float | None) -> Floats:
    return np.asarray(np.mean([peer_run(case, gamma_scale, seed)[0] for seed in case.seeds], axis=0))


def best_squarecb(case: Case) -> Floats:
    return min((peer(case, scale) for scale in GAMMA_SCALES), key=regret)


def regret(curve: Floats) -> float:
    return float(curve[1:].mean())


def recovered(curve: Floats) -> float:
    """The reward in the fifth window after the change, as a share of that in the three before it."""
    change = WINDOWS // 2
    return float((1 - curve[change + RECOVERY_WINDOWS - 1]) / (1 - curve[change - 3 : change].mean()))


def draw() -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(12, 3.3), layout="constrained")
    cases = [*CLEAN_CASES, DRIFT]
    for case, axes in zip(cases, picture.subplots(1, len(cases), sharey=True), strict=True):
        curves = [
            *([] if case.drifts else [("banditflow, gate off", ours(case, False), "#0b5fa5", "--")]),
            ("banditflow", ours(case, True), "#0b5fa5", "-"),
            ("Vowpal Wabbit, SquareCB (best of 3)", best_squarecb(case), "#d9730d", "-"),
            ("Vowpal Wabbit, epsilon-greedy", peer(case, None), "#808080", "-"),
        ]
        for label, curve, colour, style in curves:
            axes.plot(range(1, WINDOWS + 1), 1 - curve, style, color=colour, label=label)
        axes.set(title=str(case), xlabel="window", xticks=[1, 5, 10, 15, 20], ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    picture.axes[0].set_ylabel("share of best actions")
    picture.legend(handles=picture.axes[0].lines, loc="outside lower center", ncols=4, frameon=False)
    picture.savefig(PICTURE, dpi=110)


def rich_figures() -> None:
    report.heading("Regret on text, ids and categories, from window 2 on")
    for gate, cases in ((False, list(RICH_BARS)), (True, RICH_GATED)):
        for case in cases:
            squarecb = regret(best_squarecb(case))
            report.figure(
                f"{case}, gate {'on' if gate else 'off'}",
                regret(ours(case, gate)),
                peer=f"SquareCB {squarecb:.3f}",
                at_most=squarecb if gate else RICH_BARS[case],
                form="{:.3f}",
            )
    theirs = np.mean([peer_run(TIMED, scale, seed)[1] for scale in GAMMA_SCALES for seed in TIMED.seeds])
    report.figure(
        f"{TIMED}, processor time of a whole run",
        float(np.mean([our_run(TIMED, False, seed)[1] for seed in TIMED.seeds])),
        peer=f"SquareCB {theirs:.1f} s",
        at_most=2 * float(theirs),
        form="{:.1f} s",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", action="store_true")
    picture = parser.parse_args().picture
    rich_figures()
    report.heading("Regret in windows 2-20")
    for gate, cases in ((False, list(BARS)), (True, CLEAN_CASES)):
        for case in cases:
            squarecb, greedy = regret(best_squarecb(case)), regret(peer(case, None))
            report.figure(
                f"{case}, gate {'on' if gate else 'off'}",
                regret(ours(case, gate)),
                peer=f"SquareCB {squarecb:.3f}, epsilon {greedy:.3f}",
                at_most=min(squarecb, greedy) if gate else BARS[case],
                form="{:.3f}",
            )
    report.heading(f"Reward regained {RECOVERY_WINDOWS} windows after the best actions change")
    squarecb, greedy = recovered(best_squarecb(DRIFT)), recovered(peer(DRIFT, None))
    report.figure(
        f"{DRIFT}, gate on",
        recovered(ours(DRIFT, True)),
        peer=f"SquareCB {squarecb:.0%}, epsilon {greedy:.0%}",
        at_least=0.9,
        form="{:.0%}",
    )
    if picture:
        draw()


if __name__ == "__main__":
    main()
