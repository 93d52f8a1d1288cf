"""The `aws` section of an experiment file. Each section inside it switches one service on."""

import re
from datetime import timedelta
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from banditflow.config.section import SWITCH, Section
from banditflow.times import Duration

MAX_JOB_TIME = timedelta(days=28)
OWN_TAG = "banditflow:experiment"


def _like(pattern: str, advice: str) -> AfterValidator:
    """botocore sends whatever it is given, so names are checked here, where the error can name its key."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _job_time(duration: timedelta) -> timedelta:
    if not timedelta(seconds=1) <= duration <= MAX_JOB_TIME:
        raise ValueError("give between 1s and 28d")
    return duration


def _name(longest: int, shortest: int = 1) -> AfterValidator:
    return _like(
        rf"[A-Za-z0-9_.-]{{{shortest},{longest}}}",
        f"give a name of {shortest} to {longest} letters, digits, hyphens, underscores and dots",
    )


Timeout = Annotated[Duration, AfterValidator(_job_time)]
InstanceType = Annotated[str, _like(r"ml\.[a-z0-9-]+\.[a-z0-9]+", "give an instance type like ml.m5.large")]
Image = Annotated[str, _like(r"\S{1,255}", "give the address of the runtime image in ECR")]
Role = Annotated[
    str, _like(r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]+", "give the ARN of an IAM role, not its name")
]
NetworkId = Annotated[str, _like(r"[-0-9a-zA-Z]{1,32}", "give an id like subnet-0a1b2c or sg-0a1b2c")]
TagKey = Annotated[
    str, _like(r"(?!aws:|banditflow:)[\w .:/=+@-]{1,128}", "use up to 128 letters, digits and _.:/=+-@")
]
TagValue = Annotated[str, _like(r"[\w .:/=+@-]{0,256}", "use up to 256 letters, digits and _.:/=+-@")]


class DynamoDb(Section):
    table: Annotated[str, _name(255, shortest=3)]


class Athena(Section):
    database: Annotated[str, _like(r"[a-z0-9_]{1,255}", "use lower-case letters, digits and underscores")]
    workgroup: Annotated[str, _name(128)] = "primary"
    timeout: Timeout = timedelta(minutes=30)


class TrainingJob(Section):
    instance_type: InstanceType = "ml.m5.large"
    volume_gb: int = Field(30, ge=1, le=16384)
    spot: bool = False
    timeout: Timeout = timedelta(hours=1)


class Endpoint(Section):
    name: Annotated[
        str,
        _like(
            r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", "use up to 63 letters, digits and inner hyphens"
        ),
    ]
    instance_type: InstanceType = "ml.m5.large"
    instances: int = Field(1, ge=1)
    role: Role | None = None
    take_over: bool = False
    timeout: Timeout = timedelta(hours=1)


class Firehose(Section):
    decisions: Annotated[str, _name(64)]
    rewards: Annotated[str, _name(64)] | None = None


class CloudWatch(Section):
    namespace: Annotated[
        str, _like(r"(?!AWS/|:)[A-Za-z0-9._/#: -]{1,255}", "use letters, digits and ._-/#:, not under AWS/")
    ] = "banditflow"


class Vpc(Section):
    subnets: tuple[NetworkId, ...] = Field(min_length=1, max_length=16)
    security_groups: tuple[NetworkId, ...] = Field(min_length=1, max_length=5)


class Aws(Section):
    connection: str | None = None
    region: Annotated[str, _like(r"[a-z]+(-[a-z]+)+-\d+", "give a region like eu-west-1")] | None = None
    poll: Timeout = timedelta(seconds=15)
    image: Image | None = None
    role: Role | None = None
    vpc: Vpc | None = None
    kms_key: Annotated[str, _like(r"[\w:/-]{1,2048}", "give the id, alias or ARN of a KMS key")] | None = None
    tags: dict[TagKey, TagValue] = Field(default_factory=dict, max_length=49)
    dynamodb: Annotated[DynamoDb | None, SWITCH] = None
    athena: Annotated[Athena | None, SWITCH] = None
    training: Annotated[TrainingJob | None, SWITCH] = None
    evaluation: Annotated[TrainingJob | None, SWITCH] = None
    endpoint: Annotated[Endpoint | None, SWITCH] = None
    firehose: Annotated[Firehose | None, SWITCH] = None
    cloudwatch: Annotated[CloudWatch | None, SWITCH] = None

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
    def parts_needing_s3(self) -> list[str]:
        parts = ("athena", "training", "evaluation", "endpoint", "firehose")
        return [f"aws.{part}" for part in parts if getattr(self, part)]
