"""`status` for a folder of experiments: one line for each, worst first."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from banditflow.cli.common import answer, listing, open_store
from banditflow.config.experiment import name_in
from banditflow.config.loading import experiment_files
from banditflow.errors import BanditflowError, ConfigError
from banditflow.formatting import pluralize
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.summary import CONDITIONS, read_summary

MAX_THREADS = 8


@dataclass(frozen=True)
class _Status:
    name: str
    content: dict[str, Any]
    cells: tuple[str, str, str]  # what is live, the lift, and what to know


def show_folder(folder: Path, *, as_json: bool, check: bool) -> None:
    """Print the status of each experiment. One that cannot be read does not hide the others."""
    if not (files := experiment_files(folder)):
        raise ConfigError(f"{folder} holds no .yaml or .yml file.")
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        read = list(pool.map(_read, files))
    by_name: dict[str, _Status] = {}
    for file, status in zip(files, read, strict=True):
        if first := by_name.get(status.name):
            error = f"{file}: name is {status.name!r}, as in {first.content['file']}. Rename one of them."
            by_name[str(file)] = _unreadable(file, error)
        else:
            by_name[status.name] = status
    ranked = sorted(
        by_name.items(), key=lambda pair: (CONDITIONS.index(pair[1].content["condition"]), pair[0])
    )
    rows = [(name, status.content["condition"], *status.cells) for name, status in ranked]
    content = {"experiments": {name: status.content for name, status in ranked}}
    answer(as_json, content, listing(["Experiment", "Condition", "Live", "Lift", "What to know"], rows))
    if faults := sum("error" in status.content for status in by_name.values()):
        raise ConfigError(f"{pluralize(faults, 'experiment')} of {len(files):,} cannot be read.")
    if check and any(status.content["condition"] == "alarm" for status in by_name.values()):
        raise typer.Exit(1)


def _read(file: Path) -> _Status:
    try:
        store = open_store(file)
        summary = read_summary(store, check_condition(store))
        content = summary.as_json() | {"file": str(file)}
    except (BanditflowError, OSError) as error:
        return _unreadable(file, str(error))
    live = summary.state.numbered(summary.serving.live or "uniform")
    return _Status(store.experiment.name, content, (live, summary.lift_in_short, summary.headline))


def _unreadable(file: Path, error: str) -> _Status:
    content = {"experiment": name_in(file), "condition": "unknown", "error": error, "file": str(file)}
    return _Status(content["experiment"], content, ("", "", error))
