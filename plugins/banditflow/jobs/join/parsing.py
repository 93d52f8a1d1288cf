"""Parse and check log lines with lines.sql.

Planning must read each new file for its times. It caches the parsed lines, so that the join need not read the
file again.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from banditflow.config.logs import LogFormat
from banditflow.jobs.join.sql import fill, literal, script
from banditflow.logs.lines import LogSource, log_lines, register_lines
from banditflow.logs.time_scan import FileTimes, NewFile, scan, times_by_file
from banditflow.logs.time_sql import with_duckdb_times
from banditflow.schema import FIELDS
from banditflow.storage.digests import digest
from banditflow.storage.duckdb_engine import Connection, database
from banditflow.times import Span

MAX_CACHED_BYTES = 8 * 2**30  # of logs whose lines wait for their join, mostly on disk
GZIP_RATIO = 8  # how many times its size a gzip file is assumed to hold
# Beyond this size, parsed lines go to a Parquet file. A table would take the memory that the join needs, and
# reading it back from DuckDB's spill files is several times slower.
MAX_BYTES_IN_MEMORY = 64 * 2**20
_TO_PARQUET = """
COPY checked_lines TO ? (
    FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 200, WRITE_BLOOM_FILTER false,
    ROW_GROUP_SIZE_BYTES '16MB')
"""
_TYPES = {
    "name": "VARCHAR",
    "names": ["VARCHAR"],
    "time": "VARCHAR",
    "flag": "BOOLEAN",
    "integer": "BIGINT",
    "number": "DOUBLE",
    "numbers": ["DOUBLE"],
    "features": "JSON",
    "per_action": "JSON",
    "slate": "JSON",
}
_RANKS = pa.schema({"file": pa.int32(), "rank": pa.int32()})
_AS_TEXT = dict.fromkeys(("reward", "type", "received_at", "repeat_of", "banditflow_fault"), "VARCHAR")
_FIELDS = literal(json.dumps({name: _TYPES[field.kind] for name, field in FIELDS.items()} | _AS_TEXT))


@dataclass(frozen=True)
class LineParser:
    """Parses log lines, and checks them against the rules and the experiment's actions."""

    actions: tuple[str, ...] | None

    def scan(self, span: Span, files: Sequence[NewFile], log_format: LogFormat) -> dict[str, FileTimes]:
        """Return each file's times. Within `one_engine`, cache the lines of those that arrived in `span`."""
        free_bytes = MAX_CACHED_BYTES
        to_cache: dict[int, NewFile] = {}
        times = {}
        with database() as connection:
            table = self._cache_table(log_format)
            if not _cached_files(connection, table):  # only the first scan fills the cache
                for file in files:
                    size = unpacked_size(file.source)
                    if (not file.arrival or file.arrival.overlaps(span)) and size <= free_bytes:
                        to_cache[len(to_cache)] = file
                        free_bytes -= size
            if to_cache:
                times = self._parse_and_cache(connection, table, to_cache, log_format)
        return times | scan([file for file in files if file.name not in times], log_format)

    def create_lines(
        self, connection: Connection, sources: Sequence[LogSource], log_format: LogFormat
    ) -> None:
        """Create `lines` and `ranks` for join.sql. Only the files that `scan` has not cached are parsed."""
        table = self._cache_table(log_format)
        cached_files = _cached_files(connection, table)
        # Map each file's number to its position in `sources`. Uncached files are numbered after the cached.
        ranks = {
            cached_files.get(_key(source), len(cached_files) + rank): rank
            for rank, source in enumerate(sources)
        }
        connection.from_arrow(pa.table([list(ranks), list(ranks.values())], schema=_RANKS)).create("ranks")
        unparsed = {number: sources[rank] for number, rank in ranks.items() if number >= len(cached_files)}
        tables = []
        if reused := ranks.keys() - unparsed.keys():
            where = f"WHERE file BETWEEN {min(reused)} AND {max(reused)} AND file IN (SELECT file FROM ranks)"
            tables.append(f"{table} {where}" if len(reused) < len(cached_files) else table)
        if unparsed or not tables:
            with log_lines(connection, unparsed, log_format):
                self._parse(connection, "parsed_here", log_format, unparsed.values())
            tables.append("parsed_here")
        connection.execute(f"CREATE VIEW lines AS FROM {' UNION ALL FROM '.join(tables)}")

    def faults(self, lines: Sequence[bytes]) -> list[str | None]:
        """Return, for each decision line, the first rule that it breaks, or None."""
        with database() as connection:
            register_lines(connection, lines)
            self._parse(connection, "checked", LogFormat(), sources=())
            return [fault for (fault,) in connection.sql("SELECT fault FROM checked ORDER BY id").fetchall()]

    def _cache_table(self, log_format: LogFormat) -> str:
        return f"memory.main.lines_{digest([self.actions, log_format.key])}"

    def _parse_and_cache(
        self, connection: Connection, table: str, files: Mapping[int, NewFile], log_format: LogFormat
    ) -> dict[str, FileTimes]:
        sources = {number: file.source for number, file in files.items()}
        with log_lines(connection, sources, log_format) as unread:
            self._parse(connection, table, log_format, sources.values())
        keys = json.dumps(list(map(_key, sources.values())))
        connection.execute(f"CREATE TABLE {table}_files AS SELECT ? AS keys", [keys])
        query = f"SELECT *, fault = 'the line is not UTF-8' AS is_binary FROM {table}"
        return times_by_file(connection, query, files, unread)

    def _parse(
        self, connection: Connection, table: str, log_format: LogFormat, sources: Iterable[LogSource]
    ) -> None:
        """Store the checked lines of `log_lines`, which come from `sources`, under this name."""
        connection.execute("SET VARIABLE actions = ?::VARCHAR[]", [self.actions and list(self.actions)])
        values = {
            "fields": _FIELDS,
            "by_unit": log_format.by_unit,
            "timed": with_duckdb_times("stamped", log_format.zones),
        }
        connection.execute(fill(script("lines.sql"), values))
        if sum(map(unpacked_size, sources)) <= MAX_BYTES_IN_MEMORY:
            connection.execute(f"CREATE TABLE {table} AS FROM checked_lines")
            return
        [(folder,)] = connection.execute("SELECT current_setting('temp_directory')").fetchall()
        file = f"{folder}/{table}.parquet"
        connection.execute(_TO_PARQUET, [file])
        connection.execute(f"CREATE VIEW {table} AS FROM read_parquet({literal(file)})")


def unpacked_size(source: LogSource) -> int:
    """Estimate how many bytes of lines a file holds."""
    is_plain = source.location.name.endswith((".jsonl", ".json"))
    return source.size * (1 if is_plain else GZIP_RATIO)


def _key(source: LogSource) -> str:
    return f"{source.location} {source.size} {source.role}"


def _cached_files(connection: Connection, table: str) -> dict[str, int]:
    """Return the number that each file has in the table of cached lines, by the file's key."""
    name = f"{table.rpartition('.')[2]}_files"
    if not connection.execute("FROM duckdb_tables() WHERE table_name = ?", [name]).fetchall():
        return {}
    [(keys,)] = connection.table(f"{table}_files").fetchall()
    return {key: number for number, key in enumerate(json.loads(keys))}
