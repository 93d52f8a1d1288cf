"""Keep long observations on disk while their rows are in memory, and decode each when it is read."""

import os
import weakref
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.features.arrays import Features
from banditflow.features.selection import LazySelection
from banditflow.runtime import cached_property

SHORT_BYTES = 48  # texts this short stay in memory, since a reference would save nothing
LONG_BYTES = 1000  # texts this long always go to disk


class SpillFile:
    """A temporary file for long texts, and for all texts after the first `allowance` bytes."""

    def __init__(self, allowance: int = 100 * 2**20) -> None:
        self._allowance, self._bytes_seen, self._bytes_written = allowance, 0, 0

    def may_decode(self, texts: pa.ChunkedArray) -> bool:
        """Return whether these texts are all in memory, and small enough to decode at once."""
        return not self._bytes_written and texts.nbytes <= self._allowance and not _are_long(texts)

    def put(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the texts unchanged, or write them to disk and return "@start length" for each."""
        self._bytes_seen += texts.nbytes
        fit_in_memory = self._bytes_seen <= self._allowance and not _are_long(texts)
        are_short = texts.nbytes <= SHORT_BYTES * len(texts)
        if fit_in_memory or are_short or texts.null_count:
            return texts
        lengths = pc.binary_length(texts).to_numpy().astype(np.int64)
        starts = self._bytes_written + lengths.cumsum() - lengths
        self._file.writelines(texts.cast(pa.binary()).to_pylist())
        self._file.flush()
        self._bytes_written += int(lengths.sum())
        return pa.chunked_array([list(map("@{} {}".format, starts.tolist(), lengths.tolist()))], pa.string())

    def text(self, reference: str) -> str | bytes:
        """Return the text for a value that `put` returned."""
        if not reference.startswith("@"):
            return reference
        start, length = map(int, reference[1:].split())
        return os.pread(self._file.fileno(), length, start)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile(prefix="banditflow-")  # noqa: SIM115 - it lasts as long as any row does
        weakref.finalize(self, file.close)
        return file


def _are_long(texts: pa.ChunkedArray) -> bool:
    return bool(texts.nbytes > LONG_BYTES * len(texts) + 2**20)


class _DecodedTexts(Sequence[Features]):
    def __init__(self, texts: pa.ChunkedArray, spill: SpillFile) -> None:
        self._texts, self._spill = texts, spill

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, row: Any) -> Any:
        return from_json(self._spill.text(self._texts[row].as_py()))


def decoded_on_demand(texts: pa.ChunkedArray, spill: SpillFile) -> Sequence[Features]:
    """Return a sequence that decodes an observation when it is read. Text takes a seventh of the memory."""
    return LazySelection(_DecodedTexts(texts, spill), np.arange(len(texts)))
