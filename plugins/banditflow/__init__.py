"""Keep a contextual bandit learning in production, with Apache Airflow.

The names below are the whole public Python interface. They load on first use, so that Airflow's
provider discovery stays cheap and the server runs without Airflow.
"""

from importlib import import_module
from typing import Any

_PUBLIC = {
    "continual_learning_dag": "airflow.builder",
    "continual_learning_dags": "airflow.builder",
    "continual_learning_group": "airflow.builder",
    "RewardWindowSensor": "airflow.sensors",
    "ModelLiveSensor": "airflow.sensors",
    "JoinRewardsOperator": "airflow.operators",
    "TrainModelOperator": "airflow.operators",
    "EvaluateModelOperator": "airflow.operators",
    "DeployModelOperator": "airflow.operators",
    "BatchDecideOperator": "airflow.batch",
    "Experiment": "experiment",
    "Learner": "learners.base",
    "Client": "client",
    "BanditflowError": "errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'banditflow' has no attribute {name!r}")
    return getattr(import_module(f"banditflow.{_PUBLIC[name]}"), name)
