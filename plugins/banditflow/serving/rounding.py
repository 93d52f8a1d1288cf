"""Draws a column for each row, so that every column's count stays close to its expected one.

This is dependent rounding. Two rows trade chances in two columns, at random, until one of the four is 0.
A trade changes no row's or column's sum, and on average no chance at all. So each row is drawn with exactly
the probabilities that it came with.
"""

from itertools import combinations

import numpy as np

from banditflow.learners.interface import Floats


def trade(chances: Floats, random: np.random.Generator) -> None:
    """Trade in place, until no two rows have a chance in the same two columns.

    Then all rows are certain of their column, but for at most one for each pair of columns.
    """
    for left, right in combinations(range(chances.shape[1]), 2):
        first, second = chances[:, left], chances[:, right]
        while len(rows := np.flatnonzero((first > 0) & (second > 0))) > 1:
            upper, lower = rows[:-1:2], rows[1::2]
            up, down = np.minimum(second[upper], first[lower]), np.minimum(first[upper], second[lower])
            step = np.where(random.random(len(up)) * (up + down) < down, up, -down)
            first[upper] += step
            second[upper] -= step
            first[lower] -= step
            second[lower] += step
