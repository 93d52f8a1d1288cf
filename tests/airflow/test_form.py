"""What the trigger form refuses, and what a task's log then says. See also tests/browser/test_form.py."""

import re

import pytest
from airflow.models.asset import AssetEvent
from airflow.sdk import Param, get_current_context
from airflow.sdk.exceptions import ParamValidationError
from airflow.utils.session import create_session
from sqlalchemy import select

from banditflow import continual_learning_dag
from banditflow.airflow.form import Form, form_params
from banditflow.airflow.operators.approve import ApproveDeployOperator
from banditflow.errors import ConfigError
from banditflow.steps import deploy
from banditflow.times import now
from tests.airflow.test_dag import green
from tests.airflow.test_dag import run as run
from tests.rig import hours

pytestmark = pytest.mark.xdist_group("dag")


@pytest.fixture
def two(rig, run):
    """The ids of two models that went live in turn."""
    rig.configure(gate=False, learner="vw")
    rig.cycle(0, events=40), rig.cycle(1, events=40)
    return list(rig.state.models)


def test_a_number_that_is_too_large_is_refused_and_never_lowered():
    params = form_params()
    assert [name for name, param in params.items() if {"minimum", "maximum"} & set(param.schema)] == []
    assert params["split"].resolve(1) == 1
    for name, value in {"split": 80, "last_hours": 100_001}.items():
        with pytest.raises(ParamValidationError, match=f"{value} is greater than the maximum"):
            params[name].resolve(value)


@pytest.mark.slow
def test_a_model_in_the_form_is_found_by_its_number_or_refused_with_its_field(rig, two):
    def ids(**fields):
        return Form.filled(fields).with_ids(rig.store.ledger.id_of)

    assert [ids(parent=name).parent for name in (2, "2", " #2", two[1])] == [two[1]] * 4
    back = ids(action="rollback", model_id="uniform", rollback_from="#1")
    assert (back.model_id, back.rollback_from) == ("uniform", two[0])
    for fields, field in [
        ({"parent": "#9"}, 'parent ("Parent model"'),
        ({"model_id": "#9"}, 'model_id ("Model"'),
        ({"rollback_from": "#9", "action": "rollback"}, 'rollback_from ("Roll back from"'),
    ]:
        with pytest.raises(ConfigError, match=rf"{re.escape(field)}.* no model '#9'\. Nearest: #2, #1\."):
            ids(**fields)


@pytest.mark.slow
def test_an_unknown_model_ends_the_run_at_once_and_a_known_one_is_logged_by_its_number(rig, two, run, capsys):
    states = run(parent="9")
    assert (states["wait_for_window"], states["join"]) == ("failed", "upstream_failed")
    assert "Nearest: #2, #1." in capsys.readouterr().out
    assert "deploy" in green(run(model_id="#1"))
    output = capsys.readouterr().out
    assert all(
        words in output for words in ("will evaluate #1, then", "Promote #1. The gate", "3 serves #1.")
    )


@pytest.mark.slow
def test_operators_take_a_number(rig, two, run):
    source = f"""
from airflow.sdk import DAG
with DAG("by_number", default_args={{"config": {str(rig.config)!r}}}):
    TrainModelOperator(task_id="train", parent=1, split=0.5) >> [
        EvaluateModelOperator(task_id="evaluate", model_id="#3"),
        DeployModelOperator(task_id="deploy", model_id=1, force=True, reason="why not"),
    ]
"""
    assert len(green(run(source=source))) == 3
    third = rig.store.ledger.model(3)
    assert (third.parent, rig.state.serving.live) == (two[0], two[0])
    assert list(rig.state.evaluations.values())[-1].model_id == third.id


@pytest.mark.slow
def test_an_exclusion_is_green_and_warns_and_undoing_none_says_so(rig, two, run, capsys):
    span = hours(1).model_dump(mode="json")
    assert green(run(action="include", **span)) == {"wait_for_window"}
    assert f"Nothing changes. {hours(1)} is not excluded." in capsys.readouterr().out

    assert green(run(action="exclude", **span)) == {"wait_for_window", "deploy"}
    output = capsys.readouterr().out
    assert re.search(rf"info.*{hours(1)} is excluded: later models", output)
    assert re.search(r"warning.*#2 learned from that range, and is still served", output)
    assert green(run(action="include", **span)) == {"wait_for_window", "deploy"}
    assert rig.state.excluded == []
    with create_session() as session:
        events = session.scalars(select(AssetEvent).where(AssetEvent.source_dag_id == rig.folder.name))
        assert [event for event in events if event.source_task_id == "deploy"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "person", "freezes", "outcome"),
    [
        ("Approve", "on-call", (), ("approved", "on-call")),
        ("Reject", "on-call", (), ("rejected", "on-call")),
        ("Reject", None, (), ("timed_out", None)),
        ("Approve", "on-call", (True, False), ("withdrawn", None)),
    ],
)
def test_an_answer_is_recorded_and_only_a_yes_that_stands_deploys(
    rig, run, monkeypatch, option, person, freezes, outcome
):
    stray = {"approval_id": "another", "chosen_options": ["Approve"], "responded_by_user": {"name": "x"}}
    answer = {"chosen_options": [option], "responded_by_user": person and {"id": "7", "name": person}}
    events = [stray, answer]

    def resume_at_once(task, trigger, method_name):
        """`dag.test` cannot run the trigger of an approval. tests/live does."""
        for frozen in freezes:
            deploy.set_frozen(rig.store, frozen, "", "meanwhile")
        event = events.pop(0) | {"params_input": {}, "responded_at": now()}
        return getattr(task, method_name)(get_current_context(), event)

    monkeypatch.setattr(ApproveDeployOperator, "defer", resume_at_once)
    rig.configure(learner="vw", deploy={"approval": True}).serve(0, events=40)
    done = green(run(1, force=True))
    [approval] = rig.state.approvals.values()
    assert ((approval.state, approval.person), approval.asked_by.person) == (outcome, "dag_test")
    assert ("deploy" in done) == bool(rig.state.serving.live) == (approval.state == "approved")


def test_the_form_is_the_dags_alone_and_its_owners_params_win(rig):
    params = {"mine": Param(type="string"), "stop_after": "join"}
    dag = continual_learning_dag(rig.configure(schedule=None).config, params=params)
    assert list(dag.params) == [*form_params(), "mine"]
    assert dag.params["stop_after"] == "join"
    assert "split" not in dag.get_task("train").params
