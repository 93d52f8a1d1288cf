"""The join accounts for each reward's value, and gives it to the right decision."""

import random
from math import fsum

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.errors import HealthError
from banditflow.jobs.join import parsing
from banditflow.jobs.join.spec import VALUED_STATUSES
from banditflow.retention import erase
from banditflow.steps import join, join_plan
from banditflow.steps.options import JoinOptions
from banditflow.storage.duckdb_engine import one_engine
from tests.backends.aws.test_athena import both_joins
from tests.jobs.test_units import earned, order
from tests.rig import HOUR, LENIENT, START, decision, hours, reward

BY_UNIT = {"match": "unit_id", "wait": "30m"}
RULES = [{}, *(BY_UNIT | {"credit": credit} for credit in ("last", "first", "equal"))]


def slate(*items):
    return {"action": items[0], "slate": [{"action": item, "action_prob": 0.5} for item in items]}


def random_logs(rig, seed, rules):
    """Log lines of every kind around the second hour, and give the amounts of the rewards among them."""
    rig.configure(rewards=rules, health=LENIENT, guardrails={"returned": {"max_increase": 0.1}})
    draws, decisions, rewards = random.Random(seed), [], []
    rig.log("decisions", [decision("of u0", 4000, unit_id="u0")], 1)
    erase.run(rig.store, ["u0"])
    for number in range(150):
        shown = draws.choice([{"action": "a"}, {"action": "b"}, slate("a", "c"), slate("c", "b")])
        second, unit = draws.randrange(0, 4 * 3600, 300), f"u{draws.randrange(40)}"
        decisions.append(
            decision(draws.randrange(140) if number % 9 == 0 else number, second, unit_id=unit, **shown)
        )
    for _ in range(700):
        about = draws.choice(decisions)
        line = {"reward": draws.choice([-7.25, 0, 0.03, 1, 19.99, 640]), "event_id": about["event_id"]}
        line["timestamp"] = about["timestamp"] + draws.choice([-9000, 0, 5, 599, 601, 1700, 2500, 5000])
        line |= draws.choice([{}, {}, {"action": "a"}, {"action": "b"}, {"action": "c"}, {"action": "z"}])
        line |= draws.choice([*[{}] * 8, {"metric": "returned"}, {"metric": "other"}, {"reward_id": "r"}])
        line |= draws.choice([*[{}] * 12, {"timestamp": "2025-03-01"}, {"timestamp": "?"}, {"event_id": "?"}])
        if rules and draws.random() < 0.8:
            line |= {"event_id": None, "unit_id": draws.choice([*[about["unit_id"]] * 8, "stranger", None])}
        rewards += [line] * draws.choice([1, 1, 1, 2])
    notices = [
        {"event_id": n, "shown": False, "timestamp": START.timestamp() + 60 * n} for n in range(0, 150, 7)
    ]
    rig.log("decisions", decisions, 1), rig.log("rewards", rewards + notices, 1)
    return [line["reward"] for line in rewards if "metric" not in line], len(decisions + rewards + notices)


def assert_accounted(result, amounts, lines):
    of_rewards = {fate: value for fate, value in result.values.items() if not fate.startswith("metrics_")}
    assert fsum(of_rewards.values()) == pytest.approx(fsum(amounts), abs=1e-6)
    assert result.values["rewards_used"] == pytest.approx(result.reward_sum, abs=1e-6)
    assert result.values["metrics_used"] == pytest.approx(result.metrics["returned"][0], abs=1e-6)
    assert sum(result.counts.values()) - result.counts["blank"] == lines
    assert len(of_rewards) >= 9 and result.values.keys() <= set(VALUED_STATUSES)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_value_in_is_value_used_plus_value_under_each_fate(rig, seed, rules):
    logged = random_logs(rig, seed, rules)
    assert_accounted(rig.join(hours(1)).result, *logged)


@pytest.mark.parametrize("rules", RULES[:2])
@pytest.mark.slow
def test_lines_that_wait_on_disk_give_the_same_join(rig, rules, monkeypatch, tmp_path):
    random_logs(rig, 0, rules)
    with monkeypatch.context() as patch, one_engine(256):
        patch.setattr(parsing, "MAX_BYTES_IN_MEMORY", 0)
        [spec] = join_plan.plan_range(rig.store, JoinOptions(hours(1), by_window=False))
        from_cache = spec.run(rig.store, tmp_path)
    in_memory = spec.run(rig.store, tmp_path)
    assert in_memory.counts["rewards_used"]
    monkeypatch.setattr(parsing, "MAX_BYTES_IN_MEMORY", 0)
    for on_disk in (from_cache, spec.run(rig.store, tmp_path)):
        assert (on_disk.rows_digest, on_disk.counts) == (in_memory.rows_digest, in_memory.counts)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.slow
def test_so_it_is_in_athena(engine, rules):
    logged = random_logs(engine, len(str(rules)), rules)
    assert_accounted(both_joins(engine, hours(1)), *logged)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.slow
def test_windows_use_together_what_one_join_of_them_all_uses(rig, rules):
    random_logs(rig.configure(join={"lookback": "5h"}), 7, rules | {"wait": "5h"})
    for hour in (2, 0, 3, 1):
        rig.join(hours(hour), ignore_checks=["match_rate"])
    apart = earned(rig)
    rig.join(hours(0, 4))
    assert earned(rig) == pytest.approx(apart) and any(apart.values())


def test_distinct_rewards_add_up_by_default_and_a_retry_counts_once(rig):
    rig.log("decisions", [decision("visit")])
    click, sale = reward("visit", 0.2, 3), reward("visit", 75, 200, reward_id="sale")
    rig.log("rewards", [click, click, sale, sale | {"timestamp": sale["timestamp"] + 9}])
    values = join.summarise([rig.join()])["values"]
    assert (earned(rig), values["rewards_used"], values["rewards_duplicate"]) == ({"visit": 75.2}, 75.2, 75.2)


def test_a_metric_is_no_reward_without_a_guardrail(rig):
    rig.log("decisions", [decision("visit")])
    rig.log("rewards", [reward("visit", 2), reward("visit", 900, metric="latency_ms")])
    assert rig.join().result.values == {"rewards_used": 2, "metrics_unnamed": 900}
    assert earned(rig) == {"visit": 2}


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_rows_that_differ_in_a_column_of_their_own_are_no_retries(rig, kind):
    rig.configure(rewards=BY_UNIT).log("decisions", [decision("mail", unit_id="kim")])
    row = {"unit_id": "kim", "timestamp": "2025-03-01 00:07", "reward": 4.5}
    rows = [row | {"Seat No": seat, "received_at": n} for n, seat in enumerate([11, 12, 12, 14])]
    (rig.folder / "store/rewards").mkdir()
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), rig.folder / "store/rewards/tickets.parquet")
    else:
        lines = [",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows))]
        (rig.folder / "store/rewards/tickets.csv").write_text("\n".join(lines))
    assert rig.join().result.values == {"rewards_used": 13.5, "rewards_duplicate": 4.5}


def test_a_reward_that_names_an_item_goes_to_a_decision_that_showed_it(rig):
    pages = [{"action": "c"}, slate("b", "a"), {"action": "b"}]
    lines = [decision(f"page {n}", 60 * n, unit_id="kim", **page) for n, page in enumerate(pages)]
    rig.configure(rewards=BY_UNIT).log("decisions", [*lines, decision("other", unit_id="lee")])
    bought = [order("kim", amount, 400, action=item) for item, amount in {"a": 1, "b": 20, "c": 300}.items()]
    missed = [
        order("lee", 4000, 9, action="b"),
        order("lee", 5, 9, action="z"),
        reward("other", 6, action="c"),
    ]
    rig.log("rewards", bought + missed)
    values = rig.join().result.values
    assert earned(rig) == {"page 0": 300, "page 1": 1, "page 2": 20, "other": 0}
    assert values == {"rewards_used": 321, "rewards_unprompted": 4000, "rewards_unplaced": 11}


def test_a_table_can_say_that_its_columns_action_and_metric_are_no_fields(rig):
    rig.configure(logs={"tables": {"rewards": {"action": "", "metric": ""}}}).log("decisions", [decision(1)])
    (rig.store.root / "rewards/events.csv").replace(b"event_id,reward,action,metric\n1,3,buy,EUR\n")
    assert rig.join().result.values == {"rewards_used": 3}


def mail(rig, hour, units):
    rig.log("decisions", [decision(f"{hour} {unit}", hour * 3600 + 9, unit_id=unit) for unit in units], hour)


@pytest.mark.parametrize(
    "day", ["2025-03-02", "02.03.2025", "20250302", "2 Mar 2025", "2025-03-02 00:00:00", "2025-03-02T00:00Z"]
)
def test_a_date_goes_to_that_days_decision_in_the_experiments_zone(rig, day):
    rig.configure(rewards={"match": "unit_id", "wait": "20h"}, timezone="America/Chicago")
    mail(rig, 21, ["kim", "lee"]), mail(rig, 45, ["kim"])  # at three in the afternoon there
    (rig.store.root / "rewards/orders.csv").replace(
        f"unit_id,timestamp,reward\nkim,{day},8\nlee,{day},3".encode()
    )
    join.run(rig.store, JoinOptions(hours(21, 46)))
    assert earned(rig) == {"21 kim": 0, "21 lee": 3, "45 kim": 8}


def test_dates_at_midnight_beside_a_metrics_times_and_null_markers(rig):
    rig.configure(rewards={"match": "unit_id", "wait": "20h"})
    mail(rig, 9, ["kim"]), mail(rig, 33, ["kim"])
    rows = [
        "unit_id,timestamp,reward,metric,reward_id,action",
        "kim,2025-03-02 00:00:00,8,NULL,\\N,NULL",
        "kim,2025-03-02 00:00:00,5,NULL,\\N,NULL",
        "kim,2025-03-01 09:30:00,1,complaint,\\N,NULL",
    ]
    (rig.store.root / "rewards/orders.csv").replace("\n".join(rows).encode())
    rig.join(hours(9, 34))
    assert earned(rig) == {"9 kim": 0, "33 kim": 13}


def test_one_midnight_among_times_of_day_is_a_time(rig):
    rig.configure(rewards={"match": "unit_id", "wait": "20h"})
    mail(rig, 9, ["kim"]), mail(rig, 33, ["kim"])
    rows = b"unit_id,timestamp,reward\nkim,2025-03-02 00:00:00,8\nkim,2025-03-02 10:15:00,5"
    (rig.store.root / "rewards/orders.csv").replace(rows)
    rig.join(hours(9, 34))
    assert earned(rig) == {"9 kim": 8, "33 kim": 5}


@pytest.mark.parametrize("match", ["event_id", "unit_id"])
def test_a_refund_may_have_its_orders_id_and_its_retry_counts_once(rig, match):
    rig.configure(rewards={"match": match}).log("decisions", [decision("kim", unit_id="kim")])
    line = order if match == "unit_id" else reward
    rig.log(
        "rewards", [line("kim", amount, at, reward_id="o7") for at, amount in enumerate([50, -8, -8, -2])]
    )
    assert rig.join().result.values == {"rewards_used": 40, "rewards_duplicate": -8}


def test_a_date_by_event_is_in_time_on_its_decisions_day_alone(rig):
    rig.log("decisions", [decision(name, 15 * 3600) for name in ("same", "next")], 15)
    rig.log(
        "rewards", [reward("same", 2, timestamp="2025-03-01"), reward("next", 5, timestamp="2025-03-02")], 15
    )
    assert rig.join(hours(15)).result.values == {"rewards_used": 2, "rewards_late": 5}


def test_a_date_with_several_decisions_holds_back_each_window_that_it_may_belong_to(rig):
    rig.configure(rewards=BY_UNIT)
    mail(rig, 8, range(30)), mail(rig, 19, range(10, 30)), mail(rig, 32, range(30))
    dated = [
        {"unit_id": unit, "timestamp": f"2025-03-0{day}", "reward": 6} for unit in range(30) for day in (1, 2)
    ]
    rig.log("rewards", dated, None)
    with pytest.raises(HealthError):
        join.run(rig.store, JoinOptions(hours(8, 33)))
    busy = [segment.join for segment in rig.state.timeline if segment.join.rows]
    assert [(list(one.held_back), one.reward_sum) for one in busy] == [
        (["ambiguous"], 60),
        (["ambiguous"], 0),
        ([], 180),
    ]


@pytest.mark.slow
def test_a_second_decision_later_that_day_reopens_the_first_ones_window(rig):
    rig.configure(rewards=BY_UNIT)
    mail(rig, 8, range(30))
    rig.log("rewards", [{"unit_id": unit, "timestamp": "2025-03-01", "reward": 6} for unit in range(30)], 8)
    rig.clock.time = START + 10 * HOUR
    assert join.run(rig.store, JoinOptions(hours(8), catch_up=True))[-1].join.reward_sum == 180
    mail(rig, 19, range(30))
    rig.clock.time = START + 21 * HOUR
    with pytest.raises(HealthError):
        join.run(rig.store, JoinOptions(hours(19), catch_up=True))
    assert not earned_anything(rig)


def earned_anything(rig):
    return any(segment.join.reward_sum for segment in rig.state.usable(hours(0, 48)))


def test_lines_without_a_sample_prob_are_split_by_their_unit(rig):
    rig.log(
        "decisions", [decision(n, unit_id=f"u{n % 5}") for n in range(40)] + [decision("x"), decision("y")]
    )
    rows = rig.rows(rig.join()).values()
    assert (
        len({(row["unit_id"], row["sample_prob"]) for row in rows})
        == len({row["sample_prob"] for row in rows})
        == 7
    )
