"""What an evaluation reads, and what it says when there is nothing to read."""

import tracemalloc

import pytest

from banditflow.jobs.train.trial import Validation
from banditflow.steps import deploy, evaluate, train_plan
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_model
from tests.histories import fit, history, imported, judged, logged
from tests.rig import Rig, hours
from tests.steps.fields import messages_in


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.slow
def test_one_long_menu_pads_no_other_row(tmp_path, learner):
    peaks = []
    for width in (3, 1000):
        rig = Rig(tmp_path / str(width), learner=learner)
        rows = [row | {"sample_prob": 0.1 if n < 200 else 0.9} for n, row in enumerate(history(0, 2000))]
        rows[-1] |= {"actions": [*"abc", *map(str, range(width - 3))], "action_prob": 1 / width}
        logged(rig, 0, rows)
        taught = train_plan.plan(rig.store, TrainOptions()).parts
        fit(rig)
        tracemalloc.start()
        _, candidate = judged(rig, against_logs=True)
        validation = Validation(parts=evaluate.plan(rig.store).evidence, taught=taught)
        assert candidate["comparison"]["rows"] == validation.rows(rig.store) == 1800
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1800 * 1000 * 8 / 4  # a quarter of one padded matrix


def test_without_evidence_the_true_cause_is_named(rig):
    def causes():
        return list(messages_in(judged(rig, against_logs=True)[0]))

    imported(rig, [row | {"action_prob": None} for row in history(-1, 100)], without_probabilities=True)
    fit(rig)
    assert causes() == ["no_probabilities"]
    logged(rig, 0, history(0, 100))
    fit(rig, split=1)
    assert causes() == ["none_held_out"]
    deploy.exclude(rig.store, hours(-1, 1), "bots")
    assert causes() == ["no_data"]


def test_the_baseline_rule_is_judged_only_where_its_action_is_known(rig):
    logged(rig.configure(baseline={}), 0, history(0, 100))
    deploy.force(rig.store, fit(rig).id, "", "first")
    deploy.rollback(rig.store, "baseline", "", "second")
    logged(rig, 1, history(1, 100))
    fit(rig)
    assert "no_baseline_action" in messages_in(judged(rig)[0])


def test_a_reward_model_does_not_read_a_dropped_field(tmp_path):
    """Older logs hold the outcome as a feature. A reward model that read it would flatter every policy."""
    rig = Rig(tmp_path, learner="vw", features={"drop": ["clicked"]})
    rows = [row | {"observation": row["observation"] | {"clicked": row["reward"]}} for row in history(0)]
    logged(rig, 0, rows)
    taught = train_plan.plan(rig.store, TrainOptions()).parts
    model = load_model(rig.store.outputs, fit(rig).id)
    evidence = evaluate.plan(rig.store).evidence
    assert Validation(parts=evidence, taught=taught).reward(rig.store, model) > 0.9
    assert judged(rig)[1]["estimates"]["dm"]["value"] > 0.9
