"""Keep nothing on a worker: refuse places that go with a task, and remember a store in Variables."""

import os
import re
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Variable, conf
from pydantic import BaseModel, ValidationError

from banditflow.config.experiment import Experiment
from banditflow.config.loading import COMMIT_FOLDER
from banditflow.errors import ConfigError
from banditflow.storage.digests import digest

if TYPE_CHECKING:
    from banditflow.store.store import Store

# Such a container may be told that the executor is the local one, as the official Helm chart does.
_EXECUTOR_CONTAINERS = ("AIRFLOW_IS_K8S_EXECUTOR_POD", "AIRFLOW_IS_EXECUTOR_CONTAINER")
_LASTING_PLACES = "Give a bucket, such as s3://bucket/prefix, or a folder on a volume that all workers mount."


class _Entry(BaseModel):
    value: str
    accepted_at: int  # the store's, when this was written


class VariableMemory:
    """What tasks remember of a store. A worker's home may last for one task only."""

    holder = "Airflow"

    def __init__(self, store: "Store", *, read_only: bool = False) -> None:
        self._store, self._read_only = store, read_only
        self._prefix = f"banditflow.{store.experiment.name}.{digest(store.experiment.store)[:8]}."

    def read(self, key: str) -> str | None:
        """Return a value, unless someone has accepted the store since. Alerts must not need the store."""
        if text := Variable.get(self._prefix + key, None):
            with suppress(ValidationError):  # someone has overwritten it
                entry = _Entry.model_validate_json(text)
                return entry.value if key == "alerts" or entry.accepted_at >= self._accepted_at else None
        return None

    def write(self, key: str, value: str) -> None:
        """Keep a value for later tasks."""
        if not self._read_only:
            entry = _Entry(value=value, accepted_at=0 if key == "alerts" else self._accepted_at)
            about = f"What banditflow knows of {self._store.root}, to notice if that store is lost."
            Variable.set(self._prefix + key, entry.model_dump_json(), about)

    @cached_property
    def _accepted_at(self) -> int:
        from banditflow.store.machine import accepted_at

        return accepted_at(self._store)


def local_places(experiment: Experiment) -> list[tuple[str, Path]]:
    """Return the store and the logs that lie in a folder, each with its setting."""
    logs = [
        (f"logs.{role}", place)
        for role in ("decisions", "rewards")
        for place in getattr(experiment.logs, role)
    ]
    places = [("store", experiment.store), *logs]
    return [
        (setting, Path(place)) for setting, place in places if isinstance(place, str) and "://" not in place
    ]


def checkouts_around(file: Path) -> list[Path]:
    """Return the folders above a file that hold a copy of the DAGs, which the next commit replaces."""
    default_root = Path(tempfile.gettempdir(), "airflow", "dag_bundles")
    bundles = Path(
        conf.get("dag_processor", "dag_bundle_storage_path", fallback="") or default_root
    ).resolve()
    folders = file.resolve().parents
    return [
        folder for folder in folders if folder.parent == bundles or re.fullmatch(COMMIT_FOLDER, folder.name)
    ]


def require_outside_checkout(setting: str, place: Path, dag_file: str, bundle: Any = None) -> None:
    """Raise ConfigError if a place lies in the same checkout as the DAG file."""
    checkouts = checkouts_around(Path(dag_file))
    if bundle and bundle.supports_versioning:
        checkouts.append(Path(bundle.path).resolve())
    if any(map(place.is_relative_to, checkouts)):
        raise ConfigError(
            f"{setting} is {place}, inside the DAG bundle's checkout. Each commit gets a new checkout, "
            f"and old ones are deleted, so what is written there would be lost. {_LASTING_PLACES}"
        )


def remote_executor(task: Any) -> str | None:
    """Return the name of the task's executor, unless that runs all tasks on one machine."""
    if any(map(os.environ.get, _EXECUTOR_CONTAINERS)):
        return "an executor that gives each task a container"
    # As in "LocalExecutor,alias:package.Class;team=CeleryExecutor". The first is the default.
    executors = [entry.rpartition("=")[2].strip() for entry in re.split("[,;]", conf.get("core", "executor"))]
    named = (entry for entry in executors if task.executor in (*entry.split(":"), entry.rpartition(".")[2]))
    name = next(named, task.executor or executors[0])
    return None if name.endswith("LocalExecutor") else str(name)


def require_shared_folders(store: "Store", executor: str, *, once: bool) -> None:
    """Raise for a folder on a worker's own disk; with `once`, only if no earlier task has used the store.

    A mount may still last for one pod only. So the first task notes the store's id, which later ones compare.
    """
    from banditflow.store.machine import KnownStore, accepted_at

    known = KnownStore(store)
    if once and known.has_id():
        return
    for setting, place in local_places(store.experiment):
        if any(os.path.ismount(folder) for folder in (place, *place.parents[:-1])):
            continue
        if setting == "store" and not accepted_at(store):
            remedy = "run `banditflow accept-store` on the experiment there"
        elif not (place.exists() or place.is_relative_to(store.experiment.store)):
            remedy = "create the folder there"
        else:
            continue
        raise ConfigError(
            f"{setting} is {place}, on this worker's own disk. Under {executor}, the next task may run "
            f"elsewhere and find it empty. {_LASTING_PLACES} If all tasks run on one machine that keeps its "
            f"disk, {remedy}."
        )
    known.require_same_id()
