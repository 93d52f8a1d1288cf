"""Find what banditflow has made in AWS for one store, and how to remove it.

Names do not show whose a resource is, since staging and production may share them. The store's address does.
"""

from collections.abc import Callable, Iterator
from functools import partial

from banditflow.backends.aws.athena import TABLE_PREFIX
from banditflow.backends.aws.common import suppress_absent
from banditflow.backends.aws.endpoint import BUSY_STATES, describe_if_exists, model_serves
from banditflow.backends.aws.training import TrainingJobs
from banditflow.errors import DataError
from banditflow.retention.delete_store import Resource
from banditflow.store.ledger.state import State
from banditflow.store.outputs import SCRATCH_FOLDER
from banditflow.store.store import Store


def endpoint_resources(store: Store) -> Iterator[Resource]:
    """Yield the endpoint, its configs and its models. Each is recognised by the next, so is deleted first."""
    settings = store.experiment.aws.endpoint
    if not (settings or (store.root / "endpoint").exists()):
        return
    client = store.session.client("sagemaker")

    def listed(kind: str, key: str, **filters: str) -> list[str]:
        return list(client.get_paginator(f"list_{kind}").paginate(**filters).search(key))

    our_names = {"NameContains": "-endpoint-"}
    models = [
        name for name in listed("models", "Models[].ModelName", **our_names) if model_serves(store, name)
    ]
    all_configs = listed("endpoint_configs", "EndpointConfigs[].EndpointConfigName", **our_names)
    configs = [name for name in all_configs if name in models]  # a config is named like its model
    for name in listed("endpoints", "Endpoints[].EndpointName"):
        endpoint = describe_if_exists(client.describe_endpoint, EndpointName=name)
        state, is_named = endpoint.get("EndpointStatus", "Deleting"), settings and name == settings.name
        is_ours = endpoint.get("EndpointConfigName") in configs
        if state == "Deleting" or not (is_ours or is_named):
            continue
        if state in BUSY_STATES:  # an update may be about to make it ours
            raise DataError(
                f"The SageMaker endpoint {name} is {state}, and cannot be deleted until that ends"
            )
        if not is_named:
            raise DataError(
                f"The SageMaker endpoint {name} serves this store too. "
                "Delete it, or set aws.endpoint.name to it"
            )
        if is_ours:
            yield Resource(
                f"the SageMaker endpoint {name}", partial(_delete, client.delete_endpoint, EndpointName=name)
            )
            yield Resource(f"the log group /aws/sagemaker/Endpoints/{name}")
        else:
            yield Resource(f"the SageMaker endpoint {name}, which does not serve this store")
    for name in configs:
        remove = partial(_delete, client.delete_endpoint_config, EndpointConfigName=name)
        yield Resource(f"the SageMaker endpoint config {name}", remove)
    for name in models:
        yield Resource(f"the SageMaker model {name}", partial(_delete, client.delete_model, ModelName=name))


def running_jobs(store: Store, state: State) -> Iterator[Resource]:
    """Yield the training jobs that the ledger knows of, and that still run."""
    if not (store.experiment.aws.training or store.experiment.aws.evaluation):
        return
    jobs = TrainingJobs(store)
    for job in state.jobs.values():
        is_remote = job.outcome == "running" and f"-{job.output}-" in job.name
        if is_remote and jobs.status(job.name).state in ("running", "unknown"):
            yield Resource(f"the running SageMaker job {job.name}", partial(jobs.cancel, job.name))


def glue_tables(store: Store) -> Iterator[Resource]:
    """Yield the tables through which Athena reads this store. They hold no data."""
    if not (athena := store.experiment.aws.athena):
        return
    client, database = store.session.client("glue"), athena.database
    pages = client.get_paginator("get_tables").paginate(DatabaseName=database, Expression=f"{TABLE_PREFIX}.*")
    tables = []
    with suppress_absent():  # the database has gone, with its tables
        tables = list(pages.search("TableList"))
    for table in tables:
        if table.get("StorageDescriptor", {}).get("Location") == f"{store.root}/{SCRATCH_FOLDER}/":
            remove = partial(_delete, client.delete_table, DatabaseName=database, Name=table["Name"])
            yield Resource(f"the Glue table {database}.{table['Name']}", remove)


def user_made_resources(store: Store) -> Iterator[Resource]:
    """Yield what the experiment's file names, and banditflow did not make."""
    aws, sticky = store.experiment.aws, store.experiment.sticky
    streams = (aws.firehose.decisions, aws.firehose.rewards) if aws.firehose else ()
    names = {
        "the Firehose stream": streams,
        "the DynamoDB table": (aws.dynamodb and aws.dynamodb.table, sticky and sticky.dynamodb),
        "the Glue database": (aws.athena and aws.athena.database,),
    }
    for kind, named in names.items():
        for name in dict.fromkeys(filter(None, named)):
            yield Resource(f"{kind} {name}, which banditflow did not make")
    if aws.cloudwatch:
        yield Resource(f"the CloudWatch metrics in {aws.cloudwatch.namespace}, which AWS expires")


def _delete(call: Callable[..., object], **request: str) -> None:
    with suppress_absent():  # someone else has just deleted it
        call(**request)
