"""How often the 95% intervals of the lift and of a what-if hold the truth, over seeded histories.

Each history has a season, a few users who come far more often and spend far more than most, and actions that
bring users back. Its rows go straight into a store as joins, since the join is not what is measured.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditflow import Experiment, History
from banditflow.evaluation.estimators import Interval
from banditflow.features.arrays import Floats, Indices
from banditflow.formatting import format_number
from banditflow.storage.digests import holdout_numbers
from banditflow.store.ledger.records import Join
from banditflow.store.rows import ROWS_FILE, SCHEMA
from banditflow.store.store import Store
from banditflow.times import to_ms
from benchmarks.report import figure, heading

HISTORIES, USERS = 200, 2000
START, HOUR = datetime(2025, 1, 1, tzinfo=UTC), timedelta(hours=1)
ACTIONS, TIERS = ("nothing", "offer", "gift"), ("new", "regular", "top")
HOLDOUTS = (0.5, 0.5, 0.2, 0.2, 0.05, 0.05)  # of each window
EXPLORATION = (1, 0.5, 0.3, 0.2, 0.1, 0.1)
EFFECTS = np.array([[1, 1.4, 1.1], [1, 1, 1.3], [1, 0.8, 0.9]])  # on the chance to buy, by tier and action
Check = tuple[str, Interval | None, float]  # a case, its interval and the truth


class Shop:
    """Users, and a store for what they do."""

    def __init__(self, folder: Path, seed: int, **settings: Any) -> None:
        self.store = Store(Experiment(name=f"shop-{seed}", store=str(folder), actions=ACTIONS, **settings))
        self.random = random = np.random.default_rng(seed)
        self.tier = random.choice(3, USERS, p=[0.5, 0.35, 0.15])
        self.activity = random.lognormal(-1.2 + 0.4 * self.tier, 1)  # visits in a window
        self.basket = random.lognormal(2.5 + 0.4 * self.tier, 0.5)
        self.season = 1 + 0.4 * np.sin(np.arange(len(HOLDOUTS)) + random.uniform(0, 6))

    def means(self, window: int, users: Indices) -> Floats:
        """Return the expected reward of each action."""
        return 0.3 * self.season[window] * EFFECTS[self.tier[users]] * self.basket[users, None]

    def paid(self, users: Indices, means: Floats) -> Floats:
        """Draw rewards with these means."""
        buys = self.random.random(len(users)) < means / self.basket[users]
        return buys * self.basket[users] * self.random.lognormal(-0.125, 0.5, len(users))

    def record(self, window: int, users: Indices, served: Floats, chosen: Indices, **columns: Any) -> None:
        """Put a window's decisions into the store."""
        count, start, name = len(users), START + window * HOUR, f"join-{window:016x}"
        features = zip(self.tier[users].tolist(), self.basket[users].round().tolist(), strict=True)
        columns |= {
            "event_id": [f"{window}-{row}" for row in range(count)],
            "time_ms": to_ms(start) + np.arange(count),
            "observation": [json.dumps({"tier": TIERS[tier], "basket": basket}) for tier, basket in features],
            "actions": [json.dumps(ACTIONS)] * count,
            "action": np.array(ACTIONS)[chosen],
            "action_prob": served[np.arange(count), chosen],
            "action_probs": served.tolist(),
            "rewards": (columns["reward"] != 0).astype(np.int32),
            "sample_prob": self.random.random(count),
            "unit_id": users.astype(str),
        }
        table = pa.table({field.name: columns.get(field.name, [None] * count) for field in SCHEMA}, SCHEMA)
        join = Join(
            id=name,
            start=start,
            end=start + HOUR,
            rows=count,
            matched=count,
            reward_sum=columns["reward"].sum(),
            reward_range=(0, columns["reward"].max()),
            rows_digest=name,
            files_digest=name,
            holdout_share=HOLDOUTS[-1],  # as if all were joined after the last change
        )
        self.store.ledger.add(join)
        with TemporaryDirectory() as folder:
            pq.write_table(table, Path(folder, ROWS_FILE))
            self.store.outputs.publish(name, Path(folder), join)

    def lift_checks(self, case: str, truths: Floats) -> Iterator[Check]:
        """Yield the lift in total and in each tier."""
        lift = History(self.store.experiment).lift(by="tier")
        yield f"{case}, in total", lift.total, truths.sum()
        for tier, truth in zip(TIERS, truths, strict=True):
            yield f"{case}, segment {tier}", lift.segments[tier], truth


def with_holdout(folder: Path, seed: int) -> Iterator[Check]:
    """Users outside a shrinking holdout get their tier's best action, and then come a quarter more often."""
    shop = Shop(folder, seed, baseline={"holdout": HOLDOUTS[-1]})
    numbers = np.array(holdout_numbers(shop.store.experiment.name, range(USERS)))
    has_come, truths = np.zeros(USERS, bool), np.zeros(3)
    for window, share in enumerate(HOLDOUTS):
        held, visits = numbers < share, shop.random.poisson(shop.activity * shop.season[window])
        has_come |= visits > 0
        extra = shop.random.poisson(0.25 * shop.activity * has_come * ~held)
        users = np.arange(USERS).repeat(visits + extra)
        chosen = np.where(held[users], 0, EFFECTS.argmax(axis=1)[shop.tier[users]])
        means = shop.means(window, users)[np.arange(len(users)), chosen]
        without = visits * shop.means(window, np.arange(USERS))[:, 0]
        truths += np.bincount(shop.tier[users], means, 3) - np.bincount(shop.tier, without, 3)
        shop.record(
            window, users, np.eye(3)[chosen], chosen, reward=shop.paid(users, means), holdout=held[users]
        )
    yield from shop.lift_checks("Lift over a holdout", truths)


def without_holdout(folder: Path, seed: int) -> Iterator[Check]:
    """The policy explores less in each window. Users who bought come twice as often in the next."""
    shop, truths, bought = Shop(folder, seed), np.zeros(3), np.zeros(USERS, bool)
    of_rule, of_logs = [], []
    for window, explore in enumerate(EXPLORATION):
        users = np.arange(USERS).repeat(
            shop.random.poisson(shop.activity * shop.season[window] * (1 + bought))
        )
        served = explore / 3 + (1 - explore) * np.eye(3)[EFFECTS.argmax(axis=1)[shop.tier[users]]]
        chosen = (shop.random.random((len(users), 1)) > served.cumsum(axis=1)[:, :2]).sum(axis=1)
        means = shop.means(window, users)
        taken = means[np.arange(len(users)), chosen]
        truths += np.bincount(shop.tier[users], taken - means.mean(axis=1), 3)
        of_rule += np.where(shop.basket[users].round() > 15, means[:, 2], means[:, 1]).tolist()
        of_logs += taken.tolist()
        paid = shop.paid(users, taken)
        bought = np.bincount(users, paid, USERS) > 0
        shop.record(window, users, served, chosen, reward=paid, holdout=np.zeros(len(users), bool))
    yield from shop.lift_checks("Lift over uniform choices", truths)
    what_if = History(shop.store.experiment).what_if(
        lambda user, _: "gift" if user["basket"] > 15 else "offer"
    )
    yield "What-if, the rule's reward", what_if.reward, float(np.mean(of_rule))
    yield "What-if, its gain over the logs", what_if.gain, float(np.mean(of_rule) - np.mean(of_logs))


def study(histories: int) -> dict[str, list[tuple[Interval | None, float]]]:
    """Return for each case the interval and the truth of each history."""
    results = defaultdict(list)
    for seed in range(histories):
        for kind in (with_holdout, without_holdout):
            with TemporaryDirectory(prefix="banditflow-") as folder:
                for case, interval, truth in kind(Path(folder), seed):
                    results[case].append((interval, truth))
    return results


def coverage(results: list[tuple[Interval | None, float]]) -> float:
    """Return the share of intervals that hold their truth. No answer counts as a miss."""
    return float(np.mean([bool(given and given.low <= truth <= given.high) for given, truth in results]))


def main() -> None:
    heading(f"Intervals that hold the truth, in {HISTORIES} histories of {USERS:,} users")
    for case, results in study(HISTORIES).items():
        given = [(interval, truth) for interval, truth in results if interval]
        errors = np.array([interval.value - truth for interval, truth in given])
        half_width = np.mean([interval.high - interval.low for interval, _ in given]) / 2
        truth = np.mean([truth for _, truth in results])
        parts = {"truth": truth, "bias": errors.mean(), "sd": errors.std(), "half-width": half_width}
        peer = ", ".join(f"{name} {format_number(value)}" for name, value in parts.items())
        figure(case, coverage(results), peer=f"{peer}, {len(results) - len(given)} unanswered", form="{:.1%}")


if __name__ == "__main__":
    main()
