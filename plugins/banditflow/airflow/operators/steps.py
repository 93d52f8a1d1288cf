"""The operators of the loop's steps. Each reads its arguments, calls one step, and reports the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Asset, AssetAlias, BaseNotifier, Context, TriggerRule
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.assets import AssetKind, asset_of
from banditflow.airflow.operators.base import ExperimentTask, StepOperator, Summary, task_doc
from banditflow.airflow.run_plan import RunPlan
from banditflow.airflow.task_try import TaskTry
from banditflow.config.section import parse_location
from banditflow.errors import NoRowsError
from banditflow.steps.options import (
    DeployArguments,
    DeployOptions,
    JoinArguments,
    Time,
    TrainArguments,
    TrainOptions,
)

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner
    from banditflow.store.ledger.records import Join

_SERVING_ALIAS = AssetAlias("banditflow")
_ALERTS_ALIAS = AssetAlias("banditflow/alerts")  # unlike an Asset, it has an event only when it is given one
Notifiers = Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None


class JoinRewardsOperator(StepOperator):
    """Joins a range; without one, the run's window and any that were missed or gained files.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param start: The first instant to join, as a datetime, ISO 8601 or epoch seconds.
    :param end: The first instant left out. By default, the end of the run's window.
    :param rewards_location: A folder or prefix to read rewards from, in place of the experiment's.
    :param ignore_checks: Health checks that may fail without holding a window back.
    :param deferrable: Whether to give up the worker while Athena runs the query.
    """

    stage = "join"
    reads, writes = ("decisions", "rewards"), "joins"
    template_fields = ("config", *JoinArguments.model_fields)
    default_doc = task_doc(
        "Matches each decision to its rewards, and checks the result's health.",
        green="the windows are joined. If they hold no decisions, nothing follows.",
        skipped="this run joins nothing: it rolls back, freezes, excludes or judges a named model.",
        deferred="Athena runs the query.",
        red="logs are missing, or a health check failed. Nothing learns from that window.",
    )

    def __init__(
        self,
        *,
        start: Time = None,
        end: Time = None,
        rewards_location: str | None = None,
        ignore_checks: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.start, self.end = start, end
        self.rewards_location, self.ignore_checks = rewards_location, ignore_checks

    def _run_step(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import join

        arguments = self._parse_arguments(
            JoinArguments, run, form_defaults=["rewards_location", "ignore_checks"]
        )
        options = arguments.join_options(runner.store, runner.folder, run.window, catch_up=run.catch_up)
        if arguments.rewards_location:  # later runs keep reading it
            location = parse_location(arguments.rewards_location, runner.folder, "rewards_location")
            runner.require_outside_checkout("rewards_location", location)
        length_before = runner.value_at_first_try("ledger_length", runner.store.ledger.state().length)
        summary = join.summarise(joins := join.run(runner.store, options, runner))
        if _has_new_rows(runner, [joined.join for joined in joins], length_before):
            self.report_change(runner.context, summary)
        if summary["rows"] or (self.in_loop and run.trains_without_new_rows):
            return summary
        why = join.describe_empty(runner.store, options.span)
        return self._succeed_and_skip_rest(runner, summary, f"{why} Nothing follows.")


def _has_new_rows(task: TaskTry, joins: Sequence[Join], length_before: int) -> bool:
    """Return whether one of these joins has changed some rows since the ledger had that length."""
    ids = {join.id for join in joins if join.rows}
    timeline = task.store.ledger.since(min(join.span.start for join in joins)).timeline if ids else []
    return any(segment.join.id in ids and segment.since > length_before for segment in timeline)


class TrainModelOperator(StepOperator):
    """Trains a model on the joined windows; with trials, each candidate in turn.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param start: The first instant to learn from, as a datetime, ISO 8601 or epoch seconds.
    :param end: The first instant left out.
    :param split: The share of rows to train on, in every window. By default, all but the gate's test rows.
    :param parent: The number or id of the model to continue. By default, the newest that fits.
    :param from_scratch: Whether to train without a parent.
    :param train_on: Join ids, or folders of joined Parquet files. By default, all joined windows.
    :param ignore_checks: With `match_rate`, it trains although no decision got a reward.
    :param deferrable: Whether to give up the worker while SageMaker or Ray trains.
    """

    stage = "train"
    reads: ClassVar[tuple[AssetKind, ...]] = ("joins",)
    writes: ClassVar[AssetKind | None] = "models"
    template_fields = ("config", *TrainArguments.model_fields)
    default_doc = task_doc(
        "Trains a candidate model. It changes nothing that is served.",
        green="there is a candidate, new or known. If there was no data, nothing follows.",
        skipped="no decisions were joined, or this run does not train.",
        deferred="SageMaker or Ray trains.",
        red="the reward feed looks dead, or the learner failed.",
    )

    def __init__(
        self,
        *,
        start: Time = None,
        end: Time = None,
        split: float | str | None = None,
        parent: str | int | None = None,
        from_scratch: bool | str = False,
        train_on: Sequence[str] = (),
        ignore_checks: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.start, self.end, self.split = start, end, split
        self.parent, self.from_scratch = parent, from_scratch
        self.train_on, self.ignore_checks = train_on, ignore_checks

    def _run_step(self, runner: TaskRunner, run: RunPlan) -> Summary:
        form_only = ("split", "parent", "from_scratch", "train_on")
        arguments = self._parse_arguments(
            TrainArguments, run, form_defaults=["ignore_checks"], form_only=form_only
        )
        try:
            return self._train(runner, arguments.train_options(runner.store, runner.folder, run.training))
        except NoRowsError as error:
            return self._succeed_and_skip_rest(
                runner, {"model_id": None, "parent": None, "rows": 0}, str(error)
            )

    def _train(self, runner: TaskRunner, options: TrainOptions) -> Summary:
        from banditflow.steps import train

        models_before = self._count_models(runner)
        return self._report_if_new(
            runner, train.summarise(train.run(runner.store, options, runner)), models_before
        )

    def _count_models(self, task: TaskTry) -> int:
        """Return how many models had a number when this task began."""
        return task.value_at_first_try("models", len(task.store.ledger.state().numbers))

    def _report_if_new(self, task: TaskTry, summary: Summary, models_before: int) -> Summary:
        if task.store.ledger.state().numbers[summary["model_id"]] > models_before:
            self.report_change(task.context, summary)
        return summary


class EvaluateModelOperator(StepOperator):
    """Judges a model and any canary. It proposes, and changes nothing served.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param model_id: The model to judge, by its number or id. By default, the newest.
    :param deferrable: Whether to give up the worker while SageMaker or Ray evaluates.
    """

    stage = "evaluate"
    reads = ("joins", "models")
    template_fields = ("config", "model_id")
    default_doc = task_doc(
        "Judges the candidate, and any canary, against the live model, on rows that neither learned from.",
        green="there is a verdict, for or against. If nothing served would change, nothing follows.",
        skipped="there is no candidate, or this run does not evaluate.",
        deferred="SageMaker or Ray evaluates.",
        red="a model or its evidence cannot be read.",
    )

    def __init__(self, *, model_id: str | int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model_id = model_id

    def _run_step(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import evaluate

        trainer = "pick_winner" if runner.experiment.trials else "train"
        trained = self.pull(runner.context, trainer, "model_id")
        model_id = runner.store.ledger.id_of(self.model_id, "model_id") or run.form.model_id or trained
        evaluation = evaluate.run(
            runner.store, model_id, runner, span=run.evidence, asked_for=run.chosen_by_hand
        )
        summary = evaluate.summarise(evaluation)
        if evaluation.proposal or run.form.force or not self.in_loop:
            return summary
        return self._succeed_and_skip_rest(
            runner, summary, "Nothing served would change, so nothing follows."
        )


class DeployModelOperator(StepOperator):
    """Applies an evaluation's proposal, or serves a model by force. Skips if nothing served changes.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param evaluation_id: The evaluation whose proposal to apply. Without it, the model is judged first.
    :param model_id: The model to judge and serve, by its number or id. By default, the newest.
    :param force: Whether to serve it whatever the evidence says.
    :param reason: Kept in the ledger with the change.
    :param in_backfills: Whether to deploy in a backfill too.
    :param outlets: Further Assets, beside `banditflow/NAME`.
    :param deferrable: Whether to give up the worker while a SageMaker endpoint changes.
    """

    stage = "deploy"
    reads, writes = ("models",), "serving"
    template_fields = ("config", "evaluation_id", "model_id", "force", "reason")
    default_doc = task_doc(
        "Changes what is served: a promotion, a canary, a rollback or a freeze. It also records exclusions.",
        green="the change is in the ledger, which servers follow. Its log says what was done.",
        skipped="nothing changes. If it got its turn, its log says why.",
        deferred="the SageMaker endpoint is being created or updated.",
        red="the change was refused, or the endpoint failed. Its log says why. Servers keep their model.",
    )

    def __init__(
        self,
        *,
        evaluation_id: str | None = None,
        model_id: str | int | None = None,
        force: bool | str = False,
        reason: str | None = None,
        in_backfills: bool = False,
        outlets: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(outlets=[*outlets], **kwargs)
        if not self._outlet:  # the experiment is templated, so its Asset is named at run time
            self.outlets.append(_SERVING_ALIAS)
        self.evaluation_id, self.model_id = evaluation_id, model_id
        self.force, self.reason, self.in_backfills = force, reason, in_backfills

    def _run_step(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import deploy

        if not self.in_loop and run.kind == "backfill" and not self.in_backfills:
            raise AirflowSkipException("A backfill deploys only with in_backfills=True.")
        options = self._options(runner, run)
        outcome = deploy.run(runner.store, options, runner.owner)
        runner.log(outcome.sentence)
        if outcome.warning:
            runner.log(outcome.warning, warning=True)
        if outcome.recorded:
            self.outlets = []  # nothing served has changed, so the user's Assets get no event either
            return self._succeed_and_skip_rest(
                runner, outcome.summary(), "What is served stays, so nothing follows."
            )
        if outcome.serving.models:
            runner.link_to(outcome.serving.models[-1])
        # Servers follow the ledger even if the endpoint's update fails, so a rollback never waits for it.
        endpoint_updated = options.action == "learn" and not outcome.serving.frozen and runner.sync_endpoint()
        if not (outcome.changed or endpoint_updated):
            raise AirflowSkipException(outcome.sentence)
        self.report_change(runner.context, outcome.summary())
        if not self._outlet:
            asset = asset_of(runner.experiment.name, "serving")
            runner.context["outlet_events"][_SERVING_ALIAS].add(asset, extra=outcome.summary())
        return outcome.summary()

    def _options(self, task: TaskTry, run: RunPlan) -> DeployOptions:
        form_only = ["action", "reason", "force", "rollback_from", "release"]
        if run.form.action == "rollback":
            form_only.append("model_id")
        arguments = self._parse_arguments(
            DeployArguments, run, form_defaults=["model_id"], form_only=form_only
        )
        options = arguments.deploy_options(task.store, task.actor)
        evaluated = self.pull(task.context, "evaluate") or {}
        return replace(
            options,
            model_id=options.model_id or evaluated.get("model_id"),
            evaluation_id=self.evaluation_id or evaluated.get("evaluation_id"),
            skip_reason=self._why_not_deploy(task, bool(evaluated)) if self.in_loop else None,
            span=run.window,
            rollback_from=options.rollback_from or task.context["dag_run"].run_after,
        )

    def _why_not_deploy(self, task: TaskTry, evaluated: bool) -> str | None:
        """Return why this run has nothing to apply, or None if it may have something.

        This task may run after skipped ones: when it is cleared alone, or to look after the endpoint.
        """
        if not evaluated:
            return "No model was judged in this run."
        if task.experiment.deploy.approval:
            answer = self.pull(task.context, "approve") or {}
            if answer.get("chosen_options") != ["Approve"]:
                return "Nobody approved a change in this run."
        return None


class PruneOperator(ExperimentTask):
    """Deletes what is past the experiment's `retention`."""

    default_doc = task_doc(
        "Deletes logs and joins that are past `retention`, unused models and failed attempts.",
        green="its log says what was deleted, if anything.",
        skipped="this run is a backfill, or does not go from join to deploy.",
        red="the store refused a delete. The next run tries again.",
    )

    def execute(self, context: Context) -> Summary:
        from banditflow.retention import prune

        run, task = self.planned_run(context, "join"), TaskTry(self.config, context)
        if run.kind == "backfill" or "deploy" not in run.stages or task.experiment.retention is None:
            raise AirflowSkipException(
                "Pruning needs `retention`, and a run that goes from join to deploy and is no backfill."
            )
        pruned = prune.run(task.store)
        for line in prune.describe(pruned):
            task.log(line)
        return pruned


class MonitorOperator(ExperimentTask):
    """Judges the experiment's condition, sends an alert for each finding that opens or clears, and recovers.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param on_alert: An Airflow notifier, a function of the context, or a list. The context gains `alert`.
    :param trigger_rule: By default it runs however the tasks before it ended.
    :param outlets: Further Assets, beside `banditflow/NAME/alerts`.
    """

    reads = ("joins",)
    runs_without_store = True
    default_doc = task_doc(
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
        super().__init__(trigger_rule=trigger_rule, outlets=[*outlets, _ALERTS_ALIAS], **kwargs)
        self.on_alert = on_alert

    def execute(self, context: Context) -> Summary:
        from banditflow.airflow.task_runner import TaskRunner
        from banditflow.backends.aws import metrics
        from banditflow.monitoring.condition import CONDITION_CODES
        from banditflow.steps import monitor

        planned = self.pull(context, "wait_for_window", "run")
        if context["dag_run"].run_type == "backfill" or (self.in_loop and not planned):
            raise AirflowSkipException("A backfill is not monitored, nor is a run whose sensor was skipped.")
        run = RunPlan.model_validate(planned) if planned else None
        runner = TaskRunner(self.config, context)
        asset = Asset(f"banditflow/{runner.experiment.name}/alerts")
        receivers: dict[str, Callable[[Any], None]] = {
            "asset": lambda alert: context["outlet_events"][_ALERTS_ALIAS].add(asset, extra=alert),
            "notifier 1": lambda _: None,  # so that a notifier added later does not get every past alert
        }
        notifiers = [self.on_alert] if callable(self.on_alert) else self.on_alert
        for number, notifier in enumerate(notifiers or (), 1):
            receivers[f"notifier {number}"] = partial(_notify, notifier, context)
        may_deploy = not run or {"join", "deploy"} <= set(run.stages)
        condition = monitor.run(runner.store, runner, receivers, may_deploy=may_deploy)
        if runner.experiment.aws.cloudwatch:
            metrics.report_condition(runner.store, CONDITION_CODES[condition.name])
        return condition.summary()


def _notify(notifier: Callable[[Any], Any], context: Context, alert: dict[str, Any]) -> None:
    if isinstance(notifier, BaseNotifier):
        notifier = deepcopy(notifier)  # it overwrites its templates as it renders them
    notifier({**context, "alert": alert})
