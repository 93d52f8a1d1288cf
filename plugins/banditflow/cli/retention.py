"""Commands that delete."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from banditflow.cli.common import ConfigPath, Json, Reason, command_actor, open_store, print_result
from banditflow.errors import ConfigError, DataError
from banditflow.formatting import pluralize, truncated_list

DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]
MoreUnits = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="More ids, after --unit.")]
Units = Annotated[list[str] | None, typer.Option(metavar="ID", help="A unit_id, such as a customer's.")]
UnitsFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A file with one id on each line, or a table with a column unit_id."),
]


def prune(config: ConfigPath, dry_run: DryRun = False, as_json: Json = False) -> None:
    """Delete logs and joins that are past `retention`, unused models and failed attempts."""
    from banditflow.retention import prune as step

    report = step.run(open_store(config), dry_run=dry_run)
    print_result(as_json, report, *step.describe(report))


def erase(
    config: ConfigPath,
    more: MoreUnits = None,
    unit: Units = None,
    units: UnitsFile = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Delete units' data for good, as for a GDPR request, and have the models that learned it rebuilt."""
    from banditflow.retention import erase as step

    ids = named_units(more, unit, units)
    report = step.run(open_store(config), ids, dry_run=dry_run)
    print_result(as_json, report, *_describe(report))
    if faults := list(_faults(report)):
        raise DataError(" ".join(faults))


def retire(
    config: ConfigPath,
    delete_store: Annotated[
        bool, typer.Option("--delete-store", help="Also delete its logs, joins, models and ledger, for good.")
    ] = False,
    dry_run: DryRun = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """End an experiment: stop its deploys, and remove its endpoint, jobs and tables on AWS."""
    from banditflow.steps import retire as step

    store = open_store(config)
    if delete_store and store.root.is_local and config.resolve().is_relative_to(store.root.path):
        raise ConfigError(
            f"The store {store.root} holds {config}, so it may hold other files of yours too. "
            "Leave out --delete-store, and delete its data yourself."
        )
    result = step.run(store, delete_store=delete_store, dry_run=dry_run, reason=reason, by=command_actor())
    removed, kept = ("Would remove", "Would keep") if dry_run else ("Removed", "Kept")
    print_result(
        as_json,
        {"experiment": store.experiment.name, **asdict(result)},
        f"{store.experiment.name} {'would be' if dry_run else 'is'} retired.",
        *(f"{removed} {name}." for name in result.removed),
        *(f"{kept} {name}." for name in result.kept),
    )
    if result.unfinished:
        raise DataError(
            f"Not everything can be removed yet. {' '.join(result.unfinished)} Then retire again."
        )


def named_units(more: list[str] | None, unit: list[str] | None, file: Path | None) -> set[str]:
    """Return the ids that `--unit` and `--units` name."""
    from banditflow.tables.small import read_ids

    is_misused = (more and not unit) or "" in (unit or ())
    if is_misused or not (unit or file):
        raise ConfigError("Name the units, with --unit ID or --units FILE.")
    return {*(unit or ()), *(more or ()), *(read_ids(file) if file else ())}


def _describe(report: dict[str, Any]) -> Iterator[str]:
    from banditflow.storage.versions import Protection

    missing, verb = report["not_found"], "Would erase" if report["dry_run"] else "Erased"
    units = f"{report['units'] - len(missing):,} of {pluralize(report['units'], 'unit')}"
    decisions, files = pluralize(report["decisions"], "decision"), pluralize(report["files"], "file")
    yield f"{verb} {units}: {decisions}, in {files}."
    if report["assignments"]:
        yield f"{verb} the sticky actions of {pluralize(report['assignments'], 'unit')}."
    if missing:
        later = "" if report["dry_run"] else " What comes later under these ids is kept out."
        yield f"Not found: {truncated_list(missing)}. Each unit_id must be spelled as it was sent.{later}"
    if report["without_unit_id"] and not report["cannot_tell"]:
        files = pluralize(report["without_unit_id"], "file")
        yield f"Decisions without a unit_id stay, in {files}. None has one of these ids in its observation."
    yield from Protection(**report["bucket"]).describe()
    if report["old_versions"]:
        verb = "Would delete" if report["dry_run"] else "Deleted"
        yield f"{verb} {pluralize(report['old_versions'], 'old version')} that held them."
    if report["models"]:
        live = "The next run replaces the live one. " if report["replaces_live"] else ""
        learned = f"{pluralize(len(report['models']), 'model')} learned from them."
        yield f"{learned} {live}A later run deletes each once it is not served."
    if report["not_owned"]:
        yield f"Erase them yourself from: {'; '.join(report['not_owned'])}."


def _faults(report: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each reason why the store may still hold the units."""
    from banditflow.store.erasure_progress import describe_left

    if files := report["cannot_tell"]:
        yield (
            f"Decisions without a unit_id may be these units', in {pluralize(len(files), 'file')}: "
            f"{'; '.join(files[:5])}. Send a unit_id with each decision. For the past, add it to those "
            "logs and join again, or take the lines out yourself; then erase again."
        )
    if report["left"]:
        yield f"The erasure is not finished, and each run tries again. {describe_left(report['left'])}"
        yield from (f"{fault}." for fault in report["unreadable"][:5])
    if report["soft_deleted_until"]:
        yield (
            f"The bucket's soft delete keeps copies until {report['soft_deleted_until']}, and nothing can "
            "delete them sooner. Turn it off for later erasures to be complete at once."
        )
