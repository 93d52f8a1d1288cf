"""Take erased units out of the files of a join, an import or a batch."""

import io
import json

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from banditflow.errors import DataError
from banditflow.logs.line_fields import fields_of
from banditflow.storage.location import Location
from banditflow.storage.parquet import open_parquet, without_rows
from banditflow.store.erased import Erased
from banditflow.store.ledger.format import MANIFEST

_SAMPLE_FIELDS = ("event_id", "unit_id", "action", "time_ms", "last_ms")


def content_without_erased(output_id: str, file: Location, erased: Erased) -> bytes | None:
    """Return a file's new content, or None if it needs no change. Raise DataError if it is damaged."""
    kind = output_id.partition("-")[0]
    is_import_manifest = kind == "import" and file.name == MANIFEST  # which quotes rejected rows
    if file.name.startswith(".") or (file.name.endswith((".json", ".npz")) and not is_import_manifest):
        return None
    if not file.name.endswith((".json", ".jsonl")):
        return rows_without_erased(file, erased)
    content = file.read_existing()
    try:
        if file.name == MANIFEST:
            remaining = _report_without_examples(content)
        elif kind == "import":
            remaining = b"".join(map(_rejection_without_value, io.BytesIO(content)))
        elif kind == "batch":
            remaining = erased.without(content)
        else:
            remaining = b"".join(_join_line_without_erased(line, erased) for line in io.BytesIO(content))
    except (ValueError, KeyError):
        raise DataError(f"{file} is cut off or damaged") from None
    return None if remaining == content else remaining


def rows_without_erased(file: Location, erased: Erased) -> bytes | None:
    """Return a Parquet file's content without the rows of erased units, or None if it has none."""
    if not erased:
        return None
    is_erased = erased_rows(read_columns(file, "event_id", "unit_id"), erased)
    if not pc.any(is_erased).as_py():
        return None
    with open_parquet(file, advice="") as parquet:
        return without_rows(parquet, is_erased.to_numpy())


def erased_rows(rows: pa.Table, erased: Erased) -> pa.ChunkedArray:
    """Mark the rows of erased units: by unit_id, or by event_id if the table has no such column."""
    column = "unit_id" if "unit_id" in rows.column_names else "event_id"
    hashes = erased.units if column == "unit_id" else erased.events
    names = rows[column].cast(pa.string())
    erased_names = [name for name in names.unique().drop_null().to_pylist() if erased.hash_id(name) in hashes]
    return pc.is_in(names, pa.array(erased_names, pa.string()))


def read_columns(file: Location, *names: str) -> pa.Table:
    """Read those of these columns that a Parquet file has."""
    with open_parquet(file, advice="") as parquet:  # the erasure's report gives advice
        return parquet.read([name for name in parquet.schema_arrow.names if name in names])


def _join_line_without_erased(line: bytes, erased: Erased) -> bytes:
    """Return what stays of a join's malformed line, or of a sum of rewards that names a sample."""
    fields = fields_of(line)
    if fields and "total" in fields:  # the sum stays, since it has other units' rewards too
        return to_json(fields | dict.fromkeys(_SAMPLE_FIELDS)) + b"\n" if erased.matches(fields) else line
    text = f"{fields.get('text')} {fields.get('fault')}" if fields else line.decode(errors="replace")
    return b"" if erased.is_named_in(text) else line


def _report_without_examples(content: bytes) -> bytes:
    """Remove the values that an import quotes from rejected rows, since their units are unknown."""
    manifest = json.loads(content)
    if "rejected" not in (report := manifest["result"]):
        return content
    cleaned = report | {
        "rejected": [rejection | {"first_value": None} for rejection in report["rejected"]],
        "notes": [],  # only earlier releases stored any
    }
    return content if cleaned == report else to_json(manifest | {"result": cleaned}, indent=1)


def _rejection_without_value(line: bytes) -> bytes:
    """Remove the value that is quoted from a rejected row."""
    fields = from_json(line)
    if "value" in fields:
        return to_json(fields | {"value": None}) + b"\n"
    # Earlier releases stored the value in the reason, after a colon.
    return to_json(fields | {"reason": fields["reason"].partition(": ")[0]}) + b"\n"
