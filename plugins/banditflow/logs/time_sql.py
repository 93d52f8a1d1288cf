"""Write the SQL that reads the times of log lines, for DuckDB and Athena alike."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

from banditflow.times import DAY_MS, EPOCH_UNITS, EVENT_MS, ISO_TIME, Zones

_DAY_SECONDS = 86400
_DAYS_WITH_KNOWN_OFFSETS = range(946_684_800, 2_524_608_000, _DAY_SECONDS)  # 2000 to 2050
# Nearly all ISO times are written so, and need not be taken apart.
_COMMON_ISO_TIME = (
    r"^\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-](0\d|1[0-4]):[0-5]\d)?)?$"
)
_NO_ZONE = r"^.{10}[T\d:.]*$"


def with_times(source: str, zones: Zones, *, number: str, iso_ms: str) -> str:
    """Return a query that adds `time_ms` to a relation with the text column `stamp`.

    A date without a time also gets `day_end_ms`, its last millisecond. tests/test_times.py holds this to
    `times.read_event_time`. Each engine supplies two expressions: `number` reads `stamp` as a double, and
    `iso_ms` reads the column `iso` as milliseconds in UTC.
    """
    in_ms = " ".join(
        f"WHEN stamp_number >= {low:e} AND stamp_number < {high:e} THEN stamp_number * {unit:e}"
        for low, high, unit in EPOCH_UNITS
    )
    offset = f"CASE WHEN regexp_like(iso, '{_NO_ZONE}') THEN {_offset_sql(zones, 'wall')} ELSE 0 END"
    next_day = f"(wall + {DAY_MS})"
    layers = (
        f"{number} AS stamp_number",
        f"CASE {in_ms} END AS since_1970",
        f"CASE WHEN since_1970 IS NULL THEN {_as_iso('stamp')} END AS iso",
        f"{iso_ms} AS wall",
        f"""CAST(round(CASE WHEN iso IS NULL THEN since_1970
            WHEN wall >= {EVENT_MS.start} AND wall < {EVENT_MS.stop} THEN wall - {offset if zones else 0} END)
            AS bigint) AS time_ms,
        CASE WHEN length(iso) = 10 THEN CAST({next_day} - {_offset_sql(zones, next_day)} AS bigint) - 1 END
            AS day_end_ms""",
    )
    for layer in layers:
        source = f"(SELECT *, {layer} FROM {source})"
    return f"SELECT * FROM {source}"


def with_duckdb_times(source: str, zones: Zones) -> str:
    """Return `with_times` for DuckDB."""
    # A cast that fails is slow.
    number = "try_cast(CASE WHEN NOT contains(stamp, ':') THEN stamp END AS DOUBLE)"
    return with_times(source, zones, number=number, iso_ms="epoch_ms(try_cast(iso AS TIMESTAMPTZ))")


def _as_iso(text: str) -> str:
    """Respell a time in the one form of ISO 8601 that both engines read alike."""
    tidy = f"upper(trim({text}))"
    year, month, day, hour, minute, second, fraction, hours, minutes = (
        f"coalesce(regexp_extract({tidy}, '{ISO_TIME}', {group}), '')" for group in range(1, 10)
    )
    return f"""CASE WHEN regexp_like({text}, '{_COMMON_ISO_TIME}') THEN replace({text}, ' ', 'T')
        WHEN regexp_like({tidy}, '{ISO_TIME}') THEN {year} || '-' || {month} || '-' || {day} || CASE
            WHEN {hour} = '' THEN '' ELSE 'T' || {hour} || ':' || rpad({minute}, 2, '0') || ':'
                || rpad({second}, 2, '0') || '.' || rpad({fraction}, 6, '0') || CASE
                WHEN regexp_like({tidy}, '(Z|UTC)$') THEN 'Z' WHEN {hours} = '' THEN ''
                ELSE {hours} || ':' || rpad({minutes}, 2, '0') END END END"""


@cache
def _offset_sql(zones: Zones, wall_ms: str) -> str:
    """Return SQL for a zone's offset in ms. It lists each change, as engines differ on a repeated hour."""
    cases, offset = [], 0
    ends = [*(period.since for period in zones[1:]), math.inf]
    for (since, zone), until in zip(zones, ends, strict=False):
        changes = [(since, _offset_ms(since // 1000, zone)), *_clock_changes(zone)]
        for start, next_offset in (change for change in changes if since <= change[0] < until):
            cases.append(f"WHEN {wall_ms} < {start} THEN {offset}")
            offset = next_offset
    return f"CASE {' '.join(cases)} ELSE {offset} END" if cases else "0"


def _clock_changes(zone: str) -> Iterator[tuple[int, int]]:
    """Yield each change of the clocks: the wall-clock time from which it holds, and the new offset."""
    for day in _DAYS_WITH_KNOWN_OFFSETS:
        if (new_offset := _offset_ms(day + _DAY_SECONDS, zone)) != _offset_ms(day, zone):
            # Search the day for the first second that has the new offset.
            second = day + bisect_left(
                range(day, day + _DAY_SECONDS), True, key=lambda at: _offset_ms(at, zone) == new_offset
            )
            yield 1000 * second + new_offset, new_offset


def _offset_ms(second: int, zone: str) -> int:
    offset = datetime.fromtimestamp(second, ZoneInfo(zone)).utcoffset()
    return (offset or timedelta()) // timedelta(milliseconds=1)
