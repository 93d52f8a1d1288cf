"""What the triggerer waits for: a remote job, a server's revision, a paused trial, and an approval."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

from airflow.triggers.base import BaseTrigger, TriggerEvent
from pydantic import BaseModel

from banditflow.airflow.connections import open_portable_store, open_session
from banditflow.backends.server import NO_USABLE_ANSWER, served_revision
from banditflow.config.experiment import Experiment
from banditflow.runtime import cached_property
from banditflow.times import EPOCH, now

if TYPE_CHECKING:
    from banditflow.backends.service import Service, Status
    from banditflow.store.store import Store

MAX_POLL_SECONDS = 300
PAUSE_POLL_SECONDS = 5
APPROVAL_POLL_SECONDS = 5
SERVER_TIMEOUT_SECONDS = 10


class RemoteJob(BaseModel):
    """A job that runs elsewhere, as it is stored in task state and in its trigger."""

    settings: dict[str, Any]  # from `portable_settings`: how to connect to the services and the ledger
    kind: str  # of its Service
    output: str
    name: str
    attempt: int
    poll_seconds: float
    is_trial: bool = False
    handle: str = ""  # set when the job is submitted, as are the two times below
    appear_by: float = 0  # until this time, a job that the service does not know may yet appear
    deadline: float = 0
    ended: bool = False
    failed: bool = False
    prestarted: list[str] = []  # the handles of the task's later jobs, which run beside this one

    def __str__(self) -> str:
        return f"The {self.kind} {self.handle or self.name}"

    @cached_property
    def store(self) -> Store:
        return open_portable_store(self.settings)

    @cached_property
    def service(self) -> Service:
        from banditflow.backends.selection import SERVICES

        return SERVICES[self.kind](self.store)

    def status(self) -> Status:
        """Ask the service for the job's status. Only the ledger knows whether a trial is paused."""
        status = self.service.status(self.handle)
        paused = self.is_trial and status.state == "running" and self.store.is_paused(self.output)
        return replace(status, state="paused") if paused else status

    def is_over(self, status: Status) -> bool:
        """Return whether the wait is over. A new job may be missing for a moment before it appears."""
        limit = min(self.appear_by, self.deadline) if status.state == "missing" else self.deadline
        return status.state in ("succeeded", "failed", "paused") or now().timestamp() >= limit

    def cancel(self, why: str) -> None:
        """Cancel the job and the prestarted ones, and record why."""
        from banditflow.backends.runner import end_job_if_running

        for handle in (self.handle or self.name, *self.prestarted):
            self.service.cancel(handle)
        end_job_if_running(self.store, self.name, "stopped", why)


@dataclass(eq=False)
class _Trigger(BaseTrigger):
    """Airflow stores a trigger's path and fields. Changing either fails the tasks that are deferred."""

    def __post_init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return f"{__name__}.{type(self).__name__}", arguments


@dataclass(eq=False)
class RemoteJobTrigger(_Trigger):
    """Fires when the job has ended or is overdue. The task decides what follows."""

    job: dict[str, Any]

    async def run(self) -> AsyncIterator[TriggerEvent]:
        job = RemoteJob.model_validate(self.job)
        last_status, delay = None, job.poll_seconds
        while not job.is_over(status := await asyncio.to_thread(job.status)):
            if status != last_status:
                self.log.info("%s is %s. %s", job, status.state, status.detail)
            last_status = status
            # Back off while the service does not answer.
            delay = min(2 * delay, MAX_POLL_SECONDS) if status.state == "unknown" else job.poll_seconds
            await asyncio.sleep(min(delay, job.deadline - now().timestamp()))
        yield TriggerEvent({"state": status.state})

    async def on_kill(self) -> None:
        job = RemoteJob.model_validate(self.job)
        await asyncio.to_thread(job.cancel, "Its task was cleared or marked.")


@dataclass(eq=False)
class ResumeTrigger(_Trigger):
    """Fires once a trial is no longer paused, or at the deadline."""

    settings: dict[str, Any]  # from `portable_settings`
    trial_id: str
    deadline: float

    async def run(self) -> AsyncIterator[TriggerEvent]:
        store = await asyncio.to_thread(open_portable_store, self.settings)
        while paused := await asyncio.to_thread(store.is_paused, self.trial_id):
            if now().timestamp() >= self.deadline:
                break
            await asyncio.sleep(PAUSE_POLL_SECONDS)
        yield TriggerEvent({"resumed": not paused})


@dataclass(eq=False)
class ApprovalTrigger(_Trigger):
    """Fires on an answer under Required Actions, at the deadline, or once the proposal is withdrawn."""

    settings: dict[str, Any]  # from `portable_settings`
    approval_id: str
    deadline: float
    instance_id: str  # of the task instance that asks
    params: dict[str, Any]

    async def run(self) -> AsyncIterator[TriggerEvent]:
        answer = asyncio.create_task(self._answer_by(datetime.fromtimestamp(self.deadline, UTC)))
        withdrawal = asyncio.create_task(self._wait_for_withdrawal())
        try:
            await asyncio.wait([answer, withdrawal], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            withdrawal.cancel()
        # A deadline in the past closes the question, so that Airflow refuses a late answer.
        event = answer.result() if answer.done() else await self._answer_by(EPOCH)
        yield TriggerEvent({**event.payload, "approval_id": self.approval_id})

    async def _answer_by(self, deadline: datetime) -> TriggerEvent:
        """Wait for a person's answer. At the deadline, return a rejection without a name."""
        from airflow.providers.standard.triggers.hitl import HITLTrigger  # slow to import

        question = HITLTrigger(
            ti_id=UUID(self.instance_id),
            options=["Approve", "Reject"],
            defaults=["Reject"],
            params=deepcopy(self.params),  # HITLTrigger modifies them
            timeout_datetime=deadline,
            poke_interval=APPROVAL_POLL_SECONDS,
        )
        [event] = [event async for event in question.run()]
        return event

    async def _wait_for_withdrawal(self) -> None:
        while True:
            try:
                if await asyncio.to_thread(self._is_withdrawn):
                    return
            except Exception as error:  # noqa: BLE001 - the question stays open, and its task checks again
                self.log.warning("The ledger cannot be read, so a withdrawal would go unseen: %r", error)
            await asyncio.sleep(APPROVAL_POLL_SECONDS)

    @cached_property
    def _store(self) -> Store:
        return open_portable_store(self.settings)

    def _is_withdrawn(self) -> bool:
        state = self._store.ledger.state()
        return state.approvals[self.approval_id].current(state.deployments, now()).state == "withdrawn"


@dataclass(eq=False)
class ModelLiveTrigger(_Trigger):
    """Fires once the server has the revision, or at the deadline, with the server's last answer."""

    settings: dict[str, Any]  # from `portable_settings`
    server: str  # a URL, or the name of a SageMaker endpoint
    revision: int
    deadline: float
    poll_seconds: float

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            live, detail = await asyncio.to_thread(ask_server, self.settings, self.server, self.revision)
            if live or now().timestamp() >= self.deadline:
                yield TriggerEvent({"live": live, "detail": detail, "revision": self.revision})
                return
            await asyncio.sleep(self.poll_seconds)


def ask_server(settings: dict[str, Any], server: str, revision: int) -> tuple[bool, str]:
    """Return whether the server has reached a revision, and its answer in words."""
    name, experiment = server if "://" in server else f"the endpoint {server}", settings["name"]
    session = open_session(Experiment.model_validate(settings))
    try:
        served_experiment, served = served_revision(session, server, SERVER_TIMEOUT_SECONDS)
    except NO_USABLE_ANSWER as error:  # it may be restarting
        return False, f"{name} gave no usable answer ({type(error).__name__}: {error})"
    if served_experiment != experiment:
        return False, f"{name} serves the experiment {served_experiment!r}, not {experiment!r}"
    return served >= revision, f"{name} serves revision {served}"
