"""A job that runs elsewhere, as task state records it, and the trigger that waits for it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from pydantic import BaseModel

from banditflow.airflow.reach import open_store
from banditflow.experiment import Experiment
from banditflow.times import now

if TYPE_CHECKING:
    from banditflow.backends.base import Service, Status
    from banditflow.store.store import Store

SLOWEST_POLL_SECONDS = 300


class RemoteJob(BaseModel):
    reach: dict[str, Any]
    kind: str
    output: str
    name: str
    attempt: int
    poll_seconds: float
    is_trial: bool = False
    handle: str = ""  # known, like the two times, once the job is submitted
    appear_by: float = 0
    deadline: float = 0
    ended: bool = False
    failed: bool = False

    def __str__(self) -> str:
        return f"The {self.kind} {self.handle or self.name}"

    @cached_property
    def store(self) -> Store:
        return open_store(Experiment.model_validate(self.reach))

    @cached_property
    def service(self) -> Service:
        from banditflow.backends.choice import SERVICES

        return SERVICES[self.kind](self.store)

    def look(self) -> Status:
        status = self.service.status(self.handle)
        paused = self.is_trial and status.state == "running" and self.store.is_paused(self.output)
        return replace(status, state="paused") if paused else status

    def is_over(self, status: Status) -> bool:
        """Whether there is no more to wait for. A new job may take a moment to appear."""
        limit = min(self.appear_by, self.deadline) if status.state == "missing" else self.deadline
        return status.state in ("succeeded", "failed", "paused") or now().timestamp() >= limit

    def cancel(self, why: str) -> None:
        from banditflow.steps.jobs import end_running

        self.service.cancel(self.handle or self.name)
        end_running(self.store, self.name, "stopped", why)


class RemoteJobTrigger(BaseTrigger):
    """Fires when the job is over or overdue. What that means is for the task to say."""

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.job = job

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"job": self.job}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        job, reported = RemoteJob.model_validate(self.job), None
        pause = job.poll_seconds
        while not job.is_over(status := await asyncio.to_thread(job.look)):
            if status != reported:
                self.log.info("%s is %s. %s", job, status.state, status.detail)
            reported = status
            pause = min(2 * pause, SLOWEST_POLL_SECONDS) if status.state == "unknown" else job.poll_seconds
            await asyncio.sleep(min(pause, job.deadline - now().timestamp()))
        yield TriggerEvent({"state": status.state})

    async def on_kill(self) -> None:
        job = RemoteJob.model_validate(self.job)
        await asyncio.to_thread(job.cancel, "Its task was cleared or marked.")
