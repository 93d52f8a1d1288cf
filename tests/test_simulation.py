"""`Simulation`, as a notebook or an application's tests use it."""

import gc
import inspect
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from banditflow import BanditflowError, Client, Experiment, Simulation
from banditflow.store.rows import row_files
from banditflow.store.store import Store

HOUR = timedelta(hours=1)


def simulation(seed=0, **settings):
    return Simulation(Experiment(name="test", store=".", actions=["a", "b"], **settings), seed=seed)


def play(loop, events=200, after=0):
    """Serve and end a window in which the sign of x tells the best action."""
    draws, decisions = random.Random(loop.now.timestamp()), []
    for x in [draws.uniform(-1, 1) for _ in range(events)]:
        decisions.append(decision := loop.decide({"x": x}))
        if decision.action == "ab"[x > 0]:
            loop.reward(decision.event_id, 1, after=after)
    return decisions, loop.end_window()


def joins(loop):
    return [segment.join for segment in Store(loop.experiment).ledger.state().timeline]


@pytest.mark.slow
def test_a_windows_model_makes_the_next_decision_and_a_seed_repeats_the_run():
    runs = []
    for _ in range(2):
        with simulation(seed=1) as loop:
            (first, result), (second, later) = play(loop), play(loop)
        assert (result.verdict, result.rows, result.condition) == ("promote", 200, "ok")
        assert (first[-1].model_id, second[0].model_id) == (None, result.live_model_id)
        assert later.mean_reward > 0.8 > result.mean_reward
        runs.append([(choice.event_id, choice.action, choice.action_prob) for choice in first + second])
    assert runs[0] == runs[1]
    other = simulation(seed=2)
    assert [other.decide({}).action for _ in first] != [decision.action for decision in first]


def test_it_touches_none_of_the_files_places_and_needs_no_approval(rig):
    (rig.folder / "items.csv").write_text("id,colour\na,red\nb,blue\n")
    rig.configure(
        actions=None,
        catalogue="./items.csv",
        logs={"decisions": "./decisions", "rewards": {"connection": "shop", "sql": "select :start, :end"}},
        serving={"spool": "./spool"},
        monitor={"webhook": "alerts"},
        deploy={"approval": True},
        ray=True,
    )
    before = set(rig.folder.rglob("*"))
    with Simulation(rig.config) as loop:
        _, result = play(loop)
        assert result.live_model_id
        assert set(rig.folder.rglob("*")) == before
        assert (loop.experiment.monitor.webhook, loop.experiment.ray) == (None, None)
        (rig.folder / "items.csv").write_text("id,colour\nc,red\nd,blue\n")
        assert sorted(loop.decide({"x": 1}, slots=2).slate) == ["c", "d"]


def test_a_long_wait_makes_learning_lag_and_counts_slow_rewards():
    loop = simulation(rewards={"wait": "3h"})
    results = [play(loop, events=50, after="2h30m")[1] for _ in range(4)]
    assert [(result.start, result.live_model_id) for result in results[:3]] == [(None, None)] * 3
    assert (results[3].start, results[3].rows) == (datetime(2025, 1, 1, tzinfo=UTC), 50)
    assert results[3].mean_reward > 0.3 and not results[3].held_back


def test_rewards_after_the_wait_hold_their_window_back():
    _, result = play(simulation(), after=timedelta(minutes=30))
    assert "late" in result.held_back
    assert (result.verdict, result.live_model_id, result.mean_reward) == (None, None, 0)


def test_a_reward_reported_after_the_run_joins_its_window_again():
    loop = simulation()
    decision = loop.decide({})
    loop.end_window()
    loop.reward(decision.event_id, 3, after=60)
    loop.end_window()
    assert [(join.rows, join.reward_sum) for join in joins(loop) if join.rows] == [(1, 3)]


def test_an_empty_window_passes_by_the_files_schedule_and_zone():
    loop = simulation(schedule="@daily", timezone="Asia/Tokyo")
    began, result = loop.now, loop.end_window()
    assert (result.rows, result.mean_reward, result.verdict) == (0, None, None)
    assert (result.start, loop.now - began) == (datetime(2024, 12, 31, 15, tzinfo=UTC), 24 * HOUR)


def test_a_units_reward_goes_to_its_latest_decision():
    loop = simulation(rewards={"match": "unit_id"}, baseline={"holdout": 0.5})
    for amount in (1, 2):
        loop.decide({}, event_id=amount, unit_id=7, baseline_action="a")
        loop.reward(None, amount, unit_id=np.int64(7))
    assert loop.end_window().live_model_id
    store = Store(loop.experiment)
    [file] = row_files(store.root, store.outputs.get(joins(loop)[-1].id))
    rows = pq.read_table(file.path).to_pylist()
    assert {row["event_id"]: row["reward"] for row in rows} == {"1": 1, "2": 2}


def test_a_reward_spells_a_unit_and_an_action_as_its_decision_did():
    Offer = Enum("Offer", {"FIRST": "a", "SECOND": "b"}, type=str)
    units = [b"\x07\xc8", Decimal("7.0"), Decimal(2**60 + 1), Offer.FIRST]
    with simulation(rewards={"match": "unit_id"}) as loop:
        for unit in units:
            decision = loop.decide([1], unit_id=unit, actions=list(Offer), slots=2)
            loop.reward(None, 1, unit_id=unit, action=Offer(decision.slate[1]), after=1)
        result = loop.end_window()
    assert (result.rows, result.mean_reward) == (len(units), 1)


def test_it_has_the_clients_arguments_and_refuses_bad_ones_at_once():
    assert set(inspect.signature(Simulation.reward).parameters) == {
        "after",
        *inspect.signature(Client.reward).parameters,
    }
    loop = simulation()
    for call, named in (
        (lambda: loop.decide("text"), "observation"),
        (lambda: loop.decide({}, slots=11), "slots"),
        (lambda: loop.reward("e", float("nan")), "reward"),
        (lambda: loop.reward("e", 1, after="soon"), "after"),
        (lambda: loop.reward("e", 1, after=-1), "after"),
        (lambda: loop.reward(None, 1, unit_id="u", after="3h"), "event_id"),
    ):
        with pytest.raises(BanditflowError, match=f"^{named} is"):
            call()


def test_the_store_goes_on_closing_or_with_the_object():
    closed, dropped = simulation(), simulation()
    folders = [Path(loop.experiment.store).parent for loop in (closed, dropped)]
    closed.decide({}), dropped.decide({})
    assert all(folder.exists() for folder in folders)
    closed.close(), closed.close()
    del dropped
    gc.collect()
    assert not any(folder.exists() for folder in folders)
    for call in (lambda: closed.decide({}), lambda: closed.reward("e", 1), closed.end_window):
        with pytest.raises(BanditflowError, match="closed"):
            call()


def test_an_empty_slate_is_answered_as_a_server_answers_it(rig):
    (rig.folder / "items.csv").write_text("id\na\nb\n")
    with Simulation(rig.configure(actions=None, catalogue="items.csv").config) as loop:
        decision = loop.decide([1], slots=2, exclude=["a", "b"])
    assert (decision.action, decision.slate) == (None, ())
