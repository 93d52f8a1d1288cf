"""Tell a damaged Parquet file from a disk or a bucket that is failing."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa


@contextmanager
def damage_as_invalid() -> Iterator[None]:
    """Raise ArrowInvalid for bytes that cannot be decoded, where Arrow raises an OSError with no errno."""
    try:
        yield
    except OSError as error:
        if type(error) is not OSError or error.errno or error.__cause__:
            raise
        raise pa.ArrowInvalid(" ".join(str(error).split())) from None
