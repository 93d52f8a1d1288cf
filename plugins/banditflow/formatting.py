"""Numbers and text as people read them, on a terminal or a page."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from decimal import Decimal
from html import escape

MAX_LISTED = 12  # names in one sentence
# Controls but tab and newline, marks that reorder text, and the surrogates of file names that are not UTF-8.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# An id that stands alone, with the flag before it. Ids in paths, in job names and after "id" do not match.
_MODEL_ID = re.compile(r"(--[a-z-]+ )?(?<![\w/-])(?<!\bid )(model-[0-9a-f]{16})(?![\w/-]|\.\w)")
_NUMBERED: ContextVar[Callable[[str], str]] = ContextVar("numbered", default=str)


def escape_controls(text: object) -> str:
    """Spell out control characters as JSON does, so that a terminal ignores them and JSON stays JSON."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text))


def with_model_numbers(text: str, numbers: Mapping[str, int]) -> str:
    """Return the text with each model's number, such as #12, in place of its id.

    After a flag the number is bare, since a shell would take the rest of the line for a comment.
    """

    def number_for(match: re.Match[str]) -> str:
        flag, model_id = match.groups()
        return f"{flag or '#'}{numbers[model_id]}" if model_id in numbers else match[0]

    return _MODEL_ID.sub(number_for, text)


def number_models_by(numbered: Callable[[str], str]) -> None:
    """Set the function with which `for_terminal` numbers models in this thread."""
    _NUMBERED.set(numbered)


def for_terminal(text: object) -> str:
    """Return the text with control characters escaped, and with model numbers in place of ids."""
    return escape_controls(_NUMBERED.get()(str(text)))


class _TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record))


def log_to_terminal(form: str = "%(message)s") -> None:
    """Send all log records to the terminal through `for_terminal`."""
    handler = logging.StreamHandler()
    handler.setFormatter(_TerminalFormatter(form))
    logging.basicConfig(handlers=[handler], force=True)


def format_number(value: float, *, signed: bool = False, digits: int = 3, padded: bool = False) -> str:
    """Write a number with a few digits, or with all those before the point, and never with an exponent.

    A `padded` number keeps its trailing zeros, so that a column of numbers lines up.
    """
    sign = "+" if signed else ""
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:{sign},.0f}"
    rounded = Decimal(f"{value:z{'#' if padded else ''}.{digits}g}")
    return f"{rounded:{sign}f}"


def pluralize(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def truncated_list(names: Sequence[str], unnamed: int = 0) -> str:
    """Write the first names, and how many more there are, counting some `unnamed` ones."""
    listed, more = ", ".join(name[:80] for name in names[:MAX_LISTED]), len(names[MAX_LISTED:]) + unnamed
    return f"{listed}{' and ' if listed else ''}{more:,} more" if more else listed


def text_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Write a table as plain text. All columns but the first are aligned right."""
    lines = [list(map(escape_controls, line)) for line in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in lines
    )


def html_table(sentence: str, headings: Sequence[str] = (), rows: Sequence[Sequence[str]] = ()) -> str:
    """Write a sentence, and a table if there are rows, as a notebook shows them."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    table = f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>" if rows else ""
    return f"<p>{escape(sentence)}</p>{table}"
