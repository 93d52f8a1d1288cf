"""Log lines on their way to the store.

A line is in a local file before its request is answered, so it outlives the process and an outage of
the store. A writer locks its open file; any file without a lock is ready to ship, by any worker.
"""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple, get_args
from weakref import WeakSet

from banditflow.errors import ConfigError, DataError
from banditflow.logs.locations import TimesInName
from banditflow.schema import Role
from banditflow.serving.log_lines import Line, encode
from banditflow.serving.requests import RequestError
from banditflow.storage.location import Location
from banditflow.store.machine import SPOOLS, KnownStore, spool_folder, spool_folders, spooled_role
from banditflow.store.store import Store

FILE_BYTES = 16 * 2**20
_CANNOT_LOG = "Nothing can be logged, so requests are refused: the spool"
_LOCKED_FILES: WeakSet[FileIO] = WeakSet()


class _OpenFile(NamedTuple):
    file: FileIO
    name: str
    times: TimesInName  # the range of its lines' times, which goes into its final name


class Spool:
    """The local files in which a store's log lines wait to be shipped."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.folder = spool_folder(store)
        self.known_store = KnownStore(store)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"The spool {self.folder} cannot be made: {error.strerror}. "
                f"Set serving.spool or {SPOOLS} to a local folder outside the store."
            ) from None
        for role in get_args(Role):
            with suppress(OSError, DataError):  # shipping checks again, and reports the fault
                self.known_store.require_log_folder(role)
        self.limit = store.experiment.serving.spool_mb * 2**20
        self._open: dict[Role, _OpenFile] = {}
        self._lock = threading.Lock()
        self.keeps_files_open = True  # False once its engine has stopped, so that another can ship each line
        self.measure()

    def write(self, role: Role, lines: Sequence[Line]) -> None:
        """Write all of the lines, or none and raise RequestError."""
        content = encode(lines)
        with self._lock:
            if self.size + len(content) > self.limit:
                advice = "Bring the store back, or raise serving.spool_mb."
                raise RequestError(f"{_CANNOT_LOG} is full, at {self.size / 2**20:.1f} MiB. {advice}", 503)
            try:
                self._append(role, lines, content)
            except OSError as error:
                raise RequestError(f"{_CANNOT_LOG} cannot be written ({error.strerror}).", 503) from error
            self.size += len(content)

    def measure(self) -> int:
        """Update and return the number of bytes that wait, including those of other workers."""
        size = 0
        for path in self.folder.glob("*.jsonl"):
            with suppress(FileNotFoundError):  # shipped meanwhile
                size += path.stat().st_size
        self.size = size
        return size

    def close(self) -> None:
        """Close the open files, which makes them ready to ship. The next write opens a new one."""
        with self._lock:
            while self._open:
                self._close(next(iter(self._open)))

    def ship(self) -> None:
        """Send all that has been written, oldest first, with what dead processes left behind."""
        self.close()
        for folder in spool_folders(self._store):
            with locked(folder / "shipping.lock"):
                # Decisions go first, so that an erased unit's rewards are known as such.
                files = folder.glob("*.jsonl")
                for path in sorted(files, key=lambda path: (spooled_role(path.name) == "rewards", path)):
                    self._ship_if_closed(path)
        self.measure()

    def _ship_if_closed(self, path: Path) -> None:
        """Ship a file that has no writer. One that is renamed meanwhile goes in the next round."""
        try:
            file = FileIO(path)
        except FileNotFoundError:
            return
        with file:
            if _lock_file(file, wait=False) and path.exists():
                self._send(path, file.readall())
                path.unlink()

    def _append(self, role: Role, lines: Sequence[Line], content: bytes) -> None:
        if role not in self._open:
            self._open[role] = self._open_file(role)
        file, _, times = self._open[role]
        written = 0
        try:
            while written < len(content):
                written += file.write(content[written:])
        except OSError:
            try:
                file.truncate(file.tell() - written)
            finally:
                _release(self._open.pop(role).file)
            raise
        times.add(lines, written)
        if times.size > FILE_BYTES or not self.keeps_files_open:
            self._close(role)

    def _close(self, role: Role) -> None:
        """Give a file its final name and then unlock it, so that it always ships under the same name."""
        file, name, times = self._open.pop(role)
        with suppress(OSError):  # if the rename fails, it ships under its first name
            (self.folder / f"{name}.jsonl").rename(self.folder / f"{name}{times}.jsonl")
        _release(file)

    def _open_file(self, role: Role) -> _OpenFile:
        name = f"{self._store.clock():%Y-%m-%d-%H}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.{role}"
        unlisted = self.folder / name
        file = FileIO(unlisted, "x")
        _lock_file(file)
        unlisted.rename(self.folder / f"{name}.jsonl")  # shippers see it only once it is locked
        return _OpenFile(file, name, TimesInName())

    def _send(self, path: Path, content: bytes) -> None:
        """Deliver a file's lines. If only some get through, the file is left with the others."""
        name = path.name
        role = spooled_role(name)
        # File it under the hour in its name, so that a file shipped twice overwrites itself.
        hour = "/".join(name.split("-")[:4])
        # Drop a last line without its newline: its request was never answered.
        if complete_lines := content[: content.rfind(b"\n") + 1]:
            folder = self.known_store.require_log_folder(role)
            on_unsent = Location.of(str(path)).replace
            self._store.logs.append(role, f"{hour}/{name}", complete_lines, folder, on_unsent)
            self.known_store.require_log_folder(role)  # in case the lines have just gone into an empty mount


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock that one worker has at a time. It is released when its process ends."""
    with FileIO(path, "a") as file:
        _lock_file(file)
        try:
            yield
        finally:
            _release(file)


def _lock_file(file: FileIO, *, wait: bool = True) -> bool:
    """Lock a file against other workers, and return whether that succeeded."""
    _LOCKED_FILES.add(file)
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(file: FileIO) -> None:
    """Unlock and close. Closing alone would not end the lock while a forked process has a copy."""
    fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


def _close_inherited_files() -> None:
    """Close inherited files after a fork, so that the locks end if the parent dies."""
    for file in list(_LOCKED_FILES):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_files)
