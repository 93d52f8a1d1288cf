"""Find out which ranges of time each log file holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from banditflow.config.logs import LogFormat
from banditflow.logs.lines import LogSource, log_lines
from banditflow.logs.time_sql import with_duckdb_times
from banditflow.schema import MAX_LINE_BYTES
from banditflow.storage.duckdb_engine import Connection, database
from banditflow.times import Span

RangeMs = tuple[int, int]  # the first and last millisecond
NOT_JSON_LINES = "is not JSON lines in UTF-8, plain or gzip"

# jobs/join/lines.sql gives the same columns, for the files that a join parses whole. This parses less of
# each line. tests/logs/test_lines.py holds the two to the same results.
_TIMED = """
WITH parsed AS (
    SELECT file, line, raw, in_rewards, fields_of(text, '{
        "type": "VARCHAR", "action": "VARCHAR", "reward": "VARCHAR", "shown": "BOOLEAN",
        "timestamp": "VARCHAR", "received_at": "VARCHAR", "banditflow_fault": "VARCHAR"}') AS j
    FROM (SELECT *, CASE WHEN octet_length(raw) <= @max_line@ THEN try(decode(raw)) END AS text
        FROM log_lines)
), stamped AS (
    SELECT *, j IS NOT NULL AND is_reward(j, in_rewards, raw) AS rewarding,
        CASE WHEN rewarding THEN coalesce(j.timestamp, j.received_at) ELSE j.timestamp END AS stamp
    FROM parsed
)
SELECT file, hash(hash(line, raw)) AS fingerprint, rewarding, time_ms AS time,
    CASE WHEN rewarding THEN day_end_ms END AS day_end,
    rewarding AND stamp IS NULL AND j.banditflow_fault IS NULL AS untimed,
    CASE WHEN j IS NULL AND octet_length(raw) <= @max_line@ THEN try(decode(raw)) IS NULL END AS is_binary
FROM (@timed@)
""".replace("@max_line@", str(MAX_LINE_BYTES))
# Group times by the hour, so that one stray time does not put a file into every window between.
_BY_FILE = """
SELECT file, hex(sum(fingerprint)),
    list((first, last) ORDER BY first) FILTER (NOT rewarding AND first IS NOT NULL),
    list((first, last) ORDER BY first) FILTER (rewarding AND first IS NOT NULL), bool_or(untimed),
    bool_or(dated), bool_or(is_binary)
FROM (
    SELECT file, rewarding, sum(fingerprint) AS fingerprint, min(time) AS first,
        max(coalesce(day_end, time)) AS last, bool_or(untimed) AS untimed, count(day_end) > 0 AS dated,
        bool_or(is_binary) AS is_binary
    FROM ({}) GROUP BY file, rewarding, time // 3600000
) GROUP BY file
"""
_NO_LINES = "", None, None, False, False, False  # the row of _BY_FILE for an empty file


class NewFile(NamedTuple):
    """A log file whose times are not known yet."""

    name: str
    source: LogSource
    version: str
    arrival: Span | None  # by its folder


class FileTimes(NamedTuple):
    """What the index knows of one log file."""

    size: int
    version: str
    content: str  # changes when the file does
    decisions: list[RangeMs]
    rewards: list[RangeMs]
    untimed: bool  # it has rewards without a time
    dated: bool  # it has rewards with a date and no time of day
    unread: str | None  # why it could not be read to its end


# Finds the times of new files. A file that it leaves out is treated as not yet arrived.
Scanner = Callable[[Sequence[NewFile], LogFormat], Mapping[str, FileTimes]]


def scan(files: Sequence[NewFile], log_format: LogFormat) -> dict[str, FileTimes]:
    """Read the files in DuckDB, and return the times of each by its name."""
    if not files:
        return {}
    sources = {number: file.source for number, file in enumerate(files)}
    with database() as connection, log_lines(connection, sources, log_format) as unread:
        query = _TIMED.replace("@timed@", with_duckdb_times("stamped", log_format.zones))
        return times_by_file(connection, query, dict(enumerate(files)), unread)


def times_by_file(
    connection: Connection, query: str, files: Mapping[int, NewFile], unread: Mapping[int, str]
) -> dict[str, FileTimes]:
    """Sum up a query by file. The query has a row for each line, with the columns of _TIMED."""
    by_file = {row[0]: row[1:] for row in connection.sql(_BY_FILE.format(query)).fetchall()}
    scanned = {}
    for number, file in files.items():
        content, decisions, rewards, untimed, dated, is_binary = by_file.get(number, _NO_LINES)
        times = decisions or [], rewards or [], untimed, dated
        # Report a binary file without times as unread. An archive would otherwise count as a few bad lines.
        unread_reason = unread.get(number, NOT_JSON_LINES if is_binary and not any(times) else None)
        scanned[file.name] = FileTimes(file.source.size, file.version, content, *times, unread_reason)
    return scanned
