"""Keep a rollback or a freeze from queueing behind other runs.

Airflow counts a run that only waits against `max_active_runs`, and has no way to start one run before
another. So that limit is set out of reach, and scheduled runs limit themselves instead.
"""

from collections.abc import Iterable
from typing import Any

from airflow.sdk import WeightRule
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.task_try import TaskTry
from banditflow.config.experiment import windows_of
from banditflow.times import utc

MAX_ACTIVE_RUNS = 1000
MAX_SCHEDULED_RUNS = 4
COUNTED_WINDOWS = 100  # whose dates still fit into one request to Airflow
URGENT_WEIGHT = 1000


def skip_if_crowded(task: TaskTry) -> None:
    """Skip a scheduled run while too many before it are at work, as when training outlasts many windows."""
    run, instance = task.context["dag_run"], task.instance
    if run.run_type != "scheduled":
        return
    previous = instance.get_previous_dagrun(state="running")
    if not previous or previous.run_type == "backfill":  # which has a limit of its own
        return
    windows, starts = windows_of(task.experiment), [utc(run.logical_date)]
    for _ in range(COUNTED_WINDOWS):
        starts.append(windows.last_ended(starts[-1]).start)
    count = instance.get_dr_count(run.dag_id, logical_dates=starts[1:], states=["running"])
    if count >= MAX_SCHEDULED_RUNS:
        raise AirflowSkipException(
            f"{count} earlier runs are still at work, so this one does nothing, and a later one catches up. "
            "If that recurs, see what they wait for, or lengthen the schedule."
        )


def prioritise(urgent: Iterable[Any], among: Iterable[Any]) -> None:
    """Let the urgent tasks go first when a pool or Airflow's parallelism holds tasks back."""
    for task in among:
        task.weight_rule = WeightRule.ABSOLUTE  # by default a task would add the weights of those after it
    for task in urgent:
        task.priority_weight += URGENT_WEIGHT
