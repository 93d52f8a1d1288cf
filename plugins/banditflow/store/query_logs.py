"""Store the rows of log queries as log files. An answer replaces earlier ones for the days it covers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pydantic_core import to_json

from banditflow.config.logs import LogFormat, Query, log_sql
from banditflow.errors import DataError
from banditflow.logs.from_tables import table_lines
from banditflow.logs.line_fields import fields_of
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span, read_event_time, start_of, whole_days

log = logging.getLogger(__name__)
# Query a day more on each side, since a warehouse may keep local times, or compare them as text.
QUERY_MARGIN = timedelta(days=1)
MAX_ROWS = 5_000_000  # of one answer, which is compared with the stored rows in memory
MIN_MISSING_ROWS = 20  # to raise an error; fewer may be deleted on purpose, even if they are most of a day
REPLACED_COUNT_FILE = ".replaced"  # in a day's folder: how many of its rows have been changed or deleted


class _DayChange(NamedTuple):
    """What an answer changes in one day's folder."""

    folder: Location
    outdated: list[Location]  # the files that hold a row which the answer no longer has
    lines: set[bytes]  # to write: the new rows, and the other rows of those files
    stored: int
    added: int
    removed: int


def fetch(store: Store, role: Role, span: Span, *, log_format: LogFormat, may_be_gone: bool = False) -> None:
    """Run each query for the days of `span`. Raise if most of a day is missing, unless it `may_be_gone`."""
    for name, query in store.logs.queries(role).items():
        zone = store.experiment.timezone
        days = whole_days(Span(start=max(span.start, EPOCH), end=span.end), zone)
        bounds = {"start": max(days.start - QUERY_MARGIN, EPOCH), "end": days.end + QUERY_MARGIN}
        with run_query(store, role, query, bounds, log_format) as (row_count, lines):
            erased = Erased(store.root)
            answer = _by_day(lines, erased, day_folder(span.end))
        erased.save_events()
        stored_days = {
            entry.location.name
            for entry in (store.root / name).entries()
            if day_folder(bounds["start"]) <= entry.location.name <= day_folder(bounds["end"])
        }
        changes = [
            _compare_day(store.root / name / day, answer[day], days, zone, erased)
            for day in sorted({*answer, *stored_days})
        ]
        if not may_be_gone:
            _require_most_rows(changes, row_count, role)
        for change in changes:
            _apply(change)
        added, removed = sum(change.added for change in changes), sum(change.removed for change in changes)
        log.info(
            "The query of logs.%s gave %s rows, of which %s are new. It changed or deleted %s.",
            role,
            *(f"{count:,}" for count in (row_count, added, removed)),
        )


@contextmanager
def run_query(
    store: Store, role: Role, query: Query, bounds: dict[str, datetime], log_format: LogFormat
) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Run a log query with `start` and `end`. Yield the number of its rows, and the rows as JSON lines."""
    with TemporaryDirectory(prefix="banditflow-") as folder:
        file = Path(folder, "rows.parquet")
        row_count = store.session.warehouse(query.connection).dump(log_sql(query), bounds, file, MAX_ROWS)
        try:
            yield row_count, _lines(file, role, log_format)
        except DataError as error:
            raise DataError(str(error).replace(str(file), f"The query of logs.{role}")) from None


def rows_replaced(store: Store, role: Role, span: Span) -> int:
    """Return how many rows in or near this span the queries have taken back. A join may lack as many."""
    first, last = day_folder(span.start - QUERY_MARGIN), day_folder(span.end + QUERY_MARGIN)
    return sum(
        int((entry.location / REPLACED_COUNT_FILE).read() or 0)
        for name in store.logs.queries(role)
        for entry in (store.root / name).entries()
        if entry.is_folder and first <= entry.location.name <= last
    )


def day_folder(moment: datetime | date) -> str:
    """Return the name of the folder for a query's rows of this day."""
    return f"dt={moment:%Y-%m-%d}"


def _lines(file: Path, role: Role, log_format: LogFormat) -> Iterator[bytes]:
    for _, lines in table_lines(Location.of(str(file)), role, log_format, also_needed=["timestamp"]):
        yield from filter(None, lines.to_pylist())


def _time_of(fields: dict[str, object]) -> datetime | date | None:
    try:
        return read_event_time(fields.get("timestamp"))
    except ValueError:
        return None


def _by_day(lines: Iterator[bytes], erased: Erased, undated: str) -> dict[str, set[bytes]]:
    """Group the lines by the folder of their day. Those without a time go into the folder `undated`."""
    days: dict[str, set[bytes]] = defaultdict(set)
    copies: Counter[bytes] = Counter()
    for line in lines:
        fields = fields_of(line) or {}
        if erased.matches(fields):
            continue
        if "reward" in fields and "reward_id" not in fields:  # number equal rows, which are not retries
            copies[line] += 1
            if copies[line] > 1:
                line = to_json(fields | {"copy": copies[line]})
        moment = _time_of(fields)
        days[day_folder(moment) if moment else undated].add(line)
    return days


def _compare_day(folder: Location, answer: set[bytes], days: Span, zone: str, erased: Erased) -> _DayChange:
    """Compare an answer with a day's stored rows. Outside `days` it may be cut off, so it removes nothing."""

    def is_covered(line: bytes) -> bool:
        moment = _time_of(fields_of(line) or {})
        return moment is None or days.start <= start_of(moment, zone) < days.end

    logs = (file for file in folder.files() if not file.name.startswith("."))
    files = {file: set(erased.without(file.read() or b"").splitlines()) for file in logs}
    stored = set[bytes]().union(*files.values())
    removed, added = set(filter(is_covered, stored - answer)), answer - stored
    outdated = [file for file, lines in files.items() if not lines.isdisjoint(removed)]
    lines = added.union(*(files[file] - removed for file in outdated))
    return _DayChange(folder, outdated, lines, len(stored), len(added), len(removed))


def _require_most_rows(changes: list[_DayChange], row_count: int, role: Role) -> None:
    """Raise if most of a day is gone: a table that is being reloaded, or has expired, is no correction."""
    emptied = [day for day in changes if 2 * (day.removed - day.added) > day.stored]
    missing = sum(day.removed - day.added for day in emptied)
    if missing >= MIN_MISSING_ROWS or (missing and not row_count):
        raise DataError(
            f"The query of logs.{role} no longer gives {missing:,} of the rows that it gave from "
            f"{emptied[0].folder.name.removeprefix('dt=')} on, so those are kept. Restore them, or choose a "
            "later start. If they were deleted on purpose, join again and ignore the check missing_logs."
        )


def _apply(day: _DayChange) -> None:
    """Write a day's changes. If this is cut short, the next answer removes what is left."""
    if day.removed:
        count_file = day.folder / REPLACED_COUNT_FILE
        count_file.replace(b"%d" % (int(count_file.read() or 0) + day.removed))
    content = b"".join(line + b"\n" for line in sorted(day.lines))
    written = day.folder / f"{digest(content.decode())}.jsonl"
    if content:
        written.replace(content)
    for file in day.outdated:
        if file != written:
            file.remove()
