"""Fill in the SQL scripts of both joins. In a script, @name@ stands for a value, and @name x@ for a macro."""

import re
from collections.abc import Callable, Mapping
from importlib.resources import files

from banditflow.schema import (
    CARRIED,
    FIELDS,
    MAX_ACTIONS,
    MAX_LINE_BYTES,
    MAX_REWARD,
    MAX_SLOTS,
    MIN_PROBABILITY,
)

_LIMITS = {
    "max_actions": MAX_ACTIONS,
    "max_line": MAX_LINE_BYTES,
    "max_reward": f"{MAX_REWARD:e}",
    "min_probability": f"{MIN_PROBABILITY:e}",
    "max_slots": MAX_SLOTS,
}
_CARRIED_TEMPLATES = {
    "name": "{0}",
    "parsed": "j.{0}",
    "text": "CAST({0} AS varchar)",
    "joined": "{0}",
    "compared": "{0}",
}


def script(name: str, package: str = __package__) -> str:
    """Return the text of a SQL file in a package."""
    return files(package).joinpath(name).read_text(encoding="utf-8")


def literal(text: str) -> str:
    """Return text as a quoted SQL string."""
    return "'" + text.replace("'", "''") + "'"


def fill(
    text: str, values: Mapping[str, object], macros: Mapping[str, Callable[[str], str]] | None = None
) -> str:
    """Replace the placeholders, in one pass, so that nothing in a user's text is read as one."""
    values = {**_LIMITS, **values}
    all_macros = {"fault": lambda name: literal(FIELDS[name].fault), "carried": _carried, **(macros or {})}
    return re.sub(
        r"@(\w+)(?: (\w+))?@",
        lambda match: all_macros[match[1]](match[2]) if match[2] else str(values[match[1]]),
        text,
    )


def _carried(form: str) -> str:
    """Return the carried fields as a SQL list. In a joined row, a flag that was not sent is false."""
    expressions = []
    for field in CARRIED:
        if form in ("compared", "text") and field.name == "catalogue_version":
            continue  # a retry is the same decision, even if the catalogue has changed in between
        if form == "joined" and field.kind == "flag":
            expressions.append(f"coalesce({field.name}, false) AS {field.name}")
        else:
            expressions.append(_CARRIED_TEMPLATES[form].format(field.name))
    return ", ".join(expressions)
