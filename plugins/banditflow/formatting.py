"""Numbers and text as people read them, on a terminal or a page."""

import logging
import re
from collections.abc import Callable
from contextvars import ContextVar
from decimal import Decimal

# Controls but tab and newline, marks that reorder text, and the surrogates of file names that are not UTF-8.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBERED: ContextVar[Callable[[str], str]] = ContextVar("numbered", default=str)


def escape_controls(text: object) -> str:
    """With each such character spelled out, as JSON spells it. So JSON stays JSON."""
    return _OBEYED.sub(lambda found: f"\\u{ord(found[0]):04x}", str(text))


def number_models_by(numbered: Callable[[str], str]) -> None:
    """From now on, in this thread."""
    _NUMBERED.set(numbered)


def for_terminal(text: object) -> str:
    """For a person: harmless, and with each model's number in place of its id."""
    return escape_controls(_NUMBERED.get()(str(text)))


class _Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record))


def log_to_terminal(form: str = "%(message)s") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Readable(form))
    logging.basicConfig(handlers=[handler], force=True)


def format_number(value: float, *, signed: bool = False) -> str:
    """Write a number with three digits, or with all those before the point, and never with an exponent."""
    sign = "+" if signed else ""
    if abs(value) >= 100:
        return f"{value:{sign},.0f}"
    return f"{Decimal(f'{value:z.3g}'):{sign}f}"


def pluralize(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
