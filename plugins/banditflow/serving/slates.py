"""Fill slates from the top. One policy fills a whole slate, so that a canary compares slates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditflow.features.arrays import Floats, Indices, Mask
from banditflow.learners.base import ProbabilitiesOver


class Slates(NamedTuple):
    """Filled slates, with a row for each decision."""

    policies: Indices
    columns: Indices  # of the action in each place
    probabilities: Floats  # of that action, given those above it
    orders: Floats  # the chance that it precedes the next action, given the rest of the slate
    first: Floats  # of every action, for the first place


def fill(policies: Sequence[ProbabilitiesOver], shares: Floats, eligible: Mask, draws: Floats) -> Slates:
    """Draw a slate for each row. `draws` are uniform: a column for the policy, and one for each slot."""
    rows, left = np.arange(len(eligible)), eligible.copy()
    drawn = pick(np.tile(shares, (len(rows), 1)), draws[:, 0])
    columns: list[Indices] = []
    offered, chances, swapped = [], [], []  # the last two by policy and row
    for draw in draws.T[1:]:
        offered.append(np.stack([policy(left) for policy in policies]))
        columns.append(column := pick(offered[-1][drawn, rows], draw))
        chances.append(offered[-1][:, rows, column])
        left[rows, column] = False
        if len(columns) > 1:
            other = left.copy()
            other[rows, columns[-2]] = True
            second = np.stack([policy(other)[rows, columns[-2]] for policy in policies])
            swapped.append(offered[-2][:, rows, column] * second)
    by_place = np.array(chances)
    so_far = shares @ by_place.cumprod(axis=0)
    reversed_ = [
        shares @ (pair * np.delete(by_place, [place, place + 1], axis=0).prod(axis=0))
        for place, pair in enumerate(swapped)
    ]
    return Slates(
        drawn,
        np.transpose(columns),
        (so_far / np.vstack([np.ones(len(rows)), so_far[:-1]])).T,
        (so_far[-1] / (so_far[-1] + np.array(reversed_))).T,
        np.tensordot(shares, offered[0], 1),
    )


def pick(weights: Floats, draws: Floats) -> Indices:
    """Return a column for each row, in proportion to its weights, given a uniform draw for each row."""
    running = weights.cumsum(axis=1)
    return np.asarray((running <= draws[:, None] * running[:, -1:]).sum(axis=1))
