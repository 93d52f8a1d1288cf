"""What the default learner promises beyond the contract of all learners."""

import numpy as np
import pytest

from banditflow.learners import training
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.model import RewardModel

MENU = ("a", "b", "c")


def uniformly_logged(seen, expected, menu=MENU):
    random, rows = np.random.default_rng(1), len(seen)
    chosen = random.integers(len(menu), size=rows)
    reward = (random.random(rows) < expected[np.arange(rows), chosen]).astype(float)
    contexts = Contexts(seen.tolist(), [menu] * rows, [None] * rows)
    return Examples(contexts, chosen, np.full(rows, 1 / len(menu)), reward)


def best_actions(model, contexts):
    return model.score(contexts)[0].argmax(axis=1)


@pytest.fixture
def seen():
    return np.random.default_rng(0).normal(size=(3000, 4))


def test_old_rows_are_dropped_when_the_best_actions_change(seen):
    best = (np.digitize(seen[:, 0], [-0.4, 0.4]) + (np.arange(3000) >= 2600)) % 3
    examples = uniformly_logged(seen, np.eye(3)[best])
    chosen = best_actions(training.train(examples, 0), examples.contexts[2600:])
    assert np.mean(chosen == best[2600:]) > 0.9


def test_old_rows_are_kept_when_only_the_base_rate_moves(seen):
    best = np.digitize(np.sin(3 * seen[:, 0]), [-0.4, 0.4])
    examples = uniformly_logged(seen, 0.5 * np.eye(3)[best] + 0.5 * (np.arange(3000) >= 2850)[:, None])
    model = training.train(examples, 0)
    assert np.mean(best_actions(model, examples.contexts) == best) > 0.7
    newest = model.schema.mean + model.schema.deviation * model.score(examples.contexts)[0].mean()
    assert newest == pytest.approx(0.5 / 3 + 0.5, abs=0.1)


def test_useless_features_do_not_hide_a_curved_rule():
    seen = np.random.default_rng(0).normal(size=(3000, 30))
    best = np.digitize(np.hypot(seen[:, 3], seen[:, 17]), [0.9, 1.5])
    examples = uniformly_logged(seen, np.eye(3)[best])
    chosen = best_actions(training.train(examples[:2500], 0), examples.contexts[2500:])
    assert np.mean(chosen == best[2500:]) > 0.8


def test_an_action_never_tried_is_the_least_sure(seen):
    model = training.train(uniformly_logged(seen, np.eye(3)[np.digitize(seen[:, 0], [-0.4, 0.4])]), 0)
    errors = model.score(Contexts([[0.0] * 4], [(*MENU, "new")], [None]))[1][0]
    assert errors[3] > 2 * errors[:3].max()


def test_rows_beyond_the_sample_and_actions_beyond_the_heads_are_served(seen, monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_ROWS", 400)
    monkeypatch.setattr(training, "BATCH_ROWS", 64)
    monkeypatch.setattr(training, "MAX_HEADS", 2)
    best = np.digitize(seen[:, 0], [-0.4, 0.4])
    examples = uniformly_logged(seen, np.eye(3)[best])
    model = training.train(examples, 0)
    assert len(model.schema.actions) == 2
    with_head = np.isin(np.array(MENU)[best], model.schema.actions)
    assert np.mean(best_actions(model, examples.contexts)[with_head] == best[with_head]) > 0.9


def test_trees_learn_from_a_missing_value_and_survive_saving(seen, tmp_path):
    seen[::2, 2] = np.nan
    best = np.isnan(seen[:, 2]) * 1
    seen[1::2, 2] **= 3  # most lie near the average, where regressions put the missing
    examples = uniformly_logged(seen, np.eye(3)[best])
    training.train(examples, 0).save(tmp_path)
    model = RewardModel.load(tmp_path)
    assert model.trees
    assert np.mean(best_actions(model, examples.contexts) == best) > 0.99
    alone = model.score(examples.contexts[5:6])[0]
    assert alone == pytest.approx(model.score(examples.contexts)[0][5:6], abs=1e-9)
