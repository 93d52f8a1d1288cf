"""The journal that holds the ledger's entries, and the checks that tell a missing entry from its end."""

import logging
import time
from collections.abc import Iterator
from itertools import count
from typing import Protocol

from banditflow.errors import DataError
from banditflow.storage.buckets import cloud_of
from banditflow.storage.location import Location
from banditflow.store.ledger.format import MANIFEST

log = logging.getLogger(__name__)


class Journal(Protocol):
    """Entries numbered from 1, without gaps. An entry appears whole, and never changes."""

    def write(self, number: int, entry: bytes) -> bool:
        """Write entry `number` unless it exists. Of several racing writers, exactly one gets True."""

    def read(self, first: int) -> Iterator[bytes]:
        """Yield the entries from `first` to the newest, including every one whose write has returned."""

    def has_entry_after(self, number: int) -> bool:
        """Return whether there is any later entry, also beyond a gap. This may be slow."""


class FileJournal:
    """A Journal with one file for each entry."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def write(self, number: int, entry: bytes) -> bool:
        return self._file(number).create(entry)

    def read(self, first: int) -> Iterator[bytes]:
        for number in count(first):
            entry = self._file(number).read()
            if entry is None:
                return
            yield entry

    def has_entry_after(self, number: int) -> bool:
        later = self._folder.names_after(self._file(number).name)
        return any(name.removesuffix(".json").isdecimal() for name in later)

    def _file(self, number: int) -> Location:
        return self._folder / f"{number:010d}.json"


class JournalReader:
    """Reads a journal's new entries, and fails if anything shows that there once were more.

    Writers save the length in `length_file`, which shows a loss of the last entries. No output is published
    in `outputs` before the first entry, so an output there shows a loss of the whole journal.
    """

    def __init__(self, journal: Journal, length_file: Location, outputs: Location) -> None:
        self._journal, self._length_file, self._outputs = journal, length_file, outputs
        self._checked_for_gap = False
        self._last: tuple[int, bytes] = (0, b"")
        self._seconds_between_saves = (
            0 if length_file.is_local else cloud_of(length_file.fs).seconds_between_writes
        )
        self._is_length_unsaved, self._next_save = False, 0.0

    def entries_after(self, known: int) -> list[bytes]:
        """Return the entries that follow the first `known` ones."""
        saved_length = self._length_file.read() or b""  # read first, since a writer updates it last
        entries = list(self._journal.read(known or 1))  # with the last known one, to check it
        if known and not entries:
            raise self.missing_error(known)
        if known and self._last[0] == known and self._last[1] != entries[0]:
            raise DataError(
                f"{self._journal} is not the ledger that this process has read so far. "
                "Bring that one back, or restart."
            )
        new = entries[1:] if known else entries
        length = known + len(new)
        if saved_length.isdigit() and int(saved_length) > length:
            raise self.missing_error(length + 1)
        if not self._checked_for_gap:
            self._require_end(length)
            self._checked_for_gap = True
        if entries:
            self._last = (length, entries[-1])
        self._save_length(length)
        return new

    def note_written(self, number: int, entry: bytes) -> None:
        """Note an entry that this process has just written."""
        self._last, self._is_length_unsaved = (number, entry), True
        self._save_length(number)

    def missing_error(self, number: int) -> DataError:
        """Return the error for an entry that is missing."""
        return DataError(
            f"Ledger entry {number} is missing from {self._journal}. Mount the store, finish copying it, "
            "or restore that entry from a backup."
        )

    def _save_length(self, length: int) -> None:
        """Write the length if this process has added to it. If that is too soon, a later call does."""
        if not self._is_length_unsaved or time.monotonic() < self._next_save:
            return
        self._is_length_unsaved = False
        try:
            self._length_file.replace(b"%d" % length)
        except OSError as error:  # the entry counts all the same
            log.warning("The ledger's length is not saved until its next entry: %s", error)
        self._next_save = time.monotonic() + self._seconds_between_saves

    def _require_end(self, length: int) -> None:
        more = self._journal.has_entry_after(length) or (not length and self._has_published())
        if more and next(self._journal.read(length + 1), None) is None:  # or it was just written
            raise self.missing_error(length + 1)

    def _has_published(self) -> bool:
        return any(file.name == MANIFEST for file in self._outputs.files())
