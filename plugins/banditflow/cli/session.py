"""A command finds the clouds by itself, and needs Airflow only for a database."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from banditflow.errors import BanditflowError, DataError, explain_missing_dependency
from banditflow.storage.session import Session
from banditflow.storage.warehouse import Warehouse


class _ForCommands(Warehouse):
    """A task lets a driver's error through, so that it is retried."""

    def dump(self, sql: str, parameters: Mapping[str, Any], target: Path) -> int:
        try:
            return super().dump(sql, parameters, target)
        except BanditflowError:
            raise
        except Exception as error:
            raise DataError(f"The query on {self.connection} failed: {error}") from error


class CommandSession(Session):
    def warehouse(self, connection: str) -> Warehouse:
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "CRITICAL"  # its hooks would write into the answer
        with explain_missing_dependency():
            from banditflow.airflow.connections import open_warehouse

            warehouse = open_warehouse(connection)
        root.handlers = handlers  # which Airflow replaces as it is imported
        root.setLevel(level)
        return _ForCommands(connection, warehouse.hook)
