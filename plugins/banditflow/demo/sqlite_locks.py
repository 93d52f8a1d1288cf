"""SQLite connections on which Airflow can create a backfill, for `[database] sql_alchemy_connect_args`.

Airflow makes each run of a backfill in a savepoint, which reads and then writes. Python opens no transaction
for a savepoint, so SQLite takes each for a transaction of its own. One that has read cannot wait for the
write lock, and fails at once. Airflow then deletes the runs that it has got through: those it was
reprocessing too, and from under the scheduler.
"""

import sqlite3
from typing import Any, Self

LOCK_SECONDS = 300  # everyone else waits while a long backfill is written


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        if sql.startswith("SAVEPOINT") and not self.connection.in_transaction:
            # Waits for the write lock and keeps it until the commit, so the backfill appears whole.
            super().execute("BEGIN IMMEDIATE")
        return super().execute(sql, parameters)


class _Connection(sqlite3.Connection):
    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


CONNECT_ARGS = {"factory": _Connection, "timeout": LOCK_SECONDS}
