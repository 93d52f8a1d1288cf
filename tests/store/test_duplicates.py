"""A decision that two data sets hold is learned once, and is evidence once or not at all."""

import random

import pytest

from banditflow.steps import deploy
from tests.histories import fit, history, imported, judged, logged, notes
from tests.rig import Rig, run_cycle

pytestmark = pytest.mark.slow

ROWS = history(0, 300)
COPIES = {
    "exact": lambda row: row,
    "in whole seconds": lambda row: row | {"timestamp": round(row["timestamp"])},
    "in minutes, with other features": lambda row: (
        row | {"timestamp": row["timestamp"] // 60 * 60, "observation": {"x": 1}}
    ),
    "with a date": lambda row: row | {"timestamp": row["timestamp"] // 86400 * 86400},
    "without a time": lambda row: (
        row | {"timestamp": None, "observation": row["observation"] | {"age": None}}
    ),
}


def lineage_rows(rig, model):
    inherited = model.parent and model.learner == "vw"
    return model.rows + (lineage_rows(rig, rig.state.models[model.parent]) if inherited else 0)


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.parametrize("copy", COPIES)
def test_each_decision_is_learned_or_evidence_once_in_either_order(tmp_path, learner, copy):
    draws = random.Random(0)  # the copies are split otherwise, and some are in the import alone
    copies = [COPIES[copy](row) | {"sample_prob": draws.random()} for row in ROWS[100:]]
    learned = {row["event_id"] for row in ROWS[:250] + copies if row["sample_prob"] <= 0.8}
    for order in (1, -1):
        rig = Rig(tmp_path / str(order), learner=learner)
        for add, *arguments in [(logged, 0, ROWS[:250]), (imported, copies)][::order]:
            add(rig, *arguments)
            model = fit(rig)
        assert lineage_rows(rig, model) == len(learned)
        assert "left out as repeated" in notes(rig, model)
        assert judged(rig, against_logs=True)[1]["comparison"]["rows"] == 300 - len(learned)


def test_an_import_of_what_was_learned_makes_no_new_model(rig, caplog):
    logged(rig.configure(learner="vw"), 0, ROWS)
    model = fit(rig)
    imported(rig, ROWS)
    assert fit(rig) == model
    assert "240 rows were left out as repeated" in caplog.text
    evaluation, result = judged(rig, against_logs=True)
    assert result["comparison"]["rows"] == 60
    assert "60 rows were left out as repeated" in evaluation.sentence


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.parametrize("time", [None, "2025-01-01"])
def test_files_that_number_their_rows_alike_hold_different_decisions(rig, learner, time):
    rig.configure(learner=learner, split=1)
    for seed in (1, 2, 1):  # the last is a longer export of the first
        rows = history(0, 200 + 50 * len(rig.state.imports), seed)
        imported(rig, [row | {"event_id": n + 1, "timestamp": time} for n, row in enumerate(rows)])
        model = fit(rig)
    assert lineage_rows(rig, model) == 300 + 250


def test_copies_of_what_the_live_model_learned_are_no_evidence(rig):
    logged(rig.configure(split=1), 0, ROWS)
    deploy.force(rig.store, fit(rig).id, "", "test")
    imported(rig, [row | {"timestamp": None} for row in ROWS])
    evaluation, result = judged(rig, against_logs=True)
    assert result is None and "no row but copies" in evaluation.sentence


def test_copies_of_learned_rows_do_not_choose_among_trials(rig):
    rig.configure(trials={"candidates": ["default", "vw"]})
    logged(rig, 0, [row | {"sample_prob": 0.1} for row in ROWS[:200]])
    imported(rig, [row | {"timestamp": None, "sample_prob": 0.85} for row in ROWS])
    assert "on 100 rows. In those rows, 200 rows were left out" in run_cycle(rig.store)[1].sentence
