"""What the four operators share."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from airflow.sdk import (
    BaseOperator,
    Context,
    ExceptionRetryPolicy,
    RetryAction,
    RetryPolicy,
    RetryRule,
    SkipMixin,
    TriggerRule,
)
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow import intent
from banditflow.airflow.form import Form, Stage
from banditflow.airflow.links import RemoteJobLink, ResultLink
from banditflow.airflow.remote_job import RemoteJob
from banditflow.airflow.run import Run, plan_run
from banditflow.airflow.task import Config, Task
from banditflow.errors import BanditflowError
from banditflow.experiment import last_closed_window
from banditflow.times import now

RETRIES = 3
RETRY_DELAY = timedelta(seconds=30)
# Airflow 3.3 can fail a task that resumes within seconds of deferring, and a wait is cheap to repeat.
WAIT_RETRY_DELAY = timedelta(seconds=3)
RETRY_POLICY = ExceptionRetryPolicy(
    rules=[
        RetryRule(
            BanditflowError, RetryAction.FAIL, reason="Bad configuration or data: a retry would not help."
        )
    ]
)
Summary = dict[str, Any]


class Chained:
    """Lets the builder tell a task which others belong to its loop."""

    loop: str | None = None  # the prefix of their task ids
    resumed_try = False  # after deferring; this try has said already what it will do

    def pull(self, context: Any, task_id: str, key: str = "return_value") -> Any:
        return None if self.loop is None else context["ti"].xcom_pull(task_ids=self.loop + task_id, key=key)

    def planned_run(self, context: Any, stage: Stage) -> Run:
        """The run as the loop's sensor planned it. Skips this task if the run has no use for it."""
        planned = self.pull(context, "wait_for_window", "run")
        if not planned:
            raise AirflowSkipException("wait_for_window was skipped.")
        run = Run.model_validate(planned)
        if stage not in run.stages:
            raise AirflowSkipException(
                f"This {run.kind} run does not {stage}; it covers: {', '.join(run.stages)}."
            )
        return run


class StepOperator(BaseOperator, SkipMixin, Chained):
    stage: ClassVar[Stage]
    template_fields: Sequence[str] = ("config",)
    inherits_from_skipmixin = True
    ui_color = "#dcecfb"
    operator_extra_links = (ResultLink(), RemoteJobLink())
    waiting_for: RemoteJob | None = None

    def __init__(
        self,
        *,
        config: Config,
        deferrable: bool = True,
        retries: int = RETRIES,
        retry_delay: timedelta | float = RETRY_DELAY,
        retry_policy: RetryPolicy | None = RETRY_POLICY,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            retries=retries,
            retry_delay=retry_delay,
            retry_policy=retry_policy,
            multiple_outputs=multiple_outputs,
            **kwargs,
        )
        self.config = str(config) if isinstance(config, Path) else config
        self.deferrable = deferrable

    def execute(self, context: Context) -> Summary:
        task = Task(self.config, context)
        if self.loop is not None:
            return self._work(task, self.planned_run(context, self.stage))
        run = self._own_run(task)
        if not self.resumed_try:
            arguments = {name: getattr(self, name) for name in self.template_fields}
            self.log.info("%s", intent.of_task(run, self.stage, arguments))
        return self._work(task, run)

    def execute_complete(self, context: Context, event: Any = None) -> Summary:
        """Task state holds the specs and the job, so starting over leads back to where the task deferred."""
        self.resumed_try = True
        return self.execute(context)

    def on_kill(self) -> None:
        if self.waiting_for:
            self.waiting_for.cancel("Its task was stopped.")

    def _work(self, task: Task, run: Run) -> Summary:
        raise TypeError("Use one of the four operators.")

    def _own_run(self, task: Task) -> Run:
        """Outside the loop no sensor may have waited, so go by the last window that has closed."""
        run, closed = (
            plan_run(task.experiment, task.context, Form(), now()),
            last_closed_window(task.experiment, now()),
        )
        return (
            run.model_copy(update={"window": closed}) if run.catch_up and run.window.end > closed.end else run
        )

    def _finish_here(self, task: Task, summary: Summary) -> Summary:
        """Succeed, and skip what follows. A clean-up task that runs whatever happened still does."""
        instance = task.context["ti"]
        for key, value in {"return_value": summary, **summary}.items():
            instance.xcom_push(key, value)  # `skip` ends the task before Airflow would push them
        following = [
            other
            for other in self.get_flat_relatives(upstream=False)
            if (self.loop is not None and getattr(other, "loop", None) == self.loop)
            or (other.task_id in self.downstream_task_ids and other.trigger_rule == TriggerRule.ALL_SUCCESS)
        ]
        if self.loop is not None and task.experiment.aws.endpoint:
            # Deploy looks after the endpoint, without which there would never be any data.
            spared = (f"{self.loop}deploy", f"{self.loop}wait_until_live")
            following = [other for other in following if other.task_id not in spared]
        self.skip(instance, following)
        return summary
