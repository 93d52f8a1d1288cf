"""The demos' invented users: visitors who call the real server, and customers who answer e-mail."""

import csv
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from random import Random
from typing import Any

import httpx
import numpy as np

from banditflow.demo.world import World
from banditflow.errors import DataError

TOPICS = ("garden", "kitchen", "travel", "music", "sport", "reading", "pets", "office")
KINDS = ("kit", "guide", "bag", "lamp", "poster")
STYLES = ("classic", "tiny", "deluxe")
VISITORS, OFFERED = 200, 30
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
    """An invented shop, whose visitors click on what suits their taste, and less often further down."""

    def __init__(self, seed: int) -> None:
        random = self._random = np.random.default_rng(seed)
        self._items = [(style, topic, kind) for topic in TOPICS for kind in KINDS for style in STYLES]
        self._quality = random.normal(0, 0.5, len(self._items))
        self._tastes = [(str(random.choice(TOPICS)), str(random.choice(STYLES))) for _ in range(VISITORS)]

    def write_catalogue(self, path: Path) -> None:
        """Write the items as CSV."""
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = ((number, " ".join(item), item[1]) for number, item in enumerate(self._items))
            csv.writer(file).writerows([("id", "title", "topic"), *rows])

    def arrive(self) -> tuple[int, dict[str, Any]]:
        """Return a visitor and the request for their page. Their favourite style shows only by their id."""
        visitor = int(self._random.integers(VISITORS))
        observation = {"visitor": f"v{visitor}", "search": f"something for {self._tastes[visitor][0]}"}
        offered = self._random.choice(len(self._items), OFFERED, replace=False).tolist()
        return visitor, {"observation": observation, "actions": offered, "slots": len(EXAMINATION_RATES)}

    def clicks(self, visitor: int, slate: list[int]) -> list[int]:
        """Return the items of a slate that the visitor clicks on."""
        topic, style = self._tastes[visitor]
        appeal = [
            self._quality[n] + 2.5 * (topic in self._items[n]) + (style in self._items[n]) for n in slate
        ]
        chances = np.array(EXAMINATION_RATES) / (1 + np.exp(3 - np.array(appeal)))
        return [item for item, chance in zip(slate, chances, strict=True) if self._random.random() < chance]


def visit(client: httpx.Client, world: World, event_id: str | None = None, *, broken: bool = False) -> int:
    """Ask for an action, take it, and report its reward. A `broken` visit sends null features."""
    observation, best = world.arrive()
    observation = [None] * len(observation) if broken else observation
    decision = _post(client, "/decide", observation=observation, event_id=event_id)
    reward = world.pay(str(decision["action"]), best)
    _post(client, "/reward", event_id=decision["event_id"], reward=reward)
    return reward


def browse(client: httpx.Client, shop: Shop, event_id: str) -> int:
    """Ask for a slate, show it, and report each click."""
    visitor, request = shop.arrive()
    slate = _post(client, "/decide", event_id=event_id, **request)["slate"]
    for item in (clicked := shop.clicks(visitor, [place["action"] for place in slate])):
        _post(client, "/reward", event_id=event_id, reward=1, action=item)
    return len(clicked)


def _post(client: httpx.Client, route: str, **body: Any) -> Any:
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

    def answer(self, sent_at: datetime) -> tuple[float, float]:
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
