"""Decisions for a table of contexts, without HTTP.

A batch is stored as an immutable output before anything is logged or written, so a rerun finds the
same decisions, whatever is served by then.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from pydantic_core import PydanticSerializationError, from_json, to_json

from banditflow.batch.output import BatchResult, StoredBatch, is_formula
from banditflow.batch.share_limits import LimitedBatch
from banditflow.config.experiment import Experiment
from banditflow.config.logs import SqlTable, parse_columns
from banditflow.errors import ConfigError, DataError
from banditflow.features.paths import drop_paths
from banditflow.runtime import infrequent_gc
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RequestError, validated
from banditflow.serving.spool import encode
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.machine import KnownStore
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.tables.feature_summary import FeatureSummary
from banditflow.tables.mapping import MappedTable
from banditflow.times import to_ms

SUFFIXES = (".csv", ".jsonl", ".parquet")
# A request's other fields enter its digest only when set, so that stored batches keep their digests.
_IN_EVERY_DIGEST = {"observation", "actions", "action_features", "event_id", "baseline_action", "unit_id"}
_Requests = Iterator[tuple[int, DecisionRequest]]  # each with its line number in the user's table
ROWS_AT_ONCE = 10_000
_UNSET = dict.fromkeys(DecisionRequest.model_fields)
_ByLine = dict[int, DecisionRequest]  # by their line in the user's table


class BadRowError(DataError):
    """A row of the contexts cannot be used, which stops the batch."""

    def __init__(self, source: object, line: int, problem: str) -> None:
        super().__init__(f"{source}, line {line}: {problem}. Nothing was decided.")
        self.line, self.problem = line, problem


@infrequent_gc()
def decide_table(
    store: Store,
    contexts: Location | None,
    output: Location | None,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    features: Sequence[str] = (),
    slots: int | None = None,
    output_table: SqlTable | None = None,
) -> dict[str, Any]:
    """Decide for each row of `contexts`, write the output, log the decisions, and return a report.

    A batch is known by its name, or else by its contexts. Without contexts, it must be decided already.
    """
    if output and not output.name.lower().endswith(SUFFIXES):
        raise ConfigError(f"The output is {output}: end its name in {', '.join(SUFFIXES)}.")
    if output and str(output) == str(contexts):
        raise ConfigError(f"The output is {output}, which holds the contexts. Choose another file.")
    _require_known_store(store)
    report: dict[str, Any] = {"repeated": True, "notes": [], "unused_columns": []}
    if contexts:
        advice = "Check the names given for columns and features."
        mapping = {**(columns or {}), "slots": ""}
        read = partial(MappedTable, contexts, needed=(), columns=mapping, features=features, advice=advice)
        as_csv = bool(output and output.name.lower().endswith(".csv"))
        manifest, report = _find_or_decide(store, read, name, slots, as_csv=as_csv)
    else:
        manifest = store.outputs.get(_id(name, ""))
    batch = StoredBatch(store, manifest, has_slots=bool(slots))
    # Log last, so that a failed write leaves no logged decisions that nobody can act on.
    if output:
        report["notes"] += batch.write(output)
    if output_table:
        batch.insert(output_table)
    batch.log()
    return report | {
        "batch_id": manifest.id,
        "rows": batch.rows(),
        "decided_at": batch.result.decided_at.isoformat(),
        "output": str(output or (output_table and output_table.table)),
    }


def is_decided(store: Store, name: str) -> bool:
    """Return whether a batch of this name is stored."""
    return bool(store.outputs.find(_id(name, "")))


def _require_known_store(store: Store) -> None:
    """Refuse an empty mount or an older copy of the store, since a batch has no spool to wait in."""
    known = KnownStore(store)
    known.require_same_id()
    known.require_log_folder("decisions")
    known.checked_state()


def _find_or_decide(
    store: Store, read: Callable[..., MappedTable], name: str | None, slots: int | None, *, as_csv: bool
) -> tuple[Manifest, dict[str, Any]]:
    """Return the batch's manifest and its part of the report. Decide only if the batch is not stored."""
    table = read(wanted=DecisionRequest.model_fields.keys() - (() if slots else {"slots"}))
    summary = FeatureSummary()
    with TemporaryFile() as checked:  # a copy of the requests, which is far quicker to read than the table
        requests = _checked(_requests(table, slots), table, summary, store.experiment, as_csv=as_csv)
        content = _digest(requests, checked)
        earlier = store.outputs.find(_id(name, content))
        may_have_other_digest = earlier.result["contexts"] != content if earlier else not name
        if table.converted and may_have_other_digest:
            literal = _literal_digest(read)
            if literal and (manifest := store.outputs.find(_id(name, literal))):
                earlier, content = manifest, literal
        manifest = earlier or _decide(store, checked, str(table.file), _id(name, content), content)
    result = BatchResult.model_validate(manifest.result)
    if result.contexts != content:
        raise DataError(
            f"The batch {name!r} was decided before, for other contexts. Give this one a new name."
        )
    notes = [*table.notes(), *summary.notes()]
    if result.erased:
        notes.append(f"{result.erased:,} rows are left out, since their units were erased.")
    return manifest, {"repeated": earlier is not None, "notes": notes, "unused_columns": table.unused()}


def parse_batch_columns(columns: Mapping[str, str], name: str) -> dict[str, str]:
    """Check a mapping from fields to columns. A batch takes a log line's fields, and `exclude`."""
    parse_columns({field: column for field, column in columns.items() if field != "exclude"}, name)
    return dict(columns)


def _id(name: str | None, content: str) -> str:
    return f"batch-{digest(['name', name] if name else ['contexts', content])}"


def _requests(table: MappedTable, slots: int | None = None) -> _Requests:
    for row, fields, fault in table:
        try:
            if fault:
                raise RequestError(str(fault))
            request = validated(DecisionRequest, fields | {"slots": slots})
        except RequestError as error:
            raise BadRowError(table.file, row.line, str(error)) from None
        yield row.line, request


def _checked(
    requests: _Requests, table: MappedTable, summary: FeatureSummary, experiment: Experiment, *, as_csv: bool
) -> _Requests:
    """Check every row, so that a bad one stops the batch before anything is decided."""
    first_lines: dict[object, int] = {}  # by event_id
    line = 0
    for line, request in requests:
        summary.add(drop_paths(request.observation, experiment.features.drop), line)
        problem = None
        if request.event_id is not None and first_lines.setdefault(request.event_id, line) != line:
            problem = (
                f"event_id {request.event_id!r} is in line {first_lines[request.event_id]} too. "
                "Give each row its own, or leave the column out"
            )
        elif request.unit_id is None and experiment.rewards.match == "unit_id":
            problem = (
                "unit_id is missing, so no reward could reach it. "
                "Call the column so, or name yours, as in --column unit_id=customer"
            )
        elif as_csv and is_formula(request.event_id):
            problem = (
                f"a spreadsheet would run the event_id {str(request.event_id)[:80]!r} as a formula, and with "
                "a guard before it, it would match no reward. Write the output as .jsonl or .parquet"
            )
        if problem:
            raise BadRowError(table.file, line, problem)
        yield line, request
    if not line:
        raise DataError(f"{table.file} has no rows.")


def _digest(requests: _Requests, copy: IO[bytes] | None = None) -> str:
    """Return the digest that identifies these requests, and write them to `copy` for _CheckedRows."""
    content = hashlib.sha256()
    optional_fields = DecisionRequest.model_fields.keys() - _IN_EVERY_DIGEST
    for line, request in requests:
        text = to_json(request, exclude={field for field in optional_fields if not getattr(request, field)})
        content.update(text)
        if copy:
            copy.write(b"[%d,%b]\n" % (line, text))
    return content.hexdigest()


def _literal_digest(read: Callable[..., MappedTable]) -> str | None:
    """Return the table's digest with JSON in cells read as text, as some stored batches have it."""
    try:
        return _digest(_requests(read(wanted=_IN_EVERY_DIGEST, literally=True)))
    except (DataError, PydanticSerializationError):
        return None


class _CheckedRows:
    """Reads the copy of the requests, without erased units. It gives each row an `event_id`."""

    def __init__(self, file: IO[bytes], source: str, batch_id: str, erased: Erased) -> None:
        self._file, self._source, self._batch_id, self._erased = file, source, batch_id, erased
        self.count = sum(1 for _ in self._numbered())

    def chunks(self) -> Iterator[tuple[int, _ByLine]]:
        """Yield all requests in order, in chunks, each with the number of rows before it."""
        rows = self._numbered()
        for start in range(0, self.count, ROWS_AT_ONCE):
            if requests := self._requests(islice(rows, ROWS_AT_ONCE)):
                yield start, requests

    def sample(self) -> _ByLine:
        """Return one chunk's worth of requests, from all over the batch and in random order."""
        size = min(self.count, ROWS_AT_ONCE)
        numbers = np.random.default_rng(0).choice(self.count, size, replace=False) + 1
        texts = dict.fromkeys(numbers.tolist(), b"")  # which fixes their order
        texts |= {number: text for number, text in self._numbered() if number in texts}
        return self._requests(texts.items())

    @contextmanager
    def locating_errors(self, decider: Decider, requests: _ByLine) -> Iterator[None]:
        """Turn the decider's refusal of these requests into an error that names the table's line."""
        try:
            yield
        except RequestError:
            for line in sorted(requests):
                try:
                    decider.resolve([requests[line]])
                except RequestError as error:
                    raise BadRowError(self._source, line, str(error)) from None
            raise

    def _numbered(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return enumerate(self._file, 1)

    def _requests(self, rows: Iterable[tuple[int, bytes]]) -> _ByLine:
        requests: dict[int, Any] = {}
        for number, text in rows:
            line, fields = from_json(text)
            if not self._erased.has_unit(fields["unit_id"]):
                fields["event_id"] = fields["event_id"] or f"{self._batch_id}-{number}"
                requests[line] = SimpleNamespace(**_UNSET | fields)  # validated before it was copied
        return requests


def _decide(store: Store, checked: IO[bytes], source: str, batch_id: str, content: str) -> Manifest:
    decider = Decider(store)
    decider.refresh()
    contexts = _CheckedRows(checked, source, batch_id, Erased(store.root))
    rows = 0
    with TemporaryDirectory(prefix="banditflow-") as folder, TemporaryDirectory(prefix="banditflow-") as work:
        limited = _with_limits(store, decider, contexts, Path(work)) if store.experiment.max_share else None
        decided_at = store.clock()
        plans = limited.plans(to_ms(decided_at) / 1000) if limited else repeat(None)
        for (start, requests), planned in zip(contexts.chunks(), plans, strict=False):
            with contexts.locating_errors(decider, requests):
                lines = decider.decide(list(requests.values()), planned)
            (Path(folder) / f"{start:012d}.jsonl").write_bytes(encode(lines))
            rows += len(lines)
        result = BatchResult(rows=rows, contexts=content, decided_at=decided_at, erased=contexts.count - rows)
        _require_known_store(store)  # again, since deciding may have taken long
        if limited:
            limited.record.save(store.root, decided_at)
        return store.outputs.publish(batch_id, Path(folder), result)


def _with_limits(store: Store, decider: Decider, contexts: _CheckedRows, scratch: Path) -> LimitedBatch:
    limited = LimitedBatch(decider, store.experiment, scratch)
    if decider.serving.models:
        sample = contexts.sample()
        with contexts.locating_errors(decider, sample):
            limited.set_prices(list(sample.values()))
    for _, requests in contexts.chunks():
        with contexts.locating_errors(decider, requests):
            limited.score(list(requests.values()))
    limited.draw()
    return limited
