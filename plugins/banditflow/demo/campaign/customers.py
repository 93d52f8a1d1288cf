"""An invented warehouse in SQLite, whose customers answer their e-mail."""

import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

CUSTOMERS = 8000
BUYS = {  # the chance of an order after each e-mail
    "new": {"nothing": 0.08, "reminder": 0.09, "coupon": 0.17},
    "regular": {"nothing": 0.12, "reminder": 0.22, "coupon": 0.22},
    "lapsed": {"nothing": 0.05, "reminder": 0.01, "coupon": 0.28},
}
LEAVES = {"nothing": 0, "reminder": 0.03, "coupon": 0.02}
_TABLES = """
create table customers (id text primary key, segment text, days_since_order integer, country text);
create table orders (customer text, at text, margin real);
create table unsubscribes (customer text, at text);
"""
_SENT = "select unit_id, segment, action from sends join customers on id = unit_id where decided_at >= ?"


class Customers:
    """Creates the warehouse, and acts as its customers."""

    def __init__(self, path: Path) -> None:
        self._path, self._random = path, Random(0)
        segments = self._random.choices(list(BUYS), [3, 5, 2], k=CUSTOMERS)
        rows = (
            (
                f"customer-{n}",
                segment,
                self._random.randrange(60) + 90 * (segment == "lapsed"),
                self._random.choice(["FR", "BE"]),
            )
            for n, segment in enumerate(segments)
        )
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(_TABLES).executemany("insert into customers values (?, ?, ?, ?)", rows)

    def answer(self, sent_at: datetime) -> tuple[float, float]:
        """Order and unsubscribe. Return the margin per customer, and the share who got a coupon."""
        random, total = self._random, 0.0
        with closing(sqlite3.connect(self._path)) as database, database:
            sent = database.execute(_SENT, [f"{sent_at:%Y-%m-%d %H:%M}"]).fetchall()
            for customer, segment, action in sent:
                at = (sent_at + timedelta(hours=random.uniform(0.1, 14))).isoformat()
                if random.random() < BUYS[segment][action]:
                    total += (margin := round(random.uniform(20, 40) - 5 * (action == "coupon"), 2))
                    database.execute("insert into orders values (?, ?, ?)", [customer, at, margin])
                elif random.random() < LEAVES[action]:
                    database.execute("insert into unsubscribes values (?, ?)", [customer, at])
        return total / len(sent), sum(action == "coupon" for *_, action in sent) / len(sent)
