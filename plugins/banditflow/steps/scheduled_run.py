"""The steps of a scheduled run, one after another, without Airflow."""

from dataclasses import dataclass

from banditflow.errors import HealthError, NoRowsError
from banditflow.monitoring.condition import Condition
from banditflow.steps import deploy, evaluate, join, monitor, train
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.store.store import Store
from banditflow.times import Span


@dataclass(frozen=True)
class Run:
    """How a run ended, and the experiment's condition after its join."""

    verdict: str | None  # none if the run ended before the gate
    headline: str
    sentence: str
    condition: Condition


def run(store: Store, window: Span) -> Run:
    """Join a closed window, monitor, train, evaluate and deploy. A proposal waits for no approval."""
    try:
        try:
            joins = join.run(store, JoinOptions(window, catch_up=True))
        finally:
            condition = monitor.run(store, live_checks=False)
        if not any(joined.join.rows for joined in joins):
            return Run(
                None, "No decisions", f"There are no decisions for {window}, so nothing follows.", condition
            )
        evaluation = evaluate.run(store, train.run(store, TrainOptions()).id)
    except (HealthError, NoRowsError) as stop:
        headline = "A health check failed" if isinstance(stop, HealthError) else "No rows to learn from"
        return Run(None, headline, str(stop), condition)
    deploy.apply(store, evaluation, owner="simulation")
    return Run(evaluation.verdict, evaluation.headline, evaluation.sentence, condition)
