"""One contract for every learner."""

import tracemalloc

import numpy as np
import pytest

from banditflow import Contexts, Examples, Learner, testing
from banditflow.config.features import FeatureConfig
from banditflow.config.learner import (
    CustomLearnerConfig,
    DefaultLearnerConfig,
    LegacyConfig,
    VowpalWabbitConfig,
)
from banditflow.errors import ConfigError, DataError
from banditflow.learners.items import CatalogueItems
from banditflow.learners.policy import ModelPolicy

ACTIONS = testing._ACTIONS


class BuiltIn(testing.LearnerContract):
    """What the encoder gives to the learners that use it."""

    @pytest.mark.parametrize(
        "observations",
        [
            [{"p": True}, {"q": 7}, {}],
            [[1, None], [None, 0], [None, None]],
            [{"_text": "red tent"}, {"_text": "red kayak"}, {"_text": "kayak tent"}],
            [[{"price": 1}, {"price": 9}], [{"price": 9}, {"price": 1}], [{"price": 9}, {"price": 9}]],
        ],
        ids=["present or absent", "nulls", "words", "records in order"],
    )
    def test_it_learns_from(self, observations):
        policy = self._trained(testing._examples(observations, ACTIONS))
        testing._require_choices(policy, testing._contexts(observations), ACTIONS)

    def test_what_it_learned_from_merged_objects_holds_for_lists_of_them(self):
        policy = self._trained(testing._examples([{"u": {"sky": sky, "n": 1}} for sky in "pqr"], ACTIONS))
        requests = testing._contexts([{"u": [{"n": 1}, {"sky": sky}]} for sky in "pqr"])
        testing._require_choices(policy, requests, ACTIONS)

    def test_an_action_feature_that_is_true_or_absent_is_learned(self):
        sale, chosen = np.random.default_rng(0).integers(2, size=(2, 600))
        described = [[{"sale": True}, {}], [{}, {"sale": True}]]
        menus = [(f"a{row}", f"b{row}") for row in range(600)]
        contexts = Contexts([{"who": "p"}] * 600, menus, [described[column] for column in sale])
        policy = self._trained(
            Examples(contexts[:200], chosen[:200], np.full(200, 0.5), 1.0 * (sale == chosen)[:200])
        )
        assert (policy.probabilities(contexts[200:]).argmax(axis=1) == sale[200:]).all()


class TestDefault(BuiltIn):
    learner = "default"


class TestSquareCb(BuiltIn):
    learner = "vw"

    def test_it_continues_from_its_parent(self, tmp_path):
        self._trained(testing._examples([{"who": "p"}, {"who": "q"}], ["last", "middle"])).save(tmp_path)
        child = ModelPolicy.load(tmp_path)
        child.learn(testing._examples([{"who": "q"}, {"who": "new"}], ["middle", "first"], rows=300))
        testing._require_choices(child, testing._contexts([{"who": "p"}, {"who": "new"}]), ["last", "first"])


class TestEpsilonGreedy(TestSquareCb):
    learner = {"type": "vw", "exploration": "epsilon_greedy"}  # noqa: RUF012


class TestBag(TestSquareCb):
    learner = {"type": "vw", "exploration": "bag"}  # noqa: RUF012


class TestCover(TestSquareCb):
    learner = {"type": "vw", "exploration": "cover"}  # noqa: RUF012


class Careless(Learner):
    learn = save = load = None

    def probabilities(self, contexts):
        return np.array([self.options["answer"]], float)


def careless(answer):
    policy = ModelPolicy(CustomLearnerConfig(type=f"{__name__}:Careless", options={"answer": answer}), seed=0)
    return policy.probabilities(Contexts([[1]], [("a", "b", "c")], [None]))[0]


@pytest.mark.parametrize(
    "answer", [[1, 1, 1], [1, 0, 0], [0, 0, 0], ["nan", -1, 2], [3, -1, 2], [1, "inf", 2]]
)
def test_any_answer_of_a_learner_is_served_as_a_distribution_above_the_floor(answer):
    assert careless(answer).sum() == pytest.approx(1)
    assert careless(answer).min() >= 0.01 / 3 - 1e-12


class Scoring(Learner):
    """It scores b highest, and answers for any of the actions without being asked again."""

    learn = save = load = probabilities = None

    def score_actions(self, contexts):
        scores = np.array([[1.0, 3, 2]])
        return scores, lambda available: available * scores / (available * scores).sum()

    def read_catalogue(self, contexts):
        self.offered = list(contexts.action_features[0])


def test_any_learner_may_score_a_slate_in_one_go_and_read_a_catalogue_early():
    policy = ModelPolicy(CustomLearnerConfig(type=f"{__name__}:Scoring"), 0, FeatureConfig(drop="secret"))
    probabilities_over = policy.probabilities_over(Contexts([[1]], [("a", "b", "c")], [None]))
    assert probabilities_over(np.array([[True, True, False]]))[0] == pytest.approx([0.25, 0.75, 0], abs=0.005)
    policy.read_catalogue(CatalogueItems("v", ["a"], ['{"size": 1, "secret": 2}']))
    assert policy.learner.offered == [{"size": 1}]


def test_an_answer_of_the_wrong_shape_is_refused():
    with pytest.raises(DataError, match=r"shape \(1, 1\), not \(1, 3\)"):
        careless([1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module:Mine", "cannot be imported.*PYTHONPATH"),
        ("pathlib:Path", "no subclass of Learner called Path"),
        ("banditflow:Learner", "lacks these methods: learn, load"),
    ],
)
def test_a_learner_that_cannot_be_used_says_why(name, message):
    with pytest.raises(ConfigError, match=message):
        ModelPolicy(CustomLearnerConfig(type=name), seed=0)


def test_the_contract_fails_a_learner_that_forgets_what_it_did_before_a_checkpoint(tmp_path):
    class Contract(testing.LearnerContract):
        learner = "tests.learners.own:Forgetful"

    with pytest.raises(AssertionError):
        Contract().test_a_trial_resumed_from_a_checkpoint_ends_as_an_undisturbed_one(tmp_path)


def test_vw_tells_rare_clicks_apart():
    """At its full learning rate, it would follow the last few clicks."""
    examples = testing._examples(people := [{"who": who} for who in "pqr"], ACTIONS, rows=9000)
    examples.reward[:] = np.random.default_rng(0).random(9000) < 0.01 + 0.02 * examples.reward
    policy, right = ModelPolicy(VowpalWabbitConfig(), seed=0), []
    for start in range(0, 9000, 500):
        policy.learn(examples[start : start + 500])
        right.append(policy.probabilities(testing._contexts(people)).diagonal())
    assert np.min(right[-6:]) > 0.8


def one_long_menu(rows):
    menus = [("1", "2", "3")] * rows
    menus[rows // 3] = tuple(map(str, range(1, 1001)))
    random = np.random.default_rng(0)
    contexts = Contexts([[row % 2] for row in range(rows)], menus, [None] * rows)
    return Examples(contexts, random.integers(3, size=rows), np.full(rows, 1 / 3), random.random(rows))


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "learner",
    [DefaultLearnerConfig(), VowpalWabbitConfig(), LegacyConfig()],
    ids=lambda settings: settings.type,
)
def test_one_long_menu_pads_no_other_row_in_training(learner):
    examples, policy = one_long_menu(3000), ModelPolicy(learner, seed=0)
    assert peak_bytes(lambda: policy.learn(examples)) < 3000 * 1000 * 8 / 2


def test_one_long_menu_pads_only_the_result_of_scoring():
    examples, policy = one_long_menu(8000), ModelPolicy(DefaultLearnerConfig(), seed=0)
    policy.learn(examples[:300])
    for answer in (policy.probabilities, policy.rewards):
        assert peak_bytes(lambda answer=answer: answer(examples.contexts)) < 1.3 * 8000 * 1000 * 8
    whole = policy.probabilities(examples.contexts)
    for row in (0, 8000 // 3, 7999):
        [alone] = policy.probabilities(examples.contexts[row : row + 1])
        np.testing.assert_allclose(whole[row], np.pad(alone, (0, 1000 - len(alone))), atol=1e-6)
