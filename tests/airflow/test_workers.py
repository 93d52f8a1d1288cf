"""Places that would not outlive a task. tests/live/test_platform.py has real bundles and pods."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from airflow.serialization.serialized_objects import LazyDeserializedDAG

from banditflow import JoinRewardsOperator, MonitorOperator, continual_learning_dag
from banditflow.airflow import experiment_file, task_try, variable_memory
from banditflow.airflow.experiment_file import CONFIG_PARAM, DagExperiment
from banditflow.airflow.local_folders import remote_executor
from banditflow.airflow.task_try import TaskTry
from banditflow.airflow.variable_memory import VariableMemory
from banditflow.errors import ConfigError
from banditflow.monitoring.condition import check_condition
from banditflow.store.machine import KnownStore, StoreGoneError
from tests.backends.aws.rig import Instance
from tests.rig import Rig, banditflow


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path, _variables_in_files):
    """Airflow's Variables, as a dict."""
    values = {}
    variable = SimpleNamespace(get=values.get, set=lambda key, value, _: values.update({key: value}))
    monkeypatch.setattr(variable_memory, "Variable", variable)
    monkeypatch.setattr(task_try, "VariableMemory", VariableMemory)
    monkeypatch.setenv("AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH", str(tmp_path / "bundles"))
    return values


@pytest.fixture
def mounts(monkeypatch):
    """The mounts of a worker under the KubernetesExecutor."""
    mounts = set()
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", "KubernetesExecutor")
    monkeypatch.setattr(os.path, "ismount", mounts.__contains__)
    return mounts


def start(rig, kind=JoinRewardsOperator):
    task = kind(task_id="any", config=rig.config)
    dag = SimpleNamespace(fileloc=rig.folder / "dag.py")
    return TaskTry(task.config, {"task": task, "ti": None, "task_state_store": {}, "dag": dag})


@pytest.mark.parametrize(
    "checkout", [f"bundles/git/versions/{'a' * 40}", "bundles/s3", f"git/.worktrees/{'b' * 40}"]
)
def test_a_store_or_logs_in_a_checkout_are_refused(tmp_path, checkout):
    rig = Rig(tmp_path / checkout / "dags", store="../store")
    with pytest.raises(ConfigError, match=r"^store is .*checkout"):
        start(rig)
    start(rig.configure(store=str(tmp_path / "volume"), catalogue="items.csv", actions=None))
    with pytest.raises(ConfigError, match=r"^logs\.rewards is .*checkout"):
        start(rig.configure(logs={"rewards": ["s3://bucket/rewards", "rewards"]}))


def test_a_runs_rewards_location_in_a_checkout_is_refused(tmp_path):
    rig = Rig(tmp_path / "bundles/git/dags", store=str(tmp_path / "volume"))
    with pytest.raises(ConfigError, match=r"^rewards_location is .*checkout"):
        Instance(JoinRewardsOperator, rig, rewards_location="corrected").execute()


def test_a_dag_is_stored_alike_from_each_commit_and_shows_no_free_text(tmp_path, monkeypatch):
    stored = []
    for commit in "ab":
        rig = Rig(
            tmp_path / (commit * 40),
            store="s3://bucket/store",
            catalogue="items.csv",
            trials={"candidates": ["default", {"learner": {"type": "a:B", "options": {"key": "PRIVATE"}}}]},
            logs={"rewards": {"connection": "shop", "sql": "select 'PRIVATE', :start, :end"}},
        )
        monkeypatch.setattr(experiment_file, "_importing_folders", lambda rig=rig, **_: [rig.folder])
        dag = continual_learning_dag("experiment.yaml")
        stored.append(LazyDeserializedDAG.from_dag(dag).data)
    assert stored[0] == stored[1]
    assert "PRIVATE" not in str(stored[0])
    shown = DagExperiment.model_validate_json(dag.get_task("wait_for_window").params[CONFIG_PARAM])
    assert (shown.file, shown.settings["store"]) == ("experiment.yaml", "s3://bucket/store")


@pytest.mark.parametrize(
    ("configured", "chosen", "is_remote"),
    [
        ("LocalExecutor", None, False),
        ("CeleryExecutor,LocalExecutor", None, True),
        ("CeleryExecutor,LocalExecutor", "LocalExecutor", False),
        ("LocalExecutor,pods:a.b.KubernetesExecutor", "pods", True),
        ("CeleryExecutor,here:airflow.executors.local_executor.LocalExecutor", "here", False),
    ],
)
def test_the_executor_is_the_tasks_or_else_the_first(monkeypatch, configured, chosen, is_remote):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", configured)
    assert bool(remote_executor(SimpleNamespace(executor=chosen))) == is_remote
    monkeypatch.setenv("AIRFLOW_IS_K8S_EXECUTOR_POD", "True")  # whose Helm chart says LocalExecutor
    assert remote_executor(SimpleNamespace(executor=chosen))


@pytest.mark.parametrize("settings", [{}, {"sticky": "1d"}])
def test_a_store_on_a_remote_workers_disk_is_refused_until_a_person_accepts_it(rig, mounts, settings):
    with pytest.raises(ConfigError, match=r"own disk.*KubernetesExecutor"):
        start(rig.configure(**settings))
    assert not rig.store.root.exists()
    banditflow("accept-store", rig.config)
    start(rig), start(rig)
    with pytest.raises(ConfigError, match=r"^logs\.decisions is .*own disk"):
        start(rig.configure(logs={"decisions": "elsewhere"}))


def test_a_mount_that_lasts_for_one_pod_is_noticed_by_the_next_task_and_by_the_monitor(rig, mounts):
    mounts.add(rig.folder)
    start(rig), start(rig)
    shutil.rmtree(rig.folder / "store")
    with pytest.raises(StoreGoneError):
        start(rig)
    assert [finding.kind for finding in check_condition(start(rig, MonitorOperator).store).findings] == [
        "store"
    ]


def test_accepting_a_store_reaches_the_variables(rig, variables):
    rig.serve(0, events=5), rig.join()
    KnownStore(start(rig).store).checked_state()
    assert variables
    shutil.rmtree(rig.folder / "store")
    with pytest.raises(StoreGoneError, match="Airflow has seen"):
        KnownStore(start(rig).store).checked_state()
    banditflow("accept-store", rig.config)
    assert KnownStore(start(rig).store).checked_state().length == 0


@pytest.mark.slow
def test_a_dag_file_that_runs_as_a_script_finds_its_experiment(tmp_path):
    rig = Rig(tmp_path / "dags")
    (rig.folder / "dag.py").write_text(
        "import banditflow\nbanditflow.continual_learning_dag('experiment.yaml')"
    )
    subprocess.run([sys.executable, "dags/dag.py"], cwd=tmp_path, check=True)


def test_airflow_stores_no_option_or_query_of_an_experiment_built_in_python(rig):
    query = {"connection": "shop", "sql": "SELECT 'sesame' WHERE at >= :start AND at < :end"}
    rig.configure(learner={"type": "a:B", "options": {"word": "sesame"}}, logs={"rewards": [query]})
    stored = LazyDeserializedDAG.from_dag(continual_learning_dag(rig.store.experiment)).model_dump_json()
    assert "banditflow_config" in stored and "sesame" not in stored
