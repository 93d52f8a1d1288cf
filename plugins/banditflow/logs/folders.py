"""List the files of a log location. A dated folder says when its files arrived."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from banditflow.errors import DataError
from banditflow.storage.location import ListedFile, Location
from banditflow.times import Span

PARTITION = re.compile(r"(?:^|/)dt=(\d{4})-(\d\d)-(\d\d)$")
_DATED = re.compile(r"(?:^|/)((?:19|20)\d\d)(?:/(0[1-9]|1[0-2])(?:/([0-3]\d)(?:/([0-2]\d))?)?)?$")
_DAY_OR_HOUR = re.compile(r"/(\d{4}/\d\d/\d\d(/\d\d)?|dt=\d{4}-\d\d-\d\d)(?=/)")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
# Hidden files, and those that Spark writes beside its output.
NOT_A_LOG = re.compile(r"\.|lost\+found|_(SUCCESS|temporary|(common_)?metadata|started_|committed_)")


def walk(
    root: Location, folder: Location, should_open: Callable[[str, Span], bool]
) -> Iterator[tuple[ListedFile, Span | None]]:
    """Yield each log file under `folder`, with the day or hour that its path names.

    `should_open` chooses among the dated folders, by their path inside `root` and their period.
    """
    dated = _DAY_OR_HOUR.search(f"{folder.path.removeprefix(root.path)}/")
    arrival = period_of(dated[0]) if dated else None
    for entry in folder.entries():
        path = entry.location.path.removeprefix(root.path)
        if NOT_A_LOG.match(entry.location.name):
            continue
        if not path.isascii() and _NOT_UTF8.search(path):
            raise DataError(f"The name of {entry.location} is not UTF-8. Rename it.")
        if not entry.is_folder:
            if entry.size:
                yield entry, arrival
            continue
        # A year's folder is always opened: something else may be named 2024.
        period = None if re.fullmatch(r"\d{4}", entry.location.name) else period_of(path)
        if (not period or should_open(path, period)) and not _is_link_to_ancestor(root, entry.location):
            yield from walk(root, entry.location, should_open)


@lru_cache(maxsize=1000)
def period_of(folder: str) -> Span | None:
    """Return the period of a folder such as 2026/03, 2026/03/01/14 or dt=2026-03-01. A month has 31 days."""
    if not (dated := _DATED.search(folder) or PARTITION.search(folder)):
        return None
    year, month, day, hour = (*dated.groups(), None)[:4]
    length = timedelta(hours=1) if hour else timedelta(days=1 if day else 31 if month else 366)
    try:
        start = datetime(int(year or 1), int(month or 1), int(day or 1), int(hour or 0), tzinfo=UTC)
        return Span(start=start, end=start + length)
    except (ValueError, OverflowError):
        return None


def _is_link_to_ancestor(root: Location, folder: Location) -> bool:
    """Such a link adds no log, and following it would never end."""
    path = Path(folder.path)
    if not (folder.is_local and path.is_symlink()):
        return False
    target = path.resolve()
    ancestors = (parent.resolve() for parent in path.parents if parent.is_relative_to(root.path))
    return any(ancestor.is_relative_to(target) for ancestor in ancestors)
