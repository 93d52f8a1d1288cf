"""A batch's decisions. They lie in its own folder until they are logged, and then in the logs alone."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.store.erased import Erased
from banditflow.store.outputs import Manifest, folder_of
from banditflow.store.store import Store


class BatchResult(BaseModel):
    """The result in a batch's manifest."""

    rows: int
    contexts: str  # the digest of the requests
    decided_at: datetime
    erased: int = 0  # further rows, which were left out


class StoredBatch:
    """Reads and logs the decisions of a published batch."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.id, self.about = manifest.id, BatchResult.model_validate(manifest.result)
        self._erased = Erased(store.root)

    def rows(self) -> int:
        """Return the number of decisions, without those of units that have been erased since."""
        return sum(part.count(b"\n") for part in self.parts()) if self._erased else self.about.rows

    def parts(self) -> Iterator[bytes]:
        """Yield the decisions as JSON lines, one file at a time."""
        return map(self._part, sorted(self._manifest.files))

    def log(self) -> None:
        """Write the decisions to the logs once, and delete the batch's copy if the logs will keep them."""
        store, logged = self._store, self._store.root / folder_of(self.id) / "logged"
        if not logged.exists():
            for file in sorted(self._manifest.files):
                store.logs.append("decisions", self._log_name(file), self._part(file))
            logged.create(b"")
        # Firehose cuts and names files in its own way, and logs outside the store may expire.
        if not store.experiment.aws.firehose and store.logs.owns(store.logs.decisions[0]):
            for file in self._manifest.files:
                if (store.logs.written("decisions") / self._log_name(file)).exists():
                    with suppress(PermissionError):  # a role that may only write keeps both
                        (store.root / self._manifest.path(file)).remove()

    def _log_name(self, file: str) -> str:
        return f"{self.about.decided_at:%Y/%m/%d/%H}/{self.id}-{file}"

    def _part(self, file: str) -> bytes:
        location = self._store.root / self._manifest.path(file)
        if (part := location.read()) is None:
            logged = self._store.logs.written("decisions") / self._log_name(file)
            if (part := logged.read()) is not None:
                location = logged
        if part is not None and self._erased.refresh():  # an erasure makes the checksums wrong
            return self._erased.without(part)
        if part is None or hashlib.sha256(part).hexdigest() != self._manifest.files[file]:
            fault = "is missing, from the logs too" if part is None else "fails its checksum"
            raise DataError(f"{location} {fault}, so the batch cannot be repeated. Restore it from a backup.")
        return part
