"""A stretch of a file's rows, with their cells as the file has them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditflow.tables.columns import UnreadableColumnError, to_values

BLOCK_BYTES = 2 * 2**20
BLOCK_ROWS = 50_000


class Row(NamedTuple):
    """One row of a table, as the file has it."""

    line: int  # where it ends; in Parquet, its number
    cells: dict[str, Any]  # by column, as the file spells it
    fault: str | None = None  # why it has no cells
    line_count: int = 1  # a quoted cell may span several lines


@dataclass
class Block:
    """Rows that follow each other in one file. CSV and Parquet give `columns`, and JSON lines `objects`."""

    lines: np.ndarray  # where each row ends
    columns: dict[str, pa.Array] = field(default_factory=dict)
    objects: list[dict[str, Any]] | None = None
    faults: dict[int, str] = field(default_factory=dict)  # by row, why it has no cells
    line_counts: dict[int, int] = field(default_factory=dict)  # of the rows that span several lines

    def __len__(self) -> int:
        return len(self.lines)

    def rows(self) -> Iterator[Row]:
        """Yield the rows one by one."""
        objects = self._as_objects() if self.objects is None else self.objects
        for row, (line, cells) in enumerate(zip(self.lines.tolist(), objects, strict=False)):
            fault = self.faults.get(row)
            yield Row(line, {} if fault else cells, fault, self.line_counts.get(row, 1))

    def _as_objects(self) -> Iterator[dict[str, Any]]:
        values = []
        for name, column in self.columns.items():
            try:
                values.append(to_values(column))
            except UnreadableColumnError as error:
                raise UnreadableColumnError(*error.args, name) from None
        rows = zip(*values, strict=True) if values else repeat(())
        return (dict(zip(self.columns, cells, strict=True)) for cells in rows)
