"""Recognise and unpack gzip by a file's content, since its name need not say that it is packed."""

import gzip
import zlib
from typing import IO, cast

GZIP_MAGIC = b"\x1f\x8b"
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a reader of the file's content, which unpacks gzip whatever the file's name."""
    is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
