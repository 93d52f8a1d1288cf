"""Choose the back end that runs a spec."""

from collections.abc import Callable

from banditflow.backends.aws.athena import AthenaQueries
from banditflow.backends.aws.endpoint import Endpoints
from banditflow.backends.aws.join import JoinWork
from banditflow.backends.aws.training import TrainingJobs, TrainingWork
from banditflow.backends.ray import RayJobs, RayWork
from banditflow.backends.service import Service, Work
from banditflow.jobs.join.spec import JoinSpec
from banditflow.jobs.spec import Spec
from banditflow.store.store import Store

SERVICES: dict[str, Callable[[Store], Service]] = {
    service.kind: service for service in (AthenaQueries, TrainingJobs, Endpoints, RayJobs)
}


def remote_work(store: Store, spec: Spec) -> Work | None:
    """Return the Work that runs a spec elsewhere; None if the experiment runs it in the task."""
    aws, ray = store.experiment.aws, store.experiment.ray
    if isinstance(spec, JoinSpec):
        return JoinWork(store, spec, aws.athena) if aws.athena and spec.files else None
    if ray and (spec.prefix == "model" or ray.evaluate):
        return RayWork(store, spec, ray)
    settings = {"model": aws.training, "evaluation": aws.evaluation}.get(spec.prefix)
    return TrainingWork(store, spec, settings) if settings else None
