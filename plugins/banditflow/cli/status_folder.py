"""`status` for a folder of experiments: one line for each, worst first."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from banditflow.cli.common import open_store, print_result, table
from banditflow.config.experiment import name_in
from banditflow.config.loading import experiment_files, require_unique
from banditflow.errors import BanditflowError, ConfigError
from banditflow.formatting import pluralize
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.summary import ExperimentSummary, read_summary
from banditflow.report.entries import READER_THREADS, ListEntry


def show_folder(folder: Path, *, as_json: bool, check: bool) -> None:
    """Print the status of each experiment. One that cannot be read does not hide the others."""
    files = experiment_files(folder)
    files_by_name: dict[str, Path] = {}
    entries: list[ListEntry] = []
    statuses: dict[str, dict[str, Any]] = {}
    with ThreadPoolExecutor(READER_THREADS) as pool:
        for file, (entry, status) in zip(files, pool.map(_read, files), strict=True):
            try:
                require_unique(file, "name", entry.name, files_by_name)
                files_by_name[entry.name] = file
            except ConfigError as error:
                entry, status = _broken(file, str(error))
                entry = replace(entry, name=str(file))
            entries.append(entry)
            statuses[entry.name] = status | {"file": str(file)}
    entries.sort(key=lambda entry: entry.rank)
    rows = [
        (entry.name, entry.label, entry.live, entry.lift, f"{entry.sentence} {entry.error}".strip())
        for entry in entries
    ]
    content = {"experiments": {entry.name: statuses[entry.name] for entry in entries}}
    print_result(as_json, content, table(["Experiment", "Condition", "Live", "Lift", "What to know"], rows))
    if faults := sum("error" in status for status in statuses.values()):
        raise ConfigError(f"{pluralize(faults, 'experiment')} of {len(files):,} cannot be read.")
    if check and any(entry.condition == "alarm" for entry in entries):
        raise typer.Exit(1)


def _read(file: Path) -> tuple[ListEntry, dict[str, Any]]:
    """Return an experiment's line and its JSON."""
    try:
        condition = check_condition(store := open_store(file))
    except (BanditflowError, OSError) as error:
        return _broken(file, str(error))
    try:
        summary = read_summary(store, condition)
    except Exception as error:  # noqa: BLE001 - each cloud's library has its own, and the condition is an alarm
        status = {"experiment": store.experiment.name, **condition.summary(), "error": str(error)}
        return ListEntry.of(ExperimentSummary(store, condition)), status
    return ListEntry.of(summary), summary.as_json()


def _broken(file: Path, error: str) -> tuple[ListEntry, dict[str, Any]]:
    entry = ListEntry.of_broken_file(name_in(file), error)
    return entry, {"experiment": entry.name, "condition": entry.condition, "error": error}
