"""Find the files of a table that is a folder, and the columns in the names of their folders."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from banditflow.errors import DataError
from banditflow.formatting import truncated_list
from banditflow.storage.location import ListedFile, Location

# Hidden files, and what Spark, Hadoop, Athena and Redshift write beside their output.
MARKER = re.compile(
    r"\.|lost\+found|_(SUCCESS|temporary|(common_|spark_)?metadata|started_|committed_)"
    r"|.*(_\$folder\$|\.crc|\.metadata|-manifest\.csv)$|manifest$"
)
_DATA_SUFFIX = re.compile(
    r"\.(csv|tsv|parquet|pq|jsonl?|ndjson|dsjson|vw|orc|avro)(\.(gz|gzip|bz2|zstd?|snappy|lz4|xz|zip))?$",
    re.I,
)
_NO_SUFFIX = re.compile(r"[^.]*(\.\d[^.]*)*(\.txt)?(\.(gz|bz2|zstd?|snappy|lz4|deflate))?", re.I)
_LOG_FOLDERS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class TablePart(NamedTuple):
    """One file of a table."""

    location: Location
    partition: Mapping[str, str] = {}  # the columns that its folders give, as in segment=new/


class TableParts(NamedTuple):
    """The files of one table."""

    location: Location  # the folder, or the only file
    files: Sequence[TablePart]
    ignored: Sequence[str] = ()  # files in the folder that are neither parts nor markers

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about which files were read."""
        if self.ignored:
            yield f"Not read, since they are not named like parts: {truncated_list(self.ignored)}."


def parts_of(location: Location) -> TableParts:
    """Return a file, or the files in a folder in the order of their paths."""
    if not location.fs.isdir(location.path):
        return TableParts(location, [TablePart(location)])
    require_outside_table_format(location)
    root = location.path.rstrip("/")
    listed = data_files(Location(location.fs, root), lambda folder: not re.match("_[^=]*$", folder.name))
    files = [file.location for file in listed if not file.location.name.startswith("_")]
    files.sort(key=lambda file: file.path)
    parts = [file for file in files if _is_part(file.name)]
    parts = parts or [file for file in files if _NO_SUFFIX.fullmatch(file.name)]
    if not parts:
        raise DataError(f"{location} holds no CSV, Parquet or JSON-lines file that is not empty.")
    paths = {file.path for file in parts}
    return TableParts(
        location,
        [TablePart(file, partition_of(file.path.removeprefix(root).split("/")[:-1])) for file in parts],
        [file.path.removeprefix(f"{root}/") for file in files if file.path not in paths],
    )


def data_files(
    folder: Location, should_open: Callable[[Location], bool], above: tuple[str, ...] = ()
) -> Iterator[ListedFile]:
    """Yield the files under a folder that are neither markers nor empty. `above` stops a loop of links."""
    target = f"{os.path.realpath(folder.path) if folder.is_local else folder.path}/"
    if any(ancestor.startswith(target) for ancestor in above):
        return
    entries = folder.entries()
    _require_plain_files(folder, entries)
    for entry in entries:
        if entry.is_folder:
            inner = Location(folder.fs, entry.location.path.rstrip("/"))
            if not MARKER.match(inner.name) and should_open(inner):
                yield from data_files(inner, should_open, (*above, target))
        elif entry.size and not MARKER.match(entry.location.name):
            yield entry


def partition_of(folders: Sequence[str]) -> dict[str, str]:
    """Return the columns that folders such as segment=new stand for. An empty value is null."""
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(name): "" if value == _NULL_PARTITION else unquote(value) for name, value in pairs}


def without_date_folders(partition: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    """Return the columns of folders, without those that date a file, unless the user has `named` them."""
    arrival = {"dt", *(("year", "month", "day", "hour") if "year" in partition else ())}.difference(named)
    return {name: value for name, value in partition.items() if name not in arrival}


def _require_plain_files(folder: Location, entries: Sequence[ListedFile]) -> None:
    """Raise if a folder's listing shows a table format, whose files include replaced and deleted rows."""
    for entry in entries:
        name = entry.location.path.rstrip("/").rpartition("/")[2]
        if entry.is_folder and (kind := _table_format(name, entry.location)):
            raise DataError(
                f"{folder} is {kind} table, whose files also hold rows that were replaced or deleted. "
                "Read it with a query, or export it as plain Parquet."
            )


def require_outside_table_format(folder: Location) -> None:
    """Raise if a folder is the data, or one partition, of a Delta, Hudi or Iceberg table."""
    path = folder.path.rstrip("/")
    while (name := path.rpartition("/")[2]) == "data" or "=" in name:
        if not (path := path.rpartition("/")[0]):
            return
        with suppress(PermissionError):  # access may be granted to this folder alone
            parent = Location(folder.fs, path)
            _require_plain_files(parent, parent.entries())


def _table_format(name: str, folder: Location) -> str | None:
    if name == "metadata" and any(".metadata.json" in file.location.name for file in folder.entries()):
        return "an Iceberg"
    return _LOG_FOLDERS.get(name)


def _is_part(name: str) -> bool:
    """Return whether a file has a table's suffix, or has a number and no suffix, as in 0000_part_00."""
    return bool(_DATA_SUFFIX.search(name) or (_NO_SUFFIX.fullmatch(name) and re.search(r"\d", name)))
