"""One try of a task: its experiment, its store, and its entries in Airflow's task state."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditflow.airflow.connections import open_store
from banditflow.airflow.experiment_file import TaskConfig, load_for_task
from banditflow.airflow.links import RESULT_URL, result_url, set_link
from banditflow.airflow.local_folders import (
    local_folders,
    remote_executor,
    require_outside_checkout,
    require_shared_folders,
)
from banditflow.airflow.variable_memory import VariableMemory
from banditflow.errors import ConfigError
from banditflow.formatting import number_models_by
from banditflow.runtime import cached_property
from banditflow.store.ledger.actors import Actor
from banditflow.times import show_times_in

if TYPE_CHECKING:
    from banditflow.store.store import Store


class TaskTry:
    """One try of a task. The paths that a user gives are relative to its `folder`."""

    def __init__(self, config: TaskConfig, context: Any) -> None:
        self.context, self.operator, self.instance = context, context["task"], context["ti"]
        self._state = context["task_state_store"]
        self.experiment, self.folder = load_for_task(config, context["dag"].fileloc)
        show_times_in(self.experiment.timezone)
        folders = local_folders(self.experiment)
        for setting, path in folders:
            self.require_outside_checkout(setting, path)
        if folders and (executor := remote_executor(self.operator)):
            require_shared_folders(self.store, executor, once=self.operator.runs_without_store)

    @cached_property
    def store(self) -> "Store":
        store = open_store(self.experiment)
        store.memory = VariableMemory(store)
        number_models_by(store.numbered)
        return store

    def require_outside_checkout(self, setting: str, path: str | Path) -> None:
        """Raise ConfigError if this path is in the DAGs' checkout, which the next commit replaces."""
        bundle = getattr(self.instance, "bundle_instance", None)  # `dag.test` has none
        require_outside_checkout(setting, Path(path), self.context["dag"].fileloc, bundle)

    def require_same_store(self, first: str) -> None:
        """Raise ConfigError unless this worker's store is `first`, which an earlier task of the run had."""
        if first != self.experiment.store:
            raise ConfigError(
                f"store is {self.experiment.store} here, but was {first} when this run began. Give all "
                "workers the same environment variables. If the store has moved, clear the whole run."
            )

    @cached_property
    def owner(self) -> str:
        """This task instance's name in the ledger. Retries and clears keep it; a reused run id does not."""
        if not (token := self._state.get("owner")):
            token = uuid.uuid4().hex[:8]
            self._state.set("owner", token)
        return f"{self.instance.dag_id}/{self.instance.run_id}/{self.instance.task_id}/{token}"

    @property
    def actor(self) -> Actor:
        """This run, and the person who triggered it, if one did."""
        run = self.context["dag_run"]
        return Actor(kind="run", person=run.triggering_user_name, dag_id=run.dag_id, run_id=run.run_id)

    def log(self, line: str, *, warning: bool = False) -> None:
        """Write a line to the task's log, with models' numbers in place of their ids."""
        (self.operator.log.warning if warning else self.operator.log.info)("%s", self.store.numbered(line))

    def link_to(self, output: str | None) -> None:
        """Point the task's Result button at a join, model or evaluation."""
        if output:
            set_link(self.context, RESULT_URL, result_url(self.instance.dag_id, output))

    def load_state(self, key: str, *, across_clears: bool = False) -> Any:
        """Return what an earlier try saved. After a clear it is None, unless `across_clears` is set."""
        entry = self._state.get(key)
        # Task state outlives a clear. Only a clear raises max_tries, which tells it from a retry.
        if entry and (across_clears or entry["max_tries"] == self.instance.max_tries):
            return entry["value"]
        return None

    def value_at_first_try(self, key: str, value: int) -> int:
        """Return `value` as it was when this task first came here, before it deferred or failed."""
        if (first := self.load_state(key)) is None:
            self.save_state(key, first := value)
        return int(first)

    def save_state(self, key: str, value: Any) -> None:
        """Save a JSON value for later tries of this task."""
        self._state.set(key, {"max_tries": self.instance.max_tries, "value": value})
