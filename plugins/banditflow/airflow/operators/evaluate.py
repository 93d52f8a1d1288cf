"""The task `evaluate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from banditflow.airflow.operators.base import StepOperator, Summary, task_doc
from banditflow.airflow.run_plan import RunPlan

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner


class EvaluateModelOperator(StepOperator):
    """Judges a model and any canary. It proposes, and changes nothing served.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param model_id: The model to judge, by its number or id. By default, the newest.
    :param deferrable: Whether to give up the worker while SageMaker or Ray evaluates.
    """

    stage = "evaluate"
    template_fields = ("config", "model_id")
    about = task_doc(
        "Judges the candidate, and any canary, against the live model, on rows that neither learned from.",
        green="there is a verdict, for or against. If nothing served would change, nothing follows.",
        skipped="there is no candidate, or this run does not evaluate.",
        deferred="SageMaker or Ray evaluates.",
        red="a model or its evidence cannot be read.",
    )

    def __init__(self, *, model_id: str | int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model_id = model_id

    def _work(self, runner: TaskRunner, run: RunPlan) -> Summary:
        from banditflow.steps import evaluate

        trained = self.pull(
            runner.context, "pick_winner" if runner.experiment.trials else "train", "model_id"
        )
        model_id = runner.store.ledger.id_of(self.model_id, "model_id") or run.form.model_id or trained
        evaluation = evaluate.run(
            runner.store, model_id, runner, span=run.evidence, asked_for=run.chosen_by_hand
        )
        summary = evaluate.summarise(evaluation)
        if evaluation.proposal or run.form.force or self.loop is None:
            return summary
        return self._finish_here(runner, summary, "Nothing served would change, so nothing follows.")
