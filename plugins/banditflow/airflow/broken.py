"""The DAG that stands in for a broken file. An import error would switch off every DAG of the folder."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Context, CronDataIntervalTimetable

from banditflow.airflow.operators.base import ExperimentTask, task_doc
from banditflow.config.experiment import name_in, setting_in
from banditflow.errors import ConfigError
from banditflow.storage.digests import digest

log = logging.getLogger(__name__)


class BrokenFileOperator(ExperimentTask):
    about = task_doc(
        "Stands in for the loop while the experiment's file is broken.",
        green="never. Once the file is mended, the loop's tasks come back.",
        red="its log says what to mend. Nothing is joined or learned meanwhile.",
    )

    def __init__(self, *, fault: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fault = fault

    def execute(self, context: Context) -> None:
        raise ConfigError(self.fault)


def broken_dag(path: Path, fault: str, taken: Collection[str], dag_options: dict[str, Any]) -> DAG:
    """It keeps the experiment's name and schedule where they can be read, so that its next run is red."""
    log.error("%s", fault)
    name, schedule = name_in(path), setting_in(path, "schedule", "@hourly")
    own: dict[str, Any] = {
        "dag_id": f"{name}-{digest(path.name)[:6]}" if name in taken else name,
        "description": f"Broken: {fault}"[:1000],
        "doc_md": "The experiment's file is broken:\n\n    " + fault.replace("\n", " "),
        "auto_register": True,
    }
    usual: dict[str, Any] = {
        "schedule": schedule and CronDataIntervalTimetable(schedule, setting_in(path, "timezone", "UTC"))
    }
    with DAG(**usual | dag_options | own) as dag:
        BrokenFileOperator(task_id="read_experiment", config=path, fault=fault)
    return dag
