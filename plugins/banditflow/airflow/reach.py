"""Opening an experiment's store from a task or a trigger, through Airflow's connections."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from banditflow.experiment import Experiment

if TYPE_CHECKING:
    from banditflow.store.store import Store


def reach_of(experiment: Experiment) -> dict[str, Any]:
    """Enough of an experiment to find its services and its ledger. A triggerer may not have its file."""
    aws = experiment.aws.model_dump(include={"connection", "region", "dynamodb"}, exclude_none=True)
    ray = {"ray": {"connection": experiment.ray.connection}} if experiment.ray else {}
    return {"name": experiment.name, "store": experiment.store, "aws": aws, **ray}


def open_store(experiment: Experiment) -> Store:
    from banditflow.airflow.connections import ConnectionSession
    from banditflow.store.store import Store

    return Store(experiment, session=ConnectionSession(experiment.aws.connection, experiment.aws.region))
