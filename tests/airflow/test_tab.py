"""What the Learning tab makes of a DAG alone. tests/live/test_platform.py has a real API server."""

import shutil

import pytest
from airflow.sdk import DAG

from banditflow import Experiment, TrainModelOperator, continual_learning_dag
from banditflow.airflow.experiment_file import CONFIG_PARAM, DagExperiment
from banditflow.airflow.ui import tab
from banditflow.errors import ConfigError
from banditflow.store.machine import MachineMemory
from tests.rig import Rig


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    monkeypatch.setattr(tab, "VariableMemory", lambda store, read_only: MachineMemory(store))


def shown(dag):
    """The one experiment that the DAG's tasks name."""
    [param] = [task.params[CONFIG_PARAM] for task in dag.tasks if CONFIG_PARAM in task.params]
    return tab.VisibleExperiment(dag.dag_id, 0, "/dags/dag.py", DagExperiment.model_validate_json(param))


@pytest.mark.parametrize("in_python", [False, True])
def test_the_settings_reach_the_tab_without_the_file(tmp_path, in_python):
    settings = {"rewards": {"wait": "90m"}, "baseline": True, "max_share": {"a": 0.2}, "gate": False}
    settings |= {"deploy": {"approval": True}, "logs": {"rewards": "../paid"}, "timezone": "Asia/Tokyo"}
    rig = Rig(tmp_path / "files", store="../store", **settings)
    visible = shown(continual_learning_dag(Experiment.load(rig.config) if in_python else rig.config))
    shutil.rmtree(rig.folder)
    with pytest.raises(
        ConfigError, match=f"{tmp_path / 'store'} is a folder that this machine does not have"
    ):
        tab._store_of(visible)
    (tmp_path / "store").mkdir()
    assert tab._store_of(visible).experiment == rig.store.experiment


def test_an_operator_with_a_broken_file_parses_and_the_tab_says_why(rig):
    rig.config.write_text("name: broken\nstore: [")
    with DAG("own") as dag:
        TrainModelOperator(task_id="train", config=rig.config)
    assert shown(dag).config.name == "broken"
    with pytest.raises(ConfigError, match=r"experiment\.yaml, line"):
        tab._store_of(shown(dag))
