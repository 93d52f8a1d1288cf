"""Where units keep one action, only units that neither model learned are evidence."""

import random

import pytest

from banditflow.evaluation.outliers import winsorize
from banditflow.jobs.evaluate.comparer import MIN_UNITS
from banditflow.jobs.evaluate.judgement import _with_predictors
from banditflow.learners.policy import UniformPolicy
from banditflow.steps import evaluate, trials
from banditflow.steps.options import TrainOptions
from banditflow.store.reading import read_rows
from banditflow.store.rows import sample_prob
from tests.histories import fit, history, imported, judged, logged
from tests.importers.bring import rows_of
from tests.steps.fields import messages_in


def visits(hour, *, sticky, users=100, count=500, first_user=0):
    """Each user comes five times running, and the last of those rows is a test row."""
    rows = []
    for n, row in enumerate(history(hour, count)):
        user = first_user + n // 5 % users
        action = random.Random(user).choice("abc") if sticky else row["action"]
        rows.append(row | {"unit_id": f"user {user}", "action": action})
    return rows


def test_an_import_is_split_by_unit_and_all_its_test_rows_are_evidence(rig):
    rows = [row | {"sample_prob": None} for row in visits(0, sticky=True, users=200, count=600)]
    stored = rows_of(rig, imported(rig, [*rows, history(1, 1)[0] | {"sample_prob": None}]))
    assert all(row["sample_prob"] == sample_prob(row["unit_id"] or row["event_id"]) for row in stored)
    fit(rig)
    test_rows = sum(row["sample_prob"] > 0.8 for row in stored)
    assert judged(rig, against_logs=True)[1]["comparison"]["rows"] == test_rows > 0


def test_the_same_rows_without_ids_are_another_import_once_they_are_split_by_unit(rig):
    rows = [row | {"event_id": None} for row in visits(0, sticky=True, count=50)]
    by_row = imported(rig, rows)
    by_unit = imported(rig, [row | {"sample_prob": None} for row in rows])
    assert by_row.import_id != by_unit.import_id


@pytest.mark.parametrize("bring", [imported, lambda rig, rows: logged(rig, 0, rows)])
def test_rows_that_were_split_by_row_are_no_evidence(rig, bring):
    bring(rig, visits(0, sticky=True))
    fit(rig)
    for against_logs in (True, False):
        evaluation, candidate = judged(rig, against_logs=against_logs)
        assert candidate is None
        assert "all_units_learned" in messages_in(evaluation)


def test_a_few_units_that_keep_their_action_are_no_evidence(rig):
    imported(rig, [row | {"sample_prob": None} for row in visits(0, sticky=True, users=25)])
    fit(rig)
    evaluation, candidate = judged(rig, against_logs=True)
    assert candidate is None and messages_in(evaluation) == {"few_units": {"least": MIN_UNITS}}


def test_units_that_are_drawn_afresh_keep_their_evidence(rig):
    logged(rig, 0, visits(0, sticky=False))
    fit(rig)
    assert evaluate.plan(rig.store).history.units is None
    assert judged(rig)[1]["comparison"]["rows"] == 100


def test_a_unit_that_comes_once_a_window_is_known_from_the_windows_before(rig):
    rig.configure(gate={"min_rows": 1})
    logged(rig, 0, visits(0, sticky=True)[::5])
    fit(rig)
    logged(rig, 1, visits(1, sticky=True, first_user=70)[::5])
    assert judged(rig, against_logs=True)[1]["comparison"]["rows"] == 70


def test_an_imported_test_by_user_takes_no_evidence_from_logs_of_the_same_users(rig):
    imported(rig, visits(-1, sticky=True))
    logged(rig, 0, visits(0, sticky=False))
    fit(rig)
    assert judged(rig)[1]["comparison"]["rows"] == 100


@pytest.mark.parametrize(("sticky", "rows"), [(True, 0), (False, 100)])
def test_trials_are_compared_on_new_units_only(rig, sticky, rows):
    rig.configure(trials={"candidates": ["default", "vw"], "validation": 0.9})
    logged(rig, 0, visits(0, sticky=sticky))
    assert trials.plan(rig.store, TrainOptions()).validation.rows(rig.store) == rows


def test_the_shares_of_arms_are_counted_in_units_where_those_keep_their_action(rig):
    rows = [row | {"action_prob": None} for row in visits(0, sticky=True, count=1000)]
    heavy = [row | {"unit_id": "heavy", "action": "a"} for row in rows[500:]]
    assert imported(rig, rows[:500] + heavy, probability=1 / 3).rows == 1000


def test_the_gates_own_reward_model_never_predicts_a_unit_from_its_other_rows(rig):
    """It would know each user's reward under that user's arm, and so hide how much users differ."""
    imported(rig, [row | {"sample_prob": None} for row in visits(0, sticky=True)])
    fit(rig)
    evidence = read_rows(rig.store, evaluate.plan(rig.store).evidence, 1000)
    halves = _with_predictors(evidence, UniformPolicy(), winsorize(evidence.numbers("reward")), 2**28)
    one, other = (set(half.table["unit_id"].to_pylist()) for half, _ in halves)
    assert one and other and one.isdisjoint(other)
