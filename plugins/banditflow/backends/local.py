"""The runner of the command line. It runs a job here, and puts its start and end in the ledger."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from banditflow.backends.runner import Item, StepRecord
from banditflow.errors import NoRowsError
from banditflow.jobs.join.spec import JoinSpec
from banditflow.jobs.spec import AnyPlan, Spec
from banditflow.store.ledger.records import Job
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store

COMMAND_LINE = "command line"
Outcome = Literal["succeeded", "failed", "stopped"]


class LocalRunner:
    trains_remotely = False

    def __init__(self, store: Store, owner: str = COMMAND_LINE) -> None:
        self._store, self.owner = store, owner
        self.said: list[str] = []

    def plan_once(self, kind: type[AnyPlan], plan: Callable[[], Sequence[AnyPlan]]) -> Sequence[AnyPlan]:
        return plan()

    def in_turn(self, items: Sequence[Item]) -> Iterator[Item]:
        return iter(items)

    def run_all(self, specs: Sequence[Spec]) -> Iterator[Manifest]:
        return map(self.run, specs)

    def scanner(self, key: str) -> None:
        """A command reads the logs itself."""

    def log(self, line: str, *, warning: bool = False) -> None:
        self.said.append(line)

    def on_recorded(self, records: Sequence[StepRecord]) -> None:
        """A command has no links or metrics to update."""

    def run(self, spec: Spec) -> Manifest:
        store, output = self._store, spec.id
        manifest = store.outputs.find(output)
        state = store.ledger.state()
        for job in state.jobs.values():
            if (job.outcome, job.owner, job.output) == ("running", self.owner, output):
                end_job(
                    store,
                    job,
                    *(("succeeded", None) if manifest else ("stopped", "Its process ended first.")),
                )
        if manifest:
            return self._without_erased(spec, manifest, state)
        job = Job(
            name=f"{output}-{uuid.uuid4().hex[:6]}", output=output, owner=self.owner, started=store.clock()
        )
        store.ledger.add(job)
        try:
            with TemporaryDirectory(prefix="banditflow-") as folder:
                manifest = store.outputs.publish(output, Path(folder), spec.run(store, Path(folder)))
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, NoRowsError)
            end_job(store, job, "failed" if failed else "stopped", str(error) or type(error).__name__)
            raise
        return self._without_erased(spec, manifest, end_job(store, job, "succeeded", None))

    def _without_erased(self, spec: Spec, manifest: Manifest, state: State) -> Manifest:
        """`state` is from after the output was published, so an erasure that it lacks will see the files."""
        if not isinstance(spec, JoinSpec) or spec.erasures == len(state.erasures):
            return manifest
        if any(join.id == manifest.id for join in state.windows(spec.window)):
            return manifest  # the erasure must see its rows, to know which models learned them
        self._store.outputs.remove_erased(manifest.id)
        return self._store.outputs.get(manifest.id)


def end_job(store: Store, job: Job, outcome: Outcome, error: str | None) -> State:
    """Record how a job ended, and give the state after that."""
    ended = _ended(store, job, outcome, error)
    return store.ledger.commit(lambda _: ended)


def end_running(store: Store, name: str, outcome: Outcome, error: str | None) -> None:
    """A task and a trigger may both report a remote job's end. The first report stands."""

    def ended(state: State) -> Job | None:
        job = state.jobs.get(name)
        return _ended(store, job, outcome, error) if job and job.outcome == "running" else None

    store.ledger.commit(ended)


def _ended(store: Store, job: Job, outcome: Outcome, error: str | None) -> Job:
    return job.model_copy(
        update={"ended": store.clock(), "outcome": outcome, "error": error and error[:1000]}
    )
