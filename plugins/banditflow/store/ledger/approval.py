"""The record of a proposal that was put to a person. steps/approve.py asks and answers."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, Self

from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.format import Record
from banditflow.store.ledger.records import Cause, Deployment, Serving
from banditflow.times import Instant, show_time


class Approval(Record):
    """A proposal that was put to a person. It is recorded when it is asked, and again when it ends."""

    kind: Literal["approval"] = "approval"
    id: str
    evaluation_id: str
    model_id: str  # the candidate that was judged
    serving: Serving  # what a yes would serve
    force: bool = False
    against_revision: int
    asked_by: Actor
    task_id: str  # where in that run the question is answered
    asked: Instant
    deadline: Instant
    state: Literal["waiting", "approved", "rejected", "timed_out", "withdrawn"] = "waiting"
    ended: Instant | None = None
    person: str | None = None  # who answered, or made the change that withdrew it
    withdrawn_by: Literal["proposal", Cause] | None = None

    @property
    def sentence(self) -> str:
        """The outcome, and what was proposed."""
        proposal = f"serve {self.serving}{', by force' if self.force else ''}"
        if self.state == "waiting":
            return (
                f"Waiting for approval until {show_time(self.deadline.replace(microsecond=0))}: {proposal}."
            )
        if self.state == "timed_out":
            return f"Timed out without an answer: {proposal}."
        if self.state == "withdrawn":
            causes = {"proposal": "a newer proposal", "gate": "a deploy", "force": "a forced deploy"}
            cause = causes.get(str(self.withdrawn_by), f"the {self.withdrawn_by}")
            return f"Withdrawn after {cause}{f' by {self.person}' if self.person else ''}: {proposal}."
        return f"{self.person} {self.state} the proposal to {proposal}."

    def current(self, deployments: Sequence[Deployment], now: datetime) -> Self:
        """Return the approval as it is now, even if its task has not recorded how it ended."""
        if self.state != "waiting":
            return self
        if withdrawn := self.superseded(deployments, self.deadline):
            return withdrawn
        if now >= self.deadline:
            return self.model_copy(update={"state": "timed_out", "ended": self.deadline})
        return self

    def superseded(self, deployments: Sequence[Deployment], until: datetime) -> Self | None:
        """Return the approval as withdrawn, if what is served changed between the question and `until`."""
        for change in deployments:
            is_later = change.serving.revision > self.against_revision
            if is_later and change.cause != "recovery" and change.at <= until:
                return self.withdrawn(change.cause, change.at, change.by.person if change.by else None)
        return None

    def withdrawn(self, cause: str, at: datetime, person: str | None = None) -> Self:
        """Return the approval as withdrawn for this cause."""
        return self.model_copy(
            update={"state": "withdrawn", "withdrawn_by": cause, "ended": at, "person": person}
        )
