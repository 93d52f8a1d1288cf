"""List the files of the store that a sweep for erased units has to read."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from banditflow.logs.folders import period_of
from banditflow.logs.locations import QUERIES
from banditflow.schema import Role
from banditflow.storage.location import ListedFile, Location
from banditflow.store.erased_outputs import manifest_first
from banditflow.store.machine import spool_folders
from banditflow.store.store import Store

RECENT = timedelta(days=1)
OUTPUTS = ("joins", "imports", "batches")
_ROLES: tuple[Role, ...] = ("decisions", "rewards")


@dataclass(frozen=True)
class Scope:
    """The files that a sweep reads; by default all. Times are epoch seconds, and paths are relative."""

    since: float = 0  # in recent or undated folders, only the files that came since this time
    older_since: float = 0  # the same for older folders, and for outputs
    lists_all: bool = True  # if not, an older folder or output is listed only for a named or retried file
    named: Collection[str] = ()
    retried: Collection[str] = ()  # files that are read however old they are

    @property
    def is_everything(self) -> bool:
        """Whether the sweep reads every file, however old."""
        return not self.older_since


class Erasable(NamedTuple):
    """A file that may hold erased units."""

    listed: ListedFile
    role: Role | None = None  # if it is a log
    output: str | None = None  # if it is part of one


class ErasableFiles:
    """Lists the store's outputs and logs, and this machine's spool."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.links: set[str] = set()  # links are not followed, since they may lead out of the store
        self.places = self._log_places()

    def name_of(self, file: Location) -> str:
        """Return a file's path relative to the store."""
        return file.path.removeprefix(f"{self._store.root.path}/")

    def within(self, scope: Scope) -> list[Erasable]:
        """Return the files in a scope.

        Outputs come first, since a join that still had lines which its logs had lost would count as a loss.
        """
        named = {*scope.named, *scope.retried}
        wanted = {str(folder) for name in named for folder in PurePosixPath(name).parents}
        files = [
            Erasable(entry, output=output.name)
            for output in self._outputs(scope, wanted)
            for entry in manifest_first(self._walk(output, scope, scope.older_since, wanted))
        ]
        files += [
            Erasable(entry, "rewards" if ".rewards." in entry.location.name else "decisions")
            for spool in spool_folders(self._store)
            for entry in Location.of(str(spool)).entries()
            if entry.location.name.endswith(".jsonl")
        ]
        for place, role in self.places.items():
            files += [Erasable(entry, role) for entry in self._walk(place, scope, scope.since, wanted)]
        return list({file.listed.location: file for file in files}.values())  # places may overlap

    def _log_places(self) -> dict[Location, Role]:
        """Return the folders of logs, decisions first, including those of queries that were removed."""
        store, places = self._store, dict[Location, Role]()
        queries = [entry.location for entry in (store.root / QUERIES).entries()]
        for role in _ROLES:
            named = map(store.locate, filter(store.logs.owns, (role, *getattr(store.logs, role))))
            for place in (*named, *(query for query in queries if query.name.startswith(role))):
                places.setdefault(place, role)
        return places

    def _outputs(self, scope: Scope, wanted: set[str]) -> list[Location]:
        root = self._store.root
        if scope.lists_all:
            return [entry.location for kind in OUTPUTS for entry in (root / kind).entries()]
        return [root / name for name in sorted(wanted) if name.rpartition("/")[0] in OUTPUTS]

    def _walk(self, place: Location, scope: Scope, since: float, wanted: set[str]) -> Iterator[ListedFile]:
        for entry in place.entries():
            name = self.name_of(entry.location)
            if place.is_local and Path(entry.location.path).is_symlink():
                self.links.add(name)
            elif not entry.is_folder:
                has_data = entry.size and not _is_checksum(entry)
                if has_data and (name in scope.retried or _arrival(entry) >= since):
                    yield entry
            elif not self._is_old(name):
                yield from self._walk(entry.location, scope, since, wanted)
            elif scope.lists_all or name in wanted:
                yield from self._walk(entry.location, scope, scope.older_since, wanted)

    def _is_old(self, folder: str) -> bool:
        period = period_of(folder)
        return period is not None and period.end < self._store.clock() - RECENT


def _arrival(entry: ListedFile) -> float:
    """Return when a file came or last changed. A file that is copied or moved may keep its old mtime."""
    if not entry.location.is_local:
        return entry.modified
    try:
        return max(entry.modified, Path(entry.location.path).stat().st_ctime)
    except FileNotFoundError:
        return math.inf  # so that reading it shows that it has been renamed


def _is_checksum(entry: ListedFile) -> bool:
    """Return whether this is a checksum, which Spark and Hadoop write beside each file."""
    return entry.location.name.startswith(".") and entry.location.name.endswith(".crc")
