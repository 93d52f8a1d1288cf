"""Real DAG runs in this process. What `dag.test` hides is in tests/live."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.models.asset import AssetEvent
from airflow.models.xcom import XComModel
from airflow.sdk import DAG, CronDataIntervalTimetable
from airflow.utils.session import create_session
from sqlalchemy import select

from banditflow import EvaluateModelOperator, continual_learning_dags
from banditflow.airflow import connections, sensors
from banditflow.airflow.form import Form, form_params
from banditflow.airflow.run_plan import describe_run, plan_run
from banditflow.errors import ConfigError
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from tests.conftest import PROJECT
from tests.rig import HOUR, START, decision, hours, reward
from tests.steps.test_reward_parts import favourite, open_metrics, uniform_hour, with_sales

pytestmark = pytest.mark.xdist_group("dag")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(rig, parse):
    """Run the experiment's DAG, or the one in `source`. Gives each task's state, with its tries."""

    def run(hour=None, source=None, **conf):
        bag = parse(source or f"continual_learning_dag({str(rig.config)!r})")
        assert not bag.import_errors
        [dag] = bag.dags.values()
        done = dag.test(logical_date=hour and START + hour * HOUR, run_conf=conf)
        instances = done.get_task_instances()
        run.state = done.state
        run.tries = {instance.task_id: instance.try_number for instance in instances}
        return {instance.task_id: instance.state for instance in instances}

    rig.configure(name=rig.folder.name)
    return run


def green(states):
    assert set(states.values()) <= {"success", "skipped"}
    return {task for task, state in states.items() if state == "success"} - {"monitor"}


def task_logs(capsys):
    """Our tasks' own lines, which `dag.test` prints."""
    return [line for line in capsys.readouterr().out.splitlines() if "task.operators.banditflow" in line]


@pytest.mark.slow
def test_an_empty_window_and_an_idle_verdict_skip_what_follows_but_still_prune(rig, run, capsys):
    rig.configure(retention="3650d")
    assert green(run(last_hours=1)) == {"wait_for_window", "join", "prune"}
    rig.serve(0)
    assert "deploy" in green(run(1, start=START.isoformat()))
    assert green(run(1.5)) == {"wait_for_window", "join", "train", "evaluate", "prune"}
    assert "job_url" not in capsys.readouterr().out  # as in an error about a missing XCom
    with create_session() as session:
        links = session.scalars(select(XComModel.value).filter_by(dag_id=rig.folder.name, key="result_url"))
        assert any(rig.state.serving.live in link for link in links)


@pytest.mark.slow
def test_runs_close_a_part_and_so_does_a_backfill(rig, run, monkeypatch):
    monkeypatch.setattr(connections, "clock", with_sales(rig, wait="100m").clock)
    for hour, best in enumerate("aab"):
        uniform_hour(rig, hour)
        assert "deploy" in green(run(hour + 1.25)) and favourite(rig, rig.state.serving.live) == best
    assert open_metrics(rig) == [(), ("sale",), ("sale",)]

    def as_backfill(experiment, *_):
        return planned(rig, "backfill", hours(1))

    monkeypatch.setattr(sensors, "plan_run", as_backfill)
    rig.clock.time += 9 * HOUR
    assert "evaluate" in green(run(2)) and open_metrics(rig) == [(), (), ("sale",)]


@pytest.mark.slow
def test_the_form_chooses_data_split_and_how_far_to_go(rig, run):
    rig.serve(0), rig.serve(1)
    rig.log("../corrected", [reward(f"1-{n}", 2) for n in range(300)], hour=None)
    assert green(run(all_data=True, stop_after="join")) == {"wait_for_window", "join"}
    assert "evaluate" not in green(
        run(2, last_hours=1, rewards_location="corrected", split=1, stop_after="train")
    )
    [model] = rig.state.models.values()
    assert (model.rows, model.reward_range, model.learned[0].span) == (300, (2, 2), hours(1))

    run(3, train_on=[rig.state.timeline[0].join.id], from_scratch=True, stop_after="evaluate")
    assert [span.span for span in list(rig.state.models.values())[-1].learned] == [hours(0)]
    assert (len(rig.state.evaluations), rig.state.serving.live) == (1, None)


@pytest.mark.slow
def test_the_form_forces_freezes_and_excludes(rig, run, capsys):
    rig.cycle(0)
    model = train.run(rig.store, TrainOptions(split=0.1))
    assert green(run(model_id=model.id, force=True)) == {
        "wait_for_window",
        "evaluate",
        "deploy",
    }
    forced = rig.state.deployments[-1]
    assert (forced.reason, forced.by.person, forced.by.dag_id) == ("", "dag_test", rig.folder.name)
    capsys.readouterr()
    run(action="freeze")
    assert {task for task, tries in run.tries.items() if tries} == {"wait_for_window", "deploy", "monitor"}
    assert "This manual run will freeze what is served. Why: its form says action" in task_logs(capsys)[0]
    run(action="exclude", start=START.isoformat(), end=(START + HOUR).isoformat(), reason="bots")
    assert (rig.state.serving.live, rig.state.serving.frozen) == (model.id, True)
    assert [(exclusion.span, exclusion.reason) for exclusion in rig.state.excluded] == [(hours(0), "bots")]


@pytest.mark.slow
def test_bad_data_fails_at_once_and_a_check_can_be_overridden(rig, run, receiver):
    rig.log("decisions", [decision(1), decision(2), b"{"])
    rig.log("rewards", [reward(1)])
    rig.configure(monitor={"webhook": "chat"})
    notify = f"lambda context: open({str(rig.folder / 'told')!r}, 'a').write(context['alert']['text'])"
    states = run(1, f"continual_learning_dag({str(rig.config)!r}, on_alert={notify})")
    assert (states["join"], run.tries["join"], states["monitor"], run.state) == (
        "failed",
        1,
        "success",
        "failed",
    )
    assert ("held_back", "open") in receiver.told
    assert "are malformed" in (rig.folder / "told").read_text()
    assert "deploy" in green(run(1.5, ignore_checks=["malformed"], split=1))
    assert receiver.told[-1] == ("held_back", "cleared")
    with create_session() as session:
        events = session.scalars(select(AssetEvent).where(AssetEvent.source_dag_id == rig.folder.name))
        assert {"open", "cleared"} <= {event.extra.get("state") for event in events}


@pytest.mark.slow
def test_a_dag_with_trials_skips_an_empty_window_rolls_back_and_stays_red_after_a_failed_join(rig, run):
    rig.configure(trials={"candidates": ["default", "vw"]})
    assert green(run(last_hours=1)) == {"wait_for_window", "join"}
    rig.serve(0)
    assert {"trial", "pick_winner", "deploy"} <= green(run(1, start=START.isoformat()))
    with create_session() as session:
        events = session.scalars(select(AssetEvent).where(AssetEvent.source_dag_id == rig.folder.name))
        producers = [event.source_task_id for event in events if event.source_task_id != "monitor"]
    assert sorted(producers) == ["deploy", "join", "pick_winner"]  # and none for the empty window
    assert green(run(action="rollback", model_id="uniform")) == {"wait_for_window", "deploy"}
    rig.log("decisions", [b"{"] * 99, hour=1), rig.log("decisions", [decision("x", 4000)], hour=1)
    assert run(2)["deploy"] == "upstream_failed"


@pytest.mark.slow
def test_a_passing_fault_is_retried_with_the_same_spec(rig, run, monkeypatch):
    rig.serve(0), rig.serve(1)
    learn = train.TrainSpec.run

    def fail_once(spec, *arguments):
        monkeypatch.setattr(train.TrainSpec, "run", learn)
        rig.join(hours(1))  # the ledger moves on
        raise ConnectionError

    monkeypatch.setattr(train.TrainSpec, "run", fail_once)
    green(run(1, f"continual_learning_dag({str(rig.config)!r}, default_args={{'retry_delay': 0}})"))
    assert run.tries["train"] == 2
    assert [model.learned_until for model in rig.state.models.values()] == [hours(0).end]


def test_every_task_has_its_own_doc_and_a_retry_since_airflow_can_fail_one_that_resumes(rig, parse):
    rig.configure(
        deploy={"approval": True},
        trials={"candidates": ["default", "vw"], "max_failures": 0},
        serving={"url": "http://127.0.0.1:8000"},
    )
    [dag] = parse(f"continual_learning_dag({str(rig.config)!r})").dags.values()
    assert {"approve", "trial", "wait_until_live"} <= set(dag.task_ids)
    assert [task.task_id for task in dag.tasks if not task.retries] == []
    docs = {task.doc_md for task in dag.tasks if "**Green:**" in task.doc_md and "**Red:**" in task.doc_md}
    assert len(docs) == len(dag.tasks)


@pytest.mark.slow
def test_each_operator_works_alone_with_templated_fields(rig, run, capsys):
    rig.serve(0)
    source = f"""
from airflow.sdk import DAG, chain
params = {{"file": {str(rig.config)!r}, "split": 1}}
with DAG("alone", params=params, default_args={{"config": "{{{{ params.file }}}}"}}):
    window = RewardWindowSensor(task_id="window", end="{{{{ logical_date }}}}", deferrable=False)
    joined = JoinRewardsOperator(task_id="join", start=window.output["start"], end=window.output["end"])
    trained = TrainModelOperator(task_id="train", split="{{{{ params.split }}}}")
    judged = EvaluateModelOperator(task_id="judge", model_id=trained.output["model_id"])
    chain(joined, trained)
    DeployModelOperator(task_id="deploy", evaluation_id=judged.output["evaluation_id"])
"""
    assert len(green(run(1, source))) == 5
    assert rig.store.ledger.model(rig.state.serving.live).rows == 300
    lines = [line for line in task_logs(capsys) if "In this manual run" in line]
    assert len(lines) == 5
    assert "the step to train and no other. It goes by its own arguments: split='1'." in lines[2]


@pytest.mark.parametrize("skipped_before", [False, True])
@pytest.mark.slow
def test_the_task_group_runs_inside_another_dag(rig, run, skipped_before):
    rig.serve(0)
    source = f"""
from airflow.sdk import DAG, task
with DAG("around", params={{"force": True}}):
    switch = task.short_circuit(task_id="before", ignore_downstream_trigger_rules=False)
    before = switch(lambda: {not skipped_before})()
    after = task(lambda: None, task_id="after", trigger_rule="all_done")()
    before >> continual_learning_group({str(rig.config)!r}, group_id="bandit") >> after
"""
    done = green(run(1, source))
    assert "after" in done
    assert ("bandit.deploy" in done) == bool(rig.state.serving.live) == (not skipped_before)


def test_an_experiment_can_be_built_in_python(rig, run):
    rig.serve(0)
    settings = f"name={rig.folder.name!r}, store={str(rig.store.root)!r}, actions=list('abc')"
    assert "deploy" in green(run(1, f"continual_learning_dag(Experiment({settings}))"))


def test_a_broken_file_or_a_repeated_name_is_a_red_dag_and_hides_no_other(parse, tmp_path, capsys):
    for file, text in {
        "a": "name: a\nstore: s",
        "b": "name: b\nstore: s\nsplit: 2\nschedule: '@daily'",
        "d e": "name: *d",
        "c": "name: a\nstore: t",
    }.items():
        (tmp_path / f"{file}.yaml").write_text(text)
    bag = parse(f"continual_learning_dags({str(tmp_path)!r})")
    assert not bag.import_errors
    whole, second, broken, unreadable = (bag.dags[name] for name in sorted(bag.dags))
    assert (whole.dag_id, broken.dag_id, unreadable.dag_id) == ("a", "b", "broken-d_e")
    assert "deploy" in whole.task_ids
    assert "name is 'a', as in" in second.description
    assert "line 1" in unreadable.description
    assert broken.timetable.expression == "0 0 * * *"
    [task] = broken.test().get_task_instances()
    assert (task.state, task.try_number) == ("failed", 1)
    assert re.search(r"b\.yaml:.*split is 2", " ".join(capsys.readouterr().out.split()))
    with pytest.raises(ConfigError, match="split is 2"):
        continual_learning_dags(tmp_path)


def test_a_path_is_relative_to_the_dag_file_also_through_a_helper(rig, parse, tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text(
        "import banditflow\nbuilt = banditflow.continual_learning_dag('x.yml')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    (beside := PROJECT / "dags" / "x.yml").parent.mkdir(exist_ok=True)
    beside.write_text("name: beside\nstore: s")
    (tmp_path / "x.yml").write_text("name: elsewhere\nstore: s")
    assert parse("from helper import built").dags["beside"].get_task("join").config.path == beside


@pytest.mark.skipif(
    version("apache-airflow") == "3.3.1", reason="its `partial` reads no default from a signature"
)
def test_a_mapped_task_retries_as_soon_as_any_other(rig):
    with DAG("own"):
        mapped = EvaluateModelOperator.partial(task_id="each", config=rig.config).expand(model_id=["a"])
    assert mapped.retry_delay.total_seconds() == 30


def test_the_projects_dag_file_parses_without_heavy_imports():
    script = f"""
import sys
from airflow.dag_processing.dagbag import DagBag
from airflow.plugins_manager import get_plugin_info
from airflow.providers_manager import ProvidersManager
bag = DagBag({str(ROOT / "dags")!r})
assert list(bag.dags) == ["offers"] and not bag.import_errors, bag.import_errors
assert not {{"duckdb", "lightgbm", "vowpalwabbit", "boto3"}} & set(sys.modules)
assert "banditflow" in ProvidersManager().providers
assert "banditflow" in [plugin["name"] for plugin in get_plugin_info()]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def planned(rig, kind, interval=None, now=100.5, logical=None, **form):
    context = {"dag_run": SimpleNamespace(run_type=kind, run_after=START + now * HOUR)}
    if interval:
        context["dag"] = SimpleNamespace(timetable=CronDataIntervalTimetable("@hourly", "UTC"))
        context |= {"data_interval_start": interval.start, "data_interval_end": interval.end}
    if logical:
        context["logical_date"] = START + logical * HOUR
    return plan_run(rig.store.experiment, context, Form.filled(form), START + now * HOUR)


@pytest.mark.parametrize(("wait", "window"), [("10m", 99), ("57m", 99), ("58m", 98), ("48h", 51)])
def test_a_scheduled_run_waits_less_than_a_period_however_long_the_reward_wait(rig, wait, window):
    assert planned(rig.configure(rewards={"wait": wait}), "scheduled", hours(99)).window == hours(window)


@pytest.mark.parametrize(
    ("now", "logical", "window"), [(100.5, None, 99), (100.1, 100.1, 98), (100.5, 7.5, 6)]
)
def test_a_manual_run_takes_the_last_closed_window(rig, now, logical, window):
    assert planned(rig, "manual", now=now, logical=logical).window == hours(window)


def test_an_interval_typed_into_the_form_is_the_range_to_join(rig):
    assert planned(rig, "manual", hours(6), logical=7.5).catch_up
    typed = planned(rig, "manual", hours(2, 5), logical=7.5)
    assert (typed.window, typed.training, typed.catch_up) == (hours(2, 5), hours(2, 5), False)


def test_a_backfill_keeps_to_its_window_and_deploys_only_if_asked(rig):
    run = planned(rig, "backfill", hours(3))
    assert (run.window, run.training.end, run.catch_up, run.stages[-1]) == (
        hours(3),
        hours(3).end,
        False,
        "evaluate",
    )
    assert planned(rig, "backfill", hours(3), stop_after="deploy").stages[-1] == "deploy"
    assert planned(rig, "backfill", hours(3), stop_after="join").stages == ("join",)
    with pytest.raises(ConfigError, match="single run"):
        planned(rig, "backfill", hours(3), action="rollback")


@pytest.mark.parametrize(
    ("kind", "conf", "work", "why"),
    [
        (
            "scheduled",
            {},
            "join {} and any window that was missed, then train, evaluate and deploy if",
            "without",
        ),
        (
            "backfill",
            {},
            "join {}, then train and evaluate, but not deploy.",
            "without parameters. To join only",
        ),
        ("backfill", {"stop_after": "auto"}, "join {}, then train and evaluate,", "alone. To join only"),
        (
            "backfill",
            {"stop_after": "join"},
            "join {}, and do nothing else.",
            "its form says stop_after: join",
        ),
        ("backfill", {"stop_after": "train"}, "join {}, then train, but not", "keeps its earlier parameters"),
        ("manual", {"action": "freeze"}, "freeze what is served.", "its form says action: freeze"),
        (
            "manual",
            {"model_id": "m", "force": True, "reason": "r"},
            "evaluate m, then deploy by force",
            "default",
        ),
    ],
)
def test_a_run_says_what_it_will_do_and_why(rig, kind, conf, work, why):
    line = describe_run(planned(rig, kind, hours(99), **conf), conf, has_form=True)
    assert line.startswith(f"This {kind} run will {work.format(hours(99))}")
    assert why in line.partition("Why:")[2]
    assert ("Override parameters on existing runs" in line) == (kind == "backfill")


def test_a_run_does_not_credit_the_form_with_what_the_dag_decided(rig):
    run = planned(rig, "backfill", hours(3), stop_after="join")
    assert "the DAG's own default says stop_after: join" in describe_run(run, None, has_form=True)
    assert "form=True" in describe_run(planned(rig, "backfill", hours(3)), None, has_form=False)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"stop_afer": "join"}, "did you mean 'stop_after'"),
        ({"last_hours": 2, "all_data": True}, "choose one"),
        ({"parent": "model-1", "from_scratch": True}, "either"),
        ({"action": "exclude", "start": "2025-01-01"}, "both start and end"),
        ({"action": "freeze", "split": 0.5}, "split cannot be combined with freeze"),
        ({"model_id": "model-1", "all_data": True}, "all_data cannot be combined with model_id"),
        ({"start": "2025-03-02", "end": "2025-03-01"}, "start must come before end"),
    ],
)
def test_a_form_that_contradicts_itself_is_refused(rig, form, message):
    with pytest.raises(ConfigError, match=message):
        planned(rig, "manual", **form)


def test_every_field_is_a_described_param_whose_default_changes_nothing():
    params = form_params()
    assert sorted(params) == sorted(Form.model_fields)
    assert all(param.description for param in params.values())
    assert (
        Form.filled({name: param.resolve() for name, param in params.items()}).model_dump()
        == Form().model_dump()
    )
