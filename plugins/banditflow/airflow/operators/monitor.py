"""The task `monitor`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from airflow.sdk import Asset, AssetAlias, BaseNotifier, Context, TriggerRule
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.operators.base import STEP_COLOR, ExperimentTask, Summary, task_doc
from banditflow.airflow.run_plan import RunPlan

_ALERTS = AssetAlias("banditflow/alerts")  # unlike an Asset, it has an event only when it is given one
Notifiers = Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None


class MonitorOperator(ExperimentTask):
    """Judges the experiment's condition, sends an alert for each finding that opens or clears, and recovers.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param on_alert: An Airflow notifier, a function of the context, or a list. The context gains `alert`.
    :param trigger_rule: By default it runs whatever became of the tasks before it.
    :param outlets: Further Assets, beside `banditflow/NAME/alerts`.
    """

    ui_color = STEP_COLOR
    about = task_doc(
        "Judges whether all is well, and sends an alert when a finding opens or clears.",
        green="it has judged, also if it found an alarm. Its log and the Learning tab say what.",
        skipped="this run is a backfill, or did not start.",
        red="it could not judge. Learning goes on.",
    )

    def __init__(
        self,
        *,
        on_alert: Notifiers = None,
        trigger_rule: Any = TriggerRule.ALL_DONE,
        outlets: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(trigger_rule=trigger_rule, outlets=[*outlets, _ALERTS], **kwargs)
        self.on_alert = on_alert

    def execute(self, context: Context) -> Summary:
        from banditflow.airflow.task_runner import TaskRunner
        from banditflow.steps import monitor

        planned = self.pull(context, "wait_for_window", "run")
        if context["dag_run"].run_type == "backfill" or (self.loop is not None and not planned):
            raise AirflowSkipException("Only a run that is under way in the present is watched.")
        run = RunPlan.model_validate(planned) if planned else None
        runner = TaskRunner(self.config, context)
        asset = Asset(f"banditflow/{runner.experiment.name}/alerts")
        receivers: dict[str, Callable[[Any], None]] = {
            "asset": lambda alert: context["outlet_events"][_ALERTS].add(asset, extra=alert),
            "notifier 1": lambda _: None,  # so that a notifier added later does not get every past alert
        }
        notifiers = [self.on_alert] if callable(self.on_alert) else self.on_alert or ()
        for number, notifier in enumerate(notifiers, 1):
            receivers[f"notifier {number}"] = partial(_notify, notifier, context)
        may_deploy = not run or {"join", "deploy"} <= set(run.stages)
        condition = monitor.run(runner.store, runner, receivers, may_deploy=may_deploy)
        runner.report_condition(condition)
        return condition.summary()


def _notify(notifier: Callable[[Any], Any], context: Context, alert: dict[str, Any]) -> None:
    fresh = deepcopy(notifier) if isinstance(notifier, BaseNotifier) else notifier  # it renders in place
    fresh({**context, "alert": alert})
