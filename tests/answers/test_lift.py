"""The lift: its value, what it refuses to tell, and its sums in the store."""

import random
from datetime import timedelta
from unittest import mock

import pyarrow.parquet as pq
import pytest

from banditflow.errors import ConfigError
from banditflow.monitoring.lift import accumulate, holdout, window_rows
from banditflow.monitoring.lift.measure import lift_so_far, measure_lift, update_lift
from banditflow.report.page import render
from banditflow.retention import erase, prune
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, monitor
from banditflow.store.rows import row_files
from tests.rig import banditflow, decision, hours, reward

pytestmark = pytest.mark.slow


def join(rig, hour, lines, rewards):
    """Log an hour's decisions with a reward each, and join them."""
    second = 3600 * hour + 60
    lines = [decision(f"{hour}-{n}", second + n / 10) | line for n, line in enumerate(lines)]
    rig.log("decisions", lines, hour)
    paid = zip(lines, rewards, strict=True)
    rig.log(
        "rewards",
        [reward(line["event_id"], value, second + 400, action=line["action"]) for line, value in paid],
        hour,
    )
    rig.join(hours(hour), ignore_checks=["probabilities"])


def visit(unit, held, **observation):
    sides = {"action": "a", "action_prob": 1} if held else {"action": "b", "action_prob": 0.9}
    return {"unit_id": f"user-{unit}", "holdout": held, "observation": observation or {"x": 1}} | sides


def served(rig, hour, units, share):
    """Visits whose holdout the server's own code has drawn."""
    decider = Decider(rig.configure(baseline={"holdout": share}).store)
    requests = [DecisionRequest(observation=[1], unit_id=f"user-{n}", baseline_action="a") for n in units]
    return [
        visit(n, bool(line.get("holdout"))) for n, line in zip(units, decider.decide(requests), strict=True)
    ]


def gains_two(rig, hour, units=range(300), share=0.3):
    lines, draws = served(rig, hour, units, share), random.Random(hour)
    join(rig, hour, lines, [draws.gauss(10 + 2 * (not line["holdout"]), 1) for line in lines])
    return 2 * sum(not line["holdout"] for line in lines)


def holds(interval, truth):
    """Whether the truth is within three standard errors, since these tests make many comparisons."""
    return abs(interval.value - truth) < 0.75 * (interval.high - interval.low)


def test_each_window_is_weighed_by_the_share_that_was_served_whatever_the_file_says_by_then(rig):
    early, late = served(rig, 0, range(600), 0.5), served(rig, 1, range(600, 1200), 0.1)
    draws = random.Random(0)
    for hour, (lines, level) in enumerate([(early, 10), (late, 30)]):
        join(rig, hour, lines, [draws.gauss(level, 1) for _ in lines])
    lift = measure_lift(rig.store)
    assert holds(lift.total, 0) and lift.total.high - lift.total.low < 1000 and lift.windows == 2


def test_a_window_in_which_the_share_changed_does_not_count(rig):
    truth = gains_two(rig, 0)
    mixed = served(rig, 1, range(300, 500), 0.3) + served(rig, 1, range(500, 700), 0.1)
    join(rig, 1, mixed, [10] * 400)
    lift = measure_lift(rig.store)
    assert lift.left_out == {"wrong_share": 1} and holds(lift.total, truth)


def test_visits_that_an_action_brings_in_a_later_window_are_gains(rig):
    first = served(rig, 0, range(400), 0.25)
    back = [line for n, line in enumerate(first) if not line["holdout"] or n % 2]
    join(rig, 0, first, [20] * 400), join(rig, 1, back, [4] * len(back))
    lift = measure_lift(rig.store)
    assert holds(lift.total, 4 * sum(not line["holdout"] for line in first) / 2) and lift.total.low > 0


@pytest.mark.parametrize("left_out", [hours(0), hours(0, 0.5)])
def test_a_unit_that_came_in_a_window_that_does_not_count_is_not_new_later(rig, left_out):
    first = served(rig, 0, range(1000), 0.25)
    back = [line for n, line in enumerate(first) if not line["holdout"] or n % 2]
    join(rig, 0, first, [20] * 1000), join(rig, 1, back, [4] * len(back))
    later = measure_lift(rig.store, span=hours(1)).total
    deploy.exclude(rig.store, left_out, "a bug")
    update_lift(rig.store)
    lift = measure_lift(rig.store)
    assert lift.total == later and later.low > 0 and lift.left_out == {"excluded": 1}
    if left_out == hours(0):  # the usual answer to a damaged join
        row_files(rig.store.root, rig.store.outputs.get(rig.state.timeline[0].join.id))[0].replace(b"")
        assert measure_lift(rig.store, span=hours(0, 2)).total == later


def test_small_windows_from_before_the_holdout_are_no_gain(rig):
    early, late = [visit(unit, False) for unit in range(100)], served(rig, 4, range(100, 1100), 0.05)
    draws = random.Random(0)
    for hour, lines in enumerate([early] * 4 + [late]):
        join(rig, hour, lines, [draws.gauss(10, 1) for _ in lines])
    lift = measure_lift(rig.store)
    assert holds(lift.total, 0) and lift.left_out == {"no_holdout": 4}


def test_features_narrow_the_interval_and_name_segments(rig):
    draws, lines = random.Random(0), []
    for unit in range(800):
        lines.append(
            visit(unit, unit % 4 == 0, spent=draws.randrange(100), user={"tier": "ab"[unit % 3 > 0]})
        )
    gains = [3 * (not line["holdout"] and line["observation"]["user"]["tier"] == "a") for line in lines]
    paid = [line["observation"]["spent"] + gain for line, gain in zip(lines, gains, strict=True)]
    join(rig.configure(baseline={"holdout": 0.25}), 0, lines, paid)
    answer = banditflow("lift", rig.config, "--by", "user.tier")
    assert (
        answer["against"] == "holdout"
        and answer["total"] == banditflow("status", rig.config)["lift"]["total"]
    )
    for tier, truth in (("a", sum(gains)), ("b", 0)):
        assert answer["segments"][tier]["low"] < truth < answer["segments"][tier]["high"]
    with mock.patch.object(window_rows, "MAX_PREDICTED_ROWS", 0):
        plain = measure_lift(rig.store).total
    assert answer["total"]["high"] - answer["total"]["low"] < (plain.high - plain.low) / 5
    with pytest.raises(ConfigError, match="'teir'"):
        measure_lift(rig.store, "teir")
    with mock.patch.object(accumulate, "MAX_SEGMENTS", 50), pytest.raises(ConfigError, match="over 50"):
        measure_lift(rig.store, "spent")


def test_a_holdout_without_its_share_gives_no_figure(rig):
    rig.configure(baseline={"holdout": 0.3})
    for hour in range(4):  # a third of the holdout is lost, which no single window shows
        join(rig, hour, [visit(f"{hour}-{n}", n % 5 == 0) for n in range(200)], [1, 2] * 100)
    lift = measure_lift(rig.store)
    assert (lift.total, lift.unknown, lift.share_check.held, lift.windows) == (None, "wrong_share", 160, 4)


def explored(count, floor, seed=0):
    """Decisions that favour a, which alone pays."""
    chances = [1 - 2 * floor, floor, floor]
    taken = random.Random(seed).choices(range(3), chances, k=count)
    lines = [{"action": "abc"[n], "action_prob": chances[n], "action_probs": chances} for n in taken]
    return lines, [5 + (n == 0) for n in taken]


def test_without_a_holdout_a_season_is_no_gain_and_a_better_action_is(rig):
    join(rig, 0, *explored(300, 1 / 3))
    assert dict(measure_lift(rig.store).total) == {"value": 0, "low": 0, "high": 0}
    lines, paid = explored(1000, 0.1)
    join(rig, 1, lines, [value + 50 for value in paid])
    lift = measure_lift(rig.store)
    assert lift.against == "uniform" and holds(lift.total, 1000 * (0.8 - 1 / 3)) and lift.total.low > 300
    assert "choosing uniformly" in render(rig.store, "plotly.js")


@pytest.mark.parametrize("fields", [{}, {"action_probs": None}])
@pytest.mark.parametrize("floor", [0, 0.0005])
def test_logs_that_hardly_explore_cannot_tell(rig, floor, fields):
    lines, paid = explored(300, floor)
    join(rig, 0, [line | fields for line in lines], [value + n % 2 for n, value in enumerate(paid)])
    lift = measure_lift(rig.store)
    assert (lift.total, lift.unknown) == (None, "thin") and lift.holdout_margin > 0


def test_of_a_shortlist_only_the_actions_drawn_at_random_stand_for_a_uniform_choice(rig):
    lines, paid = explored(1000, 0.2)  # the model added a to two random actions, which earn 1 less
    shortlist = {"actions": ["b", "c", "a"], "action_probs": [0.2, 0.2, 0.6], "random_actions": 2}
    join(rig.configure(actions=None), 0, [line | shortlist for line in lines], paid)
    assert holds(measure_lift(rig.store).total, 600) and measure_lift(rig.store).total.low > 500


def test_a_slate_is_weighed_whole(rig):
    draws, lines, paid = random.Random(0), [], []
    for _ in range(1500):  # a leads half of the slates, and the second place is drawn evenly
        first = draws.choices("abc", [0.5, 0.25, 0.25])[0]
        second, chance = (
            draws.choice([item for item in "abc" if item != first]),
            0.5 if first == "a" else 0.25,
        )
        slate = [{"action": first, "action_prob": chance}, {"action": second, "action_prob": 0.5}]
        lines.append(slate[0] | {"action_probs": [0.5, 0.25, 0.25], "slate": slate})
        paid.append(int("a" in (first, second)))
    join(rig, 0, lines, paid)
    assert (
        holds(measure_lift(rig.store).total, 1500 * (0.75 - 2 / 3)) and measure_lift(rig.store).total.low > 0
    )


def test_a_window_whose_part_is_open_does_not_count(rig):
    rig.configure(rewards={"parts": {"order": {"wait": "2d", "weight": 10}}})
    lines, paid = explored(600, 0.2)
    ordered = [
        reward(f"0-{n}", 1, 500, metric="order") for n, line in enumerate(lines) if line["action"] == "a"
    ]
    rig.log("rewards", ordered)
    rig.clock.time = hours(3).start
    join(rig, 0, lines, paid)
    assert (measure_lift(rig.store).total, measure_lift(rig.store).left_out) == (None, {"open_parts": 1})
    assert banditflow("status", rig.config)["windows"][0]["reward"] is None
    rig.clock.time += timedelta(days=3)
    rig.join(hours(0))
    assert holds(measure_lift(rig.store).total, 11 * 600 * (0.6 - 1 / 3))
    [part] = banditflow("status", rig.config)["parts"]
    assert part["contribution"] == pytest.approx(10 * len(ordered) / 600)
    assert 'id="parts"' in render(rig.store, "plotly.js")


def test_each_window_is_read_once_and_the_stored_lift_is_the_fresh_one(rig):
    for hour in range(3):
        last = gains_two(rig, hour, range(100 * hour, 100 * hour + 300))
        fresh = measure_lift(rig.store, span=hours(0, 99))
        with mock.patch.object(accumulate, "read_window", wraps=accumulate.read_window) as read:
            monitor.run(rig.store)
            assert lift_so_far(rig.store, rig.state) == fresh and read.call_count == 1
    assert holds(measure_lift(rig.store, span=hours(2)).total, last)
    deploy.exclude(rig.store, hours(1), "a bug")
    assert lift_so_far(rig.store, rig.state) == measure_lift(rig.store, span=hours(0, 99)) != fresh


def known_units(rig):
    return set(pq.read_table(f"{rig.store.root}/lift/units/units.parquet")["unit_id"].to_pylist())


def test_erasure_and_retention_reach_the_stored_units_and_pruned_windows_still_count(rig):
    truth = gains_two(rig, 0) + gains_two(rig, 990, range(200, 500))
    update_lift(rig.store)
    before = {file.name for file in (rig.store.root / "lift/sums").files()}
    erase.run(rig.store, ["user-250"])
    assert len(known_units(rig)) == 499 and "user-250" not in known_units(rig)
    assert before.isdisjoint(file.name for file in (rig.store.root / "lift/sums").files())

    whole = measure_lift(rig.store)
    prune.run(rig.configure(retention="10d").store)
    assert rig.state.pruned_before > hours(0).end and len(known_units(rig)) == 299
    assert measure_lift(rig.store) == whole and holds(whole.total, truth)
    erase.run(rig.store, ["user-251"])
    assert measure_lift(rig.store).others.decisions >= whole.others.decisions - 1
    assert measure_lift(rig.store, span=hours(0, 999)).left_out == {"pruned": 1}


def test_pruned_windows_count_again_once_an_edit_of_the_settings_is_undone(rig):
    truth = gains_two(rig, 0) + gains_two(rig, 990, range(200, 500))
    prune.run(rig.configure(retention="10d").store)
    whole = measure_lift(rig.store)
    update_lift(rig.configure(rewards={"parts": {"cost": {"weight": -1}}}).store)
    assert measure_lift(rig.store).windows < whole.windows
    update_lift(rig.configure(rewards={}).store)
    again = measure_lift(rig.store)
    assert again.others == whole.others and holds(again.total, truth)
    assert again.share_check.units == 300  # who came later is forgotten, so none is taken for new


def test_a_sample_of_units_stands_for_a_window_that_would_not_fit(rig, monkeypatch):
    truth = gains_two(rig, 0, range(2000))
    monkeypatch.setattr(window_rows, "ROW_BYTES", 4096 * 2**20 // 600)
    monkeypatch.setattr(holdout, "MAX_KNOWN_UNITS", 300)
    update_lift(rig.store)
    lift = measure_lift(rig.store)
    assert holds(lift.total, truth) and lift.others.decisions == pytest.approx(truth / 2, rel=0.15)
    assert len(known_units(rig)) <= 300


def test_a_damaged_join_is_named_and_stops_neither_status_nor_the_monitor(rig):
    gains_two(rig, 0)
    next(rig.folder.glob("store/joins/*/*/rows.parquet")).write_bytes(b"")
    monitor.run(rig.store)
    assert banditflow("status", rig.config)["lift"]["unknown"] == "unreadable"
    assert "rows.parquet" in banditflow("lift", rig.config, check=False).stderr
