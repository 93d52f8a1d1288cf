"""Run every benchmark, or those named, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

# Those of the loop's speed go first, the quickest of them in front. The simulations take hours.
FIRST = [
    "parsing",
    "latency",
    "serving",
    "learner_speed",
    "join",
    "growth",
    "many_files",
    "history",
    "athena",
]
RUNNABLE = [
    path.stem for path in sorted(Path(__file__).parent.glob("[a-z]*.py")) if "__main__" in path.read_text()
]

for name in sys.argv[1:] or dict.fromkeys([*FIRST, *RUNNABLE, "arena"]):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
