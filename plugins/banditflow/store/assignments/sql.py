"""Assignments in SQLite, for one machine, or in PostgreSQL, for several. Both run the same statements."""

import fcntl
import os
import socket
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from typing import Any
from weakref import WeakSet

from banditflow.errors import ConfigError, MissingDependencyError
from banditflow.store.assignments.table import PAGE_ROWS, Assignment, Insertion

TABLE = "banditflow_assignments"
WAIT_SECONDS = 4  # for a connection, a lock or a statement
_CREATE = f"""
CREATE TABLE IF NOT EXISTS {TABLE} (
    experiment TEXT NOT NULL, unit TEXT NOT NULL, version TEXT NOT NULL, decided_at DOUBLE PRECISION NOT NULL,
    model_id TEXT, choice TEXT NOT NULL, log_line BYTEA, log_after DOUBLE PRECISION,
    PRIMARY KEY (experiment, unit));
CREATE INDEX IF NOT EXISTS {TABLE}_unlogged ON {TABLE} (experiment, log_after) WHERE log_after IS NOT NULL;
"""
_SQLITE_SETTINGS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
# Without these, a connection to a host that has failed over would be waited on for hours.
_POSTGRES_LIMITS: dict[str, Any] = {
    "connect_timeout": WAIT_SECONDS,
    "tcp_user_timeout": WAIT_SECONDS * 1000,
    "keepalives_idle": WAIT_SECONDS,
    "keepalives_interval": 1,
}
_COLUMNS = ", ".join(Assignment._fields)
_INSERT = f"""
INSERT INTO {TABLE} (experiment, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (experiment, unit)
DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in Assignment._fields[1:])}
WHERE {TABLE}.version = ?
"""
_HAS_VERSION = "WHERE experiment = ? AND unit = ? AND version = ?"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_SQLITE_TABLES: "WeakSet[SqliteTable]" = WeakSet()
_forking = threading.local()


class SqlAssignmentTable(ABC):
    """An AssignmentTable in a SQL database, which several experiments may share."""

    def __init__(self, experiment: str) -> None:
        self._experiment = experiment

    def look_up(self, units: Sequence[str]) -> list[Assignment]:
        return self._select(f"unit IN ({', '.join('?' * len(units))})", *units)

    def insert(self, insertions: Sequence[Insertion]) -> None:
        self._change(_INSERT, [(*assignment, replaces) for assignment, replaces in insertions])

    def mark_logged(self, versions: Sequence[tuple[str, str]]) -> None:
        self._change(f"UPDATE {TABLE} SET log_line = NULL, log_after = NULL {_HAS_VERSION}", versions)

    def delete(self, versions: Sequence[tuple[str, str]]) -> None:
        self._change(f"DELETE FROM {TABLE} {_HAS_VERSION}", versions)

    def unlogged(self, now: float) -> list[Assignment]:
        return self._select(f"log_after <= ? LIMIT {PAGE_ROWS}", now)

    def page(self, after: str) -> tuple[list[Assignment], str]:
        page = self._select(f"unit > ? ORDER BY unit LIMIT {PAGE_ROWS}", after)
        return page, page[-1].unit if page else ""

    def _select(self, condition: str, *values: object) -> list[Assignment]:
        query = f"SELECT {_COLUMNS} FROM {TABLE} WHERE experiment = ? AND {condition}"
        return list(map(Assignment._make, self._read(query, (self._experiment, *values))))

    def _change(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        # All writers lock units in one order, so that none deadlock.
        self._write(statement, [(self._experiment, *row) for row in sorted(rows, key=lambda row: row[0])])

    @abstractmethod
    def _read(self, query: str, values: Sequence[object]) -> list[Any]: ...

    @abstractmethod
    def _write(self, statement: str, rows: Sequence[Sequence[object]]) -> None: ...


class SqliteTable(SqlAssignmentTable):
    """A file in the store's folder. `require_store` raises if that folder is not the one that it was."""

    def __init__(self, experiment: str, folder: Path, require_store: Callable[[], None]) -> None:
        super().__init__(experiment)
        self._folder, self._require_store = folder, require_store
        self._file = folder / "assignments.sqlite"
        self._machine_file = folder / f"machine-{machine_id()}"
        self._connection: sqlite3.Connection | None = None
        self._inode, self._cleanup = 0, ExitStack()
        self.lock = threading.RLock()
        _SQLITE_TABLES.add(self)

    def __str__(self) -> str:
        return str(self._file)

    def delete(self, versions: Sequence[tuple[str, str]]) -> None:
        super().delete(versions)
        self._read("PRAGMA wal_checkpoint(TRUNCATE)", ())  # the write-ahead log has old copies of the rows

    def close(self) -> None:
        with self.lock:
            self._connection = None
            self._cleanup.close()

    def _read(self, query: str, values: Sequence[object]) -> list[Any]:
        with self.lock:
            return self._connected().execute(query, values).fetchall()

    def _write(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        with self.lock, self._connected() as transaction:
            transaction.executemany(statement, rows)

    def _connected(self) -> sqlite3.Connection:
        with suppress(FileNotFoundError):
            # SQLite would go on with a file that was deleted or replaced, which no other process sees.
            if self._connection and self._file.stat().st_ino == self._inode:
                if not self._machine_file.exists():  # another machine has it, on a mount without locks
                    raise self._used_elsewhere()
                return self._connection
        self.close()
        self._require_store()
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileIO(self._folder / "opening.lock", "a") as opening:
            fcntl.flock(opening, fcntl.LOCK_EX)
            self._lock_to_this_machine()
            connection = sqlite3.connect(
                self._file, timeout=WAIT_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False
            )
            self._cleanup.callback(connection.close)
            connection.executescript(_SQLITE_SETTINGS + _CREATE)
        self._connection, self._inode = connection, self._file.stat().st_ino
        return connection

    def _lock_to_this_machine(self) -> None:
        """Take a lock that one machine's processes share, since SQLite coordinates them through memory."""
        in_use = self._cleanup.enter_context(FileIO(self._folder / "in-use.lock", "a+"))
        if not self._machine_file.exists():
            try:
                fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._used_elsewhere() from None
            for earlier in self._folder.glob("machine-*"):
                earlier.unlink()
            self._machine_file.touch()
        fcntl.flock(in_use, fcntl.LOCK_SH)

    def _used_elsewhere(self) -> ConfigError:
        return ConfigError(
            f"Another machine uses {self._file}, and SQLite serves one machine alone. "
            "For several, set sticky.postgres or sticky.dynamodb."
        )


class PostgresTable(SqlAssignmentTable):
    """A table that is created on first use. `arguments` are those of `psycopg.connect`."""

    def __init__(self, experiment: str, connection: str, arguments: dict[str, Any]) -> None:
        super().__init__(experiment)
        try:
            import psycopg
        except ModuleNotFoundError:
            raise MissingDependencyError(
                "sticky.postgres needs psycopg. From banditflow's checkout, install the extra `postgres`: "
                "pip install '.[postgres]', or './slim[serve,postgres]'"
            ) from None
        self._name, self._connect = connection, psycopg.connect
        self._connection: psycopg.Connection | None = None
        self._arguments: dict[str, Any] = {}
        with suppress(psycopg.ProgrammingError):  # its message may repeat the password
            self._arguments = psycopg.conninfo.conninfo_to_dict(**arguments)
        if not self._arguments or "@" in str(self._arguments.get("host")):
            raise ConfigError(
                f"sticky.postgres is {connection!r}, whose address cannot be read. Write it as "
                "postgresql://USER:PASSWORD@HOST:5432/DATABASE, with %40 for an @ in the password."
            )

    def __str__(self) -> str:
        return f"the PostgreSQL database of the connection {self._name!r}"

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _read(self, query: str, values: Sequence[object]) -> list[Any]:
        return list(self._connected().execute(query.replace("?", "%s"), values).fetchall())

    def _write(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        self._connected().cursor().executemany(statement.replace("?", "%s"), rows)

    def _connected(self) -> Any:
        if self._connection and not self._connection.closed:
            return self._connection
        connection = self._connect(**_POSTGRES_LIMITS | self._arguments, autocommit=True)
        # Look first, so that a role which may not create tables can use one that exists.
        if connection.execute("SELECT to_regclass(%s)", [TABLE]).fetchall() == [(None,)]:
            with connection.transaction():  # two servers that create it at once would collide
                connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [TABLE])
                connection.execute(_CREATE)
        self._connection = connection
        return connection


def machine_id() -> str:
    """Return a name that all processes and containers on this running machine share."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def _close_before_fork() -> None:
    """Close SQLite's files. A child that inherits a connection takes its parent's locks for its own."""
    _forking.locks = ExitStack()
    for table in sorted(_SQLITE_TABLES, key=id):
        _forking.locks.enter_context(table.lock)
        table.close()


def _unlock_after_fork() -> None:
    _forking.locks.close()


os.register_at_fork(
    before=_close_before_fork, after_in_parent=_unlock_after_fork, after_in_child=_unlock_after_fork
)
