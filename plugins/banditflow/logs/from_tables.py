"""Log files that are CSV or Parquet tables, turned into JSON lines as they are read."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, repeat

from pydantic_core import to_json

from banditflow.logs.dialect import Dialect
from banditflow.schema import OF_ROLE, Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.tables.mapping import Mapped, MappedTable

ROWS_AT_ONCE = 10_000


def is_table(name: str) -> bool:
    return bool(re.search(r"\.(csv|tsv|parquet|pq)(\.gz)?$", name, re.IGNORECASE))


def table_lines(
    location: Location, role: Role, dialect: Dialect, also_needed: Sequence[str] = ()
) -> Iterator[list[tuple[int, bytes]]]:
    """Batches of JSON lines, each with its line number in the table."""
    lines = _numbered(log_table(location, role, dialect, also_needed), role == "rewards")
    while batch := list(islice(lines, ROWS_AT_ONCE)):
        yield batch


def log_table(
    location: Location, role: Role, dialect: Dialect, also_needed: Sequence[str] = ()
) -> MappedTable:
    """A table whose rows are read as log lines."""
    rewards, tables = role == "rewards", dialect.tables
    needed = [field.name for field in OF_ROLE[role] if field.required and field.kind != "features"]
    return MappedTable(
        location,
        wanted=[field.name for field in OF_ROLE[role]],
        needed=[*(["reward"] if rewards and dialect.by_unit else needed), *also_needed],
        zone=None,  # the join knows which zone held when
        columns=tables.rewards if rewards else tables.decisions,
        features=() if rewards else tables.features,
        advice=f"Name its columns in logs.tables.{role}{'' if rewards else ' and logs.tables.features'}.",
    )


def _numbered(table: MappedTable, are_rewards: bool) -> Iterator[tuple[int, bytes]]:
    for mapped in table:
        if are_rewards and (others := table.other_cells(mapped.row)):
            # Rows that differ in any column are no retries. A digest keeps those columns out of the store.
            mapped.fields["other_columns"] = digest(others)
        yield mapped.row.line, _as_line(mapped)
    yield from repeat((0, b""), table.file.blank)  # so that the join counts titles and empty rows


def _as_line(mapped: Mapped) -> bytes:
    """A fault is passed on in a form that the join counts as malformed."""
    fault = mapped.fault
    if fault and not fault.field:
        return str(fault).encode()
    # The cell is marked, or the join would make something else of it, such as seconds in 1970.
    unreadable = (
        {fault.field: f"unreadable: {fault.value}", "banditflow_fault": fault.reason} if fault else {}
    )
    return to_json(mapped.fields | unreadable, inf_nan_mode="null")
