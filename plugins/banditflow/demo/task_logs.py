"""Task logs from this machine's files alone, for `[logging] logging_config_class`.

Airflow also asks a log server about a running task, and opens the log with a complaint if there is none.
"""

from typing import Any

from airflow.config_templates.airflow_local_settings import DEFAULT_LOGGING_CONFIG
from airflow.utils.log.file_task_handler import FileTaskHandler


class LocalLogs(FileTaskHandler):
    """A log handler that never asks a log server."""

    def _read_from_logs_server(self, *_: Any, **__: Any) -> Any:
        return [], []


_HANDLERS = DEFAULT_LOGGING_CONFIG["handlers"]
CONFIG = DEFAULT_LOGGING_CONFIG | {
    "handlers": _HANDLERS | {"task": _HANDLERS["task"] | {"class": f"{__name__}.LocalLogs"}}
}
