"""What keeps a rollback from queueing. tests/live has the scheduler's side of it."""

import pytest
from airflow.serialization.serialized_objects import DagSerialization

from banditflow import continual_learning_dag

pytestmark = pytest.mark.xdist_group("dag")


@pytest.mark.parametrize(
    ("options", "slots", "limited"),
    [({}, 1000, True), ({"max_active_runs": 2}, 2, False), ({"schedule": "@daily"}, 16, False)],
)
def test_scheduled_runs_limit_themselves_unless_the_dags_owner_decides(rig, options, slots, limited):
    dag = continual_learning_dag(rig.config, **options)
    assert (dag.max_active_runs, dag.get_task("wait_for_window").limits_runs) == (slots, limited)


def test_the_two_tasks_of_a_rollback_outrank_all_others(rig):
    rig.configure(trials=True, deploy={"approval": True})
    dag = continual_learning_dag(rig.config, default_args={"priority_weight": 5})
    tasks = DagSerialization.from_dict(DagSerialization.to_dict(dag)).task_dict
    instances = {name: type("Instance", (), {"task": task}) for name, task in tasks.items()}
    weights = {name: task.weight_rule.get_weight(instances[name]) for name, task in tasks.items()}
    assert weights == dict.fromkeys(tasks, 5) | {"wait_for_window": 1005, "deploy": 1005}
