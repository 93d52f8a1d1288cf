"""Commands that bring data or models in, or take them out."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from banditflow.cli.common import (
    Columns,
    ConfigPath,
    FeatureNames,
    Json,
    describe_unused_columns,
    locate_argument,
    model_option,
    open_store,
    parse_column_flags,
    print_result,
    split_names,
)
from banditflow.config.section import parse_location
from banditflow.errors import ConfigError
from banditflow.formatting import pluralize
from banditflow.times import show_time

if TYPE_CHECKING:
    from banditflow.importers.history import ImportReport
    from banditflow.store.store import Store


def import_(
    config: ConfigPath,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Files, folders or manifests, on disk or in a bucket."),
    ],
    columns: Columns = None,
    features: FeatureNames = None,
    without_probabilities: Annotated[
        bool,
        typer.Option("--without-probabilities", help="Keep rows that lack a probability, for training only."),
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the imports with these ids.")] = False,
    probability: Annotated[
        str | None,
        typer.Option(
            metavar="P",
            help="If none is logged: each arm's share in the A/B test, like 0.5, 1/3 or a=0.94,b=0.06.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Import decisions with rewards (CSV, Parquet, JSON lines, DSJSON, VW), or a SageMaker RL model."""
    from banditflow.importers import history
    from banditflow.importers.reading import LINE_STATUSES, ImportOptions
    from banditflow.importers.sagemaker import manifests
    from banditflow.importers.sagemaker import models as legacy_models
    from banditflow.importers.shares import parse_probability

    store = open_store(config)
    if remove:
        removed = [history.remove(store, import_id).id for import_id in files]
        print_result(as_json, {"removed": removed}, f"Later models are built without {', '.join(removed)}.")
        return
    shares = None if probability is None else parse_probability(probability)
    options = ImportOptions(parse_column_flags(columns), split_names(features), without_probabilities, shares)
    tables = [
        table
        for name in files
        for table in manifests.tables_of(locate_argument(store, name, "FILE"), store.locate)
    ]
    archives = [table.location for table in tables if legacy_models.is_archive(table.files[0].location)]
    # Every file is read before any is recorded, so that a fault in one leaves nothing half done.
    prepared = [
        file
        for table in tables
        if table.location not in archives
        for file in history.prepare(store, table, options)
    ]
    models = [
        legacy_models.adopt(store, file, legacy_models.learned_until(file.path, store.clock()))
        for file in archives
    ]
    reports = [(prepared_file.report, history.record(store, prepared_file)) for prepared_file in prepared]
    unshown = Counter(note for report, _ in reports for note in _notes(report))  # many files may share a note
    print_result(
        as_json,
        _totals(reports, LINE_STATUSES) | {"model_ids": [model.id for model in models]},
        *(line for report, added in reports for line in _describe_import(store, report, added, unshown)),
        *(
            f"{model.id} is recorded, and may have learned any decision before "
            f"{show_time(model.learned_until)}. `banditflow deploy --model {model.id}` serves it."
            for model in models
        ),
    )


def migrate(
    old_config: Annotated[Path, typer.Argument(metavar="OLD_CONFIG", help="The orchestrator's config.yaml.")],
    experiment_id: Annotated[
        str, typer.Argument(metavar="EXPERIMENT_ID", help="The id that ExperimentManager was given.")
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

    from banditflow.importers.sagemaker import migration

    target = output or Path(f"{experiment_id}.yaml")
    store_location = parse_location(store, Path.cwd(), "--store") if store else f"./{experiment_id}-store"
    result = migration.migrate(old_config, experiment_id, target, store_location, boto3.Session())
    print_result(
        as_json,
        result,
        f"{result['hosted_model_id']} is now {result['model_id']} of {target}, "
        f"which serves {result['live_model_id']}.",
        *result["notes"],
        "\nWhat will differ:",
        *(f"- {difference}" for difference in result["differences"]),
    )


def export(
    config: ConfigPath,
    model: Annotated[str | None, model_option("The model to export; by default, the live one.")] = None,
    output: Annotated[
        str | None,
        typer.Option(help="The archive to write, on disk or in a bucket. By default, ./ID.tar.gz."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a standalone archive, with its learner's own files."""
    from banditflow.serving.export import export as write

    store = open_store(config)
    serving = store.ledger.state().serving
    if not model and serving.live not in serving.models:
        raise ConfigError(
            f"{store.experiment.name} serves {serving}, which is no model. Name one with --model."
        )
    record = store.ledger.model(model or serving.live or "", "--model")
    target = locate_argument(store, output or f"{record.id}.tar.gz", "--output")
    files = write(store, record, target)
    content = {"model_id": record.id, "archive": str(target), "files": files}
    print_result(as_json, content, f"Wrote {record.id} to {target}: {', '.join(files)}.")


def estimate(
    file: Annotated[
        Path,
        typer.Argument(help="CSV: action (from 1), action_prob, reward, target_prob_N, predicted_reward_N."),
    ],
    as_json: Json = False,
) -> None:
    """Estimate a policy's reward off-policy, from a CSV file of logged decisions."""
    from banditflow.evaluation import estimators
    from banditflow.importers.estimates import read_logged

    logged, target = read_logged(file)
    estimates = estimators.estimate(logged, target)
    shown = estimates["dr"]  # the gate's estimator; the JSON has all five
    sentence = (
        f"The policy would earn {shown.text(digits=4)} a decision, by the doubly robust estimate from "
        f"{len(logged):,} rows."
    )
    print_result(as_json, {**estimates, "rows": len(logged)}, sentence)


def _totals(reports: list[tuple["ImportReport", bool]], statuses: tuple[str, ...]) -> dict[str, Any]:
    """Return the command's JSON. `rows` and `reward_sum` count only what this command added."""
    new = [report for report, added in reports if added]
    counts = {status: sum(report.counts[status] for report, _ in reports) for status in statuses}
    rows = sum(report.rows for report in new)
    return {
        "rows": rows,
        "reward_sum": sum(report.reward_sum for report in new),
        "counts": counts | {"used": rows, "already_imported": counts["used"] - rows},
        "files": [report.model_dump() | {"added": added} for report, added in reports],
    }


def _describe_import(
    store: "Store", report: "ImportReport", added: bool, unshown: Counter[str]
) -> Iterator[str]:
    """Yield the lines about one file. `unshown` counts the files of each note that is yet to be shown."""
    from banditflow.importers.history import REJECTED_FILE, describe

    if added:
        total = f"{report.reward_sum:,.10g}"
        yield f"{report.file}: {report.rows:,} rows, reward sum {total}, as {report.import_id}."
    elif not report.rows:
        yield f"{report.file} has no row that can be used."
    else:
        yield f"{report.file} adds nothing: its rows are there already, as {report.import_id}."
    yield from (f"  Left out: {describe(rejection)}." for rejection in report.rejected[:10])
    # Point to the stored list only if it is this file's: an earlier file may have had the same rows.
    stored = store.outputs.get(report.import_id) if report.rejected and report.rows else None
    if stored and stored.result["rejected"] == report.model_dump(mode="json")["rejected"]:
        yield f"  Each is listed in {store.root / stored.path(REJECTED_FILE)}."
    for note in _notes(report):
        if files := unshown.pop(note, 0):
            yield f"  {note}" + (
                f" The same holds for {pluralize(files - 1, 'more file')}." if files > 1 else ""
            )


def _notes(report: "ImportReport") -> list[str]:
    return [*report.notes, *describe_unused_columns(report.unused_columns)]
