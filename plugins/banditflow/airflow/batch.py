"""Decisions for work with no HTTP, such as a daily e-mail send."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context, RetryPolicy

from banditflow.airflow.base import RETRIES, RETRY_DELAY, RETRY_POLICY, Summary
from banditflow.airflow.task import Config, Task


class BatchDecideOperator(BaseOperator):
    """Chooses an action for each row of `contexts`, writes them to `output_file`, and logs them once.

    By default a batch is one task in one DAG run, so a retry or a clear gives the same decisions.
    """

    template_fields: Sequence[str] = ("config", "contexts", "output_file", "batch")
    ui_color = "#dcecfb"

    def __init__(
        self,
        *,
        config: Config,
        contexts: str,
        output_file: str,
        batch: str | None = None,
        columns: Mapping[str, str] | None = None,
        features: Sequence[str] = (),
        retries: int = RETRIES,
        retry_delay: timedelta | float = RETRY_DELAY,
        retry_policy: RetryPolicy | None = RETRY_POLICY,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            retries=retries,
            retry_delay=retry_delay,
            retry_policy=retry_policy,
            multiple_outputs=multiple_outputs,
            **kwargs,
        )
        self.config = str(config) if isinstance(config, Path) else config
        self.contexts, self.output_file, self.batch = contexts, output_file, batch
        self.columns, self.features = columns, [features] if isinstance(features, str) else features

    def execute(self, context: Context) -> Summary:
        from banditflow.serving.batch import decide_table, parse_batch_columns

        task, instance = Task(self.config, context), context["ti"]
        return decide_table(
            task.store,
            task.store.locate(task.place(self.contexts, "contexts")),
            task.store.locate(task.place(self.output_file, "output_file")),
            name=self.batch or f"{instance.dag_id}/{instance.run_id}/{instance.task_id}/{instance.map_index}",
            columns=parse_batch_columns(self.columns or {}, "columns"),
            features=self.features,
        )
