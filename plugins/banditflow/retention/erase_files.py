"""Find erased units in files, and take the units out."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.logs.line_fields import Fields
from banditflow.logs.line_removal import without_lines
from banditflow.logs.locations import QUERIES
from banditflow.retention.erasable_files import OUTPUTS_WITH_UNITS, ErasableFile, ErasableFiles, FileScope
from banditflow.schema import Role
from banditflow.storage.location import InMemoryFile, Location
from banditflow.storage.parquet import MissingFileError
from banditflow.storage.rewriting import DAY_SECONDS, BusyFileError, is_being_written
from banditflow.storage.versions import OldVersion, old_versions
from banditflow.store.erased import Erased, is_decision, last_erasure
from banditflow.store.erased_outputs import content_without_erased, erased_rows, read_columns
from banditflow.store.erasure_progress import SkipReason
from banditflow.store.ledger.records import LOGS, Learned, Model
from banditflow.store.log_format import log_format_of
from banditflow.store.outputs import SCRATCH_FOLDER
from banditflow.store.rows import holds_rows
from banditflow.store.store import Store
from banditflow.times import from_ms

_ATHENA_NOTES = "/part=notes/"  # Athena's counts and malformed lines, until its join is published


@dataclass
class ErasureMatches:
    """What a search found and changed. Files are named relative to the store."""

    units: set[str] = field(default_factory=set)  # the hashed ids of the erased units that were found
    decisions: dict[str, str] = field(default_factory=dict)  # from hashed event_id to hashed unit_id
    rows: list[Learned] = field(default_factory=list)  # the ranges of rows that a model may have learned
    changed: set[str] = field(default_factory=set)
    versions: int = 0  # how many old versions were deleted
    left: dict[str, SkipReason] = field(default_factory=dict)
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

    def scan(self, files: list[ErasableFile]) -> None:
        """Find the erased units' decisions first, since a reward may name only its decision."""
        self._clean = {}
        for listed, role, output in files:
            file = listed.location
            with self._skipping_on_error(file):
                if role == "decisions":
                    event_count = len(self._erased.events)
                    if not without_lines(file, role, self._log_format, partial(self._match_line, file)):
                        self._clean[file] = event_count
                elif output and holds_rows(file.path):
                    self._scan_rows(output, file)

    def changes(self, files: list[ErasableFile]) -> Iterator[tuple[Location, Callable[[], None]]]:
        """Yield each file that holds an erased unit, with a function that takes the unit out."""
        for listed, role, output in files:
            file = listed.location
            change: Callable[[], None] | None = None
            with self._skipping_on_error(file):
                # A log that was clean is read again only if more erased decisions are known by now.
                if role and self._clean.get(file) != len(self._erased.events):
                    cleaned = without_lines(
                        file, role, self._log_format, partial(self._match_line, file, role=role)
                    )
                    change = partial(cleaned.write, listed) if cleaned else None
                elif output and _ATHENA_NOTES in file.path:
                    # Keep notes that are newer than the erasure: their query needs them, and deletes them.
                    is_stale = listed.modified <= max(
                        last_erasure(self._store.root), time.time() - DAY_SECONDS
                    )
                    change = file.remove if is_stale else None
                elif output and (content := content_without_erased(output, file, self._erased)) is not None:
                    change = partial(self._store.outputs.rewrite, output, listed, content)
            if change:
                yield file, change

    def apply(self, files: list[ErasableFile]) -> None:
        """Make the changes, and note the files that cannot be changed."""
        for file, change in self.changes(files):
            with self._skipping_on_error(file):
                self._change(change)
                self.matches.changed.add(self.files.name_of(file))

    def delete_old_versions(self, scope: FileScope) -> None:
        """Delete the bucket's old versions that hold erased units. Other versions stay."""
        root = self._store.root
        if str(root) in scope.retried:  # the versions have never been listed
            scope = FileScope()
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
    def _skipping_on_error(self, file: Location) -> Iterator[None]:
        name = self.files.name_of(file)
        try:
            yield
        except (FileNotFoundError, MissingFileError):  # it was renamed, and the next listing has it
            return
        except PermissionError:
            self.matches.left[name] = "denied"
        except BusyFileError:
            self.matches.left[name] = "busy"
        except DataError as error:
            if _may_be_incomplete(file):
                self.matches.left[name] = "busy"
            else:
                self.matches.left[name], self.matches.unreadable[name] = "unreadable", str(error).rstrip(".")

    def _match_line(self, file: Location, fields: Fields, text: bytes, role: Role = "decisions") -> bool:
        """Return whether a line must be removed, and note what it says about the units."""
        is_erased = self._erased.matches_line(fields, text)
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

    def _holds_erased(self, version: OldVersion, scope: FileScope) -> bool:
        """Search an old version. A working file cannot be searched, so each erasure deletes it."""
        file = version.file
        folder, _, rest = self.files.name_of(file).partition("/")
        if folder == SCRATCH_FOLDER or _ATHENA_NOTES in file.path:
            return scope.is_everything or self._name_of(version) in scope.retried
        if not ((role := self._role_of(file)) or folder in OUTPUTS_WITH_UNITS):
            return False
        copy = InMemoryFile(file.fs, file.path, version.read())
        if role:
            return bool(without_lines(copy, role, self._log_format, self._erased.matches_line))
        return content_without_erased(rest.partition("/")[0], copy, self._erased) is not None

    def _role_of(self, file: Location) -> Role | None:
        for folder, role in self.files.log_folders.items():
            if f"{file.path}/".startswith(f"{folder.path}/"):
                return role
        # A query's folder is not listed once its last file has been deleted.
        name = self.files.name_of(file)
        return next((role for role in get_args(Role) if name.startswith(f"{QUERIES}/{role}-")), None)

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


def _may_be_incomplete(file: Location) -> bool:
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
