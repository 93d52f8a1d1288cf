"""Run a step's jobs in this process, and record each job's start and end in the ledger."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeVar

from banditflow.errors import NoRowsError
from banditflow.jobs.join.spec import JoinSpec
from banditflow.jobs.spec import AnyPlan, Spec
from banditflow.logs.time_scan import Scanner
from banditflow.store.ledger.records import Evaluation, Job, Join, Model
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store

StepRecord = Join | Model | Evaluation
Item = TypeVar("Item")
Outcome = Literal["succeeded", "failed", "stopped"]


class Runner:
    """Runs jobs for a step, under the name `owner` in the ledger. An operator uses the subclass TaskRunner.

    A task may defer inside `run`. Its step then starts over, so all before that must be safe to repeat.
    """

    def __init__(self, store: Store, owner: str = "command line") -> None:
        self.store, self.owner = store, owner
        self.messages: list[str] = []

    @property
    def trains_remotely(self) -> bool:
        """Whether models are trained on another machine."""
        return False

    def plan_once(self, kind: type[AnyPlan], plan: Callable[[], Sequence[AnyPlan]]) -> Sequence[AnyPlan]:
        """Return what `plan` returns. A task's retry gets the plans of its first try instead."""
        return plan()

    def resumable(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield the items. A task's retry skips those that an earlier try finished."""
        return iter(items)

    def run_all(self, specs: Sequence[Spec]) -> Iterator[Manifest]:
        """Yield each spec's output in order. A task runs remote jobs side by side, before it yields any."""
        return map(self.run, specs)

    def scanner(self, key: str) -> Scanner | None:
        """Return a function that scans new log files remotely, or None. `key` names one scan of a step."""
        return None

    def log(self, line: str, *, warning: bool = False) -> None:
        """Report a result to the user."""
        self.messages.append(line)

    def on_recorded(self, records: Sequence[StepRecord]) -> None:
        """React to the records that a step has added to the ledger. A task updates its links and metrics."""

    def run(self, spec: Spec) -> Manifest:
        """Return the spec's output, and run its job first if the output does not exist yet."""
        store, output = self.store, spec.id
        manifest = store.outputs.find(output)
        state = store.ledger.state()
        for job in state.jobs.values():  # close any record that a crashed try of this owner left open
            if (job.outcome, job.owner, job.output) == ("running", self.owner, output):
                if manifest:
                    end_job(store, job, "succeeded", error=None)
                else:
                    end_job(store, job, "stopped", "Its process ended first.")
        if manifest:
            return self._without_erased(spec, manifest, state)
        name = f"{output}-{uuid.uuid4().hex[:6]}"
        job = Job(name=name, output=output, owner=self.owner, started=store.clock())
        store.ledger.add(job)
        try:
            with TemporaryDirectory(prefix="banditflow-") as folder:
                manifest = store.outputs.publish(output, Path(folder), spec.run(store, Path(folder)))
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, NoRowsError)
            end_job(store, job, "failed" if failed else "stopped", str(error) or type(error).__name__)
            raise
        state = end_job(store, job, "succeeded", error=None)
        return self._without_erased(spec, manifest, state)

    def _without_erased(self, spec: Spec, manifest: Manifest, state: State) -> Manifest:
        """Remove from a join the units that were erased while it ran. A later erasure finds it by itself."""
        if not isinstance(spec, JoinSpec) or spec.erasures == len(state.erasures):
            return manifest
        if any(join.id == manifest.id for join in state.windows(spec.window)):
            return manifest  # it is recorded: the erasure must see its rows, to know who learned them
        self.store.outputs.remove_erased(manifest.id)
        return self.store.outputs.get(manifest.id)


def end_job(store: Store, job: Job, outcome: Outcome, error: str | None) -> State:
    """Record how a job ended, and return the new state."""
    ended = _ended(store, job, outcome, error)
    return store.ledger.commit(lambda _: ended)


def end_job_if_running(store: Store, name: str, outcome: Outcome, error: str | None) -> None:
    """Record how a job ended, unless that is recorded. A task and its trigger may both report it."""

    def ended(state: State) -> Job | None:
        job = state.jobs.get(name)
        return _ended(store, job, outcome, error) if job and job.outcome == "running" else None

    store.ledger.commit(ended)


def _ended(store: Store, job: Job, outcome: Outcome, error: str | None) -> Job:
    changes = {"ended": store.clock(), "outcome": outcome, "error": error and error[:1000]}
    return job.model_copy(update=changes)
