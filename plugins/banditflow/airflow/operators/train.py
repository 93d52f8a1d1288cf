"""The task `train`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from banditflow.airflow.form import Form
from banditflow.airflow.operators.base import StepOperator, Summary, Time, checks, listed, task_doc
from banditflow.airflow.run_plan import RunPlan
from banditflow.errors import NoRowsError
from banditflow.steps.options import SCRATCH, TrainOptions, parse_range

if TYPE_CHECKING:
    from banditflow.airflow.task_runner import TaskRunner


class TrainModelOperator(StepOperator):
    """Trains a model on the joined windows; with trials, each candidate in turn.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param start: The first instant to learn from, as a datetime, ISO 8601 or epoch seconds.
    :param end: The first instant left out.
    :param split: The share of rows to train on, in every window. By default, only the gate's are held out.
    :param parent: The number or id of the model to continue. By default, the newest that fits.
    :param from_scratch: Whether to train without a parent.
    :param train_on: Join ids, or places with joined Parquet files, in place of all joined windows.
    :param ignore_checks: With `match_rate`, it trains although no decision got a reward.
    :param deferrable: Whether to give up the worker while SageMaker or Ray trains.
    """

    stage = "train"
    template_fields = (
        "config",
        "start",
        "end",
        "split",
        "parent",
        "from_scratch",
        "train_on",
        "ignore_checks",
    )
    about = task_doc(
        "Trains a candidate model. It changes nothing that is served.",
        green="there is a candidate, new or known. If there was no data, nothing follows.",
        skipped="no decisions were joined, or this run does not train.",
        deferred="SageMaker or Ray trains.",
        red="the reward feed looks dead, or the learner failed.",
    )

    def __init__(
        self,
        *,
        start: Time = None,
        end: Time = None,
        split: float | str | None = None,
        parent: str | int | None = None,
        from_scratch: bool | str = False,
        train_on: Sequence[str] = (),
        ignore_checks: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.start, self.end, self.split = start, end, split
        self.parent, self.from_scratch = parent, from_scratch
        self.train_on, self.ignore_checks = train_on, ignore_checks

    def _work(self, runner: TaskRunner, run: RunPlan) -> Summary:
        own = {name: getattr(self, name) for name in ("split", "parent", "from_scratch")}
        form = Form.filled(own | {"train_on": listed(self.train_on)}) if self.loop is None else run.form
        order = TrainOptions(
            span=parse_range(runner.experiment, self.start, self.end, runner.store.clock())
            if self.start or self.end
            else run.training,
            split=form.split,
            parent=SCRATCH
            if form.from_scratch
            else runner.store.ledger.id_of(form.parent, "parent", [SCRATCH]),
            data=[
                name if name.startswith("join-") else runner.place(name, "train_on") for name in form.train_on
            ],
            ignore_checks=checks(self.ignore_checks or form.ignore_checks),
        )
        try:
            return self._train(runner, order)
        except NoRowsError as nothing:
            return self._finish_here(runner, {"model_id": None, "parent": None, "rows": 0}, str(nothing))

    def _train(self, runner: TaskRunner, order: TrainOptions) -> Summary:
        from banditflow.steps import train

        return train.summarise(train.run(runner.store, order, runner))
