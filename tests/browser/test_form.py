"""Stepping in from the trigger form, and reading the tasks' logs, in Chromium on a live Airflow."""

import os
from types import SimpleNamespace

import pytest

from banditflow.demo import home
from banditflow.times import now
from tests.browser.pages import chromium, pick_time, screenshot
from tests.live.airflow import Run, running
from tests.rig import Rig, hours

pytestmark = pytest.mark.skipif("BANDITFLOW_BROWSER" not in os.environ, reason="needs .ci/suites/browser.sh")
HELD = """
import time
from airflow.sdk import DAG, task

with DAG("held"):
    task(lambda: print("under way") or time.sleep(600), task_id="hold")()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project = tmp_path_factory.mktemp("form")
    settings = {"schedule": None, "gate": False, "learner": "vw", "deploy": {"approval": True}}
    rig = Rig(project / "include" / "experiments", name="offers", rewards={"wait": "1h"}, **settings)
    for hour in range(3):
        rig.cycle(hour, events=60)
    home.write(project / "dags" / "held.py", HELD)
    with running(project) as airflow, chromium() as page:
        airflow.await_dag("offers")
        yield SimpleNamespace(rig=rig, airflow=airflow, page=page)


def submit(site, action=None, section=None, times=(), **fields):
    """Fill in the form and send it. Gives Airflow's answer."""
    page = site.page
    page.goto(f"{site.airflow.url}/dags/offers")
    page.get_by_role("button", name="Trigger").first.click()
    dialog = page.get_by_role("dialog").first
    if action:
        dialog.get_by_role("combobox", name="What to do").click()
        page.get_by_role("option", name=action).click()
    if reason := fields.pop("reason", None):
        dialog.locator("[name=element_reason]").fill(reason)
    if section:
        dialog.get_by_role("button", name=section, exact=True).click()
    for moment in times:
        pick_time(page, dialog, moment)
    for name, value in fields.items():
        dialog.locator(f"[name=element_{name}]").fill(value)
        page.keyboard.press("Tab")
    screenshot(page, f"form-{'-'.join(fields)}")
    with page.expect_response(lambda sent: sent.request.method == "POST" and "dagRuns" in sent.url) as answer:
        dialog.get_by_role("button", name="Trigger").last.click()
    return answer.value


def started(site, *choices, **fields):
    answer = submit(site, *choices, **fields)
    assert answer.ok, answer.text()
    return Run(site.airflow, answer.json())


def shows(site, run, task, words):
    """Open a task's log, and wait for these words."""
    site.page.goto(f"{site.airflow.url}/dags/{run.dag}/runs/{run.id}/tasks/{task}")
    site.page.get_by_text(words).first.wait_for()
    screenshot(site.page, f"log-{task}")


def test_a_split_of_80_is_refused_in_the_dialog(site):
    assert submit(site, None, "Training", split="80").status == 400
    assert site.page.get_by_text('only if you tick "Override parameters on existing runs"').count() == 1
    site.page.get_by_text("split: 80 is greater than the maximum of 1").wait_for()
    screenshot(site.page, "refusal")


def test_a_mistake_in_the_form_ends_the_log_in_advice_that_fits_the_screen(site):
    run = site.airflow.trigger("offers", end="2999-01-01T00:00:00Z")
    assert run.finish("failed")["wait_for_window"] == "failed"
    shows(site, run, "wait_for_window", "in the future")
    advice = site.page.locator("[data-index]", has_text="in the future")
    assert '"End"' in advice.inner_text()
    right_edge = """(line) => {
      const text = document.createTreeWalker(line, NodeFilter.SHOW_TEXT), range = new Range();
      let edge = 0;
      while (text.nextNode()) {
        range.selectNode(text.currentNode);
        edge = Math.max(edge, range.getBoundingClientRect().right);
      }
      return edge;
    }"""
    assert advice.evaluate(right_edge) < site.page.viewport_size["width"]
    assert site.page.get_by_text("task_runner.py").count() == 0  # a traceback's first line


def test_a_red_task_names_the_model_by_its_number(site):
    run = site.airflow.trigger("offers", action="rollback", rollback_from="uniform")
    assert run.finish("failed")["deploy"] == "failed"
    shows(site, run, "deploy", "roll back from #3.")
    assert site.page.get_by_text("task_runner.py").count() == 0


def test_a_rollback_by_numbers(site):
    run = started(site, "Roll back", "Deploy or roll back", model_id="#2", rollback_from="3", reason="worse")
    assert run.finish()["deploy"] == "success"
    change = site.rig.state.deployments[-1]
    assert (change.cause, change.reason) == ("rollback", "worse")
    assert change.serving.live == site.rig.store.ledger.model(2).id
    shows(site, run, "deploy", "serves #2.")


def test_an_exclusion_of_what_the_live_model_learned_is_green_and_warns(site):
    run = started(site, "Exclude", "Data", reason="bots", times=(hours(0).start, hours(0).end))
    assert run.finish()["deploy"] == "success"
    assert [(exclusion.span, exclusion.reason) for exclusion in site.rig.state.excluded] == [
        (hours(0), "bots")
    ]
    shows(site, run, "deploy", "is excluded: later models are built without it.")
    line = site.page.locator("[data-index]", has_text="learned from that range, and is still served")
    assert "WARNING" in line.inner_text()


def test_a_rejected_approval_names_who_rejected_it(site):
    run = site.airflow.trigger("offers", model_id="1", force=True, reason="try it")
    assert run.answer("Reject")["subject"] == "Serve #1, by force?"
    assert run.finish()["deploy"] == "skipped"
    assert "Anonymous rejected" in run.log("approve")


def test_a_proposal_is_approved_on_its_page(site):
    run = site.airflow.trigger("offers", model_id="1", force=True)
    run.await_task("approve", "deferred")
    site.page.goto(f"{site.airflow.url}/banditflow/dags/offers")
    assert "Waiting for approval" in site.page.locator("#condition").inner_text()
    screenshot(site.page, "waiting")
    site.page.goto(f"{site.airflow.url}/dags/offers/runs/{run.id}/tasks/approve/required_actions")
    site.page.get_by_role("button", name="Approve", exact=True).click()
    screenshot(site.page, "approval")
    assert run.finish()["deploy"] == "success"
    assert list(site.rig.state.approvals.values())[-1].person == "Anonymous"
    site.page.goto(f"{site.airflow.url}/banditflow/dags/offers")
    assert "Anonymous approved" in site.page.locator("#proposal").inner_text()


def test_a_freeze(site):
    assert started(site, "Freeze what", reason="a sale").finish()["deploy"] == "success"
    change = site.rig.state.deployments[-1]
    assert (change.serving.frozen, change.reason) == (True, "a sale")


def test_the_log_of_a_task_that_runs_or_waits_opens_without_a_complaint(site):
    held, waiting = (
        site.airflow.trigger("held"),
        site.airflow.trigger("offers", end=now().isoformat()),
    )
    for run, task, state in ((held, "hold", "running"), (waiting, "wait_for_window", "deferred")):
        run.await_task(task, state)
        log = str(run.get(f"/taskInstances/{task}/logs/1"))
        assert "attempt=1.log" in log and "Could not read" not in log
    shows(site, held, "hold", "under way")
    for run in (held, waiting):
        site.airflow.call("PATCH", run.path, state="failed")
