"""How often the gate promotes worse and better candidates, beside "deploy if the estimate is no worse"."""

from dataclasses import replace

import numpy as np

from banditflow.evaluation.gate import debt_after
from benchmarks import gate_loop, report
from benchmarks.gate_trials import CLICKS, DENSE, FAT_TAIL, GATE, HEAVY, REVENUE, Scenario

REPEATS = 200
SIZES = (200, 2000, 20_000, 200_000)
LOOP_SEEDS = 20
PERCENT = "{:.1%}"
HARM = {
    "dense": DENSE,
    "clicks": CLICKS,
    "floor actions, optimistic model": HEAVY,
    "revenue": REVENUE,
    "fat-tail revenue": FAT_TAIL,
    "clicks, 30% late": replace(CLICKS, late=(0.3, 0.3)),
    "dense, 50 actions": replace(DENSE, actions=50),
    "floor actions, 50 actions": replace(HEAVY, actions=50),
    "costs of -5 or -1": replace(DENSE, unpaid=-5, paid=-1),
    "rewards of 1 or 5": replace(DENSE, unpaid=1, paid=5),
    "rare refunds of -10": replace(DENSE, refunds=0.005),
    "one probability, live policy's log": replace(HEAVY, whole=False),
    "one probability, dense": replace(DENSE, whole=False, logger="older"),
    "one probability, clicks": replace(CLICKS, whole=False, logger="older"),
    "one probability, floor actions": replace(HEAVY, whole=False, logger="older"),
    "one probability, live unlogged": replace(HEAVY, whole=False, logger="candidate"),
    "one probability, live unlogged, clicks": replace(CLICKS, whole=False, logger="candidate"),
}
POWER = [
    ("dense", 0.05, 200),
    ("floor actions, optimistic model", 0.05, 200),
    ("clicks", 0.05, 20_000),
    ("clicks", 0.2, 2000),
    ("revenue", 0.05, 200_000),
    ("revenue", 0.2, 20_000),
    ("clicks, 30% late", 0.05, 20_000),
    ("dense, 50 actions", 0.05, 200),
    ("costs of -5 or -1", 0.05, 200),
    ("rewards of 1 or 5", 0.05, 200),
    ("rare refunds of -10", 0.05, 2000),
    ("one probability, dense", 0.05, 200),
    ("one probability, clicks", 0.05, 20_000),
]


def promoted(scenario: Scenario, gain: float, rows: int, repeats: int = REPEATS) -> tuple[float, float]:
    """The share promoted by the gate, canary included, and by the point estimate."""
    trial, random = scenario.trial(gain), np.random.default_rng(rows)
    decisions = [trial.decide(rows, random) for _ in range(repeats)]
    ours, theirs = np.mean([(gate.verdict == "promote", point) for gate, point in decisions], axis=0)
    return ours, theirs


def first_looks(scenario: Scenario, gain: float, rows: int, verdict: str, repeats: int = REPEATS) -> float:
    trial, random = scenario.trial(gain), np.random.default_rng(rows)
    return float(np.mean([trial.first_look(rows, random)[1].verdict == verdict for _ in range(repeats)]))


def creep(rows: int, seed: int) -> tuple[float, float]:
    """What each rule has lost after 40 candidates, each 0.5% worse than the live policy."""
    trial, random = replace(DENSE, moved=0.05, usual=0.87).trial(-0.005), np.random.default_rng(seed)
    debt, ours, theirs = 0.0, 0, 0
    for _ in range(40):
        comparison, point = trial.decide(rows, random, debt)
        theirs += point
        if comparison.verdict == "promote":
            debt, ours = debt_after(debt, comparison), ours + 1
    return 1 - 0.995**ours, 1 - 0.995**theirs


def decided_after(scenario: Scenario, gain: float, rows: int, times: float, repeats: int = REPEATS) -> float:
    """The share of undecided candidates that `times` the advised further events decide.

    The events come from the live policy, or from a canary on half the traffic if that hardly explores.
    """
    trial, random = scenario.trial(gain), np.random.default_rng(rows)
    decided = []
    for _ in range(repeats):
        log, first = trial.first_look(rows, random)
        if first.more_events:
            more = round(times * first.more_events)
            if scenario.explored < 0.1:
                last = trial.canary(more, random, shares=[0.5], windows=1)
            else:
                log += trial.truth.draw(trial.logger, more, random)
                last = log.compare(trial.candidate, trial.live, trial.predicted)
            decided.append(last.verdict != "not_enough_evidence")
    return float(np.mean(decided))


def harm() -> None:
    report.heading("Worse candidates promoted, at the worst of 200 to 200,000 test rows")
    for name, scenario in HARM.items():
        for margins in (1, 3):
            gain = -margins * GATE.margin
            ours, theirs = np.max([promoted(scenario, gain, rows) for rows in SIZES], axis=0)
            _beside_point(f"{name}, {gain:.0%}", ours, theirs)
    slower = replace(CLICKS, late=(0.3, 0))
    _beside_point("clicks, only the live action's are late, -6%", *promoted(slower, -0.06, 20_000))
    rejected = max(
        first_looks(scenario, 0, rows, "reject") for scenario in HARM.values() for rows in SIZES[1:3]
    )
    report.figure("an equal candidate rejected at the first look", rejected, form=PERCENT)
    losses = [np.mean([creep(rows, seed) for seed in range(LOOP_SEEDS)], axis=0) for rows in SIZES]
    ours, theirs = np.max(losses, axis=0)
    _beside_point("lost over 40 candidates, each 0.5% worse", ours, theirs)


def power() -> None:
    report.heading("Better candidates promoted")
    for name, gain, rows in POWER:
        ours, theirs = promoted(HARM[name], gain, rows)
        peer = f"point estimate {theirs:.1%}"
        report.figure(f"{name}, {gain:+.0%}, {rows:,} rows", ours, peer=peer, form=PERCENT)
    report.heading("Promoted at the first look, +5%, from rows with one probability")
    for name, scenario, rows in (("dense", DENSE, 2000), ("clicks", CLICKS, 200_000)):
        for logger in ("live", "uniform", "older"):
            logged = replace(scenario, logger=logger)
            one, every = (first_looks(replace(logged, whole=w), 0.05, rows, "promote") for w in (False, True))
            peer = f"with every probability {every:.1%}"
            report.figure(f"{name}, {rows:,} rows, {logger} logger", one, peer=peer, form=PERCENT)


def advice() -> None:
    report.heading('Undecided candidates that "about N more events" decide, +5%')
    for name, rows in (("dense", 200), ("clicks", 20_000), ("revenue", 20_000), (POWER[1][0], 200)):
        third, whole, triple = (decided_after(HARM[name], 0.05, rows, times) for times in (1 / 3, 1, 3))
        peer = f"N/3 {third:.0%}, 3N {triple:.0%}"
        report.figure(f"{name}, {rows:,} rows", whole, peer=peer, form="{:.0%}")


def loop() -> None:
    report.heading("Regret above that without a gate, over 30 cycles")
    stalled = 0
    for dense in (True, False):
        for style in ("exploring", "greedy", "greedy, shift"):
            explores, shifts = style == "exploring", "shift" in style
            rules: tuple[gate_loop.Rule, ...] = ("none", "point estimate", "gate")
            runs = np.array(
                [
                    [
                        gate_loop.run(rule, dense=dense, explores=explores, shifts=shifts, seed=n)
                        for rule in rules
                    ]
                    for n in range(LOOP_SEEDS)
                ]
            )
            none, point, gate = runs[:, :, 0].mean(axis=0)
            stalled += int((runs[:, -1, 1] == 0).sum())
            name = f"{'dense' if dense else 'clicks'}, {style} (no gate: {none:.1%})"
            _beside_point(name, gate - none, point - none)
    report.figure(f"runs of {6 * LOOP_SEEDS} that never promoted", stalled)


def _beside_point(case: str, ours: float, theirs: float) -> None:
    report.figure(case, ours, peer=f"point estimate {theirs:.1%}", form=PERCENT)


def main() -> None:
    harm()
    power()
    advice()
    loop()


if __name__ == "__main__":
    main()
