"""Find a store's data, to delete it. Files that banditflow did not write there stay."""

import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from banditflow.backends.aws.retirement import Resource
from banditflow.storage.location import Location
from banditflow.storage.versions import protection
from banditflow.store.assignments.assignments import Assignments
from banditflow.store.ledger.dynamodb import DynamoJournal
from banditflow.store.store import DELETED, Store

# As in docs/formats.md. The ledger is apart, since it goes last.
OUTPUT_FOLDERS = {"joins", "models", "evaluations", "imports", "batches", "catalogues"}
OTHER_NAMES = {"decisions", "rewards", "queries", "erased", "trials", "specs", "scratch", "endpoint", "cache"}
OTHER_NAMES |= {"store-id", "accepted", "spool", "limits", "lift", "sticky"}
_OUTPUT = re.compile(r"[a-z]+-[0-9a-f]{16}|seen|latest\.json|\.[0-9a-f]{32}")  # the last is a draft
THREADS = 16


def store_resources(store: Store) -> Iterator[Resource]:
    """Yield the store's data in the order in which it is deleted, and what stays beside it."""
    experiment, root = store.experiment, store.root
    if (sticky := experiment.sticky) and (sticky.postgres or sticky.dynamodb):
        with Assignments(store) as assignments:
            if count := assignments.delete_all(dry_run=True):
                yield Resource(f"{count:,} sticky actions in {assignments}", assignments.delete_all)
            elif (root / "sticky").exists():
                yield Resource(f"the marker of sticky actions in {assignments}", assignments.delete_all)
    logs = {name for name in (*store.logs.decisions, *store.logs.rewards) if store.logs.owns(name)}
    ours = OTHER_NAMES | {name for name in logs if store.locate(name) != root}
    yield from _folder(root, "", ours)
    if dynamodb := experiment.aws.dynamodb:
        journal = DynamoJournal(store.session, dynamodb.table, experiment.name, root / "ledger")
        if journal.is_of_this_store() and (numbers := journal.numbers()):
            yield Resource(f"the ledger in {journal}", partial(journal.delete, numbers))
    if files := [file for file in (root / "ledger").files() if file != root / DELETED]:
        yield Resource(f"{root}/ledger", partial(_remove_files, files))
    yield Resource(f"{root / DELETED}, so that the DAG does not start the experiment afresh")
    for sentence in protection(root).describe():
        yield Resource(f"any copies in the bucket. {sentence.removesuffix('.')}")


def _folder(folder: Location, prefix: str, ours: set[str]) -> Iterator[Resource]:
    """Yield what lies in a folder of the store. `prefix` is its relative path, with a final slash."""
    for entry in sorted(folder.entries(), key=lambda entry: entry.location.path):
        place = Location(folder.fs, entry.location.path.rstrip("/"))
        name = prefix + place.name
        if name == "ledger":
            continue
        has_foreign = name in OUTPUT_FOLDERS and not all(
            _OUTPUT.fullmatch(inner.location.path.rstrip("/").rpartition("/")[2]) for inner in place.entries()
        )
        is_output = prefix[:-1] in OUTPUT_FOLDERS and _OUTPUT.fullmatch(place.name)
        if place.is_local and Path(place.path).is_symlink():
            yield Resource(f"{place}, a link")
        elif name in ours or is_output or (name in OUTPUT_FOLDERS and not has_foreign):
            yield Resource(str(place), partial(_remove_tree, place))
        elif entry.is_folder and (has_foreign or any(other.startswith(f"{name}/") for other in ours)):
            yield from _folder(place, f"{name}/", ours)
        else:
            yield Resource(f"{place}, which banditflow did not write")


def _remove_tree(place: Location) -> None:
    if place.is_local and Path(place.path).is_dir():
        shutil.rmtree(place.path)  # which follows no link
    else:
        _remove_files(place.files())


def _remove_files(files: list[Location]) -> None:
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(Location.remove, files))
