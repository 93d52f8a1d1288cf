"""The Parquet files of an output's rows: one of the local join or an import, or those that Athena wrote."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow.parquet as pq

from banditflow.storage.location import Location
from banditflow.store.outputs import Manifest

ROWS_FILE, UNLOADED_ROWS = "rows.parquet", "part=rows/"


def holds_rows(path: str) -> bool:
    return path.rpartition("/")[2] == ROWS_FILE or f"/{UNLOADED_ROWS}" in f"/{path}"


def row_files(root: Location, manifest: Manifest) -> list[Location]:
    return [root / manifest.path(name) for name in sorted(manifest.files) if holds_rows(name)]


@contextmanager
def opened(file: Location) -> Iterator[pq.ParquetFile]:
    """Without a buffer, a whole row group's column would be fetched for its first rows."""
    with file.open() as stream:
        yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


MALFORMED_FILE, SET_ASIDE_FILE = "malformed.jsonl", "set_aside.parquet"
