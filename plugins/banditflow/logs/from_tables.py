"""Turn log files that are tables into JSON lines, as they are read."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from banditflow.config.logs import LogFormat
from banditflow.errors import DataError
from banditflow.logs.line_fields import FAULT, fields_of
from banditflow.runtime import cached_property
from banditflow.schema import FIELDS, OF_ROLE, Role
from banditflow.storage.arrays import replace_rows, rows_where, to_json_objects, to_json_texts
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.tables.chunks import Chunk, Fault
from banditflow.tables.files import PARQUET_MAGIC
from banditflow.tables.folders import TablePart, TableParts, partition_of, without_date_folders
from banditflow.tables.header import SAMPLED_LINES, find_header
from banditflow.tables.mapping import MappedTable
from banditflow.tables.names import find

_MIDNIGHT = r'^"\d{4}-\d\d-\d\d(T00:00:00([+-].*)?)?"$'  # as JSON
_LOG_KEYS = (*FIELDS, "type", "received_at", "copy", "other_columns", FAULT)
# A quick sign of the usual file, whose first line need not be parsed.
_LOG_LINE = {
    "decisions": re.compile(rb'(?=.*"event_id").*"observation"').match,
    "rewards": re.compile(rb'(?=.*"(event|unit)_id").*"reward"').match,
}


def is_table(name: str) -> bool:
    """Return whether a log file's name says that it is a table."""
    return bool(re.search(r"\.(csv|tsv|parquet|pq)(\.gz)?$", name, re.IGNORECASE))


def starts_like_table(start: bytes, location: Location, role: Role, log_format: LogFormat) -> bool:
    """Return whether a file's first lines show Parquet, CSV, or JSON that has other keys than a log line."""
    if start.startswith(PARQUET_MAGIC):
        return True
    columns, lines = getattr(log_format.tables, role), io.BytesIO(start)
    if not columns and _LOG_LINE[role](lines.readline()):
        return False
    lines.seek(0)
    top = list(islice(lines, SAMPLED_LINES))
    needed = [columns.get(field) or field for field in _needed(role, log_format)]
    partition = without_date_folders(_partition(location), needed)
    if keys := {key for line in top for key in fields_of(line) or ()}:
        return _are_other_keys({*keys, *partition}, needed, role, log_format)
    try:
        text = b"".join(top).decode("utf-8-sig")
        in_header = [name for name in needed if not find(name, partition)]
        find_header(text.splitlines(keepends=True)[:SAMPLED_LINES], in_header, location)
    except (DataError, UnicodeDecodeError):
        return False
    return True


def _are_other_keys(keys: set[str], needed: list[str], role: Role, log_format: LogFormat) -> bool:
    """Return whether JSON lines have the names of `logs.tables`, or are a table's rows in some other way."""
    named = filter(None, getattr(log_format.tables, role).values())
    are_present = [bool(find(name, keys)) for name in named if not find(name, _LOG_KEYS)]
    if are_present and all(are_present):
        return True
    required = {field.name for field in OF_ROLE[role] if field.required}
    if role == "rewards" and log_format.by_unit and "event_id" not in keys:
        required = {"reward", "unit_id"}
    if required <= keys:
        return False
    has_columns = all(find(name, keys) for name in needed)
    if role == "rewards":
        has_columns = has_columns and all(find(name, keys) for name in required)
    return any(are_present) or (has_columns and not keys.issubset(_LOG_KEYS))


def table_lines(
    location: Location, role: Role, log_format: LogFormat, also_needed: Sequence[str] = ()
) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Yield a table's rows as JSON lines, with their numbers in the table."""
    open_table = partial(log_table, location, role, log_format, also_needed)
    table, rewards = open_table(), _RewardColumns(open_table)
    for chunk in table.chunks():
        columns = rewards.of(chunk) if role == "rewards" else chunk.columns()
        lines = to_json_objects(columns, len(chunk), with_nulls=False)
        faulty = np.array(list(chunk.faults), np.intp)
        texts = map(_faulty_line, lines.take(faulty).to_pylist(), chunk.faults.values())
        if role == "rewards":
            lines = pc.if_else(rewards.are_absent(chunk), "", lines)
        yield chunk.lines, replace_rows(lines, faulty, pa.array(texts, pa.string())).cast(pa.binary())
    if table.blank:  # so that the join counts titles and empty rows
        yield np.zeros(table.blank, np.int64), pa.repeat(b"", table.blank)


def log_table(
    location: Location, role: Role, log_format: LogFormat, also_needed: Sequence[str] = ()
) -> MappedTable:
    """Open a log file as a table of decisions or of rewards."""
    is_rewards, tables = role == "rewards", log_format.tables
    return MappedTable(
        TableParts(location, [TablePart(location, _partition(location))]),
        wanted=[field.name for field in OF_ROLE[role]],
        needed=[*_needed(role, log_format), *also_needed],
        zone=None,  # leave local times as text: the join applies the zone that held at each time
        columns=getattr(tables, role),
        features=() if is_rewards else tables.features,
        feature_config=log_format.features,
        sparse=not also_needed,  # an hour's events may all lack a key
        advice=f"Name its columns in logs.tables.{role}{'' if is_rewards else ' and logs.tables.features'}.",
    )


def _needed(role: Role, log_format: LogFormat) -> list[str]:
    if role == "rewards" and log_format.by_unit:
        return ["reward"]
    return [field.name for field in OF_ROLE[role] if field.required and field.kind != "features"]


def _partition(location: Location) -> dict[str, str]:
    """Return the columns of the folders right above a file."""
    folders = takewhile(lambda name: "=" in name or name.isdecimal(), reversed(location.path.split("/")[:-1]))
    return partition_of(list(folders)[::-1])


class _RewardColumns:
    """Applies the rules for a table of rewards. `reopen` opens the table again, to scan a whole column."""

    def __init__(self, reopen: Callable[[], MappedTable]) -> None:
        self._reopen = reopen

    def of(self, chunk: Chunk) -> dict[str, pa.Array]:
        """Return the fields of a chunk's reward lines."""
        columns = chunk.columns()
        if len(midnights := rows_where(_is_midnight(chunk))):
            is_date = pc.invert(pc.is_in(_metrics(chunk).take(midnights), self._metrics_with_times))
            dates = midnights[rows_where(is_date)]
            days = pc.utf8_slice_codeunits(columns["timestamp"].storage.take(dates), 1, 11)
            columns["timestamp"] = replace_rows(columns["timestamp"], dates, days)
        # Rows that differ in any column are not retries. Add a digest of the other columns, not their text.
        if others := chunk.other_cells():
            columns["other_columns"] = pa.array([digest(cells) if cells else None for cells in others], "str")
        return columns

    def are_absent(self, chunk: Chunk) -> pa.Array:
        """Return whether each row lacks a reward that other rows have, as an order's further items do."""
        is_absent = pc.and_(_column(chunk, "reward").is_null(), _column(chunk, "shown").is_null())
        has_rewards = is_absent.true_count < len(chunk) or self._has_rewards
        return pc.and_(is_absent, has_rewards)

    @cached_property
    def _has_rewards(self) -> bool:
        return any(_column(chunk, "reward").null_count < len(chunk) for chunk in self._reopen().chunks())

    @cached_property
    def _metrics_with_times(self) -> pa.Array:
        """The metrics whose times are not all midnights, as pandas and warehouses write dates."""
        metrics = set()
        for chunk in self._reopen().chunks():
            has_time = pc.and_not(_column(chunk, "timestamp").is_valid(), _is_midnight(chunk))
            metrics.update(_metrics(chunk).filter(has_time).unique().to_pylist())
        return pa.array(list(metrics), pa.string())


def _column(chunk: Chunk, field: str) -> pa.Array:
    return chunk.fields.get(field, pa.nulls(len(chunk), pa.string()))


def _metrics(chunk: Chunk) -> pa.Array:
    return _column(chunk, "metric").fill_null("")


def _is_midnight(chunk: Chunk) -> pa.Array:
    return pc.match_substring_regex(to_json_texts(_column(chunk, "timestamp")), _MIDNIGHT)


def _faulty_line(line: str, fault: Fault) -> str:
    """Return a faulty row's line in a form that the join counts as malformed."""
    if not fault.field:
        return str(fault)
    # Prefix the bad cell's value, so that the join cannot misread it, for example as seconds in 1970.
    unreadable = {fault.field: f"unreadable: {fault.value}", FAULT: fault.reason}
    return to_json(from_json(line) | unreadable).decode()
