"""A log location's files, listed by their folder of arrival."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from banditflow.errors import DataError
from banditflow.logs.index import LogIndex, Summary, by_its_name
from banditflow.storage.location import ListedFile, Location
from banditflow.times import Span

LOOSE = "loose"  # stands for the day of a file outside the dated folders
STILL_SECONDS = 5  # after a change, a folder's time may not move for the next one
_DATED = re.compile(r"(?:^|/)((?:19|20)\d\d)(?:/(0[1-9]|1[0-2])(?:/([0-3]\d)(?:/([0-2]\d))?)?)?$")
PARTITION = re.compile(r"(?:^|/)dt=(\d{4})-(\d\d)-(\d\d)$")
_ARRIVAL = re.compile(r"/(\d{4}/\d\d/\d\d(/\d\d)?|dt=\d{4}-\d\d-\d\d)(?=/)")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
# Spark's, and hidden files
BOOKKEEPING = re.compile(r"\.|lost\+found|_(SUCCESS|temporary|(common_)?metadata|started_|committed_)")


@dataclass(eq=False)
class Folder:
    """A dated folder with all that lies under it, or all the files outside such folders."""

    index: LogIndex
    path: str  # inside the location
    entries: dict[str, ListedFile] = field(
        default_factory=dict
    )  # by path. None are listed while it is sealed.
    seal: str | None = None

    @property
    def arrival(self) -> Span | None:
        return period_of(self.path)

    @property
    def day(self) -> str:
        return f"{self.arrival.start:%Y-%m-%d}" if self.arrival else LOOSE

    @property
    def summary(self) -> Summary | None:
        return self.index.summaries(self.day).get(self.path)

    def unsealed(self) -> "Folder":
        if self.seal and not self.entries:
            found = _walk(self.index, Location(self.index.root.fs, self.index.root.path + self.path), None)
            self.entries = {path: entry for each in found for path, entry in each.entries.items()}
        return self


def folders_of(index: LogIndex, is_wanted: Callable[[str, Span], bool]) -> list[Folder]:
    folders: dict[str, Folder] = {}
    for part in _walk(index, index.root, is_wanted):
        if (whole := folders.setdefault(part.path, part)) is not part:
            whole.entries |= part.entries
    return list(folders.values())


def _walk(
    index: LogIndex,
    place: Location,
    is_wanted: Callable[[str, Span], bool] | None,
    own: ListedFile | None = None,
) -> Iterator[Folder]:
    root = index.root
    inside = place.path.removeprefix(root.path)
    dated = _ARRIVAL.search(f"{inside}/")
    folder = Folder(index, inside[: dated.end()] if dated and period_of(dated[0]) else "")
    is_still = own is not None and own.modified < time.time() - STILL_SECONDS
    can_seal = is_still and place.is_local and inside == folder.path
    if own and can_seal and folder.summary and folder.summary.seal == own.version:
        yield Folder(index, folder.path, seal=own.version)
        return
    for entry in place.entries():
        path = entry.location.path[len(root.path) :]
        if BOOKKEEPING.match(entry.location.name):
            continue
        if not path.isascii() and _NOT_UTF8.search(path):
            raise DataError(f"The name of {entry.location} is not UTF-8. Rename it.")
        # Servers never change a file. A mount whose folders keep an old time shows here too.
        can_seal = can_seal and bool(own and entry.modified <= own.modified and by_its_name(path, entry))
        if not entry.is_folder:
            if entry.size:
                folder.entries[path] = entry
            continue
        # A year's folder is always opened: something else may be named 2024.
        period = period_of(path) if not re.fullmatch(r"(.*/)?\d{4}", path) else None
        if (not (period and is_wanted) or is_wanted(path, period)) and not _leads_back(root, entry.location):
            yield from _walk(index, entry.location, is_wanted, entry)
    if folder.entries:
        folder.seal = own.version if own and can_seal else None
        yield folder


@lru_cache(maxsize=1000)
def period_of(folder: str) -> Span | None:
    """The time that a folder such as 2026/03, 2026/03/01/14 or dt=2026-03-01 stands for, or a little more."""
    if not (dated := _DATED.search(folder) or PARTITION.search(folder)):
        return None
    year, month, day, hour = (*dated.groups(), None)[:4]
    length = timedelta(hours=1) if hour else timedelta(days=1 if day else 31 if month else 366)
    try:
        start = datetime(int(year or 1), int(month or 1), int(day or 1), int(hour or 0), tzinfo=UTC)
        return Span(start=start, end=start + length)
    except (ValueError, OverflowError):
        return None


def _leads_back(root: Location, folder: Location) -> bool:
    """A link to a folder that is being read already, or to one that holds it, adds no log."""
    path = Path(folder.path)
    if not (folder.is_local and path.is_symlink()):
        return False
    target = path.resolve()
    above = (each.resolve() for each in path.parents if each.is_relative_to(root.path))
    return any(each.is_relative_to(target) for each in above)
