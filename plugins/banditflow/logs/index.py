"""What is known of the times in a log location, by day, folder and file. All of it is a cache."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from banditflow.logs.dialect import Dialect
from banditflow.logs.file_names import named_range
from banditflow.logs.locations import LogLocations
from banditflow.logs.time_scan import Range, Scanned
from banditflow.schema import Role
from banditflow.storage.digests import digest
from banditflow.storage.location import ListedFile, Location

HOUR_MS = 3_600_000
CACHE = "logs-3"
_Value = TypeVar("_Value")


class Summary(NamedTuple):
    """Of one folder of arrival. While it holds, nothing about the folder's files need be loaded."""

    listing: str  # a digest
    times: list[Range]
    seal: str | None  # the folder's own version, where that would tell of any change


_Files, _Days = TypeAdapter(dict[str, Scanned]), TypeAdapter(dict[str, list[Range]])
_Summaries, Digests = TypeAdapter(dict[str, Summary]), TypeAdapter(dict[str, str])


class LogIndex:
    """`days` has the times in each past day's files, so that few days need listing."""

    def __init__(self, places: LogLocations, name: str, role: Role, dialect: Dialect) -> None:
        self.name, self.role, self.quotable = name, role, places.include(name)
        self.root = places.locate(name)
        self._cache = places.cache / CACHE / digest([name, role, *dialect.key])
        self.days = cached(_Days, self._cache / "days.json")
        self._summaries: dict[str, dict[str, Summary]] = {}

    @property
    def has_seen_files(self) -> bool:
        return bool(self._cache.entries())

    def summaries(self, day: str) -> dict[str, Summary]:
        if day not in self._summaries:
            self._summaries[day] = cached(_Summaries, self._cache / f"folders/{day}.json")
        return self._summaries[day]

    def note_summaries(self, day: str, summaries: Mapping[str, Summary]) -> None:
        if not summaries.items() <= self.summaries(day).items():
            self._summaries[day] |= summaries
            (self._cache / f"folders/{day}.json").replace(_Summaries.dump_json(self._summaries[day]))

    def files(self, folder: str) -> dict[str, Scanned]:
        return cached(_Files, self._files_of(folder))

    def note_files(self, folder: str, files: dict[str, Scanned]) -> None:
        self._files_of(folder).replace(_Files.dump_json(files))

    def note_days(self, times: Mapping[str, Iterable[Range]]) -> None:
        if (days := self.days | {day: merged(ranges) for day, ranges in times.items()}) != self.days:
            (self._cache / "days.json").replace(_Days.dump_json(days))

    def _files_of(self, folder: str) -> Location:
        return self._cache / f"files/{digest(folder)}.json"


def by_its_name(name: str, entry: ListedFile) -> Scanned | None:
    """What a server has said of a file. A long range may come from one stray time, so such a file is read."""
    if not (named := named_range(name, entry.size)) or 1000 * (named[1] - named[0]) > HOUR_MS:
        return None
    times = [(1000 * named[0], 1000 * named[1])]
    decisions, rewards = ([], times) if ".rewards." in entry.location.name else (times, [])
    return Scanned(entry.size, entry.version, entry.version, decisions, rewards, False, False, None)


def cached(kind: TypeAdapter[dict[str, _Value]], file: Location) -> dict[str, _Value]:
    try:
        return kind.validate_json(file.read() or b"{}")
    except ValidationError:  # a damaged cache is made anew
        return {}


def merged(ranges: Iterable[Range]) -> list[Range]:
    runs: list[Range] = []
    for first, last in sorted(ranges):
        if runs and first <= runs[-1][1] + HOUR_MS:
            first, last = runs[-1][0], max(last, runs.pop()[1])
        runs.append((first, last))
    return runs
