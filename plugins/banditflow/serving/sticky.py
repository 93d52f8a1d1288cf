"""Give a unit the action that it holds, and decide only for a unit that holds none. See docs/price-test.md.

An assignment is inserted together with its log line, and the line is dropped from the database once it is
logged. So a process that dies in between leaves both the action and the decision for any other to find.
"""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pydantic_core import from_json, to_json

from banditflow.errors import BanditflowError
from banditflow.serving.decider import Decider
from banditflow.serving.draws import PlannedRows
from banditflow.serving.log_lines import Line, as_lines, encode, places_of
from banditflow.serving.requests import RequestError
from banditflow.serving.resolved_request import RequestColumns
from banditflow.store.assignments.assignments import Assignments, DatabaseUnavailableError, version_of
from banditflow.store.assignments.dynamodb import MAX_ITEM_LINE_BYTES
from banditflow.store.assignments.table import Assignment, Insertion
from banditflow.store.store import Store
from banditflow.times import to_seconds

log = logging.getLogger(__name__)
MAX_LOST_RACES = 10  # in a row, for one call


class Timeouts(NamedTuple):
    """How long the database may take for one call, and a process to log what it has inserted."""

    database_seconds: float
    log_within_seconds: float


FOR_REQUESTS = Timeouts(database_seconds=5, log_within_seconds=30)
FOR_BATCHES = Timeouts(database_seconds=60, log_within_seconds=3600)
PAUSE_SECONDS = 1.0  # after a failure, so that waiting requests do not wait for a timeout one after another


class StickyDecider:
    """Turns requests into decisions and repeats. Its caller logs them, and then calls `mark_logged`.

    `log_decisions` is given the decisions that other processes have inserted but failed to log.
    """

    def __init__(
        self, store: Store, log_decisions: Callable[[list[Line]], None], timeouts: Timeouts = FOR_REQUESTS
    ) -> None:
        self._store, self._log_decisions, self._timeouts = store, log_decisions, timeouts
        self.assignments = Assignments(store, timeouts.database_seconds)
        self._failure, self._paused_until = "", 0.0
        sticky = store.experiment.sticky
        self._max_line_bytes = MAX_ITEM_LINE_BYTES if sticky and sticky.dynamodb else math.inf

    def repeats(self, requests: RequestColumns) -> dict[int, Line]:
        """Return the lines of the requests that need no decision, by position. This changes nothing."""
        waiting = self._by_unit(requests)
        with self._refusing_on_failure():
            return self._take_repeats(waiting, self.assignments.look_up(waiting), requests)

    def decide(
        self, requests: RequestColumns, decider: Decider, planned: PlannedRows | None = None
    ) -> list[Line]:
        """Return a line for each request: a decision, or a repeat, which has `repeat_of`."""
        waiting = self._by_unit(requests)
        with self._refusing_on_failure():
            held = self.assignments.look_up(waiting)
        lines: dict[int, Line] = {}
        won: set[str] = set()  # the versions that this call has inserted
        lost_races = 0
        while lost_races < MAX_LOST_RACES:
            lines |= self._take_repeats(waiting, held, requests)
            if not (unit_at := {rows[0]: unit for unit, rows in waiting.items() if rows}):
                return [lines[row] for row in range(len(lines))]
            waiting, rows = {unit: waiting[unit] for unit in unit_at.values()}, sorted(unit_at)
            columns = decider.decide_columns(requests.take(rows), planned and planned.take(rows))
            drawn = dict(zip(rows, as_lines(columns), strict=True))
            proposed = {
                unit_at[row]: self._assignment(unit_at[row], line, requests.resolved[row].slots)
                for row, line in drawn.items()
                if line["action"] is not None  # an empty slate is no decision, and replaces none
            }
            held |= self._insert(proposed, held, won)
            lost_races += 1
            for row, unit in unit_at.items():
                if unit not in proposed or proposed[unit].version in won:
                    lines[waiting[unit].popleft()] = drawn[row]
                    lost_races = 0
        raise RequestError("Other requests keep changing this unit's action. Send it again.", 503)

    def mark_logged(self, decisions: Sequence[Line]) -> None:
        """Record that these are logged. If that fails they are logged again, and a join counts them once."""
        with suppress(RequestError), self._refusing_on_failure():
            self.assignments.mark_logged(decisions)

    def log_abandoned(self) -> None:
        """Log the decisions that a process has inserted, but not logged in time."""
        while abandoned := self.assignments.unlogged():
            lines = [from_json(assignment.log_line) for assignment in abandoned if assignment.log_line]
            self._log_decisions(lines)
            self.assignments.mark_logged(lines)
            log.warning(
                "%d decisions that a process had left in %s are logged.", len(lines), self.assignments
            )

    def _by_unit(self, requests: RequestColumns) -> dict[str, deque[int]]:
        """Return the requests' positions, by the key of their unit."""
        rows: dict[str, deque[int]] = defaultdict(deque)
        for row, unit_id in enumerate(requests.unit_ids):
            if unit_id is None:
                place = f"Item {row + 1}: " if len(requests.unit_ids) > 1 else ""
                raise RequestError(
                    f"{place}unit_id is missing: this experiment is sticky, so each unit keeps its action. "
                    "For a guest, give the id of a cookie or a device"
                )
            rows[self.assignments.key(unit_id)].append(row)
        return rows

    def _take_repeats(
        self, waiting: dict[str, deque[int]], held: dict[str, Assignment], requests: RequestColumns
    ) -> dict[int, Line]:
        """Take a unit's requests out of `waiting` while its action is eligible. Return their lines."""
        since, now = self.assignments.held_since(), to_seconds(self._store.clock())
        lines = {}
        for unit, rows in waiting.items():
            if (assignment := held.get(unit)) and assignment.decided_at > since:
                while rows and (line := _repeat(assignment, requests, rows[0], now)):
                    lines[rows.popleft()] = line
        return lines

    def _assignment(self, unit: str, line: Line, slots: int) -> Assignment:
        if len(encoded := encode([line])) > self._max_line_bytes:
            raise RequestError(
                "The decision is over 350 kB as logged, too much for DynamoDB: send less.", 413
            )
        places = [[place["action"], place["action_prob"]] for place in places_of(line)]
        choice = to_json({"event_id": line["event_id"], "slots": slots, "places": places})
        log_after = self._store.clock().timestamp() + self._timeouts.log_within_seconds
        return Assignment(
            unit, version_of(line), line["timestamp"], line["model_id"], choice.decode(), encoded, log_after
        )

    def _insert(
        self, proposed: dict[str, Assignment], held: dict[str, Assignment], won: set[str]
    ) -> dict[str, Assignment]:
        """Insert in place of what is held, add the winners to `won`, and return what the units then have."""
        replaced = {unit: held.pop(unit) for unit in proposed if unit in held}
        if unlogged := [old.log_line for old in replaced.values() if old.log_line and old.version not in won]:
            self._log_decisions(list(map(from_json, unlogged)))
        insertions = [
            Insertion(assignment, replaced[unit].version if unit in replaced else "")
            for unit, assignment in proposed.items()
        ]
        with self._refusing_on_failure():
            stored = self.assignments.insert(insertions)
        won.update(row.version for row in stored.values() if row.version == proposed[row.unit].version)
        return stored

    @contextmanager
    def _refusing_on_failure(self) -> Iterator[None]:
        """Turn a fault of the database into a 503. To decide without it could change a unit's action."""
        if time.monotonic() < self._paused_until:
            raise RequestError(self._failure, 503)
        try:
            yield
        except BanditflowError as error:
            raise RequestError(str(error), 503) from error
        except DatabaseUnavailableError as error:
            self._failure, self._paused_until = str(error), time.monotonic() + PAUSE_SECONDS
            raise RequestError(self._failure, 503) from error


def _repeat(held: Assignment, requests: RequestColumns, row: int, now: float) -> Line | None:
    """Return the line that answers a request with what its unit holds, or None if that is not eligible."""
    choice, resolved, event_id = from_json(held.choice), requests.resolved[row], requests.event_ids[row]
    places = [{"action": action, "action_prob": prob} for action, prob in choice["places"][: resolved.slots]]
    if resolved.slots > choice["slots"] or not all(resolved.allows(str(place["action"])) for place in places):
        return None
    if held.log_line and event_id == choice["event_id"] and resolved.slots == choice["slots"]:
        return dict(from_json(held.log_line))  # a retry of a call that may not have logged it
    line = {
        "type": "rewards",  # the log that it belongs to, even where one stream carries both
        "event_id": event_id,
        "timestamp": now,
        "unit_id": requests.unit_ids[row],
        "repeat_of": choice["event_id"],
        "decided_at": held.decided_at,
        "model_id": held.model_id,
        **places[0],
    }
    if resolved.passed_over:
        line["passed_over"] = resolved.passed_over
    return line | {"slate": places} if len(places) > 1 else line
