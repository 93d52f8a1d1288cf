"""Models that released versions wrote must answer as they did, for good.

Never rewrite one. To add those of another release, run with its code:
python -m tests.promises.test_stored_models NAME
"""

import json
import sys

import numpy as np
import pytest

from banditflow import Contexts, Examples, Experiment
from banditflow.learners.policy import ModelPolicy
from tests.rig import DATA

MODELS = DATA / "models"
LEARNERS = {"default": "default", "vw": "vw", "own": "include.learners.linear:Linear"}
MENU = ("soup", "salad")


def visits(rows, seed, member=lambda random: {"member": True}):
    """With every shape whose reading has changed since format 1 began."""
    random = np.random.default_rng(seed)
    observations = [
        {
            "day": [{"weather": ["cold", "warm"][weather]}, {"hour": hour}],
            "cart": [{"price": hour % 7}, {"price": 9}],
            "_text": ["tent", "cheap tent"][hour % 2],
            "email": f"customer-{hour % 3}@example.com",
            **({"phone": 1} if hour > 12 else {}),
            **member(random),
        }
        for weather, hour in random.integers([2, 24], size=(rows, 2)).tolist()
    ]
    described = [[{"served": "hot"}, {"spoon": True}], [{"served": "cold"}]]
    return Contexts(observations, [MENU] * rows, [described] * rows)


def by_weather(contexts):
    return np.array([row["day"][0]["weather"] == "warm" for row in contexts.observations], int)


def taught(contexts, best):
    chosen = np.random.default_rng(9).integers(2, size=len(contexts))
    return Examples(contexts, chosen, np.full(len(contexts), 0.5), (chosen == best).astype(float))


def answers(policy):
    later = visits(20, seed=1)
    rewards = policy.rewards(later)
    return [policy.probabilities(later).tolist(), [] if rewards is None else rewards.tolist()]


def write_models(folder):
    for name, learner in LEARNERS.items():
        policy = ModelPolicy(Experiment(name="old", store=".", learner=learner).learner, seed=0)
        policy.learn(taught(contexts := visits(150, seed=0), by_weather(contexts)))
        (folder / name).mkdir(parents=True)
        policy.save(folder / name)
        (folder / f"{name}.json").write_text(json.dumps(answers(policy)))


def require_old_answers(policy, name):
    expected = json.loads((MODELS / "format-1" / f"{name}.json").read_text())
    for answer, stored in zip(answers(policy), expected, strict=True):
        np.testing.assert_allclose(answer, stored, rtol=0, atol=1e-6)  # processors differ in the last bits


@pytest.mark.parametrize("name", LEARNERS)
def test_a_released_model_answers_as_it_did(name):
    require_old_answers(ModelPolicy.load(MODELS / "format-1" / name), name)


def test_the_child_of_a_released_vw_model_keeps_what_its_parent_knew(tmp_path):
    child, later = ModelPolicy.load(MODELS / "format-1/vw"), visits(200, seed=3)
    child.learn(taught(contexts := visits(12, seed=2), by_weather(contexts)))
    child.save(tmp_path)
    assert (ModelPolicy.load(tmp_path).probabilities(later).argmax(axis=1) == by_weather(later)).mean() > 0.95


def test_the_child_of_a_released_vw_model_learns_from_what_was_constant_for_its_parent():
    contexts = visits(1500, seed=2, member=lambda random: {"member": True} if random.random() < 0.5 else {})
    best = np.array(["member" in row for row in contexts.observations], int)
    child = ModelPolicy.load(MODELS / "format-1/vw")
    child.learn(taught(contexts, best))
    assert (child.probabilities(contexts[:200]).argmax(axis=1) == best[:200]).mean() > 0.95


if __name__ == "__main__":
    write_models(MODELS / sys.argv[1])
