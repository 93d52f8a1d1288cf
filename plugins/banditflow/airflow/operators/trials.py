"""A cycle of trials as tasks: one plans, a mapped one trains each candidate, and one picks the winner."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, TriggerRule

from banditflow.airflow.connections import portable_settings
from banditflow.airflow.experiment_file import TaskConfig
from banditflow.airflow.operators.base import StepOperator, Summary, task_doc
from banditflow.airflow.operators.steps import TrainModelOperator
from banditflow.airflow.run_plan import RunPlan
from banditflow.airflow.triggers import ResumeTrigger
from banditflow.config.experiment import Experiment, trial_configs
from banditflow.errors import DataError, PausedError
from banditflow.steps.options import TrainOptions
from banditflow.times import now

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner

MAX_PAUSE_SECONDS = 7 * 86400
SPARE_RETRIES = 100
UNLIMITED_RETRIES = 1_000_000


def trial_tasks(config: TaskConfig, experiment: Experiment, prefix: str) -> list[Any]:
    """Return the three tasks that take the place of `train`."""
    plan = PlanTrialsOperator(
        task_id="plan_trials", config=config, trigger_rule=TriggerRule.NONE_FAILED, multiple_outputs=False
    )
    # Airflow cannot tell a lost worker from a failure. So the task gets spare retries, and the trial
    # counts its failures itself.
    failure_limits = [candidate.max_failures for candidate in trial_configs(experiment)]
    mapped = TrialOperator.partial(
        task_id="trial",
        config=config,
        loop_prefix=prefix,
        retries=UNLIMITED_RETRIES if -1 in failure_limits else max(failure_limits) + SPARE_RETRIES,
        retry_exponential_backoff=1.5,
        max_retry_delay=timedelta(minutes=10),
        map_index_template="{{ task.trial_plan.label }}",
        doc_md=TrialOperator.default_doc,
    ).expand_kwargs(plan.output)
    pick = PickWinnerOperator(
        task_id="pick_winner", config=config, trigger_rule=TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
    )
    return [plan, mapped, pick]


class PlanTrialsOperator(TrainModelOperator):
    """Plans a cycle. Its result is the arguments of each mapped trial."""

    writes = None
    default_doc = task_doc(
        "Chooses the data, and plans a trial for each candidate.",
        green="the trials are planned. If there was no data, nothing follows.",
        skipped="no decisions were joined, or this run does not train.",
        red="the reward feed looks dead, or no candidate can be used.",
    )

    def execute(self, context: Context) -> Any:
        return super().execute(context).get("trials", [])

    def _train(self, runner: TaskRunner, options: TrainOptions) -> Summary:
        from banditflow.steps import train

        runner.instance.xcom_push("models_before", self._count_models(runner))
        cycle = train.plan_trials(runner.store, options, runner)
        runner.instance.xcom_push("cycle", runner.load_state("specs")[0])  # the plan's path in the store
        for trial in cycle.entrants:
            runner.log(f"{trial.label} is {trial.model_id}.")
        return {"trials": [{"trial_plan": trial.model_dump()} for trial in cycle.entrants]}


class TrialOperator(StepOperator):
    """Trains one candidate, and defers while its trial is paused."""

    stage = "train"
    default_doc = task_doc(
        "Trains one candidate. A retry goes on from its latest checkpoint.",
        green="it has a model, or had no new rows.",
        skipped="no trial was planned.",
        deferred="SageMaker or Ray trains, or someone has paused the trial.",
        red="this candidate is given up. The others go on.",
    )

    def __init__(self, *, trial_plan: dict[str, Any], loop_prefix: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.trial_plan, self.loop_prefix = trial_plan, loop_prefix

    def _run_step(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import train

        trial_id = self.trial_plan["model_id"]
        runner.link_to(trial_id)
        runner.timeout_fails_trial = True
        try:
            return {"model_id": train.run_trial(runner.store, self.trial_plan, runner)}
        except PausedError as paused:
            runner.release_job()
            runner.log(f"{paused} `banditflow trials CONFIG --resume {trial_id}` lets it go on.")
            deadline = now().timestamp() + MAX_PAUSE_SECONDS
            self.defer(
                trigger=ResumeTrigger(portable_settings(runner.experiment), trial_id, deadline),
                method_name="resumed",
            )

    def resumed(self, context: Context, event: dict[str, bool]) -> Summary:
        """Continue after a pause, unless the pause has lasted too long."""
        if not event["resumed"]:
            raise DataError("This trial has been paused for 7 days, so the cycle goes on without it.")
        return self.execute(context)


class PickWinnerOperator(TrainModelOperator):
    """Picks the cycle's model that goes on to the gate."""

    default_doc = task_doc(
        "Picks the candidate with the best estimated reward, on rows that the gate will not use.",
        green="the winner goes on to `evaluate`.",
        skipped="no trial was planned.",
        red="no trial has made a model.",
    )

    def _train(self, runner: TaskRunner, options: TrainOptions) -> Summary:
        from banditflow.steps import train

        cycle = self.pull(runner.context, "plan_trials", "cycle")
        summary = train.summarise(train.pick_winner(runner.store, cycle, runner))
        return self._report_if_new(
            runner, summary, self.pull(runner.context, "plan_trials", "models_before") or 0
        )
