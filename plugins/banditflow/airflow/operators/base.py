"""The base classes of all tasks, and of the tasks that run a step."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from airflow.sdk import (
    Asset,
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

from banditflow.airflow.assets import AssetKind, asset_of, openlineage_of
from banditflow.airflow.experiment_file import CONFIG_PARAM, TaskConfig, load_for_task, read_while_parsing
from banditflow.airflow.form import Form, Stage
from banditflow.airflow.links import RemoteJobLink, ResultLink
from banditflow.airflow.run_plan import RunPlan, describe_task, plan_run
from banditflow.airflow.task_errors import logging_user_errors
from banditflow.airflow.task_try import TaskTry
from banditflow.airflow.triggers import RemoteJob
from banditflow.config.experiment import last_closed_window
from banditflow.errors import BanditflowError
from banditflow.steps.options import Arguments
from banditflow.times import now

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner

# Airflow 3.3 can fail a task that resumes within seconds of deferring, and a wait is cheap to repeat.
WAIT_RETRY_DELAY = timedelta(seconds=3)
_NO_RETRY = "Bad configuration or data: a retry would not help."
RETRY_POLICY = ExceptionRetryPolicy(rules=[RetryRule(BanditflowError, RetryAction.FAIL, reason=_NO_RETRY)])
Summary = dict[str, Any]
_Arguments = TypeVar("_Arguments", bound=Arguments)


def task_doc(does: str, *, green: str, red: str, skipped: str = "", deferred: str = "") -> str:
    """Write a task's documentation: what it does, and what each colour in the UI means."""
    colours = {"Green": green, "Pink (skipped)": skipped, "Purple (waiting)": deferred, "Red": red}
    return f"{does}\n\n" + "".join(
        f"- **{colour}:** {meaning}\n" for colour, meaning in colours.items() if meaning
    )


def _with_assets(declared: list[Any], assets: list[Asset]) -> list[Any]:
    """Add Assets to inlets or outlets, in place of any that have their names."""
    names = {asset.name for asset in assets}
    return [other for other in declared if not (isinstance(other, Asset) and other.name in names)] + assets


class ExperimentTask(BaseOperator, SkipMixin):
    """A task of one experiment. Arguments that are not listed here go to Airflow's BaseOperator.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param retries: How many times a transient fault is retried.
    :param retry_delay: By default 30 seconds, and 3 for a task that only waits.
    :param retry_policy: By default a BanditflowError fails at once, since a retry would not help.
    :param multiple_outputs: Whether each key of the result is also an XCom of its own.
    :param doc_md: By default, what the task does and what its colours mean.
    """

    template_fields: Sequence[str] = ("config",)
    ui_color = "#dcecfb"
    default_doc: ClassVar[str]
    reads: ClassVar[tuple[AssetKind, ...]] = ()  # its inlets
    writes: ClassVar[AssetKind | None] = None  # its outlet, which has an event only after `report_change`
    has_written = False
    running_context: Context | None = None  # set once Airflow runs the task
    runs_without_store = False  # true for the sensor and the monitor, so that a lost store gives an alert
    loop_prefix: str | None = None  # of the loop's task ids; None for a task that stands alone
    resumed_try = False  # true after deferring, when this try has already logged what it will do

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "execute" in vars(cls):
            cls.execute = logging_user_errors(cls.execute)  # type: ignore[method-assign]

    def __init__(
        self,
        *,
        config: TaskConfig,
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
            doc_md=doc_md or self.default_doc,
            **kwargs,
        )
        self.config, experiment = read_while_parsing(config)
        self.params[CONFIG_PARAM] = experiment.model_dump_json(exclude_defaults=True)
        self._outlet: Asset | None = None
        if experiment.settings:
            self.inlets = _with_assets(self.inlets, [asset_of(experiment.name, kind) for kind in self.reads])
            if self.writes:
                self._outlet = asset_of(experiment.name, self.writes)
                self.outlets = _with_assets(self.outlets, [self._outlet])

    @property
    def in_loop(self) -> bool:
        """Whether this task is part of a loop that one of the builders made."""
        return self.loop_prefix is not None

    def pre_execute(self, context: Any) -> None:
        """Remove the outlet until `report_change`, or Airflow would update it whenever the task succeeds."""
        super().pre_execute(context)
        self.running_context = context
        self.outlets = [outlet for outlet in self.outlets if outlet != self._outlet]

    @logging_user_errors
    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        return super().resume_execution(next_method, next_kwargs, context)

    def report_change(self, context: Context, summary: Summary) -> None:
        """Have the task's outlet updated if the task succeeds, with `summary` as the event's extra."""
        self.has_written = True
        if self._outlet:
            self.outlets = _with_assets(self.outlets, [self._outlet])
            context["outlet_events"][self._outlet].extra = summary

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Tell the OpenLineage provider where this task has read and written."""
        written = [self.writes] if self.writes and self.has_written else []
        return openlineage_of(self, load_for_task(self.config, self.dag.fileloc)[0], self.reads, written)

    def pull(self, context: Any, task_id: str, key: str = "return_value") -> Any:
        """Return an XCom of another task in the same loop; None outside a loop."""
        if self.loop_prefix is None:
            return None
        return context["ti"].xcom_pull(task_ids=self.loop_prefix + task_id, key=key)

    def planned_run(self, context: Any, stage: Stage) -> RunPlan:
        """Return the plan that the loop's sensor made. Skip this task if the plan leaves out `stage`."""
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
    """A task that runs one step, which may start a remote job.

    :param deferrable: Whether to give up the worker while a remote job runs.
    """

    stage: ClassVar[Stage]
    inherits_from_skipmixin = True
    operator_extra_links = (ResultLink(), RemoteJobLink())
    waiting_for: RemoteJob | None = None

    def __init__(self, *, deferrable: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable

    def execute(self, context: Context) -> Summary:
        from banditflow.airflow.task_runner import TaskRunner

        runner = TaskRunner(self.config, context)
        run = self.planned_run(context, self.stage) if self.in_loop else self._plan_standalone(runner)
        if run.store:
            runner.require_same_store(run.store)
        if self.stage != "deploy" and runner.store.ledger.state().retirement:  # a deploy may unfreeze
            runner.release_job()
            raise AirflowSkipException(f"{runner.experiment.name} is retired.")
        return self._run_step(runner, run)

    def execute_complete(self, context: Context, event: Any = None) -> Summary:
        """Resume by starting over. Task state holds the specs and the job, so nothing is done twice."""
        self.resumed_try = True
        return self.execute(context)

    def on_kill(self) -> None:
        if self.waiting_for:
            self.waiting_for.cancel("Its task was stopped.")

    def _run_step(self, runner: "TaskRunner", run: RunPlan) -> Summary:
        """Run the step, and return the task's result."""
        raise TypeError("Use a subclass, such as TrainModelOperator.")

    def _parse_arguments(
        self,
        model: type[_Arguments],
        run: RunPlan,
        *,
        form_defaults: Sequence[str],
        form_only: Sequence[str] = (),
    ) -> _Arguments:
        """Check this task's arguments. In the loop, the run's form supplies some of them.

        Those in `form_defaults` come from the form unless the task sets them; those in `form_only` always do.
        """
        values = {name: getattr(self, name) for name in model.model_fields if name in self.template_fields}
        if self.in_loop:
            values |= {name: values[name] or getattr(run.form, name) for name in form_defaults}
            values |= {name: getattr(run.form, name) for name in form_only}
        return model.from_text(values, f"The arguments of {self.task_id}")

    def _plan_standalone(self, task: TaskTry) -> RunPlan:
        """Plan a task outside the loop. No sensor may have waited, so only a closed window will do."""
        run = plan_run(task.experiment, task.context, Form(), now())
        closed = last_closed_window(task.experiment, now())
        if run.catch_up and run.window.end > closed.end:
            run.window = closed
        if not self.resumed_try:
            arguments = {name: getattr(self, name) for name in self.template_fields}
            self.log.info("%s", describe_task(run, self.stage, arguments))
        return run

    def _succeed_and_skip_rest(self, task: TaskTry, summary: Summary, why: str) -> Summary:
        """Succeed, and skip the tasks that need this one's result. A user's clean-up task still runs."""
        task.log(why)
        following = [other for other in self.get_flat_relatives(upstream=False) if self._is_needed_by(other)]
        if self.in_loop and task.experiment.aws.endpoint:
            # `deploy` also creates the endpoint, and without an endpoint no data would ever come.
            still_needed = (f"{self.loop_prefix}deploy", f"{self.loop_prefix}wait_until_live")
            following = [other for other in following if other.task_id not in still_needed]
        return self.succeed_and_skip(task, summary, following)

    def _is_needed_by(self, other: Any) -> bool:
        """Return whether a downstream task has nothing to do without this task's result."""
        if self.loop_prefix is not None and getattr(other, "loop_prefix", None) == self.loop_prefix:
            return other.task_id.removeprefix(self.loop_prefix) not in ("monitor", "prune")
        return other.task_id in self.downstream_task_ids and other.trigger_rule == TriggerRule.ALL_SUCCESS
