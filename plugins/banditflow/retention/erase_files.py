"""List the store's files, find erased units in them, and take the units out."""

import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.logs.index import period_of
from banditflow.logs.line_fields import Fields
from banditflow.logs.line_removal import scrubbed
from banditflow.logs.locations import QUERIES
from banditflow.schema import Role
from banditflow.storage.location import InMemoryFile, ListedFile, Location
from banditflow.storage.rewriting import DAY, BusyFileError, is_being_written
from banditflow.storage.versions import OldVersion, old_versions
from banditflow.store.erased import Erased, Obstacle, is_decision
from banditflow.store.erased_outputs import erased_rows, manifest_first, read_columns, without_erased
from banditflow.store.ledger.records import LOGS, Learned, Model
from banditflow.store.log_format import log_format_of
from banditflow.store.machine import spool_folders
from banditflow.store.rows import holds_rows
from banditflow.store.store import Store
from banditflow.times import from_ms

_ATHENA_NOTES = "/part=notes/"  # Athena's counts and malformed lines, until its join is published
RECENT = timedelta(days=1)
OUTPUTS = ("joins", "imports", "batches", "lift")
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

        Outputs come first: a join with rows that its logs no longer have would look like lost logs.
        """
        named = {*scope.named, *scope.retried}
        named_folders = {str(folder) for name in named for folder in PurePosixPath(name).parents}
        files = [
            Erasable(entry, output=output.name)
            for output in self._outputs(scope, named_folders)
            for entry in manifest_first(self._walk(output, scope, scope.older_since, named_folders))
        ]
        files += [
            Erasable(entry, "rewards" if ".rewards." in entry.location.name else "decisions")
            for spool in spool_folders(self._store)
            for entry in Location.of(str(spool)).entries()
            if entry.location.name.endswith(".jsonl")
        ]
        for place, role in self.places.items():
            files += [Erasable(entry, role) for entry in self._walk(place, scope, scope.since, named_folders)]
        return list({file.listed.location: file for file in files}.values())  # places may overlap

    def _log_places(self) -> dict[Location, Role]:
        """Return the folders of logs, decisions first, including those of queries that were removed."""
        store = self._store
        places: dict[Location, Role] = {}
        queries = [entry.location for entry in (store.root / QUERIES).entries()]
        for role in _ROLES:
            names = (role, *getattr(store.logs, role))  # the default folder, and the configured ones
            folders = [store.locate(name) for name in names if store.logs.owns(name)]
            folders += [query for query in queries if query.name.startswith(role)]
            for place in folders:
                places.setdefault(place, role)
        return places

    def _outputs(self, scope: Scope, named_folders: set[str]) -> list[Location]:
        root = self._store.root
        if scope.lists_all:
            return [entry.location for kind in OUTPUTS for entry in (root / kind).entries()]
        return [root / name for name in sorted(named_folders) if name.rpartition("/")[0] in OUTPUTS]

    def _walk(
        self, place: Location, scope: Scope, since: float, named_folders: set[str]
    ) -> Iterator[ListedFile]:
        for entry in place.entries():
            name = self.name_of(entry.location)
            if place.is_local and Path(entry.location.path).is_symlink():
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


@dataclass
class ErasureMatches:
    """What a sweep found and changed. Files are named relative to the store."""

    units: set[str] = field(default_factory=set)  # the hashed ids of the erased units that were found
    decisions: dict[str, str] = field(default_factory=dict)  # from hashed event_id to hashed unit_id
    rows: list[Learned] = field(default_factory=list)  # the ranges of rows that a model may have learned
    changed: set[str] = field(default_factory=set)
    versions: int = 0  # how many old versions were deleted
    left: dict[str, Obstacle] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # what is wrong with each such file
    without_unit: set[str] = field(default_factory=set)  # the files with decisions that have no unit_id
    mentions: set[str] = field(default_factory=set)  # such files with an erased id in an observation


class FileEraser:
    """Takes erased units out of files: call `scan`, and then `apply`. A dry run changes nothing.

    `ids` are the units' ids in plain text. They are known only in the call that a person makes.
    """

    def __init__(self, store: Store, erased: Erased, ids: Collection[str] = (), *, dry_run: bool) -> None:
        self._store, self._erased, self._ids, self._dry_run = store, erased, set(ids), dry_run
        self._log_format = log_format_of(store, store.ledger.state())
        self.files, self.matches = ErasableFiles(store), ErasureMatches()
        self._clean: dict[Location, int] = {}  # files with no match, and how many events were known then

    def scan(self, files: list[Erasable]) -> None:
        """Find the erased units' decisions first, since a reward may name only its decision."""
        self._clean = {}
        for listed, role, output in files:
            file = listed.location
            with self._recording_obstacle(file):
                if role == "decisions":
                    event_count = len(self._erased.events)
                    if not scrubbed(file, role, self._log_format, partial(self._match_line, file)):
                        self._clean[file] = event_count
                elif output and holds_rows(file.path):
                    self._scan_rows(output, file)

    def changes(self, files: list[Erasable]) -> Iterator[tuple[Location, Callable[[], None]]]:
        """Yield each file that holds an erased unit, with a function that takes the unit out."""
        for listed, role, output in files:
            file = listed.location
            change: Callable[[], None] | None = None
            with self._recording_obstacle(file):
                # A log that was clean is read again only if more erased decisions are known by now.
                if role and self._clean.get(file) != len(self._erased.events):
                    cleaned = scrubbed(
                        file, role, self._log_format, partial(self._match_line, file, role=role)
                    )
                    change = partial(cleaned.write, listed) if cleaned else None
                elif output and _ATHENA_NOTES in file.path:
                    # Keep notes that are newer than the erasure: their query needs them, and deletes them.
                    is_stale = listed.modified <= max(self._erased.last_erasure(), time.time() - DAY)
                    change = file.remove if is_stale else None
                elif output and (content := without_erased(output, file, self._erased)) is not None:
                    change = partial(self._store.outputs.rewrite, output, listed, content)
            if change:
                yield file, change

    def apply(self, files: list[Erasable]) -> None:
        """Make the changes, and note the files that cannot be changed."""
        for file, change in self.changes(files):
            with self._recording_obstacle(file):
                self._change(change)
                self.matches.changed.add(self.files.name_of(file))

    def delete_old_versions(self, scope: Scope) -> None:
        """Delete the bucket's old versions that hold erased units. Other versions stay."""
        root = self._store.root
        if str(root) in scope.retried:  # the versions have never been listed
            scope = Scope()
        try:
            versions = [
                version
                for version in old_versions(root)
                if version.changed >= scope.older_since or self._name_of(version) in scope.retried
            ]
        except PermissionError:
            self.matches.left[str(root)] = "unlisted_versions"
            return
        models = self._erased_models() if any(self._model_of(version) for version in versions) else set()
        # Decisions go first, since a reward may name only its decision.
        for version in sorted(versions, key=lambda version: self._role_of(version.file) != "decisions"):
            try:
                if self._model_of(version) in models or self._holds_erased(version, scope):
                    self._change(version.delete)
                    self.matches.versions += 1
            except FileNotFoundError:  # the bucket's own rules have just expired it
                continue
            except (DataError, PermissionError):
                self.matches.left[self._name_of(version)] = "old_version"

    def _change(self, change: Callable[[], object]) -> None:
        if not self._dry_run:
            self._erased.save_events()  # first, so that the rewards can be found after an interruption
            change()

    @contextmanager
    def _recording_obstacle(self, file: Location) -> Iterator[None]:
        name = self.files.name_of(file)
        try:
            yield
        except FileNotFoundError:  # a draft that has been renamed. The next listing has it.
            return
        except PermissionError:
            self.matches.left[name] = "denied"
        except BusyFileError:
            self.matches.left[name] = "busy"
        except DataError as error:
            if _is_unfinished(file):
                self.matches.left[name] = "busy"
            else:
                self.matches.left[name], self.matches.unreadable[name] = "unreadable", str(error).rstrip(".")

    def _match_line(self, file: Location, fields: Fields, text: bytes, role: Role = "decisions") -> bool:
        """Return whether a line must be removed, and note what it says about the units."""
        is_erased = self._erased.covers_line(fields, text)
        if fields is None:
            return is_erased
        if fields.get("unit_id") in (None, ""):
            if self._ids and not is_erased and role == "decisions" and "action_prob" in fields:
                self._note_without_unit(file, [fields.get("observation")])
        elif is_erased:
            self.matches.units.add(unit := self._erased.hash_id(fields["unit_id"]))
            if "event_id" in fields and is_decision(fields):
                self.matches.decisions[self._erased.hash_id(fields["event_id"])] = unit
        return is_erased

    def _note_without_unit(self, file: Location, observations: Iterable[object]) -> None:
        self.matches.without_unit.add(name := self.files.name_of(file))
        if name not in self.matches.mentions and any(_mentions(value, self._ids) for value in observations):
            self.matches.mentions.add(name)

    def _scan_rows(self, output: str, file: Location) -> None:
        erased, matches = self._erased, self.matches
        rows = read_columns(file, "event_id", "unit_id", "time_ms", "sample_prob", "holdout")
        if self._ids and rows["unit_id"].null_count:
            unnamed = read_columns(file, "observation").filter(rows["unit_id"].is_null())["observation"]
            self._note_without_unit(file, map(from_json, unnamed.unique().drop_null().to_pylist()))
        rows = rows.filter(erased_rows(rows, erased))
        events, units = (
            list(map(erased.hash_id, rows[name].to_pylist())) for name in ("event_id", "unit_id")
        )
        matches.units.update(units)
        matches.decisions.update(zip(events, units, strict=True))
        if output.startswith("join-"):  # an import's ids may be another system's, and equal ours by chance
            erased.add_events(events)
        rows = rows.filter(~pc.field("holdout"))  # no model learns from the holdout
        if len(rows):
            first, last = pc.min_max(rows["time_ms"]).as_py().values()
            dataset = LOGS if output.startswith("join-") else output
            start, end, split = from_ms(first), from_ms(last + 1), pc.min(rows["sample_prob"]).as_py()
            matches.rows.append(Learned(dataset=dataset, start=start, end=end, split=split))

    def _holds_erased(self, version: OldVersion, scope: Scope) -> bool:
        """Search an old version. A working file cannot be searched, so each erasure deletes it."""
        file = version.file
        folder, _, rest = self.files.name_of(file).partition("/")
        if folder == "scratch" or _ATHENA_NOTES in file.path:
            return scope.is_everything or self._name_of(version) in scope.retried
        if not ((role := self._role_of(file)) or folder in OUTPUTS):
            return False
        copy = InMemoryFile(file.fs, file.path, version.read())
        if role:
            return bool(scrubbed(copy, role, self._log_format, self._erased.covers_line))
        return without_erased(rest.partition("/")[0], copy, self._erased) is not None

    def _role_of(self, file: Location) -> Role | None:
        for place, role in self.files.places.items():
            if f"{file.path}/".startswith(f"{place.path}/"):
                return role
        # A query's folder is not among the places once its last file has been deleted.
        name = self.files.name_of(file)
        return next((role for role in _ROLES if name.startswith(f"{QUERIES}/{role}-")), None)

    def _model_of(self, version: OldVersion) -> str | None:
        model = re.match(r"(?:models|trials)/([^/]+)/", self.files.name_of(version.file))
        return model[1] if model else None

    def _erased_models(self) -> set[str]:
        """Return the models that learned from erased units, including pruned models."""
        ledger = self._store.ledger
        state, events = ledger.state(), (entry.event for entry in ledger.history())
        models = {event.id: event for event in events if isinstance(event, Model)}
        return {model.id for model in models.values() if state.learned_erased(model)}

    def _name_of(self, version: OldVersion) -> str:
        return f"{self.files.name_of(version.file)} (version {version.id})"


def _is_unfinished(file: Location) -> bool:
    try:
        return is_being_written(file)
    except FileNotFoundError:
        return True


def _mentions(value: object, ids: set[str]) -> bool:
    """Return whether an id is among the values. A small number is more likely an age or a count."""
    if isinstance(value, dict | list):
        return any(_mentions(inner, ids) for inner in (value.values() if isinstance(value, dict) else value))
    may_be_id = isinstance(value, str) or (isinstance(value, int) and value >= 10_000)
    return may_be_id and str(value) in ids
