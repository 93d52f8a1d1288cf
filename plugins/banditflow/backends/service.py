"""The interface of a remote back end. Waiting and retrying are left to airflow/task_runner.py."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar, Literal, Protocol

from banditflow.storage.digests import digest

MAX_NAME = 63  # SageMaker's limit, and the strictest
LAST_LINES = 100  # of a failed job's log; enough for a traceback


class JobError(Exception):
    """A remote job ended badly, but another attempt may succeed."""


class PreemptedError(JobError):
    """A remote job lost its machine, which is not the job's fault."""


class UnavailableError(JobError):
    """The service takes no job just now: it is down, throttling or at its quota."""


@dataclass(frozen=True)
class Status:
    """The state of a remote job."""

    # "unknown" means that the service does not answer just now. "paused" comes from the ledger, for a trial.
    state: Literal["running", "succeeded", "failed", "missing", "unknown", "paused"]
    detail: str = ""
    permanent: bool = False  # another attempt would fail in the same way
    preempted: bool = False


class Service(Protocol):
    """Polls and cancels running jobs. It needs only their handles, so a trigger can use it."""

    kind: ClassVar[str]

    def status(self, handle: str) -> Status:
        """Return the job's state."""

    def cancel(self, handle: str) -> None:
        """Stop the job, unless it has ended or is missing."""

    def last_lines(self, handle: str) -> list[str]:
        """Return the end of the job's log."""

    def link(self, handle: str) -> str:
        """Return the address of the job's page in the service's console."""


class Work(Protocol):
    """One output for a service to make: how to submit its job, and how to collect the result."""

    @property
    def service(self) -> Service: ...

    @property
    def output(self) -> str:
        """The id of what is to be made. It changes when the inputs do."""

    @property
    def timeout(self) -> timedelta: ...

    @property
    def poll(self) -> timedelta: ...

    def submit(self, name: str) -> str:
        """Start the job unless one of this name exists, and return its handle."""

    def collect(self, name: str, handle: str) -> None:
        """Publish what the job made."""


def job_name(experiment: str, output: str, owner: object, attempt: int) -> str:
    """Return a name that every service accepts, and that no other owner's job has."""
    tail = f"-{output}-{digest(owner)[:8]}-{attempt}"
    return re.sub("[^A-Za-z0-9]+", "-", experiment)[: MAX_NAME - len(tail)].rstrip("-") + tail
