"""The task `prune`."""

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.operators.base import ExperimentTask, Summary, task_doc
from banditflow.airflow.task_try import TaskTry


class PruneOperator(ExperimentTask):
    ui_color = "#dcecfb"
    about = task_doc(
        "Deletes logs and joins that are past `retention`, unused models and failed attempts.",
        green="its log says what went, if anything.",
        skipped="this run is a backfill, or does not go from join to deploy.",
        red="the store refused. What is left goes the next time.",
    )

    def execute(self, context: Context) -> Summary:
        from banditflow.retention import prune

        run, task = self.planned_run(context, "join"), TaskTry(self.config, context)
        if run.kind == "backfill" or "deploy" not in run.stages or task.experiment.retention is None:
            raise AirflowSkipException("Only a whole run in the present prunes, and only with `retention`.")
        done = prune.run(task.store)
        for line in prune.describe(done):
            self.log.info("%s", task.store.numbered(line))
        return done
