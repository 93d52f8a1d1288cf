"""The files of a batch that is being decided. Tasks on different workers hand their results on in them."""

import io
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.learners.share_limits import Prices
from banditflow.storage.location import Location
from banditflow.store.ledger.records import Serving
from banditflow.store.outputs import folder_of

# An erasure rewrites the Parquet files, which have a column unit_id. The others hold no ids and no features.
PartFile = Literal["rows.parquet", "scores.npz", "groups.npz", "drawn.npz", "answers.parquet", "done.json"]
_Record = TypeVar("_Record", bound=BaseModel)
_Arrays = TypeVar("_Arrays", bound=tuple[Any, ...])


class Shard(NamedTuple):
    """One of several equal shares of a batch's parts, numbered from 0."""

    number: int = 0
    of: int = 1

    def share(self, parts: Iterable[Any]) -> list[Any]:
        """Return this shard's parts."""
        return sorted(parts)[self.number :: self.of]


class Plan(BaseModel):
    """What all parts of a batch are decided by, whatever is deployed meanwhile."""

    batch_id: str
    contexts: str  # the digest of the requests
    rows: int  # with those of erased units
    parts: list[int]  # for each, the number of rows before it
    decided_at: datetime
    serving: Serving
    catalogue: str | None  # its version
    prices: dict[str, Prices]
    settings: str  # a digest of those that bear on a decision
    erased: str  # the version of the erased units that the parts leave out


class Draw(BaseModel):
    """The end of the draw under `max_share`."""

    scales: dict[str, float]
    redrawn: dict[int, int]  # by its number, the group of each row that was drawn with a later part


class DecidedPart(BaseModel):
    """The summary of a part's lines."""

    checksum: str
    rows: int
    repeats: int
    empty: int
    passed_over: int


class Draft:
    """One attempt at a batch: a folder of log lines, which a manifest will name, and one of working files."""

    def __init__(self, folder: Location, attempt: str, *, is_temporary: bool = False) -> None:
        self.attempt, self.is_temporary = attempt, is_temporary
        self._lines, self._work = folder / attempt, folder / f"{attempt}-work"

    @classmethod
    def in_store(cls, root: Location, batch_id: str, attempt: str) -> Self:
        """Return an attempt that several workers share."""
        return cls(root / folder_of(batch_id), attempt)

    def lines(self, part: int) -> Location:
        """Return the file of a part's log lines."""
        return self._lines / f"{part:012d}.jsonl"

    def file(self, name: PartFile | Literal["plan.json", "draw.json"], part: int | None = None) -> Location:
        """Return a working file of one part, or of the whole batch."""
        return self._work / (name if part is None else f"{part:012d}.{name}")

    def write(self, file: Location, content: bytes | BaseModel | pa.Table | tuple[Any, ...]) -> bool:
        """Write a file whole, unless an earlier try has. Return whether this one did."""
        encoded = _encoded(content)
        if not self.is_temporary:
            return file.create(encoded)
        Path(file.path).parent.mkdir(exist_ok=True)
        Path(file.path).write_bytes(encoded)  # without waiting for the disk, since a crash loses the folder
        return True

    def record(self, file: Location, shape: type[_Record]) -> _Record:
        """Read a JSON file."""
        return shape.model_validate_json(_read(file))

    def table(self, file: Location) -> pa.Table:
        """Read a Parquet file."""
        return pq.ParquetFile(pa.BufferReader(_read(file))).read(use_threads=False)

    def arrays(self, file: Location, shape: type[_Arrays]) -> _Arrays:
        """Read a named tuple of arrays."""
        with np.load(io.BytesIO(_read(file)), allow_pickle=False) as saved:
            return shape(*saved.values())

    def remove_work(self, parts: Iterable[int] | None = None) -> None:
        """Delete the working files of these parts, or all that are left."""
        named = (self.file(name, part) for part in parts or () for name in get_args(PartFile))
        with suppress(PermissionError):  # a role that may only write leaves them to `prune`
            for file in (entry.location for entry in self._work.walk()) if parts is None else named:
                file.remove()
        if parts is None and self._work.is_local:
            with suppress(OSError):
                Path(self._work.path).rmdir()


def _encoded(content: bytes | BaseModel | pa.Table | tuple[Any, ...]) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, BaseModel):
        return content.model_dump_json().encode()
    buffer = io.BytesIO()
    if isinstance(content, tuple):
        np.savez(buffer, *content)
    else:
        pq.write_table(content, buffer, use_dictionary=["file", "options"], write_statistics=False)
    return buffer.getvalue()


def _read(file: Location) -> bytes:
    if (content := file.read()) is None:
        raise DataError(
            f"{file} is missing, so the batch cannot go on. Clear its task `split` to start anew."
        )
    return content
