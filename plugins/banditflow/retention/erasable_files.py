"""Which files of the store a sweep for erased units reads."""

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
    """By default, every file. Times are epoch seconds, and paths are named from the store."""

    since: float = 0  # of the files in recent or undated folders, those that came since
    older_since: float = 0  # the same for older folders, and for outputs
    lists_all: bool = True  # or else only those older folders and outputs that hold one of these files:
    named: Collection[str] = ()
    retried: Collection[str] = ()  # which are read whenever they came

    @property
    def is_everything(self) -> bool:
        return not self.older_since


class Erasable(NamedTuple):
    listed: ListedFile
    role: Role | None = None  # if it is a log
    output: str | None = None  # if it is part of one


class ErasableFiles:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.links: set[str] = set()  # which are not followed, since they may lead out of the store
        self.places = self._log_places()

    def name_of(self, file: Location) -> str:
        return file.path.removeprefix(f"{self._store.root.path}/")

    def within(self, scope: Scope) -> list[Erasable]:
        """Outputs come first: a join whose logs had lost lines that it still has would count as a loss."""
        named = {*scope.named, *scope.retried}
        opened = {str(folder) for name in named for folder in PurePosixPath(name).parents}
        files = [
            Erasable(entry, output=output.name)
            for output in self._outputs(scope, opened)
            for entry in manifest_first(self._walk(output, scope, scope.older_since, opened))
        ]
        files += [
            Erasable(entry, "rewards" if ".rewards." in entry.location.name else "decisions")
            for spool in spool_folders(self._store)
            for entry in Location.of(str(spool)).entries()
            if entry.location.name.endswith(".jsonl")
        ]
        for place, role in self.places.items():
            files += [Erasable(entry, role) for entry in self._walk(place, scope, scope.since, opened)]
        return list({file.listed.location: file for file in files}.values())  # places may overlap

    def _log_places(self) -> dict[Location, Role]:
        """With the rows of queries that the experiment no longer has. Decisions come first."""
        store, places = self._store, dict[Location, Role]()
        queries = [entry.location for entry in (store.root / QUERIES).entries()]
        for role in _ROLES:
            named = map(store.locate, filter(store.logs.owns, (role, *getattr(store.logs, role))))
            for place in (*named, *(query for query in queries if query.name.startswith(role))):
                places.setdefault(place, role)
        return places

    def _outputs(self, scope: Scope, opened: set[str]) -> list[Location]:
        root = self._store.root
        if scope.lists_all:
            return [entry.location for kind in OUTPUTS for entry in (root / kind).entries()]
        return [root / name for name in sorted(opened) if name.rpartition("/")[0] in OUTPUTS]

    def _walk(self, place: Location, scope: Scope, since: float, opened: set[str]) -> Iterator[ListedFile]:
        for entry in place.entries():
            name = self.name_of(entry.location)
            if place.is_local and Path(entry.location.path).is_symlink():
                self.links.add(name)
            elif not entry.is_folder:
                if (
                    entry.size
                    and not _is_checksum(entry)
                    and (name in scope.retried or arrival(entry) >= since)
                ):
                    yield entry
            elif not self._is_old(name):
                yield from self._walk(entry.location, scope, since, opened)
            elif scope.lists_all or name in opened:
                yield from self._walk(entry.location, scope, scope.older_since, opened)

    def _is_old(self, folder: str) -> bool:
        period = period_of(folder)
        return period is not None and period.end < self._store.clock() - RECENT


def arrival(entry: ListedFile) -> float:
    """When a file came or last changed. One that is copied or moved may keep its old time."""
    if not entry.location.is_local:
        return entry.modified
    try:
        return max(entry.modified, Path(entry.location.path).stat().st_ctime)
    except FileNotFoundError:
        return math.inf  # so that reading it shows that it has been renamed


def _is_checksum(entry: ListedFile) -> bool:
    """Spark and Hadoop write one beside each file."""
    return entry.location.name.startswith(".") and entry.location.name.endswith(".crc")
