"""Change a file that other programs may read or append to, and keep its owner and permissions."""

import fcntl
import os
import shutil
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from banditflow.errors import DataError
from banditflow.storage.buckets import cloud_of
from banditflow.storage.compression import GZIP_MAGIC
from banditflow.storage.location import ListedFile, Location

HOUR_SECONDS, DAY_SECONDS = 3600, 86400
_TO_SPACES = bytes(byte if byte in b"\r\n" else ord(" ") for byte in range(256))


class BusyFileError(DataError):
    """The file cannot be changed yet, since that would lose what another process writes."""

    def __init__(self, file: Location) -> None:
        super().__init__(f"{file} is being written")


def as_spaces(text: bytes) -> bytes:
    """Return spaces of the text's length, with its line breaks left in place."""
    return text.translate(_TO_SPACES)


def can_blank(file: Location) -> bool:
    """Return whether to change the file in place. Nobody appends to a read-only file, so that is replaced."""
    return file.is_local and bool(Path(file.path).stat().st_mode & 0o222)  # any write permission


def blank(file: Location, texts: Mapping[int, bytes]) -> None:
    """Overwrite the text at each offset with spaces. A process that has the file open goes on writing."""
    with Path(file.path).open("r+b", buffering=0) as opened:
        for offset, text in texts.items():
            spaces = as_spaces(text)
            if os.pread(opened.fileno(), len(text), offset) not in (text, spaces):
                raise BusyFileError(file)
            os.pwrite(opened.fileno(), spaces, offset)
        os.fsync(opened.fileno())


def rewrite(listed: ListedFile, content: bytes) -> None:
    """Replace the whole file, unless it has changed since it was listed or is open for writing."""
    file = listed.location
    if not file.is_local:
        require_unchanged(listed)
        if not cloud_of(file.fs).overwrite(file.fs, file.path, content, listed.version):
            raise BusyFileError(file)
        return
    path = Path(file.path)
    old, folder = path.stat(), Location.of(str(path.parent))
    with file.temporary_file(content, under=folder, mode=0o600) as temporary:
        if (old.st_uid, old.st_gid) != ((new := temporary.stat()).st_uid, new.st_gid):
            os.chown(temporary, old.st_uid, old.st_gid)
        shutil.copystat(path, temporary)  # with its access control list
        temporary.touch()
        if content.startswith(GZIP_MAGIC) and is_being_written(file):  # gzip can be appended to
            raise BusyFileError(file)
        require_unchanged(listed)
        temporary.replace(path)


def require_unchanged(listed: ListedFile) -> None:
    """Raise FileNotFoundError if the file has gone, and BusyFileError if it has changed since the listing."""
    current = [entry for entry in listed.location.entries() if entry.location.path == listed.location.path]
    if not current:
        raise FileNotFoundError(str(listed.location))
    if (current[0].size, current[0].version) != (listed.size, listed.version):
        raise BusyFileError(listed.location)


def is_being_written(file: Location) -> bool:
    """Return whether a process has the file open for writing. If the system cannot tell, go by its age."""
    if not file.is_local:
        return False
    with Path(file.path).open("rb", buffering=0) as opened:
        idle = time.time() - os.fstat(opened.fileno()).st_mtime
        try:
            # Linux grants a read lease only without writers. Its default signal, SIGIO, would kill us.
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return idle < DAY_SECONDS  # NFS may refuse a lease without any writer
        except (AttributeError, OSError):
            return idle < HOUR_SECONDS
    return False
