"""Run a join in Athena. Its rows are published where the query wrote them; only its notes are read."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.backends.aws.athena import Unload
from banditflow.backends.aws.join_query import join_query
from banditflow.backends.aws.join_summary import read_notes, summary
from banditflow.backends.service import JobError
from banditflow.backends.transfer import scratch
from banditflow.config.aws import Athena
from banditflow.errors import DataError
from banditflow.jobs.join.spec import SPEC_FILE, JoinSpec
from banditflow.logs.file_names import is_surely_plain
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.ledger.records import MANIFEST
from banditflow.store.outputs import folder_of
from banditflow.store.row_files import ROWS_FILE, UNLOADED_ROWS
from banditflow.store.rows import SCHEMA
from banditflow.store.store import Store

_MARKS = "erased.txt"


class JoinWork(Unload):
    """One window's join as an Athena query."""

    def __init__(self, store: Store, spec: JoinSpec, settings: Athena) -> None:
        super().__init__(store, spec.id, settings)
        self._spec = spec

    def submit(self, name: str) -> str:
        """Start the query under the job's name, and return its handle."""
        erased, marks = Erased(self._store.root), scratch(self._store, name) / _MARKS
        query = join_query(self._spec, self._table(), name, erased)
        files = self._spec.files
        plain = {file.name for file in files if is_surely_plain(file.name, file.size)}
        self._list_files(name, [(file.name, file.role) for file in files], plain)
        if erased:
            marks.create(_listed(erased))
            self._link(name, "erased", [str(marks)])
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
        self._tidy(name)

    def _publish(self, name: str, handle: str) -> None:
        target, erased = self._target(name), Erased(self._store.root)
        if ((scratch(self._store, name) / _MARKS).read() or b"") != _listed(erased):
            for file in target.files():  # the erasure may have passed before they were written
                file.remove()
            raise JobError(f"Units were erased while the Athena query {handle} ran. It must run again.")
        files, names = self._written(name, handle, target)
        inside = {file.path.removeprefix(f"{target.path}/"): file for file in files}
        rows = [path for path in inside if path.startswith(UNLOADED_ROWS)]
        notes = read_notes(file for path, file in inside.items() if path not in rows)
        # Athena answers with no rows, not with an error, for a place that it does not find.
        filled = {file.name for file in self._spec.files if file.content}
        if missed := sorted(
            address for address in names.keys() - notes["path"].keys() if names[address] in filled
        ):
            raise DataError(
                f"Athena read nothing from {len(missed)} of {len(names)} log files, such as {missed[0]}. "
                "Check that they exist, and are not in an archive storage class."
            )
        with TemporaryDirectory(prefix="banditflow-") as folder:
            result = summary(self._spec, notes, names, Path(folder), erased)
            Path(folder, SPEC_FILE).write_text(self._spec.model_dump_json(), encoding="utf-8")
            if not rows:
                schema = SCHEMA.append(pa.field("reward_delay_ms", pa.int64()))
                pq.write_table(schema.empty_table(), Path(folder, ROWS_FILE))
            self._store.outputs.publish(self.output, Path(folder), result, attempt=target.name, in_place=rows)

    def _target(self, name: str) -> Location:
        return self._store.root / folder_of(self.output) / digest(name)[:12]


def _listed(erased: Erased) -> bytes:
    return "".join(f"{mark}\n" for mark in sorted(erased.units)).encode()
