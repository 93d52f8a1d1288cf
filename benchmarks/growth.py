"""Join, train and evaluate at ten times the usual rows, and at ten times the usual width."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import join
from benchmarks.join import START
from benchmarks.report import figure, heading

ROWS, WIDTH = 100_000, 154
MEMORY_MB = 1024
DIFFERENT, ROWS_A_FILE = 5000, 20_000
STEPS = {
    "join": ["--start", "2025-01-01T00:00Z", "--end", "2025-01-01T01:00Z"],
    "train": [],
    "evaluate": [],
}


def write_logs(folder: Path, rows: int, width: int, shaped: Callable[[list[float]], Any] = list) -> int:
    """The first number tells which of four actions pays. Gives the bytes of the decisions."""
    random, size = np.random.default_rng(0), 0
    points = random.normal(size=(DIFFERENT, width)).round(3)
    texts = [json.dumps(shaped(point), separators=(",", ":")) for point in points.tolist()]
    for role in ("decisions", "rewards"):
        (folder / role / "2025/01/01/00").mkdir(parents=True)
    for first in range(0, rows, ROWS_A_FILE):
        decisions, rewards = [], []
        for row in range(first, min(first + ROWS_A_FILE, rows)):
            point, action = random.integers(DIFFERENT), int(random.integers(4))
            shared = f'{{"event_id":"e{row}","timestamp":{START.timestamp() + row * 3000 / rows:.3f}'
            seen = texts[point].replace("0.", f"0.{row % 1000:03}", 1)  # so that no file can share its rows
            decisions.append(f'{shared},"observation":{seen},"action":"{action + 1}","action_prob":0.25}}\n')
            if random.random() < (0.6 if action == (points[point, 0] > 0) else 0.2):
                rewards.append(f'{shared},"reward":1}}\n')
        size += (folder / f"decisions/2025/01/01/00/{first}.json").write_text("".join(decisions))
        (folder / f"rewards/2025/01/01/00/{first}.json").write_text("".join(rewards))
    return size


def measured(*words: str) -> tuple[float, float]:
    """The seconds and peak megabytes of a command."""
    start = time.perf_counter()
    with subprocess.Popen(
        [Path(sys.executable).with_name("banditflow"), *words], stdout=subprocess.DEVNULL
    ) as run:
        _, status, usage = os.wait4(run.pid, 0)
    assert not status, words
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def cycle(folder: Path, **more: Any) -> dict[str, tuple[float, float]]:
    memory = {"memory_mb": MEMORY_MB}
    settings = {"name": "growth", "store": str(folder), "actions": 4, "join": memory, "train": memory}
    (config := folder / "growth.yaml").write_text(json.dumps(settings | more))
    return {step: measured(step, str(config), *words) for step, words in STEPS.items()}


def main() -> None:
    heading(f"Growth from {ROWS:,} rows of {WIDTH} numbers, with memory_mb at {MEMORY_MB}")
    results = {}
    for case, shape in {
        "usual": (ROWS, WIDTH),
        "rows": (10 * ROWS, WIDTH),
        "width": (ROWS, 10 * WIDTH),
    }.items():
        # Written elsewhere, since a command's peak counts that of the process which starts it.
        with TemporaryDirectory() as name, ProcessPoolExecutor(1) as pool:
            results[case] = pool.submit(write_logs, Path(name), *shape).result(), cycle(Path(name))
    usual_size, usual = results.pop("usual")
    for case, (size, steps) in results.items():
        for step, (seconds, peak) in steps.items():
            before, title = usual[step], f"10 times the {case}, {step}"
            peer = f"{seconds:.1f} s against {before[0]:.1f} s, for {size / usual_size:.1f} times the bytes"
            figure(f"{title}: times the time", seconds / before[0], peer=peer)
            peer = f"usually {before[1]:,.0f} MB"
            figure(f"{title}: peak memory", peak, peer=peer, form="{:,.0f} MB")
    join.large()


if __name__ == "__main__":
    main()
