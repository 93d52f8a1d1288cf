"""Past a limit, rows are a sample of all windows, whose weights give back the whole."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.evaluation.estimators import Logged, estimate_within
from banditflow.evaluation.gate import compare_blocks
from banditflow.evaluation.scores import Block
from banditflow.jobs.evaluate import comparer
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.jobs.join.spec import JoinResult
from banditflow.learners.base import Contexts
from banditflow.monitoring import window_stats
from banditflow.steps import evaluate
from banditflow.store import sampling, scanning
from banditflow.store.ledger.records import Join
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows
from banditflow.store.rows import ROWS_FILE, SCHEMA, RowRange
from banditflow.times import to_ms
from tests.histories import fit
from tests.rig import decision, hours, reward

GROUP_ROWS = 250


def window(rig, hour, rewards, taken=None, seen="{}"):
    """Record a window as a join would, in small row groups. By default, the actions are uniform."""
    count, span, random = len(rewards), hours(hour), np.random.default_rng(hour)
    columns = {
        "event_id": [f"{hour}-{n}" for n in range(count)],
        "time_ms": to_ms(span.start) + np.arange(count),
        "observation": np.broadcast_to(seen, count).tolist(),
        "actions": ['["a","b","c"]'] * count,
        "action": np.array(list("abc"))[random.integers(3, size=count) if taken is None else taken],
        "action_prob": np.full(count, 1 / 3),
        "reward": np.asarray(rewards, float),
        "rewards": np.asarray(rewards != 0, np.int32),
        "sample_prob": random.random(count),
        "holdout": np.zeros(count, bool),
    }
    table = pa.table([columns.get(field.name, pa.nulls(count, field.type)) for field in SCHEMA], SCHEMA.names)
    name, folder = f"join-{hour:016x}", rig.folder / f"window-{hour}"
    totals = {"rows": count, "matched": np.count_nonzero(rewards), "reward_sum": rewards.sum()}
    totals |= {"reward_range": (0, rewards.max()), "rows_digest": name}
    folder.mkdir()
    pq.write_table(table, folder / ROWS_FILE, GROUP_ROWS)
    rig.store.ledger.add(Join(id=name, **dict(span), files_digest="", **totals))
    rig.store.outputs.publish(name, folder, JoinResult(**totals, counts={}))
    return RowRange(output=name, **dict(span))


def chances_of_best(rig, model, regions):
    contexts = Contexts([{"region": region} for region in regions], [tuple("abc")] * 3, [None] * 3)
    return load_model(rig.store.outputs, model.id).probabilities(contexts).diagonal()


@pytest.mark.parametrize("seconds", [1000, pytest.param(3600, marks=pytest.mark.slow)])
def test_three_regions_that_come_one_after_another_all_get_their_best_action(rig, seconds):
    """They come in one window, or in three."""
    rig.configure(train={"max_rows": 400})
    random, regions = np.random.default_rng(0), ["asia", "europe", "america"]
    for best, region in enumerate(regions):
        taken, first = random.integers(3, size=600), best * seconds
        lines = [
            decision(f"{region}{n}", first + n, observation={"region": region}, action="abc"[action])
            for n, action in enumerate(taken)
        ]
        clicked = np.flatnonzero(random.random(600) < np.where(taken == best, 0.4, 0.05))
        rig.log("decisions", [line | {"action_prob": 1 / 3} for line in lines], first // 3600)
        rig.log("rewards", [reward(f"{region}{n}", 1, first + int(n)) for n in clicked], first // 3600)
    for hour in range(2 * seconds // 3600 + 1):
        rig.join(hours(hour))
    model = fit(rig)
    assert model.rows == 400 and chances_of_best(rig, model, regions).min() > 0.9


def test_rare_rewards_and_actions_are_kept_and_the_weights_undo_that(rig):
    random = np.random.default_rng(1)
    clicks, taken = random.random(20_000) < 0.005, random.choice(3, 20_000, p=[0.9, 0.098, 0.002])
    part = window(rig, 0, clicks, taken)
    rows = read_rows(rig.store, [part], 2500, keep_rare=True)
    is_rare = rows.table["action"].to_numpy() == "c"
    assert len(rows) == 2500
    assert (rows.numbers("reward").sum(), is_rare.sum()) == (clicks.sum(), (taken == 2).sum())
    assert np.average(rows.numbers("reward"), weights=rows.counts) == pytest.approx(clicks.mean(), rel=0.08)
    assert np.average(is_rare, weights=rows.counts) == pytest.approx((taken == 2).mean(), rel=0.08)
    assert read_rows(rig.store, [part], 2500, keep_rare=True).table == rows.table
    assert len(read_rows(rig.store, [part], 1, min_scanned=0)) == 1


def test_a_long_history_costs_no_more_to_read_and_recent_windows_are_favoured(rig, monkeypatch):
    monkeypatch.setattr(sampling, "GROUP_ROWS", GROUP_ROWS)
    monkeypatch.setattr(sampling, "HALF_AGE", 8)
    groups, read = [], scanning.RowFile.batches
    monkeypatch.setattr(scanning.RowFile, "batches", lambda *given: groups.append(1) or read(*given))
    parts = [window(rig, hour, np.full(1000, hour)) for hour in range(40)]
    costs = []
    for count in (10, 40):
        groups.clear()
        rows = read_rows(rig.store, parts[-count:], 1000, min_scanned=0)
        costs.append(len(groups))
    hour = rows.numbers("reward")
    assert costs[1] <= 1.2 * costs[0] and len(rows) == 1000
    assert (hour >= 30).sum() > 2 * (hour < 10).sum() > 0
    assert np.average(hour, weights=rows.counts) == pytest.approx(19.5, abs=2)


@pytest.mark.parametrize("seed", range(5))
def test_shares_fill_the_budget_and_follow_the_favour(seed):
    rows, favour = np.random.default_rng(seed).exponential(size=(2, 30))
    shares = sampling.shares_within(rows.sum() / 2, rows, favour)
    assert shares @ rows == pytest.approx(rows.sum() / 2) and shares.max() <= 1
    assert np.ptp((shares / favour)[shares < 1]) < 1e-9


def test_the_monitor_measures_all_of_a_window(rig, monkeypatch):
    monkeypatch.setattr(window_stats, "SAMPLED_ROWS", 1000)
    clicks = np.random.default_rng(2).random(10_000) < np.repeat([0.04, 0], 5000)
    part = window(rig, 0, clicks)
    stats = window_stats.WindowSample(rig.store, rig.state, part).stats()
    assert stats.uniform[0] == pytest.approx(clicks.mean(), rel=0.12)


def test_the_monitors_interval_holds_when_rewards_come_in_bursts(rig, monkeypatch):
    """Of 40 row groups, 12 are read."""
    monkeypatch.setattr(sampling, "GROUP_ROWS", GROUP_ROWS)
    monkeypatch.setattr(window_stats, "SAMPLED_ROWS", 375)
    monkeypatch.setattr(window_stats, "read_rows", partial(read_rows, min_scanned=0))
    random, held = np.random.default_rng(5), []
    for hour in range(12):
        rewards = random.normal(5, 1, 40).repeat(GROUP_ROWS) + random.normal(0, 0.1, 40 * GROUP_ROWS)
        stats = window_stats.WindowSample(rig.store, rig.state, window(rig, hour, rewards)).stats()
        mean, rows = stats.uniform
        held.append(abs(mean - rewards.mean()) < 2 * rewards.std() / rows**0.5)
    assert sum(held) >= 10


def test_the_gates_intervals_hold_when_the_gain_differs_between_row_groups():
    """A tenth of the groups are read. Over all of them, either action earns 0.5."""
    random, count, gains, rewards = np.random.default_rng(6), 17 * 400, [], []
    groups = np.column_stack([np.arange(count) // 400, np.full(count, 0.1)])
    candidate, live, half = (np.tile(policy, (count, 1)) for policy in ([0.0, 1], [1.0, 0], [0.5, 0.5]))
    for _ in range(100):
        taken, lead = random.integers(2, size=count), random.uniform(-0.3, 0.3, 17).repeat(400)
        logged = Logged(taken, half[:, 0], 1.0 * (random.random(count) < 0.5 + taken * lead), half, half)
        block = Block(logged, candidate, live, np.ones(count), groups=groups)
        gain = compare_blocks([block], reward_range=(0, 1), allowance=0)
        estimate = estimate_within([(logged, candidate)], (0, 1), groups=groups)["dr"]
        gains.append(gain.low < 0 < gain.high)
        rewards.append(estimate.low < 0.5 < estimate.high)
    assert 0.9 <= np.mean(gains) < 1 and 0.9 <= np.mean(rewards) < 1


@pytest.mark.slow
def test_the_gate_finds_the_same_gain_in_a_sample_and_is_no_surer_of_it(rig, monkeypatch, tmp_path):
    random = np.random.default_rng(3)
    taken = random.integers(3, size=60_000)
    window(rig.configure(split=0.3), 0, random.random(60_000) < np.where(taken == 0, 0.02, 0.005), taken)
    spec, judgements = evaluate.plan(rig.store, fit(rig).id), []
    for limit in (60_000, 4000):
        monkeypatch.setattr(comparer, "MAX_EVIDENCE_ROWS", limit)
        judgements.append(EvaluateResult.model_validate(spec.run(rig.store, tmp_path)).candidate)
    whole, sampled = (judgement.comparison for judgement in judgements)
    assert sampled.low < whole.difference < sampled.high
    assert 0.97 < (sampled.high - sampled.low) / (whole.high - whole.low) < 1.3
    values = []
    for seed in range(8):
        generator = np.random.default_rng(seed)
        monkeypatch.setattr(sampling, "_generator", lambda _, generator=generator: generator)
        values.append(
            EvaluateResult.model_validate(spec.run(rig.store, tmp_path)).candidate.estimates["dr"].value
        )
    assert np.mean(values) == pytest.approx(judgements[0].estimates["dr"].value, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("features", [{}, {"text": ["query"]}], ids=["dense", "sparse"])
def test_a_model_from_a_sample_predicts_rare_revenue_at_its_true_level(rig, features):
    rig.configure(train={"max_rows": 6000}, split=1, features=features, rewards={"outliers": "keep"})
    random, totals = np.random.default_rng(4), []
    for hour in range(4):
        taken = random.integers(3, size=12_000)
        revenue = (random.random(12_000) < np.where(taken == 0, 0.04, 0.01)) * random.lognormal(0, 1, 12_000)
        window(rig, hour, revenue, taken, random.choice(['{"query":"red shoes"}', '{"query":"hat"}'], 12_000))
        totals.append(np.bincount(taken, revenue) / np.bincount(taken))
    policy = load_model(rig.store.outputs, fit(rig).id)
    [predicted] = policy.rewards(Contexts([{"query": "hat"}], [tuple("abc")], [None]))
    assert predicted == pytest.approx(np.mean(totals, axis=0), abs=0.015)
    assert policy.learner.model.metadata.exploration.temperature == 1  # no drift was seen
