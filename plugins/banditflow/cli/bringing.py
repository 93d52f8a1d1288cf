"""Commands that bring data in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from banditflow.cli.common import Commands, ConfigPath, Json, answer, open_store
from banditflow.errors import ConfigError
from banditflow.settings import parse_columns, parse_location
from banditflow.times import show_time

if TYPE_CHECKING:
    from banditflow.importers.history import Report
    from banditflow.store.location import Location
    from banditflow.store.store import Store

Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=NAME",
        help="Your column for a field, such as reward=click or reward=-cost.",
    ),
]
Features = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,...", help="The columns to learn from; * is a wildcard. By default, the rest."
    ),
]


def import_(
    config: ConfigPath,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, folders or manifests, on disk or in S3.")
    ],
    columns: Columns = None,
    features: Features = None,
    without_probabilities: Annotated[
        bool,
        typer.Option(
            "--without-probabilities", help="Train on rows that have none. They are never evidence."
        ),
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Take out earlier imports, given by id.")] = False,
    as_json: Json = False,
    probability: Annotated[
        str | None,
        typer.Option(
            metavar="P", help="For an A/B test that logged none: each arm's share, like 0.5 or 1/3."
        ),
    ] = None,
) -> None:
    """Bring in joined history (CSV, Parquet, JSON lines, DSJSON, VW), or a SageMaker RL model.tar.gz."""
    from banditflow.importers import history, legacy_models, manifests

    store = open_store(config)
    if remove:
        gone = [history.remove(store, import_id).id for import_id in files]
        answer(as_json, {"removed": gone}, f"Later models are built without {', '.join(gone)}.")
        return
    options = history.Options(_columns(columns), _names(features), without_probabilities, _share(probability))
    found = [file for name in files for file in manifests.files_of(_place(store, name, "FILE"), store.locate)]
    # Every file is read before any counts, so that a fault in one leaves nothing half done.
    prepared = [history.prepare(store, file, options) for file in found if not legacy_models.is_archive(file)]
    models = [
        legacy_models.adopt(store, file, legacy_models.learned_until(file.path, store.clock()))
        for file in filter(legacy_models.is_archive, found)
    ]
    reports = [(each.report, history.record(store, each)) for each in prepared]
    answer(
        as_json,
        _totals(reports, history.FATES) | {"model_ids": [model.id for model in models]},
        *(line for report, added in reports for line in _told(store, report, added)),
        *(
            f"{model.id} is recorded, and may have learned any decision before "
            f"{show_time(model.learned_until)} UTC. `banditflow deploy --model {model.id}` serves it."
            for model in models
        ),
    )


def migrate(
    old_config: Annotated[Path, typer.Argument(metavar="OLD_CONFIG", help="The orchestrator's config.yaml.")],
    experiment_id: Annotated[
        str, typer.Argument(metavar="EXPERIMENT_ID", help="As given to ExperimentManager.")
    ],
    output: Annotated[
        Path | None, typer.Option(help="The file to write. By default, EXPERIMENT_ID.yaml.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(help="The new store. By default, a folder beside that file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Take over an experiment of the SageMaker RL orchestrator, with its hosted model."""
    import boto3

    from banditflow.importers import migration

    target = output or Path(f"{experiment_id}.yaml")
    store_at = parse_location(store, Path.cwd(), "--store") if store else f"./{experiment_id}-store"
    done = migration.migrate(old_config, experiment_id, target, store_at, boto3.Session())
    answer(
        as_json,
        done,
        f"{done['hosted_model_id']} is now {done['model_id']} of {target}, "
        f"which serves {done['live_model_id']}.",
        *done["notes"],
        "\nWhat will differ:",
        *(f"- {difference}" for difference in done["differences"]),
    )


def decide(
    config: ConfigPath,
    contexts: Annotated[str, typer.Argument(metavar="CONTEXTS", help="CSV, Parquet or JSON lines.")],
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A .csv, .parquet or .jsonl file to write.")
    ],
    batch: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as the date. Without it, equal contexts are one batch."),
    ] = None,
    columns: Columns = None,
    features: Features = None,
    as_json: Json = False,
) -> None:
    """Choose an action for each row of a table, and log the decisions. A rerun logs nothing twice."""
    from banditflow.serving.batch import decide_table, parse_batch_columns

    store = open_store(config)
    source, target = _place(store, contexts, "CONTEXTS"), _place(store, output, "OUTPUT")
    named = _columns(columns, parse_batch_columns)
    done = decide_table(store, source, target, name=batch, columns=named, features=_names(features))
    again = f" They were made at {done['decided_at']}; for new ones, give a new --batch." * done["repeated"]
    answer(
        as_json,
        done,
        f"{done['rows']:,} decisions are logged, and written to {done['output']}.{again}",
        *done["notes"],
        *_about_unused(done["unused_columns"]),
    )


def _place(store: "Store", location: str, name: str) -> "Location":
    return store.locate(parse_location(location, Path.cwd(), name))


def _columns(
    given: list[str] | None, parse: Callable[[Mapping[str, str], str], dict[str, str]] = parse_columns
) -> dict[str, str]:
    if lone := next((pair for pair in given or () if "=" not in pair), None):
        raise ConfigError(f"--column is {lone!r}: write FIELD=NAME, such as reward=click.")
    pairs = (pair.split("=", 1) for pair in given or ())
    return parse({field.strip(): name.strip() for field, name in pairs}, "--column")


def _share(given: str | None) -> float | None:
    if given is None:
        return None
    part, _, whole = given.partition("/")
    try:
        return float(part) / float(whole or 1)
    except (ValueError, ZeroDivisionError):
        raise ConfigError(f"--probability is {given!r}: give one number, such as 0.5 or 1/3.") from None


def _about_unused(columns: Sequence[str]) -> list[str]:
    from banditflow.store.tables.survey import some_of

    return [f"Columns that were not used: {some_of(columns)}."] if columns else []


def _names(given: list[str] | None) -> list[str]:
    return [name.strip() for names in given or () for name in names.split(",") if name.strip()]


def _totals(reports: list[tuple["Report", bool]], fates: tuple[str, ...]) -> dict[str, Any]:
    """`rows` and `reward_sum` are what this command added."""
    new = [report for report, added in reports if added]
    counts = {fate: sum(report.counts[fate] for report, _ in reports) for fate in fates}
    rows = sum(report.rows for report in new)
    return {
        "rows": rows,
        "reward_sum": sum(report.reward_sum for report in new),
        "counts": counts | {"used": rows, "already_imported": counts["used"] - rows},
        "files": [report.model_dump() | {"added": added} for report, added in reports],
    }


def _told(store: "Store", report: "Report", added: bool) -> Iterator[str]:
    from banditflow.importers.history import REJECTED_FILE, describe

    if added:
        total = f"{report.reward_sum:,.10g}"
        yield f"{report.file}: {report.rows:,} rows, reward sum {total}, as {report.import_id}."
    else:
        yield f"{report.file} adds nothing: its rows are there already, as {report.import_id}."
    yield from (f"  Left out: {describe(rejection)}." for rejection in report.rejected[:10])
    # The stored list is that of the first file with these rows.
    stored = store.outputs.get(report.import_id)
    if report.rejected and stored.result["rejected"] == report.model_dump(mode="json")["rejected"]:
        yield f"  Each is listed in {store.root / stored.path(REJECTED_FILE)}."
    yield from (
        f"  {note}" for note in (*(report.notes if added else ()), *_about_unused(report.unused_columns))
    )


COMMANDS: Commands = [import_, migrate, decide]
