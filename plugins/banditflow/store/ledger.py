"""The ledger: an append-only journal of what is true of an experiment."""

import gzip
import logging
import uuid
import zlib
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Protocol

from pydantic import ValidationError

from banditflow.errors import ConfigError, DataError
from banditflow.store.location import Location
from banditflow.store.records import Entry, Event, Model, parse_stored
from banditflow.store.state import State
from banditflow.times import Clock

log = logging.getLogger(__name__)
PAGE = 100
SNAPSHOT = "snapshot-1.json.gz"  # renumber when State or its fold changes


class Journal(Protocol):
    """Entries numbered from 1, without gaps. An entry appears whole, and never changes."""

    def write(self, number: int, entry: bytes) -> bool:
        """Write entry `number` unless it exists. Of several racing writers, exactly one gets True."""

    def read(self, first: int) -> Iterator[bytes]:
        """Entries from `first` to the newest, including every one whose write has returned."""


class FileJournal:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def write(self, number: int, entry: bytes) -> bool:
        return self._file(number).create(entry)

    def read(self, first: int) -> Iterator[bytes]:
        for number in count(first):
            entry = self._file(number).read()
            if entry is None:
                return
            yield entry

    def _file(self, number: int) -> Location:
        return self._folder / f"{number:010d}.json"


class Ledger:
    """Reads cost the same at any age, thanks to a snapshot and pages in `cache`, which may be deleted."""

    def __init__(self, experiment: str, journal: Journal, cache: Location, clock: Clock) -> None:
        self._experiment, self._journal, self._cache, self._clock = experiment, journal, cache, clock
        self._recent: State | None = None
        self._whole = State()

    def state(self) -> State:
        """The current state, with the recent past."""
        known = self._recent or self._snapshot()
        state = self._fold(known, self._journal.read(known.length + 1))
        if state is not known:
            state.trim()
        self._recent = state
        return state

    def whole_state(self) -> State:
        """The current state with all of its past. The first call replays the journal."""
        self._whole = self._fold(self._whole, self._paged(self._whole.length + 1))
        return self._whole

    def history(self) -> Iterator[Entry]:
        return (self._parse(raw, number) for number, raw in enumerate(self._paged(1), 1))

    def model(self, model_id: str) -> Model:
        found = self.state().models.get(model_id) or self.whole_state().models.get(model_id)
        if not found:
            newest = ", ".join(model.id for model in self.state().newest_first()[:3])
            advice = f"The newest are {newest}." if newest else "Train one first."
            raise ConfigError(f"{self._experiment} has no model {model_id!r}. {advice}")
        return found

    def add(self, event: Event) -> None:
        self.commit(lambda _: event)

    def commit(self, decide: Callable[[State], Event | None]) -> State:
        """Append what `decide` makes of the state, if anything, and return the state after it.

        If another writer gets in first, `decide` is asked again, so its answer always rests on the
        entry just before its own.
        """
        while event := decide(state := self.state()):
            entry = Entry(experiment=self._experiment, at=self._clock(), token=uuid.uuid4().hex, event=event)
            number, raw = state.length + 1, entry.model_dump_json().encode()
            if self._journal.write(number, raw) or next(self._journal.read(number), None) == raw:
                after = self._fold(state, iter([raw]))
                after.trim()
                self._recent = after
                if number % PAGE == 0:
                    self._write_cache(after)
                return after
        return state

    def _fold(self, state: State, entries: Iterator[bytes]) -> State:
        folded = state
        for raw in entries:
            folded = state.fork() if folded is state else folded
            folded.apply(self._parse(raw, folded.length + 1).event)
        return folded

    def _parse(self, raw: bytes, number: int) -> Entry:
        try:
            entry = parse_stored(Entry, raw, f"Ledger entry {number}")
        except ValidationError as error:
            raise DataError(
                f"Ledger entry {number} is damaged or too new: restore it, or upgrade banditflow. {error}"
            ) from None
        if entry.experiment != self._experiment:
            raise ConfigError(
                f"This store belongs to the experiment {entry.experiment!r}, not {self._experiment!r}. "
                "Give each experiment a store of its own."
            )
        return entry

    def _snapshot(self) -> State:
        raw = _read_cached(self._cache / self._experiment / SNAPSHOT)
        return State.model_validate_json(raw) if raw else State()

    def _write_cache(self, state: State) -> None:
        first = state.length - PAGE + 1
        self._page(first).replace(gzip.compress(b"\n".join(islice(self._journal.read(first), PAGE))))
        (self._cache / self._experiment / SNAPSHOT).replace(
            gzip.compress(state.model_dump_json().encode(), 1)
        )

    def _page(self, first: int) -> Location:
        return self._cache / self._experiment / f"page-{first:010d}.jsonl.gz"

    def _paged(self, first: int) -> Iterator[bytes]:
        while True:
            skipped = (first - 1) % PAGE
            cached = None if skipped else _read_cached(self._page(first))
            entries = cached.split(b"\n") if cached else self._journal.read(first)
            page = list(islice(entries, PAGE - skipped))
            yield from page
            if len(page) < PAGE - skipped:
                return
            first += len(page)


def _read_cached(file: Location) -> bytes | None:
    try:
        return gzip.decompress(file.read() or b"")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        log.warning("%s is damaged, so the ledger itself is read. It is only a cache: delete it.", file)
        return None
