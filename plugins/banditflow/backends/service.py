"""What a remote back end offers. Waiting, retrying and remembering are Airflow's part."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar, Literal, Protocol

from banditflow.storage.digests import digest

MAX_NAME = 63  # SageMaker's limit, and the strictest
LAST_LINES = 100  # of a failed job's log; enough for a traceback


class JobError(Exception):
    """A remote job ended badly, and another attempt may not."""


class PreemptedError(JobError):
    """A remote job lost its machine, through no fault of its own."""


class UnavailableError(JobError):
    """The service takes no job just now: it is away, throttling or at its quota."""


@dataclass(frozen=True)
class Status:
    # Unknown means that the service gives no answer just now. Paused is said by the ledger, of a trial.
    state: Literal["running", "succeeded", "failed", "missing", "unknown", "paused"]
    detail: str = ""
    permanent: bool = False  # another attempt would fail in the same way
    preempted: bool = False


class Service(Protocol):
    """Knows jobs by their handles alone, so that a trigger can use it without the experiment."""

    kind: ClassVar[str]

    def status(self, handle: str) -> Status: ...

    def cancel(self, handle: str) -> None:
        """Does nothing to a job that has ended or is missing."""

    def last_lines(self, handle: str) -> list[str]:
        """The end of the job's own log."""

    def link(self, handle: str) -> str:
        """The job's page in the service's console."""


class Work(Protocol):
    """One thing for a service to make."""

    @property
    def service(self) -> Service: ...

    @property
    def output(self) -> str:
        """An id that changes when what is wanted does."""

    @property
    def timeout(self) -> timedelta: ...

    @property
    def poll(self) -> timedelta: ...

    def submit(self, name: str) -> str:
        """Start the job unless one of this name exists, and return its handle."""

    def collect(self, name: str, handle: str) -> None:
        """Publish what the job made."""


def job_name(experiment: str, output: str, asker: object, attempt: int) -> str:
    """Legal in every service, and never that of another asker's job."""
    tail = f"-{output}-{digest(asker)[:8]}-{attempt}"
    return re.sub("[^A-Za-z0-9]+", "-", experiment)[: MAX_NAME - len(tail)].rstrip("-") + tail
