"""Bars and a curve, in characters."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from banditflow.cli.common import console

HEIGHT, WIDTH = 5, 60


def _blocks() -> str:
    """A cell from empty to full, in eighths."""
    return " ▁▂▃▄▅▆▇█" if console().encoding.startswith("utf") else " ___====*"


def bar(share: float, width: int) -> str:
    return _blocks()[-1] * round(width * share)


def figure(value: float) -> str:
    return (
        f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3f}" if abs(value) >= 0.01 else f"{value:z.2g}"
    )


def curve(values: Sequence[float]) -> list[str]:
    """Columns numbered from 1. Too many for the width are drawn as the means of neighbours."""
    count, blocks = min(len(values), WIDTH), _blocks()
    edges = [len(values) * column // count for column in range(count + 1)]
    columns = [fmean(values[first:last]) for first, last in pairwise(edges)]
    low, high, wide = min(0, *columns), max(0, *columns), min(WIDTH // count, 6)
    eighths = [round(8 * HEIGHT * (each - low) / ((high - low) or 1)) for each in columns]
    labels = {HEIGHT - 1: figure(high), 0: figure(low)}
    margin = max(map(len, labels.values()))
    lines = [
        f"{labels.get(row, ''):>{margin}} |"
        + "".join(blocks[min(max(each - 8 * row, 0), 8)] * wide for each in eighths)
        for row in reversed(range(HEIGHT))
    ]
    last = f"{len(values):>{wide * count - len('window 1')}}" if len(values) > 1 else ""
    return [*map(str.rstrip, lines), f"{'':{margin}}  window 1{last}"]
