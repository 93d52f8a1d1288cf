import csv
import json
import re
from collections import Counter
from itertools import permutations

import numpy as np
import pyarrow.parquet as pq
import pytest

from banditflow import Client, LocalClient
from banditflow.batch.decide import decide_table
from banditflow.errors import DataError
from banditflow.jobs.train.slates import position_effects
from banditflow.learners.base import Contexts
from banditflow.learners.items import SlateRules
from banditflow.monitoring.condition import check_condition
from banditflow.report import page
from banditflow.serving import slates
from banditflow.serving.requests import RewardRequest
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_model
from banditflow.store.rows import Places
from tests.backends.aws.test_athena import both_joins
from tests.importers.bring import bring
from tests.rig import decision, hours, learn, reward
from tests.serving.servers import free_port, in_thread, logged
from tests.serving.shop import ITEMS, by_colour, shop, stock

SLATE = [{"action": name, "action_prob": 0.5} for name in "ab"]


def softmax_of(weights):
    return lambda left: left * weights / (left * weights).sum(axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_logged_probabilities_are_those_with_which_slates_come(seed):
    random, rows = np.random.default_rng(seed), 60_000
    policies = [softmax_of(random.random(4) ** 2 + 0.1) for _ in range(2)]
    filled = slates.fill(
        policies, np.array([0.3, 0.7]), SlateRules(np.ones((rows, 4), bool)), random.random((rows, 4))
    )
    drawn = list(map(tuple, filled.columns.tolist()))
    claimed, seen = dict(zip(drawn, filled.probabilities.prod(axis=1), strict=True)), Counter(drawn)
    assert set(claimed) == set(permutations(range(4), 3))
    assert sum(claimed.values()) == pytest.approx(1)
    for slate, chance in claimed.items():
        assert abs(seen[slate] - rows * chance) < 4.5 * (rows * chance) ** 0.5
    for (a, b, c), orders in dict(zip(drawn, filled.orders, strict=True)).items():
        chance = claimed[a, b, c]
        assert orders == pytest.approx(
            [chance / (chance + claimed[b, a, c]), chance / (chance + claimed[a, c, b])]
        )
    assert filled.policies.mean() == pytest.approx(0.7, abs=0.01)


def test_the_answer_has_each_place_and_a_retry_gets_the_same(rig):
    body = {"observation": [1], "event_id": "e", "slots": 3}
    with in_thread(rig.store) as server:
        answer, again, one = server.post("/decide", json=[body, body, body | {"slots": 1}]).json()
        short = server.post("/decide", json=body | {"slots": 5}).json()
        invoked = server.post("/invocations", json=body).json()
        for slots, message in (
            (11, "slots"),
            (0, "slots"),
            ("2", "slots"),
        ):
            refused = server.post("/decide", json=body | {"slots": slots})
            assert refused.status_code == 422 and message in refused.text
    assert answer == again == short and invoked["slate"] == answer["slate"]
    assert sorted(place["action"] for place in answer["slate"]) == ["a", "b", "c"]
    assert [place["action_prob"] for place in answer["slate"]] == pytest.approx([1 / 3, 1 / 2, 1])
    assert answer["slate"][0] == {"action": answer["action"], "action_prob": answer["action_prob"]}
    assert one["slate"] == [{"action": one["action"], "action_prob": one["action_prob"]}]


def test_the_client_asks_for_slots_credits_an_item_and_falls_back_on_the_rules_list(rig):
    rig.configure(baseline={"holdout": 0.5, "explore": 0.01})
    options = {"baseline_action": np.array(["c", "c", "a", "b"]), "slots": 2}
    with LocalClient(rig.config) as client:
        decisions = [client.decide([1], event_id=n, unit_id=n, **options) for n in range(20)]
        client.reward(0, 1, action="a")
        with pytest.raises(Exception, match="names 1 for 2 slots"):
            client.decide([1], baseline_action="a", slots=2)
    assert sum(chosen.slate == ("c", "a") for chosen in decisions) >= 18
    held = [line for line in logged(rig, "decisions") if line.get("holdout")]
    assert held and all(
        line["slate"] == [{"action": name, "action_prob": 1} for name in "ca"] for line in held
    )
    assert logged(rig, "rewards")[0]["action"] == "a"
    away = Client(f"http://127.0.0.1:{free_port()}").decide([1], **options)
    assert (away.fallback, away.action, away.slate) == (True, "c", ("c", "a"))


def test_a_batch_has_a_row_for_each_place(rig):
    (contexts := rig.folder / "in.csv").write_text("event_id,slots\nx,7\ny,8\n")
    files = (rig.store.locate(str(path)) for path in (contexts, rig.folder / "out.csv"))
    decide_table(rig.store, *files, slots=2)
    rows = list(csv.DictReader((rig.folder / "out.csv").read_text().splitlines()))
    lines = logged(rig, "decisions")
    assert [(row["event_id"], row["slot"], row["action"]) for row in rows] == [
        (line["event_id"], str(slot), place["action"])
        for line in lines
        for slot, place in enumerate(line["slate"], 1)
    ]
    assert len(rows) == 4 and lines[0]["observation"] == {"slots": 7}


@pytest.mark.parametrize(("combine", "earned"), [("first", 5), ("last", 2), ("mean", 3.5)])
@pytest.mark.slow
def test_both_joins_credit_each_reward_to_its_item(engine, combine, earned):
    engine.configure(rewards={"combine": combine, "default": -1})
    wrong = {
        "outside": [SLATE[0], {"action": "z", "action_prob": 0.5}],
        "not first": SLATE[::-1],
        "impossible": [SLATE[0], {"action": "b", "action_prob": 0}],
        "nameless": [SLATE[0], {"action_prob": 0.5}],
    }
    engine.log(
        "decisions",
        [
            *(decision(name, slate=SLATE) for name in ("paid", "unpaid", "twice")),
            decision("twice", slate=[SLATE[0], {"action": "c", "action_prob": 0.5}]),
            *(decision("own", slate=["a", "b"], catalogue_version=version) for version in "xy"),
            decision("order", slate=SLATE),
            *(reward("order", 3, action=name, reward_id=7) for name in "ab"),
            *(decision(name, slate=slate) for name, slate in wrong.items()),
            reward("paid", 2, 20, action="b"),
        ],
    )
    strays = reward("paid", 9, 1), reward("paid", 9, 2, action="c")
    engine.log("rewards", [reward("paid", 5, 10, action="b"), *strays, reward("own", 4, action="c")])
    counts = both_joins(engine).counts
    fates = "rewards_used", "rewards_unplaced", "malformed", "decisions_conflicting"
    assert [counts[fate] for fate in fates] == [4, 3, 4, 2]
    rows = {row["event_id"]: row for row in pq.read_table(engine.folder / "duckdb/rows.parquet").to_pylist()}
    assert {name: (row["slate_rewards"], row["reward"], row["rewards"]) for name, row in rows.items()} == {
        "paid": ([-1, earned], earned - 1, 2),
        "unpaid": ([-1, -1], -2, 0),
        "order": ([3, 3], 6, 2),
        "own": (None, -1, 0),
    }


def test_rewards_that_name_no_item_raise_an_alarm(rig):
    rig.log("decisions", [decision(n, slate=SLATE) for n in range(100)])
    rig.log("rewards", [reward(n) for n in range(60)])
    rig.join(ignore_checks=["unplaced"])
    rig.clock.time = hours(1).end
    [finding] = [finding for finding in check_condition(rig.store).findings if "reward" in finding.kind]
    assert finding.level == "alarm" and "60 of 60 rewards" in finding.sentence


@pytest.mark.parametrize("attention", [(1, 0.5, 0.25), (1, 1, 1), (1, 1.2, 0.6)])
@pytest.mark.parametrize("order_is_logged", [True, False])
def test_the_effect_of_position_is_told_from_the_worth_of_items(attention, order_is_logged):
    random, rows, worth = np.random.default_rng(0), 40_000, 0.8 * 0.5 ** np.arange(6)
    filled = slates.fill(
        [softmax_of(worth**3)], np.ones(1), SlateRules(np.ones((rows, 6), bool)), random.random((rows, 4))
    )
    clicks = (random.random((rows, 3)) < worth[filled.columns] * attention).astype(float)
    orders = np.column_stack([filled.orders, np.zeros(rows)]) * (1 if order_is_logged else np.nan)
    where = np.arange(rows).repeat(3), np.tile(np.arange(3), rows)
    places = Places(*where, [], filled.probabilities.ravel(), orders.ravel(), clicks.ravel())
    assert position_effects(places, places.reward) == pytest.approx(attention, rel=0.08)
    assert clicks[:, 2].mean() / clicks[:, 0].mean() < 0.4 * attention[2]  # what plain means would say


def test_training_and_the_report_say_what_each_place_earns(rig):
    shop(stock(rig, split=1), 0, 1000, lambda _likes, _item, place: (0.9, 0.45)[place], slots=2)
    rig.log(
        "decisions", [decision("refund", actions=["a", "b"], slate=SLATE), reward("refund", -1, action="a")]
    )
    (filled, first), (_, second) = rig.join().join.profile.places
    assert (filled, first / filled, second / filled) == pytest.approx((1001, 0.9, 0.45), abs=0.04)
    model = train.run(rig.store, TrainOptions())
    reading = rig.store.outputs.get(model.id).result["readings"][-1]
    assert int(re.search(r"(\d+)% in place 2", reading)[1]) == pytest.approx(50, abs=5)
    worth = load_model(rig.store.outputs, model.id).rewards(
        Contexts([{"likes": "red"}], [tuple(ITEMS)], [None])
    )
    assert worth.mean() == pytest.approx(0.9, abs=0.06)
    assert f"<td>2</td><td>1,001</td><td>{second / filled:.3g}</td>" in page.render(rig.store, "plotly.js")


@pytest.mark.parametrize("learner", ["default", "vw"])
def test_slates_are_learned(rig, learner):
    shop(stock(rig, learner=learner), 0, 500, slots=3)
    learn(rig.store, hours(0))
    lines = shop(rig, 1, 100, slots=3)
    suited = [
        ITEMS[place["action"]] == line["observation"]["likes"] for line in lines for place in line["slate"]
    ]
    assert np.mean(suited) > 0.8
    assert not rig.join(hours(1)).join.held_back


@pytest.mark.parametrize("better", [True, False])
@pytest.mark.slow
def test_a_candidate_is_judged_by_its_canary_alone(rig, better):
    def other_colours(*shown):
        return 1 - by_colour(*shown)

    shop(stock(rig, gate={"refits": "prove", "canary": [0.05, 0.5]}, train={"max_windows": 1}), 0, slots=2)
    learn(rig.store, hours(0))
    first = rig.state.serving.live
    shop(rig, 1, 1500, lambda *shown: 0.3 + 0.7 * other_colours(*shown), slots=2)
    verdict, sentence = learn(rig.store, hours(1))
    assert verdict == "not_enough_evidence" and "slates can only be proved on live traffic" in sentence
    canary = rig.state.serving.canary.model_id
    paid = other_colours if better else by_colour
    shop(rig, 2, 1000, lambda *shown: 0.3 + 0.6 * paid(*shown), slots=2)
    sentence = learn(rig.store, hours(2))[1]
    assert rig.state.serving.live == (canary if better else first), sentence
    assert better or (sentence.startswith("End the canary") and ": it trails." in sentence)


def test_an_imported_slate_is_spelled_as_its_menu_and_needs_its_rewards_placed(rig):
    def row(total, **first):
        slate = [{"action": 1.0, "action_prob": 0.5, **first}, {"action": 2.0, "action_prob": 0.5}]
        return json.dumps({"action": 1, "action_prob": 0.5, "reward": total, "x": 1, "slate": slate}) + "\n"

    with pytest.raises(DataError, match="line 2: the slate has a reward, but none of its items has"):
        bring(rig.configure(actions=3, split=1), row(0) + row(1))
    assert bring(rig, row(0) + row(1, reward=1))[0].reward_sum == 1
    assert train.run(rig.store, TrainOptions()).rows == 2


def test_a_reward_whose_action_is_no_name_is_refused():
    with pytest.raises(ValueError, match="action"):
        RewardRequest(event_id=1, reward=1, action={"type": "click"})
