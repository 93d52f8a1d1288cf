"""A person's sign-off, asked for only when there is something to sign."""

from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import Context, RetryPolicy
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.base import RETRIES, RETRY_POLICY, WAIT_RETRY_DELAY, Chained
from banditflow.airflow.task import Config, Task


class ApproveDeployOperator(ApprovalOperator, Chained):
    def __init__(
        self,
        *,
        config: Config,
        retries: int = RETRIES,
        retry_delay: timedelta | float = WAIT_RETRY_DELAY,
        retry_policy: RetryPolicy | None = RETRY_POLICY,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"retries": retries, "retry_delay": retry_delay, "retry_policy": retry_policy}
        # No answer is a no; the next run asks again, with newer evidence.
        super().__init__(subject="Deploy?", defaults=self.REJECT, **kwargs)
        self.config = config

    def execute(self, context: Context) -> Any:
        from banditflow.steps import deploy, evaluate

        form = self.planned_run(context, "deploy").form
        if form.action != "learn":
            raise AirflowSkipException(f"{form.action} needs no approval.")
        task, judged = Task(self.config, context), self.pull(context, "evaluate")
        if not judged:
            raise AirflowSkipException("evaluate gave no verdict, so there is nothing to approve.")
        serving = task.store.ledger.state().serving
        proposal = f"{judged['model_id']}, by force" if form.force else judged["proposal"]
        figures = evaluate.figures(task.store.outputs.get(judged["evaluation_id"]))
        evaluation = deploy.evaluation_for(task.store, judged["evaluation_id"], None, task.owner)
        if not form.force and (
            obstacle := deploy.obstacle(task.store, task.store.ledger.state(), evaluation)
        ):
            self.log.info("There is nothing to approve. %s", obstacle)
            return self.skip(context["ti"], self.downstream_list)
        self.subject = f"Serve {proposal}?"
        reason = [f"Reason given: `{' '.join(form.reason.replace('`', ' ').split())}`"] if form.reason else []
        self.body = "\n\n".join(
            [judged["sentence"], f"Served now: {serving}.", *reason, *(f"- {line}" for line in figures)]
        )
        return super().execute(context)
