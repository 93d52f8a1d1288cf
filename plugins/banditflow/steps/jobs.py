"""Running a spec's job here, with its start and end in the ledger."""

import uuid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from banditflow.jobs.spec import Spec
from banditflow.jobs.train import NoRowsError
from banditflow.store.outputs import Manifest
from banditflow.store.records import Job
from banditflow.store.state import State
from banditflow.store.store import Store

COMMAND_LINE = "command line"
Outcome = Literal["succeeded", "failed", "stopped"]


def run_job(store: Store, spec: Spec, owner: str) -> Manifest:
    """The spec's output: found if it exists, else made now."""
    manifest = store.outputs.find(spec.id)
    for job in store.ledger.state().jobs.values():
        if (job.outcome, job.owner, job.output) == ("running", owner, spec.id):
            end_job(
                store, job, *(("succeeded", None) if manifest else ("stopped", "Its process ended first."))
            )
    if manifest:
        return manifest
    job = Job(name=f"{spec.id}-{uuid.uuid4().hex[:6]}", output=spec.id, owner=owner, started=store.clock())
    store.ledger.add(job)
    try:
        with TemporaryDirectory(prefix="banditflow-") as folder:
            manifest = store.outputs.publish(spec.id, Path(folder), spec.run(store, Path(folder)))
    except BaseException as error:
        failed = isinstance(error, Exception) and not isinstance(error, NoRowsError)
        end_job(store, job, "failed" if failed else "stopped", str(error) or type(error).__name__)
        raise
    end_job(store, job, "succeeded", None)
    return manifest


def end_job(store: Store, job: Job, outcome: Outcome, error: str | None) -> None:
    store.ledger.add(_ended(store, job, outcome, error))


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
