"""The schema as both joins' SQL takes it. In a script, @name@ is a value, and @name x@ a macro."""

import re
from collections.abc import Callable, Mapping
from importlib.resources import files

from banditflow.schema import CARRIED, FIELDS, MAX_REWARD, MAX_SLOTS, MIN_PROBABILITY

_LIMITS = {"max_reward": f"{MAX_REWARD:e}", "min_probability": f"{MIN_PROBABILITY:e}", "max_slots": MAX_SLOTS}
_FORMS = {
    "name": "{0}",
    "parsed": "j.{0}",
    "text": "CAST({0} AS varchar)",
    "joined": "{0}",
    "compared": "{0}",
}


def script(name: str, package: str = __package__) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def fill(
    text: str, values: Mapping[str, object], macros: Mapping[str, Callable[[str], str]] | None = None
) -> str:
    """In one pass, so that nothing in a user's text is read as a placeholder."""
    values = {**_LIMITS, **values}
    calls = {"fault": lambda name: literal(FIELDS[name].fault), "carried": _carried, **(macros or {})}
    return re.sub(
        r"@(\w+)(?: (\w+))?@",
        lambda found: calls[found[1]](found[2]) if found[2] else str(values[found[1]]),
        text,
    )


def _carried(form: str) -> str:
    """A list of the carried fields. In a joined row, a flag that was not sent is false."""
    forms = {"flag": "coalesce({0}, false) AS {0}"} if form == "joined" else {}
    # A retry is the same decision, though the catalogue has changed in between.
    fields = [
        each for each in CARRIED if form not in ("compared", "text") or each.name != "catalogue_version"
    ]
    return ", ".join(forms.get(field.kind, _FORMS[form]).format(field.name) for field in fields)
