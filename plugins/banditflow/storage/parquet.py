"""Open a Parquet file, tell damage from a disk or a bucket that is failing, and remove rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.errors import DataError
from banditflow.storage.location import RESTORE, Location


class MissingFileError(DataError):
    """A stored file is not there."""


@contextmanager
def open_parquet(file: Location, advice: str = RESTORE) -> Iterator[pq.ParquetFile]:
    """Open a file with a small buffer, so that reading a few rows fetches little.

    Raise DataError with the advice if the file is missing, or turns out to be damaged.
    """
    try:
        with file.open() as stream, damage_as_invalid():
            yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except FileNotFoundError:
        raise MissingFileError(f"{file} cannot be read, since it is missing. {advice}".strip()) from None
    except pa.ArrowInvalid as error:
        raise DataError(f"{file} cannot be read, since it is damaged ({error}). {advice}".strip()) from None


@contextmanager
def damage_as_invalid() -> Iterator[None]:
    """Raise ArrowInvalid for bytes that cannot be decoded, where Arrow raises an OSError with no errno."""
    try:
        yield
    except OSError as error:
        if type(error) is not OSError or error.errno or error.__cause__:
            raise
        raise pa.ArrowInvalid(" ".join(str(error).split())) from None


def without_rows(parquet: pq.ParquetFile, is_removed: np.ndarray, *, int96_times: bool = False) -> bytes:
    """Return a file's content without the marked rows, in the same compression."""
    remaining, sink = parquet.read().filter(~is_removed), pa.BufferOutputStream()
    for number, column in enumerate(remaining.schema):
        if pa.types.is_dictionary(column.type):  # re-encode, or the removed rows' values stay in it
            values = remaining[number].cast(column.type.value_type).dictionary_encode().cast(column.type)
            remaining = remaining.set_column(number, column, values)
    codec = parquet.metadata.row_group(0).column(0).compression.replace("UNCOMPRESSED", "NONE")
    pq.write_table(remaining, sink, compression=codec, use_deprecated_int96_timestamps=int96_times)
    return bytes(sink.getvalue())
