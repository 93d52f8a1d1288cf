"""Find the times in new log files with an Athena query, as logs/time_scan.py does on the worker."""

from collections.abc import Sequence
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.backends.aws.athena import Unload
from banditflow.backends.aws.join_query import times_query
from banditflow.backends.transfer import scratch
from banditflow.config.aws import Athena
from banditflow.jobs.spec import Plan
from banditflow.logs.time_scan import FileTimes, NewFile, times_by_file
from banditflow.schema import Role
from banditflow.storage.duckdb_engine import database
from banditflow.store.store import Store
from banditflow.times import Zones

_SCANNED_TIMES = """
SELECT file, 0 AS fingerprint, rewarding, unnest([first_ms, last_ms]) AS time, day_end, untimed, is_binary
FROM times JOIN numbers USING (path)
"""


class ScanPlan(Plan):
    """The files that one task has Athena scan."""

    prefix: ClassVar[str] = "scan"
    files: tuple[tuple[str, Role, str], ...]  # with the version of each
    zones: Zones


class ScanWork(Unload):
    """A scan as an Athena query. After `collect`, `times` has the wanted files in which it saw a line."""

    def __init__(self, store: Store, plan: ScanPlan, wanted: Sequence[NewFile], settings: Athena) -> None:
        super().__init__(store, plan.id, settings)
        self._plan, self._wanted = plan, wanted
        self.times: dict[str, FileTimes] = {}

    def submit(self, name: str) -> str:
        """Start the query under the job's name, and return its handle."""
        query = times_query(self._plan.zones, self._table(), name)
        self._write_file_lists(name, [(file, role) for file, role, _ in self._plan.files])
        return self._start(name, query, scratch(self._store, name) / "times")

    def collect(self, name: str, handle: str) -> None:
        """Read the finished query's times, and delete its files."""
        files, names = self._query_output(name, handle, scratch(self._store, name) / "times")
        if files:
            times = pa.concat_tables(pq.read_table(pa.BufferReader(file.read_existing())) for file in files)
            path_of = {names[path]: path for path in times["path"].unique().to_pylist()}
            seen = [file for file in self._wanted if file.name in path_of]
            paths = pa.array([path_of[file.name] for file in seen], pa.string())
            with database() as connection:
                connection.register("times", times)
                connection.register("numbers", pa.table({"path": paths, "file": pa.array(range(len(seen)))}))
                scanned = times_by_file(connection, _SCANNED_TIMES, dict(enumerate(seen)), unread={})
            self.times = {file: entry._replace(content=entry.version) for file, entry in scanned.items()}
        scratch(self._store, name).remove_tree()
