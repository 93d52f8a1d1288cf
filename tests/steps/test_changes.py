"""Only a change of the best actions is a reason to explore or to forget."""

import itertools
import random
import shutil

import numpy as np
import pytest

from banditflow.monitoring.change_detection import last_change
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.window_stats import while_paying
from banditflow.steps import deploy, monitor
from banditflow.store.ledger.records import Canary, Deployment
from banditflow.times import ALL_TIME
from tests.histories import fit
from tests.rig import HOUR, START, Rig, by_sign, hours, learn
from tests.serving.shop import by_colour, shop, stock

pytestmark = pytest.mark.slow

EVENTS = 600


def clicks(best=0.8, other=0.1, rule=by_sign):
    draws = random.Random(0)
    return lambda seen, action: 1 if draws.random() < (best if rule(seen, action) else other) else None


def c_is_best(_, action):
    return action == "c"


def cycle(rig, hour, pay, events=EVENTS):
    """Serve an hour and run the steps. Return the lines of its decisions."""
    rig.clock.time = START + (hour + 1.5) * HOUR
    lines = rig.serve(hour, events, pay)
    learn(rig.store, hours(hour))
    return lines


def share_best(lines, rule=by_sign):
    return np.mean([rule(line["observation"], line["action"]) for line in lines])


def learned_from(rig):
    return rig.state.models[rig.state.serving.live].learned[0].start


def kinds(rig):
    return {finding.kind for finding in check_condition(rig.store).findings}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("healthy"))
    for hour in range(2):
        cycle(rig, hour, clicks())
    return rig.folder / "store"


@pytest.fixture
def live(healthy, rig):
    shutil.copytree(healthy, rig.folder / "store", ignore=shutil.ignore_patterns("spool"))
    return rig.configure()


@pytest.mark.parametrize("other", [0.1, 0.01])
def test_new_best_actions_are_served_in_the_third_window(live, other):
    pay = clicks(other=other, rule=c_is_best)
    cycle(live, 2, pay)
    assert live.state.serving.explore == 0.9
    cycle(live, 3, pay)
    assert not live.state.timeline[-1].join.held_back  # so the logged probabilities were true
    assert learned_from(live) >= hours(2).start
    assert share_best(cycle(live, 4, pay), c_is_best) > 0.9
    assert (kinds(live), live.state.serving.explore) == (set(), 0)


def test_a_change_that_is_undone_is_followed_too(live):
    for hour in range(2, 7):
        lines = cycle(live, hour, clicks(rule=c_is_best if hour < 4 else by_sign))
    assert share_best(lines) > 0.9


def test_windows_in_which_no_row_explored_hide_no_change(live):
    for hour in range(2, 6):
        cycle(live, hour, clicks(), events=30)
    assert 0 in [segment.join.watch.uniform[1] for segment in live.state.timeline]
    cycle(live, 6, clicks(rule=c_is_best), events=150)
    assert live.state.serving.explore == 0.9


def test_exploring_lasts_one_window_however_long_its_rewards_take(live):
    cycle(live, 2, clicks(rule=c_is_best))
    shares = []
    for wait in (0.1, 1, 1):
        live.clock.time += wait * HOUR
        monitor.run(live.store)
        shares.append(live.state.serving.explore)
    assert shares == [0.9, 0, 0]


@pytest.mark.parametrize("is_good", [True, False])
def test_a_canary_from_before_a_change_is_judged_once_on_the_rows_since(live, is_good):
    """It spreads its choices, so it earns more than the live model if another action has become the best."""
    model = fit(live.configure(learner={"floor": 0.9}, gate={"margin": 0}))
    revision = live.configure(learner={}).state.serving.revision + 1
    canary = Canary(
        model_id=model.id,
        share=0.5,
        stage=0,
        first_revision=revision,
        stage_revision=revision,
        after=hours(1).end,
    )
    serving = live.state.serving.model_copy(update={"canary": canary, "revision": revision})
    live.store.ledger.add(Deployment(serving=serving, cause="gate", owner="", at=live.clock.time))
    cycle(live, 2, clicks(0.5, 0.02, c_is_best) if is_good else clicks(0.2, 0.2))
    assert last_change(live.state, ALL_TIME)
    [*_, evaluation] = live.state.evaluations.values()
    assert evaluation.rulings[0].action == ("promote_canary" if is_good else "end_canary")


def test_a_window_that_explores_does_not_count_against_a_canary_of_slates(rig):
    """Both models then fill nine slates in ten at random, so either may be ahead by chance."""

    def other_colours(*shown):
        return 0.3 + 0.6 * (1 - by_colour(*shown))

    shop(stock(rig, gate={"refits": "prove", "canary": [0.5]}, train={"max_windows": 1}), 0, slots=2)
    learn(rig.store, hours(0))
    shop(rig.configure(monitor={"recover": False}), 1, 1500, other_colours, slots=2)
    learn(rig.store, hours(1))
    canary = rig.state.serving.canary
    deploy.set_exploration(rig.store, 0.9, rig.state.serving.live, "monitor")
    shop(rig, 2, 200, other_colours, slots=2)
    learn(rig.store, hours(2))
    assert rig.state.serving.canary == canary
    shop(rig, 3, 200, other_colours, slots=2)
    learn(rig.store, hours(3))
    assert any(change.serving.live == canary.model_id for change in rig.state.deployments)


def test_a_default_reward_is_no_sign_of_a_living_feed():
    assert while_paying(np.full(100, -0.1), np.zeros(100)) is None


def test_another_learner_starts_afresh_too(rig):
    rig.configure(learner="vw")
    for hour in range(4):
        cycle(rig, hour, clicks(rule=by_sign if hour < 2 else c_is_best))
    assert rig.state.newest_first()[0].learned[0].start >= hours(2).start


def test_a_lower_base_rate_is_an_alarm_and_changes_nothing(live):
    for hour in (2, 3):
        assert share_best(cycle(live, hour, clicks(0.28, 0.035))) > 0.95
    assert (kinds(live), live.state.serving.explore, learned_from(live)) == ({"reward_drop"}, 0, START)


def test_a_fall_that_looks_like_a_change_is_explored_once(live):
    shares = []
    for hour, pay in ((2, clicks(rule=c_is_best)), (3, clicks(0.3, 0.04)), (4, clicks(0.3, 0.04))):
        lines = cycle(live, hour, pay)
        shares.append(live.state.serving.explore)
    assert (shares, learned_from(live)) == ([0.9, 0, 0], START)
    assert share_best(lines) > 0.95


def test_a_new_model_during_a_dip_is_no_sign_of_a_change(live):
    first, *_ = live.state.models
    cycle(live, 2, clicks(0.28, 0.035))
    deploy.force(live.store, first, "", "someone")
    cycle(live, 3, clicks())
    assert live.state.newest_first()[0].learned[0].start == START


@pytest.mark.parametrize(
    "alive", [range(0), range(100, 160)]
)  # rows of one instant are in the order of their ids
def test_after_a_dead_feed_the_next_window_is_as_good_as_before(live, alive):
    model, calls, pay = live.state.serving.live, itertools.count(), clicks()
    for hour in (2, 3):
        cycle(live, hour, lambda *taken: pay(*taken) if next(calls) in alive else None)
        assert (kinds(live), live.state.serving.explore, live.state.serving.live) == (
            {"no_rewards"},
            0,
            model,
        )
    assert share_best(cycle(live, 4, pay)) > 0.95
    assert not any(
        span.overlaps(hours(2, 4)) for model in live.state.models.values() for span in model.learned
    )


def test_a_feed_that_dies_in_a_windows_last_moments_costs_nothing(live):
    calls, pay = itertools.count(), clicks()
    cycle(live, 2, lambda *taken: pay(*taken) if next(calls) < EVENTS - 200 else None)
    assert share_best(cycle(live, 3, pay)) > 0.95
    assert learned_from(live) == START


@pytest.mark.parametrize("rewards", [{"default": -3}, {"default": -3, "combine": "max"}])
def test_an_edited_reward_rule_is_no_fall(live, rewards):
    live.configure(rewards=rewards)
    for hour in (2, 3):
        assert share_best(cycle(live, hour, clicks())) > 0.95
        assert (kinds(live), live.state.serving.explore) == (set(), 0)
    assert learned_from(live) == START
    cycle(live, 4, clicks(0.3, 0.04))
    assert kinds(live) == {"reward_drop"}


@pytest.mark.parametrize("settings", [{"monitor": {"recover": False}}, {"deploy": {"approval": True}}])
def test_it_does_not_explore_where_that_is_a_persons_to_decide(live, settings):
    cycle(live.configure(**settings), 2, clicks(rule=c_is_best))
    monitor.run(live.store)
    assert live.state.serving.explore == 0


@pytest.mark.parametrize(
    ("rewards", "level"), [([0, 0, 0, 0], None), ([0, 2, 0, 0], 0.5), ([1, 0, 1, 0, 0, 0, 0, 0], 0.5)]
)
def test_the_reward_while_paying_leaves_out_an_outage(rewards, level):
    assert while_paying(np.array(rewards, float), np.ones(len(rewards))) == level
