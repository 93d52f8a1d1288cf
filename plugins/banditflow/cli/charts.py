"""Draw bars and a curve in characters, for a terminal."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from banditflow.cli.common import console
from banditflow.formatting import format_number

HEIGHT, WIDTH = 5, 60


def _blocks() -> str:
    """Return the characters for a cell from empty to full, in eighths."""
    return " ▁▂▃▄▅▆▇█" if console().encoding.startswith("utf") else " ___====*"


def bar(share: float, width: int) -> str:
    """Draw a bar that fills this share of the width."""
    return _blocks()[-1] * round(width * share)


def curve(values: Sequence[float]) -> list[str]:
    """Draw a column for each value, as lines of text. Too many values are averaged with their neighbours."""
    count, blocks = min(len(values), WIDTH), _blocks()
    edges = [len(values) * column // count for column in range(count + 1)]
    columns = [fmean(values[first:last]) for first, last in pairwise(edges)]
    low, high, column_width = min(0, *columns), max(0, *columns), min(WIDTH // count, 6)
    eighths = [round(8 * HEIGHT * (mean - low) / ((high - low) or 1)) for mean in columns]
    labels = {HEIGHT - 1: format_number(high), 0: format_number(low)}
    margin = max(map(len, labels.values()))
    lines = [
        f"{labels.get(row, ''):>{margin}} |"
        + "".join(blocks[min(max(height - 8 * row, 0), 8)] * column_width for height in eighths)
        for row in reversed(range(HEIGHT))
    ]
    last = f"{len(values):>{column_width * count - len('window 1')}}" if len(values) > 1 else ""
    return [*map(str.rstrip, lines), f"{'':{margin}}  window 1{last}"]
