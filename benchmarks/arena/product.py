"""banditflow as a player: single calls to a Simulation, as an application would make them."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from banditflow import Experiment, Simulation
from banditflow.features.arrays import Indices
from benchmarks.arena.world import Window, World

SETTINGS: dict[str, dict[str, Any]] = {"default": {}, "no-gate": {"gate": False}}


class Product:
    def __init__(self, world: World, settings: dict[str, Any], seed: int) -> None:
        if world.items:
            self._folder = TemporaryDirectory(prefix="banditflow-")
            lines = (json.dumps({"id": name, **item}) + "\n" for name, item in world.items.items())
            (catalogue := Path(self._folder.name, "items.jsonl")).write_text("".join(lines))
            settings = settings | {"catalogue": catalogue}
        self.loop = Simulation(Experiment(name=f"arena-{seed}", store=".", **settings))
        self.seconds: list[float] = []  # of the processor, for each window

    def play(self, window: Window) -> Indices:
        """Choose a place in each menu, report the rewards other than 0, and end the window."""
        began, number, taken = time.process_time(), len(self.seconds) + 1, []
        for row, (observation, menu) in enumerate(zip(window.observations, window.menus, strict=True)):
            decision = self.loop.decide(observation, actions=menu, event_id=f"{number}-{row}")
            taken.append(menu.index(decision.action))
        paid = window.paid[np.arange(len(taken)), taken]
        for row in np.flatnonzero(paid).tolist():
            self.loop.reward(f"{number}-{row}", paid[row])
        self.loop.end_window()
        self.seconds.append(time.process_time() - began)
        return np.array(taken)
