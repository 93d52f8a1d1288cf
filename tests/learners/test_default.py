"""What the default learner promises beyond the contract of all learners."""

from dataclasses import replace

import numpy as np
import pytest

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.default import tails
from banditflow.learners.default.dense import design, regression, training, trees
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.items import CatalogueItems
from banditflow.learners.policy import ModelPolicy

MENU = ("a", "b", "c")


def uniformly_logged(observed, expected, menu=MENU):
    random, rows = np.random.default_rng(1), len(observed)
    chosen = random.integers(len(menu), size=rows)
    reward = (random.random(rows) < expected[np.arange(rows), chosen]).astype(float)
    contexts = Contexts(observed.tolist(), [menu] * rows, [None] * rows)
    return Examples(contexts, chosen, np.full(rows, 1 / len(menu)), reward)


def best_actions(model, contexts):
    return model.score(contexts)[0].argmax(axis=1)


@pytest.fixture
def observed():
    return np.random.default_rng(0).normal(size=(3000, 4))


@pytest.mark.parametrize("seed", range(3))
def test_useless_features_do_not_hide_a_curved_rule(seed):
    observed = np.random.default_rng(seed).normal(size=(3000, 30))
    best = np.digitize(np.hypot(observed[:, 3], observed[:, 17]), [0.9, 1.5])
    examples = uniformly_logged(observed, np.eye(3)[best])
    chosen = best_actions(training.train(examples[:2500], 0), examples.contexts[2500:])
    assert np.mean(chosen == best[2500:]) > 0.8


def with_rewards(observed, rewards):
    """Return uniformly logged examples that pay `rewards`, which has a column for each action."""
    examples = uniformly_logged(observed, np.zeros(rewards.shape))
    return replace(examples, reward=rewards[np.arange(len(rewards)), examples.chosen])


@pytest.mark.slow
def test_rare_extremes_that_hit_any_action_do_not_hide_a_small_effect(observed, monkeypatch):
    means = 0.3 * observed[:, :3]

    def share_of_best(seed):
        random = np.random.default_rng(seed)
        timeouts = 200 * (random.random(means.shape) < 0.004)
        examples = with_rewards(observed, random.normal(means, 2) - timeouts)
        return np.mean(best_actions(training.train(examples, 0), examples.contexts) == means.argmax(axis=1))

    denoised = np.mean([share_of_best(seed) for seed in range(8)])
    monkeypatch.setattr(tails, "HEAVY_TAIL", 0)
    assert denoised > np.mean([share_of_best(seed) for seed in range(8)]) + 0.1


@pytest.mark.parametrize("seed", range(3))
def test_an_action_that_wins_by_rare_extremes_keeps_its_mean(observed, seed):
    random = np.random.default_rng(seed)
    rewards = random.exponential([10, 10, 8], (len(observed), 3))
    rewards[:, 2] += 300 * (random.random(len(observed)) < 0.025)
    examples = with_rewards(observed, rewards)
    model = training.train(examples, 0)
    expected = model.metadata.mean + model.metadata.deviation * model.score(examples.contexts)[0].mean(axis=0)
    assert expected == pytest.approx(
        [examples.reward[examples.chosen == n].mean() for n in range(3)], rel=0.1
    )
    assert expected.argmax() == 2


@pytest.mark.parametrize("rate", [0.002, 0.03, 0.5, 0.99])
def test_clicks_have_no_tail_to_clip(observed, rate):
    examples = uniformly_logged(observed, np.full((len(observed), 3), rate))
    assert tails.excess_of(examples.reward - examples.reward.mean(), lambda: observed[:, 0] ** 5) is None


@pytest.mark.slow
def test_with_text_too_rare_extremes_hide_no_effect_and_recurring_ones_count(monkeypatch):
    random, rows = np.random.default_rng(0), 6000
    topics, chosen = random.integers(20, size=rows), random.integers(3, size=rows)
    texts = [{"text": f"a question on topic{topic} number {row}"} for row, topic in enumerate(topics)]
    contexts = Contexts(texts, [MENU] * rows, [None] * rows)
    rewards = random.normal(0.5 * (chosen == topics % 3), 1) - 100 * (random.random(rows) < 0.005)

    def best(rewards):
        policy = ModelPolicy(DefaultLearnerConfig(), seed=0)
        policy.learn(Examples(contexts, chosen, np.full(rows, 1 / 3), rewards))
        assert not isinstance(policy.learner.model, DenseModel)
        return policy.probabilities(contexts).argmax(axis=1)

    assert np.mean(best(rewards) == topics % 3) > 0.75
    assert np.mean(best(rewards + 100 * (chosen == 2) * (random.random(rows) < 0.015)) == 2) > 0.9
    monkeypatch.setattr(tails, "HEAVY_TAIL", 0)
    assert np.mean(best(rewards) == topics % 3) < 0.6


def test_what_names_and_features_explain_equally_well_is_put_down_to_the_features():
    topics, random = list("pqrstu"), np.random.default_rng(0)
    likes, chosen = random.integers(6, size=(2, 600))
    features = [{"topic": topic} for topic in topics]

    def offering(prefix):
        menu = tuple(prefix + topic for topic in topics)
        return Contexts([{"likes": topics[n]} for n in likes], [menu] * 600, [features] * 600)

    model = training.train(
        Examples(offering("old-"), chosen, np.full(600, 1 / 6), 1.0 * (chosen == likes)), 0
    )
    scores = model.score(offering("new-"))[0]
    assert (scores[np.arange(600), likes] - scores.mean(axis=1)).min() * model.metadata.deviation > 0.7


def test_an_action_never_tried_is_the_least_sure(observed):
    model = training.train(uniformly_logged(observed, np.eye(3)[np.digitize(observed[:, 0], [-0.4, 0.4])]), 0)
    errors = model.score(Contexts([[0.0] * 4], [(*MENU, "new")], [None]))[1][0]
    assert errors[3] > 2 * errors[:3].max()


def test_rows_beyond_the_sample_and_actions_beyond_the_heads_are_served(observed, monkeypatch):
    monkeypatch.setattr(design, "SAMPLE_ROWS", 400)
    monkeypatch.setattr(design, "BATCH_CELLS", 64)
    monkeypatch.setattr(design, "MAX_HEADS", 2)
    best = np.digitize(observed[:, 0], [-0.4, 0.4])
    examples = uniformly_logged(observed, np.eye(3)[best])
    model = training.train(examples, 0)
    assert len(model.metadata.actions) == 2
    with_head = np.isin(np.array(MENU)[best], model.metadata.actions)
    assert np.mean(best_actions(model, examples.contexts)[with_head] == best[with_head]) > 0.9


def test_trees_learn_from_a_missing_value_and_survive_saving(observed, tmp_path):
    observed[::2, 2] = np.nan
    best = np.isnan(observed[:, 2]) * 1
    observed[1::2, 2] **= 3  # most lie near the average, where regressions put the missing
    examples = uniformly_logged(observed, np.eye(3)[best])
    training.train(examples, 0).save(tmp_path)
    model = DenseModel.load(tmp_path)
    assert model.trees
    assert np.mean(best_actions(model, examples.contexts) == best) > 0.99
    alone = model.score(examples.contexts[5:6])[0]
    assert alone == pytest.approx(model.score(examples.contexts)[0][5:6], abs=1e-9)


def clicks(rates, rows, seed):
    """Uniform play. `rates` gives each action's chance of a click from the context."""
    random = np.random.default_rng(seed)
    observed = random.normal(size=(rows, 4))
    expected = rates(observed)
    return uniformly_logged(observed, expected, tuple(map(str, range(expected.shape[1])))), expected


def promised_and_true(examples, expected):
    model, requests = training.train(examples, 0), examples.contexts[:500]
    chosen, rewards = (np.arange(500), best_actions(model, requests)), model.rewards(requests)
    assert 0 <= rewards.min() <= rewards.max() <= 1
    return rewards[chosen].mean(), expected[chosen].mean()


@pytest.mark.parametrize(("actions", "rate"), [(3, 0.003), (20, 0.01), (60, 0.004)])
def test_lone_clicks_do_not_raise_the_reward_expected_of_the_chosen_action(actions, rate):
    examples, expected = clicks(lambda observed: np.full((len(observed), actions), rate), 4000, seed=actions)
    assert promised_and_true(examples, expected)[0] < 1.3 * examples.reward.mean()


def test_nor_do_they_when_the_context_moves_every_action_alike():
    promised, true = promised_and_true(
        *clicks(lambda observed: 0.04 * (observed[:, [0] * 20] > 0.5), 4000, seed=0)
    )
    assert promised < 1.5 * true


def test_nor_do_they_through_the_features_of_actions():
    examples, expected = clicks(lambda observed: np.full((len(observed), 30), 0.004), 4000, seed=1)
    described = np.random.default_rng(0).normal(size=(30, 8)).tolist()
    examples = replace(examples, contexts=replace(examples.contexts, action_features=[described] * 4000))
    assert promised_and_true(examples, expected)[0] < 1.3 * examples.reward.mean()


@pytest.mark.parametrize("rate", [0.1, 1])
def test_a_real_advantage_is_expected_in_full_and_within_the_rewards_seen(rate):
    promised, true = promised_and_true(
        *clicks(lambda observed: rate * np.eye(8)[1 * (observed[:, 0] > 0)], 4000, seed=0)
    )
    assert promised == pytest.approx(true, rel=0.35)
    assert true > 0.8 * rate


@pytest.mark.parametrize("paying", [1, 3])
def test_the_softmax_is_used_only_where_one_action_alone_is_right(observed, paying, tmp_path):
    menu, worth = tuple("abcdef"), observed @ np.random.default_rng(2).normal(size=(4, 6))
    pays = worth >= np.sort(worth, axis=1)[:, [-paying]]
    examples = uniformly_logged(observed, 1.0 * pays, menu)
    training.train(examples[:2000], 0).save(tmp_path)
    model, requests = DenseModel.load(tmp_path), examples.contexts[2000:]
    assert (model.softmax_weights is not None) == (paying == 1)
    error, without = (
        np.mean((one.rewards(requests) - pays[2000:]) ** 2)
        for one in (model, replace(model, softmax_weights=None))
    )
    assert paying > 1 or error < 0.9 * without


@pytest.mark.parametrize("kind", ["softmax", "trees", "plain", "linear"])
def test_a_lone_row_is_answered_as_in_a_batch(observed, kind, monkeypatch):
    monkeypatch.setattr(trees, "MIN_GAIN", -1 if kind == "trees" else 10)
    menu, random = tuple("abcdef"), np.random.default_rng(2)
    worth = observed @ random.normal(size=(4, 6))
    pays = {
        "softmax": worth == worth.max(axis=1, keepdims=True),
        "trees": np.sin(9 * observed[:, [0] * 6]) > 0,
    }
    pays["linear"] = 0.5 + 0.03 * worth
    policy = ModelPolicy(DefaultLearnerConfig(), 0)
    policy.learn(uniformly_logged(observed, 1.0 * pays.get(kind, worth > 0), menu))
    model = policy.learner.model
    assert kind == "trees" or (not len(model.kernel.landmarks)) == (kind == "linear")
    assert (model.softmax_weights is not None, bool(model.trees)) == (kind == "softmax", kind == "trees")
    rows = [*observed[:200].tolist(), [], [None, "x", 1e300], {"0": float("nan"), "1": True}]
    menus = [tuple(random.permutation([*menu, "new"])[: random.integers(1, 8)].tolist()) for _ in rows]
    requests = Contexts(rows, menus, [None] * len(rows))
    together = policy.probabilities(requests)
    monkeypatch.delattr(DenseModel, "score")
    for row, actions in enumerate(menus):
        np.testing.assert_allclose(
            policy.probabilities(requests[row : row + 1])[0], together[row, : len(actions)], 1e-13
        )


@pytest.mark.parametrize("sent", ["by the catalogue", "with the request", "not at all"])
def test_a_lone_row_with_features_of_actions_is_answered_as_in_a_batch(observed, sent):
    sizes = np.random.default_rng(3).normal(size=8)
    items = CatalogueItems("v", list("abcdefgh"), [f'{{"size": {size}}}' for size in sizes])
    menu = tuple(items.ids[:6])
    examples = uniformly_logged(observed, 0.5 + 0.1 * np.outer(observed[:, 0], sizes[:6]), menu)
    policy = ModelPolicy(DefaultLearnerConfig(), 0)
    policy.learn(
        replace(
            examples, contexts=replace(examples.contexts, action_features=[items.features_of(menu)] * 3000)
        )
    )
    menus = [tuple(items.ids[first : first + 4]) for first in range(5)]
    describe = {
        "by the catalogue": items.features_of,
        "with the request": lambda menu: list(items.features_of(menu)),
    }
    requests = Contexts(
        observed[:5].tolist(), menus, [describe.get(sent, lambda _: None)(menu) for menu in menus]
    )
    alone = [policy.probabilities(requests[row : row + 1])[0] for row in range(5)]
    np.testing.assert_allclose(alone, policy.probabilities(requests), 1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_the_regression_equals_one_dense_solve(seed):
    random, (heads, width, shared_width, rows) = np.random.default_rng(seed), (4, 3, 2, 60)
    labels = np.sort(random.integers(heads - 1, size=rows))  # the last head has no row
    inputs, shared = (random.normal(size=(rows, size)).astype(np.float32) for size in (width, shared_width))
    target, weights = random.normal(size=rows), random.uniform(0.5, 2, rows)
    blocks, variances = np.array([0, 1, 1, 2, 3, 3, 4, 4]), random.uniform(0.05, 1, 5)
    sums = regression.SufficientStatistics(heads, width, shared_width)
    sums.add(labels, inputs, shared, target, weights)
    fit = regression.fit(sums, regression.Prior(blocks, variances, variances))

    dense = np.hstack([*(inputs * (labels == head)[:, None] for head in range(heads)), inputs, shared])
    every = np.append(np.tile(blocks[:width], heads), blocks[width:])
    covariance = np.linalg.inv(dense.T * weights @ dense + np.diag(1 / variances[every]))
    solved = covariance @ (dense.T * weights @ target)
    assert np.concatenate([fit.deviations.ravel(), fit.common, fit.shared]) == pytest.approx(solved, abs=1e-4)
    freedom = np.bincount(every, 1 - covariance.diagonal() / variances[every])
    updated = (np.bincount(every, solved**2) + 0.5 * variances) / (freedom + 0.5)
    assert fit.prior.variances == pytest.approx(updated, rel=1e-3)


def test_useless_fields_cost_little_where_the_signal_is_weak():
    random, rates = np.random.default_rng(0), np.array([[0.06, 0.03, 0.03], [0.03, 0.06, 0.03]])
    groups = random.integers(2, size=(9000, 1))
    observed = np.hstack([groups, random.normal(size=(9000, 20))])
    examples = uniformly_logged(observed, rates[groups[:, 0]])
    assert np.mean(best_actions(training.train(examples, 0), examples.contexts) == groups[:, 0]) > 0.75


def test_it_explores_in_the_contexts_where_an_action_has_not_been_tried():
    random = np.random.default_rng(0)
    shops, chosen = random.integers(4, size=4000), random.integers(2, size=4000)
    chosen[shops == 3] = 0
    reward = np.where(chosen, np.array([1, -1, -0.3, 0])[shops], 0) + random.normal(0, 0.5, 4000)
    contexts = Contexts([{"shop": f"s{shop}"} for shop in shops], [("keep", "try")] * 4000, [None] * 4000)
    policy = ModelPolicy(DefaultLearnerConfig(), 0)
    policy.learn(Examples(contexts, chosen, np.full(4000, 0.5), reward))
    requests = Contexts([{"shop": "s2"}, {"shop": "s3"}], [("keep", "try")] * 2, [None] * 2)
    known_to_be_worse, untried = policy.probabilities(requests)[:, 1]
    assert known_to_be_worse < 0.01 < 0.2 < untried
