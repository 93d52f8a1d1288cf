"""Parse one log line in Python, where SQL does not read it."""

import codecs
from typing import Any

from pydantic_core import from_json

Fields = dict[str, Any] | None  # of a line; None if it cannot be parsed
FAULT = "banditflow_fault"  # the field that marks a line whose row or file cannot be read


def fields_of(line: bytes) -> Fields:
    """Return a JSON line's fields, or None if it is not one object."""
    try:
        parsed = from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None
