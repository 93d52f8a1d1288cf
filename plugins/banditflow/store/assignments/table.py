"""An assignment, and what a database must do to keep one for each unit."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

PAGE_ROWS = 500  # the most that one call of an AssignmentTable takes


class Assignment(NamedTuple):
    """The action that one unit holds."""

    unit: str  # the experiment's name, a slash, and a hash of the unit_id
    version: str  # a hash of the decision, for compare-and-set
    decided_at: float  # in Unix seconds; 0 once it is released
    model_id: str | None
    choice: str  # a JSON object of what a repeat is answered with
    log_line: bytes | None = None  # the decision's line, until it is known to be logged
    log_after: float | None = None  # from this time on, anyone who finds the line logs it


class Insertion(NamedTuple):
    """An assignment to store, if its unit has none, or still has the version that it replaces."""

    assignment: Assignment
    replaces: str = ""


class AssignmentTable(Protocol):
    """One experiment's assignments. A read sees every write that has ended. One thread uses it at a time."""

    def look_up(self, units: Sequence[str]) -> list[Assignment]:
        """Return the assignments of those units that have one."""

    def insert(self, insertions: Sequence[Insertion]) -> None:
        """Make those insertions whose condition holds. Each is atomic."""

    def mark_logged(self, versions: Sequence[tuple[str, str]]) -> None:
        """Drop the line of each unit's assignment, if that still has this version."""

    def delete(self, versions: Sequence[tuple[str, str]]) -> None:
        """Delete each unit's assignment, if that still has this version."""

    def unlogged(self, now: float) -> list[Assignment]:
        """Return some of the assignments whose `log_after` has passed."""

    def page(self, after: str) -> tuple[list[Assignment], str]:
        """Return a page of assignments and the next cursor. The cursor is '' at the start and at the end."""

    def close(self) -> None:
        """Close the connection. The next call opens another."""
