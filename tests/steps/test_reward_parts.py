"""Each part of the reward counts once it has closed. Until then it is unknown, and not 0."""

import random
from collections import Counter

import numpy as np
import pytest

from banditflow import Simulation
from banditflow.jobs.train.unknown_parts import with_expected_parts
from banditflow.learners.base import Contexts, Examples
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.parts import KnownParts, part_summaries
from banditflow.steps import evaluate, join, scheduled_run
from banditflow.steps.options import JoinOptions
from banditflow.steps.outlier_search import find_outliers
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows
from banditflow.store.sources import source_of
from tests.histories import fit
from tests.jobs.test_values import slate
from tests.rig import HOUR, START, decision, hours, reward
from tests.steps.fields import last_evaluation, messages_in

CLICKS, SALES = {"a": 0.6, "b": 0.3, "c": 0.05}, {"a": 0, "b": 0.3, "c": 0}


def with_sales(rig, wait="2h", weight=1, **settings):
    return rig.configure(rewards={"parts": {"sale": {"wait": wait, "weight": weight}}}, **settings)


def after(rig, hour):
    """Set the clock to the time of the run that follows this hour."""
    rig.clock.time = START + (hour + 1.25) * HOUR


def uniform_hour(rig, hour, clicks=CLICKS, sales=SALES, events=300, delay=5400):
    """Log uniform decisions, and their clicks. A sale is worth 5, and comes `delay` seconds later."""
    draws, second = random.Random(hour), 3600 * hour + 60
    taken = {f"{hour}-{n}": "abc"[n % 3] for n in range(events)}
    rig.log(
        "decisions",
        [decision(key, second, action=name, action_prob=1 / 3) for key, name in taken.items()],
        hour,
    )
    clicked, sold = ([key for key in taken if draws.random() < of[taken[key]]] for of in (clicks, sales))
    rig.log("rewards", [reward(key, 1, second + 1) for key in clicked], hour)
    if sold:
        rig.log(
            "rewards",
            [reward(key, 5, second + delay, metric="sale") for key in sold],
            (second + delay) // 3600,
        )
    after(rig, hour)


def joined_hours(rig, *numbers, **traffic):
    for hour in numbers:
        uniform_hour(rig, hour, **traffic)
        join.run(rig.store, JoinOptions(hours(hour), catch_up=True))


def cycles(rig, *numbers, **traffic):
    for hour in numbers:
        uniform_hour(rig, hour, **traffic)
        run = scheduled_run.run(rig.store, hours(hour))
    return run


def favourite(rig, model_id):
    contexts = Contexts([[1]], [tuple("abc")], [None])
    return "abc"[load_model(rig.store.outputs, model_id).probabilities(contexts).argmax()]


def open_metrics(rig):
    return [segment.join.open_metrics for segment in rig.state.timeline if segment.join.rows]


def findings(rig):
    return {(finding.kind, finding.subject) for finding in check_condition(rig.store).findings}


def test_a_part_counts_once_it_closes_and_a_new_weight_needs_no_new_join(rig):
    joined_hours(with_sales(rig), 0)
    [clicks_only] = rig.state.timeline
    assert favourite(rig, fit(rig).id) == "a"
    assert KnownParts(rig.store.experiment, rig.state).mean_reward(clicks_only.join) is None

    joined_hours(rig, 1, 2)
    closed = rig.state.timeline[0]
    assert open_metrics(rig) == [(), ("sale",), ("sale",)] and closed.since == clicks_only.since
    [summary] = part_summaries(rig.store.experiment, rig.state)
    assert (summary.closed_until, summary.open_windows) == (hours(0).end, 2)
    assert summary.mean == pytest.approx(0.5, abs=0.15)
    model = fit(rig)
    assert (favourite(rig, model.id), model.parts) == ("b", {"sale": 1})
    assert [part.span for part in evaluate.plan(rig.store).evidence] == [hours(0)]

    timeline = rig.state.timeline
    join.run(with_sales(rig, weight=0.01).store, JoinOptions(hours(2), catch_up=True))
    assert [segment.join.id for segment in rig.state.timeline] == [segment.join.id for segment in timeline]
    assert favourite(rig, fit(rig).id) == "a"


@pytest.mark.slow
def test_compared_settings_clip_by_the_parts_that_the_rows_have(rig):
    without_parts = rig.store.experiment.rewards
    with_sales(rig).log("rewards", [reward("0-0", 1e6, 70)], 0)
    joined_hours(rig, 0, 1, 2)
    ranges = [source_of(rig.state.timeline[0]).row_range()]
    assert find_outliers(rig.store, rig.state, ranges, without_parts).usual == (0, 6)  # a click and a sale


def test_an_open_part_is_expected_to_earn_what_it_did_even_if_that_is_rare():
    taken = np.arange(1200) % 2
    part = np.where(np.arange(1200) < 400, 0.0, np.nan)
    part[[1, 101, 201, 301]] = 50  # the second action earns 1 a decision
    contexts = Contexts([{}] * 1200, [("a", "b")] * 1200, [None] * 1200)
    examples = Examples(contexts, taken, np.full(1200, 0.5), 0.25 + np.nan_to_num(part))
    rewards = with_expected_parts(examples, [part], 0, None).reward
    assert (rewards[:400] == examples.reward[:400]).all()
    assert rewards[-1] - rewards[-2] > 0.3 and rewards[400:].mean() == pytest.approx(0.75, abs=0.1)


def test_a_slates_part_goes_to_the_item_that_it_names_and_else_to_all_alike(rig):
    with_sales(rig, weight=2).log("decisions", [decision("page", **slate("b", "a")), decision("one")])
    sales = [reward("page", 20, 2000, action="a"), reward("page", 3, 9), reward("one", 7, 3000)]
    rig.log("rewards", [reward("page", 1, 5, action="b"), *(line | {"metric": "sale"} for line in sales)])
    rig.join()
    parts = KnownParts(rig.store.experiment, rig.state).ranges([source_of(rig.state.timeline[0]).row_range()])
    rows = read_rows(rig.store, parts, 9).table.select(["reward", "slate_rewards"])
    assert rows.to_pydict() == {"reward": [14, 47], "slate_rewards": [None, [4, 43]]}


@pytest.mark.slow
def test_the_loop_drops_the_worst_action_at_once_and_ends_on_the_one_that_sells(rig):
    clicks = {"clicked": 0.3, "sells": 0.15, "worst": 0.02}
    with_sales(rig, wait="5h", actions=list(clicks))
    draws, chosen = random.Random(1), []
    with Simulation(rig.config) as loop:
        for _ in range(9):
            decisions = [loop.decide({"age": draws.randint(18, 80)}) for _ in range(500)]
            for made in decisions:
                if draws.random() < clicks[made.action]:
                    loop.reward(made.event_id, 1)
                    if made.action == "sells" and draws.random() < 0.6:
                        loop.reward(made.event_id, 10, metric="sale", after="5h")
            chosen.append(Counter(made.action for made in decisions))
            result = loop.end_window()
            assert (result.condition, result.held_back) == ("ok", {})
        # The windows of the most clicked action have no sales, which does not mean that the feed was down.
        state = loop._store.ledger.state()
        known = KnownParts(loop.experiment, state)
        assert [known.is_complete(old.join.id) for old in state.timeline] == [True] * 4 + [False] * 5
    assert chosen[2]["worst"] < 10 and chosen[2]["clicked"] > 400
    assert chosen[-1]["sells"] > 450


@pytest.mark.slow
def test_a_model_may_give_up_every_click_for_a_part(rig):
    with_sales(rig, wait="1h")
    draws = random.Random(0)
    with Simulation(rig.config) as loop:
        for _ in range(6):
            decisions = [loop.decide([1]) for _ in range(400)]
            for made in decisions:
                if made.action != "c" and draws.random() < 0.4:
                    sale = {"metric": "sale", "after": "50m"} if made.action == "b" else {}
                    loop.reward(made.event_id, 5 if sale else 1, **sale)
            result = loop.end_window()
            assert (result.condition, result.held_back) == ("ok", {})
    assert Counter(made.action for made in decisions)["b"] > 380


@pytest.mark.slow
def test_without_plain_rewards_the_loop_waits_for_the_part(rig):
    never = dict.fromkeys("abc", 0)
    run = cycles(with_sales(rig), 0, 1, clicks=never)
    assert run.verdict is None and not rig.state.models and not run.condition.findings
    cycles(rig, 2, clicks=never)
    assert favourite(rig, rig.state.serving.live) == "b"


@pytest.mark.slow
def test_a_model_that_avoids_every_refund_causes_no_warning(rig):
    with_sales(rig, wait="1h", weight=-1)
    draws = random.Random(0)
    with Simulation(rig.config) as loop:
        for _ in range(6):
            for made in [loop.decide([1]) for _ in range(300)]:
                if draws.random() < {"a": 0.1, "b": 0.6, "c": 0.3}[made.action]:
                    loop.reward(made.event_id, 1)
                if made.action == "a" and draws.random() < 0.4:
                    loop.reward(made.event_id, 1, metric="sale", after="50m")
            assert loop.end_window().condition == "ok"
        joins = [old.join for old in loop._store.ledger.state().timeline]
    assert any(join.metrics.get("sale") == (0, 0) and join.is_comparable for join in joins)


@pytest.mark.slow
def test_a_silent_feed_is_unknown_and_is_reported(rig):
    cycles(with_sales(rig, wait="1h"), 0, 1, 2, delay=3000)
    assert findings(rig) == set()
    cycles(rig, 3, 4, 5, sales=dict.fromkeys("abc", 0))
    known = KnownParts(rig.store.experiment, rig.state)
    assert [known.is_complete(segment.join.id) for segment in rig.state.timeline] == [True] * 3 + [False] * 3
    assert findings(rig) == {("missing_part", "sale")}
    assert [part.contribution for part in part_summaries(rig.store.experiment, rig.state)] == [None]
    assert favourite(rig, rig.state.serving.live) == "b"


@pytest.mark.slow
def test_a_fall_in_a_part_shows_when_it_closes_and_one_in_the_clicks_at_once(rig):
    joined_hours(with_sales(rig, wait="1h"), 0, 1, 2, 3, delay=3000, events=900)
    joined_hours(rig, 4, delay=3000, events=900, sales=SALES | {"b": 0.02})
    assert findings(rig) == set()
    joined_hours(rig, 5, delay=3000, events=900, sales=SALES | {"b": 0.02})
    assert findings(rig) == {("reward_drop", "")}
    joined_hours(
        rig, 6, delay=3000, events=900, sales=SALES | {"b": 0.02}, clicks={"a": 0.2, "b": 0.15, "c": 0.05}
    )
    assert ("reward_drop", "plain") in findings(rig)


@pytest.mark.slow
def test_a_part_that_comes_after_its_wait_holds_the_window_back(rig):
    for hour in range(3):
        uniform_hour(with_sales(rig, wait="1h"), hour, delay=4000)
        scheduled_run.run(rig.store, hours(hour))
    held = [segment.join for segment in rig.state.timeline if segment.join.failed_checks]
    assert held and held[0].messages["late"][0].code == "metric_came_late"
    assert ("held_back", "") in findings(rig)


@pytest.mark.slow
@pytest.mark.parametrize("rewards", [{}, {"parts": {"sale": {"wait": "100m"}}}], ids=["removed", "shortened"])
def test_no_window_stays_open_for_a_wait_that_is_gone(rig, rewards):
    joined_hours(with_sales(rig, wait="9h", join={"horizon": "1m"}), *range(4), events=30)
    joined_hours(rig.configure(rewards=rewards), 4, events=30)
    assert not any(open_metrics(rig)[:3])


@pytest.mark.slow
def test_a_guardrail_with_a_wait_is_judged_once_it_closes(rig):
    rig.configure(guardrails={"sale": {"max_decrease": 0.1, "wait": "2h"}})
    run = cycles(rig, 0, 1, events=900)
    assert (run.verdict, rig.state.serving.live, findings(rig)) == ("not_enough_evidence", None, set())
    assert cycles(rig, 2, events=900).verdict == "reject"
    assert "surely_beyond" in messages_in(last_evaluation(rig))


@pytest.mark.slow
def test_a_refit_follows_the_clicks_without_waiting_for_the_part(rig):
    traffic = {"sales": dict.fromkeys("abc", 0.01), "events": 900}
    cycles(with_sales(rig, wait="3h"), *range(4), **traffic)
    assert favourite(rig, rig.state.serving.live) == "a"
    cycles(rig, 4, 5, clicks={"a": 0.05, "b": 0.3, "c": 0.9}, **traffic)
    assert favourite(rig, rig.state.serving.live) == "c"
    assert any("refit_leads_now" in messages_in(past) for past in rig.state.evaluations.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"learner": "vw"}, {"trials": {"candidates": ["default", "vw"]}}], ids=["vw", "trials"]
)
def test_other_learners_and_trials_learn_the_parts_too(rig, settings):
    joined_hours(with_sales(rig, **settings), 0, events=900)
    assert favourite(rig, fit(rig).id) == "a"
    joined_hours(rig, 1, 2, events=900)
    assert favourite(rig, fit(rig).id) == "b"


@pytest.mark.slow
def test_a_units_order_goes_to_its_last_decision_within_the_wait_of_the_part(rig):
    rig.configure(rewards={"match": "unit_id", "parts": {"sale": {"wait": "3h"}}})
    for hour, units in enumerate(["uv", "v", "w", "w", "w"]):
        rig.log("decisions", [decision(f"{unit}{hour}", 3600 * hour, unit_id=unit) for unit in units], hour)
        order = {"reward": 4, "metric": "sale", "timestamp": START.timestamp() + 9000}
        rig.log("rewards", [order | {"unit_id": unit} for unit in "uv" if hour == 2], hour)
        after(rig, hour)
        join.run(rig.store, JoinOptions(hours(hour), catch_up=True))
    sales = [segment.join.metrics.get("sale") for segment in rig.state.timeline if segment.join.rows]
    assert sales == [(4, 16), (4, 16), None, None, None]
