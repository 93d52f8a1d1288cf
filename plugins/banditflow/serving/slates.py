"""Fill slates from the top. One policy fills a whole slate, so that a canary compares slates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditflow.features.arrays import Floats, Indices, Mask
from banditflow.learners.base import ProbabilitiesOver
from banditflow.learners.items import SlateRules


class Slates(NamedTuple):
    """Filled slates, with a row for each decision. The places after a slate's length mean nothing."""

    policies: Indices  # the one that filled the slate
    columns: Indices  # of the action in each place
    probabilities: Floats  # of that action, given those above it
    orders: Floats  # the chance that it precedes the next action, given the rest of the slate
    first: Floats  # the probability of every action for the first place
    lengths: Indices  # a slate ends early if no action is left for it


def fill(policies: Sequence[ProbabilitiesOver], shares: Floats, rules: SlateRules, draws: Floats) -> Slates:
    """Draw a slate for each row. `draws` are uniform: a column for the policy, and one for each slot."""
    rows, lengths = np.arange(len(draws)), np.zeros(len(draws), np.intp)
    drawn = pick(np.tile(shares, (len(rows), 1)), draws[:, 0])

    def distributions_over(available: Mask, is_unfinished: Mask) -> Floats:
        # A slate that has ended takes its first action for certain, since a policy needs something to choose.
        available[~is_unfinished] = np.arange(available.shape[1]) == 0
        return np.stack([policy(available) for policy in policies])

    columns: list[Indices] = []
    distributions = []  # for each place, by policy, row and action
    chosen_probs = []  # for each place, of its action, by policy and row
    swapped_probs = []  # for each two adjacent places, of their actions in the other order, by policy and row
    for draw in draws.T[1:]:
        remaining = rules.after(columns)
        is_unfinished = np.asarray(remaining.any(axis=1))
        lengths += is_unfinished
        distributions.append(distributions_over(remaining, is_unfinished))
        column = pick(distributions[-1][drawn, rows], draw)
        columns.append(column)
        chosen_probs.append(distributions[-1][:, rows, column])
        if len(columns) > 1:
            second = distributions_over(rules.after([*columns[:-2], column]), is_unfinished)[
                :, rows, columns[-2]
            ]
            swapped_probs.append(distributions[-2][:, rows, column] * second)
    by_place = np.array(chosen_probs)
    prefix_probs = shares @ by_place.cumprod(axis=0)  # of the slate down to each place, over all policies
    swapped_slate_probs = [
        shares @ (pair * np.delete(by_place, [place, place + 1], axis=0).prod(axis=0))
        for place, pair in enumerate(swapped_probs)
    ]
    return Slates(
        policies=drawn,
        columns=np.transpose(columns),
        probabilities=(prefix_probs / np.vstack([np.ones(len(rows)), prefix_probs[:-1]])).T,
        orders=(prefix_probs[-1] / (prefix_probs[-1] + np.array(swapped_slate_probs))).T,
        first=np.tensordot(shares, distributions[0], axes=1),
        lengths=lengths,
    )


def pick(weights: Floats, draws: Floats) -> Indices:
    """Return a column for each row, in proportion to its weights, given a uniform draw for each row."""
    cumulative = weights.cumsum(axis=1)
    return np.asarray((cumulative <= draws[:, None] * cumulative[:, -1:]).sum(axis=1))
