"""What the commands share: their common arguments, the way they open a store, and their output."""

import getpass
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic_core import to_json
from rich.console import Console, RenderableType
from rich.table import Column, Table

from banditflow.config.experiment import Experiment
from banditflow.config.logs import parse_columns
from banditflow.config.section import parse_location
from banditflow.errors import ConfigError, explain_missing_dependency
from banditflow.formatting import escape_controls, for_terminal, number_models_by, truncated_list
from banditflow.storage.session import Session
from banditflow.store.ledger.actors import Actor

if TYPE_CHECKING:
    from banditflow.backends.runner import Runner
    from banditflow.storage.location import Location
    from banditflow.storage.sql.warehouse import Warehouse
    from banditflow.store.store import Store


def _as_valid_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # a shell passes on bytes that are not UTF-8


ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The experiment's YAML file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Reason = Annotated[
    str, typer.Option(help="Why you do this. It is kept in the ledger.", callback=_as_valid_utf8)
]
OPTIONS = "The command's options"  # how an error names them
START_HELP = "The range's start: ISO 8601, by default in the experiment's timezone, or epoch seconds."
END_HELP = "The range's end, which is not part of it."
Start = Annotated[str | None, typer.Option(help=START_HELP)]
End = Annotated[str | None, typer.Option(help=END_HELP)]


def open_store(config: Path) -> "Store":
    """Open the store of the experiment in this file."""
    from banditflow.store.store import Store

    experiment = Experiment.load(config)
    store = Store(experiment, session=CommandSession(experiment.aws.region))
    number_models_by(store.numbered)
    return store


def flag(field: str) -> str:
    """Return the option that sets a field of a step's arguments."""
    return "--" + field.replace("_", "-")


def command_actor() -> Actor:
    """Return who runs this command, by their user name in the operating system."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "someone"
    return Actor(kind="command", person=_as_valid_utf8(user))


def console(*, stderr: bool = False) -> Console:
    """Return a console that never reads users' text as markup."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def progress(line: str) -> None:
    """Print a line on standard error."""
    console(stderr=True).print(for_terminal(line), soft_wrap=True)


def print_result(as_json: bool, content: dict[str, Any], *text: RenderableType) -> None:
    """Print a command's result: `content` as JSON, or else the lines and tables of `text`."""
    if as_json:
        print(escape_controls(to_json(content, inf_nan_mode="null").decode()), flush=True)
        return
    for part in text:
        is_line = isinstance(part, str)
        console().print(for_terminal(part) if is_line else part, soft_wrap=is_line)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[int] = ()) -> Table:
    """Return a table without rules or margins. The columns in `numeric` are aligned right."""
    columns = (
        Column(escape_controls(heading), overflow="fold", justify="right" if index in numeric else "left")
        for index, heading in enumerate(headings)
    )
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*("" if cell is None else for_terminal(cell) for cell in row))
    return result


def model_option(meaning: str, *flags: str) -> Any:
    """Return an option that takes a model's number or id."""
    return typer.Option(*flags, metavar="MODEL", help=f"{meaning} Give its number, such as 12, or its id.")


Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=NAME",
        help="Your column for a field, such as reward=click or reward=-cost.",
    ),
]
FeatureNames = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,...", help="The feature columns; * is a wildcard. By default, all other columns."
    ),
]


def locate_argument(store: "Store", location: str, name: str) -> "Location":
    """Return the location that a user gave as the argument `name`."""
    return store.locate(parse_location(location, Path.cwd(), name))


def parse_column_flags(
    flags: list[str] | None, parse: Callable[[Mapping[str, str], str], dict[str, str]] = parse_columns
) -> dict[str, str]:
    """Read the values of `--column FIELD=NAME`."""
    if bad := next((pair for pair in flags or () if "=" not in pair), None):
        raise ConfigError(f"--column is {bad!r}: write FIELD=NAME, such as reward=click.")
    pairs = (pair.split("=", 1) for pair in flags or ())
    return parse({field.strip(): name.strip() for field, name in pairs}, "--column")


def split_names(flags: list[str] | None) -> list[str]:
    """Read the values of an option that takes names with commas between them."""
    return [name.strip() for names in flags or () for name in names.split(",") if name.strip()]


def describe_unused_columns(columns: Sequence[str]) -> list[str]:
    """Return a line that names the unused columns, if there are any."""
    return [f"Columns that were not used: {truncated_list(columns)}."] if columns else []


def local_runner(config: Path) -> tuple["Store", "Runner"]:
    """Open the experiment's store, and return it with a runner for it."""
    from banditflow.backends.runner import Runner

    store = open_store(config)
    return store, Runner(store)


class CommandSession(Session):
    """Finds cloud credentials in the environment, and needs Airflow only for a database's connection."""

    def warehouse(self, connection: str) -> "Warehouse":
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "CRITICAL"  # its hooks would log to standard output
        with explain_missing_dependency():
            from banditflow.airflow.connections import open_warehouse

            warehouse = open_warehouse(connection)
        root.handlers = handlers  # which Airflow replaces as it is imported
        root.setLevel(level)
        warehouse.wraps_errors = True
        return warehouse
