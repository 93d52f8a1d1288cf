"""Starting from the application's own rule, the holdout and its lift, and the reward cap."""

import numpy as np
import pytest

from banditflow.errors import ConfigError
from banditflow.evaluation.lift import Group, lift_over
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RequestError
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.orders import TrainOrder
from banditflow.steps.status import status
from benchmarks.safe_start import EXPLORE, run
from tests.rig import banditflow, decision, hours, reward


def ask(rig, count, **fields):
    decider = Decider(rig.store)
    decider.refresh()
    requests = [
        DecisionRequest(observation=[1], unit_id=n % 1000, event_id=n, **fields) for n in range(count)
    ]
    return decider.decide(requests)


def test_the_rule_is_served_from_the_start_with_a_share_of_exploration(rig):
    lines = ask(rig.configure(baseline={"explore": 0.06}), 2000, baseline_action="b")
    assert {(line["model_id"], *line["action_probs"]) for line in lines} == {("baseline", 0.02, 0.96, 0.02)}
    assert np.mean([line["action"] == "b" for line in lines]) == pytest.approx(0.96, abs=0.015)
    assert status(rig.store)["live_model_id"] == "baseline"


@pytest.mark.parametrize(("given", "message"), [(None, "baseline_action is missing"), ("z", "is 'z'")])
def test_a_request_must_say_what_the_rule_would_do(rig, given, message):
    with pytest.raises(RequestError, match=message):
        ask(rig.configure(baseline=True), 1, baseline_action=given)


def test_a_held_out_unit_always_gets_the_rule_and_stays_when_the_holdout_grows(rig):
    rig.cycle(0)
    lines = ask(rig.configure(baseline={"holdout": 0.1}), 3000, baseline_action="c")
    held = {line["unit_id"] for line in lines if line.get("holdout")}
    assert 70 < len(held) < 130
    assert {(line["action"], line["action_prob"]) for line in lines if line["unit_id"] in held} == {("c", 1)}
    more = ask(rig.configure(baseline={"holdout": 0.2}), 1000, baseline_action="c")
    assert held < {line["unit_id"] for line in more if line.get("holdout")}


@pytest.mark.slow
def test_an_experiment_overtakes_its_rule_reports_the_lift_and_can_go_back(rig):
    store = rig.configure(baseline={"explore": EXPLORE, "holdout": 0.1}).store
    outcome = run(store, rig.clock, seed=0, windows=6, events=1500)
    assert min(outcome.margins) >= 0
    assert outcome.rewards[-1] > outcome.rule + 0.05
    assert outcome.lift["low"] < outcome.true_lift < outcome.lift["high"]
    first = next(iter(rig.state.evaluations.values()))
    assert "against the baseline rule" in first.sentence

    everything = train.run(store, TrainOrder(split=1))
    assert (
        everything.rows == outcome.lift["others"]["decisions"] == 9000 - outcome.lift["holdout"]["decisions"]
    )
    assert banditflow("status", rig.config)["lift"]["sentence"].startswith("Lift over the holdout: ")
    assert deploy.rollback(store, "baseline", "", "me").sentence.endswith("serves the baseline rule.")
    assert ask(rig, 1, baseline_action="a")[0]["model_id"] == "baseline"


def test_the_rule_is_what_a_first_model_rolls_back_to(rig):
    rig.serve(0)
    rig.join()
    with pytest.raises(ConfigError, match="no rule"):
        deploy.rollback(rig.store, "baseline", "", "early")
    model = train.run(rig.configure(baseline=True).store, TrainOrder())
    # These rows do not say what the rule would have done, so they cannot show that a model beats it.
    assert evaluate.run(rig.store).verdict == "not_enough_evidence"
    assert deploy.force(rig.store, model.id, "", "me").serving.live == model.id
    assert deploy.rollback(rig.store, None, "", "me").serving.live == "baseline"


def test_the_interval_counts_units_and_not_their_decisions():
    random = np.random.default_rng(0)

    def group(units, gain):
        visits = random.geometric(0.05, units)
        return Group(random.binomial(visits, 0.8 * random.beta(1, 2, units) + gain), visits.astype(float))

    intervals = [lift_over(group(100, 0), group(900, 0.1)) for _ in range(1000)]
    assert 0.92 < np.mean([each.low < 0.1 < each.high for each in intervals]) < 0.98
    assert lift_over(Group(np.zeros(500), np.ones(500)), group(900, 0)) is None


def test_a_cap_keeps_one_huge_reward_from_steering_but_not_from_reports(rig):
    actions = ["a", "b", "c"] * 200
    rig.log(
        "decisions",
        [decision(n, action=a, action_prob=1 / 3, sample_prob=n / 600) for n, a in enumerate(actions)],
    )
    paid = {n: int(action == "a") for n, action in enumerate(actions)} | {1: 1e6, 598: 1e6}
    rig.log("rewards", [reward(n, value) for n, value in paid.items()])
    assert rig.configure(rewards={"cap": 1}).join(hours(0)).join.reward_sum == 2e6 + 200
    capped = train.run(rig.store, TrainOrder())
    evaluation = evaluate.run(rig.store)
    judged = rig.store.outputs.get(evaluation.id).result["candidate"]
    assert capped.reward_range == (0, 1)
    assert judged["comparison"]["difference"] > 1
    assert judged["rival_estimates"]["ips"]["value"] > 1000
    uncapped = train.run(rig.configure(rewards={}).store, TrainOrder())
    assert (uncapped.parent, uncapped.reward_range) == (None, (0, 1e6))
