"""The gate with heavy users, with a gain that varies by window, and on thin traffic."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from banditflow.features.arrays import Floats
from benchmarks import report
from benchmarks.gate_trials import CLICKS, GATE, WINDOW, Log, Scenario, Trial

REPEATS = 500
PERCENT = "{:.1%}"
USERS = 2000
COMMON = Scenario(usual=0.3, disputed=0.4, moved=0.5)
GAINS = (-0.02, -0.06, 0.2)
CASES = [
    ("heavy users", 0.25, 0),
    *((f"a window's chance varies by {spread:.0%}", 0, spread) for spread in (0.02, 0.04, 0.1)),
]


@dataclass(frozen=True)
class Varied(Trial):
    """Each user, or each window, adds its own amount to the chance that the candidate's action pays."""

    tastes: Floats
    by_window: float  # the standard deviation

    def draw(self, served: Floats, rows: int, random: Generator, window: int) -> Log:
        visits = 1 / np.arange(1, USERS + 1)  # the busiest user makes 12% of the decisions
        user = random.choice(USERS, rows, p=visits / visits.sum())
        context = random.choice(len(served), rows, p=self.truth.shares)
        action = (served.cumsum(axis=1)[context, :-1] < random.random((rows, 1))).sum(axis=1)
        deviation = (self.tastes[user] + random.normal(0, self.by_window)) * (
            (action == context) & (context > 0)
        )
        reward = (random.random(rows) < self.truth.means[context, action] + deviation).astype(float)
        units = user.astype(float) if self.tastes.any() else np.full(rows, np.nan)
        return Log(
            context, action, reward, served[context], np.ones(rows), units, np.full(rows, float(window))
        )


def independent(trial: Trial, rows: int, random: Generator) -> bool:
    """The peer: every row counts as independent, and a canary ends if it trails or its stages do."""

    def window(served: Floats, rows: int) -> Log:
        return replace(
            trial.draw(served, rows, random, 0),
            **({"units": np.full(rows, np.nan)} if isinstance(trial, Varied) else {}),
        )

    verdict, log = (
        window(trial.logger, rows).compare(trial.candidate, trial.live, trial.predicted).verdict,
        None,
    )
    for share in GATE.canary if verdict == "not_enough_evidence" else ():
        new = window(share * trial.candidate + (1 - share) * trial.live, WINDOW * rows)
        log = log + new if log else new
        comparison = log.compare(trial.candidate, trial.live, trial.predicted)
        if (verdict := comparison.verdict) == "promote" or comparison.trails:
            break
    return verdict == "promote"


def promoted(gain: float, by_user: float, by_window: float, rows: int) -> Floats:
    plain, random, outcomes = COMMON.trial(gain), np.random.default_rng(rows), []
    for _ in range(REPEATS):
        trial = Varied(**vars(plain), tastes=by_user * random.choice([-1, 1], USERS), by_window=by_window)
        outcomes.append(
            (trial.decide(rows, random)[0].verdict == "promote", independent(trial, rows, random))
        )
    return np.mean(outcomes, axis=0)


def thin(scenario: Scenario, gain: float) -> Floats:
    """One candidate: a first look, and up to 23 windows as a canary."""
    trial, random, outcomes = scenario.trial(gain), np.random.default_rng(0), []
    for _ in range(REPEATS):
        last = trial.first_look(1000 // WINDOW, random)[1]
        last = trial.canary(1000, random, windows=23) if last.verdict == "not_enough_evidence" else last
        outcomes.append((last.verdict == "promote", independent(trial, 1000 // WINDOW, random)))
    return np.mean(outcomes, axis=0)


def main() -> None:
    report.heading("Candidates promoted, canary included")
    for name, by_user, by_window in CASES:
        for gain in GAINS:
            ours, theirs = promoted(gain, by_user, by_window, 2000)
            report.figure(
                f"{name}, {gain:+.0%}", ours, peer=f"rows as independent {theirs:.1%}", form=PERCENT
            )
    for gain in GAINS:
        ours, theirs = thin(CLICKS, gain)
        peer = f"a canary that expires {theirs:.1%}"
        report.figure(f"1,000 rows a window at 2% clicks, {gain:+.0%}", ours, peer=peer, form=PERCENT)


if __name__ == "__main__":
    main()
