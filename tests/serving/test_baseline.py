"""Starting from the application's own rule, the holdout and its lift, and the reward cap."""

import numpy as np
import pytest

from banditflow import Simulation
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RequestError
from banditflow.steps import deploy, train
from banditflow.steps.options import TrainOptions
from banditflow.store.store import Store
from benchmarks.safe_start import EXPLORE, run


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
    assert ExperimentSummary(rig.store).as_json()["live_model_id"] == "baseline"


@pytest.mark.parametrize(("rule", "message"), [(None, "baseline_action is missing"), ("z", "is 'z'")])
def test_a_request_must_say_what_the_rule_would_do(rig, rule, message):
    with pytest.raises(RequestError, match=message):
        ask(rig.configure(baseline=True), 1, baseline_action=rule)


def test_a_unit_of_the_holdout_always_gets_the_rule_and_stays_when_the_holdout_grows(rig):
    rig.cycle(0)
    lines = ask(rig.configure(baseline={"holdout": 0.1}), 3000, baseline_action="c")
    held = {line["unit_id"] for line in lines if line.get("holdout")}
    assert 70 < len(held) < 130
    assert {(line["action"], line["action_prob"]) for line in lines if line["unit_id"] in held} == {("c", 1)}
    more = ask(rig.configure(baseline={"holdout": 0.2}), 1000, baseline_action="c")
    assert held < {line["unit_id"] for line in more if line.get("holdout")}


@pytest.mark.slow
def test_an_experiment_overtakes_its_rule_reports_the_lift_and_can_go_back(rig):
    with Simulation(rig.configure(baseline={"explore": EXPLORE, "holdout": 0.1}).config) as loop:
        outcome, store = run(loop, seed=0, windows=6, events=1500), Store(loop.experiment, lambda: loop.now)
        assert min(outcome.margins) >= 0
        assert outcome.rewards[-1] > outcome.rule + 0.05
        assert outcome.lift["low"] < outcome.true_lift < outcome.lift["high"]
        assert next(iter(store.ledger.state().evaluations.values())).basis == "baseline"

        everything, lift = train.run(store, TrainOptions(split=1)), outcome.lift
        assert everything.rows == lift["others"]["decisions"] == 9000 - lift["holdout"]["decisions"]
        assert deploy.rollback(store, "baseline", "", "me").serving.live == "baseline"
