"""Arguments and output that the commands share."""

import getpass
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic_core import to_json
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from banditflow.config.logs import parse_columns
from banditflow.config.section import parse_location
from banditflow.errors import ConfigError
from banditflow.formatting import escape_controls, for_terminal, number_models_by
from banditflow.steps.options import DeployOptions
from banditflow.store.ledger.actors import Actor
from banditflow.tables.feature_summary import some_of

if TYPE_CHECKING:
    from banditflow.backends.local import LocalRunner
    from banditflow.steps.deploy import DeployResult
    from banditflow.storage.location import Location
    from banditflow.store.store import Store


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # a shell passes on bytes that are not UTF-8


ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The experiment's YAML file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Reason = Annotated[str, typer.Option(help="Why; kept in the ledger.", callback=_storable)]
TIME_HELP = "ISO 8601 (in the experiment's timezone unless it says otherwise) or epoch seconds."


def open_store(config: Path) -> "Store":
    from banditflow.cli.session import CommandSession
    from banditflow.config.experiment import Experiment
    from banditflow.store.store import Store

    experiment = Experiment.load(config)
    store = Store(experiment, session=CommandSession(experiment.aws.region))
    number_models_by(store.numbered)
    return store


def command_actor() -> Actor:
    """Who runs this command, by the operating system's name for them."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "someone"
    return Actor(kind="command", person=_storable(user))


def console(*, stderr: bool = False) -> Console:
    """Users' text is never read as markup."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def progress(line: str) -> None:
    console(stderr=True).print(for_terminal(line), soft_wrap=True)


def answer(as_json: bool, content: dict[str, Any], *for_people: RenderableType) -> None:
    if as_json:
        print(escape_controls(to_json(content, inf_nan_mode="null").decode()), flush=True)
    for part in () if as_json else for_people:
        text = isinstance(part, str)
        console().print(for_terminal(part) if text else part, soft_wrap=text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    drawn = Table(
        *map(escape_controls, headings),
        title=title and escape_controls(title),
        title_justify="left",
        box=box.SIMPLE_HEAD,
    )
    for column in drawn.columns:
        column.overflow = "fold"
    for row in rows:
        drawn.add_row(*("" if cell is None else for_terminal(cell) for cell in row))
    return drawn


def listing(
    headings: Sequence[str], rows: Iterable[Sequence[object]], figures: Collection[int] = ()
) -> Table:
    """A table without rules or margins, with the columns of `figures` set to the right."""
    drawn = table(headings, rows)
    drawn.box, drawn.pad_edge = None, False
    for place in figures:
        drawn.columns[place].justify = "right"
    return drawn


def model_option(meaning: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="MODEL", help=f"{meaning} Give its number, such as 12, or its id.")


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


def place(store: "Store", location: str, name: str) -> "Location":
    return store.locate(parse_location(location, Path.cwd(), name))


def columns_of(
    given: list[str] | None, parse: Callable[[Mapping[str, str], str], dict[str, str]] = parse_columns
) -> dict[str, str]:
    if lone := next((pair for pair in given or () if "=" not in pair), None):
        raise ConfigError(f"--column is {lone!r}: write FIELD=NAME, such as reward=click.")
    pairs = (pair.split("=", 1) for pair in given or ())
    return parse({field.strip(): name.strip() for field, name in pairs}, "--column")


def names_of(given: list[str] | None) -> list[str]:
    return [name.strip() for names in given or () for name in names.split(",") if name.strip()]


def about_unused(columns: Sequence[str]) -> list[str]:
    return [f"Columns that were not used: {some_of(columns)}."] if columns else []


def local_runner(config: Path) -> tuple["Store", "LocalRunner"]:
    from banditflow.backends.local import LocalRunner

    return (store := open_store(config)), LocalRunner(store)


def change(store: "Store", order: DeployOptions, as_json: bool) -> None:
    """Change what is served."""
    from banditflow.steps import deploy

    outcome = deploy.run(store, replace(order, by=command_actor()), f"command/{uuid.uuid4().hex}")
    answer(as_json, outcome.summary(), *told(outcome))


def told(outcome: "DeployResult") -> list[str]:
    return [outcome.sentence, *[f"Warning: {outcome.warning}"] * bool(outcome.warning)]
