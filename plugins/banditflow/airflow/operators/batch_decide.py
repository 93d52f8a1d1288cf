"""Decisions for work with no HTTP, such as a daily e-mail send."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.operators.base import STEP_COLOR, ExperimentTask, Summary, task_doc
from banditflow.airflow.task_try import TaskTry
from banditflow.config.logs import Query, SqlTable
from banditflow.config.section import parse_location
from banditflow.errors import ConfigError, DataError
from banditflow.times import utc


class BatchDecideOperator(ExperimentTask):
    """Chooses an action for each row of a table, writes them to a file or a database, and logs them once.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param contexts: A CSV, Parquet or JSON-lines file, relative to the experiment's; or `{connection, sql}`.
    :param output_file: The .csv, .parquet or .jsonl file to write.
    :param output_table: `{connection, table}`, to which the decisions are added. It is created if need be.
    :param batch: Its name. By default the task's and run's, so a retry or a clear gives the same decisions.
    :param columns: Your column for a field, such as `{"unit_id": "customer"}`.
    :param features: The columns to decide on; `*` is a wildcard. By default, the rest.
    :param slots: How many actions to choose for each row. The file then has a row for each place.
    """

    template_fields = ("config", "contexts", "output_file", "batch", "output_table")
    ui_color = STEP_COLOR
    about = task_doc(
        "Chooses an action for each row of a table, and logs each decision once.",
        green="the decisions are logged and written.",
        skipped="its query has no rows.",
        red="a row or a file cannot be used. The log names it.",
    )

    def __init__(
        self,
        *,
        contexts: str | Mapping[str, str],
        output_file: str | None = None,
        output_table: Mapping[str, str] | None = None,
        batch: str | None = None,
        columns: Mapping[str, str] | None = None,
        features: Sequence[str] = (),
        slots: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not (output_file or output_table):
            raise ConfigError(f"{self.task_id} has nowhere to write: give output_file or output_table.")
        self.contexts, self.output_file, self.output_table = contexts, output_file, output_table
        self.batch, self.columns, self.slots = batch, columns, slots
        self.features = [features] if isinstance(features, str) else features

    def execute(self, context: Context) -> Summary:
        from banditflow.batch.decide import BadRowError, decide_table, is_decided, parse_batch_columns

        task, instance = TaskTry(self.config, context), context["ti"]
        name = self.batch or f"{instance.dag_id}/{instance.run_id}/{instance.task_id}/{instance.map_index}"
        store = task.store
        output = self.output_file and parse_location(self.output_file, task.folder, "output_file")
        decide = partial(
            decide_table,
            store,
            output=store.locate(output) if output else None,
            name=name,
            columns=parse_batch_columns(self.columns or {}, "columns"),
            features=self.features,
            slots=self.slots,
            output_table=SqlTable.parse(self.output_table, "output_table") if self.output_table else None,
        )
        if not isinstance(self.contexts, Mapping):
            return decide(store.locate(parse_location(self.contexts, task.folder, "contexts")))
        query = Query.parse(self.contexts, "contexts")
        if is_decided(store, name):  # reuse its decisions, since the query may return other rows by now
            return decide(None)
        bounds = {}
        for bound in ("start", "end"):
            moment = context.get(f"data_interval_{bound}")
            bounds[bound] = utc(moment if isinstance(moment, datetime) else store.clock())
        uses_both = all(re.search(rf"(?<!:):{bound}\b", query.sql) for bound in bounds)  # `::` is a cast
        if uses_both and bounds["start"] == bounds["end"]:
            raise ConfigError(
                "contexts: :start and :end are one instant in this run, so no row lies between them. "
                "Give the DAG a CronDataIntervalTimetable, or use :end alone."
            )
        with TemporaryDirectory(prefix="banditflow-") as folder:
            file = Path(folder, "contexts.jsonl")
            if not store.session.warehouse(query.connection).dump(query.sql, bounds, file):
                raise AirflowSkipException("The query has no rows, so there is nothing to decide.")
            try:
                return decide(store.locate(str(file)))
            except BadRowError as error:
                raise DataError(
                    f"The query's row {error.line}: {error.problem}. Nothing was decided."
                ) from None
