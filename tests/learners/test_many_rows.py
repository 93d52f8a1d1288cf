import numpy as np
import pytest

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.default.sparse import ridge, training
from banditflow.learners.policy import ModelPolicy


def test_as_many_old_rows_are_left_out_as_new_ones():
    assert training.validation_rows(200_000, 0).reshape(4, -1).mean(axis=1) == pytest.approx(0.05, abs=0.005)


def test_rows_beyond_those_that_tune_are_learned(monkeypatch):
    monkeypatch.setattr(ridge, "TUNED_ROWS", 15_000)
    random, rows, users = np.random.default_rng(0), 30_000, 8000
    user, chosen = random.integers(users, size=rows), random.integers(200, size=rows)
    likes, menus = random.random(users), [(str(action),) for action in chosen]
    contexts = Contexts([{"user": f"u{number}"} for number in user], menus, [None] * rows)
    policy = ModelPolicy(DefaultLearnerConfig(), 0)
    policy.learn(Examples(contexts, 0 * chosen, np.ones(rows), likes[user] + random.normal(0, 0.4, rows)))
    early = np.flatnonzero(~np.isin(user, user[-15_000:]))
    assert np.corrcoef(policy.rewards(contexts)[early, 0], likes[user[early]])[0, 1] > 0.5
