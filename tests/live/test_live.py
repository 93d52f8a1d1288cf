"""Scheduled runs, manual triggers and backfills on a live Airflow. Each test has an experiment of its own."""

import os
import shutil
import time
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from banditflow.demo import home
from banditflow.demo.stack import postgresql
from banditflow.steps import deploy, evaluate, train, trial_states
from banditflow.steps.options import TrainOptions
from banditflow.times import Span, Windows, now
from tests.learners.own import scripted, visits_in
from tests.live.airflow import connected, eventually, logins, new_database, running
from tests.rig import HOUR, START, Rig, banditflow, decision, hours, learn

pytestmark = pytest.mark.skipif("BANDITFLOW_POSTGRES" not in os.environ, reason="needs .ci/suites/live.sh")
DAY = 24 * HOUR
STEPS = ["wait_for_window", "join", "train", "evaluate", "deploy"]


def candidates(project):
    return [
        {"name": "broken", "learner": scripted(project / "broken", script={"2": "raise"})},
        {"name": "{# hardy #}", "learner": scripted(project / "hardy", script={"3": "die", "4": "wait"})},
    ]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    project, port, busy_port = tmp_path_factory.mktemp("live"), home.free_port(), home.free_port()
    experiments = {
        "manual": {"schedule": None, "gate": False, "serving": {"url": f"http://127.0.0.1:{port}"}},
        "approved": {"schedule": None, "gate": False, "deploy": {"approval": True}},
        "waiting": {"schedule": None, "rewards": {"wait": "1h"}},
        "backfilled": {"learner": "vw"},
        "busy": {
            "schedule": "@daily",
            "learner": "vw",
            "gate": False,
            "deploy": {"approval": True},
            "serving": {"url": f"http://127.0.0.1:{busy_port}"},
        },
        "hurried": {"schedule": None, "learner": "vw", "deploy": {"approval": True, "approval_timeout": 5}},
        "crowded": {"schedule": "@daily"},
        "raced": {"schedule": None, "learner": "vw", "gate": False},
        "proposed": {"schedule": None, "learner": "vw", "gate": False, "deploy": {"approval": True}},
        "tried": {"schedule": None, "trials": {"candidates": candidates(project), "max_failures": 0}},
    }
    rigs = {}
    for name, settings in experiments.items():
        rigs[name] = Rig(project / name, name=name, store=str(project / name / "store"), **settings)
        home.write(project / "include" / "experiments" / f"{name}.yaml", rigs[name].config.read_text())
    home.write(project / "include" / "experiments" / "broken.yaml", "name: broken\nstore: x\nspilt: 0.5\n")

    killed = Rig(project / "killed", name="killed", schedule=None)
    home.write(project / "dags" / "killed.py", Path(__file__).with_name("killed_dag.py").read_text())
    home.write(
        project / "airflow" / "plugins" / "late_exit.py",
        Path(__file__).with_name("late_exit_plugin.py").read_text(),
    )

    def reconfigure(name, **settings):
        home.write(
            project / "include" / "experiments" / f"{name}.yaml",
            rigs[name].configure(**settings).config.read_text(),
        )

    options = {"AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "True", **logins(project, ["ada", "grace"])}
    with (
        running(project, options, postgresql(new_database()), "ada") as airflow,
        connected(project, airflow.url, user="grace") as grace,
    ):
        for name in ("manual", "approved", "waiting", "killed", "tried", "proposed", "hurried"):
            airflow.await_dag(name)
            airflow.call("PATCH", f"/dags/{name}", is_paused=False)
        yield SimpleNamespace(
            airflow=airflow, grace=grace, port=port, reconfigure=reconfigure, killed=killed, **rigs
        )


def test_a_broken_file_is_a_dag_that_says_why_and_hides_no_other(live):
    assert "did you mean 'split'" in live.airflow.call("GET", "/dags/broken")["description"]
    assert live.airflow.call("GET", "/importErrors")["import_errors"] == []
    dags = live.airflow.call("GET", "/dags")["dags"]
    assert {dag["dag_id"] for dag in dags if not dag["is_stale"]} == {
        "broken",
        "manual",
        "approved",
        "waiting",
        "backfilled",
        "killed",
        "tried",
        "busy",
        "hurried",
        "crowded",
        "raced",
        "proposed",
    }


def test_manual_runs_with_and_without_a_date_and_a_rollback(live):
    airflow, rig = live.airflow, live.manual
    rig.serve(0), rig.serve(1)
    dated = airflow.trigger("manual", logical_date=START + 1.5 * HOUR)
    dated.await_task("wait_until_live", "deferred")
    airflow.stack.start("model-server", ["banditflow", "serve", str(rig.config)])
    assert set(dated.finish().values()) == {"success"}
    assert dated.result("join")["rows"] == 300
    first = dated.result("deploy")["live_model_id"]

    undated = airflow.trigger("manual")
    assert set(undated.finish().values()) == {"success"}
    assert rig.state.timeline[-1].end > now() - 2 * HOUR
    assert rig.state.serving.live == undated.result("train")["model_id"] != first

    tasks = airflow.trigger("manual", action="rollback", reason="{{ worse }}").finish()
    assert [tasks[step] for step in STEPS] == ["success", "skipped", "skipped", "skipped", "success"]
    assert httpx.get(f"http://127.0.0.1:{live.port}/model", trust_env=False).json()["model_id"] == first
    assert rig.state.deployments[-1].reason == "{{ worse }}"
    airflow.stack.stop("model-server")

    assert airflow.trigger("manual").finish()["deploy"] == "skipped"
    assert rig.state.serving.live == first
    events = airflow.call("GET", "/assets/events?source_dag_id=manual&order_by=timestamp")["asset_events"]
    assert [event["extra"]["revision"] for event in events if event["name"] == "banditflow/manual"] == [
        1,
        2,
        3,
    ]


def test_approval_shows_the_evidence_and_only_a_yes_deploys(live):
    rig = live.approved
    rig.serve(0)
    refused = live.airflow.trigger("approved", logical_date=START + HOUR)
    question = refused.answer("Reject")
    assert refused.finish()["deploy"] == "skipped"
    assert rig.state.serving.live is None
    assert question["subject"] == "Serve #1?"
    assert "ada rejected" in refused.log("approve")
    assert "Reward of" in question["body"]

    # Airflow fails a task that resumes before its last worker has exited. The retry asks again.
    (live.airflow.project / "airflow" / "plugins" / "wanted").touch()
    refused.clear("approve")
    refused.answer("Approve", at_once=True)
    assert refused.answer("Approve")["subject"] == question["subject"]
    assert refused.finish()["deploy"] == "success"
    assert rig.state.serving.live == refused.result("train")["model_id"]
    assert outcomes(rig) == [("rejected", "ada"), ("approved", "ada")]


def outcomes(rig):
    return [(approval.state, approval.person) for approval in rig.state.approvals.values()]


def test_stepping_in_a_newer_proposal_withdraws_the_one_before(live):
    airflow, rig = live.airflow, live.proposed
    rig.serve(0, events=40), rig.serve(1, events=40)
    first = airflow.trigger("proposed", logical_date=START + 1.5 * HOUR)
    first.await_task("approve", "deferred")
    assert airflow.required_actions("proposed") == [first.id]

    second = airflow.trigger("proposed", logical_date=START + 2.5 * HOUR)
    assert first.finish()["deploy"] == "skipped"
    second.await_task("approve", "deferred")
    assert airflow.required_actions("proposed") == [second.id]
    assert (second.tasks()["join"], second.tasks()["monitor"]) == ("success", "success")
    yes = {"chosen_options": ["Approve"], "params_input": {}}
    late = airflow.client.patch(f"{first.path}/taskInstances/approve/-1/hitlDetails", json=yes)
    assert (late.status_code, rig.state.serving.revision) == (409, 0)
    assert outcomes(rig) == [("withdrawn", None), ("waiting", None)]

    second.answer("Approve", by=live.grace)
    assert second.finish()["deploy"] == "success"
    assert rig.state.serving.live == second.result("train")["model_id"]
    shown = banditflow("status", rig.config)["approvals"]
    assert [(line["state"], line["person"], line["asked_by"]["person"]) for line in shown] == [
        ("withdrawn", None, "ada"),
        ("approved", "grace", "ada"),
    ]


def test_stepping_in_an_unanswered_proposal_times_out(live):
    rig = live.hurried
    rig.serve(0, events=40), rig.join()
    run = live.airflow.trigger("hurried", model_id=train.run(rig.store, TrainOptions()).id, force=True)
    assert run.finish()["deploy"] == "skipped"
    assert (outcomes(rig), live.airflow.required_actions("hurried")) == ([("timed_out", None)], [])


def test_stepping_in_is_served_while_more_runs_wait_than_may_learn_at_once(live):
    airflow, rig = live.airflow, live.busy
    for hour in range(3):
        rig.serve(hour, events=40), rig.join(hours(hour))
        deploy.force(rig.store, train.run(rig.store, TrainOptions()).id, "", f"set-up {hour}")
    first, second, _ = rig.state.models
    airflow.stack.start("busy-server", ["banditflow", "serve", str(rig.config)])
    airflow.await_dag("busy")
    airflow.call("PATCH", "/dags/busy", is_paused=False)

    tomorrow = now() + DAY
    postdated = airflow.trigger("busy", logical_date=tomorrow, action="unfreeze")
    repeated = airflow.client.post("/dags/busy/dagRuns", json={"logical_date": tomorrow.isoformat()})
    assert repeated.status_code == 409
    mistyped = airflow.trigger("busy", end=(now() + 400 * DAY).isoformat())
    waiting = [airflow.trigger("busy", end=now().isoformat()) for _ in range(4)]
    asking = airflow.trigger("busy", model_id=first, force=True)
    for run in waiting:
        run.await_task("wait_for_window", "deferred")
    asking.await_task("approve", "deferred")
    assert mistyped.finish("failed")["wait_for_window"] == "failed"
    assert "is in the future" in mistyped.log("wait_for_window")
    airflow.stack.wait_until_responding(model_url := f"{rig.store.experiment.serving.url}/model")
    airflow.backfill("busy", Span(start=START - 6 * DAY, end=START - DAY))
    eventually(lambda: any(run.get()["start_date"] for run in airflow.runs("busy", "backfill")), "a backfill")

    for revision, action in enumerate(["rollback", "freeze"], 4):
        began, run = time.monotonic(), live.grace.trigger("busy", action=action)
        eventually(
            lambda due=revision: httpx.get(model_url, trust_env=False).json()["revision"] == due, action
        )
        print(f"From trigger to served, the {action} took {time.monotonic() - began:.1f} s.")
        change = rig.state.deployments[-1]
        assert (change.cause, change.by.person, change.by.run_id) == (action, "grace", run.id)
    assert (rig.state.serving.live, rig.state.serving.frozen) == (second, True)
    assert {run.get()["state"] for run in (postdated, *waiting)} == {"running"}
    assert asking.finish()["deploy"] == "skipped"
    assert outcomes(rig) == [("withdrawn", "grace")]
    airflow.call("PATCH", "/dags/busy", is_paused=True)
    airflow.stack.stop("busy-server")


def test_stepping_in_a_rollback_takes_out_what_was_promoted_while_it_queued(live):
    airflow, rig = live.airflow, live.raced

    def promote(hour, **options):
        rig.serve(hour, events=40), rig.join(hours(hour))
        rig.clock.time = now()
        evaluation = evaluate.run(rig.store, train.run(rig.store, TrainOptions(**options)).id)
        return deploy.apply(rig.store, evaluation, f"run {hour}").serving.live

    good, bad = promote(0), promote(1)
    runs = [person.trigger("raced", action="rollback") for person in (airflow, live.grace)]
    child = promote(2)  # while the DAG is paused
    airflow.call("PATCH", "/dags/raced", is_paused=False)
    assert sorted(run.finish()["deploy"] for run in runs) == ["skipped", "success"]
    assert (rig.state.serving.live, rig.state.serving.revision) == (good, 4)
    assert rig.state.rolled_back == {bad, child}

    airflow.call("PATCH", "/dags/raced", is_paused=True)
    run = airflow.trigger("raced", action="rollback")
    stranger = promote(3, parent="scratch")
    airflow.call("PATCH", "/dags/raced", is_paused=False)
    assert run.finish("failed")["deploy"] == "failed"
    assert rig.state.serving.live == stranger != good


def test_stepping_in_leaves_a_limit_on_scheduled_runs(live):
    """Runs that wait stand in for slow ones. Airflow's API makes only manual runs, and those count too."""
    airflow, window = live.airflow, Windows("@daily").last_ended(now())
    for back in range(1, 5):
        airflow.trigger("crowded", logical_date=window.start - back * DAY, end=now().isoformat())
    airflow.call("PATCH", "/dags/crowded", is_paused=False)
    scheduled = eventually(lambda: airflow.runs("crowded", "scheduled"), "a scheduled run")[0]
    assert set(scheduled.finish().values()) == {"skipped"}
    assert "4 earlier runs" in scheduled.log("wait_for_window")
    airflow.call("PATCH", "/dags/crowded", is_paused=True)


def test_a_deferred_run_outlasts_a_triggerer_restart_and_a_clear(live):
    airflow, end = live.airflow, now().replace(microsecond=0) - HOUR / 2
    live.waiting.log("decisions", [decision("x", (end - START).total_seconds() - 1)], hour=None)
    run = airflow.trigger("waiting", start=(end - HOUR).isoformat(), end=end.isoformat(), stop_after="join")
    run.await_task("wait_for_window", "deferred")
    airflow.stack.stop("triggerer")

    wait = now() - end + timedelta(seconds=15)
    live.reconfigure("waiting", rewards={"wait": wait.total_seconds(), "grace": 0})
    run.clear("wait_for_window")
    eventually(lambda: run.get("/taskInstances/wait_for_window")["try_number"] == 2, "the second try")
    airflow.stack.start_component("triggerer")
    assert run.finish()["join"] == "success"
    assert run.result("join")["rows"] == 1
    assert now() > end + wait
    assert run.log("wait_for_window").count("This manual run will join") == 2  # once a try


def test_a_parallel_backfill_overlaps_a_deferred_scheduled_run(live):
    airflow, rig = live.airflow, live.backfilled
    for hour in range(4):
        rig.serve(hour, events=100)

    def only_this_hour_is_due():  # after the hour's turn, the last one stays due until the next parse
        due = airflow.call("GET", "/dags/backfilled")["next_dagrun_run_after"]
        return now() - datetime.fromisoformat(due) < timedelta(minutes=58)

    airflow.await_dag("backfilled")
    eventually(only_this_hour_is_due, "the hour's turn, which would schedule another run")
    # The window that the scheduled run is for closes only once the backfill is well under way.
    latest, closes = Windows("@hourly").last_ended(now()), now() + timedelta(seconds=25)
    live.reconfigure("backfilled", rewards={"wait": 0, "grace": (closes - latest.end).total_seconds()})
    airflow.call("PATCH", "/dags/backfilled", is_paused=False)
    scheduled = eventually(lambda: airflow.runs("backfilled", "scheduled"), "a scheduled run")[0]
    scheduled.await_task("wait_for_window", "deferred")
    airflow.backfill("backfilled", hours(0, 2), max_active_runs=3, run_backwards=True)

    backfills = eventually(
        lambda: runs if len(runs := airflow.runs("backfilled", "backfill")) == 3 else None, "3 runs"
    )
    for hour, run in enumerate(backfills):
        assert run.finish()["deploy"] == "skipped"
        assert run.result("join")["rows"] == 100
        assert rig.store.ledger.model(run.result("train")["model_id"]).learned_until == hours(hour).end
    assert scheduled.finish()["deploy"] == "success"
    [deployment] = rig.state.deployments
    assert scheduled.id in deployment.owner
    learned = rig.store.ledger.model(deployment.serving.live).learned
    assert hours(0, 4).without(learned) == [] and learned[-1].end == hours(3).end


def test_a_trial_outlives_its_worker_a_pause_and_a_failing_sibling(live):
    rig, notes = live.tried, live.airflow.project / "hardy"
    rig.serve(0)
    run = live.airflow.trigger("tried", logical_date=START + HOUR)
    eventually(lambda: 4 in visits_in(notes), "the fourth iteration")
    trial_states.set_paused(rig.store, "{# hardy #}", True)
    (notes / "go").touch()
    eventually(lambda: run.mapped("trial") == {"broken": "failed", "{# hardy #}": "deferred"}, "the pause")
    trial = trial_states.set_paused(rig.store, "{# hardy #}", False)
    assert run.finish()["deploy"] == "success"
    assert visits_in(notes) == [1, 2, 3, 3, 4, 5, 6]
    assert (rig.state.serving.live, trial.failures, trial.interruptions) == (trial.id, 0, 1)
    link = run.get("/taskInstances/pick_winner/links")["extra_links"]["Result"]
    assert "won its cycle" in live.airflow.client.get(live.airflow.client.base_url.join(link)).text


def test_kill_9_during_each_step_and_a_retry_end_as_an_undisturbed_run(live, tmp_path):
    rig = live.killed
    rig.serve(0), rig.serve(1)
    shutil.copytree(rig.folder, tmp_path, dirs_exist_ok=True)
    calm = Rig(tmp_path, name="killed", schedule=None)
    learn(calm.store, hours(1))

    run = live.airflow.trigger("killed", logical_date=START + 2 * HOUR)
    assert set(run.finish().values()) == {"success"}
    assert [run.get(f"/taskInstances/{step}")["try_number"] for step in STEPS[1:]] == [3] * 4
    assert [segment.join for segment in rig.state.timeline] == [
        segment.join for segment in calm.state.timeline
    ]
    assert rig.state.serving == calm.state.serving
    assert rig.state.serving.live
    assert [job.outcome for job in rig.state.jobs.values()].count("stopped") == 3
