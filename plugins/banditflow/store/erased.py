"""The record of erased units, and the filter that keeps them out of new logs.

Ids are stored only as salted hashes. These are kept for good, so that later data is left out too.
"""

import hashlib
import io
import logging
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.logs.line_fields import FAULT, Fields, fields_of
from banditflow.runtime import cached_property
from banditflow.storage.buckets import KEYS_PER_PAGE
from banditflow.storage.digests import digest
from banditflow.storage.location import RESTORE, Location
from banditflow.store.ledger.format import read_stored

log = logging.getLogger(__name__)
FOLDER = "erased"
MAX_EVENT_FILES = 20
_EVENTS = "events-"  # the prefix of a file with hashed event_ids alone. Servers write such files too.
_UNIT = re.compile(r'"unit_id"\s*:\s*(?:"([^"\\]+)"|(\d+)\s*[,}])')
_QUOTED, _BARE = re.compile(r'"([^"]+)"?'), re.compile(r"""[^\s"',;:|{}\[\]\\]+""")


class HashedIds(BaseModel):
    """The content of one file in the folder `erased`."""

    units: frozenset[str] = frozenset()
    events: frozenset[str] = frozenset()  # the event_ids of the units' decisions, which rewards name


def is_decision(line: Mapping[str, Any]) -> bool:
    """Return whether a line is a decision, even a faulty one."""
    return "repeat_of" not in line and ("action_prob" in line or "observation" in line)


def last_erasure(root: Location) -> float:
    """Return when units were last erased, in epoch seconds by the store's clock; 0 if none are listed."""
    files = (entry for entry in (root / FOLDER).entries() if entry.location.name.endswith(".json"))
    return max((file.modified for file in files if not file.location.name.startswith(_EVENTS)), default=0)


class Erased:
    """The hashed ids of erased units and of their decisions. It is false while nobody is erased."""

    def __init__(self, root: Location) -> None:
        self._folder = root / FOLDER
        self.units: set[str] = set()
        self.events: set[str] = set()
        self._files: set[str] = set()  # the files of hashed ids that have been read
        self._unsaved: set[str] = set()  # the hashed ids of events that are in memory alone
        self.refresh()

    def __bool__(self) -> bool:
        return bool(self.units)

    def refresh(self) -> bool:
        """Read the hashed ids that were added since the last read. Return whether anyone is erased."""
        for name in self._names():
            if name.endswith(".json") and name not in self._files:
                if not (hashed_ids := read_stored(HashedIds, self._folder / name)):  # merged since
                    return self.refresh()
                self._clear_cached_salt()  # it may be a temporary one
                self.units |= hashed_ids.units
                self.events |= hashed_ids.events
                self._files.add(name)
        return bool(self)

    def differs_from(self, version: str) -> bool:
        """Refresh, and return whether anyone has been erased since the list had this version."""
        return self.refresh() and self.version != version

    @property
    def version(self) -> str:
        """A digest that changes when further units are erased."""
        return digest(sorted(name for name in self._files if not name.startswith(_EVENTS)))

    @cached_property
    def salt(self) -> str:
        """The store's salt. Before `save_salt`, a store without one gets a temporary salt."""
        if not (salt := (self._folder / "salt").read()) and self.units:
            raise DataError(f"{self._folder}/salt is missing, so no erased unit can be recognised. {RESTORE}")
        return salt.decode() if salt else secrets.token_hex(16)

    def hash_id(self, name: object) -> str:
        """Return the salted hash of an id."""
        return hashlib.sha256(f"{self.salt}{name}".encode(errors="replace")).hexdigest()

    def has_unit(self, unit: object) -> bool:
        """Return whether this unit is erased."""
        return unit is not None and bool(self.units) and self.hash_id(unit) in self.units

    def matches(self, line: Mapping[str, Any]) -> bool:
        """Return whether a line is an erased unit's, and remember the event_id of its decision or repeat.

        A line with a unit_id is judged by that alone, since an order's event_id may be no decision's.
        """
        event = line.get("event_id")
        if (unit := line.get("unit_id")) in (None, ""):
            is_reward = event is not None and not is_decision(line)
            return is_reward and bool(self.events) and self.hash_id(event) in self.events
        is_erased = self.has_unit(unit)
        if is_erased and event not in (None, "") and (is_decision(line) or "repeat_of" in line):
            self.add_events([self.hash_id(event)])
        return is_erased

    def matches_line(self, fields: Fields, text: bytes) -> bool:
        """Return whether a line is an erased unit's. A damaged one that names no unit goes by its text."""
        if fields is not None and self.matches(fields):
            return True
        is_damaged = fields is None or (FAULT in fields and not fields.get("unit_id"))
        return is_damaged and self.is_named_in(text.decode(errors="replace"))

    def is_named_in(self, text: str) -> bool:
        """Return whether a line that cannot be parsed names an erased unit or one of its decisions."""
        named = _UNIT.findall(text)
        if named and len(named) == text.count('"unit_id"'):  # every unit_id is readable, so go by those
            return any(self.has_unit(quoted or bare) for quoted, bare in named)
        words = {*_QUOTED.findall(text), *_BARE.findall(text)} if self.units else ()
        return any(hashed in self.units or hashed in self.events for hashed in map(self.hash_id, words))

    def without(self, lines: bytes) -> bytes:
        """Return JSON lines without those of erased units, and without blank ones."""
        if not self.units:
            return lines
        filled = (line for line in io.BytesIO(lines) if not line.isspace())
        return b"".join(line for line in filled if not self.matches_line(fields_of(line), line))

    def save_salt(self) -> None:
        """Give the store a salt, unless it has one."""
        (self._folder / "salt").create(self.salt.encode())
        self._clear_cached_salt()

    def save_units(self, hashed_ids: Iterable[str]) -> None:
        """Store the hashed ids of units. From then on, every way into the store leaves those units out."""
        self._save("", HashedIds(units=frozenset(hashed_ids)))
        self.refresh()

    def add_events(self, hashed_ids: Iterable[str]) -> None:
        """Add the hashed ids of decisions, in memory until `save_events`."""
        new = set(hashed_ids) - self.events
        self._unsaved |= new
        self.events |= new

    def save_events(self) -> None:
        """Store the hashed ids that `add_events` has added."""
        if self._unsaved:
            self._files.add(self._save(_EVENTS, HashedIds(events=frozenset(self._unsaved))))
            self._unsaved = set()

    def merge_event_files(self) -> None:
        """Replace many small files by one, since each reader fetches them all."""
        files = [entry for entry in self._folder.entries() if entry.location.name.startswith(_EVENTS)]
        if len(files) <= MAX_EVENT_FILES:
            return
        small = [entry.location for entry in sorted(files, key=lambda entry: entry.size)[:-1]]
        hashed_ids = filter(None, (read_stored(HashedIds, file) for file in small))
        merged = self._save(_EVENTS, HashedIds(events=frozenset().union(*(ids.events for ids in hashed_ids))))
        with suppress(PermissionError):  # a role that may only write keeps them all
            for file in small:
                if file.name != merged:
                    file.remove()

    def _clear_cached_salt(self) -> None:
        vars(self).pop("salt", None)

    def _names(self) -> list[str]:
        """List the folder. In a bucket this takes one request a page, and only the right to list."""
        names = page = self._folder.names_after("")
        while len(page) >= KEYS_PER_PAGE:
            page = self._folder.names_after(max(page))
            names = names + page
        return names

    def _save(self, prefix: str, hashed_ids: HashedIds) -> str:
        name = f"{prefix}{digest(sorted(hashed_ids.units | hashed_ids.events))}.json"
        (self._folder / name).create(hashed_ids.model_dump_json().encode())
        return name


class ErasedLineFilter:
    """Keeps erased units out of the lines that a server or a batch logs."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._erased: Erased | None = None
        self._version_applied = ""  # of the erased units, at the last `apply`
        self._has_reported = False

    def apply(self, lines: bytes, filtered_by: str = "") -> bytes:
        """Return the lines that may be logged. `filtered_by` is a version that they have passed already."""
        self._version_applied = self._current_version()
        if not (erased := self._erased) or self._version_applied == filtered_by:
            return lines
        if len(remaining := erased.without(lines)) < len(lines):
            log.info("%d lines of erased units are not logged.", lines.count(b"\n") - remaining.count(b"\n"))
        try:
            erased.save_events()
        except PermissionError as error:
            self._report(error)
        return remaining

    def has_changed(self) -> bool:
        """Return whether further units have been erased since the last `apply`."""
        return self._current_version() != self._version_applied

    def _current_version(self) -> str:
        """Refresh, and return `Erased.version`, or "" while nobody is erased."""
        try:
            if self._erased is None:
                self._erased = Erased(self._root)
            else:
                self._erased.refresh()
        except PermissionError as error:  # go on unfiltered, since a full spool would stop serving
            self._report(error)
        return self._erased.version if self._erased else ""

    def _report(self, error: PermissionError) -> None:
        if not self._has_reported:
            log.error(
                "%s cannot be used (%s), so lines of erased units are logged until a run removes them. "
                "Let this role read it, and write %s* there.",
                self._root / FOLDER,
                error,
                _EVENTS,
            )
        self._has_reported = True
