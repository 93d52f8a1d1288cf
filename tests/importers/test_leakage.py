"""A feature that gives the action away is refused by name, and honest ones are not."""

import random

import pytest

from banditflow.errors import DataError
from banditflow.importers.probability_checks import find_leaks
from benchmarks.gate_assignment import decisions
from tests.histories import history, imported
from tests.importers.bring import bring

AFTERWARDS = {
    "a number in one arm": lambda row, draws: draws.uniform(1, 9) * (row["action"] == "b") * row["reward"],
    "a shifted number": lambda row, draws: draws.gauss(2 * (row["action"] == "b"), 1),
    "a category": lambda row, draws: f"template {row['action']}{draws.randrange(3)}",
    "a unique code in one arm": lambda row, draws: f"x{draws.random()}" if row["action"] == "c" else None,
    "a flag that the control lacks": lambda row, draws: row["action"] != "a" and draws.random() < 0.4,
    "a nested field": lambda row, draws: {"opened": row["action"] == "a" and draws.random() < 0.2},
}


@pytest.mark.parametrize("kind", AFTERWARDS)
def test_it_is_refused_until_it_is_left_out(rig, kind):
    draws = random.Random(0)
    rows = [
        row | {"observation": row["observation"] | {"follow_up": AFTERWARDS[kind](row, draws)}}
        for row in history(0, 900)
    ]
    with pytest.raises(DataError, match="follow_up") as refusal:
        imported(rig, rows)
    assert "segment" not in str(refusal.value)
    assert not rig.state.imports
    assert imported(rig.configure(features={"drop": ["follow_up"]}), rows).rows == 900


@pytest.mark.parametrize("design", ["at random", "by user", "by features"])
def test_among_many_honest_features_only_the_leak_is_named(design):
    assert not find_leaks(decisions(1, design, rows=1500))
    leaks = find_leaks(decisions(2, design, "a category in two of three arms", rows=1500))
    assert [leak.feature for leak in leaks] == ["leak"]


def test_a_probability_that_is_wrong_in_every_row_blames_no_feature(rig):
    assert imported(rig, [row | {"action_prob": 0.1} for row in history(0)]).rows == 600


@pytest.mark.slow
def test_a_real_email_test_is_accepted(rig, reference):
    columns = {"action": "segment", "reward": "visit"}
    report, _ = bring(
        rig.configure(actions=None), reference / "hillstrom.csv.gz", columns=columns, probability=1 / 3
    )
    assert report.rows == 64_000


@pytest.mark.parametrize(
    "observation", [{}, [], [[1, "a"], None], {"n": 10**400}, [{"tag": "a"}, {"tag": 1}]]
)
def test_odd_observations_pass(rig, observation):
    assert imported(rig, [row | {"observation": observation} for row in history(0, 20)]).rows == 20
