"""Instants, durations and the windows that a schedule cuts time into. Every instant is UTC."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from itertools import pairwise
from statistics import median_low
from typing import Annotated, NamedTuple, Self, cast
from zoneinfo import ZoneInfo, available_timezones

import pendulum
from croniter import croniter
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from banditflow.errors import ConfigError

Clock = Callable[[], datetime]
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FOREVER = datetime(9000, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
DAY_MS = 86_400_000
MAX_DURATION = timedelta(days=3660)
# The formats of a time. logs/time_sql.py reads the same ones in SQL.
# A number's size tells its unit: the range of each unit, and its milliseconds. The gaps between the ranges
# hold counters and digits such as 202603011400, which are refused.
EPOCH_UNITS = ((1e8, 1e11, 1000), (3e11, 1e13, 1), (3e14, 1e16, 1e-3), (3e17, 1e19, 1e-6))
ISO_TIME = (
    r"^(\d{4})[-/]?(\d\d)[-/]?(\d\d)(?:\.0|[T ]([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-5]\d)(?:[.,](\d+))?)?)?"
    r" ?(?:Z|UTC|([+-](?:0\d|1[0-4]))(?::?([0-5]\d))?)?)?$"
)
EVENT_MS = range(10**11, 10**14)  # 1973 to 5138. A time beyond these stands for a missing one.
_NUMBER = re.compile(r"\+?\d+\.?\d*(E[-+]?\d+)?", re.ASCII)
_ISO_TIME = re.compile(ISO_TIME, re.ASCII)
_DAY_NUMBER_OF_EPOCH = 25569
_MAX_CLOCK_SHIFT = timedelta(hours=2)
_DISPLAY_ZONE = ContextVar("zone", default="UTC")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?) *([dhms]) *"


def now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


@dataclass
class SetClock:
    """A clock that stands still until its `time` is set."""

    time: datetime

    def __call__(self) -> datetime:
        return self.time


def utc(moment: datetime) -> datetime:
    """Return a plain datetime in UTC, to the millisecond. One without a zone is taken to be in UTC."""
    return EPOCH + timedelta(milliseconds=to_ms(moment))


def to_ms(moment: datetime) -> int:
    """Return a time as Unix milliseconds. One without a zone is taken to be in UTC."""
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def to_seconds(moment: datetime) -> float:
    """Return a time as log lines hold it: Unix seconds, to the millisecond."""
    return to_ms(moment) / 1000


def from_ms(milliseconds: int) -> datetime:
    """Return Unix milliseconds as a time in UTC."""
    return EPOCH + milliseconds * MILLISECOND


def from_day_number(days: float) -> datetime:
    """Return a spreadsheet's day number, such as 46000.5, as a time without a zone."""
    return from_ms(round((days - _DAY_NUMBER_OF_EPOCH) * DAY_MS)).replace(tzinfo=None)


def read_time(value: object) -> datetime | date:
    """Read an epoch number or ISO 8601, for flags, requests and tables alike. Raises ValueError otherwise.

    A time without a zone comes back naive, and a date without a time as a date.
    """
    if isinstance(value, date):
        return value
    text = str(value).strip().upper()
    if _NUMBER.fullmatch(text):
        number = float(text)
        for low, high, milliseconds in EPOCH_UNITS:
            if low <= number < high:
                return from_ms(round(number * milliseconds))
    if not (match := _ISO_TIME.match(text)):
        raise ValueError("is not ISO 8601 or a Unix time")
    year, month, day, hour, minute, second, fraction, offset_hours, offset_minutes = match.groups()
    iso = f"{year}-{month}-{day}"
    if hour:
        if offset_hours:
            offset = f"{offset_hours}:{offset_minutes or '00'}"
        else:
            offset = "Z" if text.endswith(("Z", "UTC")) else ""
        iso += f"T{hour}:{minute or '00'}:{second or '00'}.{(fraction or '0')[:6]}{offset}"
    try:
        return cast(date, pendulum.parse(iso, exact=True, tz=None))
    except ValueError:
        raise ValueError("is not a date of the calendar") from None


def start_of(moment: datetime | date, zone: str) -> datetime:
    """Return the instant at which a time or a day begins. A value without a zone is read in `zone`."""
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return utc(instant(moment, zone))


def read_event_time(value: object) -> datetime | date:
    """Read the time of a decision or a reward, as `read_time` does, but only between 1973 and 5138."""
    moment = read_time(value)
    if not EPOCH.year < moment.year < FOREVER.year or to_ms(start_of(moment, "UTC")) not in EVENT_MS:
        raise ValueError("is not a time between 1973 and 5138")
    return moment


def parse_time(value: str | datetime, name: str, zone: str = "UTC") -> datetime:
    """Read a limit of a range. 0, a time before 1970 and one after the year 9000 stand for no limit."""
    try:
        moment = EPOCH if str(value).strip() == "0" else read_time(value)
    except ValueError:
        raise ConfigError(
            f"{name}: {value!r} is not a time. Write it like 2026-03-01T14:00:00Z, or in epoch seconds."
        ) from None
    if not EPOCH.year <= moment.year < FOREVER.year:
        return EPOCH if moment.year < EPOCH.year else FOREVER
    return max(start_of(moment, zone if moment.year > EPOCH.year else "UTC"), EPOCH)


def parse_duration(value: object) -> timedelta:
    """Read a duration such as 1h30m, or a number of seconds. Raise ValueError otherwise."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and re.fullmatch(f"({_DURATION_PART})+", value.lower()):
        seconds = sum(
            float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_DURATION_PART, value.lower())
        )
    else:
        raise ValueError("write a duration like 30s, 10m, 1h30m or 2d")
    if not 0 <= seconds <= MAX_DURATION.total_seconds():
        raise ValueError("a duration lies between 0 and ten years")
    return timedelta(seconds=seconds)


def show_duration(length: timedelta) -> str:
    """Return a duration as an experiment's file would spell it, such as 1h30m."""
    seconds, parts = length.total_seconds(), []
    for unit, size in _UNIT_SECONDS.items():
        count, seconds = divmod(seconds, size) if size > 1 else (seconds, 0)
        if count:
            parts.append(f"{count:g}{unit}")
    return "".join(parts) or "0s"


def show_times_in(zone: str) -> None:
    """Set the zone in which this thread shows times."""
    _DISPLAY_ZONE.set(zone)


def show_clock(moment: datetime) -> str:
    """Return a time as text, without the name of its zone."""
    return wall_clock(utc(moment), _DISPLAY_ZONE.get()).strftime("%Y-%m-%d %H:%M:%S").removesuffix(":00")


def show_time(moment: datetime) -> str:
    """Return a time as text, such as 2026-03-01 14:00 CET."""
    return f"{show_clock(moment)} {_zone_at(moment)}"


def _zone_at(moment: datetime) -> str | None:
    return utc(moment).astimezone(ZoneInfo(_DISPLAY_ZONE.get())).tzname()


Duration = Annotated[
    timedelta, BeforeValidator(parse_duration), PlainSerializer(timedelta.total_seconds, float, "json")
]
Instant = Annotated[datetime, AfterValidator(utc)]


class Span(BaseModel):
    """The half-open range of time [start, end)."""

    model_config = ConfigDict(frozen=True)
    start: Instant
    end: Instant

    def __str__(self) -> str:
        show_start = show_clock if _zone_at(self.start) == _zone_at(self.end) else show_time
        return f"{show_start(self.start)} to {show_time(self.end)}"

    @property
    def span(self) -> "Span":
        """The range alone, without the fields of a subclass."""
        return Span(start=self.start, end=self.end)

    def overlaps(self, other: "Span") -> bool:
        """Return whether the two ranges share an instant."""
        return self.start < other.end and other.start < self.end

    def contains(self, other: "Span") -> bool:
        """Return whether the other range lies wholly inside this one."""
        return self.start <= other.start and other.end <= self.end

    def within(self, start: datetime, end: datetime) -> Self:
        """Return the part between two instants. The caller must know that there is such a part."""
        if start <= self.start and self.end <= end:
            return self
        return self.model_copy(update={"start": max(self.start, start), "end": min(self.end, end)})

    def without(self, others: Iterable["Span"]) -> list[Self]:
        """Return the parts that none of the other ranges covers, in order."""
        pieces, start = [], self.start
        for other in sorted(filter(self.overlaps, others), key=lambda other: other.start):
            if start < other.start:
                pieces.append(self.within(start, other.start))
            start = max(start, other.end)
        return [*pieces, self.within(start, self.end)] if start < self.end else pieces


ALL_TIME = Span(start=EPOCH, end=FOREVER)


def parse_span(start: str | datetime | None, end: str | datetime | None, zone: str = "UTC") -> Span:
    """Read a range that a user gave. A limit that is left out is open."""
    span = Span(
        start=parse_time(start, "start", zone) if start else EPOCH,
        end=parse_time(end, "end", zone) if end else FOREVER,
    )
    if span.start >= span.end:
        raise ConfigError(f"The range {span} is empty: start must come before end.")
    return span


def whole_days(span: Span, zone: str) -> Span:
    """Widen a span to the midnights around it."""
    first, last = (wall_clock(moment, zone).date() for moment in (span.start, span.end - MILLISECOND))
    return Span(start=start_of(first, zone), end=start_of(last + timedelta(days=1), zone))


class Windows:
    """The windows of a cron schedule: each is the time between two ticks."""

    def __init__(self, cron: str, zone: str = "UTC") -> None:
        self.cron, self.zone = cron, zone

    def tick_after(self, moment: datetime) -> datetime:
        """Return the first tick after a moment."""
        return self._nearest(moment.replace(microsecond=0), 1)

    def tick_at_or_before(self, moment: datetime) -> datetime:
        """Return the last tick that is not after a moment."""
        return self._nearest(moment.replace(microsecond=0) + timedelta(seconds=1), -1)

    def around(self, moment: datetime) -> Span:
        """Return the window that holds a moment."""
        return Span(start=self.tick_at_or_before(moment), end=self.tick_after(moment))

    def last_ended(self, moment: datetime) -> Span:
        """Return the last window that had ended by a moment."""
        return self.around(self.tick_at_or_before(moment) - MILLISECOND)

    @property
    def median_length(self) -> timedelta:
        """The median length of a window. Lengths differ if a schedule pauses overnight, for example."""
        return _median_window(self.cron)

    def split(self, span: Span) -> Iterator[Span]:
        """Cut a span at each tick."""
        start = span.start
        while start < span.end:
            end = min(self.tick_after(start), span.end)
            yield Span(start=start, end=end)
            start = end

    def _nearest(self, moment: datetime, direction: int) -> datetime:
        """Return the nearest tick after (1) or before (-1) a moment.

        When the clocks change, wall-clock order differs from real order, so the search is widened by the
        size of the change.
        """
        schedule = croniter(self.cron, wall_clock(moment, self.zone) - direction * self._shift_near(moment))
        step = schedule.get_next if direction > 0 else schedule.get_prev
        ticks: list[datetime] = []
        while True:
            wall = step(datetime)
            ticks += [at for at in self._instants(wall, schedule) if direction * (at - moment) > timedelta()]
            if ticks:
                nearest = min(ticks) if direction > 0 else max(ticks)
                if direction * (wall - wall_clock(nearest, self.zone)) >= self._shift_near(nearest):
                    return nearest

    def _shift_near(self, moment: datetime) -> timedelta:
        """Return by how much the clocks change around a moment, which is nearly always not at all."""
        before, after = (wall_clock(utc(moment) + sign * _MAX_CLOCK_SHIFT, self.zone) for sign in (-1, 1))
        return abs(after - before - 2 * _MAX_CLOCK_SHIFT)

    def _instants(self, wall: datetime, schedule: croniter) -> Iterable[datetime]:
        """Return the instants of a tick. As in Airflow, only hourly schedules tick in both repeated hours."""
        if self.zone == "UTC" or schedule.expanded[1] != ["*"]:  # the hour field
            return [instant(wall, self.zone)]
        return [at for at in _possible_instants(wall, self.zone) if wall_clock(at, self.zone) == wall]


@cache
def _median_window(cron: str) -> timedelta:
    ticks = croniter(cron, EPOCH)
    seconds = [ticks.get_next() for _ in range(50)]
    return timedelta(seconds=median_low(later - earlier for earlier, later in pairwise(seconds)))


def check_cron(cron: str) -> None:
    """Raise ValueError unless a cron expression ticks for ever, and Airflow reads it as its writer meant."""
    fields = cron.upper().split()
    if "TZ=" in cron.upper():
        raise ValueError("give the zone as `timezone`, and the five fields alone here")
    if len(fields) > 5 and _sixth_field_is_not_seconds(fields):
        raise ValueError(
            "a sixth field is seconds in Airflow, where others put the seconds first or a year last. "
            "Give five fields: minute, hour, day, month and weekday"
        )
    try:
        if re.search(r"\bR\b", cron.upper()):  # croniter would draw other ticks at each reading
            raise ValueError(cron)
        croniter(cron, now()).get_next()
    except ValueError:
        raise ValueError("give a cron expression like '*/15 * * * *', '@hourly' or '@daily'") from None


def _sixth_field_is_not_seconds(fields: list[str]) -> bool:
    """Whether the sixth field was more likely meant as a weekday or a year than as seconds."""
    if len(fields) > 6 or "?" in fields or re.fullmatch(r"\d{4}|.*[A-Z].*", fields[5]):
        return True
    if fields[5].isdecimal():  # as in 0 0 9 * * 1, for nine on Mondays
        return int(fields[5]) <= 7 and fields[0] == "0" and fields[2] != "*"
    return fields[0] != "*"  # several ticks in one minute, and then none for many


class Period(NamedTuple):
    """The zone of the logs' clocks from some time on."""

    since: int  # on the wall clock, in milliseconds
    zone: str


Zones = tuple[Period, ...]  # the logs' zones, oldest first; before the first period, the zone is UTC


def check_zone(name: str) -> str:
    """Return a zone's name as the tz database spells it. Raise ValueError if there is no such zone."""
    if name == "UTC":
        return name
    if not (canonical := _zone_names().get(name.strip().replace(" ", "_").lower())):
        raise ValueError("give the name of a zone, like Europe/Paris or America/Chicago")
    return canonical


def instant(wall: datetime, zone: str) -> datetime:
    """Return a wall-clock time as an instant. A time that has a zone keeps it.

    In a repeated hour, return the later of the two instants, as Airflow does.
    """
    if wall.tzinfo or zone == "UTC":
        return wall.replace(tzinfo=wall.tzinfo or UTC)
    return max(_possible_instants(wall, zone))


def _possible_instants(wall: datetime, zone: str) -> set[datetime]:
    return {wall.replace(tzinfo=ZoneInfo(zone), fold=fold).astimezone(UTC) for fold in (0, 1)}


def wall_clock(moment: datetime, zone: str) -> datetime:
    """Return what the clocks of a zone show at a moment, as a naive datetime."""
    return moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None, fold=0)


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
