import numpy as np
import pytest

from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.store.ledger.records import Canary, Serving
from tests.rig import START
from tests.serving.servers import two_models

DECISIONS = 100_000


def test_a_lone_request_is_logged_as_it_is_in_a_batch(rig):
    first, second = two_models(rig)
    canary = Canary(model_id=second, share=0.3, stage=0, first_revision=1, stage_revision=1, after=START)
    decider = Decider(rig.store)
    decider.load(Serving(revision=1, live=first, canary=canary, explore=0.5), rig.store.outputs)
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 2)).tolist()
    requests = [DecisionRequest(observation=seen, event_id=n) for n, seen in enumerate(observations)]
    for request, batched in zip(requests, decider.decide(requests), strict=True):
        chances = {key: pytest.approx(batched[key], abs=1e-10) for key in ("action_prob", "action_probs")}
        assert decider.decide([request]) == [batched | chances]


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.slow
def test_actions_are_taken_as_often_as_their_logged_probabilities_say(rig, share):
    first, second = two_models(rig)
    canary = share and Canary(
        model_id=second, share=share, stage=0, first_revision=1, stage_revision=1, after=START
    )
    decider = Decider(rig.store)
    decider.load(Serving(revision=1, live=first, canary=canary or None), rig.store.outputs)
    observations = np.random.default_rng(0).uniform(-1, 1, (DECISIONS, 2)).tolist()
    lines = decider.decide(
        [DecisionRequest(observation=seen, event_id=n) for n, seen in enumerate(observations)]
    )

    logged = np.array([line["action_probs"] for line in lines])
    taken = np.array([[line["action"] == action for action in "abc"] for line in lines])
    assert logged[taken].tolist() == [line["action_prob"] for line in lines]
    assert logged.min() >= 0.01 / 3 - 1e-9
    assert np.allclose(logged.sum(axis=1), 1, atol=1e-9, rtol=0)
    # For each action where it is rare and where it is likely, in training rows and in test rows.
    trains = np.array([line["sample_prob"] <= 0.8 for line in lines])
    for action in range(3):
        chance = logged[:, action]
        for rows in (chance < 0.05, chance >= 0.05, trains, ~trains):
            deviation = np.sqrt((chance[rows] * (1 - chance[rows])).sum())
            assert abs(taken[rows, action].sum() - chance[rows].sum()) <= 3.5 * deviation
    assert np.mean([line["model_id"] == second for line in lines]) == pytest.approx(share, abs=0.004)
