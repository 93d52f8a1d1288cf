"""The `banditflow` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import sys
from pathlib import Path
from typing import Any

import typer

from banditflow.cli import aws, control, data, demo, loop, serve
from banditflow.errors import BanditflowError
from banditflow.terminal import harmless, log_to_terminal

app = typer.Typer(
    help="Keep a contextual bandit learning in production, with Apache Airflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, list[Any]] = {
    "Try it": [demo.demo, demo.up, demo.init, demo.simulate],
    "Decide": [serve.serve, serve.decide],
    "Learn, one step at a time": [loop.join, loop.train, loop.evaluate, loop.deploy, loop.trials],
    "Look and step in": [
        control.status,
        control.report,
        control.rollback,
        control.freeze,
        control.unfreeze,
        control.exclude,
    ],
    "Data and models": [data.import_, data.migrate, data.export, data.estimate],
    "Clouds": [aws.doctor],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)


def main() -> None:
    sys.path.append(str(Path.cwd()))  # for a learner of your own; last, so that it hides nothing
    log_to_terminal()
    try:
        app(prog_name="banditflow")
    except (BanditflowError, OSError) as error:
        sys.exit(harmless(f"Error: {error}"))
    except Exception as error:
        if not type(error).__module__.startswith("botocore."):  # named so, since importing it takes long
            raise
        sys.exit(harmless(f"Error: AWS: {error}. `banditflow doctor` checks the whole set-up."))
