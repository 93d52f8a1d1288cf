"""Hold a batch to `max_share`, with one partition of its rows in memory at a time.

1. Each model's shadow prices are fitted on a sample, so that a limited action goes where it gains most.
2. Every row is scored. An action that is still over its limit has all its probabilities scaled down.
3. The rows are drawn together, so that the limit holds for the count and not only on average.

That draw chooses a group for each row: one of the limited actions, or all the other actions together.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditflow.config.experiment import Experiment
from banditflow.errors import DataError
from banditflow.features.arrays import Floats, Indices, Mask
from banditflow.learners import share_limits
from banditflow.learners.share_limits import Limits, Prices
from banditflow.serving import slates
from banditflow.serving.decider import Decider
from banditflow.serving.log_lines import Line
from banditflow.serving.resolved_request import RequestColumns

SAMPLED_CELLS = 200_000  # rows times actions


class ActionProbs(NamedTuple):
    """The probabilities of a partition's actions, before any is scaled down."""

    numbers: Indices  # of the rows in the batch
    joint: Floats  # by row, model and action
    groups: Indices  # by row and action


class GroupProbs(NamedTuple):
    """The probabilities of a partition's groups, which is all that the draw over the whole batch reads."""

    numbers: Indices
    probabilities: Floats  # by row and group; the actions without a limit come last
    movable: Mask  # the rows that offer an action without a limit
    counted: Mask  # the rows that are decisions outside the holdout
    seed: NDArray[np.uint32]


class DrawnGroups(NamedTuple):
    """The groups that were drawn for some rows."""

    numbers: Indices
    groups: Indices


def fit_prices(decider: Decider, sample: RequestColumns) -> dict[str, Prices]:
    """Return the models' prices. The sample must be shuffled: with long menus, only its start counts."""
    in_holdout = set(decider.sampler.holdout_rows(sample.unit_ids))
    if not (rows := [row for row in range(len(sample.unit_ids)) if row not in in_holdout]):
        return {}
    max_rows = SAMPLED_CELLS // max(len(resolved.menu) for resolved in sample.resolved)
    return decider.fit_prices(sample.take(rows[:max_rows]).contexts())


def score(
    decider: Decider,
    experiment: Experiment,
    requests: RequestColumns,
    numbers: Indices,
    held: Mapping[int, Line],
) -> tuple[ActionProbs, GroupProbs]:
    """Score a partition. `held` has the lines of the rows whose sticky units hold an action."""
    contexts, limits = requests.contexts(), experiment.max_share
    joint, groups = decider.joint(contexts), share_limits.groups_of(contexts, limits)
    mixture = joint.sum(axis=1)
    by_group = np.column_stack(
        [(mixture * (groups == group)).sum(axis=1) for group in range(len(limits) + 1)]
    )
    movable, counted = (groups == len(limits)).any(axis=1), np.ones(len(numbers), bool)
    for row, line in held.items():
        if "repeat_of" in line:
            counted[row] = False
        else:  # an earlier try of this batch has decided it, so it uses up the limit
            is_limited = [str(line["action"]) == name for name in limits]
            by_group[row], movable[row] = [*is_limited, not any(is_limited)], False
    counted[decider.sampler.holdout_rows(requests.unit_ids)] = False
    ids = "\n".join([experiment.name, *requests.event_ids])
    seed = np.frombuffer(hashlib.sha256(ids.encode()).digest(), np.uint32)
    return ActionProbs(numbers, joint, groups), GroupProbs(numbers, by_group, movable, counted, seed)


def scales_for(partitions: Iterable[GroupProbs], limits: Limits) -> dict[str, float]:
    """Return the factor that brings each action that is over its limit down to it, or raise DataError."""
    # Each limited action's expected count: in rows that also offer an action without a limit, and in others.
    (all_movable, all_fixed), rows = np.zeros((2, len(limits))), 0
    for partition in partitions:
        all_movable += partition.probabilities[partition.counted & partition.movable, :-1].sum(axis=0)
        all_fixed += partition.probabilities[partition.counted & ~partition.movable, :-1].sum(axis=0)
        rows += int(partition.counted.sum())
    scales = {}
    for (action, share), movable, fixed in zip(limits.items(), all_movable, all_fixed, strict=True):
        headroom = share * rows - fixed
        if movable <= headroom + 1e-6:
            continue
        if headroom < 1e-6:  # no probability may be 0
            raise DataError(
                f"max_share gives {action!r} {share:.1%}, but the rows that offer only limited actions "
                f"would alone give it {fixed / rows:.1%} of the batch. Nothing was decided. "
                "Offer them an action without a limit, leave them out, or raise the limit."
            )
        scales[action] = float(headroom / movable)
    return scales


def draw(
    partitions: Iterable[GroupProbs], limits: Limits, scales: Mapping[str, float]
) -> Iterator[DrawnGroups]:
    """Yield a draw for each partition. It also redraws the few earlier rows that were still fractional."""
    carried_numbers, carried_probs = np.zeros(0, np.intp), np.zeros((0, len(limits) + 1))
    for partition in partitions:
        groups = np.tile(np.arange(len(limits) + 1), (len(partition.numbers), 1))
        groups[~partition.movable, -1] = -1
        scaled = share_limits.scaled(partition.probabilities[:, None], groups, limits, scales)[:, 0]
        numbers, probs = (
            np.concatenate([carried_numbers, partition.numbers]),
            np.concatenate([carried_probs, scaled]),
        )
        counted = np.concatenate([np.ones(len(carried_numbers), bool), partition.counted])
        random, together = np.random.default_rng(partition.seed), probs[counted]
        dependent_round(together, random)
        probs[counted] = together
        yield DrawnGroups(numbers, slates.pick(probs, random.random(len(probs))))
        is_fractional = counted & (np.count_nonzero(probs, axis=1) > 1)
        carried_numbers, carried_probs = numbers[is_fractional], probs[is_fractional]


def dependent_round(probabilities: Floats, random: np.random.Generator) -> None:
    """Round probabilities in place, until no two rows are both positive in two columns.

    Column sums and each cell's expected value stay. At most one row for each pair of columns stays uncertain.
    """
    for left, right in combinations(range(probabilities.shape[1]), 2):
        first, second = probabilities[:, left], probabilities[:, right]
        while len(rows := np.flatnonzero((first > 0) & (second > 0))) > 1:
            upper, lower = rows[:-1:2], rows[1::2]
            up, down = np.minimum(second[upper], first[lower]), np.minimum(first[upper], second[lower])
            step = np.where(random.random(len(up)) * (up + down) < down, up, -down)
            first[upper] += step
            second[upper] -= step
            first[lower] -= step
            second[lower] += step
