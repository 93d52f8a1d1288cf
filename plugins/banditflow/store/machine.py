"""What this machine keeps of a store: its spool folder, and records by which to notice that it has gone.

An empty mount looks like a new store, and an old copy like a sound one. Only a record outside the store
can tell them apart.
"""

import hashlib
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from banditflow.errors import DataError
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.ledger.state import State
from banditflow.store.store import Store

SPOOLS = "BANDITFLOW_SPOOLS"
LAST_GOOD = "last-good"  # the folder in the spool that has a copy of what was last served


class StoreGoneError(DataError):
    """The store, or a folder of logs, is not the one that this machine has used before."""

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
    spools = Path(os.environ.get(SPOOLS) or Path.home() / ".banditflow" / "spool")
    return spools / hashlib.sha256(experiment.store.encode()).hexdigest()[:16]


def spool_folders(store: Store) -> list[Path]:
    """Return each folder in which lines may wait. A local store may hold some that were spooled in it."""
    inside = Path(store.root.path, "spool")
    return [spool_folder(store), *([inside] if store.root.is_local and inside.is_dir() else [])]


def user_cache_file(store: Store, what: str) -> Location:
    """Return a file for this experiment in the user's cache folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Location.of(f"{cache}/banditflow/{digest([store.experiment.store, store.experiment.name])}.{what}")


class KnownStore:
    """The store as this machine knows it: its id, its ledger's length, and the log folders outside it.

    The id and the folders matter to those who log, so they lie in the spool, which outlasts a container.
    The length also matters on machines without a spool, so it lies in the user's cache.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._spool = store, Location.of(str(spool_folder(store)))
        self._length_file = user_cache_file(store, "length")

    def checked_state(self, *, remember: bool = True) -> State:
        """Return the ledger's state. Raise StoreGoneError if this machine has seen a longer ledger."""
        known_length = 0
        with suppress(OSError, ValueError):
            known_length = int(self._length_file.read() or 0)
        state = self._store.ledger.state()
        if state.length < known_length:
            raise StoreGoneError(
                f"The store {self._store.root} has {state.length:,} ledger entries, "
                f"where this machine has seen {known_length:,}"
            )
        if remember and state.length > known_length:
            with suppress(OSError):  # the home may be read-only
                self._length_file.replace(b"%d" % state.length)
        return state

    def require_same_id(self) -> None:
        """Raise StoreGoneError unless a local store has the id known here. A new store is given an id."""
        root = self._store.root
        if not root.is_local:
            return
        stored_id, known_id = root / "store-id", self._spool / "known-store-id"
        if not known_id.exists():
            has_seen_a_ledger = self._length_file.exists() or (self._spool / LAST_GOOD / "models").exists()
            if has_seen_a_ledger and not (root / "ledger").exists():
                raise _gone(root)
            with suppress(OSError):  # a server may only read its store, and a batch may lack a home
                stored_id.create(uuid.uuid4().hex.encode())
                known_id.create(stored_id.read_existing())
        if known_id.exists() and stored_id.read() != known_id.read():
            raise _gone(root)

    def require_log_folder(self, role: Role) -> Location | None:
        """Return the local folder that must exist for these logs, or None for a bucket.

        The folder is created the first time. If it has gone since, this raises StoreGoneError.
        """
        root, logs = self._store.root, self._store.logs.written(role)
        if not logs.is_local:
            return None
        if (folder := Path(logs.path)).is_relative_to(root.path):
            self.require_same_id()
            return root
        # No id is written into the user's folder. Record whether it is a mount, to notice an unmount later.
        mount_record = self._spool / f"known-place-{digest(logs.path)}"
        if not mount_record.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # a batch may lack a home
                mount_record.create(b"mounted" if os.path.ismount(folder) else b"")
        elif not folder.is_dir() or (mount_record.read() and not os.path.ismount(folder)):
            raise _gone(logs)
        return logs


def accept_store(store: Store) -> None:
    """Forget what this machine knows of the store, so that it is taken as it is. Unshipped lines stay."""
    folder = spool_folder(store)
    for record in folder.glob("known-*"):
        record.unlink()
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / LAST_GOOD)
    user_cache_file(store, "length").remove()


def _gone(folder: Location) -> StoreGoneError:
    return StoreGoneError(f"{folder} is gone, or is not the folder that this machine has used before")
