"""Observations that wait as text, in memory or on disk. As objects, they take about seven times as much."""

import os
import weakref
from collections.abc import Sequence
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.caching import cached_property
from banditflow.features.arrays import Features
from banditflow.learners.items import Picked

SHORT, LONG = 48, 1000  # bytes of a text that is not worth a place on disk, and of one never decoded ahead


class SpillFile:
    """Long texts, and all past `allowance` bytes, go to a temporary file. "@start length" stands for each."""

    def __init__(self, allowance: int = 100 * 2**20) -> None:
        self._allowance, self._seen, self._written = allowance, 0, 0

    def may_decode(self, texts: pa.ChunkedArray) -> bool:
        return not self._written and texts.nbytes <= self._allowance and not _are_long(texts)

    def put(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        self._seen += texts.nbytes
        if (
            (self._seen <= self._allowance and not _are_long(texts))
            or texts.nbytes <= SHORT * len(texts)
            or texts.null_count
        ):
            return texts
        lengths = pc.binary_length(texts).to_numpy().astype(np.int64)
        starts = self._written + lengths.cumsum() - lengths
        self._file.writelines(texts.cast(pa.binary()).to_pylist())
        self._file.flush()
        self._written += int(lengths.sum())
        return pa.chunked_array([list(map("@{} {}".format, starts.tolist(), lengths.tolist()))], pa.string())

    def text(self, held: str) -> str | bytes:
        if not held.startswith("@"):
            return held
        start, length = map(int, held[1:].split())
        return os.pread(self._file.fileno(), length, start)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile(prefix="banditflow-")  # noqa: SIM115 - it lasts as long as any row does
        weakref.finalize(self, file.close)
        return file


def _are_long(texts: pa.ChunkedArray) -> bool:
    return bool(texts.nbytes > LONG * len(texts) + 2**20)


class _Decoder(Sequence[Features]):
    def __init__(self, texts: pa.ChunkedArray, shelf: SpillFile) -> None:
        self._texts, self._shelf = texts, shelf

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, row: Any) -> Any:
        return from_json(self._shelf.text(self._texts[row].as_py()))


def decoded_on_demand(texts: pa.ChunkedArray, shelf: SpillFile) -> Sequence[Features]:
    return Picked(_Decoder(texts, shelf), np.arange(len(texts)))
