"""Delete what is past `retention`, and what nothing needs any more. See docs/erasure.md."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from banditflow.backends.runner import Runner
from banditflow.config.experiment import credit_lookback, max_reward_lead_time, needed_history
from banditflow.jobs.join.spec import JoinSpec
from banditflow.logs.locations import QUERIES
from banditflow.logs.selection import LogSelection
from banditflow.monitoring.lift.measure import update_lift
from banditflow.retention import erase
from banditflow.storage.location import ListedFile, Location
from banditflow.storage.versions import Protection, protection
from banditflow.store.assignments.assignments import Assignments
from banditflow.store.catalogues import old_read_results, versions_in_use, with_bases
from banditflow.store.erasure_progress import describe_left
from banditflow.store.ledger.format import MANIFEST
from banditflow.store.ledger.records import BASELINE, Import, Join, Model, Pruning
from banditflow.store.ledger.state import State
from banditflow.store.log_format import log_format_of
from banditflow.store.outputs import OUTPUT_ID, SCRATCH_FOLDER, folder_of, manifest_first
from banditflow.store.query_logs import QUERY_MARGIN, day_folder
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

MIN_AGE = timedelta(days=1)  # anything younger may be part of a run that is under way
SPEC_RETENTION = timedelta(days=7)
ROLLBACKS = 5  # how many formerly live models are kept, to roll back to
NEWEST_MODELS = 10  # how many of the newest models are kept
_ID = re.compile(OUTPUT_ID)  # any other folder is somebody else's
_OUTPUT_FOLDERS = ("joins", "models", "evaluations", "imports", "batches", "catalogues")


def run(store: Store, *, dry_run: bool = False) -> dict[str, Any]:
    """Prune the store, and return a report of what was deleted."""
    if not dry_run:
        erase.finish(store, store.ledger.state())  # an erasure must see the rows before they are deleted
        update_lift(store)  # and so must the lift
    state = store.ledger.whole_state()
    plan = _PrunePlan(store, state)
    by_kind = {"logs": list(plan.logs())}
    if not (running_job := _running_job(store, state)):
        by_kind |= {kind: list(plan.outputs(kind)) for kind in _OUTPUT_FOLDERS}
        by_kind["working files"] = list(plan.working_files())
    files = [entry for entries in by_kind.values() for entry in entries]
    models = [] if running_job else sorted(state.models.keys() - plan.models)
    before = state.pruned_before if running_job else plan.before
    if (files or models) and not dry_run:
        if not _record_and_delete(store, state, files, models, before):
            return run(store)  # the ledger has moved, so plan again
        update_lift(store)  # which now forgets the units of the pruned windows
    matches = erase.erase_from_new_files(store, dry_run=dry_run)
    assignments = 0
    if store.experiment.sticky:
        with Assignments(store) as stored:
            assignments = stored.prune(dry_run=dry_run)
    return {
        "files": len(files),
        "bytes": sum(entry.size for entry in files),
        "assignments": assignments,
        "dry_run": dry_run,
        "by_kind": {kind: len(entries) for kind, entries in by_kind.items() if entries},
        "scrubbed": len(matches.changed),
        "left": matches.left,
        "bucket": protection(store.cache / "ledger")._asdict(),
        "waiting_for": running_job,
    }


def describe(report: dict[str, Any]) -> list[str]:
    """Return the sentences that show a report of `run`."""
    verb = "would be" if report["dry_run"] else "were"
    kinds = ", ".join(f"{count:,} of {kind}" for kind, count in report["by_kind"].items())
    size = f"{report['bytes'] / 1e6:,.1f} MB"
    lines = [
        f"{report['files']:,} files {verb} deleted, {size}: {kinds}."
        if kinds
        else f"There is {'no file' if report['assignments'] else 'nothing'} to delete."
    ]
    if report["assignments"]:
        lines.append(f"{report['assignments']:,} sticky actions whose time is up {verb} deleted.")
    if report["scrubbed"]:
        lines.append(f"Erased units had come back in {report['scrubbed']:,} files, which {verb} rewritten.")
    if report["left"]:
        lines.append(f"Erased units may remain. {describe_left(report['left'])}")
    if report["waiting_for"]:
        lines.append(f"Only logs can be deleted for now, since {report['waiting_for']} is being made.")
    return [*lines, *Protection(**report["bucket"]).describe()]


def after_joins(store: Store, specs: Sequence[JoinSpec], runner: Runner) -> None:
    """Delete erased units' models, and search the files of these joins. Without erasures, do nothing."""
    if specs and not any(spec.erasures for spec in specs):
        return
    files = {file.name for spec in specs for file in spec.files}
    manifests = {f"{folder_of(spec.id)}/{MANIFEST}" for spec in specs}
    if models := _delete_erased_models(store):
        runner.log(f"{models:,} models that learned from erased units are deleted.")
    # After deleting models, list everything, since the bucket may have kept old versions of them.
    if changed := erase.erase_from_new_files(store, read=None if models else files | manifests).changed:
        runner.log(f"Erased units had come back in {len(changed):,} files, which are rewritten.")


def _delete_erased_models(store: Store) -> int:
    """Delete the models that learned from erased units and are not served. Return their number."""

    def unserved(state: State) -> list[str]:
        models = (model for model in state.models.values() if model.id not in state.serving.models)
        return sorted(model.id for model in models if state.learned_erased(model))

    recent = store.ledger.state()
    if not unserved(recent) or _running_job(store, recent):
        return 0
    state = store.ledger.whole_state()
    models = unserved(state)
    folders = (store.root / kind / model for model in models for kind in ("models", "trials"))
    files = manifest_first(entry for folder in folders for entry in folder.walk())
    # If a forced deploy has come between, nothing is deleted.
    return len(models) if _record_and_delete(store, state, files, models, state.pruned_before) else 0


class _PrunePlan:
    """Lists the files that can be deleted, by one state of the ledger."""

    def __init__(self, store: Store, state: State) -> None:
        self._store, self._state = store, state
        self._min_age_cutoff = store.clock() - MIN_AGE
        self.before = max(_cutoff(store, state), state.pruned_before)
        entries = [
            entry for entry in store.ledger.history() if isinstance(entry.event, Join | Model | Import)
        ]
        self._recorded = {entry.event.id for entry in entries}  # type: ignore[union-attr]
        fresh = [entry.event for entry in entries if entry.at > self._min_age_cutoff]
        self.models = _needed_models(state, {event.id for event in fresh if isinstance(event, Model)})
        # Also keep the joins that fresh ones superseded, since a run under way may still read them.
        fresh_joins = [event for event in fresh if isinstance(event, Join)]
        all_joins = (entry.event for entry in entries if isinstance(entry.event, Join))
        joins = [segment.join for segment in state.timeline]
        joins += [join for join in all_joins if any(map(join.overlaps, fresh_joins))]
        recent = store.ledger.state()
        self._needed = {
            *self.models,
            *(span.dataset for model_id in self.models for span in state.models[model_id].learned),
            *(join.id for join in joins if join.end > self.before),
            *state.imports,
            *(event.id for event in fresh if isinstance(event, Import)),
            *recent.evaluations,
            *(deployment.evaluation_id or "" for deployment in recent.deployments),
        }

    def logs(self) -> Iterator[ListedFile]:
        store = self._store
        # Keep enough earlier logs to join the remaining windows again.
        limit = self.before - credit_lookback(store.experiment) - max_reward_lead_time(store.experiment)
        if limit <= EPOCH:
            return
        listed = LogSelection(
            store.logs, Span(start=EPOCH, end=limit), log_format_of(store, self._state), may_be_gone=True
        )
        for name in listed.all_before(limit):
            if store.logs.owns(name) and not name.startswith(f"{QUERIES}/"):
                yield from store.locate(name).entries()
        for query in (store.root / QUERIES).entries():
            for day in query.location.entries():
                if day.location.name < day_folder(limit - QUERY_MARGIN):
                    yield from day.location.walk()

    def outputs(self, kind: str) -> Iterator[ListedFile]:
        needed = self._needed | (self._catalogues() if kind == "catalogues" else set())
        for folder in (self._store.root / kind).entries():
            name = folder.location.name
            if not _ID.fullmatch(name) or folder_of(name) != f"{kind}/{name}":
                continue
            files = manifest_first(folder.location.walk())
            manifest = self._store.outputs.find(name)
            if kind == "batches" and manifest:
                is_unneeded = datetime.fromisoformat(manifest.result["decided_at"]) < self.before
            else:
                is_unneeded = name not in needed and (name in self._recorded or self._is_old(files))
            if is_unneeded:
                yield from files
            elif manifest:
                for attempt in folder.location.entries():
                    if attempt.is_folder and attempt.location.name != manifest.attempt:
                        yield from self._files_if_old(attempt.location)

    def working_files(self) -> Iterator[ListedFile]:
        root, trials = self._store.root, self._state.trials
        yield from old_read_results(self._store, self.before - timedelta(days=1))
        for entry in (root / SCRATCH_FOLDER).entries():
            yield from self._files_if_old(entry.location)
        for entry in (root / "trials").entries():
            name = entry.location.name
            trial = trials.get(name)
            if _ID.fullmatch(name) and name not in self.models and (not trial or trial.is_finished):
                yield from (
                    entry.location.walk() if name in self._recorded else self._files_if_old(entry.location)
                )
        if all(trial.is_finished for trial in self._store.ledger.state().trials.values()):
            oldest = (self._store.clock() - SPEC_RETENTION).timestamp()
            yield from (spec for spec in (root / "specs").entries() if spec.modified < oldest)

    def _catalogues(self) -> set[str]:
        versions = set[str]()
        for name in self._needed:
            if name.startswith(("join-", "import-")) and (manifest := self._store.outputs.find(name)):
                versions.update(manifest.result.get("catalogues", ()))
        return with_bases(
            self._store, versions | versions_in_use(self._store, self.before - timedelta(days=1))
        )

    def _files_if_old(self, folder: Location) -> list[ListedFile]:
        files = list(folder.walk())
        return files if self._is_old(files) else []

    def _is_old(self, files: list[ListedFile]) -> bool:
        return all(file.modified < self._min_age_cutoff.timestamp() for file in files)


def _cutoff(store: Store, state: State) -> datetime:
    """Return the time before which data goes. Data that the loop has yet to look at stays."""
    experiment = store.experiment
    if experiment.retention is None or not state.timeline:
        return EPOCH
    still_needed = state.timeline[-1].end - needed_history(experiment)
    return max(min(store.clock() - experiment.retention, still_needed), EPOCH)


def _needed_models(state: State, fresh: set[str]) -> set[str]:
    """Return the served models, and those that are recent, adopted or could be rolled back to."""
    usable = {model.id: model for model in state.newest_first() if not state.learned_erased(model)}
    fallbacks = [model_id for model_id in state.rollback_targets() if model_id != BASELINE]
    adopted = (model.id for model in usable.values() if model.is_adopted)
    newest = list(usable)[:NEWEST_MODELS]
    return {*state.serving.models, *fallbacks[:ROLLBACKS], *newest, *adopted, *fresh & usable.keys()}


def _record_and_delete(
    store: Store, planned_on: State, files: list[ListedFile], models: list[str], before: datetime
) -> bool:
    """Record a pruning and delete its files, unless the ledger has moved. Return whether that was done."""
    pruning = Pruning(before=before, models=models, files=len(files), bytes=sum(file.size for file in files))
    is_unchanged = False

    def unless_changed(state: State) -> Pruning | None:
        nonlocal is_unchanged
        is_unchanged = state.length == planned_on.length
        return pruning if is_unchanged else None

    store.ledger.commit(unless_changed)  # first, so that no run chooses what is about to go
    if is_unchanged:
        _delete(store, files)
    return is_unchanged


def _running_job(store: Store, state: State) -> str | None:
    jobs = (job for job in state.jobs.values() if job.outcome == "running")
    return next((job.output for job in jobs if job.started > store.clock() - MIN_AGE), None)


def _delete(store: Store, entries: list[ListedFile]) -> None:
    """Delete the files in order, and on a disk also the folders that they leave empty."""
    for entry in entries:
        entry.location.remove()
    if store.root.is_local:
        top = Path(store.root.path)
        emptied = {
            folder
            for entry in entries
            for folder in Path(entry.location.path).parents
            if top in folder.parent.parents  # the store's top-level folders stay
        }
        for folder in sorted(emptied, reverse=True):
            with suppress(OSError):  # it is not empty
                folder.rmdir()
