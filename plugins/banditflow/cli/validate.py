"""The command that checks experiments' files without their stores, as a CI job would."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from banditflow.cli.common import Json, print_result
from banditflow.config.experiment import Experiment, trial_configs
from banditflow.config.loading import experiment_files, require_unique
from banditflow.config.logs import Query, log_sql
from banditflow.errors import BanditflowError, ConfigError
from banditflow.formatting import pluralize
from banditflow.storage.session import Session


def validate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Experiments' YAML files, or folders of them.")
    ],
    as_json: Json = False,
) -> None:
    """Check files, their learners and their local catalogues. It reads no store, and needs no credentials."""
    valid: dict[Path, Experiment] = {}
    faults: dict[Path, str] = {}
    files: list[Path] = []
    for path in paths:
        try:
            files += experiment_files(path) if path.is_dir() else [path]
        except ConfigError as error:
            faults[path] = str(error)
    for path in {file.absolute(): file for file in files}.values():  # each once
        try:
            experiment = Experiment.load(path)
            _require_distinct(path, experiment, valid)
            _require_usable(path, experiment)
            valid[path] = experiment
        except BanditflowError as error:
            faults[path] = str(error)
    content = {
        "experiments": [experiment.name for experiment in valid.values()],
        "errors": [{"file": str(path), "error": fault} for path, fault in faults.items()],
    }
    lines = [f"ok     {path}: {experiment.name}" for path, experiment in valid.items()]
    print_result(as_json, content, *lines, *(f"FAULT  {fault}" for fault in faults.values()))
    if faults:
        raise ConfigError(f"{pluralize(len(faults), 'file')} of {len(valid) + len(faults):,} cannot be used.")


def content_checks(
    experiment: Experiment, session: Session | None
) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield the checks of the learners, the catalogue and SQL files. A bucket is read only with a session."""
    yield "learner", partial(_check_learners, experiment)
    if experiment.catalogue and (session or "://" not in experiment.catalogue.file):
        yield "catalogue", partial(_check_catalogue, experiment, session)
    for query in (*experiment.logs.queries("decisions"), *experiment.logs.queries("rewards")):
        if query.file:
            yield "query", partial(_check_query, query)


def _require_distinct(path: Path, experiment: Experiment, others: dict[Path, Experiment]) -> None:
    """Refuse a repeated name or store. Another folder may be another Airflow's, and may repeat a name."""
    names = {other.name: file for file, other in others.items() if file.parent.samefile(path.parent)}
    require_unique(path, "name", experiment.name, names)
    stores = {other.store: file for file, other in others.items() if other.name != experiment.name}
    require_unique(path, "store", experiment.store, stores)


def _require_usable(path: Path, experiment: Experiment) -> None:
    from banditflow.store.store import require_reachable

    try:
        require_reachable(experiment)
        for _, check in content_checks(experiment, session=None):
            check()
    except (BanditflowError, OSError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _check_query(query: Query) -> str:
    log_sql(query)
    return f"{query.file} is bounded by time."


def _check_learners(experiment: Experiment) -> str:
    from banditflow.learners.loading import learner_class

    learners = [experiment.learner, *(candidate.learner for candidate in trial_configs(experiment))]
    names = dict.fromkeys(learner_class(learner).__name__ for learner in learners)
    return f"{', '.join(names)} can be imported."


def _check_catalogue(experiment: Experiment, session: Session | None) -> str:
    from banditflow.storage.location import Location
    from banditflow.tables.items import read_items

    assert experiment.catalogue
    file = Location.of(experiment.catalogue.file, session)
    if [entry.location.path for entry in file.entries()] != [file.path]:
        raise ConfigError(f"The catalogue {file} is no file. Put one table of items there.")
    items = read_items(file, experiment.features, experiment.catalogue)
    eligible = f", and {items.eligible_count:,} of them meet `where`" if experiment.catalogue.where else ""
    return f"It has {pluralize(len(items), 'item')}{eligible}."
