"""The runner of an operator. It keeps to its plans across tries, and defers while a remote job runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from airflow.sdk.exceptions import AirflowTaskTimeout

from banditflow.airflow.remote_jobs import JOB, Remote, scan_on_athena
from banditflow.airflow.task_try import TaskTry
from banditflow.backends.aws import metrics
from banditflow.backends.aws.endpoint import EndpointWork
from banditflow.backends.local import LocalRunner
from banditflow.backends.runner import Item, StepRecord
from banditflow.backends.selection import remote_work
from banditflow.errors import BanditflowError
from banditflow.jobs.spec import AnyPlan, Spec, load_spec, save_spec
from banditflow.logs.time_scan import Scanner
from banditflow.monitoring.status import NUMBERS, Condition
from banditflow.storage.digests import digest
from banditflow.store.outputs import Manifest


class TaskRunner(TaskTry):
    counts_timeouts = False  # as a trial's failures

    @property
    def trains_remotely(self) -> bool:
        return bool(self.experiment.ray or self.experiment.aws.training)

    def plan_once(self, kind: type[AnyPlan], plan: Callable[[], Sequence[AnyPlan]]) -> Sequence[AnyPlan]:
        if paths := self.recall("specs"):
            return [load_spec(self.store, kind, path) for path in paths]
        specs = plan()
        self.keep("specs", [save_spec(self.store, spec) for spec in specs])
        return specs

    def in_turn(self, items: Sequence[Item]) -> Iterator[Item]:
        for done in range(self.recall("tried") or 0, len(items)):
            yield items[done]
            self.release_job()
            self.keep("tried", done + 1)

    def run(self, spec: Spec) -> Manifest:
        try:
            if (work := remote_work(self.store, spec)) and not self.store.outputs.find(spec.id):
                Remote(self).complete(work)
            elif (self.recall(JOB) or {}).get("output") in (spec.id, None):
                self.release_job()
            return LocalRunner(self.store, self.owner).run(spec)
        except AirflowTaskTimeout as error:
            if self.counts_timeouts:  # Airflow's is no Exception, and would pass for a lost worker
                raise TimeoutError(f"The task ran past its execution_timeout. {error}") from error
            raise

    def run_all(self, specs: Sequence[Spec]) -> Iterator[Manifest]:
        works = {
            number: work
            for number, spec in enumerate(specs)
            if (work := remote_work(self.store, spec)) and not self.store.outputs.find(spec.id)
        }
        for number in list(works):
            try:
                Remote(self).complete(works.pop(number), alongside=list(works.values()))
            except BanditflowError:  # no retry follows, so what came before must be recorded now
                yield from map(self.run, specs[:number])
                raise
        yield from map(self.run, specs)

    def scanner(self, key: str) -> Scanner | None:
        athena = self.experiment.aws.athena
        return partial(scan_on_athena, self, athena, f"scan-{digest(key)}") if athena else None

    def log(self, line: str, *, warning: bool = False) -> None:
        (self.operator.log.warning if warning else self.operator.log.info)("%s", self.store.numbered(line))

    def on_recorded(self, records: Sequence[StepRecord]) -> None:
        self.link_to(records[-1].id if records else None)
        if self.experiment.aws.cloudwatch:
            metrics.report(self.store, records)

    def judged(self, condition: Condition) -> None:
        if self.experiment.aws.cloudwatch:
            metrics.report_condition(self.store, NUMBERS[condition.name])

    def release_job(self) -> None:
        """Cancel this task's remote job, if one still runs."""
        Remote(self).settle()

    def align_endpoint(self) -> bool:
        """Create or update the experiment's endpoint, and say whether it needed that."""
        if not (settings := self.experiment.aws.endpoint):
            return False
        work = EndpointWork(self.store, settings)
        if not self.recall(JOB) and work.is_current():
            self.release_job()
            return False
        Remote(self).complete(work)
        return True
