"""The first model is held to whatever made the logs."""

import random

import pytest

from banditflow.steps import deploy
from banditflow.store.ledger.records import Canary, Serving
from tests.histories import fit, history, imported, judged, logged
from tests.rig import hours


def from_a_rule(count=1500):
    """The rule knows the segment, which is not logged, and takes its action four times in five."""
    draws, rows = random.Random(5), []
    for row in history(0, count):
        best = row["observation"]["segment"]
        action = draws.choices("abc", [0.8 if action == best else 0.1 for action in "abc"])[0]
        chance = 0.8 if action == best else 0.1
        rows.append(
            row
            | {
                "observation": [draws.random()],
                "action": action,
                "action_prob": chance,
                "reward": int(action == best),
            }
        )
    return rows


@pytest.mark.parametrize("bring", [imported, lambda rig, rows: logged(rig, 0, rows)])
def test_it_is_rejected_if_it_surely_earns_less(rig, bring):
    bring(rig, from_a_rule())
    model = fit(rig)
    evaluation, _ = judged(rig)
    assert (evaluation.verdict, evaluation.proposal) == ("reject", None)
    assert rig.store.outputs.get(evaluation.id).result["against_logs"]["comparison"]["high"] < 0
    assert judged(rig.configure(gate=False))[0].proposal.live == model.id


def test_over_uniform_logs_it_goes_live_unproved(rig):
    logged(rig, 0, [row | {"observation": [0]} for row in history(0, 100)])
    model = fit(rig)
    evaluation, candidate = judged(rig)
    assert candidate["comparison"]["verdict"] == "not_enough_evidence"
    assert deploy.apply(rig.store, evaluation, "test").serving.live == model.id


def test_once_a_canary_has_become_the_first_model_the_next_needs_proof(rig):
    logged(rig, 0, history(0))
    evaluation, _ = judged(rig, model_id=(first := fit(rig)).id)
    canary = Canary(
        model_id=first.id, share=0.5, stage=0, first_revision=1, stage_revision=1, after=hours(0).end
    )
    deploy.apply(rig.store, evaluation.model_copy(update={"proposal": Serving(canary=canary)}), "test")
    rig.configure(learner={"floor": 0.4}).cycle(
        1, pay=lambda seen, action: int(action == seen_as(seen)), sent=lambda seen: {"segment": seen_as(seen)}
    )
    assert rig.state.serving.live == first.id


def seen_as(observation):
    return "ab"[observation[0] > 0]
