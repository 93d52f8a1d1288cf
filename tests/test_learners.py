"""One contract for every learner."""

import numpy as np
import pytest

from banditflow import Contexts, Learner, testing
from banditflow.errors import ConfigError, DataError
from banditflow.learners.policy import Policy
from banditflow.settings import OwnLearner


class TestDefault(testing.LearnerContract):
    learner = "default"


class TestSquareCb(testing.LearnerContract):
    learner = "vw"

    def test_it_continues_from_its_parent(self, tmp_path):
        self._trained(testing._taught([{"who": "p"}, {"who": "q"}], ["last", "middle"])).save(tmp_path)
        child = Policy.load(tmp_path)
        child.learn(testing._taught([{"who": "q"}, {"who": "new"}], ["middle", "first"], rows=300))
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
    policy = Policy(OwnLearner(type=f"{__name__}:Careless", options={"answer": answer}), seed=0)
    return policy.probabilities(Contexts([[1]], [("a", "b", "c")], [None]))[0]


@pytest.mark.parametrize("answer", [[1, 1, 1], [1, 0, 0], [0, 0, 0], ["nan", -1, 2]])
def test_any_answer_of_a_learner_is_served_as_a_distribution_above_the_floor(answer):
    assert careless(answer).sum() == pytest.approx(1)
    assert careless(answer).min() >= 0.01 / 3 - 1e-12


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
        Policy(OwnLearner(type=name), seed=0)


def test_the_contract_fails_a_learner_that_forgets_what_it_did_before_a_checkpoint(tmp_path):
    class Contract(testing.LearnerContract):
        learner = "tests.learners:Forgetful"

    with pytest.raises(AssertionError):
        Contract().test_a_trial_resumed_from_a_checkpoint_ends_as_an_undisturbed_one(tmp_path)
