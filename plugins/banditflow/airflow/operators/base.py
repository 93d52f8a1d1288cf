"""What every task of an experiment shares, and what the operators of the steps do."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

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

from banditflow.airflow import run_description
from banditflow.airflow.form import Form, Stage
from banditflow.airflow.links import RemoteJobLink, ResultLink
from banditflow.airflow.remote_job_record import RemoteJob
from banditflow.airflow.run_plan import RunPlan, plan_run
from banditflow.airflow.task_try import TaskTry
from banditflow.config.experiment import Config, last_closed_window
from banditflow.config.health import Check, parse_checks
from banditflow.errors import BanditflowError
from banditflow.times import now

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner

CONFIG_PARAM = "banditflow_config"  # by which the Learning tab finds a DAG's experiment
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
Time = str | datetime | None


def task_doc(does: str, *, green: str, red: str, skipped: str = "", deferred: str = "") -> str:
    colours = {"Green": green, "Pink (skipped)": skipped, "Purple (waiting)": deferred, "Red": red}
    return f"{does}\n\n" + "".join(
        f"- **{colour}:** {meaning}\n" for colour, meaning in colours.items() if meaning
    )


class ExperimentTask(BaseOperator, SkipMixin):
    """Other arguments go to Airflow's BaseOperator.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param retries: How often a passing fault is retried.
    :param retry_delay: By default 30 seconds, and 3 for a task that only waits.
    :param retry_policy: By default a BanditflowError fails at once, since a retry would not help.
    :param multiple_outputs: Whether each key of the result is also an XCom of its own.
    :param doc_md: By default, what the task does and what its colours mean.
    """

    template_fields: Sequence[str] = ("config",)
    about: ClassVar[str]
    loop: str | None = None  # the prefix of the task ids in its loop, if the builder made it
    resumed_try = False  # after deferring; this try has said already what it will do

    def __init__(
        self,
        *,
        config: Config,
        retries: int = 3,
        retry_delay: timedelta | float = timedelta(seconds=30),  # here, where `partial` looks for it
        retry_policy: RetryPolicy | None = RETRY_POLICY,
        multiple_outputs: bool = True,
        doc_md: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            retries=retries,
            retry_delay=retry_delay,
            retry_policy=retry_policy,
            multiple_outputs=multiple_outputs,
            doc_md=doc_md or self.about,
            **kwargs,
        )
        self.config = str(config) if isinstance(config, Path) else config
        if isinstance(self.config, str):
            self.params[CONFIG_PARAM] = self.config

    def pull(self, context: Any, task_id: str, key: str = "return_value") -> Any:
        return None if self.loop is None else context["ti"].xcom_pull(task_ids=self.loop + task_id, key=key)

    def planned_run(self, context: Any, stage: Stage) -> RunPlan:
        """The run as the loop's sensor planned it. Skips this task if the run has no use for it."""
        if not (planned := self.pull(context, "wait_for_window", "run")):
            raise AirflowSkipException("wait_for_window was skipped.")
        run = RunPlan.model_validate(planned)
        if stage not in run.stages:
            raise AirflowSkipException(
                f"This {run.kind} run does not {stage}; it covers: {', '.join(run.stages)}."
            )
        return run

    def succeed_and_skip(self, task: TaskTry, summary: Summary, skipped: Sequence[Any]) -> Summary:
        """End this task with a result, and mark other tasks of the run as skipped."""
        if skipped:
            for key, value in {"return_value": summary, **summary}.items():
                task.instance.xcom_push(key, value)  # `skip` ends the task before Airflow would push them
            self.skip(task.instance, skipped)
        return summary


class StepOperator(ExperimentTask):
    """:param deferrable: Whether to give up the worker while a remote job runs."""

    stage: ClassVar[Stage]
    inherits_from_skipmixin = True
    ui_color = "#dcecfb"
    operator_extra_links = (ResultLink(), RemoteJobLink())
    waiting_for: RemoteJob | None = None

    def __init__(self, *, deferrable: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable

    def execute(self, context: Context) -> Summary:
        from banditflow.airflow.task_runner import TaskRunner

        runner = TaskRunner(self.config, context)
        run = self._own_run(runner) if self.loop is None else self.planned_run(context, self.stage)
        store = runner.store
        try:
            return self._work(runner, run)
        except (BanditflowError, AirflowSkipException) as error:
            error.args = (store.numbered(error),)
            raise

    def execute_complete(self, context: Context, event: Any = None) -> Summary:
        """Task state holds the specs and the job, so starting over leads back to where the task deferred."""
        self.resumed_try = True
        return self.execute(context)

    def on_kill(self) -> None:
        if self.waiting_for:
            self.waiting_for.cancel("Its task was stopped.")

    def _work(self, runner: "TaskRunner", run: RunPlan) -> Summary:
        raise TypeError("Use one of the four operators.")

    def _own_run(self, task: TaskTry) -> RunPlan:
        """Outside the loop no sensor may have waited, so go by the last window that has closed."""
        run, closed = (
            plan_run(task.experiment, task.context, Form(), now()),
            last_closed_window(task.experiment, now()),
        )
        if run.catch_up and run.window.end > closed.end:
            run.window = closed
        if not self.resumed_try:
            arguments = {name: getattr(self, name) for name in self.template_fields}
            self.log.info("%s", run_description.of_task(run, self.stage, arguments))
        return run

    def _finish_here(self, task: TaskTry, summary: Summary, why: str) -> Summary:
        """Succeed, and skip what follows. A clean-up task that runs whatever happened still does."""
        self.log.info("%s", task.store.numbered(why))
        following = [
            other
            for other in self.get_flat_relatives(upstream=False)
            if (
                self.loop is not None
                and getattr(other, "loop", None) == self.loop
                and other.task_id != f"{self.loop}monitor"
            )
            or (other.task_id in self.downstream_task_ids and other.trigger_rule == TriggerRule.ALL_SUCCESS)
        ]
        if self.loop is not None and task.experiment.aws.endpoint:
            # Deploy looks after the endpoint, without which there would never be any data.
            spared = (f"{self.loop}deploy", f"{self.loop}wait_until_live")
            following = [other for other in following if other.task_id not in spared]
        return self.succeed_and_skip(task, summary, following)


def listed(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) and value else list(value)


def checks(names: str | Sequence[str]) -> list[Check]:
    return parse_checks(listed(names), "ignore_checks")
