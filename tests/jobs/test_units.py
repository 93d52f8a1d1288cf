import random

import pyarrow.parquet as pq
import pytest

from banditflow import LocalClient
from banditflow.errors import BanditflowError
from banditflow.steps import join
from banditflow.steps.options import JoinOptions
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from banditflow.times import ALL_TIME
from tests.backends.aws.test_athena import both_joins
from tests.rig import START, decision, hours, reward
from tests.serving.servers import logged

WAIT = 5400


def order(unit, amount, second, **fields):
    return {"unit_id": unit, "reward": amount, "timestamp": START.timestamp() + second} | fields


def by_unit(rig, credit="last", **settings):
    return rig.configure(rewards={"match": "unit_id", "credit": credit, "wait": WAIT}, **settings)


def earned(rig):
    parts = [
        RowRange(output=segment.join.id, start=segment.start, end=segment.end)
        for segment in rig.state.usable(ALL_TIME)
    ]
    return {row["event_id"]: row["reward"] for row in read_rows(rig.store, parts, 999).table.to_pylist()}


def campaign(rig, seed):
    """Gives the decisions that may earn, and the orders."""
    draws = random.Random(seed)
    decisions = [(f"e{n:02}", draws.randrange(8), draws.randrange(0, 4 * 3600, 600)) for n in range(50)]
    orders = [
        (draws.randrange(10), draws.choice([10, 25.5, -5]), draws.randrange(0, 5 * 3600, 300))
        for _ in range(70)
    ]
    for name, unit, second in decisions:
        rig.log("decisions", [decision(name, second, unit_id=unit)] * draws.choice([1, 1, 2]), second // 3600)
    name, unit, second = decisions[0]
    rig.log("decisions", [decision(name, second, unit_id=unit, action="b")], second // 3600)
    rig.log(
        "rewards",
        [{"event_id": decisions[1][0], "shown": False, "timestamp": START.timestamp() + decisions[1][2]}],
        None,
    )
    lines = [order(*fields, reward_id=n) for n, fields in enumerate(orders)]
    rig.log("rewards", lines + lines[:5], None)
    return decisions[2:], orders


def by_the_rule(decisions, orders, credit):
    totals = {name: 0 for name, *_ in decisions}
    for unit, amount, second in orders:
        rivals = sorted(
            (at, name) for name, its_unit, at in decisions if its_unit == unit and 0 <= second - at <= WAIT
        )
        winners = {"last": rivals[-1:], "first": rivals[:1], "equal": rivals}[credit]
        for _, name in winners:
            totals[name] += amount / len(winners)
    return totals


@pytest.mark.parametrize(("credit", "seed"), [("last", 0), ("first", 1), ("equal", 2)])
@pytest.mark.slow
def test_each_order_counts_once_however_the_windows_are_cut_and_ordered(rig, credit, seed):
    expected = pytest.approx(by_the_rule(*campaign(by_unit(rig, credit), seed), credit))
    for hour in random.Random(seed).sample(range(4), 4):
        rig.join(hours(hour), ignore_checks=["match_rate"])
    assert earned(rig) == expected
    rig.join(hours(0, 4))
    assert earned(rig) == expected


@pytest.mark.parametrize("credit", ["last", "equal"])
@pytest.mark.slow
def test_both_engines_agree_and_count_every_line(engine, credit):
    campaign(by_unit(engine, credit, guardrails={"left": {"max_increase": 0.1}}), 3)
    extras = [
        *(order("own", 1, 4000, metric=name) for name in ("left", "other")),
        *[order("own", 7, 4100)] * 2,
        order("Jose\u0301", 3, 4100),
        *(order("own", amount, 4200, reward_id="o1") for amount in (30, -10, -20)),
        order(None, 99, 4300),
        reward("mine", 2, 3700),
        {"unit_id": "own", "reward": 1},
    ]
    engine.log(
        "decisions", [decision("mine", 3600, unit_id="own"), decision("his", 3600, unit_id="Jos\u00e9")], 1
    )
    engine.log("rewards", extras, 1)
    result = both_joins(engine, hours(1))
    counts = result.counts
    assert (counts["metrics_used"], counts["metrics_unnamed"], counts["malformed"]) == (1, 1, 1)
    assert (
        counts["rewards_unprompted"] and counts["rewards_duplicate"] == 6 and not counts["rewards_unmatched"]
    )
    rows = pq.read_table(engine.folder / "duckdb/rows.parquet").to_pylist()
    assert [(row["reward"], row["rewards"]) for row in rows if row["event_id"] == "mine"] == [(9, 5)]
    assert [row["reward"] for row in rows if row["event_id"] == "his"] == [3]


def test_a_decision_that_lands_late_takes_its_order_from_the_window_before(rig):
    by_unit(rig).log("decisions", [decision("early", 3000, unit_id="u")])
    rig.log("rewards", [order("u", 40, 4000), order("stranger", 9, 10)], 1)
    [first] = join.run(rig.store, JoinOptions(hours(0), catch_up=True))
    assert (first.counts["rewards_unprompted"], earned(rig)) == (1, {"early": 40})
    assert not first.join.problems
    rig.log("decisions", [decision("late", 3900, unit_id="u")], 2)
    join.run(rig.store, JoinOptions(hours(1), catch_up=True))
    assert earned(rig) == {"early": 0, "late": 40}


def test_orders_that_have_gone_from_the_logs_are_not_lost(rig):
    by_unit(rig).log("decisions", [decision("e", unit_id="u")])
    file = rig.log("rewards", [order("u", 40, 10)])
    rig.join(), file.remove()
    with pytest.raises(BanditflowError, match="1 of its rewards cannot be found"):
        rig.join()
    assert earned(rig) == {"e": 40}


def test_a_table_of_orders_needs_no_event_id(rig):
    by_unit(rig, logs={"tables": {"rewards": {"unit_id": "Customer", "timestamp": "At", "reward": "Total"}}})
    rig.log("decisions", [decision("e", unit_id=7)])
    (rig.store.root / "rewards/orders.csv").replace(b"customer;at;total\n7;01.03.2025 00:30;12,5\n")
    rig.join()
    assert earned(rig) == {"e": 12.5}


def test_the_server_takes_a_unit_in_place_of_an_event_only_when_rewards_go_by_unit(rig):
    with LocalClient(rig.config) as client, pytest.raises(BanditflowError, match="match: unit_id"):
        client.reward(None, 5, unit_id="u")
    with LocalClient(by_unit(rig).config) as client:
        client.reward(None, 5, unit_id="u")
    [line] = logged(rig, "rewards")
    assert (line["unit_id"], "event_id" in line) == ("u", False)
