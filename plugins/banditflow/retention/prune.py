"""Delete what is past `retention`, and what nothing needs any more. See docs/erasure.md."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from banditflow.backends.runner import Runner
from banditflow.config.experiment import earliest_reward, needed_history
from banditflow.jobs.join.spec import JoinSpec
from banditflow.logs.locations import QUERIES
from banditflow.logs.selection import LogSelection
from banditflow.retention import erase
from banditflow.storage.location import ListedFile, Location
from banditflow.storage.versions import Protection, protection
from banditflow.store.catalogues import versions_in_use
from banditflow.store.erase_progress import describe_left
from banditflow.store.erased_outputs import manifest_first
from banditflow.store.ledger.records import ELSEWHERE, MANIFEST, Import, Join, Model, Pruning
from banditflow.store.ledger.state import State
from banditflow.store.log_dialect import dialect_of
from banditflow.store.outputs import folder_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

SETTLED = timedelta(days=1)  # anything younger may be part of a run that is under way
SPECS_KEPT = timedelta(days=7)
ROLLBACKS, NEWEST_MODELS = 5, 10
_ID = re.compile("[a-z]+-[0-9a-f]{16}")  # any other folder is somebody else's
_OUTPUTS = ("joins", "models", "evaluations", "imports", "batches", "catalogues")


def run(store: Store, *, dry_run: bool = False) -> dict[str, Any]:
    if not dry_run:
        erase.finish(store, store.ledger.state())  # which must see the rows that are about to go
    state = store.ledger.whole_state()
    plan = _Plan(store, state)
    doomed = {"logs": list(plan.logs())}
    if not (busy := _running(store, state)):
        doomed |= {kind: list(plan.outputs(kind)) for kind in _OUTPUTS} | {
            "working files": list(plan.leftovers())
        }
    every = [entry for entries in doomed.values() for entry in entries]
    models = () if busy else sorted(state.models.keys() - plan.models)
    before = state.pruned_before if busy else plan.before
    totals = {"files": len(every), "bytes": sum(entry.size for entry in every)}
    if (every or models) and not dry_run:
        pruning = Pruning(before=before, models=models, **totals)
        # The plan rests on this very state. From this entry on, no run chooses what is about to go.
        if not _recorded(store, pruning, state.length):
            return run(store)
        _delete(store, every)
    swept = erase.sweep_again(store, dry_run=dry_run)
    return totals | {
        "dry_run": dry_run,
        "by_kind": {kind: len(entries) for kind, entries in doomed.items() if entries},
        "scrubbed": len(swept.changed),
        "left": swept.left,
        "bucket": protection(store.cache / "ledger")._asdict(),
        "waiting_for": busy,
    }


def describe(done: dict[str, Any]) -> list[str]:
    verb = "would be" if done["dry_run"] else "were"
    kinds = ", ".join(f"{count:,} of {kind}" for kind, count in done["by_kind"].items())
    size = f"{done['bytes'] / 1e6:,.1f} MB"
    lines = [
        f"{done['files']:,} files {verb} deleted, {size}: {kinds}."
        if kinds
        else "There is nothing to delete."
    ]
    if done["scrubbed"]:
        lines.append(f"Erased units had come back in {done['scrubbed']:,} files, which {verb} rewritten.")
    if done["left"]:
        lines.append(f"Erased units may remain. {describe_left(done['left'])}")
    if done["waiting_for"]:
        lines.append(f"All but logs waits for the next time, since {done['waiting_for']} is being made.")
    return [*lines, *Protection(**done["bucket"]).describe()]


def after_joins(store: Store, specs: Sequence[JoinSpec], runner: Runner) -> None:
    """What each run owes to erased units, with or without `retention`. If there are none, nothing is read."""
    if specs and not any(spec.erasures for spec in specs):
        return
    files = {file.name for spec in specs for file in spec.files}
    made = {f"{folder_of(spec.id)}/{MANIFEST}" for spec in specs}
    if models := _delete_erased_models(store):
        runner.log(f"{models:,} models that learned from erased units are deleted.")
    # The bucket may have kept versions of those models, which only a whole listing finds.
    if changed := erase.sweep_again(store, read=None if models else files | made).changed:
        runner.log(f"Erased units had come back in {len(changed):,} files, which are rewritten.")


def _delete_erased_models(store: Store) -> int:
    """Delete the models that learned from erased units and are not served, and give how many they were."""

    def unserved(state: State) -> list[str]:
        models = (model for model in state.models.values() if model.id not in state.serving.models)
        return sorted(model.id for model in models if state.learned_erased(model))

    if not unserved(recent := store.ledger.state()) or _running(store, recent):
        return 0
    models = unserved(state := store.ledger.whole_state())
    folders = (store.root / kind / model for model in models for kind in ("models", "trials"))
    files = manifest_first(entry for folder in folders for entry in folder.walk())
    size = sum(file.size for file in files)
    pruning = Pruning(before=state.pruned_before, models=models, files=len(files), bytes=size)
    if not _recorded(store, pruning, state.length):  # one may have been deployed by force meanwhile
        return 0
    _delete(store, files)
    return len(models)


class _Plan:
    def __init__(self, store: Store, state: State) -> None:
        self._store, self._state, self._settled = store, state, store.clock() - SETTLED
        self.before = max(_cutoff(store, state), state.pruned_before)
        entries = [each for each in store.ledger.history() if isinstance(each.event, Join | Model | Import)]
        fresh = [each.event for each in entries if each.at > self._settled]
        self._recorded = {each.event.id for each in entries}  # type: ignore[union-attr]
        self.models = _needed_models(state, {each.id for each in fresh if isinstance(each, Model)})
        joins = [segment.join for segment in state.timeline]
        # A run that was planned a moment ago may read a join that has been superseded since.
        rejoined = [each for each in fresh if isinstance(each, Join)]
        joins += [
            old
            for each in entries
            if isinstance(old := each.event, Join) and any(map(old.overlaps, rejoined))
        ]
        self._needed = (
            self.models | {join.id for join in joins if join.end > self.before} | state.imports.keys()
        )
        self._needed |= {span.dataset for each in self.models for span in state.models[each].learned}
        self._needed |= {each.id for each in fresh if isinstance(each, Import)}
        recent = store.ledger.state()
        self._needed |= {*recent.evaluations, *(each.evaluation_id or "" for each in recent.deployments)}

    def logs(self) -> Iterator[ListedFile]:
        store, rewards = self._store, self._store.experiment.rewards
        # The windows that stay can still be joined again.
        limit = self.before - rewards.rivalry - earliest_reward(store.experiment)
        if limit <= EPOCH:
            return
        listed = LogSelection(
            store.logs, Span(start=EPOCH, end=limit), dialect_of(store, self._state), may_be_gone=True
        )
        for name in listed.all_before(limit):
            if store.logs.owns(name) and not name.startswith(f"{QUERIES}/"):
                yield from store.locate(name).entries()
        for query in (store.root / QUERIES).entries():
            for day in query.location.entries():
                if day.location.name < f"dt={limit - timedelta(days=1):%Y-%m-%d}":
                    yield from day.location.walk()

    def outputs(self, kind: str) -> Iterator[ListedFile]:
        needed = self._needed | (self._catalogues() if kind == "catalogues" else set())
        for folder in (self._store.root / kind).entries():
            if not (_ID.fullmatch(name := folder.location.name) and folder_of(name) == f"{kind}/{name}"):
                continue
            files = manifest_first(folder.location.walk())
            manifest = self._store.outputs.find(name)
            if kind == "batches" and manifest:
                goes = datetime.fromisoformat(manifest.result["decided_at"]) < self.before
            else:
                goes = name not in needed and (name in self._recorded or self._is_old(files))
            if goes:
                yield from files
            elif manifest:
                for attempt in folder.location.entries():
                    if attempt.is_folder and attempt.location.name != manifest.attempt:
                        yield from self._if_old(attempt.location)

    def leftovers(self) -> Iterator[ListedFile]:
        root, trials = self._store.root, self._state.trials
        for entry in (root / "scratch").entries():
            yield from self._if_old(entry.location)
        for entry in (root / "trials").entries():
            trial = trials.get(name := entry.location.name)
            if _ID.fullmatch(name) and name not in self.models and (not trial or trial.is_finished):
                yield from entry.location.walk() if name in self._recorded else self._if_old(entry.location)
        if all(trial.is_finished for trial in self._store.ledger.state().trials.values()):
            oldest = (self._store.clock() - SPECS_KEPT).timestamp()
            yield from (each for each in (root / "specs").entries() if each.modified < oldest)

    def _catalogues(self) -> set[str]:
        rows = (
            self._store.outputs.find(name) for name in self._needed if name.startswith(("join-", "import-"))
        )
        named = {version for each in rows if each for version in each.result.get("catalogues", ())}
        return named | versions_in_use(self._store, self.before - timedelta(days=1))

    def _if_old(self, place: Location) -> list[ListedFile]:
        return files if self._is_old(files := list(place.walk())) else []

    def _is_old(self, files: list[ListedFile]) -> bool:
        return all(each.modified < self._settled.timestamp() for each in files)


def _cutoff(store: Store, state: State) -> datetime:
    """While the loop stands still, what it has yet to look at stays."""
    experiment = store.experiment
    if experiment.retention is None or not state.timeline:
        return EPOCH
    return max(
        min(store.clock() - experiment.retention, state.timeline[-1].end - needed_history(experiment)), EPOCH
    )


def _needed_models(state: State, fresh: set[str]) -> set[str]:
    sound = {each.id: each for each in state.newest_first() if not state.learned_erased(each)}
    lives = dict.fromkeys(each.serving.live for each in reversed(state.deployments))
    earlier = [
        each
        for each in lives
        if each in sound and each not in state.rolled_back and each != state.serving.live
    ]
    adopted = (
        name for name, each in sound.items() if all(span.dataset == ELSEWHERE for span in each.learned)
    )
    kept = {
        *state.serving.models,
        *earlier[:ROLLBACKS],
        *list(sound)[:NEWEST_MODELS],
        *adopted,
        *fresh & sound.keys(),
    }
    return {name for name in kept if name}


def _recorded(store: Store, pruning: Pruning, length: int) -> bool:
    seen: list[int] = []

    def unless_changed(state: State) -> Pruning | None:
        seen.append(state.length)
        return pruning if state.length == length else None

    store.ledger.commit(unless_changed)
    return seen[-1] == length


def _running(store: Store, state: State) -> str | None:
    jobs = (job for job in state.jobs.values() if job.outcome == "running")
    return next((job.output for job in jobs if job.started > store.clock() - SETTLED), None)


def _delete(store: Store, entries: list[ListedFile]) -> None:
    for entry in entries:
        entry.location.remove()
    if store.root.is_local:
        top = Path(store.root.path)
        emptied = {
            folder
            for each in entries
            for folder in Path(each.location.path).parents
            if top in folder.parent.parents
        }
        for folder in sorted(emptied, reverse=True):
            with suppress(OSError):  # it holds more
                folder.rmdir()
