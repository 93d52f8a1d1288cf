"""An experiment that starts from a decent rule: is it safe, does it overtake, and is its lift honest?

The loop is the product's own. The world is made up, so the true value of every policy is known.
"""

import argparse
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment, windows_of
from banditflow.demo.simulation import START, SetClock, learn
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from banditflow.steps.status import status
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


def run(store: Store, clock: SetClock, *, seed: int, windows: int, events: int) -> Outcome:
    """Units differ in how often they come and how readily they respond. The rule never thinks of c."""
    random = np.random.default_rng(seed)
    keenness, activity = random.beta(3, 2, UNITS), random.gamma(1, size=UNITS)
    decider, spool, window = Decider(store), Spool(store), windows_of(store.experiment).around(START)
    rules, rewards, margins, gains = [], [], [], []
    for number in range(windows):
        clock.time = window.start
        decider.refresh()
        units = random.choice(UNITS, events, p=activity / activity.sum())
        seen = random.uniform(-1, 1, (events, 2))
        by_rule = (seen[:, 0] < 0).astype(int)
        best = np.where(seen[:, 1] > 0.4, 2, by_rule)
        chances = keenness[units, None] * np.where(np.arange(3) == best[:, None], 1, MISS)
        lines = decider.decide(
            [
                DecisionRequest(
                    observation=seen[row].tolist(),
                    event_id=f"{seed}-{number}-{row}",
                    unit_id=f"{seed}-{units[row]}",
                    baseline_action=ACTIONS[by_rule[row]],
                )
                for row in range(events)
            ]
        )
        taken = [ACTIONS.index(line["action"]) for line in lines]
        paid = random.random(events) < chances[np.arange(events), taken]
        spool.write("decisions", lines)
        reports = zip(lines, paid.tolist(), strict=True)
        spool.write(
            "rewards",
            [decider.reward(RewardRequest(event_id=line["event_id"], reward=pay)) for line, pay in reports],
        )
        spool.ship()

        treated = np.array([not line.get("holdout") for line in lines])
        served = (np.array([line["action_probs"] for line in lines]) * chances).sum(axis=1)[treated].mean()
        rule = chances[np.arange(events), by_rule][treated].mean()
        canary = decider.serving.canary.share if decider.serving.canary else 0
        exploring = (1 - EXPLORE) * rule + EXPLORE * chances[treated].mean()
        least = (1 - canary) * exploring + canary * chances[treated].min(axis=1).mean()
        rules.append(rule), rewards.append(served), gains.append((served - rule, treated.sum()))
        margins.append((served - least) / rule + store.experiment.gate.margin)

        clock.time = window.end + store.experiment.rewards.delay
        learn(store, window)
        window = windows_of(store.experiment).around(window.end)
    true_lift = np.average([gain for gain, _ in gains], weights=[count for _, count in gains])
    return Outcome(
        np.mean(rules), rewards, margins, rewards[-1] > rules[-1], status(store)["lift"], true_lift
    )


def main(seeds: int) -> None:
    outcomes = []
    for seed in range(seeds):
        with TemporaryDirectory() as folder:
            baseline, clock = {"explore": EXPLORE, "holdout": 0.1}, SetClock(START)
            store = Store(Experiment(name="safe", store=folder, actions=ACTIONS, baseline=baseline), clock)
            outcomes.append(run(store, clock, seed=seed, windows=6, events=1500))
    covered = [each.lift["low"] <= each.true_lift <= each.lift["high"] for each in outcomes]
    heading(f"A start from a rule: {seeds} seeds, 6 windows of 1500 decisions")
    figure("Windows below the allowed loss", sum(m < 0 for each in outcomes for m in each.margins), at_most=0)
    figure(
        "Seeds that end above the rule",
        np.mean([each.overtook for each in outcomes]),
        at_least=1,
        form="{:.0%}",
    )
    rule = f"the rule: {np.mean([each.rule for each in outcomes]):.3f}"
    figure("Reward in the last window", np.mean([each.rewards[-1] for each in outcomes]), peer=rule)
    figure("Seeds whose interval covers the true lift", np.mean(covered), at_least=0.9, form="{:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    main(parser.parse_args().seeds)
