"""Training and evaluation as Ray jobs, through the Jobs API."""

import shlex
from typing import Any, ClassVar

import httpx

from banditflow.backends import transfer
from banditflow.backends.service import LAST_LINES, Status, UnavailableError
from banditflow.config.trials import Ray
from banditflow.errors import ConfigError
from banditflow.jobs.spec import Spec, save_spec
from banditflow.jobs.train.spec import TrainSpec
from banditflow.store.store import Store

_LOST_NODE_ERRORS = ("JOB_SUPERVISOR_ACTOR_DIED", "JOB_SUPERVISOR_ACTOR_START_TIMEOUT")


class RayJobs:
    """The Service for a Ray cluster. A handle is a job's submission id."""

    kind: ClassVar[str] = "Ray job"

    def __init__(self, store: Store) -> None:
        assert store.experiment.ray
        self._session, self._connection = store.session, store.experiment.ray.connection

    def status(self, handle: str) -> Status:
        try:
            job = self.request("GET", handle)
        except httpx.HTTPError as error:
            return Status("unknown", repr(error))
        if job is None:  # a head that restarts forgets its jobs
            return Status("missing", preempted=True)
        state, message = job["status"], job.get("message") or ""
        if state == "SUCCEEDED":
            return Status("succeeded")
        if state in ("PENDING", "RUNNING"):
            return Status("running", message if state == "PENDING" else "")
        # The message of a failed command ends with its last lines, and so with the error.
        reason = message.strip().rpartition("\n")[2] if state == "FAILED" else f"it ended as {state}"
        return Status(
            "failed",
            reason,
            permanent=transfer.PERMANENT in message,
            preempted=job.get("error_type") in _LOST_NODE_ERRORS,
        )

    def cancel(self, handle: str) -> None:
        self.request("POST", f"{handle}/stop")

    def last_lines(self, handle: str) -> list[str]:
        try:
            answer = self.request("GET", f"{handle}/logs") or {}
            return str(answer.get("logs", "")).splitlines()[-LAST_LINES:]
        except httpx.HTTPError as error:
            return [f"(The job's log cannot be read: {error!r})"]

    def link(self, handle: str) -> str:
        return f"{str(self._session.ray(self._connection).base_url).rstrip('/')}/#/jobs/{handle}"

    def request(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """Call the Jobs API, and return its answer; None if it knows no such job."""
        answer = self._session.ray(self._connection).request(method, f"api/jobs/{path}", json=body)
        if answer.status_code in (401, 403):
            raise ConfigError(
                f"Ray refuses the connection {self._connection!r}. Give the cluster's token as its password."
            )
        if answer.status_code == 400 or (answer.status_code in (404, 405) and not path):
            raise ConfigError(
                f"The connection {self._connection!r} or the section `ray` is wrong: {answer.url} answers "
                f"{answer.status_code}, {answer.text.strip()[-500:]}"
            )
        return None if answer.status_code == 404 else answer.raise_for_status().json()


class RayWork(transfer.SpecWork):
    """The Work of running one spec on Ray."""

    def __init__(self, store: Store, spec: Spec, settings: Ray) -> None:
        super().__init__(store, spec)
        self._settings, self.service = settings, RayJobs(store)
        self.timeout, self.poll = settings.timeout, settings.poll

    def submit(self, name: str) -> str:
        try:
            if self.service.request("GET", name) is None:
                self.service.request("POST", "", self._submission(name))
        except httpx.HTTPError as error:  # Ray answers 500 to a name that is taken, too
            if self.service.status(name).state in ("missing", "unknown"):
                raise UnavailableError(f"Ray takes no job just now: {error!r}") from None
        return name

    def _submission(self, name: str) -> dict[str, Any]:
        settings, resources = self._settings, self._resources
        training = self._spec.training if isinstance(self._spec, TrainSpec) else self._store.experiment.train
        arguments = [str(self._store.root), save_spec(self._store, self._spec), self.output, name]
        return {
            "submission_id": name,
            "entrypoint": shlex.join([settings.python, "-m", "banditflow.cli.container", "job", *arguments]),
            "entrypoint_num_cpus": resources.cpus or settings.cpus,
            "entrypoint_num_gpus": settings.gpus if resources.gpus is None else resources.gpus,
            "entrypoint_memory": training.memory_mb * 2**20,
            "runtime_env": self._runtime_env(),
            "metadata": {"experiment": self._store.experiment.name},
        }

    def _runtime_env(self) -> dict[str, Any]:
        """Tell the job the store's region, since it may start on any node."""
        runtime_env: dict[str, Any] = self._settings.runtime_env
        if not (region := self._store.experiment.aws.region):
            return runtime_env
        return runtime_env | {"env_vars": {"AWS_DEFAULT_REGION": region} | runtime_env.get("env_vars", {})}
