"""A small CSV file, whole and by column."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.tables.cells import as_number
from banditflow.tables.files import TableFile
from banditflow.tables.header import MissingColumnError, plain

MAX_CELLS = 50_000_000


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    lines: list[int]  # where in the file each row ends
    columns: dict[str, list[str]]  # by lower-case name, with underscores for spaces

    def number(self, text: str) -> float | None:
        return as_number(text, self.separator)

    def numbers(self, column: str, low: float = -np.inf, high: float = np.inf) -> NDArray[np.float64]:
        values = np.array([self.number(text) for text in self.columns[column]], dtype=float)
        wrong = ~(np.isfinite(values) & (values >= low) & (values <= high))
        if wrong.any():
            limits = f" from {low:g} to {high:g}" if np.isfinite(low) else ""
            raise self.fault(int(wrong.argmax()), column, f"give a number{limits}")
        return values

    def fault(self, row: int, column: str, remedy: str) -> DataError:
        return DataError(
            f"{self.path}, line {self.lines[row]}: {column} is {self.columns[column][row]!r}; {remedy}."
        )


def read_table(path: Path, needed: Collection[str]) -> Table:
    """The header is the first row that has every `needed` column."""
    file, rows = TableFile(Location.of(str(path)), needed), []
    if file.format != "csv":
        raise DataError(f"{path} is not a CSV file. Save it as one.")
    try:
        for row in file.rows():
            if row.fault:
                raise DataError(f"{path}, line {row.line}: {row.fault}. Mend or remove it.")
            rows.append(row)
            if len(rows) * len(row.cells) > MAX_CELLS:
                raise DataError(f"{path} holds over {MAX_CELLS:,} values. Use a sample of it.")
    except MissingColumnError as error:
        raise DataError(f"{error} Add or rename it.") from None
    if not rows:
        raise DataError(f"{path} has a header, but no rows.")
    asked = {plain(name): name for name in needed}
    columns = {
        asked.get(plain(name), "_".join(name.lower().replace("-", " ").split())): [
            row.cells[name] for row in rows
        ]
        for name in rows[0].cells
    }
    return Table(path, file.separator, [row.line for row in rows], columns)
