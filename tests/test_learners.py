"""One contract for every learner."""

import numpy as np
import pytest

from banditflow.learners.base import Contexts, Examples, Learner
from banditflow.learners.policy import Policy
from banditflow.settings import DefaultLearner, VowpalWabbit

EXPLORATIONS = ["squarecb", "epsilon_greedy", "bag", "cover"]
SETTINGS = {"default": DefaultLearner()} | {name: VowpalWabbit(exploration=name) for name in EXPLORATIONS}
ACTIONS = ("first", "middle", "last")


@pytest.fixture(params=SETTINGS.values(), ids=SETTINGS)
def settings(request):
    return request.param


def contexts(observations, actions=ACTIONS):
    return Contexts(observations, [actions] * len(observations), [None] * len(observations))


def taught(observations, best, actions=ACTIONS, rows=900, seed=0):
    """Uniform play on a cycle of observations, where the action `best[n]` pays for the n-th."""
    random = np.random.default_rng(seed)
    which, chosen = random.integers(len(observations), size=rows), random.integers(len(actions), size=rows)
    paid = [float(actions[column] == best[n]) for n, column in zip(which, chosen, strict=True)]
    seen = contexts([observations[n] for n in which], actions)
    return Examples(seen, chosen, np.full(rows, 1 / len(actions)), np.array(paid))


def trained(settings, examples):
    policy = Policy(settings, seed=1)
    policy.learn(examples)
    return policy


def choices(policy, asked):
    columns = policy.probabilities(asked).argmax(axis=1)
    return [menu[column] for menu, column in zip(asked.actions, columns, strict=True)]


@pytest.mark.parametrize(
    "observations",
    [
        pytest.param([[1, 0, 0], [0, 1, 0], [0, 0, 1]], id="arrays"),
        pytest.param([{"p": 9e9, "q": 0.001}, {"p": 1e9, "q": 0.002}, {"p": 1e9, "q": 0.001}], id="unscaled"),
        pytest.param([{"city": "New York"}, {"city": "New"}, {"city": "York"}], id="spaces"),
        pytest.param([{"a|b": "12:30"}, {"a|b": "12:31"}, {"a|b": "東京\n|a x"}], id="separators"),
        pytest.param(
            [{"u": {"tags": ["x"]}}, {"u": {"tags": ["y"]}, "n": None}, {"z": "z", "n": 1e39}], id="nested"
        ),
    ],
)
def test_the_first_and_last_action_are_each_learned_from_the_context(settings, observations):
    assert choices(trained(settings, taught(observations, ACTIONS)), contexts(observations)) == list(ACTIONS)


def test_distributions_sum_to_one_and_respect_floor_and_eligibility(settings):
    policy = trained(settings, taught([[0], [1]], ["first", "last"]))
    menus = [ACTIONS, ("last",), ("last", "never seen"), ("middle", "first")]
    asked = Contexts([[0], [None], {"new": "x"}, []], menus, [None] * 4)
    for row, menu in zip(policy.probabilities(asked), menus, strict=True):
        assert row[: len(menu)].sum() == pytest.approx(1, abs=1e-12)
        assert row[: len(menu)].min() >= settings.floor / len(menu) - 1e-12
        assert not row[len(menu) :].any()


def test_answers_repeat_alone_in_a_batch_after_loading_and_after_retraining(settings, tmp_path):
    examples = taught([[0, 1], [1, 5], [2, 3]], ACTIONS, rows=200)
    policy, asked = trained(settings, examples), examples.contexts[:30]
    expected = policy.probabilities(asked)
    policy.save(tmp_path)
    loaded = Policy.load(tmp_path)
    np.testing.assert_allclose(
        [loaded.probabilities(asked[n : n + 1])[0] for n in range(30)], expected, atol=1e-5
    )
    np.testing.assert_array_equal(trained(settings, examples).probabilities(asked), expected)


def test_adding_reordering_and_retiring_actions_loses_nothing(settings):
    observations = [{"who": name} for name in "pqr"]
    policy = trained(settings, taught(observations, ACTIONS))
    asked = contexts([observations[0], observations[2]], ("new", "last", "first"))
    assert choices(policy, asked) == ["first", "last"]


def test_an_action_never_seen_is_scored_by_its_features(settings):
    random, topics = np.random.default_rng(0), ["sport", "music", "food"]
    likes, chosen = random.integers(3, size=3000), random.integers(3, size=3000)
    described = [{"topic": topic} for topic in topics]
    menus = [tuple(f"{topic}-{row // 100}" for topic in topics) for row in range(3000)]
    seen = Contexts([{"likes": topics[n]} for n in likes], menus, [described] * 3000)
    policy = trained(settings, Examples(seen, chosen, np.full(3000, 1 / 3), (likes == chosen).astype(float)))
    asked = Contexts([{"likes": topic} for topic in topics], [("x", "y", "z")] * 3, [described] * 3)
    assert choices(policy, asked) == ["x", "y", "z"]


@pytest.mark.parametrize(("scale", "shift"), [(5000, 0), (1, -1), (1e-4, 0)])
def test_rewards_of_any_scale_and_sign(settings, scale, shift):
    observations = [{"who": name} for name in "pqr"]
    plain = taught(observations, ACTIONS)
    examples = Examples(plain.contexts, plain.chosen, plain.probability, plain.reward * scale + shift)
    assert choices(trained(settings, examples), contexts(observations)) == list(ACTIONS)


def test_a_tiny_probability_does_not_stop_it_adapting(settings):
    examples = taught([{"who": "p"}], ["last"], rows=3000)
    examples.chosen[0], examples.reward[0], examples.probability[0] = 0, 1, 1e-6
    assert choices(trained(settings, examples), contexts([{"who": "p"}])) == ["last"]


@pytest.mark.parametrize("observation", [[], {}, [1]])
def test_one_row_is_enough_to_train(settings, observation):
    policy = trained(settings, taught([observation], ["nothing pays"], rows=1))
    assert policy.probabilities(contexts([observation])).sum() == pytest.approx(1)


@pytest.mark.parametrize("exploration", EXPLORATIONS)
def test_vowpal_wabbit_continues_from_its_parent(exploration, tmp_path):
    trained(SETTINGS[exploration], taught([{"who": "p"}, {"who": "q"}], ["last", "middle"])).save(tmp_path)
    child = Policy.load(tmp_path)
    child.learn(taught([{"who": "q"}, {"who": "new"}], ["middle", "first"], rows=300))
    assert choices(child, contexts([{"who": "p"}, {"who": "new"}])) == ["last", "first"]


@pytest.mark.parametrize("answer", [[1, 1, 1], [1, 0, 0], [0, 0, 0], [np.nan, -1, 2]])
def test_any_answer_of_a_learner_is_served_as_a_distribution(answer):
    class Careless(Learner):
        learn = save = load = None

        def probabilities(self, contexts):
            return np.array([answer], float)

    policy = Policy(DefaultLearner(), seed=0)
    policy._learner = Careless({}, 0)
    [row] = policy.probabilities(contexts([[1]]))
    assert row.sum() == pytest.approx(1)
    assert row.min() >= 0.01 / 3 - 1e-12
