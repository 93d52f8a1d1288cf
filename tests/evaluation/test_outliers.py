"""A lone absurd reward neither sways a model nor stalls the gate. Large rewards that recur count in full."""

import json
from pathlib import Path

import numpy as np
import pytest

from banditflow.evaluation.outliers import usual_range, winsorize
from banditflow.steps import deploy, train_plan
from banditflow.steps.options import TrainOptions
from tests.histories import fit, history, imported, judged, logged, notes, share_right
from tests.rig import by_sign, decision, hours, learn, reward, run_cycle
from tests.steps.fields import messages_in

REAL = {
    "clicks": lambda draws, rows: 1.0 * (draws.random(rows) < 0.002),
    "clicks, and a cost for each miss": lambda draws, rows: np.where(draws.random(rows) < 0.002, 1, -0.001),
    "revenue": lambda draws, rows: (draws.random(rows) < 0.05) * draws.lognormal(3, 1.5, rows),
    "refunds": lambda draws, rows: np.where(draws.random(rows) < 0.005, -10, draws.random(rows) < 0.8),
    "costs": lambda draws, rows: -draws.exponential(5, rows),
    "gains and losses": lambda draws, rows: draws.standard_t(3, rows),
}


def spoiled(rows, rewards):
    return [row | {"reward": rewards.get(n, row["reward"])} for n, row in enumerate(rows)]


def as_first_released(rig, model):
    """As a release left it that tamed nothing."""
    path = Path(rig.store.root.path, "models", model.id, "manifest.json")
    manifest = json.loads(path.read_text())
    result = {name: manifest["result"][name] for name in ("rows", "reward_range")}
    path.write_text(json.dumps(manifest | {"result": result}))


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("rows", [30, 300, 5000])
def test_real_tails_are_left_alone(name, rows):
    draws = np.random.default_rng(rows)
    samples = (REAL[name](draws, rows) for _ in range(200))
    assert sum(usual_range(rewards) != (rewards.min(), rewards.max()) for rewards in samples) <= 1


@pytest.mark.parametrize("large", [[100] * 3, [1e5, 1e5], [-7e4, -9e3], [-1e9, -1e9, 1e6]])
def test_large_rewards_that_recur_are_real(large):
    rewards = np.append(np.repeat([0.0, 1], [2000, 1000]), large)
    assert usual_range(rewards) == (rewards.min(), rewards.max())
    assert usual_range(np.append(rewards, 1e15)) == (rewards.min(), rewards.max())


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("outliers", [[1e7], [-1e7], [1e300, -1e12, 1e8], [1e9, -1e9]])
def test_outliers_count_as_the_nearest_usual_reward(name, outliers):
    usual = REAL[name](np.random.default_rng(0), 5000)
    rewards = np.append(usual, outliers)
    clip = winsorize(rewards, usual_range(rewards))
    assert (clip.low, clip.high) == (usual.min(), usual.max())
    assert [(message.code, message.values["count"]) for message in clip.messages] == [
        ("outliers", len(outliers))
    ]


def taught_range(rig, model):
    return rig.store.outputs.get(model.id).result["taught_range"]


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.parametrize("size", [-5e4, 5e4])
@pytest.mark.slow
def test_a_large_reward_counts_in_full_once_it_has_recurred_if_only_in_test_rows(rig, learner, size):
    logged(rig.configure(learner=learner), 0, spoiled(history(0, 200), {0: size}))
    assert taught_range(rig, fit(rig)) == [0, 1]
    logged(rig, 1, spoiled(history(1, 200), {4: size / 3}))
    model = fit(rig)
    assert size in taught_range(rig, model)
    assert learner != "vw" or model.parent is None
    logged(rig, 2, history(2, 100))
    assert fit(rig).parent == model.id


@pytest.mark.slow
def test_a_loss_that_recurs_beyond_the_rows_of_one_training_counts_in_training_and_in_the_gate(rig):
    rig.configure(train={"max_windows": 1})
    logged(rig, 0, spoiled(history(0, 100), {0: -3000}))
    rows = history(1)
    right = next(n for n in range(4, 600, 5) if rows[n]["reward"])
    logged(rig, 1, spoiled(rows, {right: -4000}))
    fit(rig)
    comparison = judged(rig, against_logs=True)[1]["comparison"]
    assert comparison["verdict"] != "promote" and comparison["difference"] < 0
    logged(rig, 2, spoiled(history(2, 100), {0: -5000}))
    assert taught_range(rig, fit(rig)) == [-5000, 1]


def test_a_corrupt_reward_that_is_both_logged_and_imported_has_not_recurred(rig):
    logged(rig, 0, rows := spoiled(history(0, 100), {0: 1e6}))
    imported(rig, rows)
    assert train_plan.plan(rig.store, TrainOptions()).usual == (0, 1)


def test_an_excluded_reward_does_not_make_another_recur(rig):
    logged(rig, 0, spoiled(history(0, 100), {0: 1e6}))
    logged(rig, 1, spoiled(history(1, 100), {0: 1e6}))
    assert train_plan.plan(rig.store, TrainOptions()).usual is None
    deploy.exclude(rig.store, hours(0, 1 / 3600), "a test order")
    assert train_plan.plan(rig.store, TrainOptions()).usual == (0, 1)


def test_a_corrupt_reward_that_a_units_decisions_share_has_not_recurred(rig):
    rig.configure(rewards={"match": "unit_id", "credit": "equal"})
    rig.log("decisions", [decision(n, n, unit_id=f"u{n // 2}") for n in range(200)])
    amounts = [1e7, *range(10, 60)]
    orders = [reward(None, amount, 300, unit_id=f"u{n}") for n, amount in enumerate(amounts)]
    rig.log("rewards", [{key: value for key, value in order.items() if value} for order in orders])
    assert rig.join().join.reward_range == (0, 5e6)
    assert train_plan.plan(rig.store, TrainOptions()).usual == (0, 29.5)


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.parametrize("cap", [None, 1, 1e4])
def test_outliers_in_training_and_evidence_change_nothing_but_are_said(rig, learner, cap, caplog):
    rig.configure(learner=learner, rewards={"cap": cap})
    join = logged(rig, 0, spoiled(history(0), {0: -1e6, 1: 1e6, 4: -1e9}))
    model = fit(rig)
    assert join.reward_range == (-1e9, 1e6)
    assert share_right(rig, model) > 0.9
    assert "-1,000,000" in notes(rig, model) and "-1,000,000" in caplog.text
    evaluation, _ = judged(rig, against_logs=True)
    assert evaluation.verdict == "promote"
    outliers = messages_in(evaluation)["outliers"]
    assert (outliers["count"], outliers["furthest"]) == (1, -1e9)


def test_an_imported_outlier_is_tamed_unless_outliers_are_kept(rig):
    imported(rig, spoiled(history(-5, 50), {0: -1e6}))
    logged(rig, 0, history(0))
    assert share_right(rig, fit(rig)) > 0.9
    with_outliers = fit(rig.configure(rewards={"outliers": "keep"}))
    assert (with_outliers.parent, notes(rig, with_outliers)) == (None, "")
    assert share_right(rig, with_outliers) < 0.8


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.parametrize("first_release", [True, False])
@pytest.mark.slow
def test_a_model_that_was_swayed_is_rebuilt_and_replaced(rig, learner, first_release):
    rig.configure(learner=learner)
    rows = [row | {"reward": 0} for row in history(0, 100)]  # nothing tells yet what is usual
    logged(rig, 0, spoiled(rows, {0: 1e6}))
    swayed = fit(rig)
    deploy.force(rig.store, swayed.id, "", "test")
    if first_release:
        as_first_released(rig, swayed)
    logged(rig, 1, history(1, 1500))
    model = fit(rig)
    assert share_right(rig, model) > 0.9
    assert learner != "vw" or (model.parent is None and "1,000,000" in model.rebuilt_because)
    evaluation, _ = judged(rig)
    assert evaluation.verdict == "promote"
    logged(rig, 2, history(2, 100))
    assert fit(rig).parent == model.id


def test_a_parent_of_the_first_release_is_continued_if_its_jackpots_are_real(rig):
    logged(rig.configure(learner="vw"), 0, spoiled(history(0), dict.fromkeys(range(0, 60, 5), 100)))
    as_first_released(rig, model := fit(rig))
    for hour in (1, 2):
        logged(rig, hour, spoiled(history(hour, 100), {0: 100} if hour == 2 else {}))
        parent, model = model, fit(rig)
        assert (model.parent, notes(rig, model)) == (parent.id, "")


def test_the_rewards_of_an_excluded_window_do_not_stall_the_gate(rig):
    logged(rig, 0, [row | {"reward": 1e6 * (row["action"] == "a")} for row in history(0, 100)])
    deploy.force(rig.store, fit(rig).id, "", "test")
    deploy.exclude(rig.store, hours(0), "paid in the wrong unit")
    logged(rig, 1, history(1, 1500))
    fit(rig)
    assert judged(rig)[0].verdict == "promote"


@pytest.mark.slow
def test_an_outlier_does_not_end_a_good_canary(rig):
    rig.configure(split=1, learner={"floor": 1}, gate={"refits": "prove"}).cycle(0)
    rig.configure(learner={}).cycle(1)
    canary, outliers = rig.state.serving.canary.model_id, [-1e6]
    rig.serve(
        2, events=600, pay=lambda *taken: outliers.pop() if outliers and by_sign(*taken) else by_sign(*taken)
    )
    assert "1 reward far beyond all others" in learn(rig.store, hours(2))[1]
    assert rig.state.serving.live == canary


def test_an_outlier_does_not_pick_the_winner_of_trials(rig):
    rig.configure(trials={"candidates": [{"name": "aimless", "learner": {"floor": 1}}, "default"]})
    rows = [row | {"sample_prob": 0.85 if n % 5 == 4 else 0.1} for n, row in enumerate(history(0))]
    missed = next(n for n in range(4, 600, 5) if not rows[n]["reward"])
    logged(rig, 0, spoiled(rows, {missed: 1e6}))
    _, choice = run_cycle(rig.store)
    assert choice.sentence.startswith("default is the best") and "1,000,000" in choice.sentence
