"""A job that runs elsewhere, as task state records it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from banditflow.airflow.connections import open_store
from banditflow.config.experiment import Experiment
from banditflow.times import now

if TYPE_CHECKING:
    from banditflow.backends.service import Service, Status
    from banditflow.store.store import Store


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
    alongside: list[str] = []  # the handles of the task's next jobs, which run already

    def __str__(self) -> str:
        return f"The {self.kind} {self.handle or self.name}"

    @cached_property
    def store(self) -> Store:
        return open_store(Experiment.model_validate(self.reach))

    @cached_property
    def service(self) -> Service:
        from banditflow.backends.selection import SERVICES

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
        from banditflow.backends.local import end_running

        for handle in (self.handle or self.name, *self.alongside):
            self.service.cancel(handle)
        end_running(self.store, self.name, "stopped", why)
