"""Run a step's jobs in a task: keep its plans across tries, and submit, await and collect remote jobs."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from airflow.sdk.exceptions import AirflowTaskTimeout

from banditflow.airflow.connections import portable_settings
from banditflow.airflow.links import JOB_URL, set_link
from banditflow.airflow.task_try import TaskTry
from banditflow.airflow.triggers import RemoteJob, RemoteJobTrigger
from banditflow.backends.aws import metrics
from banditflow.backends.aws.athena import why_unreadable
from banditflow.backends.aws.endpoint import EndpointWork
from banditflow.backends.aws.time_scan import ScanPlan, ScanWork
from banditflow.backends.runner import Item, Outcome, Runner, StepRecord, end_job_if_running
from banditflow.backends.selection import remote_work
from banditflow.backends.service import JobError, PreemptedError, Status, Work, job_name
from banditflow.config.aws import Athena
from banditflow.config.logs import LogFormat
from banditflow.errors import BanditflowError, DataError, NoRowsError, PausedError
from banditflow.jobs.spec import AnyPlan, Spec, load_spec, save_spec
from banditflow.logs.time_scan import FileTimes, NewFile, Scanner, scan
from banditflow.storage.digests import digest
from banditflow.store.ledger.records import Job
from banditflow.store.outputs import Manifest
from banditflow.times import now

log = logging.getLogger(__name__)
APPEAR_SECONDS = 120
# Keys of task state: the job that is awaited, and the handles of later jobs that have been started.
JOB, PRESTARTED = "job", "prestarted"
MAX_PRESTARTED = 9  # well within Athena's quota of running queries


class TaskRunner(TaskTry, Runner):
    """The Runner of an operator. It sends a job to the experiment's back end, and defers meanwhile."""

    timeout_fails_trial = False  # whether the task's execution_timeout counts as a trial's failure

    @property
    def trains_remotely(self) -> bool:
        return bool(self.experiment.ray or self.experiment.aws.training)

    def plan_once(self, kind: type[AnyPlan], plan: Callable[[], Sequence[AnyPlan]]) -> Sequence[AnyPlan]:
        if paths := self.load_state("specs"):
            return [load_spec(self.store, kind, path) for path in paths]
        specs = plan()
        self.save_state("specs", [save_spec(self.store, spec) for spec in specs])
        return specs

    def resumable(self, items: Sequence[Item]) -> Iterator[Item]:
        for done in range(self.load_state("items_done") or 0, len(items)):
            yield items[done]
            self.release_job()
            self.save_state("items_done", done + 1)

    def run(self, spec: Spec) -> Manifest:
        try:
            if work := self._pending_work(spec):
                self._run_remote(work)
            elif (self.load_state(JOB) or {}).get("output") in (spec.id, None):
                # Release this spec's job, or one from before a clear. Keep another spec's.
                self.release_job()
            return super().run(spec)
        except AirflowTaskTimeout as error:
            if self.timeout_fails_trial:  # Airflow's error is no Exception, and would look like a lost worker
                raise TimeoutError(f"The task ran past its execution_timeout. {error}") from error
            raise

    def run_all(self, specs: Sequence[Spec]) -> Iterator[Manifest]:
        pending = {number: work for number, spec in enumerate(specs) if (work := self._pending_work(spec))}
        for number in list(pending):
            try:
                self._run_remote(pending.pop(number), later=list(pending.values()))
            except BanditflowError:  # no retry follows, so what came before must be recorded now
                yield from map(self.run, specs[:number])
                raise
        yield from map(self.run, specs)

    def scanner(self, key: str) -> Scanner | None:
        athena = self.experiment.aws.athena
        return partial(self._scan_on_athena, athena, f"scan-{digest(key)}") if athena else None

    def on_recorded(self, records: Sequence[StepRecord]) -> None:
        self.link_to(records[-1].id if records else None)
        if self.experiment.aws.cloudwatch:
            metrics.report(self.store, records)

    def sync_endpoint(self) -> bool:
        """Create or update the experiment's endpoint, and return whether that was needed."""
        if not (settings := self.experiment.aws.endpoint):
            return False
        work = EndpointWork(self.store, settings)
        if not self.load_state(JOB) and work.is_current():
            self.release_job()
            return False
        self._run_remote(work)
        return True

    def release_job(self) -> None:
        """Cancel the job in task state if it still runs, including one from before a clear."""
        if (saved := self.load_state(JOB, across_clears=True)) and not saved["ended"]:
            job = RemoteJob.model_validate(saved)
            if self.store.outputs.find(job.output):  # published just before a crash, or by another run
                end_job_if_running(job.store, job.name, "succeeded", None)
            job.cancel("Its task went on without it.")
            self._save_job(job, ended=True, failed=True)  # so that no later try reattaches to it

    def _pending_work(self, spec: Spec) -> Work | None:
        """Return the Work of a spec that runs elsewhere, unless its output exists."""
        work = remote_work(self.store, spec)
        return work if work and not self.store.outputs.find(spec.id) else None

    def _run_remote(self, work: Work, later: Sequence[Work] = ()) -> None:
        """Return once the work is done. If the task defers, it comes here again when it resumes."""
        job = self._job_for(work)
        self._submit(job, work)
        self._prestart(job, later[:MAX_PRESTARTED])
        status = self._wait(job)
        if status.state == "paused":
            raise PausedError(f"{job} is paused.")
        if status.state == "succeeded":
            self._collect(job, work)
        else:
            self._fail(job, work, status)

    def _job_for(self, work: Work) -> RemoteJob:
        """Return the job that an earlier try saved for this work, or else save its next attempt."""
        saved = self.load_state(JOB)
        is_same_work = saved and saved["output"] == work.output
        if is_same_work and not saved["failed"]:
            return RemoteJob.model_validate(saved)
        self.release_job()
        attempt = saved["attempt"] + 1 if is_same_work else 1
        prestarted = (self.load_state(PRESTARTED) or {}).get(work.output)
        if prestarted and not is_same_work and work.service.status(prestarted).state == "failed":
            attempt = 2  # the prestarted job failed or was cancelled, so submit a new one
        job = RemoteJob(
            settings=portable_settings(self.experiment),
            kind=work.service.kind,
            output=work.output,
            name=self._job_name(work, attempt),
            attempt=attempt,
            poll_seconds=work.poll.total_seconds(),
            is_trial=work.output in self.store.ledger.state().trials,
        )
        self._save_job(job)
        return job

    def _job_name(self, work: Work, attempt: int) -> str:
        """Name the job. The name changes after a clear, since the old trigger may yet cancel its job."""
        return job_name(self.experiment.name, work.output, [self.owner, self.instance.max_tries], attempt)

    def _prestart(self, job: RemoteJob, pending: Sequence[Work]) -> None:
        """Submit the task's later jobs now, so that they run while this one is awaited."""
        started = self.load_state(PRESTARTED) or {}
        for work in pending:
            if work.output not in started:
                try:
                    started[work.output] = work.submit(self._job_name(work, 1))
                except Exception as error:  # noqa: BLE001 - it is raised again in its turn, if it lasts
                    log.info("%s waits for its turn: %s", work.output, error)
                    break
                self.save_state(PRESTARTED, started)
        if handles := [started[work.output] for work in pending if work.output in started]:
            self._save_job(job, prestarted=handles)

    def _submit(self, job: RemoteJob, work: Work) -> None:
        """Submit the job unless that is done, and record it in the ledger and in the task's link."""
        if not job.handle:
            prestarted = job.attempt == 1 and (self.load_state(PRESTARTED) or {}).get(job.output)
            handle, moment = prestarted or work.submit(job.name), now().timestamp()
            allowed = min(filter(None, (work.timeout, self.operator.execution_timeout))).total_seconds()
            self._save_job(job, handle=handle, appear_by=moment + APPEAR_SECONDS, deadline=moment + allowed)
        started = Job(name=job.name, output=job.output, owner=self.owner, started=self.store.clock())
        self.store.ledger.commit(lambda state: None if job.name in state.jobs else started)
        set_link(self.context, JOB_URL, link := work.service.link(job.handle))
        log.info("%s, attempt %s: %s", job, job.attempt, link)

    def _wait(self, job: RemoteJob) -> Status:
        self.operator.waiting_for = job  # for on_kill
        while not job.is_over(status := job.status()):
            if self.operator.deferrable:
                trigger = RemoteJobTrigger(job.model_dump())
                self.operator.defer(trigger=trigger, method_name="execute_complete")
            time.sleep(job.poll_seconds)
        self.operator.waiting_for = None
        return status

    def _collect(self, job: RemoteJob, work: Work) -> None:
        try:
            work.collect(job.name, job.handle)
        except (BanditflowError, JobError) as error:
            outcome: Outcome = "stopped" if isinstance(error, NoRowsError) else "failed"
            end_job_if_running(self.store, job.name, outcome, str(error))
            if isinstance(error, JobError):  # the retry must start another job
                self._save_job(job, ended=True, failed=True)
            raise
        end_job_if_running(self.store, job.name, "succeeded", None)
        self._save_job(job, ended=True)

    def _fail(self, job: RemoteJob, work: Work, status: Status) -> None:
        if status.state == "failed":
            message = f"{job} failed: {status.detail}"
        else:
            work.service.cancel(job.handle)
            why = "never appeared" if status.state == "missing" else "ran past its timeout"
            message = f"{job} {why}, and is given up. {status.detail}".strip()
        for line in (lines := work.service.last_lines(job.handle)):
            log.error("[%s] %s", job.name, line)
        end_job_if_running(self.store, job.name, "failed", message)
        self._save_job(job, ended=True, failed=True)
        error = (DataError if status.permanent else PreemptedError if status.preempted else JobError)(message)
        if job.is_trial:  # its record keeps the job's own traceback
            error.add_note("\n".join(["The job's log ends:", *lines]))
        raise error

    def _save_job(self, job: RemoteJob, **changes: Any) -> None:
        for field, value in changes.items():
            setattr(job, field, value)
        self.save_state(JOB, job.model_dump())

    def _scan_on_athena(
        self, settings: Athena, key: str, files: Sequence[NewFile], log_format: LogFormat
    ) -> dict[str, FileTimes]:
        """Find the times in new log files. The list of files is fixed once, since more may keep arriving."""
        readable, unreadable = {}, []
        for file in files:
            if why_unreadable(file.name, file.source.location):
                unreadable.append(file)
            else:
                readable[file.name, file.source.role, file.version] = file
        if not (path := self.load_state(key)):
            path = save_spec(self.store, ScanPlan(files=sorted(readable), zones=log_format.zones))
            self.save_state(key, path)
        plan = load_spec(self.store, ScanPlan, path)
        wanted = [readable[entry] for entry in plan.files if entry in readable]
        work = ScanWork(self.store, plan, wanted, settings)
        try:
            if wanted:
                self._run_remote(work)
        except DataError as error:  # only reading them here can name the bad file
            log.warning("%s The new log files are read here instead.", error)
        missed = [file for file in wanted if file.name not in work.times]
        return work.times | scan([*unreadable, *missed], log_format)
