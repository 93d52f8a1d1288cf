"""An experiment that starts from a decent rule: is it safe, does it overtake, and is its lift honest?

The loop is the product's own. The world is made up, so the true value of every policy is known.
"""

import argparse
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from banditflow.config.experiment import Experiment
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.simulation import Simulation
from banditflow.store.rows import row_files
from banditflow.store.store import Store
from benchmarks.report import figure, heading

ACTIONS = ("a", "b", "c")
EXPLORE = 0.1
UNITS = 2000
MISS = 0.3  # what a wrong action earns, as a share of what the best does


@dataclass(frozen=True)
class Outcome:
    rule: float  # its true reward
    rewards: list[float]  # the true reward of what was served, in each window
    margins: list[float]  # above the least that exploration, the canary and the gate's margin allow
    overtook: bool
    lift: dict[str, Any]
    true_lift: float


def run(loop: Simulation, *, seed: int, windows: int, events: int) -> Outcome:
    """Units differ in how often they come and how readily they respond. The rule never thinks of c."""
    random = np.random.default_rng(seed)
    keenness, activity = random.beta(3, 2, UNITS), random.gamma(1, size=UNITS)
    store, canary = Store(loop.experiment, lambda: loop.now), 0
    rules, rewards, margins, gains = [], [], [], []
    for number in range(windows):
        units = random.choice(UNITS, events, p=activity / activity.sum())
        seen = random.uniform(-1, 1, (events, 2))
        by_rule = (seen[:, 0] < 0).astype(int)
        best = np.where(seen[:, 1] > 0.4, 2, by_rule)
        chances = keenness[units, None] * np.where(np.arange(3) == best[:, None], 1, MISS)
        for row in range(events):
            decision = loop.decide(
                seen[row],
                event_id=f"{seed}-{number}-{row}",
                unit_id=f"{seed}-{units[row]}",
                baseline_action=ACTIONS[by_rule[row]],
            )
            loop.reward(decision.event_id, random.random() < chances[row, ACTIONS.index(decision.action)])
        result, lines = loop.end_window(), newest_rows(store)

        treated = np.array([not line.get("holdout") for line in lines])
        served = (np.array([line["action_probs"] for line in lines]) * chances).sum(axis=1)[treated].mean()
        rule = chances[np.arange(events), by_rule][treated].mean()
        exploring = (1 - EXPLORE) * rule + EXPLORE * chances[treated].mean()
        least = (1 - canary) * exploring + canary * chances[treated].min(axis=1).mean()
        rules.append(rule), rewards.append(served), gains.append((served - rule, treated.sum()))
        margins.append((served - least) / rule + store.experiment.gate.margin)
        canary = result.canary["share"] if result.canary else 0
    true_lift = np.average([gain for gain, _ in gains], weights=[count for _, count in gains])
    return Outcome(
        np.mean(rules),
        rewards,
        margins,
        rewards[-1] > rules[-1],
        ExperimentSummary(store).as_json()["lift"],
        true_lift,
    )


def newest_rows(store: Store) -> list[dict[str, Any]]:
    """Return the rows of the newest join, in the order of their decisions."""
    files = row_files(store.root, store.outputs.get(store.ledger.state().timeline[-1].join.id))
    return pq.read_table([file.path for file in files]).sort_by("time_ms").to_pylist()


def main(seeds: int) -> None:
    baseline, outcomes = {"explore": EXPLORE, "holdout": 0.1}, []
    for seed in range(seeds):
        with Simulation(Experiment(name="safe", store=".", actions=ACTIONS, baseline=baseline)) as loop:
            outcomes.append(run(loop, seed=seed, windows=6, events=1500))
    covered = [outcome.lift["low"] <= outcome.true_lift <= outcome.lift["high"] for outcome in outcomes]
    heading(f"A start from a rule: {seeds} seeds, 6 windows of 1500 decisions")
    figure("Windows below the allowed loss", sum(m < 0 for outcome in outcomes for m in outcome.margins))
    figure(
        "Seeds that end above the rule",
        np.mean([outcome.overtook for outcome in outcomes]),
        form="{:.0%}",
    )
    rule = f"the rule: {np.mean([outcome.rule for outcome in outcomes]):.3f}"
    figure("Reward in the last window", np.mean([outcome.rewards[-1] for outcome in outcomes]), peer=rule)
    figure("Seeds whose interval covers the true lift", np.mean(covered), form="{:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    main(parser.parse_args().seeds)
