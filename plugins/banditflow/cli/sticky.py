"""Commands for the actions that units hold under `sticky`."""

from typing import Annotated

import typer

from banditflow.cli.common import ConfigPath, Json, open_store, print_result, table
from banditflow.cli.retention import DryRun, MoreUnits, Units, UnitsFile, named_units
from banditflow.formatting import pluralize
from banditflow.times import show_time


def assignments(
    config: ConfigPath,
    more: MoreUnits = None,
    unit: Units = None,
    units: UnitsFile = None,
    as_json: Json = False,
) -> None:
    """Show the sticky action that each of these units holds, and until when."""
    from banditflow.store.assignments.assignments import Assignments

    ids = sorted(named_units(more, unit, units))
    with Assignments(open_store(config)) as stored:
        held = stored.export(ids)
    rows = [
        (row["unit_id"], ", ".join(map(str, row["actions"])), row["event_id"], show_time(row["held_until"]))
        for row in held
    ]
    headings = ("Unit", "Action", "Decision", "Held until")
    summary = f"Actions are held by {len(held):,} of {pluralize(len(ids), 'unit')}."
    print_result(as_json, {"assignments": held}, *([table(headings, rows)] if held else []), summary)


def release(
    config: ConfigPath,
    every_unit: Annotated[
        bool,
        typer.Option("--all", help="Release every unit, and start afresh in the configured database."),
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Drop the sticky actions that a rolled-back model chose, so that those units get new decisions."""
    from banditflow.steps import release as step
    from banditflow.store.assignments.assignments import Assignments

    store = open_store(config)
    if not every_unit:
        result = step.run(store, release=not dry_run)
        print_result(as_json, result.summary(), result.sentence)
        return
    with Assignments(store) as stored:
        count = stored.delete_all(dry_run=dry_run)
    summary = step.ReleaseResult(count, released=not dry_run).summary()
    print_result(
        as_json, summary, f"{'Would release' if dry_run else 'Released'} {pluralize(count, 'unit')}."
    )
