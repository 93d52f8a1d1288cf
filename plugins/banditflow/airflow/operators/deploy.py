"""The task `deploy`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.form import Form
from banditflow.airflow.operators.base import StepOperator, Summary, task_doc
from banditflow.airflow.run_plan import RunPlan
from banditflow.airflow.task_try import TaskTry
from banditflow.steps.options import DeployOptions

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner

_ANY_EXPERIMENT = AssetAlias("banditflow")


def serving_asset(experiment: str) -> Asset:
    """A name alone: given a URI, Airflow would import boto3 while it parses the DAG."""
    return Asset(f"banditflow/{experiment}", group="model")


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
    template_fields = ("config", "evaluation_id", "model_id", "force", "reason")
    about = task_doc(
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
        # The experiment's name may be templated, so outside the builder its Asset is named at run time.
        known = any(isinstance(outlet, Asset) and outlet.name.startswith("banditflow/") for outlet in outlets)
        super().__init__(outlets=[*outlets] if known else [*outlets, _ANY_EXPERIMENT], **kwargs)
        self.evaluation_id, self.model_id = evaluation_id, model_id
        self.force, self.reason, self.in_backfills = force, reason, in_backfills

    def _work(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import deploy

        if self.loop is None and run.kind == "backfill" and not self.in_backfills:
            raise AirflowSkipException("A backfill deploys only with in_backfills=True.")
        outcome = deploy.run(runner.store, order := self._order(runner, run), runner.owner)
        runner.log(outcome.sentence)
        if outcome.warning:
            runner.log(outcome.warning, warning=True)
        if outcome.recorded:
            self.outlets = []  # or Airflow would update the Asset, which stands for what is served
            return self._finish_here(runner, outcome.summary(), "What is served stays, so nothing follows.")
        runner.link_to([None, *outcome.serving.models][-1])
        # After the ledger, and never in a rollback: servers follow the ledger whatever becomes of an update.
        aligned = order.action == "learn" and not outcome.serving.frozen and runner.align_endpoint()
        if not (outcome.changed or aligned):
            raise AirflowSkipException(outcome.sentence)
        asset, events = serving_asset(runner.experiment.name), runner.context["outlet_events"]
        if _ANY_EXPERIMENT in self.outlets:
            events[_ANY_EXPERIMENT].add(asset, extra=outcome.summary())
        else:
            events[asset].extra = outcome.summary()
        return outcome.summary()

    def _order(self, task: TaskTry, run: RunPlan) -> DeployOptions:
        form = Form.filled({"force": self.force, "reason": self.reason}) if self.loop is None else run.form
        judged = self.pull(task.context, "evaluate") or {}
        return DeployOptions(
            form.action,
            form.reason or "",
            model_id=form.model_id
            if form.action == "rollback"
            else task.store.ledger.id_of(self.model_id, "model_id")
            or judged.get("model_id")
            or form.model_id,
            evaluation_id=self.evaluation_id or judged.get("evaluation_id"),
            force=form.force,
            lacking=None if self.loop is None else self._lacking(task, bool(judged)),
            span=run.window,
            seen=form.rollback_from or task.context["dag_run"].run_after,
            by=task.actor,
        )

    def _lacking(self, task: TaskTry, judged: bool) -> str | None:
        """This task may run after skipped ones: when cleared alone, or for the endpoint's sake."""
        if not judged:
            return "No model was judged in this run."
        if not task.experiment.deploy.approval:
            return None
        answer = self.pull(task.context, "approve") or {}
        return (
            None if answer.get("chosen_options") == ["Approve"] else "Nobody approved a change in this run."
        )
