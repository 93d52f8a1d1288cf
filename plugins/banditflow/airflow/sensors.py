"""The sensors that wait for a window to close, and for a server to have a model."""

from datetime import datetime, timedelta
from typing import Any

from airflow.providers.standard.triggers.temporal import DateTimeTrigger
from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from banditflow.airflow.connections import portable_settings
from banditflow.airflow.form import Form
from banditflow.airflow.operators.base import WAIT_RETRY_DELAY, ExperimentTask, Summary, task_doc
from banditflow.airflow.run_plan import RunPlan, describe_run, describe_task, plan_run
from banditflow.airflow.task_try import TaskTry
from banditflow.airflow.triggers import ModelLiveTrigger, ask_server
from banditflow.backends.server import server_of
from banditflow.config.experiment import windows_of
from banditflow.errors import ConfigError
from banditflow.steps.options import Time, refuse_future_end
from banditflow.times import EPOCH, MILLISECOND, now, parse_time, show_time, utc

# The trigger fires this early, since resuming a task takes longer. A task that resumes too soon defers again.
EARLY_WAKE_UP = timedelta(seconds=1)
MAX_SCHEDULED_RUNS = 4
COUNTED_WINDOWS = 100  # how far back running runs are counted; their dates must fit into one request


class _Sensor(ExperimentTask, BaseSensorOperator):
    ui_color = BaseSensorOperator.ui_color

    def __init__(
        self,
        *,
        deferrable: bool = True,
        poke_interval: timedelta | float = 2,
        retry_delay: timedelta | float = WAIT_RETRY_DELAY,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, retry_delay=retry_delay, **kwargs)
        self.deferrable = deferrable


class RewardWindowSensor(_Sensor):
    """Waits until a window can get no more rewards.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param end: The end of the time to wait for, at most the current window's. By default, the run's window.
    :param deferrable: Whether to give up the worker while it waits.
    :param poke_interval: The seconds between two checks.
    """

    template_fields = ("config", "end")
    default_doc = task_doc(
        "Works out what this run will do, and waits until its window can get no more rewards.",
        green="the window is closed, or this run needs none. Its first log line gives the plan.",
        skipped="earlier scheduled runs are still running. A later run catches up.",
        deferred="rewards may still arrive. The log says until when.",
        red="the form or the experiment's file is wrong.",
    )
    runs_without_store = True
    reads_form = False  # whether the run follows the trigger form
    limits_runs = False  # whether it limits the scheduled runs, in place of the DAG's max_active_runs

    def __init__(self, *, end: Time = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.end = end

    def execute(self, context: Context) -> Any:
        task = TaskTry(self.config, context)
        if not (self.resumed_try or context.get("task_reschedule_count")):
            self.log.info("%s", self._describe(task))
            if self.limits_runs:
                _skip_if_too_many_runs(task)
        run, closes_at = self._plan(task)
        if self.in_loop and run.form.action != "learn":
            return self._go_to_deploy(task, run)
        if not self.deferrable:
            return super().execute(context)
        if not (closed := self.poke(context)):
            trigger = DateTimeTrigger(closes_at if self.resumed_try else closes_at - EARLY_WAKE_UP)
            self.defer(trigger=trigger, method_name="execute_complete", timeout=self.timeout)
        return closed.xcom_value

    def execute_complete(self, context: Context, event: Any = None) -> Any:
        self.resumed_try = True
        return self.execute(context)

    def poke(self, context: Context) -> PokeReturnValue:
        run, closes_at = self._plan(TaskTry(self.config, context))
        if "join" not in run.stages:
            self.log.info("This run joins nothing, so it need not wait.")
        elif now() < closes_at:
            self.log.info("The window %s closes at %s.", run.window, show_time(closes_at))
            return PokeReturnValue(False)
        else:
            self.log.info("The window %s is closed.", run.window)
        context["ti"].xcom_push("run", run.as_json())
        return PokeReturnValue(True, run.window.model_dump(mode="json"))

    def _go_to_deploy(self, task: TaskTry, run: RunPlan) -> Summary:
        """Skip the tasks before `deploy`, so that a rollback need not wait for each to get a worker."""
        task.instance.xcom_push("run", run.as_json())
        before_deploy = self.dag.get_task(f"{self.loop_prefix}deploy").get_flat_relative_ids(upstream=True)
        between = [other for other in self.get_flat_relatives() if other.task_id in before_deploy]
        return self.succeed_and_skip(task, run.window.model_dump(mode="json"), between)

    def _describe(self, task: TaskTry) -> str:
        run, _ = self._plan(task)
        if not self.in_loop:
            return describe_task(run, "wait for rewards", {"end": self.end})
        line = describe_run(run, task.context["dag_run"].conf, has_form=self.reads_form)
        return task.store.numbered(line) if run.form.model_id else line

    def _plan(self, task: TaskTry) -> tuple[RunPlan, datetime]:
        """Return the run's plan, which is made once, and when its window closes."""
        if saved := task.load_state("run"):
            run = RunPlan.model_validate(saved)
        else:
            form = Form()
            if self.reads_form:
                form = Form.filled(dict(task.context["params"]), self.dag.params)
            # The lambda puts off opening the store until a model is named.
            form = form.with_ids(lambda *arguments: task.store.ledger.id_of(*arguments))
            run = plan_run(task.experiment, task.context, form, now())
            run.store = task.experiment.store
            if self.end:
                end = parse_time(self.end, "end", task.experiment.timezone)
                refuse_future_end(task.experiment, end, now())
                run.window = windows_of(task.experiment).around(end - MILLISECOND).within(EPOCH, end)
            task.save_state("run", run.as_json())
        return run, run.window.end + task.experiment.rewards.delay


class ModelLiveSensor(_Sensor):
    """Waits until `serving.url`, or else the SageMaker endpoint, serves a revision.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param revision: The revision to wait for. By default, the ledger's newest.
    :param timeout: The seconds after which it fails.
    :param deferrable: Whether to give up the worker while it waits.
    :param poke_interval: The seconds between two checks.
    """

    template_fields = ("config", "revision")
    default_doc = task_doc(
        "Waits until the server answers with what was deployed.",
        green="applications get the new model.",
        skipped="nothing was deployed.",
        deferred="the server has not caught up yet.",
        red="the change is in the ledger, but the server is down or cannot load it.",
    )

    def __init__(
        self, *, revision: int | str | None = None, timeout: timedelta | float = 600, **kwargs: Any
    ) -> None:
        super().__init__(timeout=timeout, **kwargs)
        self.revision = revision
        self._last_answer: dict[str, Any] = {}

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            try:
                return super().execute(context)
            except AirflowSensorTimeout:  # whose own text names neither the server nor the revision
                return self.execute_complete(context, self._last_answer)
        if not (live := self.poke(context)):
            deadline = now().timestamp() + self.timeout
            trigger = ModelLiveTrigger(*self._target(context), deadline, self.poke_interval)
            self.defer(trigger=trigger, method_name="execute_complete")
        return live.xcom_value

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Summary:
        if not event["live"]:
            error_class = AirflowSkipException if self.soft_fail else AirflowSensorTimeout
            raise error_class(
                f"Revision {event['revision']} is in the ledger, but after {self.timeout:g} s "
                f"{event['detail']}. Check the server's address and its log."
            )
        self.log.info("%s.", event["detail"])
        return {"revision": event["revision"]}

    def poke(self, context: Context) -> PokeReturnValue:
        settings, server, revision = self._target(context)
        live, detail = ask_server(settings, server, revision)
        self._last_answer = {"live": live, "revision": revision, "detail": detail}
        self.log.info("%s%s.", detail, "" if live else f"; waiting for revision {revision}")
        return PokeReturnValue(live, {"revision": revision})

    def _target(self, context: Context) -> tuple[dict[str, Any], str, int]:
        """Return the experiment's portable settings, the server to ask, and the revision to wait for."""
        task = TaskTry(self.config, context)
        if not (server := server_of(task.experiment)):
            raise ConfigError(
                f"{task.experiment.name} has no serving.url or aws.endpoint, so there is no server to ask."
            )
        revision = self.revision or self.pull(context, "deploy", "revision")
        revision = revision or task.store.ledger.state().serving.revision
        if not str(revision).isdecimal():
            raise ConfigError(f"revision is {revision!r}: give a whole number.")
        return portable_settings(task.experiment), server, int(revision)


def _skip_if_too_many_runs(task: TaskTry) -> None:
    """Skip a scheduled run while too many earlier ones are running, as when training is slow."""
    run, instance = task.context["dag_run"], task.instance
    if run.run_type != "scheduled":
        return
    previous = instance.get_previous_dagrun(state="running")
    if not previous or previous.run_type == "backfill":  # a backfill has a limit of its own
        return
    windows = windows_of(task.experiment)
    starts = [utc(run.logical_date)]  # this run's date, and then those of the runs before it
    for _ in range(COUNTED_WINDOWS):
        starts.append(windows.last_ended(starts[-1]).start)
    count = instance.get_dr_count(run.dag_id, logical_dates=starts[1:], states=["running"])
    if count >= MAX_SCHEDULED_RUNS:
        raise AirflowSkipException(
            f"{count} earlier runs are still running, so this one does nothing, and a later one catches up. "
            "If that recurs, see what they wait for, or lengthen the schedule."
        )
