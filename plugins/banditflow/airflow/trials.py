"""A cycle of trials as tasks: one plans, a mapped one trains each candidate, and one picks the winner."""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial
from typing import Any

from airflow.sdk import Context, TriggerRule
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.triggers.base import BaseTrigger, TriggerEvent

from banditflow.airflow.base import StepOperator, Summary
from banditflow.airflow.operators import TrainModelOperator
from banditflow.airflow.reach import open_store, reach_of
from banditflow.airflow.run import Run
from banditflow.airflow.task import Config, Task
from banditflow.errors import DataError
from banditflow.experiment import Experiment, contenders
from banditflow.times import now

LONGEST_PAUSE_SECONDS = 7 * 86400
POLL_SECONDS = 5
INTERRUPTIONS = 100
ENDLESS = 1_000_000


def trial_tasks(config: Config, experiment: Experiment, prefix: str) -> list[Any]:
    plan = PlanTrialsOperator(
        task_id="plan_trials", config=config, trigger_rule=TriggerRule.NONE_FAILED, multiple_outputs=False
    )
    mapped = TrialOperator.partial(
        task_id="trial",
        config=config,
        loop=prefix,
        retries=_retries(experiment),
        retry_exponential_backoff=1.5,
        max_retry_delay=timedelta(minutes=10),
        map_index_template="{{ task.entrant.label }}",
    ).expand_kwargs(plan.output)
    pick = PickWinnerOperator(
        task_id="pick_winner", config=config, trigger_rule=TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
    )
    return [plan, mapped, pick]


def _retries(experiment: Experiment) -> int:
    """Airflow cannot tell a lost worker from a failure. So it gets retries to spare, and the trial counts."""
    limits = [contender.max_failures for contender in contenders(experiment)]
    return ENDLESS if -1 in limits else max(limits) + INTERRUPTIONS


class PlanTrialsOperator(TrainModelOperator):
    def execute(self, context: Context) -> Any:
        return super().execute(context).get("trials", [])

    def _train(self, task: Task, request: Any) -> Summary:
        from banditflow.steps import cycles

        [cycle] = task.specs(cycles.Cycle, lambda: [cycles.plan(task.store, request)])
        task.context["ti"].xcom_push("cycle", task.recall("specs")[0])
        for entrant in cycle.entrants:
            self.log.info("%s is %s.", entrant.label, entrant.model_id)
        return {"trials": [{"entrant": entrant.model_dump()} for entrant in cycle.entrants]}


class TrialOperator(StepOperator):
    stage = "train"

    def __init__(self, *, entrant: dict[str, Any], loop: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.entrant, self.loop = entrant, loop

    def _work(self, task: Task, run: Run) -> Summary:
        from banditflow.jobs.spec import load_spec
        from banditflow.jobs.train import TrainSpec
        from banditflow.jobs.trial import PausedError
        from banditflow.steps import cycles, train, trials

        entrant, store = cycles.Entrant.model_validate(self.entrant), task.store
        task.link_to(entrant.model_id)
        if entrant.fault:
            raise DataError(entrant.fault)
        if not entrant.spec:
            self.log.info("There is nothing new to learn.")
            return {"model_id": entrant.model_id}
        spec = load_spec(store, TrainSpec, entrant.spec)
        try:
            model = trials.attempt(
                store,
                spec,
                partial(_within_timeout, task),
                owner=task.owner,
                max_failures=entrant.max_failures,
                remote=task.trains_remotely,
            )
        except PausedError as paused:
            task.release_job()
            self.log.info("%s `banditflow trials CONFIG --resume %s` lets it go on.", paused, spec.id)
            deadline = now().timestamp() + LONGEST_PAUSE_SECONDS
            self.defer(
                trigger=ResumeTrigger(reach_of(task.experiment), spec.id, deadline), method_name="resumed"
            )
        self.log.info("%s", train.describe(model) if model else "No new row falls into the training split.")
        return {"model_id": model and model.id}

    def resumed(self, context: Context, event: dict[str, bool]) -> Summary:
        if not event["resumed"]:
            raise DataError("This trial has been paused for 7 days, so the cycle goes on without it.")
        return self.execute(context)


def _within_timeout(task: Task, spec: Any) -> Any:
    """Airflow's timeout is no Exception, and would pass for a lost worker."""
    try:
        return task.run(spec)
    except AirflowTaskTimeout as error:
        raise TimeoutError(f"The task ran past its execution_timeout. {error}") from error


class PickWinnerOperator(TrainModelOperator):
    def _train(self, task: Task, request: Any) -> Summary:
        from banditflow.jobs.spec import load_spec
        from banditflow.steps.cycles import Cycle

        return self._pick_winner(
            task, load_spec(task.store, Cycle, self.pull(task.context, "plan_trials", "cycle"))
        )


class ResumeTrigger(BaseTrigger):
    """Fires once a trial is no longer paused, or at the deadline."""

    def __init__(self, reach: dict[str, Any], trial_id: str, deadline: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reach, self.trial_id, self.deadline = reach, trial_id, deadline

    def serialize(self) -> tuple[str, dict[str, Any]]:
        fields = {"reach": self.reach, "trial_id": self.trial_id, "deadline": self.deadline}
        return f"{__name__}.{type(self).__name__}", fields

    async def run(self) -> AsyncIterator[TriggerEvent]:
        store = await asyncio.to_thread(open_store, Experiment.model_validate(self.reach))
        while (
            paused := await asyncio.to_thread(store.is_paused, self.trial_id)
        ) and now().timestamp() < self.deadline:
            await asyncio.sleep(POLL_SECONDS)
        yield TriggerEvent({"resumed": not paused})
