"""The Backfill dialog in Chromium, on `banditflow up` with SQLite, beside the DAG's run of every minute."""

import os
from datetime import timedelta

import pytest
import yaml

from banditflow.config.experiment import Experiment
from banditflow.store.store import Store
from banditflow.times import Span
from tests.browser.pages import backfill, chromium, screenshot
from tests.live.airflow import eventually
from tests.live.up import listening

pytestmark = pytest.mark.skipif("BANDITFLOW_BROWSER" not in os.environ, reason="needs .ci/suites/browser.sh")
MINUTE = timedelta(minutes=1)


@pytest.fixture(scope="module")
def page():
    with chromium() as page:
        yield page


def ledger(up):
    return Store(Experiment.load(up.config)).ledger.state()


def finished_windows(up):
    """The first two minutes that had traffic and a run of their own."""

    def first_two():
        busy = {segment.start for segment in ledger(up).timeline if segment.join.reward_sum}
        runs = [run for run in up.airflow.runs("shuttle") if run.start in busy][:2]
        return len(runs) == 2 and runs

    up.airflow.await_dag("shuttle")
    runs = eventually(first_two, "two windows", 400)
    for run in runs:
        run.finish()
    return runs


def test_up_listens_on_loopback_alone(up):
    assert listening(up) == {"127.0.0.1"}


def test_a_join_only_backfill_applies_a_new_reward_rule_and_trains_nothing(up, page):
    from playwright.sync_api import expect

    runs, dag = finished_windows(up), f"{up.airflow.url}/dags/shuttle"
    span = Span(start=runs[0].start, end=runs[-1].start + MINUTE)
    before, jobs = ledger(up).segments(span), set(ledger(up).jobs)
    # Without a wait the demo's rewards come too late, so decisions get a default that no reward equals.
    rules = {
        "rewards": {"wait": 0, "grace": 5, "default": 2},
        "health": {"max_late": 1, "min_match_ratio": 0},
    }
    up.config.write_text(yaml.safe_dump(yaml.safe_load(up.config.read_text()) | rules))

    answer = backfill(page, dag, runs[0].start, runs[-1].start, go_as_far_as="join")
    assert answer.ok, answer.text()
    for run in runs:
        green = {task for task, state in run.finish().items() if state != "skipped"}
        assert (run.get()["run_type"], green) == ("backfill", {"wait_for_window", "join"})
    after = ledger(up)
    for run, old, new in zip(runs, before, after.segments(span), strict=True):
        assert new.join.id == run.result("join")["join_id"]
        assert old.join.reward_sum <= old.join.rows == new.join.rows < new.join.reward_sum
    ours = [job for name, job in after.jobs.items() if name not in jobs]
    assert {job.output.split("-")[0] for job in ours if any(run.id in job.owner for run in runs)} == {"join"}

    page.goto(f"{dag}/runs/{runs[0].id}/tasks/wait_for_window")
    expect(page.get_by_text("and do nothing else. Why: its form says stop_after: join.")).to_be_visible()
    screenshot(page, "log")
    page.goto(f"{dag}/plugin/learning")
    expect(page.frame_locator("iframe").locator("#reward")).to_be_visible()
    screenshot(page, "history")


def test_backfills_of_old_and_new_dates_are_accepted_and_lose_no_run(up, page):
    airflow, last = up.airflow, finished_windows(up)[-1].start
    for attempt in range(1, 4):
        for earlier in airflow.call("GET", "/backfills?dag_id=shuttle")["backfills"]:
            if not earlier["completed_at"]:  # a DAG has one at a time; it may also end by itself just now
                airflow.client.put(f"/backfills/{earlier['id']}/cancel")
        known = {run.id for run in airflow.runs("shuttle")}
        first = last - 8 * attempt * MINUTE
        answer = backfill(page, f"{airflow.url}/dags/shuttle", first, last, override=False)
        assert answer.ok, answer.text()
        runs = airflow.runs("shuttle")
        assert known <= {run.id for run in runs}
        assert len([run for run in runs if first <= run.start <= last]) == 8 * attempt + 1
    eventually(lambda: "Override parameters on existing runs" in runs[0].log("wait_for_window"), "the advice")
    assert "has stopped" not in up.said()
