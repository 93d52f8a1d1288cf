"""Write a batch's decisions as a file or into a database table."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from banditflow.batch.stored import StoredBatch
from banditflow.config.logs import SqlTable
from banditflow.serving.spool import encode
from banditflow.storage.location import Location
from banditflow.store.store import Store
from banditflow.tables.cells import as_number

log = logging.getLogger(__name__)
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
# A base64url id. Without brackets, quotes or bars, a spreadsheet can call nothing and reach no other file.
_HARMLESS = re.compile(r"-[\w.-]*=*", re.ASCII)
ANSWER = pa.schema(
    {
        "event_id": pa.string(),
        "unit_id": pa.string(),
        "action": pa.string(),
        "action_prob": pa.float64(),
        "model_id": pa.string(),
    }
)
PLACES = ANSWER.insert(2, pa.field("slot", pa.int32()))


def _answers(part: bytes, shape: pa.Schema) -> list[dict[str, Any]]:
    """Return the output's rows for some JSON lines: one for each decision, or for each place of a slate."""
    names, rows = shape.names, map(from_json, part.splitlines())
    if "slot" not in names:
        return [dict(zip(names, map(row.get, names), strict=True)) for row in rows]
    places = (
        line | place | {"slot": slot}
        for line in rows
        for slot, place in enumerate(line.get("slate", [{}]), 1)
    )
    return [{name: place.get(name) for name in names} for place in places]


def write(output: Location, shape: pa.Schema, stored: Iterator[bytes]) -> Counter[str]:
    """Write the output file. Return how many values of each field got a guard against spreadsheets."""
    guarded: Counter[str] = Counter()
    parts = (_answers(part, shape) for part in stored)
    with TemporaryDirectory(prefix="banditflow-") as folder:
        draft = Path(folder) / "output"
        if output.name.lower().endswith(".parquet"):
            with pq.ParquetWriter(draft, shape) as writer:
                for answers in parts:
                    texts = [answer | {"action": str(answer["action"])} for answer in answers]
                    writer.write_table(pa.Table.from_pylist(texts, shape))
        elif output.name.lower().endswith(".jsonl"):
            with draft.open("wb") as lines:
                lines.writelines(map(encode, parts))
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                sheet = csv.writer(file)
                sheet.writerow(shape.names)
                for answer in chain.from_iterable(parts):
                    risky = [field for field, value in answer.items() if would_run(value)]
                    guarded.update(risky)
                    sheet.writerow((answer | {field: f"'{answer[field]}" for field in risky}).values())
        output.replace(draft.read_bytes())
    return guarded


def would_run(value: object) -> bool:
    """Return whether a spreadsheet would take the value for a formula that can do something."""
    if not isinstance(value, str) or not _FORMULA.match(value):
        return False
    return as_number(value, ",") is None and not _HARMLESS.fullmatch(value)


def about_guarded(guarded: Counter[str]) -> Iterator[str]:
    """Yield a note for each field in which `write` has guarded values."""
    for field, rows in guarded.items():
        yield (
            f"In {rows:,} rows, {field} has a leading ', or a spreadsheet would run it as a formula. "
            "A .jsonl or .parquet output has it unchanged."
        )


def insert(store: Store, target: SqlTable, shape: pa.Schema, batch: StoredBatch) -> None:
    """Add the batch's rows to a database table, apart from those that it has already."""
    names = sorted(shape.names, key=lambda name: name not in ("event_id", "slot"))
    kinds = {"slot": "INTEGER", "action_prob": "DOUBLE PRECISION", "decided_at": "TIMESTAMP"}
    columns = {name: kinds.get(name, "VARCHAR(255)") for name in ("batch_id", *names, "decided_at")}
    moment = batch.about.decided_at.replace(tzinfo=None).isoformat(" ", "seconds")
    rows = (
        (batch.id, *(_as_cell(answer[name], name in kinds) for name in names), moment)
        for part in batch.parts()
        for answer in _answers(part, shape)
    )
    warehouse = store.session.warehouse(target.connection)
    added = warehouse.add_missing(target.table, columns, rows, batch.id, key=2 + ("slot" in names))
    log.info("%s rows were added to %s.", f"{added:,}", target.table)


def _as_cell(value: object, is_number: bool) -> object:
    return value if is_number or value is None else str(value)
