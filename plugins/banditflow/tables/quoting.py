"""Quotes in CSV files that do not follow RFC 4180: escaped with a backslash, or stray."""

import re
from functools import cache

_DOUBLED = r'"(?:[^"]++|"")*+"'
_ESCAPED = r'"(?:[^"\\]++|\\.)*+"'


def with_doubled_quotes(text: str, separator: str) -> str:
    r"""Return CSV with "" for Spark's \", in the rows that are valid only in Spark's way."""
    if "\\" not in text or '\\"' not in text:  # the first test is far quicker
        return text
    rows, quoted_cell = _patterns(separator)

    def unescaped(cell: re.Match[str]) -> str:
        return re.sub(r'\\(["\\])', lambda escape: '""' if escape[1] == '"' else "\\", cell[0])

    return rows.sub(lambda row: quoted_cell.sub(unescaped, row[0]) if row["escaped"] else row[0], text)


def without_spaces_before_quotes(text: str, separator: str) -> str:
    """Return CSV in which a quoted cell starts at its separator, since Arrow takes a later quote for text."""
    if '"' not in text or ' "' not in text:  # the first test is far quicker
        return text
    return re.sub(rf"(?<![^{re.escape(separator)}\r\n]) *+({_DOUBLED}?)", r"\1", text)  # it may be left open


@cache
def _patterns(separator: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns of a row, and of a quoted cell that has backslashes."""
    mark = re.escape(separator)

    def row(quoted: str) -> str:
        cell = rf' *+(?:{quoted} *+|(?!")[^{mark}\r\n]*+)'
        return rf"{cell}(?:{mark}{cell})*+[\r\n]"

    rows = re.compile(rf"{row(_DOUBLED)}|(?P<escaped>{row(_ESCAPED)})|[^\r\n]++", re.DOTALL)
    return rows, re.compile(rf"(?:^|{mark}) *+{_ESCAPED}", re.DOTALL)


def may_be_rows(lines: list[str], column: int, width: int, separator: str) -> bool:
    """Return whether the lines of a quoted cell would be whole rows if its quotes were plain text."""
    if len(lines) < (2 if width > 1 else 3):
        return False
    # In prose, a space follows a comma or a semicolon.
    mark = re.compile("\t" if separator == "\t" else f"{re.escape(separator)}(?! )")
    first, *between, last = (len(mark.findall(line)) for line in lines)
    return first == width - 1 - column and last == column and 2 * between.count(width - 1) >= len(between)
