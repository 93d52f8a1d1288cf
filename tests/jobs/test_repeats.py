"""A repeat's id stands for its unit's first decision, in both engines."""

import random

import pytest

from tests.backends.aws.test_athena import both_joins
from tests.jobs.test_units import earned
from tests.rig import LENIENT, START, decision, hours, reward


def repeat(event_id, second, first_id, first_second):
    times = {"timestamp": START.timestamp() + second, "decided_at": START.timestamp() + first_second}
    return {"type": "rewards", "event_id": event_id, "repeat_of": first_id, "unit_id": "kim"} | times


def not_shown(event_id, second):
    return {"event_id": event_id, "shown": False, "timestamp": START.timestamp() + second}


def test_the_rewards_of_repeats_go_to_the_first_decision_within_its_wait(rig):
    rig.configure(health=LENIENT).log("decisions", [decision("first")])
    repeats = [repeat(name, second, "first", 0) for name, second in (("2", 100), ("3", 200), ("4", 900))]
    purchases = [reward("2", 5), reward("3", 5), reward("3", 5), reward("4", 70, 901)]
    rig.log("rewards", [*repeats, *purchases, repeat("5", 9, "last week", -600_000), reward("5", 300, 10)])
    result = rig.join().result
    assert result.values == {"rewards_used": 10, "rewards_duplicate": 5, "rewards_late": 370}
    assert (earned(rig), result.counts["repeats"]) == ({"first": 10}, 4)


@pytest.mark.parametrize(
    ("later", "rows"),
    [
        ([], 0),
        ([repeat("2", 100, "first", 0)], 1),
        ([repeat("2", 900, "first", 0)], 0),
        ([repeat("2", 100, "first", 0), not_shown("2", 101)], 0),
    ],
)
def test_a_decision_that_was_not_shown_counts_once_a_repeat_shows_it(rig, later, rows):
    rig.configure(health=LENIENT).log("decisions", [decision("first")])
    rig.log("rewards", [not_shown("first", 1), *later])
    assert rig.join().result.rows == rows


@pytest.mark.slow
@pytest.mark.parametrize("match", ["event_id", "unit_id"])
def test_athena_follows_repeats_alike(engine, match):
    draws = random.Random(match)
    decided = {f"d{n}": draws.randrange(-1800, 5000, 100) for n in range(60)}
    lines = []
    for number in range(400):
        first = draws.choice([*decided, "lost"])
        name = draws.choice([f"r{number}"] * 6 + [f"r{number - 1}", first])
        first_second = decided.get(first, 50)
        second = first_second + draws.choice([0, 100, 600, 601, 3000])
        lines.append(repeat(name, second, first, first_second))
        lines += [reward(name, number, second + draws.choice([-9000, 0, 300]))] * draws.randrange(3)
        if draws.random() < 0.4:
            lines.append(not_shown(draws.choice([name, first]), second + draws.choice([0, 700])))
    engine.configure(rewards={"match": match})
    engine.log("decisions", [decision(name, second, unit_id="kim") for name, second in decided.items()][5:])
    engine.log("rewards", lines)
    counts = both_joins(engine, hours(0)).counts
    assert counts["repeats"] == 400
    assert all(counts[name] for name in ("rewards_used", "rewards_late", "rewards_unmatched"))
