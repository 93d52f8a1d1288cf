"""What is kept outside a store: a machine's spool folder, and records by which to notice that it has gone.

An empty mount looks like a new store, and an old copy like a sound one. Only a record outside the store
can tell them apart.
"""

import hashlib
import logging
import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

from banditflow.config.experiment import Experiment
from banditflow.config.loading import COMMIT_FOLDER, read_yaml
from banditflow.errors import ConfigError, DataError
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.ledger.state import State
from banditflow.store.store import Memory, Store

log = logging.getLogger(__name__)
SPOOLS = "BANDITFLOW_SPOOLS"
LAST_GOOD = "last-good"  # the folder in the spool that has a copy of what was last served
ACCEPTED = "accepted"  # the file in the store that says when a person last accepted it
_RELEASE_FOLDER = re.compile(rf"(?<=/releases/)[^/]+(?=/)|{COMMIT_FOLDER}")  # one for each deploy


class StoreGoneError(DataError):
    """The store, or a folder of logs, is not the one that has been used before."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}. Mount or restore it. If it is right as it is now, stop this machine's servers "
            "and run `banditflow accept-store` on the experiment's file."
        )


def spool_folder(store: Store) -> Path:
    """Return the folder for unshipped lines. By default it is outside the store, so it outlasts an outage."""
    experiment = store.experiment
    if experiment.serving.spool:
        return Path(experiment.serving.spool) / experiment.name
    return _all_spools() / hashlib.sha256(experiment.store.encode()).hexdigest()[:16]


def _all_spools() -> Path:
    return Path(os.environ.get(SPOOLS) or Path.home() / ".banditflow" / "spool")


def spool_folders(store: Store) -> list[Path]:
    """Return each folder in which lines may wait. A local store may hold some that were spooled in it."""
    inside = Path(store.root.path, "spool")
    return [spool_folder(store), *([inside] if store.root.is_local and inside.is_dir() else [])]


def spooled_role(name: str) -> Role:
    """Return whether a spool's file of this name holds decisions or rewards."""
    return "rewards" if ".rewards." in name else "decisions"


class MachineMemory:
    """What this machine remembers of a store, in files.

    The `known-` keys matter to those who log, so they lie in the spool, which outlasts a container.
    The others also matter on machines without a spool, so they lie in the user's cache.
    """

    holder = "this machine"

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, key: str) -> str | None:
        """Return what was written under this key."""
        with suppress(OSError):
            return self.file(key).read_existing().decode(errors="replace")
        return None

    def write(self, key: str, value: str) -> None:
        """Keep a text under this key, if this user may write there."""
        with suppress(OSError):
            self.file(key).replace(value.encode())

    def file(self, key: str) -> Location:
        """Return the file of a key."""
        if key.startswith("known-"):
            return Location.of(str(spool_folder(self._store) / key))
        experiment, cache = self._store.experiment, os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return Location.of(f"{cache}/banditflow/{digest([experiment.store, experiment.name])}.{key}")


def memory_of(store: Store) -> Memory:
    """Return where this process keeps what it knows of the store."""
    return store.memory or MachineMemory(store)


class KnownStore:
    """The store as it is remembered: its id, its ledger's length, and the log folders outside it."""

    def __init__(self, store: Store) -> None:
        self._store, self._memory = store, memory_of(store)

    def checked_state(self, *, remember: bool = True) -> State:
        """Return the ledger's state. Raise StoreGoneError if a longer one was seen, or another folder."""
        root, ledger, known_length = self._store.root, self._store.ledger, 0  # raises if it was deleted
        if self.has_id():
            self.require_same_id()
        with suppress(ValueError):
            known_length = int(self._memory.read("length") or 0)
        state = ledger.state()
        if state.length < known_length:
            raise StoreGoneError(
                f"The store {root} has {state.length:,} ledger entries, "
                f"where {self._memory.holder} has seen {known_length:,}"
            )
        if remember and state.length > known_length:
            self._memory.write("length", str(state.length))
        return state

    def has_id(self) -> bool:
        """Return whether the store is a folder whose id is remembered."""
        return self._store.root.is_local and self._memory.read("known-store-id") is not None

    def require_same_id(self) -> None:
        """Raise StoreGoneError unless a local store has the id known here. A new store is given an id."""
        root = self._store.root
        if not root.is_local:
            return
        stored_id, known_id = root / "store-id", self._memory.read("known-store-id")
        if known_id is not None and stored_id.read() == known_id.encode():
            return
        self._store.require_not_deleted()
        if known_id is not None:
            raise self._gone(root)
        has_served = (spool_folder(self._store) / LAST_GOOD / "models").exists()
        if (has_served or self._memory.read("length")) and not (root / "ledger").exists():
            raise self._gone(root)
        with suppress(OSError):  # a server may only read its store
            stored_id.create(uuid.uuid4().hex.encode())
            self._memory.write("known-store-id", stored_id.read_existing().decode())

    def require_log_folder(self, role: Role) -> Location | None:
        """Return the local folder that must exist for these logs, or None for a bucket.

        The folder is created the first time. If it has gone since, this raises StoreGoneError.
        """
        root, logs = self._store.root, self._store.logs.server_location(role)
        if not logs.is_local:
            return None
        if (folder := Path(logs.path)).is_relative_to(root.path):
            self.require_same_id()
            return root
        # No id is written into the user's folder. Record whether it is a mount, to notice an unmount later.
        key = f"known-place-{digest(logs.path)}"
        if (was_mounted := self._memory.read(key)) is None:
            folder.mkdir(parents=True, exist_ok=True)
            self._memory.write(key, "mounted" if os.path.ismount(folder) else "")
        elif not folder.is_dir() or (was_mounted and not os.path.ismount(folder)):
            raise self._gone(logs)
        return logs

    def _gone(self, folder: Location) -> StoreGoneError:
        return StoreGoneError(
            f"{folder} is gone, or is not the folder that {self._memory.holder} has used before"
        )


def load_for_deciding(file: Path, port: int | None = None) -> Experiment:
    """Load an experiment. Raise ConfigError if a new checkout of its file has moved a relative `store`.

    A name is not enough to recognise the experiment, since unrelated projects may share one. It must also
    have the same path, apart from links and a release's folder; or with `sticky`, be served on the same port.
    """
    experiment = Experiment.load(file)
    if "://" in experiment.store:
        return experiment
    as_written, path = read_yaml(file)["store"], _RELEASE_FOLDER.sub("*", str(absolute_with_links(file)))
    for identity in (path, port) if port and experiment.sticky else (path,):
        with suppress(OSError):  # this user may not write there
            record = Location.of(f"{_all_spools()}/stores-{digest([experiment.name, as_written, identity])}")
            if experiment.store in (used := (record.read() or b"").decode().splitlines()):
                continue
            if used and not _may_replace(used[-1], Store(experiment)):
                raise ConfigError(
                    f"store is {as_written!r}, which has moved with the file from {used[-1]} to "
                    f"{experiment.store}. The models and any sticky actions would be left behind, so give "
                    "the old store's absolute path. If this is another project, or should start afresh, run "
                    f"`banditflow accept-store {file}` once."
                )
            record.replace("\n".join([*used, experiment.store]).encode())
    return experiment


def absolute_with_links(file: Path) -> Path:
    """Return an absolute path that keeps the links by which the shell has reached the working folder."""
    shell_folder = Path(os.environ.get("PWD", ""))
    is_current = not file.is_absolute() and shell_folder.resolve() == Path.cwd()
    return (shell_folder / file if is_current else file).absolute()


def _may_replace(old_folder: str, store: Store) -> bool:
    """Return whether a person has accepted the store, or has moved the old one here."""
    old_store = Store(store.experiment.model_copy(update={"store": old_folder}))
    old_id = MachineMemory(old_store).read("known-store-id")
    has_old_id = old_id is not None and (store.root / "store-id").read() == old_id.encode()
    return bool(accepted_at(store)) or (has_old_id and not Path(old_folder).exists())


def accept_store(store: Store) -> None:
    """Have this machine and Airflow take the store as it is. Unshipped lines stay."""
    folder = spool_folder(store)
    for record in folder.glob("known-*"):
        record.unlink()
    Location.of(str(folder / LAST_GOOD)).remove_tree()
    MachineMemory(store).file("length").remove()
    try:  # Airflow's Variables are out of a command's reach, so its tasks look for this file
        (store.root / ACCEPTED).replace(b"%d" % time.time_ns())
    except OSError as error:  # a server may only read its store
        log.warning("Airflow is not told, since the store cannot be written from here: %s", error)


def accepted_at(store: Store) -> int:
    """Return when a person last accepted the store, in nanoseconds; 0 if nobody has."""
    content = (store.root / ACCEPTED).read() or b""
    return int(content) if content.isdigit() else 0
