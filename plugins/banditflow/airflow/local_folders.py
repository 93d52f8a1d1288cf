"""Refuse folders that would not last: those in the DAGs' checkout, and those on one worker's own disk."""

import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from airflow.sdk import conf

from banditflow.config.experiment import Experiment
from banditflow.config.loading import COMMIT_FOLDER
from banditflow.errors import ConfigError
from banditflow.schema import Role

if TYPE_CHECKING:
    from banditflow.store.store import Store

# Such a container may be told that the executor is the local one, as the official Helm chart does.
_EXECUTOR_CONTAINERS = ("AIRFLOW_IS_K8S_EXECUTOR_POD", "AIRFLOW_IS_EXECUTOR_CONTAINER")
_USE_SHARED = "Give a bucket, such as s3://bucket/prefix, or a folder on a volume that all workers mount."


def local_folders(experiment: Experiment) -> list[tuple[str, Path]]:
    """Return the folders of the store and the logs, each with its setting. Buckets are left out."""
    locations = [("store", experiment.store)]
    for role in get_args(Role):
        locations += ((f"logs.{role}", location) for location in experiment.logs.locations(role))
    return [(setting, Path(location)) for setting, location in locations if "://" not in location]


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


def require_outside_checkout(setting: str, path: Path, dag_file: str, bundle: Any = None) -> None:
    """Raise ConfigError if a path lies in the same checkout as the DAG file."""
    checkouts = checkouts_around(Path(dag_file))
    if bundle and bundle.supports_versioning:
        checkouts.append(Path(bundle.path).resolve())
    if any(map(path.is_relative_to, checkouts)):
        raise ConfigError(
            f"{setting} is {path}, inside the DAG bundle's checkout. Each commit gets a new checkout, "
            f"and old ones are deleted, so what is written there would be lost. {_USE_SHARED}"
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
    for setting, path in local_folders(store.experiment):
        if any(map(os.path.ismount, (path, *path.parents[:-1]))):
            continue
        if setting == "store" and not accepted_at(store):
            advice = "run `banditflow accept-store` on the experiment there"
        elif not (path.exists() or path.is_relative_to(store.experiment.store)):
            advice = "create the folder there"
        else:
            continue
        raise ConfigError(
            f"{setting} is {path}, on this worker's own disk. Under {executor}, the next task may run "
            f"elsewhere and find it empty. {_USE_SHARED} If all tasks run on one machine that keeps its "
            f"disk, {advice}."
        )
    known.require_same_id()
