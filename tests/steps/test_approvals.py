"""Proposals that wait for a person: what the ledger records, and what `status` and the page show."""

import json

import pytest

from banditflow.monitoring.summary import ExperimentSummary
from banditflow.report.page import render
from banditflow.steps import approve, deploy
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.records import Serving
from banditflow.times import now
from tests.cli.conftest import command as command
from tests.rig import HOUR, Rig


def ask(rig, name):
    approval = Approval(
        id=name,
        evaluation_id=f"evaluation-{name}",
        model_id=f"model-{name}",
        serving=Serving(live=f"model-{name}"),
        against_revision=rig.state.serving.revision,
        asked_by=Actor(kind="run", dag_id="test", run_id=f"run of {name}"),
        task_id="approve",
        asked=rig.clock.time,
        deadline=rig.clock.time + HOUR,
    )
    return approve.ask(rig.store, approval)


def answer(rig, approval, person, approved=True):
    return approve.answer(rig.store, approval, approved=approved, person=person, at=rig.clock.time)


def recorded(rig):
    events = (entry.event for entry in rig.store.ledger.history())
    return [(event.id, event.state, event.person) for event in events if event.kind == "approval"]


def shown(rig):
    return [
        (line["state"], line["person"], line["withdrawn_by"])
        for line in ExperimentSummary(rig.store).as_json()["approvals"]
    ]


@pytest.mark.parametrize(
    ("person", "approved", "outcome"),
    [("mei", True, "approved"), ("mei", False, "rejected"), (None, False, "timed_out")],
)
def test_the_first_outcome_is_recorded_with_its_person_and_stands(rig, person, approved, outcome):
    approval = ask(rig, "x")
    assert shown(rig) == [("waiting", None, None)]
    ended = answer(rig, approval, person, approved)
    assert answer(rig, approval, "late", not approved) == ask(rig, "x") == ended
    assert recorded(rig) == [("x", "waiting", None), ("x", outcome, person)]
    assert (shown(rig), ended.ended) == ([(outcome, person, None)], rig.clock.time)


def test_a_newer_proposal_withdraws_the_one_before_whose_answer_and_retry_change_nothing(rig):
    first, _ = ask(rig, "x"), ask(rig, "y")
    assert answer(rig, first, "mei").state == ask(rig, "x").state == "withdrawn"
    assert recorded(rig) == [("x", "waiting", None), ("x", "withdrawn", None), ("y", "waiting", None)]
    assert shown(rig) == [("withdrawn", None, "proposal"), ("waiting", None, None)]


def test_of_two_proposals_that_race_only_one_waits(rig, monkeypatch):
    other, journal = Rig(rig.folder), rig.store.ledger._journal
    write = journal.write

    def lose_once(number, raw):
        monkeypatch.undo()
        ask(other, "y")
        return write(number, raw)

    monkeypatch.setattr(journal, "write", lose_once)
    ask(rig, "x")
    assert recorded(rig) == [("y", "waiting", None), ("y", "withdrawn", None), ("x", "waiting", None)]


@pytest.mark.parametrize("person", ["mei", None])
def test_a_change_to_what_is_served_withdraws_the_proposal_but_recovery_does_not(rig, person):
    approval = ask(rig, "x")
    deploy.set_exploration(rig.store, 0.5, None, "monitor")
    assert shown(rig) == [("waiting", None, None)]
    deploy.set_frozen(rig.store, True, "", "request", by=Actor(kind="command", person="omar"))
    assert shown(rig) == [("withdrawn", "omar", "freeze")]
    answer(rig, approval, person)
    assert recorded(rig)[-1] == ("x", "withdrawn", "omar")


def test_a_proposal_whose_run_is_gone_waits_only_until_its_deadline(rig):
    ask(rig, "x")
    rig.clock.time += 2 * HOUR
    deploy.set_frozen(rig.store, True, "", "request")
    assert shown(rig) == [("timed_out", None, None)]
    ask(rig, "y")
    assert recorded(rig)[1:] == [("x", "timed_out", None), ("y", "waiting", None)]


def test_an_answer_that_airflow_took_just_past_the_deadline_counts(rig):
    approval = ask(rig, "x")
    rig.clock.time += 1.001 * HOUR
    assert answer(rig, approval, "mei").state == "approved"


def test_an_answer_is_recorded_although_its_question_never_was(rig, tmp_path):
    answer(rig, ask(Rig(tmp_path / "elsewhere"), "x"), "mei")
    assert recorded(rig) == [("x", "approved", "mei")]


def test_status_and_the_page_show_what_waits_and_who_answered(rig, command):
    rig.clock.time = now()
    answer(rig, ask(rig, "x"), "[bold]mei", approved=False)
    waiting = ask(rig, "y")
    text = command("status", rig.config)
    assert "[bold]mei rejected" in text and waiting.sentence in text
    lines = json.loads(command("status", rig.config, "--json"))["approvals"]
    assert [(line["state"], line["asked_by"]["run_id"]) for line in lines] == [
        ("rejected", "run of x"),
        ("waiting", "run of y"),
    ]
    assert waiting.sentence in render(rig.store, "plotly.js")
