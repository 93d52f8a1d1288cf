"""Which windows a run joins, when logs are missed, late, damaged or gone."""

import shutil

import pytest

from banditflow.errors import DataError, HealthError
from banditflow.steps import join, train
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.times import parse_span
from tests.rig import decision, hours, reward

pytestmark = pytest.mark.slow


def catch_up(rig, hour):
    return [joined.join.span for joined in join.run(rig.store, JoinOptions(hours(hour), catch_up=True))]


def test_catching_up_joins_every_missed_window(rig):
    for hour in (0, 1, 2, 500):
        rig.log("decisions", [decision(hour, hour * 3600 + 1800)], hour)
    assert catch_up(rig, 1) == [hours(0), hours(1)]
    assert catch_up(rig, 501) == [hours(2), hours(3, 500), hours(500), hours(501)]
    assert catch_up(rig, 502) == [hours(502)]


@pytest.mark.parametrize("folder", [0, 3, None])
def test_a_late_file_is_taken_in_wherever_it_lands(rig, folder):
    rig.log("decisions", [decision("x", 60)])
    catch_up(rig, 0), catch_up(rig, 2)
    rig.log("rewards", [reward("x", 4, second=70)], hour=folder)
    assert catch_up(rig, 3) == [hours(0), hours(1), hours(3)]  # it might be early for the next window
    assert rig.state.timeline[0].join.reward_sum == 4


def test_a_file_that_landed_as_a_long_pause_began_is_taken_in(rig):
    rig.log("decisions", [decision("x", 60)])
    catch_up(rig, 0)
    rig.log("rewards", [reward("x", 4, second=70)], hour=1)
    assert catch_up(rig, 200) == [hours(0), hours(1, 200), hours(200)]


def test_another_rewards_location_is_kept_when_catching_up(rig):
    rig.log("decisions", [decision("x", 60)])
    rig.log("corrected", [reward("x", 9)], hour=None)
    rig.join(rewards_from=["corrected"])
    catch_up(rig, 0), catch_up(rig, 1)
    assert rig.state.timeline[0].join.reward_sum == 9


def test_expired_logs_do_not_wipe_out_their_join(rig):
    rig.log("decisions", [decision("x")])
    rig.join()
    shutil.rmtree(rig.folder / "store" / "decisions")
    with pytest.raises(DataError, match="gone"):
        rig.join(parse_span("2025-01-01", "2025-03-02"))
    assert rig.state.timeline[0].join.rows == 1


@pytest.mark.parametrize("expired", [["decisions"], ["rewards"], ["decisions", "rewards"]])
def test_logs_that_vanish_neither_stop_later_runs_nor_empty_their_window(rig, expired):
    rig.serve(0, events=10)
    catch_up(rig, 0)
    joined = rig.state.timeline[0].join
    for role in expired:
        shutil.rmtree(rig.folder / "store" / role)
    for hour in (1, 2):
        catch_up(rig, hour)
    assert (rig.state.timeline[0].join, rig.state.timeline[-1].end) == (joined, hours(2).end)


@pytest.mark.parametrize(("hour", "joined_rows_before"), [(-5, True), (-500, False)])
def test_logs_older_than_the_first_join_are_found(rig, hour, joined_rows_before):
    rig.log("decisions", [decision("first", 1800)] * joined_rows_before)
    catch_up(rig, 0)
    rig.log("decisions", [decision("older", hour * 3600 + 1800)], hour)
    assert hours(hour) in catch_up(rig, 1)


def test_a_first_run_reports_a_file_without_a_readable_time(rig):
    rig.log("decisions", [decision("x", timestamp=45717)])
    with pytest.raises(HealthError, match="timestamp is not"):
        catch_up(rig, 30)


def test_a_stray_timestamp_costs_one_join(rig):
    rig.log(
        "decisions", [decision("now", 1800), decision("stray", -9000 * 3600), decision("old", timestamp=3e8)]
    )
    assert len(catch_up(rig, 0)) == 5
    assert sum(segment.join.rows for segment in rig.state.timeline) == 3


def test_a_window_that_is_held_back_turns_only_its_own_run_red(rig):
    def hour_of_traffic(hour, rewarded):
        rig.log("decisions", [decision(f"{hour}-{n}", hour * 3600 + 1800) for n in range(50)], hour)
        rig.log("rewards", [reward(f"{hour}-{n}") for n in range(rewarded)], hour)
        return catch_up(rig, hour)

    hour_of_traffic(0, 50)
    with pytest.raises(HealthError):
        hour_of_traffic(1, 0)
    assert hours(1) in hour_of_traffic(2, 50)
    assert [segment.span for segment in rig.state.usable(hours(0, 3))] == [hours(0), hours(2)]


def test_malformed_lines_hold_back_their_own_window_alone(rig):
    chances = [0.5, 0, 0.5]
    lines = [
        decision(f"{h}-{n}", h * 3600 + 1800, action_prob=p) for h, p in enumerate(chances) for n in range(9)
    ]
    rig.log("decisions", lines, hour=None)
    with pytest.raises(HealthError, match=r"9 of 9 lines \(100.0%\)"):
        catch_up(rig, 2)
    assert [segment.span for segment in rig.state.usable(hours(0, 3))] == [hours(0), hours(2)]


@pytest.mark.parametrize("correction", [{"observation": [2]}, {"sample_prob": 0.1}, {"actions": ["a", "b"]}])
def test_any_correction_to_the_rows_leads_to_a_rebuild(rig, correction):
    file = rig.log("decisions", [decision(n) for n in range(20)])
    rig.log("rewards", [reward(0)])
    catch_up(rig, 0)
    first = train.run(rig.store, TrainOptions())
    file.replace(rig.log("../scratch", [decision(n, **correction) for n in range(20)]).read())
    catch_up(rig, 1)
    assert first.id in train.run(rig.store, TrainOptions()).rebuilt_because
