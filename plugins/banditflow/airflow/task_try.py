"""One try of a task: its experiment, and what it keeps in Airflow's task state."""

import uuid
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditflow.airflow.connections import open_store
from banditflow.airflow.links import RESULT_URL, result_url
from banditflow.config.experiment import Config, Experiment
from banditflow.config.section import parse_location
from banditflow.store.ledger.actors import Actor
from banditflow.times import show_times_in

if TYPE_CHECKING:
    from banditflow.store.store import Store


class TaskTry:
    def __init__(self, config: Config, context: Any) -> None:
        self.context, self.operator, self.instance = context, context["task"], context["ti"]
        self._state, self._folder = context["task_state_store"], Path(context["dag"].fileloc).parent
        if isinstance(config, Experiment):
            self.experiment = config
        else:
            self.experiment = Experiment.load(self._folder / config)
            self._folder = (self._folder / config).parent
        show_times_in(self.experiment.timezone)

    @cached_property
    def store(self) -> "Store":
        return open_store(self.experiment)

    @cached_property
    def owner(self) -> str:
        """Names this task instance in the ledger. It outlasts retries and clears, but not a reused run id."""
        if not (token := self._state.get("owner")):
            self._state.set("owner", token := uuid.uuid4().hex[:8])
        return f"{self.instance.dag_id}/{self.instance.run_id}/{self.instance.task_id}/{token}"

    @property
    def actor(self) -> Actor:
        """This run, and the person who triggered it, if one did."""
        run = self.context["dag_run"]
        return Actor(kind="run", person=run.triggering_user_name, dag_id=run.dag_id, run_id=run.run_id)

    def link_to(self, output: str | None) -> None:
        """Point the task's Result button at a join, model or evaluation."""
        if output:
            self.instance.xcom_push(RESULT_URL, result_url(self.instance.dag_id, output))

    def place(self, location: str, name: str) -> str:
        """A location that a user gave; a relative one lies beside the experiment's file."""
        return self.store.name_of(parse_location(location, self._folder, name))

    def recall(self, key: str, *, past_clears: bool = False) -> Any:
        """What an earlier try kept. Task state outlives a clear, which only max_tries tells from a retry."""
        kept = self._state.get(key)
        return (
            kept["value"] if kept and (past_clears or kept["max_tries"] == self.instance.max_tries) else None
        )

    def keep(self, key: str, value: Any) -> None:
        self._state.set(key, {"max_tries": self.instance.max_tries, "value": value})
