"""Learning to fill three slots from a whole catalogue, in which one item in twelve suits a visitor."""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from banditflow import Experiment, Simulation
from benchmarks import report

ITEMS, CATEGORIES, BRANDS = 20_000, 12, 40
EVENTS, WINDOWS, SLOTS, SEEDS = 2000, 6, 3, (1, 2)
ATTENTION = (1, 0.6, 0.4)
CHANCES = [(0.3, 0.03), (0.05, 0.01)]  # of a click in the first slot: for an item that suits, and any other


class Window(NamedTuple):
    suiting: float  # the share of the slots
    broken: int  # slates that are short, repeat a brand or hold an item that is sold out


def restock(items: dict[str, dict[str, Any]], file: Path, draws: Random) -> None:
    """Sell out half of the items."""
    for item in items.values():
        item["stock"] = draws.choice([0, draws.randrange(1, 50)])
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, ["id", "category", "brand", "price", "stock"])
        writer.writeheader()
        writer.writerows(items.values())


def play(learner: str, suiting_chance: float, other_chance: float, seed: int) -> Iterator[Window]:
    """Run the real loop with default settings. The stock changes after every window."""
    draws, items = Random(seed), dict[str, dict[str, Any]]()
    for number in range(ITEMS):
        category, brand = f"category-{draws.randrange(CATEGORIES)}", f"brand-{draws.randrange(BRANDS)}"
        item = {"id": f"i{number}", "category": category, "brand": brand, "price": draws.randrange(5, 200)}
        items[f"i{number}"] = item
    with TemporaryDirectory() as folder:
        restock(items, file := Path(folder, "items.csv"), draws)
        catalogue = {"file": str(file), "where": "stock > 0", "max_per": {"brand": 1}}
        experiment = Experiment(name="shop", store=folder, catalogue=catalogue, learner=learner)
        with Simulation(experiment, seed=seed) as loop:
            for number in range(WINDOWS):
                if number:
                    restock(items, file, draws)
                    loop.end_window()
                suiting = broken = 0
                for _ in range(EVENTS):
                    taste = draws.randrange(CATEGORIES)
                    visitor = {"segment": f"segment-{taste}", "age": draws.randrange(18, 80)}
                    decision = loop.decide(visitor, slots=SLOTS)
                    slate = [items[str(name)] for name in decision.slate]
                    broken += len({item["brand"] for item in slate if item["stock"]}) < SLOTS
                    for item, attention in zip(slate, ATTENTION, strict=False):
                        suiting += (suits := item["category"] == f"category-{taste}")
                        if draws.random() < attention * (suiting_chance if suits else other_chance):
                            loop.reward(decision.event_id, 1, action=item["id"])
                yield Window(suiting / (SLOTS * EVENTS), broken)


def main(learner: str = "default") -> None:
    report.heading(f"Slots that suit, of {ITEMS:,} items, in window {WINDOWS} of {EVENTS:,} decisions each")
    for chances in CHANCES:
        runs = np.array([list(play(learner, *chances, seed)) for seed in SEEDS])  # by seed, window and field
        by_window = ", ".join(f"{share:.0%}" for share in runs[:, :, 0].mean(axis=0))
        report.figure(
            f"{learner}, with clicks at {chances[0]:.0%} and {chances[1]:.0%}",
            runs[:, -1, 0].mean(),
            peer=f"chance {1 / CATEGORIES:.1%}; by window {by_window}",
            form="{:.1%}",
        )
        report.figure("  slates that break a rule", runs[:, :, 1].sum(), form="{:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
