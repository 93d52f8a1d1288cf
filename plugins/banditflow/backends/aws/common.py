"""What the AWS back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from botocore.exceptions import BotoCoreError, ClientError

from banditflow.backends.service import LAST_LINES, Status
from banditflow.config.aws import EXPERIMENT_TAG, Aws
from banditflow.config.experiment import Experiment
from banditflow.storage.session import error_code, is_transient
from banditflow.store.store import StoreFiles

MAX_LOG_PAGES = 50
_CONSOLES = {"aws-cn": "console.amazonaws.cn", "aws-us-gov": "console.amazonaws-us-gov.com"}


class AwsService(ABC):
    """The base of each AWS Service. It turns botocore's errors into a Status."""

    kind: ClassVar[str]
    api: ClassVar[str]

    def __init__(self, files: StoreFiles) -> None:
        self._session = files.session

    @property
    def client(self) -> Any:
        return self._session.client(self.api)

    def status(self, handle: str) -> Status:
        try:
            return self._status(handle)
        except (BotoCoreError, ClientError) as error:
            if is_absent(error):
                return Status("missing")
            if is_transient(error):
                return Status("unknown", str(error))
            raise

    @abstractmethod
    def _status(self, handle: str) -> Status: ...

    def _console(self, page: str) -> str:
        meta = self.client.meta
        host = _CONSOLES.get(meta.partition, "console.aws.amazon.com")
        return f"https://{host}/{self.api}/home?region={meta.region_name}#/{page}"

    def _log_tail(self, group: str, **streams: Any) -> list[str]:
        """Return the end of a log. If it cannot be read, say so, and do not hide the job's failure."""
        logs = self._session.client("logs")
        try:
            pages = logs.get_paginator("describe_log_streams").paginate(
                logGroupName=group, limit=1, **streams
            )
            stream = next(pages.search("logStreams[].logStreamName"), None)
            return _last_events(logs, logGroupName=group, logStreamName=stream) if stream else []
        except (BotoCoreError, ClientError) as error:
            return [f"(The log group {group} cannot be read: {error})"]


def _last_events(logs: Any, **request: str) -> list[str]:
    """Page back through a log. A page may be short or empty; only a repeated token marks the start."""
    lines: list[str] = []
    for _ in range(MAX_LOG_PAGES):
        page = logs.get_log_events(**request, limit=LAST_LINES - len(lines))
        lines[:0] = (event["message"] for event in page["events"])
        if len(lines) >= LAST_LINES or page["nextBackwardToken"] == request.get("nextToken"):
            return lines
        request["nextToken"] = page["nextBackwardToken"]
    return ["(Earlier lines are in CloudWatch Logs.)", *lines]


def is_absent(error: Exception) -> bool:
    """Return whether an error means "not found". SageMaker and Athena may say so only in the message."""
    code, message = error_code(error), str(error).lower()
    return code in ("ResourceNotFound", "EntityNotFoundException") or (
        code in ("ValidationException", "InvalidRequestException")
        and ("not found" in message or "could not find" in message)
    )


@contextmanager
def suppress_absent(*codes: str) -> Iterator[None]:
    """Ignore an error that means "not found", or that has one of these codes."""
    try:
        yield
    except ClientError as error:
        if not is_absent(error) and error_code(error) not in codes:
            raise


def tags(experiment: Experiment) -> list[dict[str, str]]:
    """Return the tags of an experiment's resources."""
    pairs = experiment.aws.tags | {EXPERIMENT_TAG: experiment.name}
    return [{"Key": key, "Value": value} for key, value in pairs.items()]


def network(aws: Aws) -> dict[str, Any]:
    """Return the part of a request that names the VPC, if there is one."""
    if not aws.vpc:
        return {}
    return {"VpcConfig": {"Subnets": aws.vpc.subnets, "SecurityGroupIds": aws.vpc.security_groups}}


def encryption(aws: Aws, key: str) -> dict[str, str]:
    """Return the part of a request that names the KMS key as `key`, if there is one."""
    return {key: aws.kms_key} if aws.kms_key else {}
