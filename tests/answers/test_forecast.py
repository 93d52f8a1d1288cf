"""`forecast`, the pages that show it, and a small study of the intervals."""

import random
import shlex

import numpy as np
import pytest

from banditflow.errors import DataError
from banditflow.evaluation.estimators import Interval
from banditflow.forecast.result import Forecast
from banditflow.forecast.run import forecast
from banditflow.forecast.world import RewardPools
from benchmarks import coverage
from tests.answers.test_lift import explored, join
from tests.rig import HOUR, banditflow
from tests.test_docs import examples

ARMS = ("nothing", "newsletter", "coupon")


def export(file, chance, seed=0, rows=3000):
    """Write an A/B test in which a customer visits with `chance(arm, recency)`."""
    draws, lines = random.Random(seed), ["arm,visited,recency,channel"]
    for _ in range(rows):
        arm, recency = draws.choice(ARMS), draws.randrange(12)
        lines.append(
            f"{arm},{int(draws.random() < chance(arm, recency))},{recency},{draws.choice(['web', 'phone'])}"
        )
    file.write_text("\n".join(lines))


@pytest.mark.slow
def test_the_pages_go_from_an_export_to_a_forecast_and_a_what_if(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(tmp_path / "ab_test.csv", lambda arm, recency: 0.5 if arm == ARMS[1 + (recency < 6)] else 0.2)
    (tmp_path / "email.yaml").write_text(examples("yaml", "forecast.md")[0])
    importing, forecasting = (
        shlex.split(line)[1:] for line in examples("bash", "forecast.md")[0].splitlines()
    )
    banditflow(*importing)
    files, answer = sorted(tmp_path.rglob("*")), banditflow(*forecasting)
    first, *_, last = answer["windows"]
    assert first["low"] < 0.3 < first["high"] and answer["logged"] == pytest.approx(0.3, abs=0.02)
    assert 0.4 < last["low"] < 0.5 < last["high"] < 0.6 and answer["windows_to_most"] in (2, 3)
    assert answer["holdout"]["share"] <= 0.05 and sorted(tmp_path.rglob("*")) == files

    names = {}
    exec(examples("python", "forecast.md")[0], names), exec(examples("python", "history.md")[0], {})
    reward = names["history"].what_if(names["rule"]).reward
    assert reward.low < 0.5 < reward.high < reward.low + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_features_that_matter_to_the_reward_are_no_effect_of_the_action(rig, seed):
    export(file := rig.folder / "test.csv", lambda _, recency: 0.05 * recency, seed, rows=1000)
    columns = "--column", "action=arm", "--column", "reward=visited", "--probability", "1/3"
    banditflow("import", rig.configure(actions=list(ARMS)).config, file, *columns)
    answer = banditflow("forecast", rig.config)
    assert not answer["has_effect"] and answer["holdout"] is None
    assert [window["value"] for window in answer["windows"]] == [answer["logged"]] * 12


@pytest.mark.slow
def test_joined_logs_give_their_volume_and_the_gain_is_over_what_they_earned(rig):
    join(rig, 0, *explored(400, 0.1))
    result = forecast(rig.store, None, 3)
    assert result.events == 400 and result.gains[0].value == pytest.approx(
        5 + 1 / 3 - result.logged, abs=0.05
    )
    assert result.rewards[-1].value == pytest.approx(6, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"action_probs": None}])
def test_logs_that_leave_actions_untried_are_refused(rig, fields):
    lines, paid = explored(300, 0)
    join(rig, 0, [line | fields for line in lines], paid)
    with pytest.raises(DataError, match="67%"):
        forecast(rig.store, None, 3)


def test_drawn_rewards_are_logged_ones_with_the_mean_that_was_asked_for():
    draws = np.random.default_rng(0)
    logged = (draws.random(2000) < 0.1) * draws.lognormal(3, 0.5, 2000)
    pools = RewardPools.of(logged, draws.random(2000))
    for mean in (0, 0.5, 2.3, 10):
        drawn = pools.draw(np.full(50_000, mean), draws)
        assert np.isin(drawn, logged).all() and drawn.mean() == pytest.approx(mean, rel=0.1)


@pytest.mark.parametrize(("gain", "proof"), [(0.1, (0.1, 9)), (0.01, (0.5, 314))])
def test_the_holdout_is_the_smallest_that_has_the_power_or_else_the_quickest(gain, proof):
    """With a variance of 1, it takes 2.8² / (gain² p (1 - p)) decisions."""
    gains = [Interval(value=gain, low=0, high=1)] * 10
    assert Forecast(1, 0.1, 100, True, gains, 1000, 1000, True, HOUR, False).holdout == proof


@pytest.mark.slow
def test_the_intervals_hold_the_truth_in_a_few_histories_and_are_not_merely_wide():
    results = coverage.study(8)
    assert coverage.coverage([result for case in results.values() for result in case]) >= 0.9
    assert min(map(coverage.coverage, results.values())) >= 0.75
    assert sum(given.low > 0 for given, _ in results["Lift over uniform choices, in total"]) >= 6
