"""The server on a SageMaker endpoint. Models reach it through the ledger, so it is seldom updated."""

import json
from typing import Any

import yaml
from botocore.exceptions import BotoCoreError, ClientError

from banditflow.backends.aws.common import AwsService, encryption, is_absent, network, suppress_absent, tags
from banditflow.backends.service import JobError, Status
from banditflow.config.aws import Endpoint
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.storage.digests import digest
from banditflow.storage.session import Session, as_config_error
from banditflow.store.store import Store

EXPERIMENT_VARIABLE = "BANDITFLOW_EXPERIMENT"  # the address of the server's experiment file
_VARIANT = "AllTraffic"
BUSY_STATES = ("Creating", "Updating", "SystemUpdating", "RollingBack")
_NOT_FOR_SERVERS = {
    "schedule",
    "split",
    "retention",
    "join",
    "train",
    "learner",
    "trials",
    "gate",
    "health",
    "monitor",
    "deploy",
    "aws",
    "ray",
    "gcp",
    "azure",
}
_BLUE_GREEN = {
    "BlueGreenUpdatePolicy": {
        "TrafficRoutingConfiguration": {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 0},
        "TerminationWaitInSeconds": 60,  # the old servers ship what their spools hold
    }
}


class Endpoints(AwsService):
    """The Service for endpoints. A handle is `NAME/ID`, where the wanted config's name contains the ID."""

    kind = "SageMaker endpoint"
    api = "sagemaker"

    def cancel(self, handle: str) -> None:
        """SageMaker cannot stop an update. It completes or rolls back, and serves throughout."""

    def last_lines(self, handle: str) -> list[str]:
        group = f"/aws/sagemaker/Endpoints/{handle.partition('/')[0]}"
        return self._log_tail(group, orderBy="LastEventTime", descending=True)

    def link(self, handle: str) -> str:
        return self._console(f"endpoints/{handle.partition('/')[0]}")

    def _status(self, handle: str) -> Status:
        name, _, config_id = handle.partition("/")
        endpoint = self.client.describe_endpoint(EndpointName=name)
        state, config = endpoint["EndpointStatus"], endpoint["EndpointConfigName"]
        if state in BUSY_STATES:
            return Status("running", state)
        if state == "InService" and config_id in config:
            return Status("succeeded")
        reason = f"it is {state}"
        if state == "InService":
            reason = f"the update was rolled back or lost to another, and {config} is in service"
        return Status("failed", f"{reason}. {endpoint.get('FailureReason', '')}".removesuffix(". "))


class EndpointWork:
    """The Work of creating the endpoint, or of updating it to match the experiment's file."""

    def __init__(self, store: Store, settings: Endpoint) -> None:
        self._store, self._settings = store, settings
        experiment = store.experiment
        self.service = Endpoints(store)
        self.timeout, self.poll = settings.timeout, experiment.aws.poll
        self._server_yaml = _yaml_for_servers(experiment)
        self._file = store.root / "endpoint" / f"experiment-{digest(self._server_yaml)}.yaml"
        self._environment = {EXPERIMENT_VARIABLE: str(self._file)}
        self._container = {"Image": experiment.aws.image, "Environment": self._environment}
        self._model = {
            "PrimaryContainer": self._container,
            "ExecutionRoleArn": settings.role or experiment.aws.role,
            **network(experiment.aws),
        }
        self._variant = {
            "VariantName": _VARIANT,
            "InstanceType": settings.instance_type,
            "InitialInstanceCount": settings.instances,
        }
        self.output = f"endpoint-{digest([self._model, self._variant, experiment.aws.kms_key])}"

    def is_current(self) -> bool:
        """Return whether the endpoint is in service with the wanted config."""
        endpoint = self.describe()
        in_service = endpoint.get("EndpointStatus") in ("InService", "SystemUpdating")
        return in_service and self.output in endpoint["EndpointConfigName"]

    def describe(self) -> dict[str, Any]:
        """Return SageMaker's description of the endpoint; empty if it does not exist."""
        return describe_if_exists(self.service.client.describe_endpoint, EndpointName=self._settings.name)

    def require_same_store(self, endpoint: dict[str, Any]) -> None:
        """Raise if the endpoint serves another store, unless `take_over` is set."""
        config = endpoint["EndpointConfigName"]
        if not self._settings.take_over and not self._serves_this_store(config):
            raise ConfigError(
                f"aws.endpoint.name is {self._settings.name!r}, an endpoint that does not serve "
                f"{self._store.root}. Choose another name, or set aws.endpoint.take_over: true; "
                f"its config, {config}, is then kept for going back."
            )

    def submit(self, name: str) -> str:
        with as_config_error("aws.endpoint"):
            endpoint = self.describe()
            if endpoint:
                self.require_same_store(endpoint)
            if not self.is_current():
                self._create_or_update(name, endpoint)
        return f"{self._settings.name}/{self.output}"

    def collect(self, name: str, handle: str) -> None:
        """There is nothing to fetch. Old configs and models cost nothing, and stay for going back."""

    def _create_or_update(self, name: str, existing: dict[str, Any]) -> None:
        client, experiment, endpoint = self.service.client, self._store.experiment, self._settings.name
        state = existing.get("EndpointStatus")
        if state in BUSY_STATES:  # an earlier try or another run is changing it; the wait shows the result
            return
        if state == "Failed":
            client.delete_endpoint(EndpointName=endpoint)  # a failed endpoint can only be deleted
        if state in ("Failed", "Deleting"):
            raise JobError(f"The endpoint {endpoint} was {state}. It is created afresh once it is gone.")
        self._file.create(self._server_yaml.encode())
        tagged = {"Tags": tags(experiment)}
        _call_idempotently(client.create_model, ModelName=name, **self._model_in_region(), **tagged)
        _call_idempotently(
            client.create_endpoint_config,
            EndpointConfigName=name,
            ProductionVariants=[self._variant | {"ModelName": name}],
            **encryption(experiment.aws, "KmsKeyId"),
            **tagged,
        )
        names = {"EndpointName": endpoint, "EndpointConfigName": name}
        if existing:
            _call_idempotently(
                client.update_endpoint,
                **names,
                RetainAllVariantProperties=self._keeps_its_size(existing),
                DeploymentConfig=_BLUE_GREEN,
            )
        else:
            _call_idempotently(client.create_endpoint, **names, **tagged)

    def _model_in_region(self) -> dict[str, Any]:
        """Tell the servers their region, which only Airflow's connection may know."""
        region = {"AWS_DEFAULT_REGION": self.service.client.meta.region_name}
        container = self._container | {"Environment": self._environment | region}
        return self._model | {"PrimaryContainer": container}

    def _keeps_its_size(self, endpoint: dict[str, Any]) -> bool:
        """Return whether a scaled fleet keeps its size. It does, unless `instances` was raised above it."""
        running, wanted = endpoint.get("ProductionVariants", []), self._settings.instances
        if [variant["VariantName"] for variant in running] != [_VARIANT]:  # SageMaker retains by the name
            return False
        size = running[0].get("DesiredInstanceCount")
        initial = self._first_variant(endpoint["EndpointConfigName"]).get("InitialInstanceCount")
        was_scaled = size is not None and size != initial
        return was_scaled and (wanted == initial or wanted <= size)

    def _first_variant(self, config: str) -> dict[str, Any]:
        description = describe_if_exists(
            self.service.client.describe_endpoint_config, EndpointConfigName=config
        )
        return dict(description["ProductionVariants"][0]) if description else {}

    def _serves_this_store(self, config: str) -> bool:
        name = self._first_variant(config).get("ModelName")
        return bool(name and model_serves(self._store, name))


def model_serves(store: Store, name: str) -> bool:
    """Return whether the SageMaker model of this name is a server of this store."""
    model = describe_if_exists(store.session.client("sagemaker").describe_model, ModelName=name)
    file = model.get("PrimaryContainer", {}).get("Environment", {}).get(EXPERIMENT_VARIABLE, "")
    return bool(file.startswith(f"{store.root}/endpoint/"))


def ask_model(session: Session, endpoint: str) -> Any:
    """Return what one of the endpoint's servers would answer to GET /model."""
    try:
        with as_config_error(f"aws.endpoint.name is {endpoint!r}"):
            answer = session.client("sagemaker-runtime").invoke_endpoint(
                EndpointName=endpoint, ContentType="application/json", Body=b'{"request_type": "model_id"}'
            )
    except (BotoCoreError, ClientError) as error:
        raise ConnectionError(error) from None
    return json.load(answer["Body"])


def describe_if_exists(describe: Any, **name: str) -> dict[str, Any]:
    """Return what SageMaker says of a resource; nothing if there is no such resource."""
    with suppress_absent():
        return dict(describe(**name))
    return {}


def _call_idempotently(call: Any, **request: Any) -> None:
    """Make a call that an earlier try, or another run, may have made already."""
    with as_config_error("SageMaker refuses aws.endpoint", "ValidationException"):
        try:
            call(**request)
        except ClientError as error:
            if is_absent(error):
                raise JobError(f"SageMaker does not yet see what was just created: {error}") from None
            if "already existing" not in str(error) and "in-progress endpoint" not in str(error):
                raise


def _yaml_for_servers(experiment: Experiment) -> str:
    """Return the experiment as YAML without the DAG's own settings, so that tuning replaces no server."""
    content = experiment.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_FOR_SERVERS)
    content["serving"] = experiment.serving.model_dump(
        mode="json", exclude_defaults=True, exclude={"url", "spool"}
    )
    content["aws"] = experiment.aws.model_dump(include={"region", "dynamodb", "firehose"}, exclude_none=True)
    return yaml.safe_dump(content).replace("${", "$${")  # its variables have been filled in already
