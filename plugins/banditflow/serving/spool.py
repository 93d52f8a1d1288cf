"""Log lines on their way to the store.

A line is in a local file before its request is answered, so it outlives the process and an outage of
the store. A writer locks its open file; any file without a lock is ready to ship, by any worker.
"""

import fcntl
import hashlib
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import to_json

from banditflow.store.records import Role
from banditflow.store.store import Store


class Spool:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = _spool_folder(store)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._open: dict[Role, BinaryIO] = {}
        self._lock = threading.Lock()

    def write(self, role: Role, lines: Sequence[dict[str, Any]]) -> None:
        content = b"".join(to_json(line, inf_nan_mode="null") + b"\n" for line in lines)
        with self._lock:
            if role not in self._open:
                self._open[role] = self._start(role)
            try:
                self._open[role].write(content)
                self._open[role].flush()
            except OSError:
                self._open.pop(role).close()  # nothing may follow a torn line
                raise

    def ship(self) -> None:
        """Send all that has been written, oldest first, with what dead processes left behind."""
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()
        for path in sorted(self._folder.glob("*.jsonl")):
            try:
                file = path.open("rb")
            except FileNotFoundError:  # another worker has just shipped it
                continue
            with file:
                if _try_lock(file):
                    self._send(path.name, file.read())
                    path.unlink(missing_ok=True)

    def _start(self, role: Role) -> BinaryIO:
        name = f"{self._store.clock():%Y-%m-%d-%H}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.{role}"
        draft = self._folder / name
        file = draft.open("xb")
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(self._folder / f"{name}.jsonl")  # shippers see it only once it is locked
        return file

    def _send(self, name: str, content: bytes) -> None:
        role: Role = "rewards" if name.endswith(".rewards.jsonl") else "decisions"
        # The hour of its first line, so that a file shipped twice lands on itself.
        hour = "/".join(name.split("-")[:4])
        # A last line without its newline was never acknowledged.
        if whole := content[: content.rfind(b"\n") + 1]:
            self._store.append_logs(role, f"{hour}/{name}", whole)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _spool_folder(store: Store) -> Path:
    experiment = store.experiment
    if experiment.serving.spool:
        return Path(experiment.serving.spool) / experiment.name
    if store.root.is_local:
        return Path(store.root.path) / "spool"
    return Path.home() / ".banditflow" / "spool" / hashlib.sha256(experiment.store.encode()).hexdigest()[:16]
