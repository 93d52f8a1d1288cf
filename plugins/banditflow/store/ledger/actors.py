"""Who made a change."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict

from banditflow.times import Instant, from_ms


class Actor(BaseModel):
    """A DAG run, a command or the monitor, and the person behind it where that is known."""

    model_config = ConfigDict(frozen=True)
    kind: Literal["run", "command", "monitor"]
    person: str | None = None  # who triggered the run, or typed the command
    dag_id: str | None = None
    run_id: str | None = None
    joined_until: Instant | None = None  # the end of the data by which the monitor answered an alarm

    def __str__(self) -> str:
        if self.kind == "monitor":
            return "the monitor"
        if self.kind == "command":
            return f"{self.person} on the command line"
        run = f"run {self.run_id} of {self.dag_id}"
        return f"{self.person} in {run}" if self.person else run


def actor_of_owner(owner: str) -> Actor | None:
    """Recover the actor of a stored deployment that has none. Such entries hold it in their `owner` alone."""
    if match := re.fullmatch(r"alarm/(\d+)", owner):
        return Actor(kind="monitor", joined_until=from_ms(int(match[1])))
    if match := re.fullmatch(r"(.+) on the command line/[0-9a-f]{8}", owner):
        return Actor(kind="command", person=match[1])
    if match := re.fullmatch(r"([^/]+)/(.+?)/[^/]+/[0-9a-f]{8}(/\d+)?", owner):
        return Actor(kind="run", dag_id=match[1], run_id=match[2])
    return None
