"""The demos' invented users: visitors who call the real server, and customers who answer e-mail."""

import csv
import heapq
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import httpx
import numpy as np

from banditflow.demo.world import World
from banditflow.errors import DataError

TOPICS = ("garden", "kitchen", "travel", "music", "sport", "reading", "pets", "office")
PURCHASE_RATES = {"kit": 0.3, "guide": 0.1, "bag": 0.2, "lamp": 0.15, "poster": 0.02}  # of clicks, by kind
PURCHASE_WEIGHT = 0.05  # of the price, beside 1 for a click
KINDS = tuple(PURCHASE_RATES)
STYLES = ("classic", "tiny", "deluxe")
VISITORS, BRANDS, SLOTS, REFILLED = 200, 50, 3, 50
EXAMINATION_RATES = (1, 0.6, 0.4)  # how likely each slot is to be seen
CUSTOMERS = 8000
ORDER_RATES = {  # the chance of an order after each e-mail
    "new": {"nothing": 0.08, "reminder": 0.09, "coupon": 0.17},
    "regular": {"nothing": 0.12, "reminder": 0.22, "coupon": 0.22},
    "lapsed": {"nothing": 0.05, "reminder": 0.01, "coupon": 0.28},
}
UNSUBSCRIBE_RATES = {"nothing": 0, "reminder": 0.03, "coupon": 0.02}
_TABLES = """
create table customers (id text primary key, segment text, days_since_order integer, country text);
create table orders (customer text, at text, margin real);
create table unsubscribes (customer text, at text);
"""
_SENT = "select unit_id, segment, action from sends join customers on id = unit_id where decided_at >= ?"


class Shop:
    """An invented shop. Visitors click on what they prefer, and buy some of that later."""

    def __init__(self, file: Path, seed: int) -> None:
        random = self._random = np.random.default_rng(seed)
        self._file, self._items = file, list(product(STYLES, TOPICS, KINDS, range(BRANDS)))
        self._quality = random.normal(0, 0.5, len(self._items))
        self._prices = random.integers(10, 60, len(self._items))
        self._stock = random.choice([0, 40], len(self._items), p=[0.3, 0.7])
        self._preferences = [
            (str(random.choice(TOPICS)), str(random.choice(STYLES))) for _ in range(VISITORS)
        ]
        self._purchases: list[tuple[datetime, str, int]] = []  # a heap of their times, event ids and items
        self.update_catalogue()

    def update_catalogue(self) -> None:
        """Refill a few items, and replace the catalogue's file by one with today's stock."""
        self._stock[self._random.choice(len(self._items), REFILLED)] = 40
        with (draft := self._file.with_suffix(".draft")).open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "title", "topic", "brand", "price", "stock"])
            for number, (style, topic, kind, brand) in enumerate(self._items):
                about = f"{style} {topic} {kind}", topic, f"brand-{brand}"
                writer.writerow([number, *about, self._prices[number], self._stock[number]])
        draft.replace(self._file)

    def browse(self, client: httpx.Client, event_id: str, now: datetime) -> float:
        """Report the purchases that are due, and then show a page to a visitor. Return the reward of both."""
        revenue = 0
        while self._purchases and self._purchases[0][0] <= now:
            _, purchase_event_id, item = heapq.heappop(self._purchases)
            revenue += (price := int(self._prices[item]))
            _post(client, "/reward", event_id=purchase_event_id, reward=price, metric="purchase", action=item)
        visitor = int(self._random.integers(VISITORS))
        # The favourite style shows only by the visitor's id.
        observation = {"visitor": f"v{visitor}", "search": f"something for {self._preferences[visitor][0]}"}
        answer = _post(client, "/decide", event_id=event_id, observation=observation, slots=SLOTS)
        for item in (clicked := self._clicks(visitor, [int(place["action"]) for place in answer["slate"]])):
            _post(client, "/reward", event_id=event_id, reward=1, action=item)
            if self._stock[item] and self._random.random() < PURCHASE_RATES[self._items[item][2]]:
                self._stock[item] -= 1
                bought_at = now + timedelta(minutes=self._random.uniform(5, 55))
                heapq.heappush(self._purchases, (bought_at, event_id, item))
        return len(clicked) + PURCHASE_WEIGHT * revenue

    def _clicks(self, visitor: int, slate: list[int]) -> list[int]:
        topic, style = self._preferences[visitor]
        scores = [
            self._quality[n] + 2.5 * (topic in self._items[n]) + (style in self._items[n]) for n in slate
        ]
        chances = np.array(EXAMINATION_RATES[: len(slate)]) / (1 + np.exp(3 - np.array(scores)))
        return [item for item, chance in zip(slate, chances, strict=True) if self._random.random() < chance]


def visit(client: httpx.Client, world: World, event_id: str | None = None, *, broken: bool = False) -> int:
    """Ask for an action, take it, and report its reward. A `broken` visit sends null features."""
    observation, best = world.arrive()
    observation = [None] * len(observation) if broken else observation
    decision = _post(client, "/decide", observation=observation, event_id=event_id)
    reward = world.pay(str(decision["action"]), best)
    _post(client, "/reward", event_id=decision["event_id"], reward=reward)
    return reward


def _post(client: httpx.Client, route: str, **body: Any) -> Any:
    """Call the server directly. `Client` would stamp rewards with the real time, and not the replay's."""
    try:
        answer = client.post(route, json=body)
    except httpx.TransportError as error:
        raise DataError(f"The model server did not answer the demo's traffic: {error}") from None
    if not answer.is_success:
        raise DataError(f"The model server refused the demo's traffic: {answer.text}")
    return answer.json()


class Customers:
    """An invented warehouse in SQLite, and the customers in it."""

    def __init__(self, path: Path) -> None:
        self._path, self._random = path, Random(0)
        segments = self._random.choices(list(ORDER_RATES), [3, 5, 2], k=CUSTOMERS)
        rows = (
            (
                f"customer-{n}",
                segment,
                self._random.randrange(60) + 90 * (segment == "lapsed"),
                self._random.choice(["FR", "BE"]),
            )
            for n, segment in enumerate(segments)
        )
        with closing(sqlite3.connect(path)) as database, database:  # commits, and then closes
            database.executescript(_TABLES).executemany("insert into customers values (?, ?, ?, ?)", rows)

    def respond(self, sent_at: datetime) -> tuple[float, float]:
        """Simulate orders and unsubscribes. Return the margin per customer, and the share of coupons."""
        random, total = self._random, 0.0
        with closing(sqlite3.connect(self._path)) as database, database:
            sent = database.execute(_SENT, [f"{sent_at:%Y-%m-%d %H:%M}"]).fetchall()
            for customer, segment, action in sent:
                at = (sent_at + timedelta(hours=random.uniform(0.1, 14))).isoformat()
                if random.random() < ORDER_RATES[segment][action]:
                    margin = round(random.uniform(20, 40) - 5 * (action == "coupon"), 2)
                    total += margin
                    database.execute("insert into orders values (?, ?, ?)", [customer, at, margin])
                elif random.random() < UNSUBSCRIBE_RATES[action]:
                    database.execute("insert into unsubscribes values (?, ?)", [customer, at])
        return total / len(sent), sum(action == "coupon" for *_, action in sent) / len(sent)
