"""Paths that Airflow may have stored under an earlier release, so that a deferred task outlives an upgrade.

These are stored too, and must not move: `airflow.triggers`, `airflow.links`, `cli.container`, the entry
points in pyproject.toml, the methods that tasks resume at, and the keys of task state and XCom.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_TRIGGERS = {"remote_job": "RemoteJobTrigger", "model_live": "ModelLiveTrigger", "trials": "ResumeTrigger"}


class _Former(ModuleType):
    """Loads on first use, since Airflow imports this package before its own triggers can be."""

    def __getattr__(self, name: str) -> Any:
        if name not in _TRIGGERS.values():
            raise AttributeError(name)
        return getattr(import_module("banditflow.airflow.triggers"), name)


sys.modules.update({(path := f"banditflow.airflow.{name}"): _Former(path) for name in _TRIGGERS})
