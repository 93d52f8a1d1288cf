"""What the ledger cannot tell: whether the store, the server and the catalogue are sound."""

import os
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import httpx

from banditflow.errors import BanditflowError
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.catalogues import Catalogue
from banditflow.store.erase_progress import ErasureProgress, describe_left
from banditflow.store.ledger.records import Level
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import from_ms

ASK_SECONDS = 5
CATCH_UP = timedelta(minutes=1)  # for a server to load a new revision


def memory_of(store: Store, what: str) -> Location:
    """A file on this machine, since a store that has gone cannot say that it once was there."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Location.of(f"{cache}/banditflow/{digest([store.experiment.store, store.experiment.name])}.{what}")


def lost_entries(store: Store, state: State, *, remember: bool = True) -> str | None:
    """Say what is wrong if the ledger is shorter than this machine has seen it."""
    memory = memory_of(store, "length")
    with suppress(OSError, ValueError):  # such as a home that cannot be written
        if (known := int(memory.read() or 0)) > state.length and (
            length := store.ledger.state().length
        ) < known:
            return (
                f"The store {store.root} has {length:,} ledger entries, "
                f"where this machine has seen {known:,}. "
                "Mount or restore it. If you meant to start afresh, run `banditflow accept-store` here."
            )
        if remember and state.length > known:
            memory.replace(b"%d" % state.length)
    return None


def server_fault(store: Store, state: State) -> str | None:
    experiment = store.experiment
    if not (server := experiment.serving.url or (experiment.aws.endpoint and experiment.aws.endpoint.name)):
        return None
    try:
        answer = _ask(store)
        name, revision = answer["experiment"], int(answer["revision"])
    except (httpx.HTTPError, ConnectionError, ValueError, KeyError, TypeError) as error:
        return (
            f"The server {server} does not answer ({type(error).__name__}), "
            "so applications get no decisions. "
            "Start it, or correct its address."
        )
    if name != experiment.name:
        return f"The server {server} serves the experiment {str(name)[:200]!r}. Correct serving.url."
    due = [each.serving.revision for each in state.deployments if each.at < store.clock() - CATCH_UP]
    if due and revision < due[-1]:
        return (
            f"The server {server} serves revision {revision}, but the ledger is at {state.serving.revision}. "
            "It cannot reach the store or load the model: read its log."
        )
    return None


def catalogue_fault(store: Store) -> tuple[Level, str] | None:
    if not store.experiment.catalogue:
        return None
    try:
        if not (fault := (catalogue := Catalogue(store)).fault()):
            return None
        if version := catalogue.last_good():
            return (
                "warning",
                f"The catalogue cannot be read, so its last good version, {version}, stays in use. {fault}",
            )
    except (OSError, BanditflowError) as error:
        return "warning", f"The catalogue cannot be reached from here: {error}. Check the way to it."
    return "alarm", f"The catalogue cannot be read, so nothing can be decided. {fault}"


def first_logged(store: Store) -> datetime | None:
    """When one of the first files of decisions was written."""
    for name in store.logs.decisions:
        entries = store.locate(name).entries()
        for _ in range(10):  # links may lead in a circle
            if not (entries := [each for each in entries if not each.location.name.startswith((".", "_"))]):
                break
            if not (first := min(entries, key=lambda each: each.location.name)).is_folder:
                return from_ms(round(first.modified * 1000))
            entries = first.location.entries()
    return None


def _ask(store: Store) -> Any:
    if url := store.experiment.serving.url:
        return httpx.get(f"{url}/model", timeout=ASK_SECONDS).raise_for_status().json()
    from banditflow.backends.aws.endpoint import ask_model

    assert store.experiment.aws.endpoint
    return ask_model(store.session, store.experiment.aws.endpoint.name)


def unfinished_erasure(store: Store, state: State, *, look_around: bool) -> str | None:
    """What is left of an erasure, in words. Without `look_around`, by the ledger alone."""
    if any(not erasure.done for erasure in state.erasures.values()):
        return (
            "An erasure is running or was interrupted, so the store still holds some of its units. "
            "The next run finishes it, and so does `banditflow prune`."
        )
    if look_around and state.erasures and (left := ErasureProgress.load(store.root).left):
        return f"An erasure is not finished, and each run tries again. {describe_left(left)}"
    return None
