import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pendulum
import pyarrow.parquet as pq
import pytest
from airflow.timetables.interval import CronDataIntervalTimetable

from banditflow import continual_learning_dag
from banditflow.errors import ConfigError
from banditflow.serving.decider import Decider
from banditflow.serving.requests import RewardRequest
from banditflow.steps import join
from banditflow.steps.options import JoinOptions
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from banditflow.times import ALL_TIME, EPOCH, Span, Windows, instant, parse_span, to_ms
from tests.backends.aws.test_athena import both_joins
from tests.importers.bring import bring, rows_of
from tests.rig import HOUR, START, decision, hours, reward

PARIS = "Europe/Paris"
CHANGES = [
    (PARIS, "2026-03-29"),
    (PARIS, "2026-10-25"),
    ("America/Santiago", "2026-09-06"),
    ("America/Chicago", "2026-11-01"),
]


@pytest.mark.parametrize(
    "cron", ["0 9 * * *", "30 2 * * *", "@daily", "@hourly", "*/20 * * * *", "0 */2 * * *"]
)
@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_windows_tile_time_and_tick_as_airflow_does(cron, zone, day):
    windows, noon = Windows(cron, zone), datetime.fromisoformat(f"{day}T12:00Z")
    span = Span(start=windows.tick_after(noon - 30 * HOUR), end=windows.tick_after(noon + 14 * HOUR))
    pieces, draws = list(windows.split(span)), random.Random(0)
    assert all(first.end == second.start for first, second in pairwise(pieces))
    for piece in draws.sample(pieces, min(len(pieces), 30)):
        for moment in (piece.start, piece.start + (piece.end - piece.start) * draws.random()):
            assert windows.around(moment) == piece
    theirs = CronDataIntervalTimetable(cron, zone)
    assert {theirs._get_next(pendulum.instance(piece.start)) for piece in pieces} <= {
        piece.end for piece in pieces
    }


def test_nine_in_paris_is_a_day_of_23_hours_in_spring_and_is_shown_so(rig):
    rig.configure(schedule="0 9 * * *", timezone="europe/paris")
    window = Windows("0 9 * * *", PARIS).around(datetime(2026, 3, 29, tzinfo=UTC))
    assert (window.start.hour, window.end.hour) == (8, 7)
    assert str(window) == "2026-03-28 09:00 CET to 2026-03-29 09:00 CEST"
    assert parse_span("2026-03-28 09:00", "2026-03-29T07:00Z", PARIS) == window
    assert str(continual_learning_dag(rig.config).timetable.timezone) == PARIS
    with pytest.raises(ConfigError, match="timezone is 'Paris': give the name of a zone"):
        rig.configure(timezone="Paris")


def test_every_reader_takes_a_time_without_a_zone_in_the_same_way(engine, rig):
    walls = [
        "2025-03-30 01:59:59",
        "2025-03-30 02:30:00",
        "2025-03-30T03:00",
        "2025-10-26 02:30:00.5",
        "2025-07-01 00:00",
    ]
    expected = [to_ms(instant(datetime.fromisoformat(wall), PARIS)) for wall in walls]
    assert [datetime.fromtimestamp(ms / 1000, UTC).hour for ms in expected] == [0, 1, 1, 1, 22]
    walls, expected = [*walls, "2025-07-01T12:00:00Z"], [*expected, 1751371200000]
    year = Span(start=START, end=START + timedelta(days=300))
    for setup in (engine, rig):
        setup.configure(timezone=PARIS).clock.time = year.end + HOUR
    engine.log("decisions", [decision(n, timestamp=wall) for n, wall in enumerate(walls)], hour=None)
    both_joins(engine, year)
    assert (
        pq.read_table(engine.folder / "duckdb/rows.parquet").sort_by("event_id")["time_ms"].to_pylist()
        == expected
    )
    table = "event_id,timestamp,action,action_prob,reward,x\n" + "".join(
        f"{n},{wall},a,0.5,1,1\n" for n, wall in enumerate(walls)
    )
    (rig.store.root / "decisions/table.csv").replace(table.encode())
    assert [row["time_ms"] for _, row in sorted(rig.rows(rig.join(year)).items())] == expected
    assert [row["time_ms"] for row in rows_of(rig, bring(rig, table)[0])] == expected
    sent = (RewardRequest(event_id=1, reward=1, timestamp=wall) for wall in walls)
    assert [1000 * Decider(rig.store).reward(request)["timestamp"] for request in sent] == expected


@pytest.mark.parametrize("zone", [PARIS, "America/Chicago", "Asia/Kolkata"])
@pytest.mark.parametrize("with_offset", [True, False])
@pytest.mark.slow
def test_a_new_zone_loses_and_doubles_no_decision(rig, zone, with_offset):
    def day(number):
        for hour in range(24 * number, 24 * number + 24, 3):
            stamp = (START + hour * HOUR).replace(tzinfo=UTC if with_offset else None).isoformat()
            rig.log("decisions", [decision(hour, timestamp=stamp), reward(hour, timestamp=stamp)], hour)

    def run(after_days):
        window = Windows("0 9 * * *", rig.store.experiment.timezone).last_ended(
            START + 24 * after_days * HOUR
        )
        join.run(rig.store, JoinOptions(window, catch_up=True))

    rig.configure(schedule="0 9 * * *")
    day(0), day(1), day(2), run(3)
    rig.configure(timezone=zone)
    day(3), run(4), day(4), run(5), run(7)
    parts = [
        RowRange(output=segment.join.id, start=segment.start, end=segment.end)
        for segment in rig.state.usable(ALL_TIME)
    ]
    assert sorted(map(int, read_rows(rig.store, parts, 99).table["event_id"].to_pylist())) == list(
        range(0, 120, 3)
    )


def test_the_past_is_read_in_the_new_zone_only_when_asked(rig):
    rig.log("decisions", [decision(1, timestamp="2025-03-01 05:30"), reward(1)], 5)
    everything = Span(start=EPOCH, end=hours(9).end)
    rig.join(everything), rig.configure(timezone=PARIS)
    times = [
        rig.rows(rig.join(everything, ignore_checks=checks))["1"]["time_ms"]
        for checks in ([], ["missing_logs"])
    ]
    assert times == [to_ms(START + 5.5 * HOUR), to_ms(START + 4.5 * HOUR)]
