"""A chunk of a file's rows, with their cells as the file has them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import to_json

from banditflow.errors import DataError
from banditflow.storage.arrays import to_values

CHUNK_BYTES = 2 * 2**20
CHUNK_ROWS = 50_000
TOO_LONG = "it is over 4 MiB. Remove or shorten it."
Format = Literal["csv", "jsonl", "parquet"]


class LineError(DataError):
    """One line of a table is wrong."""

    def __init__(self, source: object, line: int, problem: str) -> None:
        super().__init__(str(source), line, problem)
        self.source, self.line, self.problem = source, line, problem

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.problem}"


class CellFormat(NamedTuple):
    """How a column's values are written."""

    format: Format
    separator: str = ","


class Row(NamedTuple):
    """One row of a table, as the file has it."""

    line: int  # where it ends; in Parquet, its number
    cells: dict[str, Any]  # by column, as the file spells it
    fault: str | None = None  # why it has no cells
    line_count: int = 1  # a quoted cell may span several lines

    def as_json(self) -> bytes:
        """Return the cells as a JSON object, whatever their types."""
        return to_json(self.cells, bytes_mode="hex", fallback=str)


@dataclass
class RawChunk:
    """Rows that follow each other in one file. CSV and Parquet give `columns`, and JSON lines `objects`."""

    cell_format: CellFormat
    lines: np.ndarray  # where each row ends
    columns: dict[str, pa.Array] = field(default_factory=dict)
    objects: list[dict[str, Any]] | None = None
    faults: dict[int, str] = field(default_factory=dict)  # by row, why it has no cells
    line_counts: dict[int, int] = field(default_factory=dict)  # of the rows that span several lines
    partition_columns: Collection[str] = ()  # the columns that the names of folders give, as text
    in_utc: Collection[str] = ()  # the paths of times that are in UTC, though their type has no zone

    def __len__(self) -> int:
        return len(self.lines)

    def names(self) -> list[str]:
        """Return the names of the columns, or all the keys of the JSON lines."""
        return list(dict.fromkeys(name for cells in self.objects or [self.columns] for name in cells))

    def rows(self) -> Iterator[Row]:
        """Yield the rows one by one."""
        values = zip(*map(to_values, self.columns.values()), strict=True) if self.columns else repeat(())
        objects = self.objects or (dict(zip(self.columns, cells, strict=True)) for cells in values)
        for row, (line, cells) in enumerate(zip(self.lines.tolist(), objects, strict=False)):
            fault = self.faults.get(row)
            yield Row(line, {} if fault else cells, fault, self.line_counts.get(row, 1))
