"""Decisions for a table of contexts, without HTTP.

A batch is stored as an immutable output before anything is logged or written, so a rerun finds the
same decisions, whatever is served by then.
"""

import csv
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from banditflow.errors import ConfigError, DataError
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RequestError, validated
from banditflow.serving.spool import encode
from banditflow.store.location import Location
from banditflow.store.outputs import Manifest, digest, folder_of
from banditflow.store.store import Store
from banditflow.store.tables.cells import as_number
from banditflow.store.tables.mapping import MappedTable
from banditflow.store.tables.survey import Survey

ROWS_AT_ONCE = 10_000
SUFFIXES = (".csv", ".jsonl", ".parquet")
_ANSWER = pa.schema(
    {
        "event_id": pa.string(),
        "unit_id": pa.string(),
        "action": pa.string(),
        "action_prob": pa.float64(),
        "model_id": pa.string(),
    }
)


class _Stored(BaseModel):
    rows: int
    contexts: str  # a digest
    decided_at: datetime


def decide_table(
    store: Store,
    contexts: Location,
    output: Location,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    features: Sequence[str] = (),
) -> dict[str, Any]:
    """A batch is known by its name, or without one by its contexts."""
    if not output.name.lower().endswith(SUFFIXES):
        raise ConfigError(f"The output is {output}: end its name in {', '.join(SUFFIXES)}.")
    if str(output) == str(contexts):
        raise ConfigError(f"The output is {output}, which holds the contexts. Choose another file.")
    table = MappedTable(
        contexts,
        wanted=DecisionRequest.model_fields,
        needed=(),
        columns=columns or {},
        features=features,
        advice="Check the names given for columns and features.",
    )
    decider = Decider(store)
    content = _digest(table, decider, survey := Survey())
    batch_id = f"batch-{digest(['name', name] if name else ['contexts', content])}"
    earlier = store.outputs.find(batch_id)
    manifest = earlier or _decide(store, decider, table, batch_id, content)
    stored = _Stored.model_validate(manifest.result)
    if stored.contexts != content:
        raise DataError(
            f"The batch {name!r} was decided before, for other contexts. Give this one a new name."
        )
    # A failure to write must not leave decisions in the logs that nobody can act on.
    _write(output, (_answers(part) for _, part in _parts(store, manifest)))
    if not (logged := store.root / folder_of(batch_id) / "logged").exists():
        for file, part in _parts(store, manifest):
            store.append_logs("decisions", f"{stored.decided_at:%Y/%m/%d/%H}/{batch_id}-{file}", part)
        logged.create(b"")
    return {
        "batch_id": batch_id,
        "rows": stored.rows,
        "decided_at": stored.decided_at.isoformat(),
        "repeated": earlier is not None,
        "output": str(output),
        "notes": list(survey.notes()),
    }


def _requests(table: MappedTable, decider: Decider) -> Iterator[tuple[int, DecisionRequest]]:
    for row, fields, fault in table:
        try:
            if fault:
                raise RequestError(str(fault))
            request = validated(DecisionRequest, fields)
            decider.check(request)
        except RequestError as error:
            raise DataError(f"{table.file}, line {row.line}: {error}. Nothing was decided.") from None
        yield row.line, request


def _digest(table: MappedTable, decider: Decider, survey: Survey) -> str:
    """Checks every row, so that a bad one stops the batch before anything is decided."""
    content, rows = hashlib.sha256(), 0
    lines: dict[object, int] = {}
    for line, request in _requests(table, decider):
        content.update(to_json(request))
        survey.add(request.observation, line)
        rows += 1
        if request.event_id is not None and lines.setdefault(request.event_id, line) != line:
            raise DataError(
                f"{table.file}, line {line}: event_id {request.event_id!r} is in line "
                f"{lines[request.event_id]} too. Give each row its own, or leave the column out."
            )
    if not rows:
        raise DataError(f"{table.file} has no rows.")
    return content.hexdigest()


def _decide(store: Store, decider: Decider, table: MappedTable, batch_id: str, content: str) -> Manifest:
    decider.refresh()
    decided_at, rows = store.clock(), 0
    requests = (request for _, request in _requests(table, decider))
    with TemporaryDirectory(prefix="banditflow-") as folder:
        while some := list(islice(requests, ROWS_AT_ONCE)):
            for number, request in enumerate(some, rows + 1):
                request.event_id = request.event_id or f"{batch_id}-{number}"
            (Path(folder) / f"{rows:012d}.jsonl").write_bytes(encode(decider.decide(some)))
            rows += len(some)
        stored = _Stored(rows=rows, contexts=content, decided_at=decided_at)
        return store.outputs.publish(batch_id, Path(folder), stored)


def _parts(store: Store, manifest: Manifest) -> Iterator[tuple[str, bytes]]:
    for file in sorted(manifest.files):
        yield file, (store.root / manifest.path(file)).read_existing()


def _answers(part: bytes) -> list[dict[str, Any]]:
    return [{field: line.get(field) for field in _ANSWER.names} for line in map(from_json, part.splitlines())]


def _write(output: Location, parts: Iterator[list[dict[str, Any]]]) -> None:
    with TemporaryDirectory(prefix="banditflow-") as folder:
        draft = Path(folder) / "output"
        if output.name.lower().endswith(".parquet"):
            with pq.ParquetWriter(draft, _ANSWER) as writer:
                for answers in parts:
                    texts = [answer | {"action": str(answer["action"])} for answer in answers]
                    writer.write_table(pa.Table.from_pylist(texts, _ANSWER))
        elif output.name.lower().endswith(".jsonl"):
            with draft.open("wb") as lines:
                lines.writelines(map(encode, parts))
        else:
            with draft.open("w", encoding="utf-8", newline="") as file:
                sheet = csv.writer(file)
                sheet.writerow(_ANSWER.names)
                sheet.writerows(map(_inert, answer.values()) for answers in parts for answer in answers)
        output.replace(draft.read_bytes())


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value[0] in "=+-@\t\r" and as_number(value, ",") is None
    return f"'{value}" if risky else value
