"""Log files as a table of checked lines. Planning and the join get a new file's from one reading."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from banditflow.jobs.join.sql import fill, literal, script
from banditflow.logs.database import Connection, database, timed
from banditflow.logs.dialect import Dialect
from banditflow.logs.lines import LogSource, log_lines
from banditflow.logs.time_scan import NewFile, Scanned, scan, summed_up
from banditflow.schema import FIELDS, MAX_ACTIONS, MAX_LINE_BYTES
from banditflow.storage.digests import digest
from banditflow.times import Span

KEPT_BYTES = 8 * 2**30  # of logs whose lines wait for their join, on disk beyond join.memory_mb
PACKING = 8  # how much more a gzip file is taken to hold
_TYPES = {
    **{"name": "VARCHAR", "names": ["VARCHAR"], "time": "VARCHAR", "flag": "BOOLEAN", "whole": "BIGINT"},
    **{"number": "DOUBLE", "numbers": ["DOUBLE"], "features": "JSON", "described": "JSON", "slate": "JSON"},
}
_RANKS = pa.schema({"file": pa.int32(), "rank": pa.int32()})
_AS_TEXT = dict.fromkeys(("reward", "type", "received_at", "banditflow_fault"), "VARCHAR")
_FIELDS = literal(json.dumps({name: _TYPES[field.kind] for name, field in FIELDS.items()} | _AS_TEXT))


@dataclass(frozen=True)
class Checks:
    """What, beside its dialect, a line is checked against."""

    actions: tuple[str, ...] | None

    def scan(self, near: Span, files: Sequence[NewFile], dialect: Dialect) -> dict[str, Scanned]:
        """A scanner that keeps the lines of files which arrived `near`, for joins within `one_engine`."""
        room, kept = KEPT_BYTES, dict[int, NewFile]()
        with database() as connection:
            table = self._kept(dialect)
            for file in () if _numbers_in(connection, table) else files:
                size = file.source.size * (PACKING if file.name.endswith(".gz") else 1)
                if (not file.arrival or file.arrival.overlaps(near)) and size <= room:
                    kept[len(kept)], room = file, room - size
            found = self._keep(connection, table, kept, dialect) if kept else {}
        return found | scan([file for file in files if file.name not in found], dialect)

    def offer(self, connection: Connection, sources: Sequence[LogSource], dialect: Dialect) -> None:
        """Make `lines` and `ranks`, and parse those files that planning has not."""
        known = _numbers_in(connection, table := self._kept(dialect))
        numbers = [known.get(_key(each), len(known) + rank) for rank, each in enumerate(sources)]
        ranks = {number: rank for rank, number in enumerate(numbers)}
        connection.from_arrow(pa.table([list(ranks), list(ranks.values())], schema=_RANKS)).create("ranks")
        others = {number: sources[rank] for number, rank in ranks.items() if number >= len(known)}
        tables = []
        if own := ranks.keys() - others.keys():
            some = f" WHERE file BETWEEN {min(own)} AND {max(own)} AND file IN (SELECT file FROM ranks)"
            tables.append(table + some * (len(own) < len(known)))
        if others or not tables:
            self._parse(connection, "parsed_here", others, dialect)
            tables.append("parsed_here")
        connection.execute(f"CREATE VIEW lines AS FROM {' UNION ALL FROM '.join(tables)}")

    def _kept(self, dialect: Dialect) -> str:
        return f"memory.main.lines_{digest([self.actions, dialect.key])}"

    def _keep(
        self, connection: Connection, table: str, files: Mapping[int, NewFile], dialect: Dialect
    ) -> dict[str, Scanned]:
        unread = self._parse(connection, table, {n: file.source for n, file in files.items()}, dialect)
        keys = json.dumps([_key(file.source) for file in files.values()])
        connection.execute(f"CREATE TABLE {table}_files AS SELECT ? AS keys", [keys])
        query = f"SELECT *, fault = 'the line is not UTF-8' AS is_binary FROM {table}"
        return summed_up(connection, query, files, unread)

    def _parse(
        self, connection: Connection, table: str, sources: Mapping[int, LogSource], dialect: Dialect
    ) -> dict[int, str]:
        connection.execute("SET VARIABLE actions = ?::VARCHAR[]", [self.actions and list(self.actions)])
        values = {"table": table, "fields": _FIELDS, "by_unit": dialect.by_unit}
        values["timed"] = timed("stamped", dialect.zones)
        limits = {"max_line": MAX_LINE_BYTES, "max_actions": MAX_ACTIONS}
        with log_lines(connection, sources, dialect) as unread:
            connection.execute(fill(script("lines.sql"), values | limits))
        return unread


def _key(source: LogSource) -> str:
    return f"{source.location} {source.size} {source.role}"


def _numbers_in(connection: Connection, table: str) -> dict[str, int]:
    name = f"{table.rpartition('.')[2]}_files"
    if not connection.execute("FROM duckdb_tables() WHERE table_name = ?", [name]).fetchall():
        return {}
    [(keys,)] = connection.table(f"{table}_files").fetchall()
    return {key: number for number, key in enumerate(json.loads(keys))}
