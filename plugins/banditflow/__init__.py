"""Keep a contextual bandit learning in production, with Apache Airflow.

The names below and `banditflow.testing` are the whole public Python interface. They load on first use,
so that Airflow's provider discovery stays cheap and the server runs without Airflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from banditflow.errors import explain_missing_dependency

if TYPE_CHECKING:  # for editors and type checkers
    from banditflow.airflow.dag import (
        continual_learning_dag,
        continual_learning_dags,
        continual_learning_group,
    )
    from banditflow.airflow.operators.batch_decide import BatchDecideOperator
    from banditflow.airflow.operators.batch_shards import batch_decide_group
    from banditflow.airflow.operators.steps import (
        DeployModelOperator,
        EvaluateModelOperator,
        JoinRewardsOperator,
        MonitorOperator,
        TrainModelOperator,
    )
    from banditflow.airflow.sensors import ModelLiveSensor, RewardWindowSensor
    from banditflow.client import Client, Decision
    from banditflow.config.experiment import Experiment
    from banditflow.errors import BanditflowError
    from banditflow.features.dense import Encoder
    from banditflow.history.history import History
    from banditflow.history.what_if import WhatIf
    from banditflow.learners.base import Contexts, Examples, Learner
    from banditflow.monitoring.lift.result import Lift
    from banditflow.serving.local_client import LocalClient
    from banditflow.simulation import Simulation, WindowResult
    from banditflow.store.export import ExportedModel

_HOMES = {
    "continual_learning_dag": "airflow.dag",
    "continual_learning_dags": "airflow.dag",
    "continual_learning_group": "airflow.dag",
    "RewardWindowSensor": "airflow.sensors",
    "ModelLiveSensor": "airflow.sensors",
    "JoinRewardsOperator": "airflow.operators.steps",
    "TrainModelOperator": "airflow.operators.steps",
    "EvaluateModelOperator": "airflow.operators.steps",
    "DeployModelOperator": "airflow.operators.steps",
    "MonitorOperator": "airflow.operators.steps",
    "BatchDecideOperator": "airflow.operators.batch_decide",
    "batch_decide_group": "airflow.operators.batch_shards",
    "Experiment": "config.experiment",
    "Learner": "learners.base",
    "Contexts": "learners.base",
    "Examples": "learners.base",
    "Encoder": "features.dense",
    "ExportedModel": "store.export",
    "Client": "client",
    "Decision": "client",
    "LocalClient": "serving.local_client",
    "Simulation": "simulation",
    "WindowResult": "simulation",
    "History": "history.history",
    "Lift": "monitoring.lift.result",
    "WhatIf": "history.what_if",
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
    "History",
    "JoinRewardsOperator",
    "Learner",
    "Lift",
    "LocalClient",
    "ModelLiveSensor",
    "MonitorOperator",
    "RewardWindowSensor",
    "Simulation",
    "TrainModelOperator",
    "WhatIf",
    "WindowResult",
    "batch_decide_group",
    "continual_learning_dag",
    "continual_learning_dags",
    "continual_learning_group",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'banditflow' has no attribute {name!r}")
    with explain_missing_dependency():
        return getattr(import_module(f"banditflow.{_HOMES[name]}"), name)
