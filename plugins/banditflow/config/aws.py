"""The `aws` section of an experiment file. Each section inside it switches one service on."""

import re
from datetime import timedelta
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from banditflow.config.section import SWITCH, Section
from banditflow.times import Duration

MAX_JOB_TIME = timedelta(days=28)
EXPERIMENT_TAG = "banditflow:experiment"


def _matching(pattern: str, advice: str) -> AfterValidator:
    """Check a name against a pattern here, where the error can name its key. botocore sends anything."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _check_timeout(duration: timedelta) -> timedelta:
    if not timedelta(seconds=1) <= duration <= MAX_JOB_TIME:
        raise ValueError("give between 1s and 28d")
    return duration


def _resource_name(max_length: int, min_length: int = 1) -> AfterValidator:
    return _matching(
        rf"[A-Za-z0-9_.-]{{{min_length},{max_length}}}",
        f"give a name of {min_length} to {max_length} letters, digits, hyphens, underscores and dots",
    )


Timeout = Annotated[Duration, AfterValidator(_check_timeout)]
InstanceType = Annotated[
    str, _matching(r"ml\.[a-z0-9-]+\.[a-z0-9]+", "give an instance type like ml.m5.large")
]
Image = Annotated[str, _matching(r"\S{1,255}", "give the address of the runtime image in ECR")]
RoleArn = Annotated[
    str,
    _matching(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]+", "give the ARN of an IAM role, not its name"),
]
TableName = Annotated[str, _resource_name(255, min_length=3)]  # in DynamoDB
NetworkId = Annotated[str, _matching(r"[-0-9a-zA-Z]{1,32}", "give an id like subnet-0a1b2c or sg-0a1b2c")]
TagKey = Annotated[
    str, _matching(r"(?!aws:|banditflow:)[\w .:/=+@-]{1,128}", "use up to 128 letters, digits and _.:/=+-@")
]
TagValue = Annotated[str, _matching(r"[\w .:/=+@-]{0,256}", "use up to 256 letters, digits and _.:/=+-@")]


class DynamoDb(Section):
    """The section `aws.dynamodb`."""

    table: TableName
    """The table's name. It needs the partition key `experiment` (string) and the sort key `number` (number).
    Experiments with different names may share it."""


class Athena(Section):
    """The section `aws.athena`."""

    database: Annotated[str, _matching(r"[a-z0-9_]{1,255}", "use lower-case letters, digits and underscores")]
    """A Glue database, in which the join creates one table."""
    workgroup: Annotated[str, _resource_name(128)] = "primary"
    """The workgroup that runs the queries. It needs engine version 3."""
    timeout: Timeout = timedelta(minutes=30)
    """How long a query may take."""


class TrainingJob(Section):
    """The sections `aws.training` and `aws.evaluation`."""

    instance_type: InstanceType = "ml.m5.large"
    """The job's instance type."""
    volume_gb: int = Field(30, ge=1, le=16384)
    """The size of the job's disk, in GB."""
    spot: bool = False
    """Use spot instances. An interrupted trial resumes from its checkpoint, and any other job starts over."""
    timeout: Timeout = timedelta(hours=1)
    """How long the job may run. The task allows 30 minutes more for the job to start."""


class Endpoint(Section):
    """The section `aws.endpoint`."""

    name: Annotated[
        str,
        _matching(
            r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", "use up to 63 letters, digits and inner hyphens"
        ),
    ]
    """The endpoint's name."""
    instance_type: InstanceType = "ml.m5.large"
    """The servers' instance type. A server runs one worker for each core."""
    instances: int = Field(1, ge=1)
    """How many machines serve."""
    role: RoleArn | None = None
    """The ARN of the role that the servers run under. By default, `aws.role`."""
    take_over: bool = False
    """Allows updating an endpoint that does not serve this store."""
    timeout: Timeout = timedelta(hours=1)
    """How long the endpoint may take to come into service."""


class Firehose(Section):
    """The section `aws.firehose`."""

    decisions: Annotated[str, _resource_name(64)]
    """The stream for decisions. It must deliver to a location in `logs.decisions`."""
    rewards: Annotated[str, _resource_name(64)] | None = None
    """The stream for rewards. It must deliver to a location in `logs.rewards`. By default, the same one."""


class CloudWatch(Section):
    """The section `aws.cloudwatch`."""

    namespace: Annotated[
        str,
        _matching(r"(?!AWS/|:)[A-Za-z0-9._/#: -]{1,255}", "use letters, digits and ._-/#:, not under AWS/"),
    ] = "banditflow"
    """The namespace of the metrics."""


class Vpc(Section):
    """The section `aws.vpc`."""

    subnets: tuple[NetworkId, ...] = Field(min_length=1, max_length=16)
    """The ids of up to 16 subnets."""
    security_groups: tuple[NetworkId, ...] = Field(min_length=1, max_length=5)
    """The ids of up to 5 security groups."""


class Aws(Section):
    """The section `aws`."""

    connection: str | None = None
    """Airflow's connection to AWS. By default `aws_default`, or else boto3's default credentials."""
    region: Annotated[str, _matching(r"[a-z]+(-[a-z]+)+-\d+", "give a region like eu-west-1")] | None = None
    """The AWS region. By default, the connection's or boto3's."""
    poll: Timeout = timedelta(seconds=15)
    """How often a remote job's status is checked."""
    image: Image | None = None
    """The address in ECR of the runtime image, for jobs and the endpoint."""
    role: RoleArn | None = None
    """The ARN of the role that SageMaker runs under."""
    vpc: Vpc | None = None
    """The network of jobs and the endpoint."""
    kms_key: (
        Annotated[str, _matching(r"[\w:/-]{1,2048}", "give the id, alias or ARN of a KMS key")] | None
    ) = None
    """The KMS key that encrypts SageMaker's volumes and job outputs."""
    tags: dict[TagKey, TagValue] = Field(default_factory=dict, max_length=49)
    """Up to 49 tags for jobs, models, endpoint configs and the endpoint."""
    dynamodb: Annotated[DynamoDb | None, SWITCH] = None
    """Keeps the ledger in DynamoDB."""
    athena: Annotated[Athena | None, SWITCH] = None
    """Joins on [Athena](aws.md#athena)."""
    training: Annotated[TrainingJob | None, SWITCH] = None
    """Trains in [SageMaker jobs](aws.md#remote-jobs)."""
    evaluation: Annotated[TrainingJob | None, SWITCH] = None
    """Evaluates in SageMaker jobs."""
    endpoint: Annotated[Endpoint | None, SWITCH] = None
    """Serves from [a SageMaker endpoint](aws.md#the-endpoint)."""
    firehose: Annotated[Firehose | None, SWITCH] = None
    """Logs through [Firehose](aws.md#firehose)."""
    cloudwatch: Annotated[CloudWatch | None, SWITCH] = None
    """Sends metrics to [CloudWatch](aws.md#cloudwatch)."""

    @model_validator(mode="after")
    def _sagemaker_has_what_it_needs(self) -> Self:
        for part in ("training", "evaluation", "endpoint"):
            section = getattr(self, part)
            if section and not self.image:
                raise ValueError(f"aws.{part} needs aws.image, the address of the runtime image")
            if section and not (self.role or getattr(section, "role", None)):
                raise ValueError(f"aws.{part} needs aws.role, the ARN of the role that SageMaker runs under")
        return self

    @property
    def services_needing_s3(self) -> list[str]:
        """The sections that are switched on, and that need a store in S3."""
        parts = ("athena", "training", "evaluation", "endpoint", "firehose")
        return [f"aws.{part}" for part in parts if getattr(self, part)]
