"""Expand a name given to `banditflow import` into the tables that it stands for."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.tables.folders import TableParts, parts_of

MAX_MANIFEST_BYTES = 16 * 2**20
_Entries = TypeAdapter(list[Any])


def tables_of(location: Location, locate: Callable[[str], Location]) -> Iterator[TableParts]:
    """Yield the file or the folder as a table, or else each that a SageMaker manifest lists."""
    if not location.fs.isdir(location.path):
        if not location.exists():
            raise DataError(f"{location} does not exist.")
        if entries := _manifest(location):
            prefix, *keys = entries
            for key in keys:
                yield parts_of(_local_copy(location, key) or locate(f"{prefix.rstrip('/')}/{key}"))
            return
    yield parts_of(location)


def _manifest(location: Location) -> list[str] | None:
    """Return a manifest's prefix and then its keys, or None if the file is no manifest."""
    with location.open() as file:
        start = file.read(200).removeprefix(codecs.BOM_UTF8)
        if not re.match(rb'\s*\[\s*\{\s*"prefix"', start):
            return None
        content = start + file.read(MAX_MANIFEST_BYTES)
    try:
        first, *keys = _Entries.validate_json(content)
        if not keys or not all(isinstance(key, str) for key in keys):
            raise DataError(f"{location} lists no keys after its prefix, or has a second prefix.")
    except ValidationError:
        raise DataError(
            f"{location} is not a manifest: a JSON array of a prefix and keys, up to 16 MiB."
        ) from None
    return [str(first["prefix"]), *keys]


def _local_copy(manifest: Location, key: str) -> Location | None:
    """Find a key in a downloaded copy of the bucket, if the manifest lies in one."""
    folder = manifest.path
    while manifest.is_local and (folder := folder.rpartition("/")[0]):
        if (copy := Location(manifest.fs, f"{folder}/{key}")).exists():
            return copy
    return None
