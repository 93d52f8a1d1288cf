"""Each benchmark runs to its end, at a size at which its figures mean nothing."""

import os
import re
import sys
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from benchmarks import join
from benchmarks.__main__ import GROUPS
from benchmarks.arena import play

FOLDER = Path(__file__).parents[1] / "benchmarks"
SMALL = {
    "athena": {"ROWS": 100},
    "batch": {"CUSTOMERS": 500, "FORMATS": ("csv",)},
    "batch_growth": {"CUSTOMERS": (500, 1000), "SHARDED": 500},
    "campaign": {"CUSTOMERS": 500, "EVENTS": 300, "WINDOWS": 3, "SEEDS": 1},
    "candidates": {},
    "catalogue": {"SEEDS": (1,), "WINDOWS": 2, "EVENTS": 100, "GAMMA_SCALES": (100,)},
    "catalogue_speed": {"ROWS": 2000, "PEER_ROWS": 50, "REQUESTS": 20},
    "coverage": {"HISTORIES": 2},
    "forecast": {"NAMES": ("mushroom",), "LOGGED_WINDOWS": 1, "WINDOWS": 3},
    "gate": {"LOOP_SEEDS": 1},
    "gate_assignment": {"SEEDS": 1, "FILES": 1},
    "gate_refits": {"SEEDS": 1, "BAD_WINDOWS": 2, "MENDED_WINDOWS": 0, "WORLDS": {"dense": (0.8, 100)}},
    "gate_slates": {"REPEATS": 1},
    "gate_sticky": {"SEEDS": 1},
    "gate_variation": {"REPEATS": 2},
    "growth": {"ROWS": 300, "WIDTH": 10, "DIFFERENT": 100},
    "history": {"DAYS": (1, 2), "REAL_WINDOWS": 3, "CYCLES": 1},
    "join": {"DECISIONS": 2000, "ROWS_A_FILE": 1000, "PACKED_FILES": 8, "ROUNDS": 1},
    "latency": {"DEPLOYS": 1},
    "learner_speed": {"ROWS": 2000, "PEER_ROWS": 200, "TURNS": 2, "BATCHES": 10},
    "learning": {
        "SEEDS": (1,),
        "RICH_SEEDS": (1,),
        "WINDOWS": 6,
        "RECOVERY_WINDOWS": 1,
        "GAMMA_SCALES": (100,),
    },
    "many_files": {"FEW": 4, "MANY": 40, "PAST_HOURS": 2, "WINDOWS": 1},
    "parsing": {},
    "safe_start": {},
    "sampling": {"ROWS": 20_000, "MAX_ROWS": 2000, "SCORED_ROWS": 50},
    "serving": {"SECONDS": 0.3, "ROUNDS": 1, "STEADY_ROUNDS": 1},
    "shortlist_speed": {"ITEMS": 2000, "EVENTS": 200, "REQUESTS": 5, "ROUNDS": 1},
    "shortlists": {"ITEMS": 1500, "EVENTS": 50, "WINDOWS": 2, "SEEDS": (1,)},
    "sticky": {"EVENTS": 200, "REQUESTS": 10, "ROUNDS": 1},
    "watching": {"SEEDS": 1, "HEALTHY_WINDOWS": 5, "WARM_UP": 2, "DEAD_WINDOWS": 1, "RECOVERY_WINDOWS": 1},
}


def test_every_benchmark_is_listed_and_imports():
    files = FOLDER.glob("[a-z]*.py")
    assert {file.stem for file in files if hasattr(import_module(f"benchmarks.{file.stem}"), "main")} == set(
        SMALL
    )
    assert sorted(chain(*GROUPS.values())) == sorted([*SMALL, "arena"])


@pytest.mark.skipif("BANDITFLOW_BENCHMARKS" not in os.environ, reason="needs .ci/suites/benchmarks.sh")
@pytest.mark.parametrize("name", SMALL)
def test_it_prints_its_figures(name, monkeypatch, capsys):
    benchmark = import_module(f"benchmarks.{name}")
    for constant, value in SMALL[name].items():
        monkeypatch.setattr(benchmark, constant, value)
    for function in filter(
        lambda member: getattr(member, "__defaults__", None) in ((200,), (500,)), vars(benchmark).values()
    ):
        monkeypatch.setattr(function, "__defaults__", (10,))  # its repeats
    if name == "learning":
        with_ids = replace(benchmark.TABLES[-1], events=200, rich_windows=2)
        monkeypatch.setattr(benchmark, "TABLES", [benchmark.TABLES[2], with_ids])
    monkeypatch.setattr(join, "DECISIONS", SMALL["join"]["DECISIONS"])  # `growth` runs a join too
    monkeypatch.setattr(sys, "argv", [name])
    benchmark.main(*[1] * (name == "safe_start"))
    assert re.search(r"Peer\n.{56} +-?\d", capsys.readouterr().out)


@pytest.mark.slow
def test_the_arena_prints_regrets_and_their_ratio_and_says_what_it_skips(monkeypatch, capsys, caplog):
    caplog.set_level("WARNING", "banditflow")  # which puts the level back afterwards
    monkeypatch.delenv("BANDITFLOW_REFERENCE", raising=False)
    monkeypatch.setattr(play.WORLDS["mushroom"], "windows", 2)
    monkeypatch.setattr(play.WORLDS["mushroom"], "events", 200)
    monkeypatch.setattr(sys, "argv", ["arena", "email", "mushroom", "--seeds", "1"])
    play.main()
    said = capsys.readouterr().out
    ours, theirs = map(float, re.search(r"default, regret +(\S+) .* (\S+)\n", said).groups())
    ratio = float(re.search(r"geometric mean of 1 ratios +(\S+)", said)[1])
    assert ours < 0.8 and theirs < 0.8 and ratio == pytest.approx(ours / theirs, rel=0.05)
    assert "email is SKIPPED" in said


@pytest.mark.parametrize("name", play.ALL_WORLDS)
def test_an_arenas_world_pays_its_means_on_average(name):
    if missing := play.ALL_WORLDS[name].missing_data():
        pytest.skip(f"needs {missing}")
    window = play.ALL_WORLDS[name](seed=1).window(0)
    assert window.paid.shape == np.shape(window.menus) == window.means.shape
    assert len(window.observations) == len(window.menus)
    errors = (window.paid - window.means).mean(axis=1)
    assert abs(errors.mean()) < 4 * errors.std() / len(errors) ** 0.5
