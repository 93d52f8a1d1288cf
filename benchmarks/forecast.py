"""A forecast from one uniform log, beside what the loop then earns, in each arena world with a fixed menu.

The log is a world's first windows. The loop then starts from nothing, and plays the windows that follow.
"""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.arena.product import Product
from benchmarks.arena.world import World
from benchmarks.arena.worlds import WORLDS
from benchmarks.report import figure, heading, remark

NAMES = ("banners", "segments", "email", "discounts", "drifting", "mushroom", "wheel", "routing")
SEED, LOGGED_WINDOWS, WINDOWS, LAST_WINDOWS = 1, 4, 8, 3


def forecast(world: World, folder: Path) -> dict[str, Any]:
    """Log uniform choices, import them, and return the answer of `forecast`."""
    random, config, log = np.random.default_rng(SEED), folder / "world.yaml", folder / "log.jsonl"
    with log.open("w") as lines:
        for window in map(world.window, range(LOGGED_WINDOWS)):
            for observation, menu, paid in zip(window.observations, window.menus, window.paid, strict=True):
                taken = random.integers(len(menu))
                line = {"action": menu[taken], "action_prob": 1 / len(menu), "reward": float(paid[taken])}
                lines.write(json.dumps(line | {"observation": observation}) + "\n")
    config.write_text(json.dumps({"name": "world", "store": "./store", "actions": menu}))
    _command("import", config, log)
    return _command("forecast", config, "--events", world.events, "--windows", WINDOWS)


def earned(world: World) -> list[float]:
    """Return the expected reward of the loop's choices in each window after the log."""
    product, means = Product(world, {}, SEED), []
    with product.loop:
        for window in map(world.window, range(LOGGED_WINDOWS, LOGGED_WINDOWS + WINDOWS)):
            taken = product.play(window)
            means.append(window.means[np.arange(len(taken)), taken].mean())
    return means


def _command(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "banditflow", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return dict(json.loads(done.stdout))


def main() -> None:
    logging.getLogger("banditflow").setLevel(logging.ERROR)
    heading(f"The loop's mean reward over its last {LAST_WINDOWS} of {WINDOWS} windows, and the forecast")
    for name in sys.argv[1:] or NAMES:
        if missing := WORLDS[name].missing_data():
            remark(f"{name} is SKIPPED: it needs {missing}")
            continue
        world, began = WORLDS[name](SEED), os.times().children_user
        with TemporaryDirectory(prefix="banditflow-") as folder:
            answer = forecast(world, Path(folder))
        seconds, truths = os.times().children_user - began, np.array(earned(world))
        ends = np.array([[window[end] for end in ("value", "low", "high")] for window in answer["windows"]])
        (value, low, high), truth = ends[-LAST_WINDOWS:].mean(axis=0), truths[-LAST_WINDOWS:].mean()
        inside = ((ends[:, 1] <= truths) & (truths <= ends[:, 2])).sum()
        figure(
            f"{name}, whose log earned {answer['logged']:.3g}",
            truth,
            peer=f"{value:.3g} ({low:.3g} to {high:.3g}): {'holds' if low <= truth <= high else 'MISSES'}, "
            f"in {inside} of {WINDOWS} windows; {seconds:.0f} s",
        )


if __name__ == "__main__":
    main()
