"""Run the named benchmarks or groups of them, each in a new process."""

import subprocess
import sys

GROUPS = {
    "speed": ["parsing", "serving", "sticky", "learner_speed", "join", "batch", "latency"],
    "scale": [
        "batch_growth",
        "growth",
        "many_files",
        "history",
        "sampling",
        "catalogue_speed",
        "shortlist_speed",
        "campaign",
        "athena",
    ],
    "quality": [
        "arena",
        "learning",
        "catalogue",
        "shortlists",
        "safe_start",
        "coverage",
        "forecast",
        "watching",
        "candidates",
        "gate",
        "gate_assignment",
        "gate_refits",
        "gate_slates",
        "gate_sticky",
        "gate_variation",
    ],
}

if __name__ == "__main__":
    for argument in sys.argv[1:] or ["speed"]:
        for name in GROUPS.get(argument, [argument]):
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
