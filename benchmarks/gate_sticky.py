"""How often the gate finds a gain where prices make no difference, and customers keep theirs."""

from datetime import UTC, datetime, timedelta
from tempfile import TemporaryDirectory

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.serving.engine import Engine
from banditflow.serving.log_lines import Line
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import evaluate, join, train
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.store.store import Store
from banditflow.times import SetClock, Span
from benchmarks import report

SEEDS, CUSTOMERS, ROUNDS = 200, 1200, 12
START, HOURS = datetime(2025, 1, 1, tzinfo=UTC), timedelta(hours=2)


def interval(seed: int, *, sticky: bool) -> tuple[float, float]:
    """Return the bounds of a model's gain over the logs. The true gain is 0.

    Customers differ much in how often they come and buy, and their features tell them apart. A price is kept
    for half of the time, so most are decided twice. Without `sticky`, the application keeps the price itself,
    and logs each visit as a decision.
    """
    random, clock = np.random.default_rng(seed), SetClock(START)
    comes, buys = random.beta(1, 1, CUSTOMERS), random.beta(0.6, 1.2, CUSTOMERS)
    profiles = random.lognormal(size=(CUSTOMERS, 3)).tolist()
    with TemporaryDirectory() as folder:
        settings = {
            "name": f"prices-{seed}",
            "actions": 2,
            "rewards": {"wait": "1h"},
            "schedule": "0 */2 * * *",
        }
        places = {"store": f"{folder}/store", "serving": {"spool": f"{folder}/spool"}}
        store = Store(Experiment(**settings, **places, sticky="1h" if sticky else None), clock)
        engine, kept = Engine(store), dict[int, Line]()
        for turn in range(ROUNDS):
            clock.time = START + HOURS * turn / ROUNDS
            visitors = np.flatnonzero(random.random(CUSTOMERS) < comes).tolist()
            requests = [
                DecisionRequest(
                    observation=profiles[n], event_id=f"{turn}-{n}", unit_id=n if sticky else None
                )
                for n in visitors
            ]
            if sticky:
                engine.decide(requests)
            else:
                lines = zip(visitors, engine.decider.decide(requests), strict=True)
                engine.spool.write(
                    "decisions", [_as_kept(line, kept.setdefault(n, line)) for n, line in lines]
                )
            buyers = [n for n in visitors if random.random() < buys[n]]
            engine.rewards([{"event_id": f"{turn}-{n}", "reward": 1} for n in buyers])
        engine.close()
        clock.time = START + 2 * HOURS
        join.run(store, JoinOptions(Span(start=START, end=START + HOURS)))
        train.run(store, TrainOptions())
        judged = store.outputs.get(evaluate.run(store, against_logs=True).id).result["candidate"]
    return judged["comparison"]["low"], judged["comparison"]["high"]


def _as_kept(line: Line, first: Line) -> Line:
    return line | {"action": first["action"]}


def main() -> None:
    report.heading("Models that are found surely better or worse, though all earn the same")
    for case, sticky, seeds in (("sticky", True, SEEDS), ("kept by the application", False, SEEDS // 10 + 1)):
        low, high = np.array([interval(seed, sticky=sticky) for seed in range(seeds)]).T
        report.figure(f"{case}, {seeds} seeds: better", np.mean(low > 0), form="{:.1%}")
        report.figure(f"{case}, {seeds} seeds: worse", np.mean(high < 0), form="{:.1%}")


if __name__ == "__main__":
    main()
