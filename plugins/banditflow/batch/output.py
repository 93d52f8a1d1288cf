"""A batch's stored decisions, and how they get into the logs, an output file or a database table."""

import csv
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel
from pydantic_core import from_json

from banditflow.config.logs import SqlTable
from banditflow.errors import DataError
from banditflow.serving.spool import encode
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.outputs import Manifest, folder_of
from banditflow.store.store import Store
from banditflow.tables.cells import as_number

log = logging.getLogger(__name__)
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
# A base64url id. Without brackets, quotes or bars, a spreadsheet can call nothing and reach no other file.
_HARMLESS = re.compile(r"-[\w.-]*=*", re.ASCII)
_SCHEMA = pa.schema(
    {
        "event_id": pa.string(),
        "unit_id": pa.string(),
        "action": pa.string(),
        "action_prob": pa.float64(),
        "model_id": pa.string(),
    }
)


class BatchResult(BaseModel):
    """The result in a batch's manifest."""

    rows: int
    contexts: str  # the digest of the requests
    decided_at: datetime
    erased: int = 0  # further rows, which were left out


class StoredBatch:
    """A published batch. Its decisions lie in its folder until they are logged, then in the logs alone."""

    def __init__(self, store: Store, manifest: Manifest, *, has_slots: bool) -> None:
        self._store, self._manifest = store, manifest
        self._schema = _SCHEMA.insert(2, pa.field("slot", pa.int32())) if has_slots else _SCHEMA
        self.id, self.result = manifest.id, BatchResult.model_validate(manifest.result)
        self._erased = Erased(store.root)

    def rows(self) -> int:
        """Return the number of decisions, without those of units that have been erased since."""
        return sum(part.count(b"\n") for part in self._parts()) if self._erased else self.result.rows

    def write(self, output: Location) -> list[str]:
        """Write the output file. Return a note for each field that had to be escaped for spreadsheets."""
        escaped: Counter[str] = Counter()
        parts = map(self._answers, self._parts())
        with TemporaryDirectory(prefix="banditflow-") as folder:
            draft = Path(folder) / "output"
            if output.name.lower().endswith(".parquet"):
                with pq.ParquetWriter(draft, self._schema) as writer:
                    for answers in parts:
                        texts = [answer | {"action": str(answer["action"])} for answer in answers]
                        writer.write_table(pa.Table.from_pylist(texts, self._schema))
            elif output.name.lower().endswith(".jsonl"):
                with draft.open("wb") as lines:
                    lines.writelines(map(encode, parts))
            else:
                with draft.open("w", encoding="utf-8", newline="") as file:
                    csv_writer = csv.writer(file)
                    csv_writer.writerow(self._schema.names)
                    for answer in chain.from_iterable(parts):
                        formulas = [field for field, value in answer.items() if is_formula(value)]
                        escaped.update(formulas)
                        csv_writer.writerow(
                            (answer | {field: f"'{answer[field]}" for field in formulas}).values()
                        )
            output.replace(draft.read_bytes())
        return [
            f"In {rows:,} rows, {field} has a leading ', or a spreadsheet would run it as a formula. "
            "A .jsonl or .parquet output has it unchanged."
            for field, rows in escaped.items()
        ]

    def insert(self, target: SqlTable) -> None:
        """Add the batch's rows to a database table, apart from those that it has already."""
        names = sorted(self._schema.names, key=lambda name: name not in ("event_id", "slot"))  # keys first
        sql_types = {"slot": "INTEGER", "action_prob": "DOUBLE PRECISION", "decided_at": "TIMESTAMP"}
        columns = {name: sql_types.get(name, "VARCHAR(255)") for name in ("batch_id", *names, "decided_at")}
        decided_at = self.result.decided_at.replace(tzinfo=None).isoformat(" ", "seconds")
        rows = (
            (self.id, *(_as_cell(answer[name], is_number=name in sql_types) for name in names), decided_at)
            for part in self._parts()
            for answer in self._answers(part)
        )
        warehouse = self._store.session.warehouse(target.connection)
        key_length = 3 if "slot" in names else 2  # batch_id, event_id and any slot
        added = warehouse.add_missing(target.table, columns, rows, self.id, key=key_length)
        log.info("%s rows were added to %s.", f"{added:,}", target.table)

    def log(self) -> None:
        """Write the decisions to the logs once, and delete the batch's copy if the logs will keep them."""
        store = self._store
        logged_marker = store.root / folder_of(self.id) / "logged"
        if not logged_marker.exists():
            for file in sorted(self._manifest.files):
                store.logs.append("decisions", self._log_name(file), self._part(file))
            logged_marker.create(b"")
        # The copy stays if Firehose regroups the lines, or if the logs lie outside the store and may expire.
        if not store.experiment.aws.firehose and store.logs.owns(store.logs.decisions[0]):
            for file in self._manifest.files:
                if (store.logs.written("decisions") / self._log_name(file)).exists():
                    with suppress(PermissionError):  # a role that may only write keeps both
                        (store.root / self._manifest.path(file)).remove()

    def _answers(self, part: bytes) -> list[dict[str, Any]]:
        """Return the output's rows for JSON lines: one for each decision, or for each place of a slate."""
        names, rows = self._schema.names, map(from_json, part.splitlines())
        if "slot" not in names:
            return [dict(zip(names, map(row.get, names), strict=True)) for row in rows]
        places = (
            line | place | {"slot": slot}
            for line in rows
            for slot, place in enumerate(line.get("slate", [{}]), 1)
        )
        return [{name: place.get(name) for name in names} for place in places]

    def _parts(self) -> Iterator[bytes]:
        return map(self._part, sorted(self._manifest.files))

    def _log_name(self, file: str) -> str:
        return f"{self.result.decided_at:%Y/%m/%d/%H}/{self.id}-{file}"

    def _part(self, file: str) -> bytes:
        """Return one file's lines, from the batch's folder or else from the logs, without erased units."""
        location = self._store.root / self._manifest.path(file)
        if (part := location.read()) is None:
            logged = self._store.logs.written("decisions") / self._log_name(file)
            if (part := logged.read()) is not None:
                location = logged
        if part is not None and self._erased.refresh():  # skip the checksum, which an erasure invalidates
            return self._erased.without(part)
        if part is None or hashlib.sha256(part).hexdigest() != self._manifest.files[file]:
            fault = "is missing, from the logs too" if part is None else "fails its checksum"
            raise DataError(f"{location} {fault}, so the batch cannot be repeated. Restore it from a backup.")
        return part


def is_formula(value: object) -> bool:
    """Return whether a spreadsheet would take the value for a formula that can do something."""
    if not isinstance(value, str) or not _FORMULA.match(value):
        return False
    return as_number(value, ",") is None and not _HARMLESS.fullmatch(value)


def _as_cell(value: object, *, is_number: bool) -> object:
    return value if is_number or value is None else str(value)
