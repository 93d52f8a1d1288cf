"""Read the small tables that are held whole: labelled examples, and lists of ids."""

import re
from collections.abc import Mapping
from itertools import repeat
from pathlib import Path
from typing import Any

from banditflow.errors import DataError
from banditflow.storage.arrays import append_values
from banditflow.storage.location import InMemoryFile, Location
from banditflow.tables.files import TableFile
from banditflow.tables.header import SEPARATORS, TITLE_LINES
from banditflow.tables.mapping import MappedTable
from banditflow.tables.names import name_key, snake_case
from banditflow.tables.raw_chunks import LineError

MAX_CELLS = 50_000_000


class SmallTable:
    """A whole table in memory. Features are named in lower case, with underscores."""

    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        """Read the fields that `columns` names, which must be filled, and all other columns as features."""
        table = MappedTable(
            Location.of(str(path)),
            wanted=[*columns, "observation"],
            needed=columns,
            reserved=columns,
            columns=columns,
            advice="Add or rename it.",
        )
        self.fields: dict[str, list[Any]] = {}
        self.features: dict[str, list[Any]] = {}
        self._origins: list[tuple[TableFile, int]] = []  # each row's file and line
        for chunk in table.valid_chunks():
            features = chunk.feature_columns(lambda name: snake_case(name.replace("-", " ")))
            append_values(self.fields, len(self), {name: chunk.fields[name] for name in columns}, len(chunk))
            append_values(self.features, len(self), features, len(chunk))
            self._origins += zip(repeat(chunk.file), chunk.lines.tolist())
            if len(self) * (len(self.fields) + len(self.features)) > MAX_CELLS:
                raise DataError(f"{path} holds over {MAX_CELLS:,} values. Use a sample of it.")
        if not self._origins:
            raise DataError(f"{path} has a header, but no rows.")

    def __len__(self) -> int:
        return len(self._origins)

    def error_at(self, row: int, problem: str) -> DataError:
        """Return an error that names the file and the line of a row."""
        file, line = self._origins[row]
        return file.error_at(line, problem)


def read_ids(path: Path) -> set[str]:
    """Return the units in a table with a column unit_id, or else in a file with one id on each line."""
    location, added_lines = Location.of(str(path)), 0
    if not path.is_dir() and (file := TableFile(location)).format == "csv":
        lines = list(file.lines())
        cells = (cell for line in lines[:TITLE_LINES] for cell in re.split(f'[{SEPARATORS}"]', line))
        if name_key("unit_id") not in map(name_key, cells):
            for number, line in enumerate(lines, 1):
                if re.search(r"[,;\t]", line):
                    raise file.error_at(number, "it has several columns. Call the one with the ids unit_id.")
            location, added_lines = (
                InMemoryFile(location.fs, location.path, "".join(["unit_id\n", *lines]).encode()),
                1,
            )
    advice = "Call the column with the ids unit_id."
    chunks = MappedTable(location, wanted=["unit_id"], needed=["unit_id"], advice=advice).valid_chunks()
    try:
        return {unit for chunk in chunks for unit in chunk.fields["unit_id"].to_pylist()}
    except LineError as error:
        raise LineError(error.source, error.line - added_lines, error.problem) from None
