"""Who has been erased, as salted digests. They are kept for good, so that later data is left out too."""

import hashlib
import io
import logging
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from banditflow.caching import cached_property
from banditflow.logs.line_removal import FAULT, Fields, fields_of
from banditflow.storage.buckets import PAGE
from banditflow.storage.digests import digest
from banditflow.storage.location import Location

log = logging.getLogger(__name__)
FOLDER = "erased"
MAX_EVENT_FILES = 20
_EVENTS = "events-"  # starts the name of a file that has no units. Servers write such files too.
_UNIT = re.compile(r'"unit_id"\s*:\s*(?:"([^"\\]+)"|(\d+)\s*[,}])')
_QUOTED, _BARE = re.compile(r'"([^"]+)"?'), re.compile(r"""[^\s"',;:|{}\[\]\\]+""")


class Marks(BaseModel):
    units: frozenset[str] = frozenset()
    events: frozenset[str] = frozenset()  # their decisions, by which rewards name them


def is_decision(line: Mapping[str, Any]) -> bool:
    """Whether a line is a decision, even a faulty one."""
    return "action_prob" in line or "observation" in line


class Erased:
    def __init__(self, root: Location) -> None:
        self._folder = root / FOLDER
        self.units: set[str] = set()
        self.events: set[str] = set()
        self._files: set[str] = set()  # that have been read
        self._unsaved: set[str] = set()  # of the events
        self.refresh()

    def __bool__(self) -> bool:
        return bool(self.units)

    def refresh(self) -> bool:
        """Read the marks that have been added since, and say whether anyone is erased."""
        for name in self._names():
            if name.endswith(".json") and name not in self._files:
                if (content := (self._folder / name).read()) is None:  # merged into another since
                    return self.refresh()
                marks = Marks.model_validate_json(content)
                vars(self).pop("salt", None)
                self.units |= marks.units
                self.events |= marks.events
                self._files.add(name)
        return bool(self)

    @property
    def version(self) -> str:
        """Changes when further units are erased."""
        return digest(sorted(name for name in self._files if not name.startswith(_EVENTS)))

    def last_erasure(self) -> float:
        """When units were last added, by the store's clock."""
        files = (entry for entry in self._folder.entries() if entry.location.name.endswith(".json"))
        return max((file.modified for file in files if not file.location.name.startswith(_EVENTS)), default=0)

    @cached_property
    def salt(self) -> str:
        """Until `settle_salt`, a new one is in memory alone."""
        return ((self._folder / "salt").read() or secrets.token_hex(16).encode()).decode()

    def mark(self, name: object) -> str:
        return hashlib.sha256(f"{self.salt}{name}".encode(errors="replace")).hexdigest()

    def has_unit(self, unit: object) -> bool:
        return unit is not None and bool(self.units) and self.mark(unit) in self.units

    def has_event(self, event: object) -> bool:
        return bool(self.events) and self.mark(event) in self.events

    def covers(self, line: Mapping[str, Any]) -> bool:
        """Whether a line is an erased unit's. If it is a decision, so are its rewards from now on.

        A line that names a unit goes by that, since an order may have an event_id of its own.
        """
        event = line.get("event_id")
        if (unit := line.get("unit_id")) in (None, ""):
            return event is not None and not is_decision(line) and self.has_event(event)
        if (theirs := self.has_unit(unit)) and event not in (None, "") and is_decision(line):
            self.add_events([self.mark(event)])
        return theirs

    def covers_line(self, fields: Fields, text: bytes) -> bool:
        """As `covers`, but a damaged line that names no unit goes by its text."""
        if fields is not None and self.covers(fields):
            return True
        is_damaged = fields is None or (FAULT in fields and not fields.get("unit_id"))
        return is_damaged and self.is_named_in(text.decode(errors="replace"))

    def is_named_in(self, text: str) -> bool:
        """For a line that cannot be parsed."""
        if len(named := _UNIT.findall(text)) == text.count('"unit_id"') > 0:
            return any(self.has_unit(quoted or bare) for quoted, bare in named)
        words = {*_QUOTED.findall(text), *_BARE.findall(text)} if self.units else ()
        return any(mark in self.units or mark in self.events for mark in map(self.mark, words))

    def without(self, lines: bytes) -> bytes:
        """JSON lines without those of erased units, and without those that an erasure has blanked."""
        if not self.units:
            return lines
        filled = (line for line in io.BytesIO(lines) if not line.isspace())
        return b"".join(line for line in filled if not self.covers_line(fields_of(line), line))

    def settle_salt(self) -> None:
        (self._folder / "salt").create(secrets.token_hex(16).encode())
        vars(self).pop("salt", None)

    def save_units(self, marks: Iterable[str]) -> None:
        """From now on, every way into the store leaves these units out."""
        self._save("", Marks(units=frozenset(marks)))
        self.refresh()

    def add_events(self, marks: Iterable[str]) -> None:
        """In memory, until `save_events`."""
        self._unsaved |= (new := set(marks) - self.events)
        self.events |= new

    def save_events(self) -> None:
        if self._unsaved:
            self._files.add(self._save(_EVENTS, Marks(events=frozenset(self._unsaved))))
            self._unsaved = set()

    def merge_event_files(self) -> None:
        """Replace many small files by one, since each reader fetches them all."""
        files = [entry for entry in self._folder.entries() if entry.location.name.startswith(_EVENTS)]
        if len(files) <= MAX_EVENT_FILES:
            return
        small = [entry.location for entry in sorted(files, key=lambda entry: entry.size)[:-1]]
        marks = (Marks.model_validate_json(file.read() or b"{}") for file in small)
        merged = self._save(_EVENTS, Marks(events=frozenset().union(*(part.events for part in marks))))
        with suppress(PermissionError):  # a role that may only write keeps them all
            for file in small:
                if file.name != merged:
                    file.remove()

    def _names(self) -> list[str]:
        """In a bucket this is one request, which any role that may list can make."""
        names = page = self._folder.names_after("")
        while len(page) >= PAGE:
            names = names + (page := self._folder.names_after(max(page)))
        return names

    def _save(self, prefix: str, marks: Marks) -> str:
        name = f"{prefix}{digest(sorted(marks.units | marks.events))}.json"
        (self._folder / name).create(marks.model_dump_json().encode())
        return name


class LineFilter:
    """Keeps erased units out of the lines that a server or a batch logs."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._erased: Erased | None = None
        self._applied = 0  # how many units were erased then
        self._refused = False

    def apply(self, lines: bytes) -> bytes:
        self._applied = self._count()
        if not (erased := self._erased):
            return lines
        if len(kept := erased.without(lines)) < len(lines):
            log.info("%d lines of erased units are not logged.", lines.count(b"\n") - kept.count(b"\n"))
        try:
            erased.save_events()
        except PermissionError as error:
            self._report(error)
        return kept

    def has_changed(self) -> bool:
        return self._count() != self._applied

    def _count(self) -> int:
        try:
            if self._erased is None:
                self._erased = Erased(self._root)
            else:
                self._erased.refresh()
        except PermissionError as error:  # holding every line back would fill the spool, and stop serving
            self._report(error)
        return len(self._erased.units) if self._erased else 0

    def _report(self, error: PermissionError) -> None:
        if not self._refused:
            log.error(
                "%s cannot be used (%s), so lines of erased units are logged until a run removes them. "
                "Let this role read it, and write %s* there.",
                *(self._root / FOLDER, error, _EVENTS),
            )
        self._refused = True
