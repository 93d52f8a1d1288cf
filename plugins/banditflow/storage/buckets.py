"""Where the file systems of S3, Google Cloud Storage and Azure Blob Storage differ."""

from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO, ClassVar, cast

from fsspec.asyn import sync

from banditflow.storage.session import error_code

KEYS_PER_PAGE = 1000  # of a listing
_PRESERVED_HEADERS = (
    *("ContentType", "ContentEncoding", "Metadata", "StorageClass"),
    *("ServerSideEncryption", "SSEKMSKeyId"),
)


class S3:
    """The operations on S3. Subclasses override those that differ in other clouds."""

    scheme: ClassVar[str] = "s3"
    version_key: ClassVar[str] = "ETag"  # in a listing's entries
    modified_key: ClassVar[str] = "LastModified"
    seconds_between_writes: ClassVar[float] = 0  # to one name

    def read(self, fs: Any, path: str) -> bytes:
        """Return an object's content."""
        return bytes(fs.cat_file(path, max_concurrency=1))  # one GET, with no HEAD before it

    def open(self, fs: Any, path: str) -> BinaryIO:
        """Open an object for reading."""
        return cast(BinaryIO, fs.open(path, "rb"))

    def keys_after(self, fs: Any, bucket: str, prefix: str, key: str) -> list[str]:
        """Return one page of the keys with this prefix that sort after `key`."""
        page = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, StartAfter=key)
        return [item["Key"] for item in page.get("Contents", ())]

    def is_bucket_missing(self, fs: Any, bucket: str, error: FileNotFoundError) -> bool:
        """Return whether the error means that the bucket is missing, and not only the object."""
        return error_code(error.__cause__) == "NoSuchBucket"

    def overwrite(self, fs: Any, path: str, content: bytes, version: str) -> bool:
        """Replace an object's content but keep its headers. Return False if its version has changed."""
        bucket, _, key = path.partition("/")
        head = fs.call_s3("head_object", Bucket=bucket, Key=key)
        headers = {name: head[name] for name in _PRESERVED_HEADERS if head.get(name)}
        try:
            fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content, IfMatch=version, **headers)
        except OSError as error:
            if error_code(error.__cause__) == "PreconditionFailed":
                return False
            raise
        return True


class _OtherCloud(S3, ABC):
    def open(self, fs: Any, path: str) -> BinaryIO:
        """Download an object with a Content-Encoding whole, since a range of it cannot be read."""
        file = fs.open(path, "rb")
        if not self._is_encoded(file.details):
            return cast(BinaryIO, file)
        file.close()
        with NamedTemporaryFile(prefix="banditflow-") as copy:
            self._download(fs, path, copy.name)
            return Path(copy.name).open("rb")

    @abstractmethod
    def _is_encoded(self, details: dict[str, Any]) -> bool: ...

    @abstractmethod
    def _download(self, fs: Any, path: str, target: str) -> None: ...

    def overwrite(self, fs: Any, path: str, content: bytes, version: str) -> bool:
        """Write unconditionally, since these libraries cannot make a write depend on the version."""
        fs.pipe_file(path, content)
        return True


class Gcs(_OtherCloud):
    """Google Cloud Storage."""

    scheme, version_key, modified_key = "gs", "generation", "mtime"
    seconds_between_writes = 1

    def read(self, fs: Any, path: str) -> bytes:
        return bytes(fs.cat_file(path))

    def keys_after(self, fs: Any, bucket: str, prefix: str, key: str) -> list[str]:
        page = fs.call(
            "GET", "b/{}/o", bucket, prefix=prefix, startOffset=key, maxResults=KEYS_PER_PAGE, json_out=True
        )
        return [item["name"] for item in page.get("items", ()) if item["name"] > key]

    def is_bucket_missing(self, fs: Any, bucket: str, error: FileNotFoundError) -> bool:
        try:
            _list_once(fs, bucket)
        except FileNotFoundError:
            return True
        return False

    def _is_encoded(self, details: dict[str, Any]) -> bool:
        return bool(details.get("contentEncoding"))

    def _download(self, fs: Any, path: str, target: str) -> None:
        fs.get_file(path, target, concurrency=1)


class Azure(_OtherCloud):
    """Azure Blob Storage."""

    scheme, version_key, modified_key = "az", "etag", "last_modified"

    def keys_after(self, fs: Any, bucket: str, prefix: str, key: str) -> list[str]:
        """Azure cannot start a listing at a name, so this reads all names in the folder."""
        from azure.core.exceptions import ResourceNotFoundError

        async def listed() -> list[str]:
            names = fs.service_client.get_container_client(bucket).list_blob_names(name_starts_with=prefix)
            return [name async for name in names if name > key]

        try:
            return list(sync(fs.loop, listed))[:KEYS_PER_PAGE]
        except ResourceNotFoundError as error:
            raise FileNotFoundError(bucket) from error

    def is_bucket_missing(self, fs: Any, bucket: str, error: FileNotFoundError) -> bool:
        return getattr(error.__cause__ or error.__context__, "error_code", None) == "ContainerNotFound"

    def _is_encoded(self, details: dict[str, Any]) -> bool:
        return bool(details["content_settings"]["content_encoding"])

    def _download(self, fs: Any, path: str, target: str) -> None:
        """Download the blob compressed, since the library would decompress each part of it separately."""

        async def download(file: BinaryIO) -> None:
            blob = fs.service_client.get_blob_client(*path.split("/", 1))
            await (await blob.download_blob(decompress=False)).readinto(file)

        with Path(target).open("wb") as file:
            sync(fs.loop, download, file)


@lru_cache(maxsize=100)
def _list_once(fs: Any, bucket: str) -> None:
    """Raise FileNotFoundError if the bucket is missing. A read raises the same for a missing object."""
    fs.call("GET", "b/{}/o", bucket, maxResults=1, json_out=True)


_BY_PROTOCOL = {"s3": S3(), "gs": Gcs(), "gcs": Gcs(), "abfs": Azure(), "az": Azure()}


def cloud_of(fs: Any) -> S3:
    """Return the operations for a cloud's file system."""
    return _BY_PROTOCOL[fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]]
