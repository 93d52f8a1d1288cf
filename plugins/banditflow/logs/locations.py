"""Where an experiment's logs lie, and how a server names its files and gets them there.

A server puts the range of a file's times into its name, so that nobody need read the file to find out.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from banditflow.config.experiment import Experiment
from banditflow.config.logs import Query
from banditflow.logs.firehose import MAX_RECORD_BYTES, put_lines
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location, StoreFolder
from banditflow.times import EVENT_MS, Clock

QUERIES = "queries"
_TIMES_IN_NAME = re.compile(r"\.(?:decisions|rewards)\.([0-9]{1,12})-([0-9]{1,12})-([0-9]{1,18})\.jsonl\Z")
_FIRST_SECOND, _END_SECOND = EVENT_MS.start / 1000, EVENT_MS.stop / 1000  # of the times that a join reads
_MIN_COMPRESSIBLE_BYTES = 1000  # gzip may leave a smaller file at exactly the size it had


class LineFilter(Protocol):
    """Keeps lines out of the logs."""

    def apply(self, lines: bytes, filtered_by: str = "") -> bytes:
        """Return the lines that may be logged. `filtered_by` is a version that they have passed already."""

    def has_changed(self) -> bool:
        """Return whether `apply` might keep out more than it last did."""


class LogLocations:
    """The named locations of an experiment's decisions and rewards."""

    def __init__(
        self, store: StoreFolder, experiment: Experiment, clock: Clock, line_filter: LineFilter
    ) -> None:
        self._store, self.experiment, self.clock, self._filter = store, experiment, clock, line_filter
        self.locate, self.cache = store.locate, store.cache
        self.decisions, self.rewards = self._names("decisions"), self._names("rewards")

    def queries(self, role: Role) -> dict[str, Query]:
        """Return the log queries of a role, by the folder in which each one's rows are stored."""
        logs = self.experiment.logs
        table_settings = getattr(logs.tables, role), role == "decisions" and logs.tables.features
        return {
            f"{QUERIES}/{role}-{digest([source.model_dump(), table_settings])}": source
            for source in logs.queries(role)
        }

    def _names(self, role: Role) -> tuple[str, ...]:
        """Return the names of a role's locations. Queries come last, since a server writes to the first."""
        names = list(map(self._store.name_of, self.experiment.logs.locations(role)))
        return *(names or [role]), *self.queries(role)

    @property
    def decisions_label(self) -> str:
        """The locations of decisions, as text for a message."""
        return ", ".join(str(self.locate(name)) for name in self.decisions)

    def is_configured(self, name: str) -> bool:
        """Return whether a location lies in one that the experiment's file names, not only a form."""
        configured = (self._store.root, *map(self.locate, (*self.decisions, *self.rewards)))
        return any(f"{self.locate(name)}/".startswith(f"{location}/") for location in configured)

    def owns(self, name: str) -> bool:
        """Return whether a location lies in the store."""
        return f"{self.locate(name)}/".startswith(f"{self._store.root}/")

    def server_location(self, role: Role) -> Location:
        """Return the location to which a server writes."""
        return self.locate((self.rewards if role == "rewards" else self.decisions)[0])

    def append(
        self,
        role: Role,
        name: str,
        lines: bytes,
        under: Location | None = None,
        on_unsent: Callable[[bytes], None] = lambda _: None,
        filtered_by: str = "",
    ) -> None:
        """Deliver a server's lines as the file YYYY/MM/DD/HH/.... Delivering them twice does no harm.

        Lines of erased units are left out. If this fails part of the way, `on_unsent` is given the lines to
        deliver next time, under the same name.
        """
        lines, file = self._filter.apply(lines, filtered_by), self.server_location(role) / name
        if not (streams := self.experiment.aws.firehose):
            if lines:
                file.replace(lines, under)
                # Filter again if an erasure began meanwhile: it may have listed the folder before this write.
                if self._filter.has_changed() and (refiltered := self._filter.apply(lines)) != lines:
                    file.replace(refiltered, under)
            return
        single_lines = lines.splitlines(keepends=True)
        if too_long := b"".join(line for line in single_lines if len(line) > MAX_RECORD_BYTES):
            file.replace(too_long, under)
        stream = streams.rewards if role == "rewards" and streams.rewards else streams.decisions
        put_lines(
            self._store.session,
            stream,
            (line for line in single_lines if len(line) <= MAX_RECORD_BYTES),
            # Include the long lines, since a retry may overwrite the file that holds them.
            lambda unsent: on_unsent(too_long + unsent),
        )


class TimesInName:
    """Tracks the times and the size of the lines that are written to one file."""

    def __init__(self) -> None:
        self._first, self._last = math.inf, -math.inf
        self.size = 0
        self._all_times_known = True

    def add(self, lines: Iterable[Mapping[str, Any]], size: int) -> None:
        """Take in the times of some lines, which add `size` bytes to the file."""
        self.size += size
        for line in lines:
            if (moment := line.get("timestamp")) is None and "observation" not in line:
                moment = line.get("received_at")
            if isinstance(moment, (float, int)) and _FIRST_SECOND <= moment < _END_SECOND:
                self._first, self._last = min(self._first, moment), max(self._last, moment)
            else:
                self._all_times_known = False

    def __str__(self) -> str:
        """Return the part of the name before the extension, which is empty unless every time is known."""
        if not (self._all_times_known and self.size):
            return ""
        return f".{math.floor(self._first)}-{math.ceil(self._last)}-{self.size}"


def named_range(name: str, size: int) -> tuple[int, int] | None:
    """Return the first and last Unix second in a file's name, unless the file's size has changed since."""
    match = _TIMES_IN_NAME.search(name)
    return (int(match[1]), int(match[2])) if match and int(match[3]) == size else None


def is_known_uncompressed(name: str, size: int) -> bool:
    """Return whether a file is as a server wrote it, and so cannot be gzip."""
    return size >= _MIN_COMPRESSIBLE_BYTES and named_range(name, size) is not None
