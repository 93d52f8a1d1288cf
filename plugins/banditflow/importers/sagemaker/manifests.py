"""Expand a name given to `banditflow import` into the files that it stands for."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from banditflow.errors import DataError
from banditflow.storage.location import Location

MAX_MANIFEST_BYTES = 16 * 2**20
_DATA_SUFFIX = re.compile(r"\.(csv|tsv|parquet|pq|jsonl?|ndjson|dsjson|vw)(\.gz)?$", re.IGNORECASE)
_Entries = TypeAdapter(list[Any])


def files_of(location: Location, locate: Callable[[str], Location]) -> Iterator[Location]:
    """Yield the file itself, the data files in a folder, or the files that a SageMaker manifest lists."""
    if location.fs.isdir(location.path):
        yield from _data_files(location)
    elif not location.exists():
        raise DataError(f"{location} does not exist.")
    elif entries := _manifest(location):
        prefix, *keys = entries
        for key in keys:
            listed = _local_copy(location, key) or locate(f"{prefix.rstrip('/')}/{key}")
            yield from _data_files(listed) if listed.fs.isdir(listed.path) else [listed]
    else:
        yield location


def _data_files(folder: Location) -> list[Location]:
    files = [
        file
        for file in folder.files()
        if _DATA_SUFFIX.search(file.name) and not file.name.startswith((".", "_"))
    ]
    if not files:
        raise DataError(f"{folder} holds no .csv, .tsv, .parquet, .jsonl, .json or .vw file. Name the files.")
    # Skip empty files, which the orchestrator wrote for a split without rows.
    return [file for file in files if folder.fs.size(file.path)] or files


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
