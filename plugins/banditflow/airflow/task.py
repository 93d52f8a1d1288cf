"""One try of a task: its experiment, and what it keeps in Airflow's task state."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from banditflow.airflow.links import RESULT_URL, result_url
from banditflow.airflow.reach import open_store
from banditflow.experiment import Experiment
from banditflow.settings import parse_location

if TYPE_CHECKING:
    from banditflow.jobs.spec import Plan, Spec
    from banditflow.store.outputs import Manifest
    from banditflow.store.store import Store

JOB = "job"  # the key of the remote job in task state
Config = str | Path | Experiment
_Plan = TypeVar("_Plan", bound="Plan")


class Task:
    def __init__(self, config: Config, context: Any) -> None:
        self.context = context
        self._state, self._instance = context["task_state_store"], context["ti"]
        self._folder = Path(context["dag"].fileloc).parent
        if isinstance(config, Experiment):
            self.experiment = config
        else:
            self.experiment = Experiment.load(self._folder / config)
            self._folder = (self._folder / config).parent

    @cached_property
    def store(self) -> Store:
        return open_store(self.experiment)

    @cached_property
    def owner(self) -> str:
        """Names this task instance in the ledger. It outlasts retries and clears, but not a reused run id."""
        if not (token := self._state.get("owner")):
            self._state.set("owner", token := uuid.uuid4().hex[:8])
        instance = self._instance
        return f"{instance.dag_id}/{instance.run_id}/{instance.task_id}/{token}"

    @property
    def trains_remotely(self) -> bool:
        return bool(self.experiment.ray or self.experiment.aws.training)

    def link_to(self, output: str | None) -> None:
        """Point the task's Result button at a join, model or evaluation."""
        if output:
            self._instance.xcom_push(RESULT_URL, result_url(self._instance.dag_id, output))

    def place(self, location: str, name: str) -> str:
        """A location that a user gave; a relative one lies beside the experiment's file."""
        return self.store.name_of(parse_location(location, self._folder, name))

    def recall(self, key: str, *, past_clears: bool = False) -> Any:
        """What an earlier try kept. Task state outlives a clear, which only max_tries tells from a retry."""
        kept = self._state.get(key)
        return (
            kept["value"] if kept and (past_clears or kept["max_tries"] == self._instance.max_tries) else None
        )

    def keep(self, key: str, value: Any) -> None:
        self._state.set(key, {"max_tries": self._instance.max_tries, "value": value})

    def specs(self, kind: type[_Plan], plan: Callable[[], Sequence[_Plan]]) -> Sequence[_Plan]:
        """The specs of an earlier try, though the ledger has moved on; else those that `plan` gives."""
        from banditflow.jobs.spec import load_spec, save_spec

        if paths := self.recall("specs"):
            return [load_spec(self.store, kind, path) for path in paths]
        specs = plan()
        self.keep("specs", [save_spec(self.store, spec) for spec in specs])
        return specs

    def run(self, spec: Spec) -> Manifest:
        """The spec's output. If a remote job makes it, the task defers, and starts over when it resumes."""
        from banditflow.airflow.remote import Remote
        from banditflow.backends.choice import remote_work
        from banditflow.steps.jobs import run_job

        work = remote_work(self.store, spec)
        if work and not self.store.outputs.find(spec.id):
            Remote(self).complete(work)
        elif (self.recall(JOB) or {}).get("output") in (spec.id, None):
            self.release_job()
        return run_job(self.store, spec, self.owner)

    def release_job(self) -> None:
        """Cancel this task's remote job, if one still runs."""
        from banditflow.airflow.remote import Remote

        Remote(self).settle()

    def align_endpoint(self) -> bool:
        """Create or update the experiment's endpoint, and say whether it needed that."""
        if not (settings := self.experiment.aws.endpoint):
            return False
        from banditflow.airflow.remote import Remote
        from banditflow.backends.aws.endpoint import EndpointWork

        work = EndpointWork(self.store, settings)
        if not self.recall(JOB) and work.is_current():
            self.release_job()
            return False
        Remote(self).complete(work)
        return True
