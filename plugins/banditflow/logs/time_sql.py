"""`times.read_event_time` in SQL, for DuckDB and Athena alike. tests/test_times.py holds them together."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

from banditflow.times import EPOCH_UNITS, EVENT_MS, ISO_TIME, Period, Zones

_DAY_MS = 86_400_000
# Nearly all ISO times are written so, and need not be taken apart.
_USUAL = r"^\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-](0\d|1[0-4]):[0-5]\d)?)?$"
_NO_ZONE = r"^.{10}[T\d:.]*$"


def with_times(source: str, zones: Zones, *, number: str, iso_ms: str) -> str:
    """Return a query that adds `time_ms` to a relation with the text column `stamp`.

    A date without a time also gets `day_end_ms`, its last millisecond. The engine gives two expressions:
    `number` reads `stamp` as a double, and `iso_ms` reads the column `iso` as milliseconds in UTC.
    """
    in_ms = " ".join(
        f"WHEN stamp_number >= {low:e} AND stamp_number < {high:e} THEN stamp_number * {unit:e}"
        for low, high, unit in EPOCH_UNITS
    )
    offset = f"CASE WHEN regexp_like(iso, '{_NO_ZONE}') THEN {offset_sql(zones, 'wall')} ELSE 0 END"
    next_day = f"(wall + {_DAY_MS})"
    layers = (
        f"{number} AS stamp_number",
        f"CASE {in_ms} END AS since_1970",
        f"CASE WHEN since_1970 IS NULL THEN {_as_iso('stamp')} END AS iso",
        f"{iso_ms} AS wall",
        f"""CAST(round(CASE WHEN iso IS NULL THEN since_1970
            WHEN wall >= {EVENT_MS.start} AND wall < {EVENT_MS.stop} THEN wall - {offset if zones else 0} END)
            AS bigint) AS time_ms,
        CASE WHEN length(iso) = 10 THEN CAST({next_day} - {offset_sql(zones, next_day)} AS bigint) - 1 END
            AS day_end_ms""",
    )
    for layer in layers:
        source = f"(SELECT *, {layer} FROM {source})"
    return f"SELECT * FROM {source}"


def _as_iso(text: str) -> str:
    """Respell a time in the one form of ISO 8601 that both engines read alike."""
    tidy = f"upper(trim({text}))"
    year, month, day, hour, minute, second, fraction, hours, minutes = (
        f"coalesce(regexp_extract({tidy}, '{ISO_TIME}', {group}), '')" for group in range(1, 10)
    )
    return f"""CASE WHEN regexp_like({text}, '{_USUAL}') THEN replace({text}, ' ', 'T')
        WHEN regexp_like({tidy}, '{ISO_TIME}') THEN {year} || '-' || {month} || '-' || {day} || CASE
            WHEN {hour} = '' THEN '' ELSE 'T' || {hour} || ':' || rpad({minute}, 2, '0') || ':'
                || rpad({second}, 2, '0') || '.' || rpad({fraction}, 6, '0') || CASE
                WHEN regexp_like({tidy}, '(Z|UTC)$') THEN 'Z' WHEN {hours} = '' THEN ''
                ELSE {hours} || ':' || rpad({minutes}, 2, '0') END END END"""


_DAY = 86400
_CHANGES_KNOWN = range(946_684_800, 2_524_608_000, _DAY)  # 2000 to 2050


@cache
def offset_sql(zones: Zones, wall_ms: str) -> str:
    """Return SQL for a zone's offset in ms. It lists each change, as engines differ on a repeated hour."""
    cases, offset = [], 0
    for (since, zone), (until, _) in zip(zones, (*zones[1:], Period(2**62, "")), strict=False):
        changes = [(since, _offset(since // 1000, zone)), *_changes(zone)]
        for start, following in (change for change in changes if since <= change[0] < until):
            cases.append(f"WHEN {wall_ms} < {start} THEN {offset}")
            offset = following
    return f"CASE {' '.join(cases)} ELSE {offset} END" if cases else "0"


def _changes(zone: str) -> Iterator[tuple[int, int]]:
    """Yield each change of the clocks: the wall-clock time from which it holds, and the new offset."""
    for day in _CHANGES_KNOWN:
        if (new := _offset(day + _DAY, zone)) != _offset(day, zone):
            second = day + bisect_left(range(day, day + _DAY), True, key=lambda at: _offset(at, zone) == new)
            yield 1000 * second + new, new


def _offset(second: int, zone: str) -> int:
    offset = datetime.fromtimestamp(second, ZoneInfo(zone)).utcoffset()
    return (offset or timedelta()) // timedelta(milliseconds=1)
