"""List the files that may hold erased units: outputs, logs, and this machine's spool."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import NamedTuple, get_args

from banditflow.logs.index import period_of
from banditflow.logs.locations import QUERIES
from banditflow.schema import Role
from banditflow.storage.location import ListedFile, Location
from banditflow.store.machine import spool_folders, spooled_role
from banditflow.store.outputs import manifest_first
from banditflow.store.store import Store

RECENT = timedelta(days=1)
OUTPUTS_WITH_UNITS = ("joins", "imports", "batches", "lift")


@dataclass(frozen=True)
class FileScope:
    """The files that a search reads; by default all. Times are epoch seconds, and paths are relative."""

    since: float = 0  # in recent or undated folders, only the files that came since this time
    older_since: float = 0  # the same for older folders, and for outputs
    lists_all: bool = True  # if not, an older folder or output is listed only for a named or retried file
    named: Collection[str] = ()
    retried: Collection[str] = ()  # files that are read however old they are

    @property
    def is_everything(self) -> bool:
        return not self.older_since


class ErasableFile(NamedTuple):
    """A file that may hold erased units."""

    listed: ListedFile
    role: Role | None = None  # if it is a log
    output: str | None = None  # if it is part of one


class ErasableFiles:
    """Lists the store's outputs and logs, and this machine's spool."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.links: set[str] = set()  # links are not followed, since they may lead out of the store
        self.log_folders = self._log_folders()

    def name_of(self, file: Location) -> str:
        """Return a file's path relative to the store."""
        return file.path.removeprefix(f"{self._store.root.path}/")

    def within(self, scope: FileScope) -> list[ErasableFile]:
        """Return the files in a scope.

        Outputs come first: a join with rows that its logs no longer have would look like lost logs.
        """
        named = {*scope.named, *scope.retried}
        named_folders = {str(folder) for name in named for folder in PurePosixPath(name).parents}
        files = [
            ErasableFile(entry, output=output.name)
            for output in self._outputs(scope, named_folders)
            for entry in manifest_first(self._walk(output, scope, scope.older_since, named_folders))
        ]
        files += [
            ErasableFile(entry, spooled_role(entry.location.name))
            for spool in spool_folders(self._store)
            for entry in Location.of(str(spool)).entries()
            if entry.location.name.endswith(".jsonl")
        ]
        for folder, role in self.log_folders.items():
            files += [
                ErasableFile(entry, role) for entry in self._walk(folder, scope, scope.since, named_folders)
            ]
        return list({file.listed.location: file for file in files}.values())  # folders may overlap

    def _log_folders(self) -> dict[Location, Role]:
        """Return the folders of logs, decisions first, including those of queries that were removed."""
        store = self._store
        roles: dict[Location, Role] = {}
        queries = [entry.location for entry in (store.root / QUERIES).entries()]
        for role in get_args(Role):
            names = (role, *getattr(store.logs, role))  # the default folder, and the configured ones
            locations = [store.locate(name) for name in names if store.logs.owns(name)]
            locations += [query for query in queries if query.name.startswith(role)]
            for folder in locations:
                roles.setdefault(folder, role)
        return roles

    def _outputs(self, scope: FileScope, named_folders: set[str]) -> list[Location]:
        root = self._store.root
        if scope.lists_all:
            return [entry.location for kind in OUTPUTS_WITH_UNITS for entry in (root / kind).entries()]
        return [
            root / name for name in sorted(named_folders) if name.rpartition("/")[0] in OUTPUTS_WITH_UNITS
        ]

    def _walk(
        self, folder: Location, scope: FileScope, since: float, named_folders: set[str]
    ) -> Iterator[ListedFile]:
        for entry in folder.entries():
            name = self.name_of(entry.location)
            if folder.is_local and Path(entry.location.path).is_symlink():
                self.links.add(name)
            elif not entry.is_folder:
                has_data = entry.size and not _is_checksum(entry)
                if has_data and (name in scope.retried or _arrival_time(entry) >= since):
                    yield entry
            elif not self._is_old(name):
                yield from self._walk(entry.location, scope, since, named_folders)
            elif scope.lists_all or name in named_folders:
                yield from self._walk(entry.location, scope, scope.older_since, named_folders)

    def _is_old(self, folder: str) -> bool:
        period = period_of(folder)
        return period is not None and period.end < self._store.clock() - RECENT


def _arrival_time(entry: ListedFile) -> float:
    """Return when a file came or last changed. A file that is copied or moved may keep its old mtime."""
    if not entry.location.is_local:
        return entry.modified
    try:
        return max(entry.modified, Path(entry.location.path).stat().st_ctime)
    except FileNotFoundError:
        return math.inf  # it was renamed: count it as new, and the reader will find it gone


def _is_checksum(entry: ListedFile) -> bool:
    """Return whether this is a checksum, which Spark and Hadoop write beside each file."""
    return entry.location.name.startswith(".") and entry.location.name.endswith(".crc")
