"""Check that each AWS resource that an experiment names exists, and is set up as it must be."""

import re
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

from banditflow.backends.aws.endpoint import EndpointWork
from banditflow.config.aws import Endpoint
from banditflow.errors import ConfigError
from banditflow.schema import Role
from banditflow.store.ledger.dynamodb import KEYS
from banditflow.store.store import Store

ENGINE = "Athena engine version 3"
_ECR_IMAGE = re.compile(
    r"(?P<account>\d{12})\.dkr\.ecr\.(?P<region>[\w-]+)\.[\w.]+/"
    r"(?P<repository>[^:@]+)(?::(?P<tag>[^@]+))?(?:@(?P<digest>.+))?"
)


def aws_checks(store: Store) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each setting with its check, which describes the resource or raises."""
    aws = store.experiment.aws
    if aws.dynamodb:
        yield "aws.dynamodb.table", partial(_check_table, store, aws.dynamodb.table)
    if aws.athena:
        yield "aws.athena.database", partial(_check_database, store, aws.athena.database)
        yield "aws.athena.workgroup", partial(_check_workgroup, store, aws.athena.workgroup)
    for role in get_args(Role):
        if aws.firehose and (stream := getattr(aws.firehose, role)):
            yield f"aws.firehose.{role}", partial(_check_stream, store, stream, getattr(store.logs, role))
    if aws.image:
        yield "aws.image", partial(_check_image, store, aws.image)
    if aws.role:
        yield "aws.role", partial(_check_role, store, aws.role)
    if aws.endpoint and aws.endpoint.role:
        yield "aws.endpoint.role", partial(_check_role, store, aws.endpoint.role)
    if aws.kms_key:
        yield "aws.kms_key", partial(_check_key, store, aws.kms_key)
    if aws.vpc:
        yield "aws.vpc", partial(_check_network, store, aws.vpc.subnets, aws.vpc.security_groups)
    if aws.endpoint:
        yield "aws.endpoint", partial(_check_endpoint, store, aws.endpoint)
    if aws.cloudwatch:
        yield "aws.cloudwatch", partial(_check_metrics, store, aws.cloudwatch.namespace)


def _check_table(store: Store, name: str) -> str:
    table = store.session.client("dynamodb").describe_table(TableName=name)["Table"]
    kinds = {field["AttributeName"]: field["AttributeType"] for field in table["AttributeDefinitions"]}
    keys = {key["AttributeName"]: (key["KeyType"], kinds[key["AttributeName"]]) for key in table["KeySchema"]}
    if keys != KEYS:
        raise ConfigError(
            f"{name} needs the partition key `experiment` (text) and the sort key `number` (a number)."
        )
    return f"{name} has the right keys."


def _check_database(store: Store, name: str) -> str:
    store.session.client("glue").get_database(Name=name)
    return f"{name} exists."


def _check_workgroup(store: Store, name: str) -> str:
    workgroup = store.session.client("athena").get_work_group(WorkGroup=name)["WorkGroup"]
    if workgroup["State"] != "ENABLED":
        raise ConfigError(f"{name} is disabled. Enable it.")
    settings = workgroup.get("Configuration", {})
    if problems := list(_workgroup_problems(store, settings)):
        raise ConfigError(f"{name} {', and '.join(problems)}. Change that, or use another workgroup.")
    lines = [f"{name} is enabled, on {ENGINE}."]
    if prefix := _enforced_results(settings).get("OutputLocation"):
        lines.append(f"It enforces results in {prefix}, which Airflow's role must read and write.")
    if limit := settings.get("BytesScannedCutoffPerQuery"):
        lines.append(f"It cancels the join of a window with over {limit / 1e6:,.0f} MB of logs.")
    return " ".join(lines)


def _workgroup_problems(store: Store, settings: dict[str, Any]) -> Iterator[str]:
    """Yield each of a workgroup's settings that would fail the join's query, or hide its output."""
    if (engine := settings.get("EngineVersion", {}).get("EffectiveEngineVersion")) != ENGINE:
        yield f"runs {engine or 'an unknown engine'}, while the join is written for {ENGINE}"
    if settings.get("ManagedQueryResultsConfiguration", {}).get("Enabled"):
        yield "keeps results in Athena's own storage, while the join reads them from S3"
    if settings.get("IdentityCenterConfiguration", {}).get("EnableIdentityCenter"):
        yield "is for users of IAM Identity Center, while Airflow comes with a role"
    if (
        settings.get("EnableMinimumEncryptionConfiguration")
        and not settings.get("EnforceWorkGroupConfiguration")
        and "EncryptionConfiguration" in settings.get("ResultConfiguration", {})
    ):
        yield "wants each query to ask for encryption, while the join leaves that to the bucket"
    enforced = _enforced_results(settings)
    if enforced.get("EncryptionConfiguration", {}).get("EncryptionOption") == "CSE_KMS":
        yield "enforces client-side encryption (CSE_KMS), which the join cannot read"
    if prefix := enforced.get("OutputLocation"):
        try:
            (store.locate(prefix.rstrip("/")) / f"doctor-{uuid.uuid4().hex}").read()
        except (OSError, ConfigError) as error:
            yield f"enforces results in {prefix}, which cannot be read ({error})"


def _enforced_results(settings: dict[str, Any]) -> Any:
    return settings.get("ResultConfiguration", {}) if settings.get("EnforceWorkGroupConfiguration") else {}


def _check_stream(store: Store, name: str, logs: tuple[str, ...]) -> str:
    stream = store.session.client("firehose").describe_delivery_stream(DeliveryStreamName=name)
    target = stream["DeliveryStreamDescription"]["Destinations"][0].get("ExtendedS3DestinationDescription")
    prefix = target and f"s3://{target['BucketARN'].rpartition(':')[2]}/{target.get('Prefix', '')}"
    log_prefixes = [f"{store.locate(location)}/" for location in logs]
    if not prefix or not prefix.startswith(tuple(log_prefixes)):
        raise ConfigError(
            f"{name} delivers to {prefix or 'no S3 bucket'}, but the join reads {', '.join(log_prefixes)}."
        )
    if target.get("CompressionFormat", "GZIP") not in ("GZIP", "UNCOMPRESSED"):
        raise ConfigError(f"{name} compresses with {target['CompressionFormat']}. Choose GZIP.")
    experiment = store.experiment
    buffering = target.get("BufferingHints", {}).get("IntervalInSeconds", 300)
    delay = buffering + experiment.serving.flush.total_seconds()
    if delay >= experiment.rewards.grace.total_seconds():
        raise ConfigError(f"A line may take {delay:g} s through {name}. Set rewards.grace above that.")
    return f"{name} delivers to {prefix}."


def _check_image(store: Store, image: str) -> str:
    ecr = store.session.client("ecr")
    parts = _ECR_IMAGE.fullmatch(image)
    if not parts or parts["region"] != ecr.meta.region_name:
        raise ConfigError(f"{image} is not in the ECR of {ecr.meta.region_name}. Push it there.")
    version = {"imageDigest": parts["digest"]} if parts["digest"] else {"imageTag": parts["tag"] or "latest"}
    ecr.describe_images(registryId=parts["account"], repositoryName=parts["repository"], imageIds=[version])
    return "It is in ECR."


def _check_role(store: Store, arn: str) -> str:
    role = store.session.client("iam").get_role(RoleName=arn.rpartition("/")[2])["Role"]
    if "sagemaker.amazonaws.com" not in str(role["AssumeRolePolicyDocument"]):
        raise ConfigError(f"{arn} does not trust sagemaker.amazonaws.com. Add it to the role's trust policy.")
    return "SageMaker may assume it."


def _check_key(store: Store, key: str) -> str:
    if not store.session.client("kms").describe_key(KeyId=key)["KeyMetadata"]["Enabled"]:
        raise ConfigError(f"{key} is disabled. Enable it.")
    return f"{key} is enabled."


def _check_network(store: Store, subnets: tuple[str, ...], groups: tuple[str, ...]) -> str:
    ec2 = store.session.client("ec2")
    resources = [
        *ec2.describe_subnets(SubnetIds=subnets)["Subnets"],
        *ec2.describe_security_groups(GroupIds=groups)["SecurityGroups"],
    ]
    if len(networks := sorted({resource["VpcId"] for resource in resources})) > 1:
        raise ConfigError(f"The subnets and security groups lie in {' and '.join(networks)}. Use one VPC.")
    return f"All are in {networks[0]}."


def _check_endpoint(store: Store, settings: Endpoint) -> str:
    work = EndpointWork(store, settings)
    if not (endpoint := work.describe()):
        return f"{settings.name} does not exist yet. The next run creates it."
    work.require_same_store(endpoint)
    state = endpoint["EndpointStatus"]
    if state in ("Failed", "OutOfService", "UpdateRollbackFailed"):
        raise ConfigError(f"{settings.name} is {state}. {endpoint.get('FailureReason', '')}".strip())
    return f"{settings.name} is {state}{'.' if work.is_current() else ', and not yet as the file has it.'}"


def _check_metrics(store: Store, namespace: str) -> str:
    metrics = store.session.client("cloudwatch").list_metrics(Namespace=namespace)["Metrics"]
    return f"{namespace} {'has metrics' if metrics else 'has no metrics yet'}."
