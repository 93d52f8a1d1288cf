"""Who made a change."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from banditflow.times import Instant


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
