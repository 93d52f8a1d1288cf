"""The contract that every learner keeps, as pytest tests.

class TestMine(LearnerContract):
    learner = "package.module:Class"
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Features
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.policy import ModelPolicy

__all__ = ["LearnerContract"]
_ACTIONS = ("first", "middle", "last")
_PEOPLE = [{"who": name} for name in "pqr"]
_OBSERVATIONS = {
    "arrays": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "unscaled": [{"p": 9e9, "q": 0.001}, {"p": 1e9, "q": 0.002}, {"p": 1e9, "q": 0.001}],
    "spaces": [{"city": "New York"}, {"city": "New"}, {"city": "York"}],
    "separators": [{"a|b": "12:30"}, {"a|b": "12:31"}, {"a|b": "東京\n|a x"}],
    "nested": [{"u": {"tags": ["x"]}}, {"u": {"tags": ["y"]}, "n": None}, {"z": "z", "n": 1e39}],
}


class LearnerContract:
    """Subclass it in a test module, and set `learner`. Set `uses_action_features` to False if it does not."""

    learner: ClassVar[str | dict[str, Any]]
    """As the key `learner` of an experiment file."""

    uses_action_features: ClassVar[bool] = True

    @pytest.mark.parametrize("observations", _OBSERVATIONS.values(), ids=_OBSERVATIONS)
    def test_the_first_and_last_action_are_each_learned_from_the_context(
        self, observations: list[Features]
    ) -> None:
        _require_choices(self._trained(_examples(observations, _ACTIONS)), _contexts(observations), _ACTIONS)

    def test_it_answers_for_any_eligible_actions_and_any_features(self) -> None:
        policy = self._trained(_examples([[0], [1]], ["first", "last"]))
        menus = [_ACTIONS, ("last",), ("last", "never seen"), ("middle", "first")]
        requests = Contexts([[0], [None], {"new": "x"}, []], menus, [None] * 4)
        answers = policy.probabilities(requests)
        np.testing.assert_allclose(answers.sum(axis=1), 1, atol=1e-12)
        np.testing.assert_array_equal(answers > 0, requests.eligible)

    def test_answers_repeat_alone_in_a_batch_after_loading_and_after_retraining(self, tmp_path: Path) -> None:
        examples = _examples([[0, 1], [1, 5], [2, 3]], _ACTIONS, rows=200)
        policy, requests = self._trained(examples), examples.contexts[:30]
        expected = policy.probabilities(requests)
        policy.save(tmp_path)
        loaded = ModelPolicy.load(tmp_path)
        alone = [loaded.probabilities(requests[row : row + 1])[0] for row in range(len(requests))]
        np.testing.assert_allclose(alone, expected, atol=1e-5)
        np.testing.assert_array_equal(self._trained(examples).probabilities(requests), expected)

    def test_a_trial_resumed_from_a_checkpoint_ends_as_an_undisturbed_one(self, tmp_path: Path) -> None:
        random = np.random.default_rng(0)
        examples = _examples(random.normal(size=(60, 3)).tolist(), random.choice(_ACTIONS, 60).tolist())
        undisturbed, disturbed = self._untrained(), self._untrained()
        metrics = list(islice(undisturbed.iterate(examples, 0), 6))
        done = len(metrics) // 2 or 1
        for _ in islice(disturbed.iterate(examples, 0), done):
            disturbed.probabilities(examples.contexts[:50])  # as a trial does, to estimate its reward
        disturbed.save(tmp_path)
        resumed = ModelPolicy.load(tmp_path)
        np.testing.assert_equal(
            len(list(islice(resumed.iterate(examples, done), 6 - done))), len(metrics) - done
        )
        np.testing.assert_allclose(
            resumed.probabilities(examples.contexts), undisturbed.probabilities(examples.contexts), atol=1e-5
        )

    def test_adding_reordering_and_retiring_actions_loses_nothing(self) -> None:
        requests = _contexts(_PEOPLE[::2], ("new", "last", "first"))
        _require_choices(self._trained(_examples(_PEOPLE, _ACTIONS)), requests, ["first", "last"])

    def test_an_action_never_seen_is_scored_by_its_features(self) -> None:
        if not self.uses_action_features:
            pytest.skip("this learner does not use the features of actions")
        random, topics, rows = np.random.default_rng(0), ["sport", "music", "food"], 3000
        likes, chosen = random.integers(3, size=(2, rows))
        described = [{"topic": topic} for topic in topics]
        menus = [tuple(f"{topic}-{row // 100}" for topic in topics) for row in range(rows)]
        contexts = Contexts([{"likes": topics[n]} for n in likes], menus, [described] * rows)
        policy = self._trained(
            Examples(contexts, chosen, np.full(rows, 1 / 3), (likes == chosen).astype(float))
        )
        requests = Contexts([{"likes": topic} for topic in topics], [("x", "y", "z")] * 3, [described] * 3)
        _require_choices(policy, requests, ["x", "y", "z"])

    @pytest.mark.parametrize(("scale", "shift"), [(5000, 0), (1, -1), (1e-4, 0)])
    def test_rewards_of_any_scale_and_sign(self, scale: float, shift: float) -> None:
        plain = _examples(_PEOPLE, _ACTIONS)
        policy = self._trained(replace(plain, reward=plain.reward * scale + shift))
        _require_choices(policy, _contexts(_PEOPLE), _ACTIONS)

    def test_a_tiny_probability_does_not_stop_it_adapting(self) -> None:
        examples = _examples(_PEOPLE[:1], ["last"], rows=3000)
        examples.chosen[0], examples.reward[0], examples.probability[0] = 0, 1, 1e-6
        _require_choices(self._trained(examples), _contexts(_PEOPLE[:1]), ["last"])

    @pytest.mark.parametrize("observation", [[], {}, [1]])
    def test_one_row_is_enough_to_train(self, observation: Features) -> None:
        policy = self._trained(_examples([observation], ["nothing pays"], rows=1))
        np.testing.assert_allclose(policy.probabilities(_contexts([observation])).sum(), 1)

    def _untrained(self) -> ModelPolicy:
        return ModelPolicy(Experiment(name="contract", store=".", learner=self.learner).learner, seed=1)

    def _trained(self, examples: Examples) -> ModelPolicy:
        policy = self._untrained()
        policy.learn(examples)
        return policy


def _contexts(observations: Sequence[Features], actions: tuple[str, ...] = _ACTIONS) -> Contexts:
    return Contexts(observations, [actions] * len(observations), [None] * len(observations))


def _examples(observations: Sequence[Features], best: Sequence[str], rows: int = 900) -> Examples:
    """Return uniform play on these observations, where the action `best[n]` pays for the n-th."""
    random = np.random.default_rng(0)
    which, chosen = random.integers(len(observations), size=rows), random.integers(len(_ACTIONS), size=rows)
    paid = [float(_ACTIONS[column] == best[n]) for n, column in zip(which, chosen, strict=True)]
    contexts = _contexts([observations[n] for n in which])
    return Examples(contexts, chosen, np.full(rows, 1 / len(_ACTIONS)), np.array(paid))


def _require_choices(policy: ModelPolicy, requests: Contexts, expected: Sequence[str]) -> None:
    columns = policy.probabilities(requests).argmax(axis=1)
    chosen = [menu[column] for menu, column in zip(requests.actions, columns, strict=True)]
    assert chosen == list(expected), f"its likeliest actions are {chosen}, not {list(expected)}"
