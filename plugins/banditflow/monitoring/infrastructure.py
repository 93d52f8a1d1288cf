"""Check what the ledger cannot tell: whether the store, the server and the catalogue are sound."""

from datetime import datetime, timedelta
from typing import Any

import httpx

from banditflow.errors import BanditflowError
from banditflow.messages.message import Message
from banditflow.store.catalogues import Catalogue
from banditflow.store.erase_progress import ErasureProgress, describe_left
from banditflow.store.ledger.records import Level
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import from_ms

ASK_SECONDS = 5
CATCH_UP = timedelta(minutes=1)  # for a server to load a new revision


def server_fault(store: Store, state: State) -> Message | None:
    """Return a message if the server is down, serves another experiment, or is behind the ledger."""
    experiment = store.experiment
    if not (server := experiment.serving.url or (experiment.aws.endpoint and experiment.aws.endpoint.name)):
        return None
    try:
        answer = _ask(store)
        name, revision = answer["experiment"], int(answer["revision"])
    except (httpx.HTTPError, ConnectionError, ValueError, KeyError, TypeError) as error:
        return Message.of("server_down", server=server, error_type=type(error).__name__)
    if name != experiment.name:
        return Message.of("server_of_other_experiment", server=server, experiment=str(name)[:200])
    due = [change.serving.revision for change in state.deployments if change.at < store.clock() - CATCH_UP]
    if due and revision < due[-1]:
        return Message.of("server_behind", server=server, served=revision, revision=state.serving.revision)
    return None


def catalogue_fault(store: Store) -> tuple[Level, Message] | None:
    """Return a level and a message if the catalogue cannot be read."""
    if not store.experiment.catalogue:
        return None
    try:
        if not (fault := (catalogue := Catalogue(store)).fault()):
            return None
        if version := catalogue.last_good():
            return "warning", Message.of("catalogue_stale", version=version, error=str(fault))
    except (OSError, BanditflowError) as error:
        return "warning", Message.of("catalogue_unreachable", error=str(error))
    return "alarm", Message.of("catalogue_unusable", error=str(fault))


def first_logged(store: Store) -> datetime | None:
    """Return when one of the first files of decisions was written."""
    for name in store.logs.decisions:
        entries = store.locate(name).entries()
        for _ in range(10):  # links may lead in a circle
            if not (
                entries := [entry for entry in entries if not entry.location.name.startswith((".", "_"))]
            ):
                break
            if not (first := min(entries, key=lambda entry: entry.location.name)).is_folder:
                return from_ms(round(first.modified * 1000))
            entries = first.location.entries()
    return None


def _ask(store: Store) -> Any:
    if url := store.experiment.serving.url:
        return httpx.get(f"{url}/model", timeout=ASK_SECONDS).raise_for_status().json()
    from banditflow.backends.aws.endpoint import ask_model

    assert store.experiment.aws.endpoint
    return ask_model(store.session, store.experiment.aws.endpoint.name)


def unfinished_erasure(store: Store, state: State, *, look_around: bool) -> Message | None:
    """Return a message if an erasure is unfinished. Without `look_around`, only the ledger is read."""
    if any(not erasure.done for erasure in state.erasures.values()):
        return Message.of("erasure_running")
    if look_around and state.erasures and (left := ErasureProgress.load(store.root).left):
        return Message.of("erasure_blocked", obstacles=describe_left(left))
    return None
