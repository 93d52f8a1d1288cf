"""Reward in an invented catalogue, with one slot and with three, beside Vowpal Wabbit at its best setting."""

import csv
import json
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from vowpalwabbit import Workspace

from banditflow.config.experiment import Experiment
from banditflow.simulation import Simulation
from benchmarks import report

DATA = Path(__file__).parent / "data" / "catalogue"
SEEDS, WINDOWS, EVENTS, OFFERED = (11, 12, 13), 10, 1500, 20
ATTENTION = np.array([1, 0.6, 0.4])
GAMMA_SCALES = (10, 100, 1000)
SLOTS = (1, 3)
LEARNED = 0.8


class World:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.users, items = (
            list(csv.DictReader((DATA / name).read_text().splitlines()))
            for name in ("users.csv", "items.csv")
        )
        self.items = [
            {"id": item["item"], "title": item["title"], "tags": item["tags"].split("|")} for item in items
        ]
        self._chances = np.loadtxt(DATA / "chances.csv.gz", delimiter=",", dtype=str)[1:, 1:].astype(float)

    def arrivals(self) -> Iterator[tuple[int, list[int]]]:
        for _ in range(EVENTS):
            offered = self.random.choice(len(self.items), OFFERED, replace=False)
            yield int(self.random.integers(len(self.users))), offered.tolist()

    def show(self, user: int, slate: list[int]) -> tuple[float, list[bool]]:
        """What a slate earns on average, and its clicks."""
        chances = self._chances[user, slate] * ATTENTION[: len(slate)]
        return chances.sum(), (self.random.random(len(slate)) < chances).tolist()


def ours(seed: int, slots: int) -> float:
    world, earned = World(seed), []
    numbers = {item["id"]: number for number, item in enumerate(world.items)}
    with TemporaryDirectory() as folder:
        (items := Path(folder, "items.jsonl")).write_text(
            "".join(f"{json.dumps(item)}\n" for item in world.items)
        )
        experiment = Experiment(name=f"catalogue-{seed}", store=".", catalogue=items)
        with Simulation(experiment) as loop:
            for number in range(WINDOWS):
                for event, (user, offered) in enumerate(list(world.arrivals())):
                    decision = loop.decide(
                        world.users[user],
                        actions=[world.items[item]["id"] for item in offered],
                        event_id=f"{number}-{event}",
                        slots=slots,
                    )
                    worth, clicks = world.show(user, [numbers[name] for name in decision.slate])
                    earned.append(worth)
                    for name in compress(decision.slate, clicks):
                        loop.reward(decision.event_id, 1, action=name)
                loop.end_window()
    return float(np.mean(earned[EVENTS:]))


def vowpal_wabbit(seed: int, slots: int, gamma: int) -> float:
    world, earned, kind = World(seed), [], "ccb" if slots > 1 else "cb"
    vw = Workspace(
        f"--{kind}_explore_adf --squarecb --gamma_scale {gamma} -q sa -b 22 --quiet --random_seed {seed}"
    )
    words = [
        f"|a id={item['id']} {item['title'].lower()} tag={' tag='.join(item['tags'])}" for item in world.items
    ]
    for number in range(WINDOWS):
        examples = []
        for user, offered in world.arrivals():
            shared = "shared |s user={user} segment={segment}".format(**world.users[user])
            lines = [shared, *(words[item] for item in offered)]
            if slots > 1:
                lines = [f"ccb {shared}", *(f"ccb action {line}" for line in lines[1:])]
            picks = _picks(vw, lines, slots, world.random, uniform=not number)
            worth, clicks = world.show(user, [offered[pick] for pick, _ in picks])
            earned.append(worth)
            labels = [
                f"{pick}:{-click}:{chance}" for (pick, chance), click in zip(picks, clicks, strict=True)
            ]
            if slots > 1:
                lines += [f"ccb slot {label} |" for label in labels]
            else:
                lines[1 + picks[0][0]] = f"{labels[0]} {lines[1 + picks[0][0]]}"
            if world.random.random() < LEARNED:
                examples.append(lines)
        for lines in examples:
            vw.learn(lines)
    return float(np.mean(earned[EVENTS:]))


def _picks(
    vw: Workspace, lines: list[str], slots: int, random: np.random.Generator, *, uniform: bool
) -> list[tuple[int, float]]:
    if uniform:
        return [(int(pick), 1 / (OFFERED - n)) for n, pick in enumerate(random.permutation(OFFERED)[:slots])]
    if slots > 1:  # it draws for itself, and puts each slot's choice first
        return [slot[0] for slot in vw.predict([*lines, *["ccb slot |"] * slots])]
    chances = np.array(vw.predict(lines))
    pick = int(random.choice(OFFERED, p=chances / chances.sum()))
    return [(pick, chances[pick])]


def main() -> None:
    report.heading(f"Reward in windows 2 to {WINDOWS} of {EVENTS:,} decisions")
    for slots in SLOTS:
        theirs = max(np.mean([vowpal_wabbit(seed, slots, gamma) for seed in SEEDS]) for gamma in GAMMA_SCALES)
        mean = float(np.mean([ours(seed, slots) for seed in SEEDS]))
        report.figure(f"{slots} of {OFFERED} items", mean, peer=f"VW {theirs:.3f}", form="{:.3f}")


if __name__ == "__main__":
    main()
