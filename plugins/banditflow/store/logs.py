"""Which log files bear on a window. Each file's range of event times is read once and cached."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from banditflow.settings import Tables
from banditflow.store.lines import database, log_lines
from banditflow.store.location import Entry, Location
from banditflow.store.outputs import digest
from banditflow.store.records import Role
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, FOREVER, Span, to_ms

HOUR_MS = 3_600_000
_DATED = re.compile(r"(?:^|/)((?:19|20)\d\d)(?:/(0[1-9]|1[0-2])(?:/([0-3]\d)(?:/([0-2]\d))?)?)?$")
_PARTITION = re.compile(r"(?:^|/)dt=(\d{4})-(\d\d)-(\d\d)$")
_BOOKKEEPING = re.compile(
    r"\.|_(SUCCESS|temporary|(common_)?metadata|started_|committed_)"
)  # Spark's, and hidden files
_Range = tuple[int, int]  # the first and last millisecond

_SCAN = """
WITH parsed AS (
    SELECT file, line, raw, in_rewards, try(json_transform(decode(raw), '{
        "type": "VARCHAR", "action": "VARCHAR", "reward": "VARCHAR", "shown": "VARCHAR",
        "timestamp": "VARCHAR", "received_at": "VARCHAR"}')) AS j
    FROM log_lines
), timed AS (
    SELECT file, hash(hash(line, raw)) AS fingerprint,
        j IS NOT NULL AND is_reward(j, in_rewards) AS rewarding,
        time_ms(CASE WHEN rewarding THEN coalesce(j.timestamp, j.received_at) ELSE j.timestamp END) AS time
    FROM parsed
)
-- Decisions go by the hour, so that one stray time does not put a file into every window between.
SELECT file, hex(sum(fingerprint)),
    list((first, last) ORDER BY first) FILTER (NOT rewarding AND first IS NOT NULL),
    min(first) FILTER (rewarding), max(last) FILTER (rewarding), bool_or(rewarding AND first IS NULL)
FROM (
    SELECT file, rewarding, sum(fingerprint) AS fingerprint, min(time) AS first, max(time) AS last
    FROM timed GROUP BY file, rewarding, time // 3600000
) GROUP BY file
"""


class LogFile(NamedTuple):
    name: str
    role: Role
    size: int
    content: str  # a digest


class _Scanned(NamedTuple):
    size: int
    version: str
    content: str
    decisions: list[_Range]
    rewards: list[_Range]


_Index = TypeAdapter(dict[str, _Scanned])


class Logs:
    """The log files that may bear on windows inside `span`, listed once."""

    def __init__(self, store: Store, span: Span, rewards_from: Sequence[str] = ()) -> None:
        self._store = store
        self._lookback, self._wait = store.experiment.join.lookback, store.experiment.rewards.wait
        # Folders go by arrival, and Firehose names a folder after the oldest record of a file.
        arrivals = Span(
            start=span.start - self._lookback - timedelta(days=1),
            end=span.end + store.experiment.rewards.delay + store.experiment.join.horizon,
        )
        self._files: dict[str, tuple[LogFile, _Scanned]] = {}
        places: dict[Role, Sequence[str]] = {
            "decisions": store.decision_logs,
            "rewards": rewards_from or store.reward_logs,
        }
        for role, names in places.items():
            for name in names:
                self._add(name, role, arrivals)

    def bearing_on(self, window: Span) -> list[LogFile]:
        """Decisions are read a little beyond the window, to recognise a retry across its edge."""
        earliest = to_ms(window.start - self._lookback)
        last_decision = to_ms(window.end + min(self._lookback, self._wait)) - 1
        last_reward = to_ms(window.end + self._wait) - 1
        return sorted(
            file
            for file, scanned in self._files.values()
            if _touches(scanned.decisions, earliest, last_decision)
            or _touches(scanned.rewards, earliest, last_reward)
        )

    def decision_times(self) -> list[tuple[int, int]]:
        """The ranges in which there may be decisions, in milliseconds."""
        return sorted({times for _, scanned in self._files.values() for times in scanned.decisions})

    def _add(self, name: str, role: Role, arrivals: Span) -> None:
        root, tables = self._store.locate(name), self._store.experiment.logs.tables
        by_day: dict[str, dict[str, Entry]] = defaultdict(dict)
        for entry in _walk(root, root, arrivals):
            inside = entry.location.path.removeprefix(root.path)
            arrival = _arrival_of(inside)
            by_day[f"{arrival.start:%Y-%m-%d}" if arrival else "loose"][inside] = entry
        for day, entries in by_day.items():
            cache = self._store.cache / "logs-1" / digest([name, role, tables.model_dump()]) / f"{day}.json"
            for inside, scanned in _indexed(entries, role, tables, cache).items():
                file = LogFile(name + inside, role, scanned.size, scanned.content)
                self._files.setdefault(file.name, (file, scanned))


def _touches(ranges: list[_Range], first: int, last: int) -> bool:
    return any(start <= last and first <= end for start, end in ranges)


def _period_of(folder: str) -> Span | None:
    """The time that a folder such as 2026/03, 2026/03/01/14 or dt=2026-03-01 stands for, or a little more."""
    if not (dated := _DATED.search(folder) or _PARTITION.search(folder)):
        return None
    year, month, day, hour = (*dated.groups(), None)[:4]
    try:
        start = datetime(int(year or 1), int(month or 1), int(day or 1), int(hour or 0), tzinfo=UTC)
    except ValueError:
        return None
    length = timedelta(hours=1) if hour else timedelta(days=1 if day else 31 if month else 366)
    return Span(start=start, end=start + length)


def _arrival_of(file: str) -> Span | None:
    dated = re.search(r"/(\d{4}/\d\d/\d\d/\d\d|dt=\d{4}-\d\d-\d\d)(?=/)", file)
    return _period_of(dated[0]) if dated else None


def _walk(root: Location, folder: Location, arrivals: Span) -> Iterator[Entry]:
    for entry in folder.entries():
        if _BOOKKEEPING.match(entry.location.name):
            continue
        if not entry.is_folder:
            if entry.size:
                yield entry
            continue
        inside = entry.location.path.removeprefix(root.path)
        # A year's folder is always opened: something else may be named 2024.
        period = _period_of(inside) if not re.fullmatch(r"(.*/)?\d{4}", inside) else None
        if (period or ALL_TIME).overlaps(arrivals):
            yield from _walk(root, entry.location, arrivals)


def _indexed(entries: dict[str, Entry], role: Role, tables: Tables, cache: Location) -> dict[str, _Scanned]:
    try:
        index = _Index.validate_json(cache.read() or b"{}")
    except ValidationError:  # a damaged cache is made anew
        index = {}
    new = [name for name, entry in entries.items() if index.get(name, ())[:2] != (entry.size, entry.version)]
    if new:
        with (
            database() as connection,
            log_lines(connection, [(entries[n].location, entries[n].size, role) for n in new], tables),
        ):
            found = {row[0]: row[1:] for row in connection.sql(_SCAN).fetchall()}
        for number, name in enumerate(new):
            entry, ranges = entries[name], found.get(number)
            times = _ranges(_arrival_of(name), *ranges[1:]) if ranges else ([], [])
            index[name] = _Scanned(entry.size, entry.version, ranges[0] if ranges else "", *times)
        cache.replace(_Index.dump_json(index))
    return {name: index[name] for name in entries}


def _ranges(
    arrival: Span | None,
    decisions: list[_Range] | None,
    first_reward: int | None,
    last_reward: int,
    untimed: bool,
) -> tuple[list[_Range], list[_Range]]:
    arrived = (to_ms(arrival.start), to_ms(arrival.end) - 1) if arrival else (to_ms(EPOCH), to_ms(FOREVER))
    if untimed:  # such a reward is in time for any decision that came before it arrived
        return decisions or [], [(0, max(arrived[1] + HOUR_MS, last_reward or 0))]
    if first_reward is not None or decisions:
        return decisions or [], [] if first_reward is None else [(first_reward, last_reward)]
    # A file without one readable time must still be counted: where it arrived, or else in every join.
    return ([arrived], []) if arrival else ([], [arrived])
