"""A file or folder, on disk or in object storage."""

import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from stat import S_ISDIR
from typing import Any, BinaryIO, Self, TypeVar, cast

from fsspec.implementations.local import LocalFileSystem

from banditflow.errors import BanditflowError, ConfigError, DataError
from banditflow.storage.buckets import cloud_of
from banditflow.storage.session import Session, error_code

REMOVAL_THREADS = 16
RESTORE = "Restore it from a backup."  # the usual advice about a stored file that is lost or damaged
_COPY_BYTES = 2**20
_Method = TypeVar("_Method", bound=Callable[..., Any])


class BucketError(OSError):
    """A cloud's library has failed with an exception of its own, which is this one's cause."""


@contextmanager
def _as_os_error(place: object) -> Iterator[None]:
    """Give a bucket's faults the class of a disk's, so that callers need not know each cloud's library."""
    try:
        yield
    except (OSError, BanditflowError):
        raise
    except Exception as error:
        advice = "`banditflow doctor` checks the whole set-up."
        raise BucketError(f"{place}: {type(error).__name__}: {str(error).rstrip('.')}. {advice}") from error


def _raising_os_errors(method: _Method) -> _Method:
    @wraps(method)
    def wrapped(location: "Location", *arguments: Any, **options: Any) -> Any:
        if location.is_local:
            return method(location, *arguments, **options)
        with _as_os_error(location):
            return method(location, *arguments, **options)

    return cast(_Method, wrapped)


@dataclass(frozen=True)
class ListedFile:
    """One line of a folder's listing."""

    location: "Location"
    is_folder: bool
    size: int
    version: str  # changes when the content does
    modified: float  # in epoch seconds


@dataclass(frozen=True)
class Location:
    """A path on a file system, with the same operations and the same OSErrors on disk and in a bucket."""

    fs: Any
    path: str

    @classmethod
    def of(cls, url: str, session: Session | None = None) -> Self:
        """Return the location of a local path or of a URL such as s3://bucket/key."""
        if "://" not in url:
            return cls(LocalFileSystem(), url)
        scheme, _, path = url.partition("://")
        with _as_os_error(url):  # Google's looks for credentials at once
            return cls((session or Session()).file_system(scheme), path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else f"{cloud_of(self.fs).scheme}://{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @_raising_os_errors
    def exists(self) -> bool:
        """Return whether there is a file or folder here."""
        return bool(self.fs.exists(self.path))

    @_raising_os_errors
    def open(self) -> BinaryIO:
        """Open the file for reading."""
        if self.is_local:
            return Path(self.path).open("rb")
        file = cloud_of(self.fs).open(self.fs, self.path)
        file.read = _as_os_error(self)(file.read)  # type: ignore[method-assign]  # it fetches as it reads
        return file

    @_raising_os_errors
    def read_existing(self) -> bytes:
        """Return the file's content, or raise FileNotFoundError."""
        if self.is_local:
            return Path(self.path).read_bytes()
        return cloud_of(self.fs).read(self.fs, self.path)

    def read(self) -> bytes | None:
        """Return the file's content, or None if there is no such file."""
        try:
            return self.read_existing()
        except FileNotFoundError as error:
            self._require_bucket(error)
            return None

    @_raising_os_errors
    def entries(self) -> list[ListedFile]:
        """List a folder, following links. A file lists itself, and a missing folder is empty."""
        if self.is_local:
            return self._local_entries()
        try:
            listing = self.fs.ls(self.path, detail=True)
        except FileNotFoundError as error:
            self._require_bucket(error)
            return []
        cloud = cloud_of(self.fs)
        return [
            ListedFile(
                Location(self.fs, info["name"]),
                is_folder=info["type"] == "directory" or info["name"].endswith("/"),
                size=info["size"] or 0,
                version=str(info.get(cloud.version_key)),
                modified=info[cloud.modified_key].timestamp() if info.get(cloud.modified_key) else 0,
            )
            for info in listing
            # A bucket may list the folder itself, in either of two forms.
            if info["name"] != f"{self.path}/" and (info["name"], info["type"]) != (self.path, "directory")
        ]

    def files(self) -> list["Location"]:
        """Return the locations of the files that `walk` yields, sorted."""
        return sorted((entry.location for entry in self.walk()), key=lambda file: file.path)

    def walk(self) -> Iterator[ListedFile]:
        """Yield every file at or under this place. Links to folders are not followed."""
        for entry in self.entries():
            if not entry.is_folder:
                yield entry
            elif not (self.is_local and Path(entry.location.path).is_symlink()):
                yield from entry.location.walk()

    @_raising_os_errors
    def names_after(self, name: str) -> list[str]:
        """Return the names in this folder that sort after `name`; from a bucket, the first thousand."""
        if self.is_local:
            with suppress(FileNotFoundError):
                return [other for other in os.listdir(self.path) if other > name]  # noqa: PTH208 - far quicker
            return []
        bucket, _, prefix = f"{self.path}/".partition("/")
        try:
            keys = cloud_of(self.fs).keys_after(self.fs, bucket, prefix, prefix + name)
        except FileNotFoundError as error:
            self._require_bucket(error)
            raise
        return [key.removeprefix(prefix) for key in keys]

    @_raising_os_errors
    def create(self, content: bytes) -> bool:
        """Write the whole file unless it exists. Of several racing writers, one gets True."""
        try:
            if self.is_local:
                with self.temporary_file(content) as temporary:
                    os.link(temporary, self.path)
            else:
                self.fs.pipe_file(self.path, content, mode="create")
        except OSError as error:
            if isinstance(error, FileExistsError) or error_code(error.__cause__) == "PreconditionFailed":
                return False
            raise
        return True

    @_raising_os_errors
    def replace(
        self, content: bytes | Path, under: "Location | None" = None, temporary_suffix: str = ""
    ) -> None:
        """Write bytes or copy a local file, so that a reader sees all of the old content or of the new.

        Missing folders are made, but never the folder `under`.
        """
        if self.is_local:
            with self.temporary_file(content, under, temporary_suffix) as temporary:
                temporary.replace(self.path)
        elif isinstance(content, Path):
            self.fs.put_file(str(content), self.path)  # a bucket shows an object only once it is whole
        else:
            self.fs.pipe_file(self.path, content)

    def download(self, target: Path) -> None:
        """Copy the file to this machine."""
        with self.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)

    @_raising_os_errors
    def remove(self) -> None:
        """Delete the file, unless another process just has."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    @_raising_os_errors
    def remove_tree(self) -> None:
        """Delete the file or the whole folder, if there is one. Links inside a folder are not followed."""
        if self.is_local and Path(self.path).is_dir():
            shutil.rmtree(self.path)
        else:  # unlike `walk`, this takes no request for each folder, and finds the markers of folders too
            remove_files(Location(self.fs, path) for path in self.fs.find(self.path))

    @contextmanager
    def temporary_file(
        self, content: bytes | Path, under: "Location | None" = None, suffix: str = "", mode: int = 0o666
    ) -> Iterator[Path]:
        """Write the content to a hidden file beside this local one, for the caller to move into place."""
        path = Path(self.path).with_name(f".{uuid.uuid4().hex}{suffix}")
        if under:  # make only the folders below it, so that this fails if it has gone
            for folder in reversed(path.parents[: path.parents.index(Path(under.path))]):
                folder.mkdir(exist_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            source = content.open("rb") if isinstance(content, Path) else io.BytesIO(content)
            with source, open(path, "xb", opener=partial(os.open, mode=mode)) as file:
                shutil.copyfileobj(source, file, _COPY_BYTES)
                file.flush()
                os.fsync(file.fileno())
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _local_entries(self) -> list[ListedFile]:
        try:
            paths = [child.path for child in os.scandir(self.path)]
        except (FileNotFoundError, NotADirectoryError):
            paths = [self.path]
        entries = []
        for path in paths:
            try:
                stat = os.stat(path)  # noqa: PTH116 - far quicker
            except FileNotFoundError:
                if Path(path).is_symlink() and not Path(path).name.startswith("."):
                    raise DataError(
                        f"{path} is a link to {Path(path).readlink()}, which is not there. "
                        "Mount or restore that, or remove the link."
                    ) from None
                continue  # a temporary file that has been renamed since
            location, is_folder, mtime = Location(self.fs, path), S_ISDIR(stat.st_mode), stat.st_mtime
            entries.append(ListedFile(location, is_folder, stat.st_size, version=str(mtime), modified=mtime))
        return entries

    @_raising_os_errors
    def _require_bucket(self, error: FileNotFoundError) -> None:
        """Raise ConfigError if the bucket is missing, so that a typo does not pass for an empty store."""
        if not self.is_local and cloud_of(self.fs).is_bucket_missing(
            self.fs, self.path.partition("/")[0], error
        ):
            raise ConfigError(f"{self}: there is no such bucket. Create it, or correct its name.") from None


def remove_files(files: Iterable[Location]) -> None:
    """Delete files, several at a time."""
    with ThreadPoolExecutor(REMOVAL_THREADS) as threads:
        list(threads.map(Location.remove, files))


@dataclass(frozen=True)
class InMemoryFile(Location):
    """A file as it was at one moment, for readers that open it several times."""

    content: bytes = field(repr=False)

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)

    def read_existing(self) -> bytes:
        return self.content


class StoreFolder:
    """A store's folder, and the places that are named relative to it."""

    def __init__(self, url: str, session: Session | None = None) -> None:
        self._url, self.session = url, session or Session()
        self.root = Location.of(url, self.session)
        self.cache = self.root / "cache"

    def name_of(self, url: str) -> str:
        """Return a place as it is recorded: relative if it is in the store, so that the store can move."""
        return url.removeprefix(f"{self._url}/")

    def locate(self, name: str) -> Location:
        """Return the location of a recorded name."""
        return Location.of(name, self.session) if name.startswith("/") or "://" in name else self.root / name
