"""Commands that delete."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from banditflow.cli.common import ConfigPath, Json, answer, open_store
from banditflow.errors import ConfigError, DataError
from banditflow.tables.feature_summary import some_of

DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]


def prune(config: ConfigPath, dry_run: DryRun = False, as_json: Json = False) -> None:
    """Delete logs and joins that are past `retention`, unused models and failed attempts."""
    from banditflow.retention import prune as step

    done = step.run(open_store(config), dry_run=dry_run)
    answer(as_json, done, *step.describe(done))


def erase(
    config: ConfigPath,
    further: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Further ids after --unit.")
    ] = None,
    unit: Annotated[list[str] | None, typer.Option(metavar="ID", help="A unit_id to erase.")] = None,
    units: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One id on each line, or a table with a column unit_id."),
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Remove units from the store for good, and have the models that learned from them rebuilt."""
    from banditflow.retention import erase as step
    from banditflow.tables.ids import read_ids

    if (further and not unit) or not (unit or units) or "" in (unit or ()):
        raise ConfigError("Name whom to erase, with --unit ID or --units FILE.")
    store, named = open_store(config), {*(unit or ()), *(further or ()), *(read_ids(units) if units else ())}
    done = step.run(store, named, dry_run=dry_run)
    answer(as_json, done, *_said(done))
    if faults := list(_faults(done)):
        raise DataError(" ".join(faults))


def _said(done: dict[str, Any]) -> Iterator[str]:
    from banditflow.storage.versions import Protection

    missing, verb = done["not_found"], "Would erase" if done["dry_run"] else "Erased"
    units = f"{done['units'] - len(missing):,} of {_some(done['units'], 'unit')}"
    yield f"{verb} {units}: {_some(done['decisions'], 'decision')}, in {_some(done['files'], 'file')}."
    if missing:
        later = "" if done["dry_run"] else " What comes later under these ids is kept out."
        yield f"No unit_id is {some_of(missing)}. Ids must be spelled as they were sent.{later}"
    if done["without_unit_id"] and not done["cannot_tell"]:
        files = _some(done["without_unit_id"], "file")
        yield f"Decisions without a unit_id stay, in {files}. None has one of these ids in its observation."
    yield from Protection(**done["bucket"]).describe()
    if done["old_versions"]:
        verb = "Would delete" if done["dry_run"] else "Deleted"
        yield f"{verb} {_some(done['old_versions'], 'old version')} that held them."
    if done["models"]:
        live = "The next run replaces the live one. " if done["replaces_live"] else ""
        learned = f"{_some(len(done['models']), 'model')} learned from them."
        yield f"{learned} {live}A later run deletes each once it is not served."
    if done["not_owned"]:
        yield f"Erase them yourself from: {'; '.join(done['not_owned'])}."


def _faults(done: dict[str, Any]) -> Iterator[str]:
    """Why the store may still hold the units."""
    from banditflow.store.erase_progress import describe_left

    if files := done["cannot_tell"]:
        yield (
            f"Decisions without a unit_id may be these units', in {_some(len(files), 'file')}: "
            f"{'; '.join(files[:5])}. Send a unit_id with each decision. For the past, add it to those "
            "logs and join again, or take the lines out yourself; then erase again."
        )
    if done["left"]:
        yield f"The erasure is not finished, and each run tries again. {describe_left(done['left'])}"
        yield from (f"{fault}." for fault in done["unreadable"][:5])
    if done["soft_deleted_until"]:
        yield (
            f"The bucket's soft delete keeps copies until {done['soft_deleted_until']}, and nothing can "
            "delete them sooner. Turn it off for later erasures to be complete at once."
        )


def _some(count: int, thing: str) -> str:
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"
