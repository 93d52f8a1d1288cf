from dataclasses import replace

import numpy as np
import pytest

from banditflow.evaluation.estimators import Logged
from banditflow.evaluation.gate import compare
from benchmarks import candidates
from benchmarks.gate import HARM, creep, decided_after, first_looks, promoted
from benchmarks.gate_trials import CLICKS, DENSE, HEAVY, Log

REPEATS = 100


@pytest.mark.parametrize("name", HARM)
def test_a_clearly_worse_candidate_is_hardly_ever_promoted(name):
    assert max(promoted(HARM[name], -0.06, rows, REPEATS)[0] for rows in (200, 20_000)) <= 0.02


def test_an_optimistic_reward_model_fools_the_point_estimate_but_not_the_gate():
    gate, point_estimate = promoted(HEAVY, -0.02, 200, 3 * REPEATS)
    assert gate <= 0.07
    assert point_estimate > 0.9


@pytest.mark.parametrize(
    ("name", "rows"),
    [("dense", 200), ("dense, 50 actions", 200), ("rewards of 1 or 5", 200), ("clicks", 20_000)],
)
def test_a_better_candidate_is_found(name, rows):
    assert promoted(HARM[name], 0.05, rows, REPEATS)[0] >= 0.9


def test_an_equal_candidate_is_seldom_rejected_and_a_worse_one_is():
    assert first_looks(CLICKS, 0, 20_000, "reject", 5 * REPEATS) <= 0.04
    assert first_looks(DENSE, -0.06, 2000, "reject", REPEATS) >= 0.9


@pytest.mark.parametrize(("gain", "bar"), [(-0.02, 0.07), (-0.06, 0.02)])
@pytest.mark.parametrize("name", candidates.SCENARIOS)
def test_the_best_of_twenty_worse_candidates_stays_within_the_bars_for_one(name, gain, bar):
    assert candidates.promoted(candidates.SCENARIOS[name], gain, 2000, 2 * REPEATS).chosen_apart <= bar


def test_small_losses_share_one_margin():
    assert 0 < np.mean([creep(200_000, seed)[0] for seed in range(5)]) <= 0.02


def test_the_advised_events_are_about_enough():
    third, triple = (decided_after(CLICKS, 0.05, 20_000, times, REPEATS) for times in (1 / 3, 3))
    assert third < 0.6 < 0.8 < triple


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("rows", [200, 20_000])
def test_one_lucky_row_at_probability_0_001_cannot_promote(rows, whole):
    served, live, candidate = (np.tile([1 - p, p], (rows, 1)) for p in (0.001, 0.01, 0.999))
    chosen = (np.arange(rows) == 0).astype(int)
    reward = (np.arange(rows) % 50 == 0).astype(float)
    probability, predicted = served[np.arange(rows), chosen], np.full((rows, 2), 0.02)
    assert (candidate[0, 1] / probability[0]) / rows > reward.mean()  # the plain estimate is fooled
    logged = Logged(chosen, probability, reward, predicted, served if whole else None)
    assert compare(logged, candidate, live, reward_range=(0, 1), allowance=0.02).verdict != "promote"


@pytest.mark.parametrize("whole", [True, False])
def test_counted_rows_are_judged_as_if_repeated(whole):
    trial = replace(DENSE, logger="older").trial(0.02)
    log = trial.truth.draw(trial.logger, 500, np.random.default_rng(0))
    rows = np.repeat(np.arange(len(log.counts)), log.counts.astype(int))
    repeated = Log(log.context[rows], log.action[rows], log.reward[rows], log.served[rows], np.ones(500))
    one, other = (
        each.compare(trial.candidate, trial.live, trial.predicted, whole=whole) for each in (log, repeated)
    )
    assert one.model_dump() == pytest.approx(other.model_dump())


def test_a_log_that_agrees_with_the_live_policy_counts_as_its_own():
    trial = DENSE.trial(0.05)
    log = trial.truth.draw(trial.live, 500, np.random.default_rng(0))
    policies = trial.candidate, trial.live, trial.predicted
    assert log.compare(*policies, whole=False) == log.compare(*policies, whole=True)
