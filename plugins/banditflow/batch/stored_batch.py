"""A batch's stored decisions, and how they get into the logs, an output file or a database table."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from pydantic import BaseModel

from banditflow.batch.attempt import Attempt, Shard, lines_file_name
from banditflow.batch.columns import columns_of, parse_lines
from banditflow.batch.output import LINE_FIELDS, output_rows, output_schema, write_rows
from banditflow.config.logs import SqlTable
from banditflow.errors import DataError
from banditflow.serving.log_lines import Line, decisions_and_repeats, encode
from banditflow.serving.requests import RequestError
from banditflow.serving.sticky import FOR_BATCHES, StickyDecider
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.machine import KnownStore
from banditflow.store.outputs import Manifest, folder_of
from banditflow.store.store import Store

log = logging.getLogger(__name__)
_UNAVAILABLE = 503


class BatchResult(BaseModel):
    """The result in a batch's manifest."""

    rows: int
    contexts: str  # the digest of the requests
    decided_at: datetime
    erased: int = 0  # further rows, which were left out
    erased_version: str = ""  # of the erased units that were left out
    repeats: int = 0  # rows whose sticky units held an action
    empty: int = 0  # rows for which no item was eligible
    passed_over: int = 0  # rows that named an item which was not eligible

    def notes(self) -> list[str]:
        """Return a sentence for each kind of row that is no plain decision."""
        counts = {
            "rows keep the action that their unit holds, and are logged as repeats.": self.repeats,
            "rows name items that are unknown or not eligible, which are passed over.": self.passed_over,
            "rows have no eligible item. Their action is empty, and they are not logged.": self.empty,
            "rows are left out, since their units were erased.": self.erased,
        }
        return [f"{count:,} {text}" for text, count in counts.items() if count]


def require_known_store(store: Store) -> None:
    """Refuse an empty mount or an older copy of the store, since a batch has no spool to wait in."""
    known = KnownStore(store)
    known.require_same_id()
    known.require_log_folder("decisions")
    known.checked_state()


@contextmanager
def sticky_decider(store: Store) -> Iterator[StickyDecider]:
    """Open the sticky assignments. If their database is unavailable, raise an error that Airflow retries."""

    def log_abandoned(lines: list[Line]) -> None:
        store.logs.append("decisions", f"{store.clock():%Y/%m/%d/%H}/{digest(lines)}.jsonl", encode(lines))

    sticky = StickyDecider(store, log_abandoned, FOR_BATCHES)
    try:
        with sticky.assignments:
            yield sticky
    except RequestError as error:
        if error.status == _UNAVAILABLE:
            raise ConnectionError(str(error)) from error
        raise


class StoredBatch:
    """A published batch. Its decisions lie in its folder until they are logged, then in the logs alone."""

    def __init__(self, store: Store, manifest: Manifest, attempt: Attempt | None = None) -> None:
        """An `attempt` may still have the output rows, which are far quicker to read than the lines."""
        self._store, self._manifest = store, manifest
        self._attempt = attempt if attempt and attempt.id == manifest.attempt else None
        self.id, self.result = manifest.id, BatchResult.model_validate(manifest.result)
        self.partitions = sorted(int(file.removesuffix(".jsonl")) for file in manifest.files)
        self._erased, self._folder = Erased(store.root), store.root / folder_of(self.id)

    @property
    def is_logged(self) -> bool:
        return (self._folder / "logged").exists()

    def rows(self) -> int:
        """Return the number of rows, without those of units that have been erased since."""
        if not self._erased.differs_from(self.result.erased_version):
            return self.result.rows
        return sum(self._lines(partition).count(b"\n") for partition in self.partitions)

    def write(self, output: Location, *, has_slots: bool) -> list[str]:
        """Write the output file. Return a note for each field that had to be escaped for spreadsheets."""
        with TemporaryDirectory(prefix="banditflow-") as folder:
            file = Path(folder, f"output.{output.name.lower().rpartition('.')[2]}")
            notes = write_rows(
                map(self._output_rows, self.partitions), output_schema(has_slots=has_slots), file
            )
            output.replace(file)
        return notes

    def insert(self, target: SqlTable, *, has_slots: bool) -> None:
        """Add the batch's rows to a database table, apart from those that it has already."""
        key = ["batch_id", "event_id", *(["slot"] if has_slots else [])]
        fields = sorted(output_schema(has_slots=has_slots), key=lambda field: field.name not in key)
        schema = pa.schema([("batch_id", pa.string()), *fields, ("decided_at", pa.timestamp("s"))])
        decided_at = self.result.decided_at.replace(tzinfo=None, microsecond=0)

        def batches() -> Iterator[pa.RecordBatch]:
            for rows in map(self._output_rows, self.partitions):
                batch_ids, times = (pa.repeat(value, len(rows)) for value in (self.id, decided_at))
                columns = [batch_ids, *(rows[field.name] for field in fields), times.cast("timestamp[s]")]
                yield from pa.table(columns, schema=schema).to_batches()

        reader = pa.RecordBatchReader.from_batches(schema, batches())
        added = self._store.session.warehouse(target.connection).load(target.table, reader, key)
        log.info("%s rows were added to %s.", f"{added:,}", target.table)

    def log(self, shard: Shard) -> None:
        """Write a shard's lines to the logs, and delete the batch's copy if the logs will keep them."""
        store, result, is_logged = self._store, self.result, self.is_logged
        # The copy stays if Firehose regroups the lines, if the logs lie outside the store and may expire, or
        # if some rows are not in the log of decisions.
        uses_firehose, has_other_rows = store.experiment.aws.firehose, result.repeats or result.empty
        keeps_copy = uses_firehose or has_other_rows or not store.logs.owns(store.logs.decisions[0])
        for partition in shard.select(self.partitions):
            # A file is simply written again, but a stream would repeat its lines.
            sent = self._folder / f"sent/{partition}"
            if not (is_logged or (uses_firehose and sent.exists())):
                self._log_partition(partition)
                if uses_firehose:
                    sent.create(b"")
            if not keeps_copy and self._in_logs(partition).exists():
                with suppress(PermissionError):  # a role that may only write keeps both
                    self._copy(partition).remove()

    def mark_logged(self) -> None:
        """Record that all shards are logged."""
        (self._folder / "logged").create(b"")

    def _log_partition(self, partition: int) -> None:
        store, content, name = self._store, self._lines(partition), self._log_name(partition)
        if not (store.experiment.sticky or self.result.repeats or self.result.empty):
            store.logs.append("decisions", name, content, filtered_by=self.result.erased_version)
            return
        decisions, repeats = decisions_and_repeats(parse_lines(content))
        store.logs.append("decisions", name, encode(decisions))
        store.logs.append("rewards", name, encode(repeats))
        if store.experiment.sticky:
            with sticky_decider(store) as sticky:
                sticky.mark_logged([line for line in decisions if "unit_id" in line])

    def _output_rows(self, partition: int) -> pa.Table:
        attempt = None if self._erased.differs_from(self.result.erased_version) else self._attempt
        if attempt and attempt.file("answers.parquet", partition).exists():
            return attempt.table("answers.parquet", partition)
        return output_rows(columns_of(parse_lines(self._lines(partition)), LINE_FIELDS))

    def _log_name(self, partition: int) -> str:
        return f"{self.result.decided_at:%Y/%m/%d/%H}/{self.id}-{lines_file_name(partition)}"

    def _copy(self, partition: int) -> Location:
        return self._store.root / self._manifest.path(lines_file_name(partition))

    def _in_logs(self, partition: int) -> Location:
        return self._store.logs.server_location("decisions") / self._log_name(partition)

    def _lines(self, partition: int) -> bytes:
        """Return a partition's lines, from the batch's folder or else the logs, without erased units."""
        location = self._copy(partition)
        checksum = self._manifest.files[location.name]
        if (lines := location.read()) is None and (lines := self._in_logs(partition).read()) is not None:
            location = self._in_logs(partition)
        if lines is not None and self._erased.differs_from(self.result.erased_version):
            return self._erased.without(lines)  # an erasure invalidates the checksum
        if lines is None or hashlib.sha256(lines).hexdigest() != checksum:
            fault = "is missing, from the logs too" if lines is None else "fails its checksum"
            raise DataError(f"{location} {fault}, so the batch cannot be repeated. Restore it from a backup.")
        return lines
