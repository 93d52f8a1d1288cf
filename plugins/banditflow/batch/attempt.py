"""The files of a batch that is being decided. Tasks on different workers pass their results in them."""

import io
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from banditflow.errors import DataError
from banditflow.learners.share_limits import Prices
from banditflow.storage.location import Location
from banditflow.store.ledger.records import Serving
from banditflow.store.outputs import folder_of

# An erasure rewrites the Parquet files, which have a column unit_id. The others hold no ids and no features.
PartitionFile = Literal[
    "rows.parquet", "scores.npz", "groups.npz", "drawn.npz", "answers.parquet", "done.json"
]
_File = PartitionFile | Literal["plan.json", "draw.json"]
_Record = TypeVar("_Record", bound=BaseModel)
_Arrays = TypeVar("_Arrays", bound=tuple[Any, ...])


class Shard(NamedTuple):
    """One of several equal shares of a batch's partitions, numbered from 0."""

    number: int = 0
    of: int = 1

    def select(self, partitions: Iterable[Any]) -> list[Any]:
        """Return this shard's partitions."""
        return sorted(partitions)[self.number :: self.of]


class BatchPlan(BaseModel):
    """The models, catalogue and time that all partitions use, whatever is deployed meanwhile."""

    batch_id: str
    contexts: str  # the digest of the requests
    rows: int  # with those of erased units
    partitions: list[int] = Field(alias="parts")  # for each, the number of rows before it
    decided_at: datetime
    serving: Serving
    catalogue: str | None  # its version
    prices: dict[str, Prices]
    settings: str  # a digest of those that affect a decision
    erased: str  # the version of the erased units that the partitions leave out


class JointDraw(BaseModel):
    """The result of the draw under `max_share`, apart from each partition's own."""

    scales: dict[str, float]
    redrawn: dict[int, int]  # by its number, the group of each row that was drawn with a later partition


class PartitionSummary(BaseModel):
    """The summary of a partition's lines."""

    checksum: str
    rows: int
    repeats: int
    empty: int
    passed_over: int


class Attempt:
    """One attempt at a batch: a folder of log lines, which a manifest will name, and one of working files."""

    def __init__(
        self, folder: Location, attempt_id: str | None = None, *, is_temporary: bool = False
    ) -> None:
        self.id, self.is_temporary = attempt_id or uuid.uuid4().hex[:12], is_temporary
        self._lines, self._work = folder / self.id, folder / f"{self.id}-work"

    @classmethod
    def in_store(cls, root: Location, batch_id: str, attempt_id: str | None = None) -> Self:
        """Return an attempt that several workers share. Without an id, it is a new one."""
        return cls(root / folder_of(batch_id), attempt_id)

    def lines(self, partition: int) -> Location:
        """Return the file of a partition's log lines."""
        return self._lines / lines_file_name(partition)

    def file(self, name: _File, partition: int | None = None) -> Location:
        """Return a working file of one partition, or of the whole batch."""
        return self._work / (name if partition is None else f"{partition:012d}.{name}")

    def write(self, file: Location, content: bytes | BaseModel | pa.Table | tuple[Any, ...]) -> bool:
        """Write a file whole, unless an earlier try has. Return whether this one did."""
        encoded = _encoded(content)
        if not self.is_temporary:
            return file.create(encoded)
        Path(file.path).parent.mkdir(exist_ok=True)
        Path(file.path).write_bytes(encoded)  # without waiting for the disk, since a crash loses the folder
        return True

    def record(self, shape: type[_Record], name: _File, partition: int | None = None) -> _Record:
        """Read a JSON file."""
        return shape.model_validate_json(self._read(name, partition))

    def table(self, name: _File, partition: int) -> pa.Table:
        """Read a Parquet file."""
        return pq.ParquetFile(pa.BufferReader(self._read(name, partition))).read(use_threads=False)

    def rows(self, partitions: Iterable[int]) -> Iterator[pa.Table]:
        """Read the checked rows, a partition at a time."""
        return (self.table("rows.parquet", partition) for partition in partitions)

    def arrays(self, shape: type[_Arrays], name: _File, partition: int) -> _Arrays:
        """Read a named tuple of arrays."""
        with np.load(io.BytesIO(self._read(name, partition)), allow_pickle=False) as saved:
            return shape(*saved.values())

    def remove_work(self, partitions: Iterable[int] | None = None) -> None:
        """Delete the working files of these partitions, or all that are left."""
        with suppress(PermissionError):  # a role that may only write leaves them to `prune`
            if partitions is None:
                self._work.remove_tree()
            for partition, name in product(partitions or (), get_args(PartitionFile)):
                self.file(name, partition).remove()

    def _read(self, name: _File, partition: int | None) -> bytes:
        if (content := (file := self.file(name, partition)).read()) is None:
            raise DataError(
                f"{file} is missing, so the batch cannot go on. Clear its task `split` to start anew."
            )
        return content


def lines_file_name(partition: int) -> str:
    """Return the name of the file that has a partition's log lines."""
    return f"{partition:012d}.jsonl"


def _encoded(content: bytes | BaseModel | pa.Table | tuple[Any, ...]) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, BaseModel):
        return content.model_dump_json(by_alias=True).encode()
    buffer = io.BytesIO()
    if isinstance(content, tuple):
        np.savez(buffer, *content)
    else:
        pq.write_table(content, buffer, use_dictionary=["file", "options"], write_statistics=False)
    return buffer.getvalue()
