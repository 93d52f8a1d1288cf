"""Decisions for work with no HTTP, such as a daily e-mail send."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.operators.base import ExperimentTask, Summary, task_doc
from banditflow.airflow.task_try import TaskTry
from banditflow.config.logs import Query, SqlTable
from banditflow.config.section import parse_location
from banditflow.errors import ConfigError, DataError
from banditflow.times import utc

if TYPE_CHECKING:
    from banditflow.batch.decide import BatchOptions
    from banditflow.storage.location import Location


class BatchTask(ExperimentTask):
    """A task that takes the arguments of BatchDecideOperator."""

    template_fields = ("config", "contexts", "output_file", "batch", "output_table")
    template_ext = (".sql",)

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

    def options(self, task: TaskTry) -> "BatchOptions":
        """Return this task's arguments, checked."""
        from banditflow.batch.decide import BatchOptions, parse_batch_columns

        instance, output = task.instance, None
        if self.output_file:
            output = parse_location(self.output_file, task.folder, "output_file")
            if "://" not in output:
                task.require_outside_checkout("output_file", output)
        return BatchOptions(
            output=task.store.locate(output) if output else None,
            output_table=SqlTable.parse(self.output_table, "output_table") if self.output_table else None,
            name=self.batch or f"{instance.dag_id}/{instance.run_id}/{instance.task_id}/{instance.map_index}",
            columns=parse_batch_columns(self.columns or {}, "columns"),
            features=self.features,
            slots=self.slots,
        )

    @contextmanager
    def opened_contexts(self, task: TaskTry, *, is_decided: bool) -> Iterator["Location | None"]:
        """Yield the contexts' file. A decided batch repeats no query, since its rows may differ by now."""
        from banditflow.batch.rows import BadRowError

        store = task.store
        if not isinstance(self.contexts, Mapping):
            yield store.locate(parse_location(self.contexts, task.folder, "contexts"))
            return
        query = Query.parse(self.contexts, "contexts", {"base": task.folder})
        if is_decided:
            yield None
            return
        bounds, sql, warehouse = {}, query.text(), store.session.warehouse(query.connection)
        for bound in ("start", "end"):
            moment = task.context.get(f"data_interval_{bound}")
            bounds[bound] = utc(moment if isinstance(moment, datetime) else store.clock())
        if warehouse.parameters(sql) >= bounds.keys() and bounds["start"] == bounds["end"]:
            raise ConfigError(
                "contexts: :start and :end are one instant in this run, so no row lies between them. "
                "Give the DAG a CronDataIntervalTimetable, or use :end alone."
            )
        with TemporaryDirectory(prefix="banditflow-") as folder:
            file = Path(folder, "the query's result.parquet")
            if not warehouse.dump(sql, bounds, file):
                raise AirflowSkipException("The query has no rows, so there is nothing to decide.")
            try:
                yield store.locate(str(file))
            except BadRowError as error:
                raise DataError(
                    f"The query's row {error.line}: {error.problem}. Nothing was decided."
                ) from None


class BatchDecideOperator(BatchTask):
    """Chooses an action for each row of a table, writes them to a file or a database, and logs them once.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param contexts: A table's file or folder, relative to the experiment's file; or `{connection, sql}`.
    :param output_file: The .csv, .parquet or .jsonl file to write.
    :param output_table: `{connection, table}`, to which the decisions are added. It is created if need be.
    :param batch: Its name. By default the task's and run's, so a retry or a clear gives the same decisions.
    :param columns: Your column for a field, such as `{"unit_id": "customer"}`.
    :param features: The columns to decide on; `*` is a wildcard. By default, the rest.
    :param slots: How many actions to choose for each row. The file then has a row for each place.
    """

    reads, writes = ("serving",), "decisions"
    default_doc = task_doc(
        "Chooses an action for each row of a table, and logs each decision once.",
        green="the decisions are logged and written.",
        skipped="its query has no rows.",
        red="a row or a file cannot be used. The log names it.",
    )

    def execute(self, context: Context) -> Summary:
        from banditflow.batch.decide import batch_id_of, decide_table
        from banditflow.batch.stored_batch import StoredBatch

        task = TaskTry(self.config, context)
        options = self.options(task)
        stored = task.store.outputs.find(batch_id_of(options.name))
        was_logged = stored and StoredBatch(task.store, stored).is_logged
        with self.opened_contexts(task, is_decided=bool(stored)) as contexts:
            report = decide_table(task.store, contexts, **vars(options))
        if not was_logged:
            self.report_change(context, report)
        return report
