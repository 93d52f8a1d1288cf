"""The task `join`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from banditflow.airflow.operators.base import StepOperator, Summary, Time, checks, task_doc
from banditflow.airflow.run_plan import RunPlan
from banditflow.steps.options import JoinOptions, parse_range

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner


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
    template_fields = ("config", "start", "end", "rewards_location", "ignore_checks")
    about = task_doc(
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

    def _work(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import join

        location, ranged = self.rewards_location or run.form.rewards_location, self.start or self.end
        order = JoinOptions(
            parse_range(runner.experiment, self.start, self.end, runner.store.clock(), run.window.end)
            if ranged
            else run.window,
            catch_up=run.catch_up and not (ranged or location),
            rewards_from=[runner.place(location, "rewards_location")] if location else [],
            ignore_checks=checks(self.ignore_checks or run.form.ignore_checks),
        )
        summary = join.summarise(join.run(runner.store, order, runner))
        if summary["rows"] or (self.loop is not None and run.trains_without_news):
            return summary
        why = f"There are no decisions for {order.span} in {runner.store.logs.of_decisions}"
        return self._finish_here(runner, summary, f"{why}, so nothing follows.")
