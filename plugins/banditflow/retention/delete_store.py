"""Find a store's data, to delete it. Files that banditflow did not write there stay."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from banditflow.storage.digests import DIGEST
from banditflow.storage.location import Location, remove_files
from banditflow.storage.versions import protection
from banditflow.store.assignments.assignments import FOLDER as STICKY_FOLDER
from banditflow.store.assignments.assignments import SQLITE_FOLDER, Assignments
from banditflow.store.ledger.dynamodb import TABLE_FILE, DynamoJournal
from banditflow.store.outputs import SCRATCH_FOLDER
from banditflow.store.store import DELETED, Store

# The folders of docs/formats.md, which may hold a user's files too. What banditflow puts into them has a
# digest in its name, or one of these names.
FOLDERS = dict.fromkeys(("joins", "models", "evaluations", "imports", "batches", "queries", "trials"), "")
FOLDERS |= {
    "assignments": r"assignments\.sqlite(-\w+)?|(opening|in-use)\.lock|machine-.*",
    "cache": r"ledger|logs(-\d+)?|cloudwatch",
    "catalogues": r"seen|latest\.json",
    "endpoint": "",
    "erased": rf"salt|progress|{DIGEST}\.json",
    "ledger": rf"\d{{10}}\.json|{TABLE_FILE}",
    "lift": "sums|units|latest",
    "limits": r"\d{12,13}",
    SCRATCH_FOLDER: "",
    "specs": "",
    "spool": r".*\.jsonl|shipping\.lock|last-good|known-.*",
    "sticky": "marker",
}
DELETED_WHOLE = {"decisions", "rewards", "store-id", "accepted"}  # whatever their files are named
_WITH_DIGEST = rf".*-{DIGEST}([-.].*)?|(\.|doctor-)[0-9a-f]{{32}}.*"  # or temporary, or doctor's


class Resource(NamedTuple):
    """Something that retiring an experiment removes, or else keeps."""

    name: str
    remove: Callable[[], object] | None = None


def store_resources(store: Store) -> Iterator[Resource]:
    """Yield the store's data in the order in which it is deleted, and what stays beside it."""
    experiment, root = store.experiment, store.root
    if experiment.sticky and experiment.sticky.is_remote:
        with Assignments(store) as assignments:
            if count := assignments.delete_all(dry_run=True):
                yield Resource(f"{count:,} sticky actions in {assignments}", assignments.delete_all)
            elif (root / STICKY_FOLDER).exists():
                yield Resource(f"the marker of sticky actions in {assignments}", assignments.delete_all)
    logs = {name for name in (*store.logs.decisions, *store.logs.rewards) if store.logs.owns(name)}
    ours = DELETED_WHOLE | {name for name in logs if store.locate(name) != root}
    yield from _folder_resources(root, "", ours)
    if dynamodb := experiment.aws.dynamodb:
        journal = DynamoJournal(store.session, dynamodb.table, experiment.name, root / "ledger")
        if journal.is_of_this_store() and (numbers := journal.numbers()):
            yield Resource(f"the ledger in {journal}", partial(journal.delete, numbers))
    in_ledger = [location for location in _children(root / "ledger") if location != root / DELETED]
    if files := [location for location in in_ledger if _has_our_name(location, "ledger")]:
        yield Resource(f"{root}/ledger", partial(remove_files, files))
    yield from (_kept_user_file(location) for location in in_ledger if not _has_our_name(location, "ledger"))
    yield Resource(f"{root / DELETED}, so that the DAG does not start the experiment afresh")
    for sentence in protection(root).describe():
        yield Resource(f"any copies in the bucket. {sentence.removesuffix('.')}")


def has_unnamed_database(store: Store) -> bool:
    """Return whether sticky actions were kept in PostgreSQL or DynamoDB, which the file no longer names."""
    if store.experiment.sticky and store.experiment.sticky.is_remote:
        return False
    return bool((store.root / STICKY_FOLDER).entries()) and not (store.root / SQLITE_FOLDER).exists()


def _folder_resources(folder: Location, prefix: str, ours: set[str]) -> Iterator[Resource]:
    """Yield what lies in a folder of the store. `prefix` is its relative path, with a final slash."""
    # SQLite's file outlasts the sticky marker, or a repeat would look for a database elsewhere.
    for location in sorted(_children(folder), key=lambda location: location.name == SQLITE_FOLDER):
        name = prefix + location.name
        if name == "ledger":  # it goes last
            continue
        may_hold_ours = name in FOLDERS or any(other.startswith(f"{name}/") for other in ours)
        if location.is_local and Path(location.path).is_symlink():
            yield Resource(f"{location}, a link")
        elif name in ours and any(
            location / marker in _children(location) for marker in ("ledger", "store-id")
        ):
            yield Resource(f"{location}, which is another store")
        elif name in ours or _has_our_name(location, prefix[:-1]) or _holds_only_our_files(location, name):
            yield Resource(str(location), location.remove_tree)
        elif may_hold_ours and _children(location) != [location]:
            yield from _folder_resources(location, f"{name}/", ours)
        else:
            yield _kept_user_file(location)


def _children(folder: Location) -> list[Location]:
    """List a folder. A file lists itself."""
    paths = {entry.location.path.rstrip("/") for entry in folder.entries()}
    return [Location(folder.fs, path) for path in sorted(paths)]


def _has_our_name(location: Location, folder: str) -> bool:
    """Return whether banditflow gives this name to what it writes into that folder of the store."""
    return folder in FOLDERS and bool(re.fullmatch(f"{_WITH_DIGEST}|{FOLDERS[folder]}", location.name))


def _holds_only_our_files(location: Location, name: str) -> bool:
    return name in FOLDERS and all(_has_our_name(inner, name) for inner in _children(location))


def _kept_user_file(location: Location) -> Resource:
    return Resource(f"{location}, which banditflow did not write")
