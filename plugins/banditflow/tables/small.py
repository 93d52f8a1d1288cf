"""Read the small tables that are held whole: labelled examples, and lists of ids."""

import re
from collections.abc import Sequence
from pathlib import Path

from banditflow.errors import DataError
from banditflow.storage.location import Location, Snapshot
from banditflow.tables.blocks import LineError, Row
from banditflow.tables.files import TableFile
from banditflow.tables.header import SEPARATORS, TITLE_LINES
from banditflow.tables.mapping import MappedTable
from banditflow.tables.names import name_key

MAX_CELLS = 50_000_000


def read_csv(path: Path, needed: Sequence[str]) -> tuple[TableFile, list[Row]]:
    """Return a small CSV file and all its rows. Columns are named in lower case, with underscores."""
    location = Location.of(str(path))
    table = MappedTable(location, wanted=(), needed=needed, reserved=needed, advice="Add or rename it.")
    if (file := TableFile(location)).format != "csv":
        raise DataError(f"{path} is not a CSV file. Save it as one.")
    needed_by_plain_name = {name_key(name): name for name in needed}
    names, rows = list[str](), list[Row]()
    for chunk in table.valid_chunks():
        file = chunk.file
        for row, _, _ in chunk.rows():
            names = names or [
                needed_by_plain_name.get(name_key(name), re.sub(r"[\s-]+", "_", name.lower()))
                for name in row.cells
            ]
            rows.append(Row(row.line, dict(zip(names, row.cells.values(), strict=True))))
        if len(rows) * len(names) > MAX_CELLS:
            raise DataError(f"{path} holds over {MAX_CELLS:,} values. Use a sample of it.")
    if not rows:
        raise DataError(f"{path} has a header, but no rows.")
    return file, rows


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
                Snapshot(location.fs, location.path, "".join(["unit_id\n", *lines]).encode()),
                1,
            )
    advice = "Call the column with the ids unit_id."
    chunks = MappedTable(location, wanted=["unit_id"], needed=["unit_id"], advice=advice).valid_chunks()
    try:
        return {unit for chunk in chunks for unit in chunk.fields["unit_id"].to_pylist()}
    except LineError as error:
        raise LineError(error.source, error.line - added_lines, error.problem) from None
