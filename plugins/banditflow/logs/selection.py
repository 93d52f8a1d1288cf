"""Choose the log files that bear on a window. Their lines' times decide; folders only say where to look."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from banditflow.config.experiment import credit_lookback, decisions_time_range, max_reward_lead_time
from banditflow.config.logs import LogFormat
from banditflow.logs.index import ListedLog, LogIndex, touches
from banditflow.logs.locations import LogLocations
from banditflow.logs.time_scan import FileTimes, RangeMs, Scanner, scan
from banditflow.runtime import infrequent_gc
from banditflow.schema import Role
from banditflow.times import ALL_TIME, DAY_MS, EPOCH, MILLISECOND, Span, to_ms

DAY = timedelta(days=1)


class LogFile(NamedTuple):
    """A log file as a join's spec names it."""

    name: str
    role: Role
    size: int
    content: str  # a digest
    unread: str | None = None  # why it cannot be read to its end


class _TimedFile(NamedTuple):
    file: LogFile
    decisions: list[RangeMs]
    rewards: list[RangeMs]
    arrivals: list[RangeMs]  # when it landed, if it has lines that no window would otherwise count
    dated: bool  # it has rewards with a date and no time of day
    first: int  # the earliest and the latest millisecond in all those ranges
    last: int


class LogSelection:
    """The log files that may bear on the windows inside `span`, from one listing."""

    @infrequent_gc()
    def __init__(
        self,
        locations: LogLocations,
        span: Span,
        log_format: LogFormat,
        rewards_from: Sequence[str] = (),
        *,
        may_be_gone: bool = False,
        scanner: Scanner = scan,
    ) -> None:
        """`rewards_from` replaces the experiment's locations of rewards. `scanner` reads new files."""
        self._experiment, self._log_format = locations.experiment, log_format
        longest_wait = self._experiment.longest_wait
        self._lead_time_ms = self._lead_time(longest_wait) // MILLISECOND
        indexes = [LogIndex(locations, name, "decisions", log_format) for name in locations.decisions]
        indexes += [
            LogIndex(locations, name, "rewards", log_format) for name in rewards_from or locations.rewards
        ]
        for index in indexes:
            if not may_be_gone and index.name not in rewards_from:
                index.require_mounted()
        horizon = longest_wait + self._experiment.rewards.grace + max(self._experiment.join.horizon, DAY)
        # Folders go by arrival, and Firehose names a folder after the oldest record of a file.
        arrivals = Span(
            start=max(span.start - self._lead_time(longest_wait) - DAY, EPOCH), end=span.end + horizon
        )
        listings = {
            index: index.list_files(arrivals, self._reward_range(span, longest_wait)) for index in indexes
        }
        self._files = self._with_times(listings, scanner)
        ranges = {timed.file.name: timed.decisions + timed.rewards + timed.arrivals for timed in self._files}
        for index, files in listings.items():
            index.save_days(files, ranges)

    def files_for(self, window: Span, wait: timedelta) -> list[LogFile]:
        """Return every file with a line that can change the window's rows, or that is counted with it.

        `wait` is the longest of the waits that have passed.
        """
        decisions, rewards = _range(self.decisions_time_range(window, wait)), self._reward_range(window, wait)
        inside = _range(window.span)
        return sorted(
            timed.file
            for timed in self._files_near(decisions, rewards)
            if touches(timed.decisions, decisions)
            or touches(timed.rewards, rewards)
            or touches(timed.arrivals, inside)
        )

    def decisions_time_range(self, window: Span, wait: timedelta) -> Span:
        """Return the range in which decisions can change the window's rows."""
        rewards = self._reward_range(window, wait)
        dated = self._log_format.by_unit and any(
            timed.dated and touches(timed.rewards, rewards) for timed in self._files_near(rewards)
        )
        return decisions_time_range(self._experiment, window, wait, dated=dated)

    def all_before(self, moment: datetime) -> list[str]:
        """Return the names of the files whose lines all lie before a moment."""
        limit = to_ms(moment)
        return [
            timed.file.name
            for timed in self._files
            if max((last for _, last in timed.decisions + timed.rewards), default=limit) < limit
        ]

    def decision_times(self, span: Span) -> list[RangeMs]:
        """Return, in order, the ranges that touch `span` and may hold decisions."""
        wanted = _range(span)
        ranges = {times for timed in self._files_near(wanted) for times in timed.decisions}
        return sorted(times for times in ranges if touches([times], wanted))

    def _lead_time(self, wait: timedelta) -> timedelta:
        """Return how long before a window its rewards may lie."""
        return max_reward_lead_time(self._experiment) + credit_lookback(self._experiment, wait)

    def _reward_range(self, window: Span, wait: timedelta) -> RangeMs:
        return _range(Span(start=window.start - self._lead_time(wait), end=window.end + wait))

    def _files_near(self, *ranges: RangeMs) -> list[_TimedFile]:
        """Return a superset of the files that touch one of the ranges, as a quick first filter."""
        first, last = min(first for first, _ in ranges), max(last for _, last in ranges)
        return [timed for timed in self._files if timed.first <= last and first <= timed.last]

    def _with_times(self, listings: dict[LogIndex, list[ListedLog]], scanner: Scanner) -> list[_TimedFile]:
        """Find each file's times. All new files go to the scanner at once, since that may be a query."""
        listings = _without_repeats(listings)
        known, new_files = dict[str, FileTimes](), []
        for index, files in listings.items():
            known_here, new_here = index.look_up(files)
            known |= known_here
            new_files += new_here
        scanned = scanner(new_files, self._log_format) if new_files else {}
        if scanned:
            for index, files in listings.items():
                index.save_files(files, known, scanned)
        return [
            self._timed_file(file, index.role, times)
            for index, files in listings.items()
            for file in files
            if (times := scanned.get(file.name) or known.get(file.name))
        ]

    def _timed_file(self, listed: ListedLog, role: Role, times: FileTimes) -> _TimedFile:
        """Widen a file's ranges, so that some window counts each of its lines."""
        decisions, rewards, arrivals = times.decisions, times.rewards, []
        folder_period = _range(listed.arrival or ALL_TIME)
        modified_ms = round(listed.entry.modified * 1000)
        landed = folder_period if listed.arrival else (modified_ms, modified_ms)
        if times.untimed:  # such a reward is in time for any decision that came before it arrived
            rewards = [*rewards, (0, folder_period[1] + DAY_MS)]
        if not (decisions or rewards) and listed.arrival:
            decisions = [folder_period]  # so that a first run joins the window in which it arrived
        elif not (decisions or rewards) or times.unread:
            arrivals = [folder_period]
        elif any(
            last < landed[0] - self._lead_time_ms or first > landed[1] + DAY_MS
            for first, last in decisions + rewards
        ):
            arrivals = [landed]
        firsts, lasts = zip(*decisions, *rewards, *arrivals, strict=True)
        file = LogFile(listed.name, role, times.size, times.content, times.unread)
        return _TimedFile(file, decisions, rewards, arrivals, times.dated, min(firsts), max(lasts))


def _without_repeats(listings: dict[LogIndex, list[ListedLog]]) -> dict[LogIndex, list[ListedLog]]:
    """Keep each file only under the first location that holds it, since locations may overlap."""
    seen: set[str] = set()
    distinct = {}
    for index, files in listings.items():
        distinct[index] = [file for file in files if file.name not in seen]
        seen.update(file.name for file in files)
    return distinct


@lru_cache(maxsize=1000)
def _range(span: Span) -> RangeMs:
    return to_ms(span.start), to_ms(span.end) - 1
