"""The ledger: an append-only journal of what is true of an experiment."""

import gzip
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from difflib import get_close_matches
from itertools import islice
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from banditflow.config.section import explain
from banditflow.config.serving import Baseline
from banditflow.errors import ConfigError, DataError
from banditflow.storage.caches import read_cache
from banditflow.storage.location import Location
from banditflow.store.ledger.format import parse_stored
from banditflow.store.ledger.journal import Journal, JournalReader
from banditflow.store.ledger.records import Deployment, Model, Serving, initial_serving
from banditflow.store.ledger.state import Entry, Event, State, number_in
from banditflow.times import Clock

PAGE = 100  # entries in a cached page, and between snapshots
SNAPSHOT = "snapshot-4.json.gz"  # renumber when State or its fold changes
_Parsed = TypeVar("_Parsed")


class _AnyEntry(BaseModel):
    """As much of an entry as every release can read."""

    format: int
    experiment: str
    event: dict[str, Any]


class _ServingChange(BaseModel):
    serving: Serving


class _ServingState(BaseModel):
    """The part of State that a server needs."""

    length: int
    deployments: list[_ServingChange]


_Entry = TypeVar("_Entry", Entry, _AnyEntry)


class Ledger:
    """Reads and appends to an experiment's journal. A cached snapshot keeps reads quick at any age."""

    def __init__(self, experiment: str, journal: Journal, root: Location, clock: Clock) -> None:
        self._experiment, self._journal, self._clock = experiment, journal, clock
        self._cache = root / "cache" / "ledger" / experiment
        self._reader = JournalReader(journal, length_file=self._cache / "length", outputs=root / "joins")
        self._recent: State | None = None
        self._served: _ServingState | None = None
        self._whole = State()

    def state(self) -> State:
        """Return the current state, with only the recent past."""
        known = self._recent or self._cached(SNAPSHOT, State.model_validate_json) or State()
        state = self._fold(known, self._reader.entries_after(known.length))
        if state is not known:
            state.trim()
        self._recent = state
        return state

    def whole_state(self) -> State:
        """Return the current state with all of its past. The first call replays the journal."""
        self._whole = self._fold(self._whole, self._paged(self._whole.length + 1))
        return self._whole

    def since(self, moment: datetime) -> State:
        """Return the current state, with a timeline that is whole from this moment on."""
        return state if (state := self.state()).trimmed_before <= moment else self.whole_state()

    def serving(self) -> Serving | None:
        """Return what the newest deployment serves. It skips other entries, so a release may add kinds."""
        known = self._served or self._cached(SNAPSHOT, _ServingState.model_validate_json)
        length, changes = (known.length, known.deployments[-1:]) if known else (0, [])
        entries = self._reader.entries_after(length)
        for number, raw in enumerate(entries, length + 1):
            if (event := self._parse(_AnyEntry, raw, number).event).get("kind") == "deployment":
                try:
                    changes = [_ServingChange.model_validate(event)]
                except ValidationError as error:
                    raise _unreadable(number, error) from None
        self._served = _ServingState(length=length + len(entries), deployments=changes)
        return changes[0].serving if changes else None

    def history(self) -> Iterator[Entry]:
        """Yield every entry, oldest first."""
        return (self._parse(Entry, raw, number) for number, raw in enumerate(self._paged(1), 1))

    def model(self, named: str | int, field: str | None = None) -> Model:
        """Return the model with this id or number. `field` says where a person gave it, for the error."""
        state = self.state()
        model_id = named if named in state.models else state.model_id(named)
        if model := state.models.get(str(model_id)) or self.whole_state().models.get(str(model_id)):
            return model
        advice = _suggest_models(self.whole_state(), str(named))
        where = f"{field}: " if field else ""
        raise ConfigError(f"{where}{self._experiment} has no model {named!r}. {advice}")

    def id_of(self, named: str | int | None, field: str, besides: Collection[str] = ()) -> str | None:
        """Return the id of the model that a person named. None, "" and the words `besides` pass through."""
        if named is None:
            return None
        return str(named) if named in ("", *besides) else self.model(named, field).id

    def numbered(self, text: str) -> str:
        """Return the text with model numbers in place of ids, by the state that was read last."""
        return (self._recent or self._whole).numbered(text)

    def add(self, event: Event) -> None:
        """Append an event, whatever the state."""
        self.commit(lambda _: event)

    def record_baseline(self, baseline: Baseline | None) -> State:
        """Record a baseline rule as the first deployment, if there is none yet, and return the state."""
        # It keeps revision 0, since servers serve the rule before any entry exists.
        start = Deployment(serving=initial_serving(baseline), cause="start", owner="", at=self._clock())
        return self.commit(lambda state: start if baseline and not state.deployments else None)

    def commit(self, decide: Callable[[State], Event | None]) -> State:
        """Append the event that `decide` returns for the state, if any, and return the state after it.

        If another writer gets in first, `decide` is asked again, so its answer always rests on the
        entry just before its own.
        """
        while event := decide(state := self.state()):
            entry = Entry(experiment=self._experiment, at=self._clock(), token=uuid.uuid4().hex, event=event)
            number, raw = state.length + 1, entry.model_dump_json().encode()
            # A retried write may report a conflict with itself, so compare what is there.
            if self._journal.write(number, raw) or next(self._journal.read(number), None) == raw:
                after = self._fold(state, [raw])
                after.trim()
                self._recent = after
                self._reader.note_written(number, raw)
                if number % PAGE == 0:
                    self._write_cache(after)
                return after
        return state

    def _fold(self, state: State, entries: Iterable[bytes]) -> State:
        folded = state
        for raw in entries:
            folded = state.mutable_copy() if folded is state else folded
            folded.apply(self._parse(Entry, raw, folded.length + 1).event)
        return folded

    def _parse(self, kind: type[_Entry], raw: bytes, number: int) -> _Entry:
        try:
            entry = parse_stored(kind, raw, f"Ledger entry {number}")
        except ValidationError as error:
            raise _unreadable(number, error) from None
        if entry.experiment != self._experiment:
            raise ConfigError(
                f"This store belongs to the experiment {entry.experiment!r}, not {self._experiment!r}. "
                "Give each experiment a store of its own."
            )
        return entry

    def _write_cache(self, state: State) -> None:
        first = state.length - PAGE + 1
        if len(page := list(islice(self._journal.read(first), PAGE))) == PAGE:
            (self._cache / _page_name(first)).replace(gzip.compress(b"\n".join(page)))
        (self._cache / SNAPSHOT).replace(gzip.compress(state.model_dump_json().encode(), 1))

    def _paged(self, first: int) -> Iterator[bytes]:
        length = self.state().length
        while first <= length:
            count = min(PAGE - (first - 1) % PAGE, length - first + 1)
            cached = self._cached(_page_name(first), _page_entries) if count == PAGE else None
            page = cached or list(islice(self._journal.read(first), count))
            if len(page) < count:
                raise self._reader.missing_error(first + len(page))
            yield from page
            first += count

    def _cached(self, name: str, parse: Callable[[bytes], _Parsed]) -> _Parsed | None:
        return read_cache(self._cache / name, lambda packed: parse(gzip.decompress(packed)))


def _suggest_models(state: State, named: str) -> str:
    """Write which models a person may have meant by a name that is unknown."""
    was_numbered = state.model_id(named) in state.numbers
    note = "It has been pruned, or is a trial that has made none. " if was_numbered else ""
    if not state.models:
        return f"{note}Train one first."
    if (number := number_in(named)) is not None:
        nearest = sorted(state.models, key=lambda model_id: abs(state.numbers[model_id] - number))[:3]
    else:
        alike = [model_id for model_id in state.models if named in model_id][::-1][:3]
        alike = alike or get_close_matches(named, state.models, cutoff=0.75)
        nearest = [f"{model_id} (id {model_id})" for model_id in alike]
    listed = ", ".join(nearest or [model.id for model in state.newest_first()[:3]])
    return state.numbered(f"{note}{'Nearest' if nearest else 'Newest'}: {listed}.")


def _page_name(first: int) -> str:
    return f"page-{first:010d}.jsonl.gz"


def _page_entries(content: bytes) -> list[bytes]:
    if len(entries := content.split(b"\n")) != PAGE:
        raise ValueError(f"it has {len(entries)} entries")
    return entries


def _unreadable(number: int, error: ValidationError) -> DataError:
    return DataError(
        f"Ledger entry {number} is damaged or too new: restore it, or upgrade banditflow. {explain(error)}"
    )
