"""What a bucket keeps of objects that were overwritten or deleted: old versions, and soft deletes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from fsspec.asyn import sync

from banditflow.storage.buckets import KEYS_PER_PAGE, cloud_of
from banditflow.storage.location import Location
from banditflow.storage.session import error_code


class Protection(NamedTuple):
    """A bucket's settings for deleted data. A field is None if these credentials may not read it."""

    versioned: bool | None = False
    soft_delete_days: float | None = 0

    def describe(self) -> list[str]:
        """Return a sentence for each way in which deleted data may stay."""
        sentences = []
        if self.versioned:
            sentences.append("The bucket keeps old versions of what is deleted, until its rules expire them.")
        elif self.versioned is None:
            sentences.append("These credentials cannot tell whether the bucket keeps old versions.")
        if self.soft_delete_days:
            sentences.append(f"Soft delete keeps what is deleted for {self.soft_delete_days:g} days.")
        elif self.soft_delete_days is None:
            sentences.append("These credentials cannot tell whether the bucket has soft delete.")
        return sentences


class OldVersion(NamedTuple):
    """A version of an object that was overwritten or deleted.

    `read` and `delete` raise PermissionError if they are refused, and FileNotFoundError if it has gone.
    """

    file: Location
    id: str
    changed: float  # when the object was last written or deleted, in epoch seconds
    read: Callable[[], bytes]
    delete: Callable[[], object]


def protection(folder: Location) -> Protection:
    """Return the settings of a folder's bucket. If they cannot be read, its newest file shows versioning."""
    return Protection() if folder.is_local else _BY_SCHEME[cloud_of(folder.fs).scheme](folder).protection()


def old_versions(folder: Location) -> Iterator[OldVersion]:
    """Yield every version under a bucket's folder but the current ones. PermissionError may be raised."""
    return _BY_SCHEME[cloud_of(folder.fs).scheme](folder).old_versions()


class _Versions(ABC):
    """Reads one cloud's bucket settings, and lists the old versions under a folder."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._fs = folder, folder.fs
        self._bucket, _, self._prefix = f"{folder.path}/".partition("/")

    @abstractmethod
    def protection(self) -> Protection: ...

    @abstractmethod
    def old_versions(self) -> Iterator[OldVersion]: ...

    def _file(self, key: str) -> Location:
        return Location(self._fs, f"{self._bucket}/{key}")

    def _newest_key(self) -> str | None:
        newest = max(self._folder.walk(), key=lambda entry: entry.modified, default=None)
        return newest.location.path.partition("/")[2] if newest else None


class _S3(_Versions):
    def protection(self) -> Protection:
        try:
            # Any status counts, since a bucket whose versioning is suspended still has its old versions.
            versioning = self._fs.call_s3("get_bucket_versioning", Bucket=self._bucket)
            return Protection(versioned="Status" in versioning)
        except PermissionError:
            key = self._newest_key()
            head = key and self._fs.call_s3("head_object", Bucket=self._bucket, Key=key)
            return Protection(versioned="VersionId" in head if head else None)
        except OSError as error:
            if error_code(error.__cause__) != "NotImplemented":  # by a service that only resembles S3
                raise
            return Protection()

    def old_versions(self) -> Iterator[OldVersion]:
        cursor: dict[str, str] = {}
        changed: dict[str, datetime] = {}  # by key, the time of its latest version or delete marker
        while True:
            page = self._fs.call_s3(
                "list_object_versions", Bucket=self._bucket, Prefix=self._prefix, **cursor
            )
            versions = page.get("Versions", ())
            last_key = cursor.get("KeyMarker", "")  # of the page before; its versions may go on in this one
            changed = {key: at for key, at in changed.items() if key == last_key}
            changed |= {
                item["Key"]: item["LastModified"]
                for item in (*versions, *page.get("DeleteMarkers", ()))
                if item["IsLatest"]
            }
            for item in versions:
                if not item["IsLatest"]:
                    address = {"Bucket": self._bucket, "Key": item["Key"], "VersionId": item["VersionId"]}
                    yield OldVersion(
                        self._file(item["Key"]),
                        item["VersionId"],
                        changed.get(item["Key"], item["LastModified"]).timestamp(),
                        partial(sync, self._fs.loop, self._read, address),
                        partial(self._fs.call_s3, "delete_object", **address),
                    )
            if not page.get("IsTruncated"):
                return
            cursor = {"KeyMarker": page["NextKeyMarker"], "VersionIdMarker": page["NextVersionIdMarker"]}

    async def _read(self, address: dict[str, str]) -> bytes:
        async with (await self._fs._call_s3("get_object", **address))["Body"] as body:
            return bytes(await body.read())


class _Gcs(_Versions):
    def protection(self) -> Protection:
        try:
            bucket = self._call("GET", "b/{}", json_out=True)
        except PermissionError:
            return Protection(versioned=None, soft_delete_days=None)
        seconds = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
        versioning = bucket.get("versioning")  # once it has been on, old versions may remain
        return Protection(versioned=versioning is not None, soft_delete_days=seconds / 86400)

    def old_versions(self) -> Iterator[OldVersion]:
        page: dict[str, Any] = {"nextPageToken": None}
        while "nextPageToken" in page:
            options = {
                "prefix": self._prefix,
                "maxResults": KEYS_PER_PAGE,
                "pageToken": page["nextPageToken"],
            }
            page = self._call("GET", "b/{}/o", versions="true", json_out=True, **options)
            for item in page.get("items", ()):
                if "timeDeleted" in item:
                    name, generation = item["name"], item["generation"]
                    yield OldVersion(
                        self._file(name),
                        generation,
                        datetime.fromisoformat(item["timeDeleted"]).timestamp(),
                        partial(self._content, name, generation),
                        partial(self._call, "DELETE", "b/{}/o/{}", name, generation=generation),
                    )

    def _content(self, name: str, generation: str) -> bytes:
        return bytes(self._call("GET", "b/{}/o/{}", name, generation=generation, alt="media")[1])

    def _call(self, method: str, path: str, *names: str, **options: Any) -> Any:
        try:
            return self._fs.call(method, path, self._bucket, *names, **options)
        except OSError as error:
            if str(error).startswith("Forbidden"):  # gcsfs has no class for status 403
                raise PermissionError(str(error)) from error
            raise


class _Azure(_Versions):
    def protection(self) -> Protection:
        """Only the management API has the setting for versions, but a blob shows whether it has one."""
        versioned = days = None
        if key := self._newest_key():
            versioned = bool(self._call(self._container.get_blob_client(key).get_blob_properties).version_id)
        with suppress(PermissionError):
            policy = self._call(self._fs.service_client.get_service_properties)["delete_retention_policy"]
            days = policy.days if policy and policy.enabled else 0
        return Protection(versioned, days)

    def old_versions(self) -> Iterator[OldVersion]:
        async def listed() -> list[Any]:
            blobs = self._container.list_blobs(name_starts_with=self._prefix, include=["versions"])
            return [blob async for blob in blobs if blob.version_id and not blob.is_current_version]

        for blob in self._call(listed):
            yield OldVersion(
                self._file(blob.name),
                blob.version_id,
                float("inf"),  # Azure does not say when a blob was deleted
                partial(self._call, self._download, blob.name, blob.version_id),
                partial(self._call, self._container.delete_blob, blob.name, version_id=blob.version_id),
            )

    @property
    def _container(self) -> Any:
        return self._fs.service_client.get_container_client(self._bucket)

    async def _download(self, name: str, version: str) -> bytes:
        return bytes(await (await self._container.download_blob(name, version_id=version)).readall())

    def _call(self, method: Callable[..., Any], *arguments: str, **options: str) -> Any:
        from azure.core.exceptions import HttpResponseError

        try:
            return sync(self._fs.loop, method, *arguments, **options)
        except HttpResponseError as error:
            if error.status_code == 404:
                raise FileNotFoundError(error.reason) from error
            if error.status_code in (403, 409):  # the second for a legal hold or an immutability policy
                raise PermissionError(error.reason) from error
            raise


_BY_SCHEME: dict[str, type[_Versions]] = {"s3": _S3, "gs": _Gcs, "az": _Azure}
