"""Turn log files that are CSV or Parquet tables into JSON lines, as they are read."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, repeat

from pydantic_core import to_json

from banditflow.config.logs import Dialect
from banditflow.schema import OF_ROLE, Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.tables.cells import MISSING
from banditflow.tables.mapping import MappedRow, MappedTable

BATCH_ROWS = 10_000
_MIDNIGHT = re.compile(r"\d{4}-\d\d-\d\d(T00:00:00([+-].*)?)?")


def is_table(name: str) -> bool:
    """Return whether a log file's name says that it is a table."""
    return bool(re.search(r"\.(csv|tsv|parquet|pq)(\.gz)?$", name, re.IGNORECASE))


def table_lines(
    location: Location, role: Role, dialect: Dialect, also_needed: Sequence[str] = ()
) -> Iterator[list[tuple[int, bytes]]]:
    """Yield batches of JSON lines, each line with its number in the table."""
    open_table = partial(log_table, location, role, dialect, also_needed)
    table = open_table()
    lines = _numbered(table, _rewards(table, open_table) if role == "rewards" else table)
    while batch := list(islice(lines, BATCH_ROWS)):
        yield batch


def log_table(
    location: Location, role: Role, dialect: Dialect, also_needed: Sequence[str] = ()
) -> MappedTable:
    """Open a log file as a table of decisions or of rewards."""
    is_rewards, tables = role == "rewards", dialect.tables
    if is_rewards and dialect.by_unit:
        needed = ["reward"]
    else:
        needed = [field.name for field in OF_ROLE[role] if field.required and field.kind != "features"]
    return MappedTable(
        location,
        wanted=[field.name for field in OF_ROLE[role]],
        needed=[*needed, *also_needed],
        zone=None,  # leave local times as text: the join applies the zone that held at each time
        columns=tables.rewards if is_rewards else tables.decisions,
        features=() if is_rewards else tables.features,
        advice=f"Name its columns in logs.tables.{role}{'' if is_rewards else ' and logs.tables.features'}.",
    )


def _rewards(table: MappedTable, reopen: Callable[[], MappedTable]) -> Iterator[MappedRow]:
    """Yield the rows of a table of rewards. `reopen` opens the table again, to scan a whole column."""

    @cache
    def holds_dates(metric: str | None) -> bool:
        """Return whether all of a metric's times are midnights, as pandas and warehouses write dates."""
        rows = (row.fields for row in _without_null_markers(reopen()) if row.fields.get("metric") == metric)
        return all(_MIDNIGHT.fullmatch(str(row["timestamp"])) for row in rows if "timestamp" in row)

    for mapped in _without_null_markers(table):
        fields, stamp = mapped.fields, mapped.fields.get("timestamp")
        if isinstance(stamp, str) and _MIDNIGHT.fullmatch(stamp) and holds_dates(fields.get("metric")):
            fields["timestamp"] = stamp[:10]
        # Rows that differ in any column are not retries. Add a digest of the other columns, not their text.
        if others := table.other_cells(mapped.row):
            fields["other_columns"] = digest(others)
        yield mapped


def _without_null_markers(table: MappedTable) -> Iterator[MappedRow]:
    """Drop the NULL or \\N that a database's CSV export writes for a missing metric, item or id."""
    for mapped in table:
        if table.file.format == "csv":
            for name in ("metric", "action", "reward_id", "unit_id"):
                if mapped.fields.get(name, "").lower() in MISSING:
                    mapped.fields.pop(name, None)
        yield mapped


def _numbered(table: MappedTable, rows: Iterable[MappedRow]) -> Iterator[tuple[int, bytes]]:
    for mapped in rows:
        yield mapped.row.line, _as_line(mapped)
    yield from repeat((0, b""), table.file.blank)  # so that the join counts titles and empty rows


def _as_line(mapped: MappedRow) -> bytes:
    """Return a row as a JSON line. A faulty row gets a form that the join counts as malformed."""
    fault = mapped.fault
    if fault and not fault.field:
        return str(fault).encode()
    # Prefix the bad cell's value, so that the join cannot misread it, for example as seconds in 1970.
    unreadable = (
        {fault.field: f"unreadable: {fault.value}", "banditflow_fault": fault.reason} if fault else {}
    )
    return to_json(mapped.fields | unreadable, inf_nan_mode="null")
