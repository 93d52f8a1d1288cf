"""Where decisions are logged. A local folder that has gone, or an empty mount in its place, is not made anew.

Only something outside a store can tell an empty mount from a new store, so the spool's folder remembers it.
"""

import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from banditflow.errors import DataError
from banditflow.monitoring.infrastructure import memory_of
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.spool_folder import spool_folder
from banditflow.store.store import Store

STORE_ID = "store-id"
LAST_GOOD = "last-good"
REMEDY = (
    "Mount or restore it. If it is right as it is now, stop this machine's servers "
    "and run `banditflow accept-store` on the experiment's file."
)


def accept_store(store: Store) -> None:
    """Forget what this machine has seen of the store, so that it is taken as it is. Unshipped lines stay."""
    folder = spool_folder(store)
    for known in folder.glob("known-*"):
        known.unlink()
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / LAST_GOOD)
    memory_of(store, "length").remove()


class Destination:
    """The store, and each log location outside it, as this machine first saw them."""

    def __init__(self, store: Store) -> None:
        self._store, self._memory = store, Location.of(str(spool_folder(store)))

    def deliver(self, role: Role, name: str, lines: bytes, keep: Callable[[bytes], None]) -> None:
        self._store.logs.append(role, name, lines, self.require(role), keep)
        self.require(role)  # or the lines have just gone into an empty mount

    def require(self, role: Role) -> Location | None:
        """Give the local folder that these logs lie in, or raise DataError. It is made the first time."""
        root, place = self._store.root, self._store.logs.written(role)
        if not place.is_local:
            return None
        if not Path(place.path).is_relative_to(root.path):
            return self._require_outside(place)
        self.require_store()
        return root

    def require_store(self) -> None:
        """Raise DataError if a local store is not the one that this machine knows."""
        root, known = self._store.root, self._memory / f"known-{STORE_ID}"
        if not root.is_local:
            return
        if not known.exists():
            if self._has_seen_a_ledger() and not (root / "ledger").exists():
                raise _away(root)
            with suppress(OSError):  # a server may only read its store, and a batch may lack a home
                (root / STORE_ID).create(uuid.uuid4().hex.encode())
                known.create((root / STORE_ID).read_existing())
        if known.exists() and (root / STORE_ID).read() != known.read():
            raise _away(root)

    def _has_seen_a_ledger(self) -> bool:
        return (self._memory / LAST_GOOD / "models").exists() or memory_of(self._store, "length").exists()

    def _require_outside(self, place: Location) -> Location:
        """The user's own folder gets no id. But an empty mount point gives itself away, as no mount."""
        known, folder = self._memory / f"known-place-{digest(place.path)}", Path(place.path)
        if not known.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # a batch may lack a home
                known.create(b"mounted" * os.path.ismount(folder))
        elif not folder.is_dir() or (known.read() and not os.path.ismount(folder)):
            raise _away(place)
        return place


def _away(place: Location) -> DataError:
    return DataError(f"{place} is gone, or is not the folder that this machine has used before. {REMEDY}")
