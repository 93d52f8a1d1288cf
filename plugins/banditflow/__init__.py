"""Keep a contextual bandit learning in production, with Apache Airflow.

The names below and `banditflow.testing` are the whole public Python interface. They load on first use,
so that Airflow's provider discovery stays cheap and the server runs without Airflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from banditflow.airflow.batch import BatchDecideOperator
    from banditflow.airflow.builder import (
        continual_learning_dag,
        continual_learning_dags,
        continual_learning_group,
    )
    from banditflow.airflow.operators import (
        DeployModelOperator,
        EvaluateModelOperator,
        JoinRewardsOperator,
        TrainModelOperator,
    )
    from banditflow.airflow.sensors import ModelLiveSensor, RewardWindowSensor
    from banditflow.client import Client, Decision
    from banditflow.errors import BanditflowError
    from banditflow.experiment import Experiment
    from banditflow.learners.base import Contexts, Examples, Learner
    from banditflow.learners.features import Encoder
    from banditflow.store.export import ExportedModel

_HOMES = {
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
    "Contexts": "learners.base",
    "Examples": "learners.base",
    "Encoder": "learners.features",
    "ExportedModel": "store.export",
    "Client": "client",
    "Decision": "client",
    "BanditflowError": "errors",
}
__all__ = [
    "BanditflowError",
    "BatchDecideOperator",
    "Client",
    "Contexts",
    "Decision",
    "DeployModelOperator",
    "Encoder",
    "EvaluateModelOperator",
    "Examples",
    "Experiment",
    "ExportedModel",
    "JoinRewardsOperator",
    "Learner",
    "ModelLiveSensor",
    "RewardWindowSensor",
    "TrainModelOperator",
    "continual_learning_dag",
    "continual_learning_dags",
    "continual_learning_group",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'banditflow' has no attribute {name!r}")
    return getattr(import_module(f"banditflow.{_HOMES[name]}"), name)
