"""One value means one time, in a flag, a request, a table and a log of either engine."""

import csv
import io
from datetime import datetime, timedelta

import pyarrow.parquet as pq
import pytest

from banditflow.errors import ConfigError
from banditflow.serving.decider import Decider
from banditflow.serving.requests import RequestError, RewardRequest, validated
from banditflow.times import EPOCH, FOREVER, Span, parse_time, to_ms, whole_days
from tests.backends.aws.test_athena import both_joins
from tests.importers.bring import bring, rows_of
from tests.rig import HOUR, LENIENT, START, decision

ZONE = "Asia/Kolkata"
NOON, MIDNIGHT = 1749556800_000, 1749493800_000  # of 10 June 2025: in UTC, and in Kolkata
WALL = NOON - 19_800_000
TIMES = {
    **dict.fromkeys((1749556800, "1749556800", 1749556800000, "1749556800000000", 1749556800 * 10**9), NOON),
    **dict.fromkeys(("1.7495568E9", " 1749556800.0 ", "20250610T120000Z", "2025-06-10t12z"), NOON),
    **dict.fromkeys(("2025-06-10T12:00:00Z", "2025-06-10 12:00:00 UTC", "2025-06-10T14:00+02"), NOON),
    **dict.fromkeys(("2025-06-10 08:30:00 -0330", "2025-06-10T13:00:00+01:00"), NOON),
    **dict.fromkeys((1749556800.25, 1749556800250, "2025-06-10T12:00:00,25Z"), NOON + 250),
    "2025-06-10T12:00:00.123987654Z": NOON + 124,
    **dict.fromkeys(
        ("2025-06-10 12:00", "2025-06-10T12:00:00", "2025/06/10 12:00:00", "20250610T1200"), WALL
    ),
}
DATES = ("2025-06-10", "20250610", 20250610, 20250610.0, "2025/06/10")
NO_TIMES = (
    *(7, -1749556800, 202506101200, 20250610120000, 20251310, 1e30, True),
    *("now", "12:20", "P1D", "epoch", "infinity", "2025-02-30", "2025-13-01", "2025-06-10T12:00:00 CET"),
)
CASES = [*TIMES.items(), *((date, MIDNIGHT) for date in DATES), *((value, None) for value in NO_TIMES)]
EXPECTED = {f"case {number}": ms for number, (_, ms) in enumerate(CASES) if ms}
YEAR = Span(start=START, end=START + timedelta(days=300))


def set_up(rig):
    rig.configure(timezone=ZONE, health=LENIENT).clock.time = YEAR.end + HOUR
    return rig


def as_table():
    rows = [(f"case {number}", value, "a", 0.5, 1, 1) for number, (value, _) in enumerate(CASES)]
    csv.writer(table := io.StringIO()).writerows(
        [("event_id", "timestamp", "action", "action_prob", "reward", "x"), *rows]
    )
    return table.getvalue()


@pytest.mark.parametrize(("value", "expected"), CASES)
def test_a_flag(value, expected):
    if expected:
        assert to_ms(parse_time(str(value), "--start", ZONE)) == expected
    else:
        with pytest.raises(ConfigError, match="--start"):
            parse_time(str(value), "--start", ZONE)


def test_a_flag_may_stand_for_no_limit():
    values = "0", "1969-07-20", "0001-01-01", "9999-12-31T23:59:59Z"
    assert [parse_time(value, "--end", ZONE) for value in values] == [EPOCH, EPOCH, EPOCH, FOREVER]


def test_a_request_which_also_needs_a_time_of_day(rig):
    decider = Decider(set_up(rig).store)

    def logged(value):
        return decider.reward(validated(RewardRequest, {"event_id": 1, "reward": 1, "timestamp": value}))

    assert {value: round(1000 * logged(value)["timestamp"]) for value in TIMES} == TIMES
    for value in (*DATES, *NO_TIMES, "1970-01-01T00:00:00Z"):
        with pytest.raises(RequestError, match="timestamp"):
            logged(value)


def test_a_table_as_a_log_and_as_an_import(rig):
    (set_up(rig).store.root / "decisions/table.csv").replace(as_table().encode())
    assert {name: row["time_ms"] for name, row in rig.rows(rig.join(YEAR)).items()} == EXPECTED
    imported = rows_of(rig, bring(rig, as_table())[0])
    assert {row["event_id"]: row["time_ms"] for row in imported} == EXPECTED


def test_a_log_in_both_engines(engine):
    lines = [decision(f"case {number}", timestamp=value) for number, (value, _) in enumerate(CASES)]
    set_up(engine).log("decisions", lines, hour=None)
    assert both_joins(engine, YEAR).counts["malformed"] == len(NO_TIMES)
    rows = pq.read_table(engine.folder / "duckdb/rows.parquet").to_pylist()
    assert {row["event_id"]: row["time_ms"] for row in rows} == EXPECTED


def test_whole_days_follow_the_clocks():
    noon = datetime.fromisoformat("2025-10-26T12:00Z")
    days = whole_days(Span(start=noon, end=noon + HOUR), "Europe/Paris")
    assert (days.start, days.end - days.start) == (noon - 14 * HOUR, 25 * HOUR)
    assert whole_days(days, "Europe/Paris") == days
