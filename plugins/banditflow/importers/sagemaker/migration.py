"""`banditflow migrate`: take over an experiment of the SageMaker RL orchestrator.

The old resources are only read.
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import boto3
import yaml
from botocore.exceptions import BotoCoreError, ClientError
from pydantic import AliasPath, BaseModel, Field, ValidationError

from banditflow.config.experiment import Experiment
from banditflow.config.learner import LegacyConfig
from banditflow.config.loading import read_yaml
from banditflow.config.section import explain
from banditflow.errors import ConfigError, DataError
from banditflow.importers.sagemaker.models import Archive, adopt, learned_until, unpack
from banditflow.steps import deploy
from banditflow.store.store import Store
from banditflow.times import Clock, now, show_time

_SHARED = ("resource", "shared_resource")
_PARAMETERS = ("algor", "algorithms_parameters")
DIFFERENCES = (
    "A decision without a reward now counts as rewards.default (0); the old join dropped it. "
    "Send every reward, or set rewards.default to what silence means.",
    "A reward counts only within rewards.wait (10m) of its decision, and one without a time only if it is "
    "there when its window is joined. Raise rewards.wait if rewards take longer.",
    "Repeated decisions and rewards count once, and rewards that were posted to the endpoint now count.",
    "Figures are rewards, where higher is better. The old score was 1 - reward.",
    "A new model must pass the gate, and gets a canary while the evidence is thin.",
    "1% of decisions are spread evenly (learner.floor), so that no action has probability 0.",
    "Jobs and the server run where you start them. The old fleets, image and role are not carried over.",
)


class _OldConfig(BaseModel):
    stack: str | None = Field(None, validation_alias=AliasPath(*_SHARED, "resources_cf_stack_name"))
    experiments: str = Field(validation_alias=AliasPath(*_SHARED, "experiment_db", "table_name"))
    models: str = Field(validation_alias=AliasPath(*_SHARED, "model_db", "table_name"))
    arms: int = Field(validation_alias=AliasPath(*_PARAMETERS, "num_arms"))
    exploration: str = Field("egreedy", validation_alias=AliasPath(*_PARAMETERS, "exploration_policy"))
    epsilon: float = Field(0, validation_alias=AliasPath(*_PARAMETERS, "epsilon"))
    policies: int = Field(3, validation_alias=AliasPath(*_PARAMETERS, "num_policies"))

    def describes(self, archive: Archive) -> bool:
        """Return whether the archive's model has these settings."""
        learner = archive.learner
        if self.exploration.lower() == "egreedy":
            return archive == (self.arms, LegacyConfig(epsilon=self.epsilon))
        return (archive.arms, learner.exploration, learner.policies) == (
            self.arms,
            self.exploration.lower(),
            self.policies,
        )


@dataclass(frozen=True)
class _HostedModel:
    model_id: str
    archive: str
    notes: list[str]


def migrate(
    old_config: Path,
    experiment_id: str,
    target: Path,
    store_location: str,
    session: boto3.Session,
    clock: Clock = now,
) -> dict[str, Any]:
    """Write the experiment's file, unless it exists, and make the hosted model the live one."""
    try:
        old = _OldConfig.model_validate(read_yaml(old_config))
    except ValidationError as error:
        raise ConfigError(f"{old_config}: {explain(error)}. Give the orchestrator's config.yaml.") from None
    try:
        hosted = _find_hosted(session, old, experiment_id)
    except (BotoCoreError, ClientError) as error:
        raise DataError(
            f"The old experiment's tables cannot be read: {error} "
            "Check the AWS credentials and region, and the table names."
        ) from None
    notes = [*hosted.notes]
    if target.exists():
        notes.append(f"{target} exists, and was left as it is.")
    else:
        draft = _validated({"name": experiment_id, "store": store_location}, target)
        with TemporaryDirectory(prefix="banditflow-") as folder:
            archive = unpack(Store(draft).locate(hosted.archive), Path(folder))
        if not old.describes(archive):
            notes.append(f"The hosted model has other settings than {old_config}. The model's are used.")
        _write(target, _settings(experiment_id, store_location, hosted, archive))
    store = Store(Experiment.load(target), clock)
    if store.experiment.name != experiment_id:
        raise ConfigError(f"{target} is the experiment {store.experiment.name!r}. Choose another --output.")
    model = adopt(store, store.locate(hosted.archive), learned_until(hosted.model_id, clock()))
    if any(
        deployment.owner != _owner(deployment.serving.live) for deployment in store.ledger.state().deployments
    ):
        notes.append(f"Something has been deployed here since, so {model.id} was recorded but not made live.")
    else:
        deploy.force(store, model.id, f"It was hosted as {hosted.model_id}.", _owner(model.id))
    return {
        "config": str(target),
        "hosted_model_id": hosted.model_id,
        "model_id": model.id,
        "live_model_id": store.ledger.state().serving.live,
        "learned_until": model.learned_until,
        "notes": [
            f"It may have learned any decision before {show_time(model.learned_until)}. "
            "Only later ones train it further, or count as evidence about it.",
            *notes,
        ],
        "differences": DIFFERENCES,
    }


def _owner(model_id: str | None) -> str:
    return f"migrate/{model_id}"


def _settings(
    experiment_id: str, store_location: str, hosted: _HostedModel, archive: Archive
) -> dict[str, Any]:
    root, store = hosted.archive.partition("/training_jobs/")[0], store_location.rstrip("/")
    return {
        "name": experiment_id,
        "store": store_location,
        "actions": archive.arms,
        "schedule": "@hourly",
        "rewards": {"wait": "10m", "default": 0},
        # The server writes to the first of each, so the old places are only read.
        "logs": {
            "decisions": [f"{store}/decisions", f"{root}/inference_data"],
            "rewards": [f"{store}/rewards", f"{root}/rewards_data"],
        },
        "learner": {"type": "legacy", **archive.learner.model_dump(exclude_defaults=True)},
    }


def _validated(settings: dict[str, Any], target: Path) -> Experiment:
    try:
        return Experiment.model_validate(settings, context={"base": target.resolve().parent})
    except ValidationError as error:
        raise ConfigError(f"{target} cannot be written: {explain(error)}") from None


def _write(target: Path, settings: dict[str, Any]) -> None:
    _validated(settings, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("x", encoding="utf-8") as file:
        yaml.safe_dump(settings, file, sort_keys=False)


def _find_hosted(session: boto3.Session, old: _OldConfig, experiment_id: str) -> _HostedModel:
    tables, notes = _stack_tables(session, old.stack)
    dynamodb, key = session.resource("dynamodb"), {"experiment_id": experiment_id}
    experiments = dynamodb.Table(tables.get("experiment_id", old.experiments))
    if not (item := experiments.get_item(Key=key, ConsistentRead=True).get("Item")):
        raise ConfigError(f"The table {experiments.name} has no experiment {experiment_id!r}. Check the id.")
    hosting = item.get("hosting_workflow_metadata") or {}
    if not (model_id := hosting.get("last_hosted_model_id")):
        raise DataError(
            f"{experiment_id} has never hosted a model. Write an experiment file, "
            "and bring a model.tar.gz or joined data with `banditflow import`."
        )
    if next_model_id := hosting.get("next_model_to_host_id"):
        notes.append(f"The deployment of {next_model_id} has not finished. If it does, migrate again.")
    models = dynamodb.Table(tables.get("model_id", old.models))
    model = models.get_item(Key=key | {"model_id": model_id}, ConsistentRead=True).get("Item") or {}
    if model.get("train_state") != "Completed" or not model.get("s3_model_output_path"):
        raise DataError(f"The table {models.name} has no completed model {model_id}, though it is hosted.")
    return _HostedModel(model_id, model["s3_model_output_path"], notes)


def _stack_tables(session: boto3.Session, stack: str | None) -> tuple[dict[str, str], list[str]]:
    """Return the stack's table names by their last key, and notes. These names override the file's."""
    try:
        response = session.client("cloudformation").describe_stack_resources(StackName=stack) if stack else {}
    except ClientError as error:
        return {}, [f"The table names come from the file, since the stack cannot be read: {error}"]
    dynamodb = session.client("dynamodb")
    names = [
        resource["PhysicalResourceId"]
        for resource in response.get("StackResources", ())
        if resource["ResourceType"] == "AWS::DynamoDB::Table"
    ]
    keys = (dynamodb.describe_table(TableName=name)["Table"]["KeySchema"][-1] for name in names)
    return {key["AttributeName"]: name for key, name in zip(keys, names, strict=True)}, []
