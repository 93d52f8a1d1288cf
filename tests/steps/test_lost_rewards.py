"""A window that loses most of its reward, or of its decisions, is held back."""

import random
from contextlib import suppress

import pytest

from banditflow.errors import HealthError
from banditflow.monitoring.condition import check_condition
from tests.jobs.test_repeats import repeat
from tests.jobs.test_units import order
from tests.rig import decision, hours, reward


def held_back(rig, hour=0):
    with suppress(HealthError):
        rig.join(hours(hour))
    return set(rig.state.segments(hours(hour))[0].join.held_back)


def advised_wait(rig, hour=0, metric=""):
    return rig.state.segments(hours(hour))[0].join.profile.lateness[metric].wait_ms / 1000


def visits(rig, hour, count=100):
    """Each earns a little at once."""
    seconds = {f"{hour}-{n}": hour * 3600 + 1000 + n for n in range(count)}
    rig.log("decisions", [decision(name, second, unit_id=name) for name, second in seconds.items()], hour)
    rig.log("rewards", [reward(name, 0.1, second + 1) for name, second in seconds.items()], hour)
    return seconds


def report(rig, lines):
    """Each line lands in the hour of its own time."""
    for hour in {second // 3600 for second, _ in lines}:
        rig.log("rewards", [line for second, line in lines if second // 3600 == hour], hour)


def sales(seconds, delay, by_unit=False, amount=30, **fields):
    named = [(name, second + delay) for name, second in list(seconds.items())[::10]]
    return [
        (at, order(name, amount, at, **fields) if by_unit else reward(name, amount, at, **fields))
        for name, at in named
    ]


@pytest.mark.parametrize("match", ["event_id", "unit_id"])
def test_the_advised_wait_catches_95_percent_of_the_value(rig, match):
    draws, seconds = random.Random(match), visits(rig.configure(rewards={"match": match}), 0, 400)
    lines = [(name, draws.lognormvariate(2, 1), at + draws.randrange(2100)) for name, at in seconds.items()]
    rig.log("rewards", [(order if match == "unit_id" else reward)(*line) for line in lines])
    assert held_back(rig) == {"late"}
    whole, wait = 40 + sum(amount for _, amount, _ in lines), advised_wait(rig)
    caught = [
        rig.configure(rewards={"match": match, "wait": length}).join().join.reward_sum / whole
        for length in (wait - 180, wait)
    ]
    assert caught[0] < 0.95 <= caught[1]


@pytest.mark.parametrize("match", ["event_id", "unit_id"])
def test_sales_that_come_hours_later_are_traced_to_their_windows(rig, match):
    rig.configure(rewards={"match": match})
    problems = []
    for hour in range(4):
        report(rig, sales(visits(rig, hour), 3 * 3600 - 30, by_unit=match == "unit_id"))
        problems.append(held_back(rig, hour))
    assert problems == [set(), set(), set(), {"late"}] and advised_wait(rig, 3) == 3 * 3600


def test_what_an_earlier_window_uses_is_not_lost(rig):
    rig.configure(rewards={"wait": "4h"})
    for hour in range(4):
        report(rig, sales(visits(rig, hour), 2 * 3600))
    assert [held_back(rig, hour) for hour in (3, 0, 1, 2, 3)] == [set()] * 5
    assert rig.state.timeline[-1].join.profile.counts["rewards_unmatched"] == 10


def test_the_tail_of_a_busy_window_does_not_hold_back_a_calm_one(rig):
    seconds = visits(rig, 0, 1000)
    report(rig, sales(seconds, 60) + sales(seconds, 2 * 3600, amount=5))
    visits(rig, 2, 30)
    assert [held_back(rig, hour) for hour in range(3)] == [set()] * 3


@pytest.mark.slow
def test_what_came_late_in_quiet_hours_holds_back_the_next_batch_until_the_wait_is_raised(rig):
    rig.configure(rewards={"match": "unit_id"})
    report(rig, sales(visits(rig, 0), 2 * 3600, by_unit=True)), visits(rig, 4)
    assert [held_back(rig, hour) for hour in range(5)] == [set(), set(), {"late"}, set(), {"late"}]
    rig.configure(rewards={"match": "unit_id", "wait": advised_wait(rig, 2)})
    assert [held_back(rig, hour) for hour in range(5)] == [set()] * 5
    assert rig.state.timeline[0].join.reward_sum == pytest.approx(310)


def test_orders_of_customers_who_got_no_decision_are_no_loss(rig):
    rig.configure(rewards={"match": "unit_id"})
    for hour in range(2):
        (
            visits(rig, hour),
            rig.log("rewards", [order(f"walk-in {n}", 90, hour * 3600 + n) for n in range(50)], hour),
        )
    assert [held_back(rig, hour) for hour in range(2)] == [set(), set()]


@pytest.mark.parametrize(("items", "problems"), [(["a", "lamp", "rug"], set()), (["sale"], {"unplaced"})])
def test_other_products_are_no_loss_where_some_orders_name_the_experiments_items(rig, items, problems):
    seconds = visits(rig.configure(rewards={"match": "unit_id"}), 0)
    rig.log("rewards", [order(name, 9, at, action=items[at % len(items)]) for name, at in seconds.items()])
    assert held_back(rig) == problems
    assert "unplaced_rewards" not in {finding.kind for finding in check_condition(rig.store).findings}


def test_a_few_late_sales_are_chance_where_the_windows_before_had_them_in_time(rig):
    report(rig, sales(visits(rig, 0), 60))
    report(rig, sales(visits(rig, 1), 900)[:3])
    assert [held_back(rig, hour) for hour in range(2)] == [set(), set()]


def test_late_sales_with_a_date_alone_are_traced_too(rig):
    report(rig, [(48 * 3600, line | {"timestamp": "2025-03-03"}) for _, line in sales(visits(rig, 0), 0)])
    visits(rig, 48)
    assert [held_back(rig, hour) for hour in (0, 48)] == [set(), {"late"}]


def test_one_huge_late_value_holds_nothing_back_unless_it_recurs(rig):
    problems = []
    for hour in range(2):
        report(rig, sales(visits(rig, hour), 900, amount=1e9)[:1])
        problems.append(held_back(rig, hour))
    assert problems == [set(), {"late"}]


def test_a_guardrails_metric_that_comes_late(rig):
    rig.configure(guardrails={"complaint": {"max_increase": 0.2}})
    report(rig, sales(visits(rig, 0, 300), 1500, amount=1, metric="complaint"))
    assert held_back(rig) == {"late"} and advised_wait(rig, metric="complaint") == 1500


def test_notices_of_unshown_decisions_that_come_late(rig):
    visits(rig, 0)
    rig.log("rewards", [reward(f"0-{n}", None, 3000, shown=False) for n in range(25)])
    assert held_back(rig) == {"late"}


@pytest.mark.parametrize(
    ("fields", "check", "limit"),
    [
        ({"action": "c"}, "unplaced", "max_unplaced"),
        ({"event_id": "order-17"}, "unplaced", "max_unplaced"),
        ({"timestamp": "yesterday"}, "malformed", "max_unplaced"),
    ],
)
def test_a_few_lines_with_most_of_the_value(rig, fields, check, limit):
    rig.log("rewards", [line | fields for _, line in sales(visits(rig, 0), 60)[:5]])
    assert held_back(rig) == {check}
    assert held_back(rig.configure(health={limit: 1})) == set()


def test_different_rewards_under_one_reward_id(rig):
    seconds = visits(rig, 0)
    report(rig, sales(seconds, 60, reward_id="basket") + sales(seconds, 60, amount=45, reward_id="basket"))
    assert held_back(rig) == {"ambiguous"}


@pytest.mark.parametrize(("shared", "problems"), [(10, set()), (45, {"conflicts"})])
def test_decisions_that_share_their_ids(rig, shared, problems):
    visits(rig, 0)
    rig.log("decisions", [decision(f"0-{n}", 2000, action="b") for n in range(shared)])
    assert held_back(rig) == problems


@pytest.mark.parametrize(
    ("settings", "hour", "fields", "problems"),
    [
        ({}, 4, {"amount": 1.5}, set()),  # more than its window's reward, but not most of all
        ({}, 4, {}, {"late"}),
        ({}, 4, {"event_id": "order-17"}, {"unplaced"}),
        ({"rewards": {"wait": "5h"}}, 4, {}, set()),
        ({"health": {"max_late": 1}}, 20 * 24, {}, set()),
    ],
)
def test_sales_after_the_repeats_of_an_earlier_window(rig, settings, hour, fields, problems):
    first = visits(rig.configure(sticky="28d", **settings), 0)
    again = {f"again-{name}": second + 3600 for name, second in first.items()}
    rig.log("rewards", [repeat(f"again-{name}", at + 3600, name, at) for name, at in first.items()], 1)
    sold = sales(again, (hour - 1) * 3600, amount=fields.get("amount", 30))
    report(rig, [(at, line | fields) for at, line in sold]), visits(rig, hour)
    assert [held_back(rig, joined) for joined in (0, 1, 3, hour)] == [set(), set(), set(), problems]
