"""Finds erased units in the store's files, and takes them out."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.logs.line_removal import Fields, scrubbed
from banditflow.retention.erasable_files import OUTPUTS, Erasable, ErasableFiles, Scope
from banditflow.schema import Role
from banditflow.storage.location import Location, Snapshot
from banditflow.storage.rewriting import DAY, BusyFileError, is_being_written
from banditflow.storage.versions import OldVersion, old_versions
from banditflow.store.erase_progress import Obstacle
from banditflow.store.erased import Erased, is_decision
from banditflow.store.erased_outputs import erased_rows, read_columns, without_erased
from banditflow.store.ledger.records import LOGS, Learned, Model
from banditflow.store.log_dialect import dialect_of
from banditflow.store.row_files import holds_rows
from banditflow.store.store import Store
from banditflow.times import from_ms

_NOTES = "/part=notes/"  # Athena's tallies and malformed lines, until its join is published


@dataclass
class ErasureMatches:
    """Files are named from the store."""

    units: set[str] = field(default_factory=set)  # the marks of those that any file names
    decisions: dict[str, str] = field(default_factory=dict)  # from the mark of each to that of its unit
    rows: list[Learned] = field(default_factory=list)  # that a model may have learned
    changed: set[str] = field(default_factory=set)
    versions: int = 0  # old ones that were deleted
    left: dict[str, Obstacle] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # what is wrong with each such file
    without_unit: set[str] = field(default_factory=set)  # the files with decisions that have no unit_id
    mentions: set[str] = field(default_factory=set)  # those of them in which one has an id as a value


class FileEraser:
    """`ids` are the units as a person gave them, if this is their erasure. A dry run changes nothing."""

    def __init__(self, store: Store, erased: Erased, ids: Collection[str] = (), *, dry_run: bool) -> None:
        self._store, self._erased, self._ids, self._dry_run = store, erased, set(ids), dry_run
        self._dialect = dialect_of(store, store.ledger.state())
        self.files, self.found = ErasableFiles(store), ErasureMatches()
        self._clean: dict[Location, int] = {}  # files without their lines, and how many events were known

    def look(self, files: list[Erasable]) -> None:
        """Find the units' decisions, since a reward may name only those."""
        self._clean = {}
        for listed, role, output in files:
            file = listed.location
            with self._noting_obstacle(file):
                if role == "decisions":
                    events = len(self._erased.events)
                    if not scrubbed(file, role, self._dialect, partial(self._goes, file)):
                        self._clean[file] = events
                elif output and holds_rows(file.path):
                    self._look_at_rows(output, file)

    def changes(self, files: list[Erasable]) -> Iterator[tuple[Location, Callable[[], None]]]:
        """Each file that holds any of them, with what takes them out."""
        for listed, role, output in files:
            file = listed.location
            change: Callable[[], None] | None = None
            with self._noting_obstacle(file):
                if role and self._clean.get(file) != len(self._erased.events):
                    kept = scrubbed(file, role, self._dialect, partial(self._goes, file, role=role))
                    change = partial(kept.write, listed) if kept else None
                elif output and _NOTES in file.path:
                    # A query that began after the erasure still needs them, and then deletes them.
                    is_stale = listed.modified <= max(self._erased.last_erasure(), time.time() - DAY)
                    change = file.remove if is_stale else None
                elif output and (content := without_erased(output, file, self._erased)) is not None:
                    change = partial(self._store.outputs.rewrite, output, listed, content)
            if change:
                yield file, change

    def apply(self, files: list[Erasable]) -> None:
        for file, change in self.changes(files):
            with self._noting_obstacle(file):
                self._change(change)
                self.found.changed.add(self.files.name_of(file))

    def delete_old_versions(self, scope: Scope) -> None:
        """Delete the versions that hold them, of those that the bucket has kept. The others stay."""
        root = self._store.root
        if str(root) in scope.retried:  # they have never been listed
            scope = Scope()
        try:
            versions = [
                version
                for version in old_versions(root)
                if version.changed >= scope.older_since or self._name_of(version) in scope.retried
            ]
        except PermissionError:
            self.found.left[str(root)] = "unlisted_versions"
            return
        models = self._erased_models() if any(self._model_of(version) for version in versions) else set()
        for version in sorted(versions, key=lambda version: self._role_of(version.file) != "decisions"):
            try:
                if self._model_of(version) in models or self._is_in(version, scope):
                    self._change(version.delete)
                    self.found.versions += 1
            except FileNotFoundError:  # the bucket's own rules have just expired it
                continue
            except (DataError, PermissionError):
                self.found.left[self._name_of(version)] = "old_version"

    def _change(self, change: Callable[[], object]) -> None:
        if not self._dry_run:
            self._erased.save_events()  # or an interruption would leave rewards that nothing leads to
            change()

    @contextmanager
    def _noting_obstacle(self, file: Location) -> Iterator[None]:
        name = self.files.name_of(file)
        try:
            yield
        except FileNotFoundError:  # a draft that has been renamed. The next listing has it.
            return
        except PermissionError:
            self.found.left[name] = "denied"
        except BusyFileError:
            self.found.left[name] = "busy"
        except DataError as error:
            if _is_unfinished(file):
                self.found.left[name] = "busy"
            else:
                self.found.left[name], self.found.unreadable[name] = "unreadable", str(error).rstrip(".")

    def _goes(self, file: Location, fields: Fields, text: bytes, role: Role = "decisions") -> bool:
        goes = self._erased.covers_line(fields, text)
        if fields is None:
            return goes
        if fields.get("unit_id") in (None, ""):
            if self._ids and not goes and role == "decisions" and "action_prob" in fields:
                self._note_without_unit(file, [fields.get("observation")])
        elif goes:
            self.found.units.add(unit := self._erased.mark(fields["unit_id"]))
            if "event_id" in fields and is_decision(fields):
                self.found.decisions[self._erased.mark(fields["event_id"])] = unit
        return goes

    def _note_without_unit(self, file: Location, observations: Iterable[object]) -> None:
        self.found.without_unit.add(name := self.files.name_of(file))
        if name not in self.found.mentions and any(_mentions(seen, self._ids) for seen in observations):
            self.found.mentions.add(name)

    def _look_at_rows(self, output: str, file: Location) -> None:
        erased, found = self._erased, self.found
        rows = read_columns(file, "event_id", "unit_id", "time_ms", "sample_prob", "holdout")
        if self._ids and rows["unit_id"].null_count:
            unnamed = read_columns(file, "observation").filter(rows["unit_id"].is_null())["observation"]
            self._note_without_unit(file, map(from_json, unnamed.unique().drop_null().to_pylist()))
        rows = rows.filter(erased_rows(rows, erased))
        events, units = (list(map(erased.mark, rows[name].to_pylist())) for name in ("event_id", "unit_id"))
        found.units.update(units)
        found.decisions.update(zip(events, units, strict=True))
        if output.startswith("join-"):  # an import's ids may be another system's, and equal ours by chance
            erased.add_events(events)
        if len(rows := rows.filter(~pc.field("holdout"))):
            first, last = pc.min_max(rows["time_ms"]).as_py().values()
            dataset, split = (
                LOGS if output.startswith("join-") else output,
                pc.min(rows["sample_prob"]).as_py(),
            )
            found.rows.append(
                Learned(dataset=dataset, start=from_ms(first), end=from_ms(last + 1), split=split)
            )

    def _is_in(self, version: OldVersion, scope: Scope) -> bool:
        """Whether an old version holds them. Working files cannot be searched, and go with an erasure."""
        file = version.file
        folder, _, rest = self.files.name_of(file).partition("/")
        if folder == "scratch" or _NOTES in file.path:
            return scope.is_everything or self._name_of(version) in scope.retried
        if not ((role := self._role_of(file)) or folder in OUTPUTS):
            return False
        copy = Snapshot(file.fs, file.path, version.read())
        if role:
            return bool(scrubbed(copy, role, self._dialect, self._erased.covers_line))
        return without_erased(rest.partition("/")[0], copy, self._erased) is not None

    def _role_of(self, file: Location) -> Role | None:
        places = self.files.places.items()
        role = next((role for place, role in places if f"{file.path}/".startswith(f"{place.path}/")), None)
        query = re.match(
            r"queries/(decisions|rewards)-", self.files.name_of(file)
        )  # it may have no file left
        return role or (query and ("decisions" if query[1] == "decisions" else "rewards"))

    def _model_of(self, version: OldVersion) -> str | None:
        model = re.match(r"(?:models|trials)/([^/]+)/", self.files.name_of(version.file))
        return model[1] if model else None

    def _erased_models(self) -> set[str]:
        """Those that learned from erased units, pruned or not."""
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
    """Whether an id is among the values. A short number that equals one is more likely an age or a count."""
    if isinstance(value, dict | list):
        return any(_mentions(inner, ids) for inner in (value.values() if isinstance(value, dict) else value))
    return (isinstance(value, str) or (isinstance(value, int) and value >= 10_000)) and str(value) in ids
