"""The files of a join, an import or a batch, without erased units."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from banditflow.errors import DataError
from banditflow.logs.scrubbing import fields_of
from banditflow.storage.location import Entry, Location
from banditflow.store.erased import Erased
from banditflow.store.ledger.records import MANIFEST

_SAMPLE = ("event_id", "unit_id", "action", "time_ms")
_EXAMPLE = re.compile(r"such as .*", re.DOTALL)


def manifest_first(files: Iterable[Entry]) -> list[Entry]:
    """The order in which to change or delete an output's files."""
    return sorted(files, key=lambda entry: entry.location.name != MANIFEST)


def without_erased(output_id: str, file: Location, erased: Erased) -> bytes | None:
    """The new content of one of an output's files, or None if it stays. Raises DataError if it is damaged."""
    kind = output_id.partition("-")[0]
    if file.name.startswith(".") or (
        file.name.endswith(".json") and (kind, file.name) != ("import", MANIFEST)
    ):
        return None
    if not file.name.endswith((".json", ".jsonl")):
        with _opened(file) as parquet:
            has_rows = "observation" in parquet.schema_arrow.names
        return rows_without_erased(file, erased) if has_rows else _notes_without(file, erased)
    content = file.read_existing()
    try:
        if file.name == MANIFEST:
            kept = _report_without_examples(content)
        elif kind == "import":
            kept = b"".join(map(_rejection_without_value, io.BytesIO(content)))
        elif kind == "batch":
            kept = erased.without(content)
        else:
            kept = b"".join(line for line in io.BytesIO(content) if not _quotes(line, erased))
    except (ValueError, KeyError):
        raise DataError(f"{file} is cut off or damaged") from None
    return None if kept == content else kept


def rows_without_erased(file: Location, erased: Erased) -> bytes | None:
    """Joined rows without theirs, or None if there are none."""
    if not erased or not pc.any(gone := is_marked(read_columns(file, "unit_id"), "unit_id", erased)).as_py():
        return None
    return _as_parquet(read_columns(file).filter(pc.invert(gone)))


def is_marked(rows: pa.Table, column: Literal["unit_id", "event_id"], erased: Erased) -> pa.ChunkedArray:
    """Which rows have an erased unit, or one of its decisions, in this column."""
    names, marks = rows[column].cast(pa.string()), erased.units if column == "unit_id" else erased.events
    theirs = [name for name in names.unique().drop_null().to_pylist() if erased.mark(name) in marks]
    return pc.is_in(names, pa.array(theirs, pa.string()))


def read_columns(file: Location, *names: str) -> pa.Table:
    """Those of these columns that a Parquet file has; without names, all."""
    with _opened(file) as parquet:
        return parquet.read([name for name in parquet.schema_arrow.names if not names or name in names])


@contextmanager
def _opened(file: Location) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as stream:
            yield pq.ParquetFile(stream)
    except pa.ArrowInvalid:
        raise DataError(f"{file} is cut off or damaged") from None


def _notes_without(file: Location, erased: Erased) -> bytes | None:
    """A join's list of the decisions that it set aside, or its sums of rewards, which name samples."""
    notes = read_columns(file)
    if "event_id" not in notes.column_names:
        return None
    theirs = is_marked(notes, "event_id", erased)
    if "unit_id" not in notes.column_names:
        return _as_parquet(notes.filter(pc.invert(theirs))) if pc.any(theirs).as_py() else None
    theirs = pc.if_else(notes["unit_id"].is_valid(), is_marked(notes, "unit_id", erased), theirs)
    if not pc.any(theirs).as_py():
        return None
    for name in _SAMPLE:  # the sum stays, since it has other units' rewards too
        notes = notes.set_column(notes.column_names.index(name), name, pc.if_else(theirs, None, notes[name]))
    return _as_parquet(notes)


def _as_parquet(table: pa.Table) -> bytes:
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    return bytes(sink.getvalue())


def _quotes(line: bytes, erased: Erased) -> bool:
    """Whether an entry of a join's malformed lines names them."""
    fields = fields_of(line)
    text = f"{fields.get('text')} {fields.get('fault')}" if fields else line.decode(errors="replace")
    return erased.is_named_in(text)


def _report_without_examples(content: bytes) -> bytes:
    """An import quotes values of rows that it could not use, and nothing says whose those were."""
    manifest = json.loads(content)
    if "rejected" not in (report := manifest["result"]):
        return content
    bare = report | {
        "rejected": [rejection | {"first_value": None} for rejection in report["rejected"]],
        "notes": [_EXAMPLE.sub("such as one that is not kept.", note) for note in report["notes"]],
    }
    return content if bare == report else to_json(manifest | {"result": bare}, indent=1)


def _rejection_without_value(line: bytes) -> bytes:
    fields = from_json(line)
    reason, quotes, _ = fields["reason"].partition(": ")
    return to_json(fields | {"reason": reason}) + b"\n" if quotes else line
