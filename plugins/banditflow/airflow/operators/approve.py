"""The task `approve`: a person's sign-off, asked for only when there is something to sign."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException, TaskAwaitingInput

from banditflow.airflow.connections import portable_settings
from banditflow.airflow.experiment_file import CONFIG_PARAM
from banditflow.airflow.form import Form
from banditflow.airflow.operators.base import WAIT_RETRY_DELAY, ExperimentTask, task_doc
from banditflow.airflow.task_try import TaskTry
from banditflow.airflow.triggers import ApprovalTrigger
from banditflow.times import FOREVER, utc

if TYPE_CHECKING:
    from banditflow.store.ledger.approval import Approval
    from banditflow.store.ledger.records import Evaluation


class ApproveDeployOperator(ExperimentTask, ApprovalOperator):
    """Asks a person under Required Actions, and records the question and its answer in the ledger."""

    template_fields = tuple(ApprovalOperator.template_fields)
    default_doc = task_doc(
        "Asks a person whether to apply the proposal. No answer in time is a no.",
        green="the proposal was answered or withdrawn, or there is none. `deploy` applies only a yes.",
        skipped="nothing is proposed, or this run does not deploy.",
        deferred="answer under **Required Actions**.",
        red="the evaluation cannot be read.",
    )

    def __init__(self, *, deferrable: bool = True, **kwargs: Any) -> None:
        kwargs.setdefault("retry_delay", WAIT_RETRY_DELAY)
        # No answer is a no; the next run asks again, with newer evidence.
        super().__init__(subject="Deploy?", defaults=self.REJECT, multiple_outputs=False, **kwargs)
        self.params.pop(CONFIG_PARAM, None)  # or the approver would be asked for it
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        """Ask, unless nothing can be deployed or an earlier try already has the answer."""
        from banditflow.steps import approve, deploy

        task = TaskTry(self.config, context)
        form, evaluation = self._form_and_evaluation(task)
        store, approval = task.store, self._approval(task, form, evaluation)
        state = store.ledger.state()
        why_blocked = None if form.force else deploy.why_blocked(store, state, evaluation)
        if why_blocked and approval.id not in state.approvals:
            task.log(f"There is nothing to approve. {why_blocked}")
            return self.skip(task.instance, self.downstream_list)
        approval = approve.ask(store, approval)
        if approval.state != "waiting":  # it ended before this retry
            return self._conclude(task, approval)

        self._write_question(task, form, evaluation, approval)
        self.log.info("%s The question waits under Required Actions.", self.subject)
        if not self.deferrable:
            return super().execute(context)
        # Let Airflow post the question, but wait in our own trigger, which also sees a withdrawal.
        with suppress(TaskAwaitingInput):
            super().execute(context)
        return self._defer_until_answered(task, approval)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        """Record the answer, and skip `deploy` unless it is a yes that still stands."""
        from banditflow.steps import approve

        task = TaskTry(self.config, context)
        approval = self._approval(task, *self._form_and_evaluation(task))
        # On SQLite, Airflow reuses a trigger's id, and may hand this task the event of an earlier one.
        if event.get("approval_id", approval.id) != approval.id:
            return self._defer_until_answered(task, task.store.ledger.state().approvals[approval.id])
        if "error" in event:
            self.process_trigger_event_error(event)
        approval = approve.answer(
            task.store,
            approval,
            approved=event["chosen_options"] == [self.APPROVE],
            person=(event["responded_by_user"] or {}).get("name"),
            at=utc(event["responded_at"]),
        )
        self._conclude(task, approval)
        return super().execute_complete(context, event)

    def _defer_until_answered(self, task: TaskTry, approval: Approval) -> Any:
        trigger = ApprovalTrigger(
            portable_settings(task.experiment),
            approval.id,
            approval.deadline.timestamp(),
            str(task.instance.id),
            self.serialized_params,
        )
        return self.defer(trigger=trigger, method_name="execute_complete")

    def _form_and_evaluation(self, task: TaskTry) -> tuple[Form, Evaluation]:
        from banditflow.steps import deploy

        form = self.planned_run(task.context, "deploy").form
        if form.action != "learn":
            raise AirflowSkipException(f"{form.action} needs no approval.")
        if not (evaluated := self.pull(task.context, "evaluate")):
            raise AirflowSkipException("evaluate gave no verdict, so there is nothing to approve.")
        return form, deploy.evaluation_for(task.store, evaluated["evaluation_id"], None, task.owner)

    def _approval(self, task: TaskTry, form: Form, evaluation: Evaluation) -> Approval:
        """Return the question to ask. A retry keeps its id, and a clear gets a new one."""
        from banditflow.store.ledger.approval import Approval
        from banditflow.store.ledger.records import Serving

        now = task.store.clock()
        serving = Serving(live=evaluation.model_id)
        if evaluation.proposal and not form.force:
            serving = evaluation.proposal
        return Approval(
            id=f"{task.owner}/{task.instance.max_tries}",
            evaluation_id=evaluation.id,
            model_id=evaluation.model_id,
            serving=serving,
            force=form.force,
            against_revision=task.store.ledger.state().serving.revision,
            asked_by=task.actor,
            task_id=self.task_id,
            asked=now,
            deadline=now + self.response_timeout if self.response_timeout else FOREVER,
        )

    def _write_question(self, task: TaskTry, form: Form, evaluation: Evaluation, approval: Approval) -> None:
        from banditflow.steps import evaluate

        store = task.store
        paragraphs = [evaluation.sentence, f"Served now: {store.ledger.state().serving}."]
        if form.reason:
            one_line = " ".join(form.reason.replace("`", " ").split())  # so that it stays inside a code span
            paragraphs.append(f"Reason given: `{one_line}`")
        paragraphs += [f"- {line}" for line in evaluate.figures(store.outputs.get(evaluation.id))]
        self.subject = store.numbered(f"Serve {approval.serving}{', by force' if form.force else ''}?")
        self.body = store.numbered("\n\n".join(paragraphs))

    def _conclude(self, task: TaskTry, approval: Approval) -> Any:
        """Log the outcome. Anything but a yes ends this task here, with no result for `deploy`."""
        task.log(approval.sentence)
        if approval.state != "approved":
            return self.skip(task.instance, self.downstream_list)
        return {"chosen_options": [self.APPROVE]}
