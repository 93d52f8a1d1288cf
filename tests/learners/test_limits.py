import numpy as np
import pytest

from banditflow.config.learner import DefaultLearnerConfig, VowpalWabbitConfig
from banditflow.errors import BanditflowError, ConfigError
from banditflow.learners import share_limits
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.policy import BaselinePolicy, ModelPolicy
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy
from banditflow.store.reading import sample_newest
from banditflow.store.rows import RowRange
from tests.rig import decision, hours, learn

MENU = ("a", "b", "c")


def world(seed, rows):
    """Everybody likes b and c better than a, some far more than others."""
    observed = np.random.default_rng(seed).random((rows, 2))
    return Contexts(observed.tolist(), [MENU] * rows, [None] * rows), np.column_stack(
        [np.zeros(rows), observed]
    )


def trained(settings, max_share, folder):
    (contexts, worth), random = world(0, 4000), np.random.default_rng(1)
    chosen = random.integers(3, size=len(worth))
    reward = worth[np.arange(len(worth)), chosen] + random.normal(0, 0.2, len(worth))
    policy = ModelPolicy(settings, 0)
    policy.learn(Examples(contexts, chosen, np.full(len(worth), 1 / 3), reward)), policy.save(folder)
    policy.save_prices(max_share, contexts, folder)
    return ModelPolicy.load(folder)


@pytest.mark.parametrize("settings", [DefaultLearnerConfig(), VowpalWabbitConfig(type="vw")])
def test_each_limited_action_goes_where_it_gains_most(settings, tmp_path):
    max_share, (contexts, worth) = {"b": 0.1, "c": 0.3}, world(2, 3000)
    policy = trained(settings, max_share, tmp_path)
    chances = policy.limited_to(max_share).probabilities(contexts)
    assert chances.sum(axis=1) == pytest.approx(1) and chances.min() > 0
    assert chances.mean(axis=0) == pytest.approx([0.6, 0.1, 0.3], abs=0.02)
    at_random, at_best = 0.4 * 0.5, 0.1 * 0.95 + 0.3 * 0.85
    enough = 0.9 if settings.type == "default" else 0.3  # VW's probabilities say less than rewards do
    assert (chances * worth).sum(axis=1).mean() - at_random > enough * (at_best - at_random)
    assert policy.limited_to({"c": 0.05}).probabilities(contexts)[:, 2].max() == pytest.approx(0.05)


def test_a_limit_that_does_not_bind_changes_nothing(tmp_path):
    policy, (contexts, _) = trained(DefaultLearnerConfig(), {"a": 0.5}, tmp_path), world(2, 50)
    assert policy.limited_to({"a": 0.5}).probabilities(contexts) == pytest.approx(
        policy.probabilities(contexts)
    )


@pytest.mark.parametrize("seed", range(5))
def test_capped_rows_are_distributions_within_their_limits(seed):
    random = np.random.default_rng(seed)
    menus = [tuple(random.permutation(list("abcde"))[: random.integers(1, 6)]) for _ in range(200)]
    contexts, max_share = (
        Contexts([[]] * 200, menus, [None] * 200),
        dict(zip("abc", random.random(3) / 2, strict=True)),
    )
    weights = random.random(contexts.eligible.shape) ** 4 * contexts.eligible
    capped = share_limits.capped(weights / weights.sum(axis=1, keepdims=True), contexts, max_share)
    assert capped.sum(axis=1) == pytest.approx(1) and not capped[~contexts.eligible].any()
    for menu, row in zip(menus, capped, strict=True):
        if set(menu) - max_share.keys():
            assert all(
                chance <= max_share.get(name, 1) + 1e-9 for name, chance in zip(menu, row, strict=False)
            )


def test_only_the_exploration_of_a_rule_is_limited():
    contexts = Contexts([[], []], [MENU] * 2, [None] * 2, ["a", "c"])
    assert BaselinePolicy(0.5, {"c": 0.1}).probabilities(contexts)[:, 2] == pytest.approx([0.05, 0.55])


@pytest.mark.slow
def test_the_limit_holds_from_the_first_window_and_at_once_when_it_is_lowered(rig):
    def pay(observed, action):
        return observed[1] + 0.2 if action == "c" else 0

    def share(hour):
        lines = rig.serve(hour, 2000, pay)
        learn(rig.store, hours(hour))
        assert not rig.state.timeline[-1].join.problems
        return np.mean([line["action_probs"][2] for line in lines]), np.mean(
            [pay(line["observation"], line["action"]) for line in lines]
        )

    rig.configure(max_share={"c": 0.2})
    (first, at_random), (second, chosen) = share(0), share(1)
    assert (first, second) == pytest.approx((0.2, 0.2), abs=0.025) and chosen > 1.3 * at_random
    rig.configure(max_share={"c": 0.1})
    deploy.set_exploration(rig.store, 0.5, rig.state.serving.live, "test")
    assert share(2)[0] <= 0.1 + 1e-9


def test_limits_that_cannot_hold_are_refused(rig):
    with pytest.raises(BanditflowError, match="max_share, which holds for single actions"):
        Decider(rig.configure(max_share={"a": 0.5}).store).decide([DecisionRequest(observation=[1], slots=2)])
    for max_share, message in (
        ({"z": 0.1}, "names 'z', which is no action"),
        (dict.fromkeys("abc", 0.5), "every action"),
        ({"a": 20}, "less than 1"),
    ):
        with pytest.raises(ConfigError, match=message):
            rig.configure(max_share=max_share)


def test_a_sample_is_from_all_over_a_sorted_window(rig):
    rig.log("decisions", [decision(n, n, observation=[n]) for n in range(3000)])
    part = RowRange(output=rig.join().join.id, start=hours(0).start, end=hours(0).end, up_to=0.8)
    rows = sample_newest(rig.store, [part], 600)
    assert len(rows) == pytest.approx(600, rel=0.15)
    assert np.mean(rows.examples().contexts.observations) == pytest.approx(1500, rel=0.1)
