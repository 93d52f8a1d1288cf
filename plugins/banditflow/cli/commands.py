"""The commands, grouped into the panels of the help.

Each command imports what is heavy only when it runs, so that the help is instant.
"""

from typing import Any

import typer

from banditflow.cli import (
    batch,
    control,
    data,
    demo,
    doctor,
    explain,
    loop,
    retention,
    serve,
    status,
    sticky,
    validate,
)

app = typer.Typer(
    help="Keep a contextual bandit learning in production, with Apache Airflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Any]] = {
    "Try it": [demo.demo, demo.up, demo.init, demo.simulate, demo.forecast],
    "Decide": [serve.serve, batch.decide, serve.accept_store],
    "Learn, one step at a time": [loop.join, loop.train, loop.evaluate, loop.deploy, loop.trials],
    "Look": [status.status, status.lift, status.monitor, status.report],
    "Step in": [control.rollback, control.freeze, control.unfreeze, control.exclude, sticky.release],
    "Ask why": [explain.explain, explain.compare, sticky.assignments],
    "Data and models": [data.import_, data.migrate, data.export, data.estimate],
    "Delete data": [retention.prune, retention.erase, retention.retire],
    "Check": [validate.validate, doctor.doctor],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_").replace("_", "-"), rich_help_panel=panel)(command)
