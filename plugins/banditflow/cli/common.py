"""Arguments and output that the commands share."""

import getpass
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic_core import to_json
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from banditflow.terminal import harmless

if TYPE_CHECKING:
    from banditflow.store.store import Store


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # a shell passes on bytes that are not UTF-8


Commands = list[Callable[..., None]]
ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The experiment's YAML file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Reason = Annotated[str, typer.Option(help="Why; kept in the ledger.", callback=_storable)]
TIME_HELP = "ISO 8601 (UTC unless it says otherwise) or epoch seconds."


def open_store(config: Path) -> "Store":
    from banditflow.experiment import Experiment
    from banditflow.store.store import Store

    return Store(Experiment.load(config))


def request_owner() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "someone"
    return f"{user} on the command line/{uuid.uuid4().hex[:8]}"


def console(*, stderr: bool = False) -> Console:
    """Users' text is never read as markup."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def progress(line: str) -> None:
    console(stderr=True).print(harmless(line), soft_wrap=True)


def answer(as_json: bool, content: dict[str, Any], *for_people: RenderableType) -> None:
    if as_json:
        print(harmless(to_json(content, inf_nan_mode="null").decode()), flush=True)
    for part in () if as_json else for_people:
        text = isinstance(part, str)
        console().print(harmless(part) if text else part, soft_wrap=text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    drawn = Table(
        *map(harmless, headings), title=title and harmless(title), title_justify="left", box=box.SIMPLE_HEAD
    )
    for column in drawn.columns:
        column.overflow = "fold"
    for row in rows:
        drawn.add_row(*("" if cell is None else harmless(cell) for cell in row))
    return drawn
