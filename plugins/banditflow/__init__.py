"""Keep a contextual bandit learning in production, with Apache Airflow.

The names below and `banditflow.testing` are the whole public Python interface. They load on first use,
so that Airflow's provider discovery stays cheap and the server runs without Airflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from banditflow.errors import explain_missing_dependency

if TYPE_CHECKING:  # for editors and type checkers, to which `as` marks a name as exported
    from banditflow.airflow.dag import continual_learning_dag as continual_learning_dag
    from banditflow.airflow.dag import continual_learning_dags as continual_learning_dags
    from banditflow.airflow.dag import continual_learning_group as continual_learning_group
    from banditflow.airflow.operators.batch_decide import BatchDecideOperator as BatchDecideOperator
    from banditflow.airflow.operators.batch_shards import batch_decide_group as batch_decide_group
    from banditflow.airflow.operators.steps import DeployModelOperator as DeployModelOperator
    from banditflow.airflow.operators.steps import EvaluateModelOperator as EvaluateModelOperator
    from banditflow.airflow.operators.steps import JoinRewardsOperator as JoinRewardsOperator
    from banditflow.airflow.operators.steps import MonitorOperator as MonitorOperator
    from banditflow.airflow.operators.steps import TrainModelOperator as TrainModelOperator
    from banditflow.airflow.sensors import ModelLiveSensor as ModelLiveSensor
    from banditflow.airflow.sensors import RewardWindowSensor as RewardWindowSensor
    from banditflow.client import Client as Client
    from banditflow.client import Decision as Decision
    from banditflow.config.experiment import Experiment as Experiment
    from banditflow.errors import BanditflowError as BanditflowError
    from banditflow.features.dense import Encoder as Encoder
    from banditflow.history.history import History as History
    from banditflow.history.what_if import WhatIf as WhatIf
    from banditflow.learners.base import Contexts as Contexts
    from banditflow.learners.base import Examples as Examples
    from banditflow.learners.base import Learner as Learner
    from banditflow.monitoring.lift.result import Lift as Lift
    from banditflow.serving.export import ExportedModel as ExportedModel
    from banditflow.serving.local_client import LocalClient as LocalClient
    from banditflow.simulation import Simulation as Simulation
    from banditflow.simulation import WindowResult as WindowResult

_MODULES = {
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
    "ExportedModel": "serving.export",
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
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'banditflow' has no attribute {name!r}")
    with explain_missing_dependency():
        return getattr(import_module(f"banditflow.{_MODULES[name]}"), name)
