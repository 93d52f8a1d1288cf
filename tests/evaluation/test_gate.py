from dataclasses import replace

import numpy as np
import pytest

from banditflow.evaluation.estimators import Logged, estimate, estimate_within
from banditflow.evaluation.gate import compare_blocks
from banditflow.evaluation.rulings import describe
from banditflow.evaluation.scores import Block
from benchmarks import candidates
from benchmarks.gate import HARM, creep, decided_after, first_looks, promoted
from benchmarks.gate_trials import CLICKS, DENSE, HEAVY, Log, Truth

REPEATS = 100


def compare(logged, candidate, live, **rules):
    return compare_blocks([Block(logged, candidate, live, np.ones(len(logged)))], **rules)


@pytest.mark.parametrize("name", HARM)
@pytest.mark.slow
def test_a_clearly_worse_candidate_is_hardly_ever_promoted(name):
    assert max(promoted(HARM[name], -0.06, rows, REPEATS)[0] for rows in (200, 20_000)) <= 0.02


@pytest.mark.slow
def test_an_optimistic_reward_model_fools_the_point_estimate_but_not_the_gate():
    gate, point_estimate = promoted(HEAVY, -0.02, 200, 3 * REPEATS)
    assert gate <= 0.07
    assert point_estimate > 0.9


@pytest.mark.parametrize(
    ("name", "rows"),
    [("dense", 200), ("dense, 50 actions", 200), ("rewards of 1 or 5", 200), ("clicks", 20_000)],
)
@pytest.mark.slow
def test_a_better_candidate_is_found(name, rows):
    assert promoted(HARM[name], 0.05, rows, REPEATS)[0] >= 0.9


@pytest.mark.slow
def test_an_equal_candidate_is_seldom_rejected_and_a_worse_one_is():
    assert first_looks(CLICKS, 0, 20_000, "reject", 5 * REPEATS) <= 0.04
    assert first_looks(DENSE, -0.06, 2000, "reject", REPEATS) >= 0.9


@pytest.mark.parametrize(("gain", "bar"), [(-0.02, 0.07), (-0.06, 0.02)])
@pytest.mark.parametrize("name", candidates.SCENARIOS)
@pytest.mark.slow
def test_the_best_of_twenty_worse_candidates_stays_within_the_bars_for_one(name, gain, bar):
    assert candidates.promoted(candidates.SCENARIOS[name], gain, 2000, 2 * REPEATS).chosen_apart <= bar


@pytest.mark.slow
def test_small_losses_share_one_margin():
    assert 0 < np.mean([creep(200_000, seed)[0] for seed in range(5)]) <= 0.02


@pytest.mark.slow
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
    repeated = Log(
        log.context[rows],
        log.action[rows],
        log.reward[rows],
        log.served[rows],
        np.ones(500),
        log.units[rows],
        log.windows[rows],
    )
    one, other = (
        sample.compare(trial.candidate, trial.live, trial.predicted, whole=whole)
        for sample in (log, repeated)
    )
    assert one.model_dump() == pytest.approx(other.model_dump())


def test_a_log_that_agrees_with_the_live_policy_counts_as_its_own():
    trial = DENSE.trial(0.05)
    log = trial.truth.draw(trial.live, 500, np.random.default_rng(0))
    policies = trial.candidate, trial.live, trial.predicted
    assert log.compare(*policies, whole=False) == log.compare(*policies, whole=True)


def many_actions(seed, logger, pays, rows=4000):
    """A log without contexts, and a reward model that knows nothing."""
    draws = np.random.default_rng(seed)
    chosen = draws.choice(len(pays), rows, p=logger)
    reward = 1.0 * (draws.random(rows) < pays[chosen])
    return Logged(chosen, logger[chosen], reward, np.full((rows, len(pays)), logger @ pays))


def greedy(action, rows=4000, actions=100):
    return np.tile(0.99 * np.eye(actions)[action] + 0.01 / actions, (rows, 1))


PAYS = np.append(0.5, np.full(99, 0.1))
LOGGERS = {"uniform": np.full(100, 0.01), "uneven": np.resize([0.015, 0.005], 100)}


@pytest.mark.parametrize("logger", LOGGERS)
@pytest.mark.parametrize("rival", ["uniform", "greedy", "the logger"])
def test_a_far_better_model_is_reported_as_better_and_a_far_worse_as_worse(logger, rival):
    other = {"uniform": np.full((4000, 100), 0.01), "greedy": greedy(2), "the logger": greedy(0) * np.nan}[
        rival
    ]
    gains, losses = [], []
    for seed in range(5):
        logged = many_actions(seed, LOGGERS[logger], PAYS)
        gains.append(compare(logged, greedy(0), other, reward_range=(0, 1), allowance=0.02))
        if rival != "the logger":
            losses.append(compare(logged, other, greedy(0), reward_range=(0, 1), allowance=0.02))
    assert all(result.difference > 1 and result.low < 3.7 < result.high for result in gains)
    assert all(-1 <= result.low < -0.78 < result.high and result.difference < -0.5 for result in losses)
    assert sum(result.guessed for result in gains + losses) <= 3


def test_an_estimate_that_too_few_rows_bear_out_is_not_given():
    logged = many_actions(0, LOGGERS["uniform"], PAYS / 20, rows=500)
    comparison = compare(
        logged, greedy(0, 500), np.full((500, 100), 0.01), reward_range=(0, 1), allowance=0.02
    )
    assert not comparison.trails
    assert (describe(comparison, None).code, comparison.low) == (
        "comparison_without_estimate",
        -1,
    ) and comparison.high > 0


def test_a_model_that_is_worse_than_a_logger_with_favourites_does_not_pass():
    """Spread evenly, what one probability leaves over would make this logger look uniform."""
    logger, pays = np.repeat([0.19, 0.01], 5), np.repeat([0.8, 0.1], 5)
    logged = replace(many_actions(0, logger, pays), predicted=np.tile(pays, (4000, 1)))
    worse = np.tile(np.repeat([0.16, 0.04], 5), (4000, 1))
    comparison = compare(logged, worse, worse * np.nan, reward_range=(0, 1), allowance=0.02)
    assert comparison.verdict != "promote"
    assert comparison.difference == pytest.approx(worse[0] @ pays / (logger @ pays) - 1, abs=0.03)


@pytest.mark.parametrize("rewards", [(0, 1), (0, 500), (1, 5), (-5, -1), (-1, 1)])
def test_intervals_lie_within_what_rewards_allow(rewards):
    draws = np.random.default_rng(0)
    for rows in np.repeat([1, 5, 50, 500], 25):
        served, candidate, live = 0.001 + 0.996 * draws.dirichlet([0.3] * 4, (3, rows))
        chosen = (draws.random((rows, 1)) > served.cumsum(axis=1)).sum(axis=1)
        reward = np.where(draws.random(rows) < draws.random(), *rewards).astype(float)
        predicted = draws.uniform(*rewards, (rows, 4))
        logged = Logged(chosen, served[range(rows), chosen], reward, predicted, served if rows % 2 else None)
        comparison = compare(logged, candidate, live, reward_range=rewards, allowance=0.02)
        assert comparison.low <= comparison.difference <= comparison.high
        assert (comparison.low > -0.02) == (comparison.verdict == "promote")
        assert (comparison.high < 0) == (comparison.verdict == "reject")
        assert rewards[0] < 0 or comparison.low >= -1
        assert rewards[1] > 0 or comparison.high <= 1
        for interval in estimate_within([(logged, candidate)], rewards).values():
            assert rewards[0] <= interval.low <= interval.value <= interval.high <= rewards[1]
        assert all(
            rewards[0] <= interval.low <= interval.high <= rewards[1]
            for interval in estimate(logged, live).values()
        )


@pytest.mark.parametrize("logger", LOGGERS)
def test_blocks_are_judged_as_their_rows_together(logger):
    whole = Block(many_actions(0, LOGGERS[logger], PAYS), greedy(0), greedy(2), np.ones(4000))
    split = [whole.where(np.arange(4000) < 7), whole.where(np.arange(4000) >= 7)]
    one, other = (compare_blocks(blocks, reward_range=(0, 1), allowance=0.02) for blocks in ([whole], split))
    assert one.model_dump() == pytest.approx(other.model_dump())


def first_look_at_a_segment(candidate, rows, random, *, has_earlier):
    """In 5% of the contexts, the second action earns nothing."""
    live, pays = np.array([[0.98, 0.02]] * 2), np.array([[0.5, 0.25], [0.5, 0]])
    truth = Truth(np.array([0.95, 0.05]), np.array([0.0, 1]), np.dstack([1 - pays, pays]))
    log, earlier = truth.draw(live, rows, random), truth.draw(live, 6 * rows, random, -1)
    return log.compare(np.array(candidate), live, pays, earlier=earlier if has_earlier else None)


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_loss_in_a_segment_that_few_rows_lack_is_not_proved_away(has_earlier):
    candidate, random = [[0.98, 0.02], [0.02, 0.98]], np.random.default_rng(0)
    looks = [first_look_at_a_segment(candidate, 30, random, has_earlier=has_earlier) for _ in range(50)]
    assert "promote" not in {look.verdict for look in looks}


@pytest.mark.parametrize(
    ("rows", "has_earlier", "passes"),
    [(2, True, False), (22, True, True), (140, False, False), (160, False, True)],
)
def test_equal_models_pass_once_they_agree_in_150_contexts(rows, has_earlier, passes):
    random = np.random.default_rng(0)
    look = first_look_at_a_segment([[0.98, 0.02]] * 2, rows, random, has_earlier=has_earlier)
    assert (look.verdict == "promote") == passes == (not look.more_events)
