"""List the files of a log location, and cache each file's size, version and ranges of time.

A dated folder says when its files arrived. The cache has one index file for each day of arrival. `days.json`
is their table of contents: it has the times in each past day's files, so that a run need not list or read the
days that cannot bear on its windows.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from pydantic import TypeAdapter

from banditflow.config.logs import LogFormat
from banditflow.errors import DataError
from banditflow.logs.lines import LogSource
from banditflow.logs.locations import LogLocations, named_range
from banditflow.logs.time_scan import FileTimes, NewFile, RangeMs
from banditflow.schema import Role
from banditflow.storage.caches import read_cache
from banditflow.storage.digests import digest
from banditflow.storage.location import ListedFile, Location
from banditflow.tables.folders import MARKER, data_files, require_outside_table_format
from banditflow.times import MILLISECOND, Span, whole_days

HOUR_MS = 3_600_000
_FILES, _DAYS = TypeAdapter(dict[str, FileTimes]), TypeAdapter(dict[date, list[RangeMs]])
_PARTITION = re.compile(r"(?:^|/)dt=(\d{4})-(\d\d)-(\d\d)$")
_DATED = re.compile(r"(?:^|/)((?:19|20)\d\d)(?:/(0[1-9]|1[0-2])(?:/([0-3]\d)(?:/([0-2]\d))?)?)?$")
_DAY_OR_HOUR = re.compile(r"/(\d{4}/\d\d/\d\d(/\d\d)?|dt=\d{4}-\d\d-\d\d)(?=/)")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class ListedLog(NamedTuple):
    """A log file as one run's listing shows it."""

    name: str
    entry: ListedFile
    arrival: Span | None  # the day or hour of its folder

    @property
    def day(self) -> date | None:
        """The day of arrival, or None for a file outside the dated folders."""
        return self.arrival.start.date() if self.arrival else None


class LogIndex:
    """Lists one log location, and remembers the times in its files."""

    def __init__(self, locations: LogLocations, name: str, role: Role, log_format: LogFormat) -> None:
        self.name, self.role, self._is_configured = name, role, locations.is_configured(name)
        self._root, self._clock = locations.locate(name), locations.clock
        self._cache = locations.cache / "logs-4" / digest([name, role, *log_format.key])
        self._days = read_cache(self._cache / "days.json", _DAYS.validate_json) or {}

    def require_mounted(self) -> None:
        """Raise if a local folder outside the store is empty, though it has held files."""
        if not self.name.startswith("/"):
            return
        is_empty = all(MARKER.match(entry.location.name) for entry in self._root.entries())
        if is_empty and self._cache.entries():
            raise DataError(
                f"The log location {self._root} is empty or missing, though it has held files. Mount or "
                "restore it. If they are gone for good, take it out of `logs`, or ignore the check "
                "missing_logs."
            )

    def list_files(self, arrivals: Span, times: RangeMs) -> list[ListedLog]:
        """List the files of the days around `arrivals`, and of the days that may hold a line in `times`."""
        require_outside_table_format(self._root)
        arrival_days = whole_days(arrivals, "UTC")
        known_days = [day for day, ranges in self._days.items() if touches(ranges, times)]

        def should_open(location: Location) -> bool:
            folder = location.path.removeprefix(self._root.path)
            # A year's folder is always opened: something else may be named 2024.
            if re.fullmatch(r"\d{4}", location.name) or not (period := period_of(folder)):
                return True
            first_day, last_day = period.start.date(), (period.end - MILLISECOND).date()
            if period.overlaps(arrival_days) or any(first_day <= day <= last_day for day in known_days):
                return True
            # A file may land long after its lines were written, so open each later day that is not indexed.
            is_later = period.end > arrival_days.end and not _PARTITION.search(folder)
            return is_later and (first_day < last_day or first_day not in self._days)

        files = []
        for entry in data_files(self._root, should_open):
            path = entry.location.path.removeprefix(self._root.path)
            if not path.isascii() and _NOT_UTF8.search(path):
                raise DataError(f"The name of {entry.location} is not UTF-8. Rename it.")
            files.append(ListedLog(self.name + path, entry, _arrival(path.rpartition("/")[0])))
        return files

    def look_up(self, files: Sequence[ListedLog]) -> tuple[dict[str, FileTimes], list[NewFile]]:
        """Return the times that names or the index give, and the files that must be read for theirs."""
        known = {file.name: times for file in files if (times := _times_in_name(file))}
        new_files = []
        for day, day_files in _by_day(file for file in files if file.name not in known).items():
            indexed = read_cache(self._index_file(day), _FILES.validate_json) or {}
            for name, entry, arrival in day_files:
                times = indexed.get(name)
                if times and times.size == entry.size and times.version == entry.version:
                    known[name] = times
                else:
                    source = LogSource(entry.location, entry.size, self.role, self._is_configured)
                    new_files.append(NewFile(name, source, entry.version, arrival))
        return known, new_files

    def save_files(
        self, files: Sequence[ListedLog], known: Mapping[str, FileTimes], scanned: Mapping[str, FileTimes]
    ) -> None:
        """Write the index of each day on which a file was just `scanned`."""
        for day, day_files in _by_day(files).items():
            if any(file.name in scanned for file in day_files):
                names = (file.name for file in day_files if not _times_in_name(file))
                indexed = {name: times for name in names if (times := scanned.get(name) or known.get(name))}
                self._index_file(day).replace(_FILES.dump_json(indexed))

    def save_days(self, files: Sequence[ListedLog], ranges: Mapping[str, Iterable[RangeMs]]) -> None:
        """Add the listed days that are over to the table of contents. `ranges` has the times by file."""
        today = self._clock().date()
        days = self._days | {
            day: _merge_ranges(times for file in day_files for times in ranges.get(file.name, ()))
            for day, day_files in _by_day(files).items()
            if day and day < today
        }
        # Write even an empty table: it tells `require_mounted` that the location has held files.
        if days != self._days or (files and not days):
            (self._cache / "days.json").replace(_DAYS.dump_json(days))

    def _index_file(self, day: date | None) -> Location:
        return self._cache / f"files/{day or 'undated'}.json"


def touches(ranges: Iterable[RangeMs], other: RangeMs) -> bool:
    """Return whether any of the ranges shares a millisecond with the other one."""
    return any(first <= other[1] and other[0] <= last for first, last in ranges)


def _times_in_name(file: ListedLog) -> FileTimes | None:
    """Return the times that a server put into the file's name, or None if the file must be read.

    A range of over an hour is not used, since it may come from one stray time.
    """
    entry = file.entry
    if not (seconds := named_range(file.name, entry.size)) or 1000 * (seconds[1] - seconds[0]) > HOUR_MS:
        return None
    times = [(1000 * seconds[0], 1000 * seconds[1])]
    decisions, rewards = ([], times) if ".rewards." in entry.location.name else (times, [])
    return FileTimes(
        entry.size, entry.version, entry.version, decisions, rewards, untimed=False, dated=False, unread=None
    )


def _by_day(files: Iterable[ListedLog]) -> dict[date | None, list[ListedLog]]:
    days = defaultdict(list)
    for file in files:
        days[file.day].append(file)
    return days


def _merge_ranges(ranges: Iterable[RangeMs]) -> list[RangeMs]:
    """Merge the ranges that lie within an hour of each other."""
    merged: list[RangeMs] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + HOUR_MS:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged


@lru_cache(maxsize=1000)
def _arrival(folder: str) -> Span | None:
    """Return the day or hour that the path of a file's folder names."""
    dated = _DAY_OR_HOUR.search(f"{folder}/")
    return period_of(dated[0]) if dated else None


@lru_cache(maxsize=1000)
def period_of(folder: str) -> Span | None:
    """Return the period of a folder such as 2026/03, 2026/03/01/14 or dt=2026-03-01. A month has 31 days."""
    if not (dated := _DATED.search(folder) or _PARTITION.search(folder)):
        return None
    year, month, day, hour = (*dated.groups(), None)[:4]
    if day:
        length = timedelta(hours=1) if hour else timedelta(days=1)
    else:
        length = timedelta(days=31 if month else 366)
    try:
        start = datetime(int(year or 1), int(month or 1), int(day or 1), int(hour or 0), tzinfo=UTC)
        return Span(start=start, end=start + length)
    except (ValueError, OverflowError):
        return None
