"""Which log files bear on a window. The times in their lines decide; folders only say where to look."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from banditflow.config.experiment import earliest_reward, reach_of_decisions
from banditflow.errors import DataError
from banditflow.logs.dialect import Dialect
from banditflow.logs.folders import BOOKKEEPING, LOOSE, PARTITION, Folder, folders_of
from banditflow.logs.index import CACHE, Digests, LogIndex, Summary, by_its_name, cached, merged
from banditflow.logs.lines import LogSource
from banditflow.logs.locations import LogLocations
from banditflow.logs.time_scan import NewFile, Range, Scanned, Scanner, scan
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.times import ALL_TIME, MILLISECOND, Span, to_ms

DAY, DAY_MS = timedelta(days=1), 86_400_000


class LogFile(NamedTuple):
    name: str
    role: Role
    size: int
    content: str  # a digest
    unread: str | None = None  # why it cannot be read to its end


class _Times(NamedTuple):
    decisions: list[Range]
    rewards: list[Range]
    strays: list[Range]  # where to count lines that no window would otherwise read


class LogSelection:
    """The log files that may bear on windows inside `span`, listed once."""

    def __init__(
        self,
        places: LogLocations,
        span: Span,
        dialect: Dialect,
        rewards_from: Sequence[str] = (),
        *,
        may_be_gone: bool = False,
        scanner: Scanner = scan,
    ) -> None:
        self._places, self._experiment, self._span, self._dialect = places, places.experiment, span, dialect
        self._early = earliest_reward(places.experiment) + places.experiment.rewards.rivalry
        self._early_ms = self._early // MILLISECOND
        horizon = places.experiment.rewards.delay + max(places.experiment.join.horizon, DAY)
        # Folders go by arrival, and Firehose names a folder after the oldest record of a file.
        self._near = Span(start=span.start - self._early - DAY, end=span.end + horizon)
        self._files: dict[Folder, list[tuple[LogFile, _Times]]] = {}
        by_role: dict[Role, Sequence[str]] = {
            "decisions": places.decisions,
            "rewards": rewards_from or places.rewards,
        }
        self._dated: set[str] = set()  # the files that have rewards with a date and no time of day
        indexes = [LogIndex(places, name, role, dialect) for role, names in by_role.items() for name in names]
        for index in indexes:
            if not may_be_gone and index.name not in rewards_from:
                _require_mounted(index)
        self._folders = _each_file_once([folder for index in indexes for folder in self._listed(index)])
        self._load([folder for folder in self._folders if self._has_changed(folder)], scanner)
        for index in indexes:
            self._note_days(index)

    def bearing_on(self, window: Span) -> list[LogFile]:
        """Every file with a line that can change the window's rows, or that is counted with it."""
        decisions, rewards, own = wanted = self._wanted(window, self.reach_of_decisions(window))
        return sorted(
            file
            for file, times in self._files_in(self._touching(*wanted))
            if _touches(times.decisions, decisions)
            or _touches(times.rewards, rewards)
            or _touches(times.strays, own)
        )

    def reach_of_decisions(self, window: Span) -> Span:
        """Return the range in which decisions can change the window's rows."""
        rewards = self._reach(window)
        dated = self._dialect.by_unit and any(
            file.name in self._dated and _touches(times.rewards, rewards)
            for file, times in self._files_in(self._touching(rewards))
        )
        return reach_of_decisions(self._experiment, window, dated=dated)

    def digests(self, windows: Sequence[Span]) -> list[str]:
        """Of the files that bear on each. They are remembered, and hold while their folders stay the same."""
        file = self._places.cache / CACHE / f"windows-{digest(sorted({f.index.name for f in self._folders}))}"
        known, keys = cached(Digests, file), []
        for window in windows:
            widest = reach_of_decisions(self._experiment, window, dated=self._dialect.by_unit)
            wanted = self._wanted(window, widest)
            folders = [(f.index.name, f.index.role, f.path, f.summary) for f in self._touching(*wanted)]
            keys.append(digest([wanted, self._dialect.key, folders]))
        found = {
            key: known.get(key) or digest(self.bearing_on(window))
            for key, window in zip(keys, windows, strict=True)
        }
        if not found.keys() <= known.keys():
            file.replace(Digests.dump_json(found))
        return [found[key] for key in keys]

    def all_before(self, moment: datetime) -> list[str]:
        """The files whose lines are all earlier."""
        limit = to_ms(moment)
        return [
            file.name
            for file, times in self._files_in(self._touching((0, limit)))
            if max((last for _, last in (*times.decisions, *times.rewards)), default=limit) < limit
        ]

    def decision_times(self, span: Span) -> list[Range]:
        """The ranges in which there may be decisions: all that touch `span`, and maybe more."""
        files = self._files_in(self._touching(_range(span)))
        return sorted({each for _, times in files for each in times.decisions})

    def _wanted(self, window: Span, decisions: Span) -> tuple[Range, Range, Range]:
        """Of decisions, rewards and strays."""
        return _range(decisions), self._reach(window), _range(window.span)

    def _reach(self, window: Span) -> Range:
        return _range(Span(start=window.start - self._early, end=window.end + self._experiment.rewards.wait))

    def _touching(self, *ranges: Range) -> list[Folder]:
        hull = min(first for first, _ in ranges), max(last for _, last in ranges)
        return [each for each in self._folders if each.summary and _touches(each.summary.times, hull)]

    def _files_in(self, folders: Sequence[Folder]) -> Iterable[tuple[LogFile, _Times]]:
        self._load([each for each in folders if each not in self._files], scan)
        return {
            file.name: (file, times) for each in folders[::-1] for file, times in self._files[each]
        }.values()

    def _listed(self, index: LogIndex) -> list[Folder]:
        known = self._known_days(index)

        def is_wanted(folder: str, period: Span) -> bool:
            """A file may land any time after its lines, so each later day is looked at once."""
            unseen = period.end > self._near.end and f"{period.start:%Y-%m-%d}" not in index.days
            month = period.end - period.start > DAY and period.end > self._near.end
            later = (unseen or month) and not PARTITION.search(folder)
            return later or any(map(period.overlaps, (self._near, *known)))

        return folders_of(index, is_wanted)

    def _known_days(self, index: LogIndex) -> list[Span]:
        reach = self._reach(self._span)
        return [_day(day) for day, ranges in index.days.items() if _touches(ranges, reach)]

    def _has_changed(self, folder: Folder) -> bool:
        known = folder.summary
        return bool(folder.entries) and (not known or known[::2] != (self._listing(folder), folder.seal))

    def _listing(self, folder: Folder) -> str:
        files = sorted(f"{path} {each.size} {each.version}" for path, each in folder.entries.items())
        return digest([self._early_ms, files])

    def _load(self, folders: Sequence[Folder], scanner: Scanner) -> None:
        """All new files go to the scanner at once."""
        known = {folder: _known_files(folder.unsealed()) for folder in folders}
        new = [file for folder in folders for file in _new_files(folder, known[folder])]
        found = scanner(new, self._dialect) if new else {}
        summaries: dict[tuple[LogIndex, str], dict[str, Summary]] = defaultdict(dict)
        for folder, files in known.items():
            index = folder.index
            if news := {path: found[name] for path in folder.entries if (name := index.name + path) in found}:
                index.note_files(folder.path, files := files | news)
            folder.entries = {path: folder.entries[path] for path in files}
            summaries[index, folder.day][folder.path] = self._take_in(folder, files)
        for (index, day), own in summaries.items():
            index.note_summaries(day, own)

    def _take_in(self, folder: Folder, files: dict[str, Scanned]) -> Summary:
        index, arrived = folder.index, _range(folder.arrival) if folder.arrival else None
        self._dated.update(index.name + path for path, scanned in files.items() if scanned.dated)
        self._files[folder] = own = [
            (
                LogFile(index.name + path, index.role, each.size, each.content, each.unread),
                self._times(each, arrived, folder.entries[path].modified),
            )
            for path, each in files.items()
        ]
        times = merged(each for _, kinds in own for ranges in kinds for each in ranges)
        return Summary(self._listing(folder), times, folder.seal)

    def _note_days(self, index: LogIndex) -> None:
        found: dict[str, list[Range]] = defaultdict(list)
        for folder in self._folders:
            if folder.index is index and folder.summary:
                found[folder.day] += folder.summary.times
        known = self._known_days(index)
        index.note_days({day: ranges for day, ranges in found.items() if self._was_whole(day, index, known)})

    def _was_whole(self, day: str, index: LogIndex, known: list[Span]) -> bool:
        """Whether this day is over, and all of its folders were opened."""
        if day == LOOSE or (whole := _day(day)).end > self._places.clock():
            return False
        unseen = day not in index.days and whole.start >= self._near.start
        return unseen or whole in known or self._near.contains(whole)

    def _times(self, scanned: Scanned, arrival: Range | None, modified: float) -> _Times:
        decisions, rewards, arrived = scanned.decisions, scanned.rewards, arrival or _range(ALL_TIME)
        if scanned.untimed:  # such a reward is in time for any decision that came before it arrived
            rewards = [*rewards, (0, arrived[1] + DAY_MS)]
        if not decisions and not rewards:  # it must still be counted: where it arrived, or else in every join
            return _Times([arrived], [], []) if arrival else _Times([], [], [arrived])
        landed = arrival or (round(modified * 1000),) * 2
        if scanned.unread:
            return _Times(decisions, rewards, [arrived])
        for first, last in (*decisions, *rewards):
            if last < landed[0] - self._early_ms or first > landed[1] + DAY_MS:
                return _Times(decisions, rewards, [landed])
        return _Times(decisions, rewards, [])


def _each_file_once(folders: list[Folder]) -> list[Folder]:
    """Locations may overlap. A file is read in the role of the first, unless its name gives one."""
    seen: set[str] = set()
    names = [index.name for index in {folder.index for folder in folders}]
    overlap = sum(f"{one}/".startswith(f"{other}/") for one in names for other in names) > len(names)
    for folder in folders if overlap else ():
        place = folder.index.name
        folder.entries = {
            path: entry
            for path, entry in folder.entries.items()
            if place + path not in seen or by_its_name(path, entry)
        }
        seen.update(place + path for path in folder.entries)
    return [folder for folder in folders if folder.entries or folder.seal]


def _known_files(folder: Folder) -> dict[str, Scanned]:
    known = {path: own for path, entry in folder.entries.items() if (own := by_its_name(path, entry))}
    if len(known) < len(folder.entries):
        for path, own in folder.index.files(folder.path).items():
            if (entry := folder.entries.get(path)) and (entry.size, entry.version) == own[:2]:
                known.setdefault(path, own)
    return known


def _new_files(folder: Folder, known: dict[str, Scanned]) -> Iterator[NewFile]:
    index = folder.index
    for path, entry in folder.entries.items():
        if path not in known:
            source = LogSource(entry.location, entry.size, index.role, index.quotable)
            yield NewFile(index.name + path, source, entry.version, folder.arrival)


def _require_mounted(index: LogIndex) -> None:
    if not index.name.startswith("/") or any(
        not BOOKKEEPING.match(each.location.name) for each in index.root.entries()
    ):
        return
    if index.has_seen_files:
        raise DataError(
            f"The log location {index.root} is empty or missing, though it has held files. Mount or restore "
            "it. If they are gone for good, take it out of `logs`, or ignore the check missing_logs."
        )


@lru_cache(maxsize=1000)
def _range(span: Span) -> Range:
    return to_ms(span.start), to_ms(span.end) - 1


def _touches(ranges: Iterable[Range], other: Range) -> bool:
    return any(first <= other[1] and other[0] <= last for first, last in ranges)


def _day(name: str) -> Span:
    start = datetime.fromisoformat(name).replace(tzinfo=UTC)
    return Span(start=start, end=start + DAY)
