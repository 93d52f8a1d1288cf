"""The one path of every remote job: submit or reattach, wait, and say how it ended."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from banditflow.airflow.connections import reach_of
from banditflow.airflow.links import JOB_URL
from banditflow.airflow.remote_job_record import RemoteJob
from banditflow.airflow.task_try import TaskTry
from banditflow.airflow.triggers import RemoteJobTrigger
from banditflow.backends.aws.athena import unfit
from banditflow.backends.aws.time_scan import ScanPlan, ScanWork
from banditflow.backends.local import end_running
from banditflow.backends.service import JobError, PreemptedError, Status, Work, job_name
from banditflow.config.aws import Athena
from banditflow.errors import BanditflowError, DataError, NoRowsError, PausedError
from banditflow.jobs.spec import load_spec, save_spec
from banditflow.logs.dialect import Dialect
from banditflow.logs.time_scan import NewFile, Scanned, scan
from banditflow.store.ledger.records import Job
from banditflow.times import now

log = logging.getLogger(__name__)
APPEAR_SECONDS = 120
JOB, AHEAD = "job", "ahead"  # keys of task state: the job that is awaited, and the handles of those after it
MAX_AHEAD = 9  # well within Athena's quota of running queries


class Remote:
    def __init__(self, task: TaskTry) -> None:
        self._task, self._operator = task, task.operator

    def complete(self, work: Work, alongside: Sequence[Work] = ()) -> None:
        """Return once the work is done. If the task defers, it comes here again when it resumes."""
        job = self._job_for(work)
        self._attach(job, work)
        self._start_ahead(job, alongside[:MAX_AHEAD])
        status = self._wait(job)
        if status.state == "paused":
            raise PausedError(f"{job} is paused.")
        if status.state == "succeeded":
            self._collect(job, work)
        else:
            self._fail(job, work, status)

    def settle(self) -> None:
        """End the job on record, if this task no longer waits for it. One from before a clear is such."""
        if (kept := self._task.recall(JOB, past_clears=True)) and not kept["ended"]:
            job = RemoteJob.model_validate(kept)
            if self._task.store.outputs.find(job.output):  # published just before a crash, or by another run
                end_running(job.store, job.name, "succeeded", None)
            job.cancel("Its task went on without it.")
            self._keep(job, ended=True, failed=True)

    def _job_for(self, work: Work) -> RemoteJob:
        task, kept = self._task, self._task.recall(JOB)
        same = kept and kept["output"] == work.output
        if same and not kept["failed"]:
            return RemoteJob.model_validate(kept)
        self.settle()
        attempt = kept["attempt"] + 1 if same else 1
        early = (task.recall(AHEAD) or {}).get(work.output)
        if early and not same and work.service.status(early).state == "failed":
            attempt = 2  # or each of those that were cancelled together would cost the task a retry
        job = RemoteJob(
            reach=reach_of(task.experiment),
            kind=work.service.kind,
            output=work.output,
            name=self._name(work, attempt),
            attempt=attempt,
            poll_seconds=work.poll.total_seconds(),
            is_trial=work.output in task.store.ledger.state().trials,
        )
        self._keep(job)
        return job

    def _name(self, work: Work, attempt: int) -> str:
        """A clear gets a name of its own, since the cleared trigger may yet cancel the old one."""
        task = self._task
        return job_name(task.experiment.name, work.output, [task.owner, task.instance.max_tries], attempt)

    def _start_ahead(self, job: RemoteJob, works: Sequence[Work]) -> None:
        started = self._task.recall(AHEAD) or {}
        for work in works:
            if work.output not in started:
                try:
                    started[work.output] = work.submit(self._name(work, 1))
                except Exception as error:  # noqa: BLE001 - it is raised again in its turn, if it lasts
                    log.info("%s waits for its turn: %s", work.output, error)
                    break
                self._task.keep(AHEAD, started)
        if handles := [started[work.output] for work in works if work.output in started]:
            self._keep(job, alongside=handles)

    def _attach(self, job: RemoteJob, work: Work) -> None:
        task = self._task
        if not job.handle:
            early = job.attempt == 1 and (task.recall(AHEAD) or {}).get(job.output)
            handle, moment = early or work.submit(job.name), now().timestamp()
            allowed = min(filter(None, (work.timeout, self._operator.execution_timeout))).total_seconds()
            self._keep(job, handle=handle, appear_by=moment + APPEAR_SECONDS, deadline=moment + allowed)
        started = Job(name=job.name, output=job.output, owner=task.owner, started=task.store.clock())
        task.store.ledger.commit(lambda state: None if job.name in state.jobs else started)
        task.instance.xcom_push(JOB_URL, link := work.service.link(job.handle))
        log.info("%s, attempt %s: %s", job, job.attempt, link)

    def _wait(self, job: RemoteJob) -> Status:
        self._operator.waiting_for = job  # for on_kill
        while not job.is_over(status := job.look()):
            if self._operator.deferrable:
                self._operator.defer(
                    trigger=RemoteJobTrigger(job.model_dump()), method_name="execute_complete"
                )
            time.sleep(job.poll_seconds)
        self._operator.waiting_for = None
        return status

    def _collect(self, job: RemoteJob, work: Work) -> None:
        try:
            work.collect(job.name, job.handle)
        except BanditflowError as error:
            idle = isinstance(error, NoRowsError)
            end_running(self._task.store, job.name, "stopped" if idle else "failed", str(error))
            raise
        except JobError as error:
            end_running(self._task.store, job.name, "failed", str(error))
            self._keep(job, ended=True, failed=True)
            raise
        end_running(self._task.store, job.name, "succeeded", None)
        self._keep(job, ended=True)

    def _fail(self, job: RemoteJob, work: Work, status: Status) -> None:
        if status.state == "failed":
            message = f"{job} failed: {status.detail}"
        else:
            work.service.cancel(job.handle)
            why = "never appeared" if status.state == "missing" else "ran past its timeout"
            message = f"{job} {why}, and is given up. {status.detail}".strip()
        for line in (lines := work.service.last_lines(job.handle)):
            log.error("[%s] %s", job.name, line)
        end_running(self._task.store, job.name, "failed", message)
        self._keep(job, ended=True, failed=True)
        error = (DataError if status.permanent else PreemptedError if status.preempted else JobError)(message)
        if job.is_trial:  # its record keeps the job's own traceback
            error.add_note("\n".join(["The job's log ends:", *lines]))
        raise error

    def _keep(self, job: RemoteJob, **changes: Any) -> None:
        for field, value in changes.items():
            setattr(job, field, value)
        self._task.keep(JOB, job.model_dump())


def scan_on_athena(
    task: TaskTry, settings: Athena, key: str, files: Sequence[NewFile], dialect: Dialect
) -> dict[str, Scanned]:
    """A task keeps to the files that it first saw, or logs that keep arriving would never let it finish."""
    fit = {
        (file.name, file.source.role, file.version): file
        for file in files
        if not unfit(file.name, file.source.location)
    }
    here = [file for file in files if unfit(file.name, file.source.location)]
    if not (path := task.recall(key)):
        task.keep(key, path := save_spec(task.store, ScanPlan(files=sorted(fit), zones=dialect.zones)))
    plan = load_spec(task.store, ScanPlan, path)
    work = ScanWork(task.store, plan, wanted := [fit[each] for each in plan.files if each in fit], settings)
    try:
        if wanted:
            Remote(task).complete(work)
    except DataError as error:  # only a reading here can say which file it is
        log.warning("%s The new log files are read here instead.", error)
    return work.found | scan([*here, *(file for file in wanted if file.name not in work.found)], dialect)
