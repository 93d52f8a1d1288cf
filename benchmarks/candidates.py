"""How often the best of 20 equally harmful candidates is promoted, beside choosing it on the gate's rows."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from banditflow.config.trials import Trials
from banditflow.evaluation.estimators import doubly_robust
from banditflow.evaluation.scores import CAP
from banditflow.jobs.train.trial import MAX_VALIDATION_ROWS
from benchmarks import report
from benchmarks.gate import PERCENT, REPEATS, SIZES
from benchmarks.gate_trials import (
    CLICKS,
    DENSE,
    FLOOR,
    GATE,
    HEAVY,
    REVENUE,
    WINDOW,
    Log,
    Scenario,
    Trial,
    Truth,
)

SEGMENTS, RIVALS = 5, 4  # a candidate takes one rival action in one segment, so each has luck of its own
SCENARIOS = {
    "dense": replace(DENSE, explored=0.1),
    "clicks": replace(CLICKS, explored=0.1),
    "floor actions, optimistic model": HEAVY,
    "revenue": replace(REVENUE, explored=0.1),
}


class Shares(NamedTuple):
    chosen_apart: float
    chosen_on_the_gates_rows: float


def equally_harmful(scenario: Scenario, gain: float) -> list[Trial]:
    """The scenario's one dispute, repeated in every segment for every rival action."""
    one = replace(scenario, actions=2, moved=1 / SEGMENTS).trial(gain)
    columns = [0, *[1] * RIVALS]
    live = np.full((SEGMENTS, len(columns)), scenario.explored)
    live[:, 0] = 1 - RIVALS * scenario.explored
    usual, rival = one.truth.chances[1]

    def world(worse: float) -> Truth:
        chances = np.array([usual, usual + worse * (rival - usual)])[columns]
        return Truth(np.full(SEGMENTS, 1 / SEGMENTS), one.truth.rewards, np.tile(chances, (SEGMENTS, 1, 1)))

    candidates = []
    for segment, action in product(range(SEGMENTS), range(1, len(columns))):
        candidates.append(live.copy())
        candidates[-1][segment] = FLOOR
        candidates[-1][segment, action] = 1 - RIVALS * FLOOR
    missed = [world(worse).value(candidates[0]) - (1 + gain) * world(worse).value(live) for worse in (0, 1)]
    truth = world(missed[0] / (missed[0] - missed[1]))
    assert truth.chances.min() >= 0
    assert np.allclose([truth.value(candidate) / truth.value(live) - 1 for candidate in candidates], gain)
    predicted = truth.means + scenario.optimism * np.array(columns)
    return [Trial(truth, live, candidate, live, predicted, whole=True) for candidate in candidates]


def winner(trials: list[Trial], log: Log) -> Trial:
    logged = log.logged(trials[0].predicted)
    return max(
        trials, key=lambda trial: doubly_robust(logged, trial.candidate[log.context], CAP) @ log.counts
    )


def passes(trial: Trial, evidence: Log, test_rows: int, random: Generator) -> bool:
    comparison = evidence.compare(trial.candidate, trial.live, trial.predicted)
    if comparison.verdict == "not_enough_evidence":
        comparison = trial.canary(WINDOW * test_rows, random)
    return comparison.verdict == "promote"


def promoted(scenario: Scenario, gain: float, test_rows: int, repeats: int = REPEATS) -> Shares:
    trials, random = equally_harmful(scenario, gain), np.random.default_rng(test_rows)
    for_choice = round(test_rows * Trials().validation)
    outcomes = []
    for _ in range(repeats):
        apart, evidence = (
            trials[0].truth.draw(trials[0].live, rows, random)
            for rows in (min(for_choice, MAX_VALIDATION_ROWS), test_rows - for_choice)
        )
        outcomes.append(
            [passes(winner(trials, log), evidence, test_rows, random) for log in (apart, evidence)]
        )
    return Shares(*np.mean(outcomes, axis=0))


def main() -> None:
    report.heading("The best of 20 worse candidates promoted, at the worst of 200 to 200,000 test rows")
    for name, scenario in SCENARIOS.items():
        for margins in (1, 3):
            gain = -margins * GATE.margin
            ours, theirs = np.max([promoted(scenario, gain, rows) for rows in SIZES], axis=0)
            peer = f"chosen on the gate's rows {theirs:.1%}"
            report.figure(f"{name}, {gain:.0%}", ours, peer=peer, form=PERCENT)


if __name__ == "__main__":
    main()
