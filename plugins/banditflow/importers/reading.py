"""Read one file of an import, and use each of its rows or count it under one status."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel
from pydantic_core import to_json

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, DataError
from banditflow.features.paths import drop_paths
from banditflow.importers import dsjson
from banditflow.importers.normalize import REWARD_WITHOUT_ITEM, Normalizer
from banditflow.importers.shares import ArmShares, Probability
from banditflow.importers.vw import examples
from banditflow.schema import FIELDS
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.rows import SCHEMA
from banditflow.tables.chunks import Fault, MappedRow
from banditflow.tables.feature_summary import FeatureSummary
from banditflow.tables.files import TableFile
from banditflow.tables.folders import TablePart, TableParts
from banditflow.tables.mapping import MappedTable
from banditflow.tables.names import name_key
from banditflow.tables.raw_chunks import LineError

MAX_ROWS = 2_000_000
LINE_STATUSES = ("used", "duplicate", "conflicting", "not_shown", "erased", "malformed", "blank")
IMPORTED_FIELDS = tuple(name for name in FIELDS if name not in ("reward_id", "metric", "revision"))
RowReader = MappedTable | dsjson.DsjsonReader | examples.VwDecisionReader


@dataclass(frozen=True)
class ImportOptions:
    """How to read a file: the options of `banditflow import`."""

    columns: Mapping[str, str] = field(default_factory=dict)
    features: Sequence[str] = ()
    without_probabilities: bool = False
    probability: Probability | None = None

    def __post_init__(self) -> None:
        if self.probability is not None and self.without_probabilities:
            raise ConfigError("Give --probability or --without-probabilities, not both.")


class Rejection(BaseModel):
    """The rows that were left out for one reason."""

    reason: str
    rows: int = 0
    first_line: int
    first_value: str | None


def reader_of(part: TablePart, options: ImportOptions, experiment: Experiment) -> RowReader:
    """Return the reader for the file's format: DSJSON, Vowpal Wabbit's, or a table."""
    file, columns = TableFile(part.location), options.columns
    actions, zone = experiment.action_names, experiment.timezone
    first_rows = [row.cells for row in islice(file.rows(), 20)] if file.format == "jsonl" else []
    if any(map(dsjson.is_dsjson, first_rows)):
        if options.features or columns.keys() - {"reward"}:
            raise ConfigError(f"{file} is DSJSON, whose fields are fixed. Leave out --column and --features.")
        return dsjson.DsjsonReader(file, columns.get("reward", dsjson.LABEL), actions, zone)
    table_columns = [columns.get(name) or name for name in ("action_prob", "reward")]
    is_text = file.format == "csv" and examples.is_vw_text(file, table_columns)
    is_table = any(name_key(key) in map(name_key, table_columns) for row in first_rows for key in row)
    if is_text or (any(map(examples.is_vw_json, first_rows)) and not is_table):
        if options.features or columns:
            raise ConfigError(
                f"{file} is a Vowpal Wabbit log, whose fields are fixed. Leave out --column and --features."
            )
        return examples.VwDecisionReader(
            file, examples.VwTextReader(file) if is_text else file.rows(), actions
        )
    logged = not options.without_probabilities and options.probability is None
    return MappedTable(
        TableParts(part.location, [part]),
        wanted=IMPORTED_FIELDS,
        needed=["action", "reward", *(["action_prob"] if logged else [])],
        columns=columns,
        features=options.features,
        zone=zone,
        feature_config=experiment.features,
        advice="Name yours with --column FIELD=NAME and --features. If no probability was logged, give an "
        "A/B test's with --probability, or train on the rows all the same with --without-probabilities.",
    )


def with_probabilities(source: RowReader, shares: ArmShares, location: Location) -> Iterator[MappedRow]:
    """Yield the rows, each with the probability of its arm."""
    for mapped in source:
        try:
            shares.fill(mapped.fields)
        except ValueError as error:
            raise LineError(location, mapped.row.line, str(error)) from None
        yield mapped


class RowCollector:
    """One pass over a file, which uses each row or counts it under one status."""

    def __init__(self, normalizer: Normalizer, rejected: TextIO, erased: Erased) -> None:
        self._normalizer, self._rejected, self._erased = normalizer, rejected, erased
        self._reasons: dict[str, Rejection] = {}
        self._seen: dict[str, tuple[bytes, int]] = {}  # each id's content and first line
        self._conflicting: set[str] = set()
        self.counts = dict.fromkeys(LINE_STATUSES, 0)
        self.digest, self.feature_summary = hashlib.sha256(), FeatureSummary()

    def read(self, source: Iterable[MappedRow], location: Location) -> pa.Table:
        """Return the usable rows."""
        rows, batches = self._usable(source, location), []
        while batch := list(islice(rows, 10_000)):
            batches.append(pa.RecordBatch.from_pylist(batch, SCHEMA))
            if len(self._seen) > MAX_ROWS:
                raise DataError(f"{location} has over {MAX_ROWS:,} rows. Import it as several files.")
        table = pa.Table.from_batches(batches, SCHEMA)
        for event_id in sorted(self._conflicting):
            self._reject("conflicting", self._seen[event_id][1], _conflict(event_id))
        return table.filter(~pc.field("event_id").isin(pa.array(list(self._conflicting), pa.string())))

    def rejections(self) -> list[Rejection]:
        """Return why rows were left out, the commonest reason first."""
        return sorted(self._reasons.values(), key=lambda rejection: -rejection.rows)

    def _usable(self, source: Iterable[MappedRow], location: Location) -> Iterator[dict[str, Any]]:
        for mapped in self._normalizer.checked(source):
            if self._erased.has_unit(mapped.fields.get("unit_id")):
                self._reject("erased", mapped.row.line, Fault("the unit has been erased"))
                continue
            row, line = self._normalizer.shape(mapped), mapped.row.line
            if isinstance(row, Fault):
                # Skipping such rows would keep only the slates that earned nothing.
                if row.reason == REWARD_WITHOUT_ITEM:
                    raise LineError(location, line, f"{REWARD_WITHOUT_ITEM}.")
                self._reject("malformed", line, row)
            elif mapped.fields.get("shown") is False:
                self._reject("not_shown", line, Fault("the action was never shown"))
            elif self._is_new(row, line, named="event_id" in mapped.fields):
                self.feature_summary.add(
                    drop_paths(mapped.fields["observation"], self._normalizer.drop), line
                )
                yield row

    def _is_new(self, row: dict[str, Any], line: int, *, named: bool) -> bool:
        event_id = row["event_id"]
        # A generated id is blanked, so that the same rows in another format are the same data set.
        # Without a unit_id, sample_prob derives from that id, so it is blanked too.
        blanked = {"event_id": 0} if row["unit_id"] else {"event_id": 0, "sample_prob": 0}
        content = hashlib.sha256(to_json(row if named else row | blanked)).digest()
        if event_id not in self._seen:
            self._seen[event_id] = (content, line)
            self.digest.update(content)
            return True
        if self._seen[event_id][0] == content:
            self._reject("duplicate", line, Fault("the row repeats an earlier one", event_id))
        else:
            self._conflicting.add(event_id)
            self.digest.update(content)
            self._reject("conflicting", line, _conflict(event_id))
        return False

    def _reject(self, status: str, line: int, fault: Fault) -> None:
        value = None if fault.value is None else repr(fault.value)[:80]
        first = Rejection(reason=fault.reason, first_line=line, first_value=value)
        self._reasons.setdefault(fault.reason, first).rows += 1
        self.counts[status] += 1
        entry = {"line": line, "fate": status, "reason": fault.reason, "value": value}
        print(to_json(entry).decode(), file=self._rejected)


def _conflict(event_id: str) -> Fault:
    return Fault("different rows share an event_id", event_id)
