"""Ten worlds of the kind that users have: small effects, rare clicks, revenue, and items that come and go."""

import csv
import gzip
import os
from pathlib import Path

import numpy as np

from banditflow.features.arrays import Floats
from benchmarks.arena.world import Window, World, labels, records, rounded, sigmoid

DATA = Path(__file__).parents[1] / "data"
REFERENCE = "BANDITFLOW_REFERENCE"


def read_csv(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Banners(World):
    """Twenty banners with 2 to 5% clicks. The visitor's features mean nothing."""

    events = 5000

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rates = self.random.uniform(0.02, 0.05, 20)

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        observations = records(
            age=random.integers(18, 80, count),
            device=labels("d", random.integers(3, size=count)),
            region=labels("r", random.integers(12, size=count)),
            pages=random.poisson(4, count),
        )
        chances = np.tile(self.rates, (count, 1))
        return Window(observations, [labels("b", range(20))] * count, chances, self.clicks(chances))


class Segments(World):
    """Eight offers with about 4% clicks, an effect of each region and device, and a slope by age."""

    events = 5000

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.appeal = self.random.normal(0, 0.15, 8)
        self.by_region = self.random.normal(0, 0.25, (12, 8))
        self.by_device = self.random.normal(0, 0.2, (3, 8))
        self.by_age = self.random.normal(0, 0.2, 8)

    def window(self, number: int) -> Window:
        return self.visits(self.appeal)

    def visits(self, appeal: Floats) -> Window:
        random, count = self.random, self.events
        age, device = random.integers(18, 80, count), random.integers(3, size=count)
        region, pages = random.integers(12, size=count), random.poisson(4, count)
        base = -3.3 + 0.15 * (pages - 4)
        logits = base[:, None] + appeal + self.by_region[region] + self.by_device[device]
        chances = sigmoid(logits + np.outer((age - 49) / 18, self.by_age))
        observations = records(
            age=age,
            device=labels("d", device),
            region=labels("r", region),
            pages=pages,
            scroll=rounded(random.random(count), 2),
        )
        return Window(observations, [labels("o", range(8))] * count, chances, self.clicks(chances))


class Email(World):
    """Hillstrom's customers. Visit rates are logistic fits to that test, and an e-mail costs 0.04 visits."""

    events = 4000
    FILE = "hillstrom.csv.gz"
    ARMS = ("No E-Mail", "Mens E-Mail", "Womens E-Mail")
    COST = np.array([0, 0.04, 0.04])

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        rows = read_csv(Path(os.environ[REFERENCE], self.FILE))
        numeric = ("recency", "history", "mens", "womens", "newbie")
        self.customers = [
            {key: float(row[key]) for key in numeric} | {"zip": row["zip_code"], "channel": row["channel"]}
            for row in rows
        ]
        inputs = np.array(
            [
                [
                    *(1, customer["recency"] / 6, np.log(customer["history"]) - 5),
                    *(customer["mens"], customer["womens"], customer["newbie"], customer["zip"] == "Rural"),
                    *(customer["channel"] == "Phone", customer["channel"] == "Web"),
                ]
                for customer in self.customers
            ]
        )
        visits, arms = (
            np.array([float(row["visit"]) for row in rows]),
            np.array([row["segment"] for row in rows]),
        )
        fits = (_fit_logistic(inputs[arms == arm], visits[arms == arm]) for arm in self.ARMS)
        self.rates = np.column_stack([sigmoid(inputs @ weights) for weights in fits])
        self.order = self.random.permutation(len(rows))

    @classmethod
    def missing_data(cls) -> str | None:
        is_there = REFERENCE in os.environ and Path(os.environ[REFERENCE], cls.FILE).exists()
        return None if is_there else f"{cls.FILE} in the folder that {REFERENCE} names"

    def window(self, number: int) -> Window:
        rows = self.order[number * self.events : (number + 1) * self.events]
        menus, chances = [["nothing", "mens", "womens"]] * len(rows), self.rates[rows]
        observations = [self.customers[row] for row in rows]
        return Window(observations, menus, chances - self.COST, self.clicks(chances) - self.COST)


def _fit_logistic(inputs: Floats, outcomes: Floats) -> Floats:
    """Fit a logistic regression with a ridge penalty of 1, by Newton's method."""
    weights = np.zeros(inputs.shape[1])
    for _ in range(12):
        chances = sigmoid(inputs @ weights)
        hessian = (inputs.T * chances * (1 - chances)) @ inputs + np.eye(len(weights))
        weights += np.linalg.solve(hessian, inputs.T @ (outcomes - chances) - weights)
    return weights


class Discounts(World):
    """Six discounts, rewarded by margin. Few buy, and customers differ far more than discounts do."""

    events = 5000
    OFF = np.array([0, 0.05, 0.1, 0.15, 0.2, 0.3])

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        spent, idle = random.lognormal(4.5, 1, count), random.integers(1, 365, count)
        tier, coupons = random.integers(4, size=count), random.poisson(1, count)
        base = -2.6 + 0.5 * (np.log(spent) - 4.5) - idle / 300 + 0.2 * tier
        sensitivity = 0.5 + 3.0 * np.minimum(coupons, 2) + 2.5 * (idle > 200)
        chances = sigmoid(base[:, None] + np.outer(sensitivity, self.OFF))
        margin = np.outer(20 * (spent / 90) ** 0.3, 0.5 - self.OFF)
        paid = self.clicks(chances) * margin * random.lognormal(-0.18, 0.6, (count, 1))
        observations = records(
            spent=rounded(spent, 2),
            idle_days=idle,
            tier=labels("t", tier),
            coupons_used=coupons,
            visits=random.poisson(6, count),
        )
        menu = [f"off_{round(100 * share)}" for share in self.OFF]
        return Window(observations, [menu] * count, chances * margin, paid.round(2))


class News(World):
    """Twenty stories, of which five are new in each window. They fade with age; readers like some topics."""

    events = 5000

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        stories = 5 * self.windows + 15
        self.topic, self.quality = self.random.integers(6, size=stories), self.random.normal(0, 0.5, stories)
        self.taste = self.random.normal(0, 0.4, (5, 6))
        self.items = {f"s{story}": {"topic": f"topic{topic}"} for story, topic in enumerate(self.topic)}

    def window(self, number: int) -> Window:
        random, count, offered = self.random, self.events, np.arange(5 * number, 5 * number + 20)
        group, age = random.integers(5, size=count), 3 - np.arange(20) // 5
        chances = sigmoid(
            -2.9 + self.quality[offered] - 0.15 * age + self.taste[group][:, self.topic[offered]]
        )
        observations = records(group=labels("g", group), device=labels("d", random.integers(3, size=count)))
        return Window(observations, [labels("s", offered)] * count, chances, self.clicks(chances))


class Drifting(Segments):
    """As Segments, but each offer's appeal is a random walk, and the base rate swings twofold."""

    def window(self, number: int) -> Window:
        self.appeal = 0.95 * self.appeal + self.random.normal(0, 0.15, 8)
        return self.visits(self.appeal + 0.35 * np.sin(number))


class Mushroom(World):
    """From the Bayesian Bandits Showdown: eating pays 5, but a poisonous one costs 35 half of the time."""

    events = 500

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rows = self.random.permutation(read_csv(DATA / "mushroom.csv.gz"))

    def window(self, number: int) -> Window:
        rows = self.rows[number * self.events : (number + 1) * self.events]
        poisonous, nothing = np.array([row["edibility"] == "p" for row in rows]), np.zeros(len(rows))
        observations = [{key: value for key, value in row.items() if key != "edibility"} for row in rows]
        means = np.column_stack([nothing, np.where(poisonous, -15, 5)])
        paid = np.where(poisonous & (self.random.random(len(rows)) < 0.5), -35.0, 5.0)
        return Window(observations, [["pass", "eat"]] * len(rows), means, np.column_stack([nothing, paid]))


class Wheel(World):
    """The Showdown's test of exploration: one action is safe, and the others pay 50 in parts of the rim."""

    events = 200

    def window(self, number: int) -> Window:
        random, count = self.random, self.events
        radius, angle = np.sqrt(random.random(count)), random.uniform(0, 2 * np.pi, count)
        means, rim = np.tile([1.2, 1, 1, 1, 1], (count, 1)), np.flatnonzero(radius > 0.95)
        means[rim, 1 + (angle[rim] // (np.pi / 2)).astype(int)] = 50
        observations = records(x=rounded(radius * np.cos(angle), 4), y=rounded(radius * np.sin(angle), 4))
        return Window(
            observations, [list("abcde")] * count, means, means + random.normal(0, 0.01, means.shape)
        )


class Routing(World):
    """CLINC's requests go to one of four models. The reward is a judge's pass, less the model's price."""

    events = 1000
    PRICE = np.array([0.0, 0.05, 0.12, 0.25])

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rows = self.random.permutation(read_csv(DATA / "clinc.csv.gz"))
        skill, difficulty = np.array([0, 0.6, 1.2, 2.4]), self.random.normal(0, 1.2, (10, 1))
        self.passes = sigmoid(skill - difficulty + self.random.normal(0, 0.8, (10, 4)))

    def window(self, number: int) -> Window:
        rows = self.rows[number * self.events : (number + 1) * self.events]
        chances = self.passes[[int(row["label"]) - 1 for row in rows]]
        observations = [{"text": row["text"]} for row in rows]
        menus = [["tiny", "small", "medium", "large"]] * len(rows)
        return Window(observations, menus, chances - self.PRICE, self.clicks(chances) - self.PRICE)


class Shop(World):
    """The invented catalogue: 300 users, who are each offered 20 of 300 items."""

    windows, events = 10, 1500

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.users, items, chances = (
            read_csv(DATA / "catalogue" / name) for name in ("users.csv", "items.csv", "chances.csv.gz")
        )
        self.items = {
            item["item"]: {"title": item["title"], "tags": item["tags"].split("|")} for item in items
        }
        self.chances = np.array([[row[name] for name in self.items] for row in chances], float)

    def window(self, number: int) -> Window:
        names, users = list(self.items), self.random.integers(len(self.users), size=self.events)
        offered = self.random.random((self.events, len(names))).argsort(axis=1)[:, :20]
        menus, chances = (
            [[names[item] for item in menu] for menu in offered],
            self.chances[users[:, None], offered],
        )
        return Window([self.users[user] for user in users], menus, chances, self.clicks(chances))


WORLDS = {
    world.__name__.lower(): world
    for world in (Banners, Segments, Email, Discounts, News, Drifting, Mushroom, Wheel, Routing, Shop)
}
