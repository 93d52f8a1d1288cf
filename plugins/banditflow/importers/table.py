"""CSV files as people save them: any usual separator or letter case, blank rows, a title on top."""

import csv
import gzip
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditflow.errors import DataError

MAX_BYTES = 2**30
SEPARATORS = ",;\t|"
TITLE_LINES = 30


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    lines: list[int]  # where in the file each row ends
    columns: dict[str, list[str]]  # by lower-case name, with underscores for spaces

    def number(self, text: str) -> float | None:
        """None if it is not one. A decimal comma counts unless commas separate the columns."""
        if self.separator != "," and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text):
            text = text.replace(",", ".")
        try:
            return float(text)
        except ValueError:
            return None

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
    lines = _read_text(path).splitlines(keepends=True)
    first, separator, header = _find_header(path, lines, needed)
    named = [name for name in header if name]
    if repeated := next((name for name in named if named.count(name) > 1), None):
        raise DataError(f"{path}, line {first + 1}: two columns are named {repeated!r}. Rename one.")
    reader, rows, ends = csv.reader(lines[first + 1 :], delimiter=separator, skipinitialspace=True), [], []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and list(map(_column_name, cells)) != header:
                ends.append(first + 1 + reader.line_num)
                if any(cells[len(header) :]) or any(header[len(cells) :]):
                    raise DataError(
                        f"{path}, line {ends[-1]}: {len(cells)} values for "
                        f"{len(named)} columns. Mend or remove it."
                    )
                rows.append(cells)
    except csv.Error as error:
        raise DataError(
            f"{path}, line {first + 1 + reader.line_num}: {error}. Is a quote left open?"
        ) from None
    if not rows:
        raise DataError(f"{path} has a header, but no rows.")
    return Table(
        path,
        separator,
        ends,
        {name: [row[place] for row in rows] for place, name in enumerate(header) if name},
    )


def _read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = str(file.read(MAX_BYTES + 1))
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(text) > MAX_BYTES:
        raise DataError(f"{path} holds over 1 GiB of text. Use a sample of it.")
    return text


def _find_header(path: Path, lines: list[str], needed: Collection[str]) -> tuple[int, str, list[str]]:
    nearest: set[str] = set()
    for number, line in enumerate(lines[:TITLE_LINES]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            names = list(map(_column_name, cells))
            if set(needed) <= set(names):
                return number, separator, names
            nearest = max(nearest, set(names) & set(needed), key=len)
    missing = ", ".join(name for name in needed if name not in nearest)
    raise DataError(f"{path} has no header row with the column {missing}. Add or rename it.")


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())
