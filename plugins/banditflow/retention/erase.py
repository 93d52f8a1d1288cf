"""Erase units from everything that the experiment owns. Each step can be repeated. See docs/erasure.md."""

import secrets
import time
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from banditflow.errors import ConfigError, DataError
from banditflow.monitoring.lift.measure import update_lift
from banditflow.retention.erasable_files import ErasableFile, FileScope
from banditflow.retention.erase_files import ErasureMatches, FileEraser
from banditflow.storage.digests import digest
from banditflow.storage.rewriting import DAY_SECONDS
from banditflow.storage.versions import Protection, protection
from banditflow.store.assignments.assignments import FOLDER as STICKY_FOLDER
from banditflow.store.assignments.assignments import Assignments
from banditflow.store.erased import FOLDER, Erased, last_erasure
from banditflow.store.erasure_progress import ErasureProgress
from banditflow.store.ledger.records import Erasure, Learned
from banditflow.store.ledger.state import State
from banditflow.store.machine import KnownStore
from banditflow.store.store import Store
from banditflow.times import EPOCH, from_ms

MAX_UNITS = 1_000_000
MAX_CLOCK_SKEW_SECONDS = 900  # between this machine and the store. S3 refuses requests beyond that.


def run(store: Store, units: Collection[str], *, dry_run: bool = False) -> dict[str, Any]:
    """Erase these units. Return a report of what was changed, and of what is left."""
    if not 1 <= len(units) <= MAX_UNITS:
        raise ConfigError(f"There are {len(units):,} units to erase: name 1 to {MAX_UNITS:,}.")
    state = KnownStore(store).checked_state()
    spellings = {spelling for unit in units for spelling in _spellings(unit)}
    assignments = 0
    if store.experiment.sticky:  # first, since a later run has only hashes by which it could not find them
        with Assignments(store) as stored:
            assignments = stored.erase(spellings, dry_run=dry_run)
    erased = Erased(store.root)
    if not dry_run:
        erased.save_salt()
    hashed_ids = set(map(erased.hash_id, spellings))
    name = f"erasure-{digest(sorted(hashed_ids))}"
    earlier = state.erasures.get(name)
    if dry_run:
        erased.units |= hashed_ids
    else:
        # Save the hashed ids and the record before the long search, so that any later run can finish it.
        erased.save_units(hashed_ids)
        store.ledger.commit(lambda now: None if name in now.erasures else _new_erasure(now, name, len(units)))
    search = _Search(store, erased, spellings, name, dry_run=dry_run)
    matches, progress = search.run(FileScope())
    if not dry_run:
        update_lift(store)
    state = store.ledger.whole_state()
    erasures = [erasure for key, erasure in state.erasures.items() if key in (name, *search.unfinished)]
    if dry_run:
        erasures.append(
            _with_rows(state, _new_erasure(state, name, 0 if earlier else len(units)), matches.rows)
        )
    models = [
        key for key, model in state.models.items() if any(erasure.touches(model) for erasure in erasures)
    ]
    missing = sorted(
        unit for unit in units if matches.units.isdisjoint(map(erased.hash_id, _spellings(unit)))
    )
    # Files whose decisions lack a unit_id may still be about these units: those that mention an id in an
    # observation, or all of them if a unit was never found.
    undecidable = sorted(matches.mentions)
    if not undecidable and missing and not (earlier and earlier.decisions):
        undecidable = sorted(matches.without_unit)
    until = progress.soft_deleted_until
    return {
        "dry_run": dry_run,
        "units": len(units),
        "decisions": max(search.decisions, earlier.decisions if earlier and not earlier.done else 0),
        "assignments": assignments,
        "files": len(matches.changed),
        "old_versions": matches.versions,
        "models": models,
        "not_found": missing,
        "replaces_live": state.serving.live in models,
        "not_owned": _copies_outside_store(store),
        "unreadable": [matches.unreadable[name] for name, why in matches.left.items() if why == "unreadable"],
        "left": matches.left,
        "without_unit_id": len(matches.without_unit),
        "cannot_tell": undecidable,
        "bucket": search.protection._asdict(),
        "soft_deleted_until": from_ms(round(until) * 1000).isoformat() if until > time.time() else None,
    }


def _spellings(unit: str) -> set[str]:
    """Return an id in both of Unicode's forms, since an export may write an accent in either."""
    return {unit, unicodedata.normalize("NFC", unit), unicodedata.normalize("NFD", unit)}


def finish(store: Store, state: State) -> bool:
    """Complete the erasures that this state shows as unfinished. Return whether there were any."""
    if state.erasures and not last_erasure(store.root):
        raise DataError(
            f"Units have been erased, and {store.root / FOLDER} no longer says which. "
            "Restore that folder, or erase the units again."
        )
    if all(erasure.done for erasure in state.erasures.values()):
        return False
    erase_from_new_files(store)
    return True


def erase_from_new_files(
    store: Store, *, read: Collection[str] | None = None, dry_run: bool = False
) -> ErasureMatches:
    """Take erased units out of the files that have come since the last search, and retry what it left.

    `read` names the files that a run has read or written. If it is given, only those files and recent
    folders are listed, with a full listing once a day.
    """
    if not (erased := Erased(store.root)):
        return ErasureMatches()
    before = ErasureProgress.load(store.root)
    search = _Search(store, erased, dry_run=dry_run)
    new_files = FileScope(
        since=before.swept - MAX_CLOCK_SKEW_SECONDS,
        older_since=before.listed - MAX_CLOCK_SKEW_SECONDS,
        lists_all=read is None or before.listed < time.time() - DAY_SECONDS,
        named=read or (),
        retried={*before.left, *before.waiting},
    )
    needs_full_search = search.unfinished or before.version != erased.version
    matches, _ = search.run(FileScope() if needs_full_search else new_files)
    return matches


class _Search:
    """One search of the store for erased units, with its records in the ledger and in the progress file.

    An erasure that a person asked for has the units' `ids`, and the `name` of its record in the ledger.
    """

    def __init__(
        self, store: Store, erased: Erased, ids: Collection[str] = (), name: str = "", *, dry_run: bool
    ) -> None:
        self._store, self._erased, self._name, self._dry_run = store, erased, name, dry_run
        self.unfinished = {
            name for name, erasure in store.ledger.state().erasures.items() if not erasure.done
        }
        erased.refresh()  # after the ledger, so that it has the units of every unfinished erasure
        self._hashed_ids = set(map(erased.hash_id, ids))
        self._eraser = FileEraser(store, erased, ids, dry_run=dry_run)
        self.protection = Protection()

    @property
    def decisions(self) -> int:
        """The number of decisions found for the units that a person named."""
        return sum(unit in self._hashed_ids for unit in self._eraser.matches.decisions.values())

    def run(self, scope: FileScope) -> tuple[ErasureMatches, ErasureProgress]:
        """Erase the units from the files in a scope, and from those that changed meanwhile."""
        store, eraser, matches = self._store, self._eraser, self._eraser.matches
        began, version = time.time(), self._erased.version
        self._scan_and_apply(files := eraser.files.within(scope))
        if not self._dry_run and (scope.is_everything or matches.changed):
            self._scan_and_apply(self._changed_meanwhile(scope, files, began))
        if scope.lists_all or scope.retried or matches.changed:
            self.protection = protection(store.root / FOLDER)
            if self.protection.versioned is not False:
                eraser.delete_old_versions(scope)
        progress = self._progress(scope, began, version)
        if not self._dry_run:
            self._erased.save_events()
            self._erased.merge_event_files()
            progress.save(store.root)
            # This also advances `as_of`, since a model planned during the search may have read the rows.
            for name in self.unfinished:
                store.ledger.commit(partial(_as_done, name))
        matches.left |= dict.fromkeys(sorted(eraser.files.links), "link")
        return matches, progress

    def _scan_and_apply(self, files: list[ErasableFile]) -> None:
        eraser, known = self._eraser, len(self._eraser.matches.rows)
        eraser.scan(files)
        if not self._dry_run:
            if (rows := eraser.matches.rows[known:]) and not self.unfinished:
                # The units are back, as from a backup. A new record gives later models new ids.
                self.unfinished = {f"erasure-{secrets.token_hex(8)}"}
            # Once the rows are gone, only the ledger says which models learned them.
            if rows or self.decisions:
                for name in self.unfinished:
                    self._store.ledger.commit(partial(self._with_matches, name, rows))
        eraser.apply(files)

    def _with_matches(self, name: str, rows: list[Learned], state: State) -> Erasure | None:
        """Return the erasure's record with these rows and the count of decisions, or None if it has them."""
        old = state.erasures.get(name) or _new_erasure(state, name, 0)
        decisions = max(old.decisions, self.decisions if name == self._name else 0)
        if not rows and decisions == old.decisions:
            return None
        return (_with_rows(state, old, rows) if rows else old).model_copy(update={"decisions": decisions})

    def _changed_meanwhile(
        self, scope: FileScope, files: list[ErasableFile], began: float
    ) -> list[ErasableFile]:
        """Return the files that came, were renamed or could not be changed during the first pass.

        The files that it rewrote are included, in case another erasure rewrote them at the same time.
        """
        eraser, since = self._eraser, began - MAX_CLOCK_SKEW_SECONDS
        self._erased.refresh()
        again = {*eraser.matches.left, *eraser.matches.changed}
        eraser.matches.left = {}
        seen = {file.listed for file in files}
        listed = eraser.files.within(replace(scope, since=since, older_since=since, retried=again))
        return [
            file
            for file in listed
            if file.listed not in seen or eraser.files.name_of(file.listed.location) in again
        ]

    def _progress(self, scope: FileScope, began: float, version: str) -> ErasureProgress:
        before, matches = ErasureProgress.load(self._store.root), self._eraser.matches
        # An application may always have one file open. That is no fault, unless it holds up an erasure.
        waiting = [
            name
            for name, why in matches.left.items()
            if why == "busy" and not scope.is_everything and name not in before.left
        ]
        until, days = before.soft_deleted_until, self.protection.soft_delete_days
        if days and scope.is_everything and (matches.changed or matches.versions):
            until = time.time() + days * DAY_SECONDS
        return ErasureProgress(
            version=version,
            swept=began,
            listed=began if scope.lists_all else scope.older_since + MAX_CLOCK_SKEW_SECONDS,
            left={name: why for name, why in matches.left.items() if name not in waiting},
            waiting=waiting,
            soft_deleted_until=until,
        )


def _new_erasure(state: State, name: str, units: int) -> Erasure:
    return _with_rows(state, Erasure(id=name, units=units, decisions=0, rows=(), as_of=state.length), ())


def _with_rows(state: State, erasure: Erasure, rows: Iterable[Learned]) -> Erasure:
    """Return the erasure as unfinished, with one range for each data set that also covers these rows."""
    # Pruned rows cannot be searched, so assume that they held these units.
    pruned = [Learned(start=EPOCH, end=state.pruned_before, split=0)] if state.pruned_before > EPOCH else []
    ranges: dict[str, Learned] = {}
    for new in (*erasure.rows, *rows, *(pruned if erasure.units else ())):
        old = ranges.get(new.dataset, new)
        ranges[new.dataset] = Learned(
            dataset=new.dataset,
            start=min(old.start, new.start),
            end=max(old.end, new.end),
            split=min(old.split, new.split),
        )
    return erasure.model_copy(update={"rows": tuple(ranges.values()), "as_of": state.length, "done": False})


def _as_done(name: str, state: State) -> Erasure | None:
    erasure = state.erasures[name]
    return None if erasure.done else erasure.model_copy(update={"done": True, "as_of": state.length})


def _copies_outside_store(store: Store) -> list[str]:
    """Return the names outside the store from which a person has to erase the units."""
    logs, state = store.logs, store.ledger.whole_state()
    overridden = (name for segment in state.timeline for name in segment.join.rewards_from)
    names = (*logs.decisions, *logs.rewards, *overridden)
    queries = (*logs.queries("decisions").values(), *logs.queries("rewards").values())
    known = {*logs.decisions, *logs.rewards}
    was_sticky = not store.experiment.sticky and (store.root / STICKY_FOLDER).entries()
    return [
        *(["the database of sticky actions, which the file no longer names"] if was_sticky else []),
        *dict.fromkeys(str(store.locate(name)) for name in names if not (logs.owns(name) and name in known)),
        *dict.fromkeys(f"the database of the connection {query.connection}" for query in queries),
        *(f"the imported file {imported.file}" for imported in state.imports.values()),
        *(["the files and tables that batches wrote"] if (store.root / "batches").entries() else []),
    ]
