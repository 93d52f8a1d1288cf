import numpy as np
import pytest

from banditflow.evaluation.variance import variance_of_mean
from banditflow.evaluation.window_variance import _between
from banditflow.steps import evaluate, train
from banditflow.steps.options import TrainOptions
from banditflow.store.rows import sample_prob
from benchmarks import gate_variation
from benchmarks.gate_trials import CLICKS
from tests.rig import Rig, decision, hours, reward


@pytest.mark.parametrize("seed", range(5))
def test_copies_of_a_units_row_are_no_further_evidence(seed):
    terms, units = np.random.default_rng(seed).normal(size=200), np.arange(200.0)
    alone = variance_of_mean(terms, np.ones(200), np.full(200, np.nan))
    assert alone == pytest.approx(terms.var(ddof=1) / 200)
    assert variance_of_mean(terms.repeat(9), np.ones(1800), units.repeat(9)) == pytest.approx(alone, rel=0.01)


def test_a_drift_is_no_variation_but_a_swing_is():
    assert _between(np.array([0.0] * 6 + [1]), np.full(7, 1e4), np.zeros(7)) == 0
    assert _between(np.array([0.0, 1] * 3), np.full(6, 1e4), np.zeros(6)) == pytest.approx(
        0.3 * 1.8, rel=0.01
    )


def test_the_lead_of_a_model_on_windows_that_it_learned_is_no_variation():
    gains, weights = np.array([0, 0, 0, 0.1, 0.1, 0, 0]), np.full(7, 1e4)
    assert (
        _between(gains, weights, np.array([2, 2, 2, 1, 1, 0, 0])) == 0 < _between(gains, weights, np.zeros(7))
    )


@pytest.mark.parametrize(("by_user", "by_window"), [(0.25, 0), (0, 0.1)])
@pytest.mark.slow
def test_rows_that_go_together_seldom_promote_a_worse_candidate(by_user, by_window, monkeypatch):
    monkeypatch.setattr(gate_variation, "REPEATS", 100)
    by_gate, independent = gate_variation.promoted(-0.02, by_user, by_window, 2000)
    assert by_gate <= 0.12 < 0.2 < independent


@pytest.mark.slow
def test_a_thin_canary_that_is_ahead_goes_on(monkeypatch):
    monkeypatch.setattr(gate_variation, "REPEATS", 30)
    by_gate, expiring = gate_variation.thin(CLICKS, 0.2)
    assert expiring < 0.7 <= by_gate


def test_the_evaluation_clusters_by_the_logged_unit(tmp_path):
    widths = []
    for users in (1000, 10):
        rig, people = Rig(tmp_path / str(users), actions=["a", "b"]), range(1000)
        lines = [decision(n, action="ab"[n // 10 % 2], unit_id=n % users) for n in people]
        rig.log("decisions", [line | {"sample_prob": sample_prob(str(line["event_id"]))} for line in lines])
        rig.log("rewards", [reward(n, int((n // 10 % 2 == 0) == (n % 10 < 7))) for n in people])
        rig.join(hours(0))
        evaluation = evaluate.run(rig.store, train.run(rig.store, TrainOptions()).id)
        comparison = rig.store.outputs.get(evaluation.id).result["candidate"]["comparison"]
        widths.append(comparison["high"] - comparison["low"])
    assert widths[1] > 2 * widths[0]
