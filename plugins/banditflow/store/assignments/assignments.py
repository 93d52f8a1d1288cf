"""One experiment's assignments, in the database that its `sticky` section names."""

import hashlib
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic_core import from_json, to_json

from banditflow.errors import BanditflowError, ConfigError
from banditflow.storage.batching import batched
from banditflow.store.assignments.dynamodb import DynamoTable
from banditflow.store.assignments.sql import PostgresTable, SqliteTable
from banditflow.store.assignments.table import PAGE_ROWS, Assignment, AssignmentTable, Insertion
from banditflow.store.machine import KnownStore
from banditflow.store.store import Store
from banditflow.times import from_ms
from banditflow.values import as_unit

FOLDER = "sticky"
SQLITE_FOLDER = "assignments"  # apart from the marker, so that the two are not lost together
TIMEOUT_SECONDS = 60.0
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class DatabaseUnavailableError(ConnectionError):
    """The database of the assignments has failed, or has not answered in time."""


class Assignments:
    """Keeps one assignment for each unit. Threads may share it.

    Beside the units' rows the database has a marker, of which the store has a copy. Without it, an empty
    database or another one would look like a new experiment, and every unit would be chosen for again.
    """

    def __init__(self, store: Store, timeout: float = TIMEOUT_SECONDS) -> None:
        name, sticky = store.experiment.name, store.experiment.sticky
        if not sticky:
            raise ConfigError(f"No unit of {name} holds an action: its file has no `sticky`.")
        self._store, self._timeout, self._duration = store, timeout, sticky.duration
        self._marker_key, self._marker_file = f"{name}/", store.root / FOLDER / "marker"
        self._known_marker: list[Assignment] | None = None
        self._table: AssignmentTable
        if sticky.postgres:
            self._table = PostgresTable(name, sticky.postgres, store.session.postgres(sticky.postgres))
        elif sticky.dynamodb:
            self._table = DynamoTable(name, sticky.dynamodb, store.session)
        else:
            folder = Path(store.root.path, SQLITE_FOLDER)
            self._table = SqliteTable(name, folder, KnownStore(store).require_same_id)
        # A driver may wait for ever on a server that hangs, so its calls run in a thread, with a timeout.
        self._thread = ThreadPoolExecutor(1) if sticky.is_remote else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return str(self._table)

    def key(self, unit_id: object) -> str:
        """Return a unit's key. It is a hash, so that the database has no ids of people."""
        unit = as_unit(unit_id)
        return self._marker_key + hashlib.sha256(f"{self._marker_key}{unit}".encode()).hexdigest()[:32]

    def held_since(self) -> float:
        """Return the time after which a decision must lie for its unit to hold it still."""
        return max((self._store.clock() - self._duration).timestamp(), 0)

    def look_up(self, units: Iterable[str]) -> dict[str, Assignment]:
        """Return the assignments under these keys, including those whose time is up."""
        pages = batched(dict.fromkeys(units), PAGE_ROWS)
        return {row.unit: row for page in pages for row in self._call(self._table.look_up, page)}

    def insert(self, insertions: Sequence[Insertion]) -> dict[str, Assignment]:
        """Store each assignment, unless another process was first. Return what these units then hold."""
        self.require_marker()
        self._change(self._table.insert, insertions)
        return self.look_up(insertion.assignment.unit for insertion in insertions)

    def mark_logged(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """Record that these decisions' lines are logged."""
        versions = [(self.key(line["unit_id"]), version_of(line)) for line in lines]
        self._change(self._table.mark_logged, versions)

    def unlogged(self) -> list[Assignment]:
        """Return some assignments whose process has failed to log them."""
        return self._call(self._table.unlogged, self._store.clock().timestamp())

    def holding(self, models: Collection[str], *, release: bool = False) -> int:
        """Return how many units hold what these models chose. With `release`, they are chosen for again."""
        self.require_marker()
        count, since = 0, self.held_since()
        for page in self._scan():
            held = [row for row in page if row.model_id in models and row.decided_at > since]
            count += len(held)
            if release:  # not deleted, since a line may still wait to be logged
                released = [Insertion(row._replace(decided_at=0), row.version) for row in held]
                self._change(self._table.insert, released)
        return count

    def export(self, unit_ids: Sequence[str]) -> list[dict[str, Any]]:
        """Return what each of these units holds, if it holds anything."""
        self.require_marker()
        stored, since = self.look_up(map(self.key, unit_ids)), self.held_since()
        records = []
        for unit_id in unit_ids:
            if (row := stored.get(self.key(unit_id))) and row.decided_at > since:
                choice, decided_at = from_json(row.choice), from_ms(round(row.decided_at * 1000))
                records.append(
                    {
                        "unit_id": unit_id,
                        "actions": [action for action, _ in choice["places"]],
                        "event_id": choice["event_id"],
                        "model_id": row.model_id,
                        "decided_at": decided_at,
                        "held_until": decided_at + self._duration,
                    }
                )
        return records

    def erase(self, unit_ids: Iterable[str], *, dry_run: bool = False) -> int:
        """Delete these units' assignments, and return their number."""
        self.require_marker()
        return self._delete(self.look_up(map(self.key, unit_ids)).values(), dry_run=dry_run)

    def prune(self, *, dry_run: bool = False) -> int:
        """Delete the assignments whose time is up, and return their number."""
        self.require_marker()
        since = self.held_since()
        ended = (
            [row for row in page if row.decided_at <= since and not row.log_line] for page in self._scan()
        )
        return sum(self._delete(page, dry_run=dry_run) for page in ended)

    def delete_all(self, *, dry_run: bool = False) -> int:
        """Delete every assignment and the marker, so that this database starts afresh. Return how many."""
        markers = self._call(self._table.look_up, [self._marker_key])
        if markers and not self._belongs_to_store(markers[0]):
            raise self._name_is_taken(markers[0])
        count = sum(self._delete(page, dry_run=dry_run) for page in self._scan())
        if not dry_run:
            self._marker_file.remove()
            self._delete(markers)
        return count

    def require_marker(self) -> None:
        """Raise ConfigError unless this is the database that the store has used. Mark a new one."""
        self._call(self._check_marker, self._marker_key)

    def close(self) -> None:
        """Close the connection, without waiting for it. A later call connects again."""
        if self._thread:
            with suppress(RuntimeError):  # Python is exiting
                self._thread.submit(self._table.close)
        else:
            self._table.close()

    def _check_marker(self, key: str) -> None:
        if (markers := self._table.look_up([key])) == self._known_marker:
            return
        try:
            KnownStore(self._store).require_same_id()
            is_new = not self._marker_file.exists()
        except Exception:  # serving must outlast the store, so trust the path in the marker
            if not (markers and self._names_store(markers[0])):
                raise
            self._known_marker = markers
            return
        if is_new:
            owner = to_json({"store": str(self._store.root)}).decode()
            self._table.insert([Insertion(Assignment(key, uuid.uuid4().hex, 0, None, owner))])
            [marker] = self._table.look_up([key])
            if not self._belongs_to_store(marker):
                raise self._name_is_taken(marker)
            self._marker_file.create(marker.version.encode())
        markers = self._table.look_up([key])
        if [marker.version.encode() for marker in markers] != [self._marker_file.read()]:
            raise ConfigError(
                f"The actions that the units of {self._store.experiment.name} hold are not in {self}: it is "
                "empty, or the database or the experiment's name has changed. Restore what was used before. "
                "To choose every unit's action again instead, run `banditflow release CONFIG --all`."
            )
        self._known_marker = markers

    def _belongs_to_store(self, marker: Assignment) -> bool:
        return self._names_store(marker) or self._marker_file.read() == marker.version.encode()

    def _names_store(self, marker: Assignment) -> bool:
        return bool(from_json(marker.choice)["store"] == str(self._store.root))

    def _name_is_taken(self, marker: Assignment) -> ConfigError:
        return ConfigError(
            f"The store {from_json(marker.choice)['store']} keeps the actions of an experiment named "
            f"{self._store.experiment.name} in {self}. Choose another name or database."
        )

    def _scan(self) -> Iterator[list[Assignment]]:
        end = None
        while end != "":
            page, end = self._call(self._table.page, end or "")
            yield [row for row in page if row.unit != self._marker_key]

    def _delete(self, assignments: Collection[Assignment], *, dry_run: bool = False) -> int:
        if not dry_run:
            self._change(self._table.delete, [(row.unit, row.version) for row in assignments])
        return len(assignments)

    def _change(self, method: Callable[[Sequence[_Item]], None], items: Sequence[_Item]) -> None:
        for page in batched(items, PAGE_ROWS):
            self._call(method, page)

    def _call(self, method: Callable[[_Item], _Result], argument: _Item) -> _Result:
        try:
            if not self._thread:
                return method(argument)
            future = self._thread.submit(method, argument)
            try:
                return future.result(self._timeout)
            finally:
                future.cancel()  # if it still waits behind a call that hangs
        except BanditflowError:
            raise
        except Exception as error:  # each driver has errors of its own
            cause = str(error).strip() or f"no answer in {self._timeout:g} seconds"
            raise DatabaseUnavailableError(
                f"The sticky actions in {self} are unavailable: {cause}"
            ) from error


def version_of(line: Mapping[str, Any]) -> str:
    """Return the version of the assignment that a decision's line makes."""
    decision = [line["event_id"], line["timestamp"], line["action"], line.get("slate")]
    return hashlib.sha256(to_json(decision)).hexdigest()[:16]
