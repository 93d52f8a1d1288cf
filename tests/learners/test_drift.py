"""How both of the default learner's models allow for time."""

import numpy as np
import pytest

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.default.sparse.model import SparseModel
from banditflow.learners.policy import ModelPolicy

MENU, PERIODS, ROWS = ("a", "b", "c"), 8, 500
PERIOD = np.arange(PERIODS).repeat(ROWS)
SEGMENT = np.random.default_rng(0).integers(3, size=len(PERIOD))
both_models = pytest.mark.parametrize("sparse", [False, True])


def contexts(segments, sparse, menus=None):
    observed = [{"segment": [f"s{segment}"] if sparse else f"s{segment}"} for segment in segments]
    return Contexts(observed, menus or [MENU] * len(observed), [None] * len(observed))


def learned(chosen, chances, sparse, menus=None):
    reward = 1.0 * (np.random.default_rng(1).random(len(chosen)) < chances)
    policy = ModelPolicy(DefaultLearnerConfig(), 0)
    policy.learn(
        Examples(contexts(SEGMENT, sparse, menus), chosen, np.ones(len(chosen)), reward, periods=PERIOD)
    )
    assert isinstance(policy.learner.model, SparseModel) == sparse
    return policy


def shares(policy, sparse):
    return policy.probabilities(contexts(range(3), sparse))


@both_models
def test_the_newest_rows_correct_what_they_contradict(sparse):
    chosen = np.random.default_rng(2).integers(3, size=len(PERIOD))
    best = np.where(PERIOD < 6, SEGMENT, np.array([1, 0, 2])[SEGMENT])
    policy = learned(chosen, np.where(chosen == best, 0.7, 0.1), sparse)
    assert shares(policy, sparse).argmax(axis=1).tolist() == [1, 0, 2]


@both_models
@pytest.mark.parametrize("factor", [0.2, 2])
def test_a_new_base_rate_moves_the_predictions_and_no_choice(sparse, factor):
    chosen = np.where(PERIOD < 2, np.random.default_rng(2).integers(3, size=len(PERIOD)), SEGMENT)
    policy = learned(chosen, np.where(chosen == SEGMENT, 0.4, 0.1) * np.where(PERIOD < 6, 1, factor), sparse)
    assert shares(policy, sparse).diagonal().min() > 0.95
    assert policy.rewards(contexts(range(3), sparse)).diagonal() == pytest.approx(0.4 * factor, abs=0.08)


@both_models
def test_zeros_at_the_very_end_change_no_choice(sparse):
    chosen = np.where(PERIOD < 2, np.random.default_rng(2).integers(3, size=len(PERIOD)), SEGMENT)
    chances = np.where(chosen == SEGMENT, 0.9, 0.1)
    chances[-200:] = 0
    assert shares(learned(chosen, chances, sparse), sparse).diagonal().min() > 0.95


@both_models
def test_an_action_is_not_blamed_for_the_season_in_which_it_was_taken(sparse):
    random = np.random.default_rng(2)
    chosen = 1 * (random.random(len(PERIOD)) < np.where(PERIOD % 2, 0.9, 0.1))
    policy = learned(chosen, np.where(PERIOD % 2, 0.1, 0.6) + 0.1 * chosen, sparse)
    assert policy.probabilities(contexts(range(3), sparse, [MENU[:2]] * 3))[:, 1].min() > 0.8


@both_models
@pytest.mark.parametrize("ageing", [-0.1, 0.1])
def test_a_new_action_is_judged_by_how_others_did_when_they_were_new(sparse, ageing):
    menus = [tuple(f"story-{period + place}" for place in range(4)) for period in PERIOD.tolist()]
    chosen = np.random.default_rng(2).integers(4, size=len(PERIOD))
    policy = learned(chosen, 0.5 + ageing * (3 - chosen), sparse, menus)
    [[old, new]] = policy.probabilities(contexts([0], sparse, [(f"story-{PERIODS}", "new")]))
    assert (new > old) == (ageing < 0)
