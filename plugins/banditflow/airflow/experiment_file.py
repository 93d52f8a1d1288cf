"""An experiment's file as a DAG names it, and what the DAG tells the Learning tab about the experiment.

Airflow stores a task's arguments, and makes a new version of the DAG when they change. Each commit may be
checked out in another folder, so a file in a checkout is shown by its path from the DAG file.
"""

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from banditflow.airflow.local_folders import checkouts_around
from banditflow.config.experiment import Config, Experiment, name_in
from banditflow.config.loading import read_yaml
from banditflow.config.section import as_list
from banditflow.errors import ConfigError

CONFIG_PARAM = "banditflow_config"  # the task parameter that holds a DagExperiment
_FREE_TEXT_SECTIONS = ("learner", "trials", "ray")  # the tab needs none, and they may hold any text


class DagExperiment(BaseModel):
    """An experiment as the DAG processor read it. The API server may lack both its file and its variables."""

    name: str = ""
    file: str = ""  # empty for an experiment that was built in Python
    settings: dict[Any, Any] = {}
    fault: str = ""  # why there are no settings


class ExperimentFile:
    """The path of a file, and its experiment as it was when the DAG was parsed."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        settings = read_yaml(path)  # its paths are still relative
        self.experiment = Experiment.parse(settings, path, {"base": self.path.parent})
        shown = str(self.path)
        if checkouts_around(self.path):
            shown = os.path.relpath(self.path, (_importing_folders() or [Path.cwd()])[0])
        self.for_tab = DagExperiment(
            name=self.experiment.name, file=shown, settings=_without_free_text(settings)
        )

    def __str__(self) -> str:
        return self.for_tab.file


TaskConfig = Config | ExperimentFile


def read_while_parsing(config: TaskConfig) -> tuple[TaskConfig, DagExperiment]:
    """Return the `config` that a task keeps, and its experiment. A fault is left for the task to raise."""
    if isinstance(config, ExperimentFile):
        return config, config.for_tab
    if isinstance(config, Experiment):
        settings = config.model_dump(mode="json", exclude_defaults=True)
        return config, DagExperiment(name=config.name, settings=_without_free_text(settings))
    if isinstance(config, str | Path) and "{{" not in str(config) and "{%" not in str(config):
        folders = _importing_folders()
        if folders or Path(config).is_absolute():
            path = folders[0] / config if folders else Path(config)
            try:
                return read_while_parsing(ExperimentFile(path))
            except ConfigError as error:
                return str(config), DagExperiment(name=name_in(path), fault=str(error))
    fault = "This DAG names no fixed experiment file. Use `banditflow report CONFIG`."
    return str(config) if isinstance(config, Path) else config, DagExperiment(fault=fault)


def load_for_task(config: TaskConfig, dag_file: str) -> tuple[Experiment, Path]:
    """Return a running task's experiment, and the folder to which its paths are relative."""
    folder = Path(dag_file).parent
    if isinstance(config, Experiment):
        return config, folder
    path = config.path if isinstance(config, ExperimentFile) else folder / config
    return Experiment.load(path), path.parent


def resolve_from_dag_file(path: str | Path) -> Path:
    """Resolve a path relative to the DAG file, which may run as a script; or else to the working folder."""
    folders = (*_importing_folders(), *_importing_folders(of_script=True), Path.cwd())
    candidates = [folder / path for folder in folders]
    return next(filter(Path.exists, candidates), candidates[0])


def is_importing() -> bool:
    """Return whether a module is being imported, as a DAG file is. A script is not."""
    return bool(_importing_folders())


def _importing_folders(*, of_script: bool = False) -> list[Path]:
    """Return the folders of the modules being imported, outermost first; or that of the running script."""
    modules = (
        frame.f_globals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    )
    return [
        Path(module["__file__"]).resolve().parent
        for module in reversed(list(modules))
        if (module.get("__name__") == "__main__") == of_script and "__file__" in module
    ]


def _without_free_text(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without free text, such as a learner's options or a query. Airflow shows them."""
    kept = {key: value for key, value in settings.items() if key not in _FREE_TEXT_SECTIONS}
    logs = kept.pop("logs", None) or {}
    locations = {
        role: [source for source in as_list(logs[role]) if isinstance(source, str)]
        for role in ("decisions", "rewards")
        if role in logs
    }
    return kept | ({"logs": logs | locations} if logs else {})
