"""Run a join in Athena, so that the worker reads no log.

The query's rows and repeats are published where it wrote them. Beside them it writes *notes*: counts and
sums by topic and key, from which the join's summary is made. See sql/rows.sql.
"""

import json
import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from banditflow.backends.aws.athena import Unload
from banditflow.backends.aws.join_query import join_query
from banditflow.backends.service import JobError
from banditflow.backends.transfer import scratch
from banditflow.config.aws import Athena
from banditflow.errors import DataError
from banditflow.jobs.join.amounts import Amount
from banditflow.jobs.join.spec import SPEC_FILE, JoinResult, JoinSpec, MalformedLine, write_line_totals
from banditflow.logs.locations import is_known_uncompressed
from banditflow.schema import CATALOGUE_VERSION
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.ledger.format import MANIFEST
from banditflow.store.ledger.profile import DELAY_EDGES, Profile, RevisionTotals
from banditflow.store.outputs import folder_of
from banditflow.store.rows import ROWS_FILE, SCHEMA, SET_ASIDE_FILE, UNLOADED_REPEATS, UNLOADED_ROWS
from banditflow.store.store import Store

_HASHED_IDS_FILE = "erased.txt"


class JoinWork(Unload):
    """One window's join as an Athena query."""

    def __init__(self, store: Store, spec: JoinSpec, settings: Athena) -> None:
        super().__init__(store, spec.id, settings)
        self._spec = spec

    def submit(self, name: str) -> str:
        """Start the query under the job's name, and return its handle."""
        erased, hashed_ids_file = Erased(self._store.root), scratch(self._store, name) / _HASHED_IDS_FILE
        query = join_query(self._spec, self._table(), name, erased)
        files = self._spec.files
        not_gzip = {file.name for file in files if is_known_uncompressed(file.name, file.size)}
        self._write_file_lists(name, [(file.name, file.role) for file in files], not_gzip)
        if erased:
            hashed_ids_file.create(_hashed_id_lines(erased))
            self._write_symlinks(name, "erased", [str(hashed_ids_file)])
        return self._start(name, query, self._target(name), ", partitioned_by = ARRAY['part']")

    def collect(self, name: str, handle: str) -> None:
        """Publish the finished query's output, and delete its other files."""
        store = self._store
        if not store.outputs.find(self.output):
            self._publish(name, handle)
        manifest = store.outputs.get(self.output)
        published = {store.root / manifest.path(file) for file in manifest.files}
        for file in (store.root / folder_of(self.output)).files():
            if file not in published and file.name != MANIFEST:  # notes, and what failed queries left
                file.remove()
        scratch(self._store, name).remove_tree()

    def _publish(self, name: str, handle: str) -> None:
        target, erased = self._target(name), Erased(self._store.root)
        if ((scratch(self._store, name) / _HASHED_IDS_FILE).read() or b"") != _hashed_id_lines(erased):
            for file in target.files():  # they may hold rows that the erasure did not see
                file.remove()
            raise JobError(f"Units were erased while the Athena query {handle} ran. It must run again.")
        files, names = self._query_output(name, handle, target)
        by_path = {file.path.removeprefix(f"{target.path}/"): file for file in files}
        row_paths = [path for path in by_path if path.startswith(UNLOADED_ROWS)]
        published = [*row_paths, *(path for path in by_path if path.startswith(UNLOADED_REPEATS))]
        notes = _read_notes(file for path, file in by_path.items() if path not in published)
        # Check that every file was read: for a missing one, Athena returns no rows instead of an error.
        non_empty = {file.name for file in self._spec.files if file.content}
        if missed := sorted(
            address for address in names.keys() - notes["path"].keys() if names[address] in non_empty
        ):
            raise DataError(
                f"Athena read nothing from {len(missed)} of {len(names)} log files, such as {missed[0]}. "
                "Check that they exist, and are not in an archive storage class."
            )
        with TemporaryDirectory(prefix="banditflow-") as folder:
            result = _summary(self._spec, notes, names, Path(folder), erased)
            Path(folder, SPEC_FILE).write_text(self._spec.model_dump_json(), encoding="utf-8")
            if not row_paths:
                schema = SCHEMA.append(pa.field("reward_delay_ms", pa.int64()))
                pq.write_table(schema.empty_table(), Path(folder, ROWS_FILE))
            self._store.outputs.publish(
                self.output, Path(folder), result, attempt=target.name, in_place=published
            )

    def _target(self, name: str) -> Location:
        return self._store.root / folder_of(self.output) / digest(name)[:12]


def _hashed_id_lines(erased: Erased) -> bytes:
    return "".join(f"{hashed_id}\n" for hashed_id in sorted(erased.units)).encode()


class NoteTotals(NamedTuple):
    """The notes with one topic and key: their number, and the sums and bounds of their amounts."""

    lines: int = 0
    total: float = 0
    squares: float = 0
    lowest: float = 0
    highest: float = 0
    first_ms: int = 0
    digest: str = "0"


Notes = Mapping[str, Mapping[str, NoteTotals]]  # by topic and key
_AMOUNT = TypeAdapter(Amount)


def _read_notes(files: Iterable[Location]) -> Notes:
    """Read the notes from their Parquet files, in which they borrow the columns of a row."""
    by_topic: dict[str, dict[str, NoteTotals]] = defaultdict(dict)
    for file in files:
        table = pq.read_table(pa.BufferReader(file.read_existing()))
        columns = ("action", "event_id", "action_probs", "time_ms", "observation")
        for row in table.select(columns).to_pylist():
            topic, key, (count, total, squares, lowest, highest), first_ms, digest = row.values()
            by_topic[topic][key] = NoteTotals(int(count), total, squares, lowest, highest, first_ms, digest)
    return by_topic


def _summary(
    spec: JoinSpec, notes: Notes, names: Mapping[str, str], folder: Path, erased: Erased
) -> JoinResult:
    """Return the join's summary, and write its side files. `names` has each log's name by its address."""
    line_counts = {status: int(totals.total) for status, totals in notes["fate"].items()}
    line_totals = write_line_totals(list(map(_amount, notes["amount"])), line_counts, folder)
    rewards = defaultdict(NoteTotals, notes["rewards"])
    counts, all_rows = line_totals["counts"], rewards["all"]
    if set_aside := [key.split(" ", 1) for key in notes["set_aside"]]:
        statuses, ids = zip(*set_aside, strict=True)
        pq.write_table(pa.table({"event_id": ids, "fate": statuses}), folder / SET_ASIDE_FILE)
    metrics = defaultdict(NoteTotals, notes["metric"])
    return JoinResult(
        rows=all_rows.lines,
        matched=rewards["matched"].lines,
        reward_sum=all_rows.total,
        reward_range=(all_rows.lowest, all_rows.highest),
        rows_digest=all_rows.digest,
        **line_totals,
        metrics={name: (metrics[name].total, metrics[name].squares) for name in spec.metrics},
        catalogues=sorted(key for key in notes["catalogue"] if re.fullmatch(CATALOGUE_VERSION, key)),
        orders=int(notes["orders"].get("all", NoteTotals()).total) if spec.credit else None,
        profile=_profile(notes, counts, all_rows.squares),
        **(spec.write_malformed(_malformed(notes, names), folder, erased) if counts["malformed"] else {}),
    )


def _amount(note: str) -> Amount:
    """Read an amount from its note, in which every field is text."""
    status, amount_key, *totals, sample = json.loads(note)
    metric, *flags, _ = json.loads(amount_key)
    sampled_line = json.loads(sample or "null") or [None] * 5  # the last five fields of Amount
    return _AMOUNT.validate_python([status, metric, *flags, *totals, *sampled_line])


def _profile(notes: Notes, counts: dict[str, int], squares: float) -> Profile:
    by_place = [notes["place"][str(place + 1)] for place in range(len(notes["place"]))]
    return Profile.of(
        counts,
        squares,
        actions={action: totals.lines for action, totals in notes["action"].items()},
        delays={(0, *DELAY_EDGES)[int(bucket)]: totals.lines for bucket, totals in notes["delay"].items()},
        revisions={
            int(revision): RevisionTotals(
                first_ms=totals.first_ms, rows=totals.lines, reward_sum=totals.total
            )
            for revision, totals in notes["revision"].items()
        },
        places=[(totals.lines, totals.total) for totals in by_place],
    )


def _malformed(notes: Notes, names: Mapping[str, str]) -> Iterator[MalformedLine]:
    """Yield the malformed lines, without line numbers, which Athena does not have."""
    for key, totals in sorted(notes["malformed"].items()):
        path, fault, raw, in_window = json.loads(key)
        line = MalformedLine(names[path], None, fault, b64decode(raw), json.loads(in_window or "null"))
        yield from [line] * int(totals.total)
