"""Hold a batch to `max_share`, with one chunk of its rows in memory at a time.

1. Each model's prices are set on a sample of the batch, so that a limited action goes where it gains most.
2. Every row is scored. An action that is still over its limit has all its probabilities scaled down.
3. The rows are drawn together, so that the limit holds for the count and not only on average.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditflow.config.experiment import Experiment
from banditflow.errors import DataError
from banditflow.features.arrays import Floats, Indices
from banditflow.learners import share_limits
from banditflow.serving import slates
from banditflow.serving.decider import Decider, PlannedRows
from banditflow.serving.requests import DecisionRequest
from banditflow.serving.resolved_request import contexts_of
from banditflow.store.batch_limits import BatchLimits

SAMPLED_CELLS = 200_000  # rows times actions


class LimitedBatch:
    """A batch under share limits. Call `set_prices`, `score` for each chunk, `draw`, and `plans`."""

    def __init__(self, decider: Decider, experiment: Experiment, scratch: Path) -> None:
        self._decider, self._name, self._scratch = decider, experiment.name, scratch
        self.record = BatchLimits(max_share=experiment.max_share)
        self._chunk_sizes: list[int] = []
        self._row_count = 0  # rows outside the holdout
        # Each limited action's expected count: movable in rows that also offer an unlimited action, or fixed.
        self._movable, self._fixed = np.zeros((2, len(experiment.max_share)))

    def set_prices(self, sample: Sequence[DecisionRequest]) -> None:
        """Set the models' prices. The sample must be shuffled: with long menus, only its start counts."""
        batch = self._decider.resolve([row for row in sample if not self._decider.holds_out(row)])
        if batch:
            rows = SAMPLED_CELLS // max(len(resolved.menu) for resolved in batch)
            self.record.prices = self._decider.set_prices(contexts_of(batch[:rows]))

    def score(self, requests: Sequence[DecisionRequest]) -> None:
        """Score the next chunk, and save its probabilities on disk."""
        contexts = contexts_of(self._decider.resolve(requests))
        joint = self._decider.joint(contexts)
        groups = share_limits.groups_of(contexts, self.record.max_share)
        counted = np.array([not self._decider.holds_out(request) for request in requests])
        limited_probs = self._group_probabilities(joint, groups)[:, :-1]
        movable = (groups == len(self.record.max_share)).any(axis=1)
        self._movable += limited_probs[counted & movable].sum(axis=0)
        self._fixed += limited_probs[counted & ~movable].sum(axis=0)
        self._row_count += int(counted.sum())
        ids = "\n".join([self._name, *(str(request.event_id) for request in requests)])
        seed = np.frombuffer(hashlib.sha256(ids.encode()).digest(), np.uint32)
        np.savez(self._file(len(self._chunk_sizes)), joint=joint, groups=groups, counted=counted, seed=seed)
        self._chunk_sizes.append(len(requests))

    def draw(self) -> None:
        """Choose for each row a limited action, or the others as a group. This may raise DataError."""
        self.record.scales = self._scales()
        # Each row's group, on disk. A row that its chunk leaves undecided is drawn again with the next chunk.
        self._drawn = np.memmap(self._scratch / "drawn", np.int32, "w+", shape=max(sum(self._chunk_sizes), 1))
        rows, open_probs = np.zeros(0, np.intp), np.zeros((0, len(self.record.max_share) + 1))
        for start, joint, groups, counted, seed in self._chunks():
            chunk_probs, random = self._group_probabilities(joint, groups), np.random.default_rng(seed)
            # Any group will do for held-out rows. The other rows are overwritten below.
            self._drawn[start : start + len(chunk_probs)] = chunk_probs.argmax(axis=1)
            rows = np.concatenate([rows, start + np.flatnonzero(counted)])
            open_probs = np.concatenate([open_probs, chunk_probs[counted]])
            dependent_round(open_probs, random)
            self._drawn[rows] = slates.pick(open_probs, random.random(len(rows)))
            still_open = np.count_nonzero(open_probs, axis=1) > 1
            rows, open_probs = rows[still_open], open_probs[still_open]

    def plans(self, timestamp: float) -> Iterator[PlannedRows]:
        """Yield what `draw` has settled, for each chunk in order."""
        for start, joint, groups, _, _ in self._chunks():
            drawn_groups = self._drawn[start : start + len(groups), None]
            yield PlannedRows(joint, allowed=groups == drawn_groups, timestamp=timestamp)

    def _scales(self) -> dict[str, float]:
        """Return the factor that brings each action down to its limit, for those that are over it."""
        scales = {}
        for (action, share), movable, fixed in zip(
            self.record.max_share.items(), self._movable, self._fixed, strict=True
        ):
            headroom = share * self._row_count - fixed
            if movable <= headroom + 1e-6:
                continue
            if headroom < 1e-6:  # no probability may be 0
                raise DataError(
                    f"max_share gives {action!r} {share:.1%}, but the rows that offer only limited actions "
                    f"would alone give it {fixed / self._row_count:.1%} of the batch. Nothing was decided. "
                    "Offer them an action without a limit, leave them out, or raise the limit."
                )
            scales[action] = headroom / movable
        return scales

    def _chunks(self) -> Iterator[tuple[int, Floats, Indices, NDArray[np.bool_], NDArray[np.uint32]]]:
        """Yield each chunk's first row, and what `score` saved of it, with the scales applied."""
        start, record = 0, self.record
        for number, size in enumerate(self._chunk_sizes):
            with np.load(self._file(number)) as saved:
                groups = saved["groups"]
                joint = share_limits.scaled(saved["joint"], groups, record.max_share, record.scales)
                yield start, joint, groups, saved["counted"], saved["seed"]
            start += size

    def _group_probabilities(self, joint: Floats, groups: Indices) -> Floats:
        """Return each row's probability of each limited action, and last that of all other actions."""
        mixture = joint.sum(axis=1)
        return np.column_stack(
            [(mixture * (groups == group)).sum(axis=1) for group in range(len(self.record.max_share) + 1)]
        )

    def _file(self, number: int) -> Path:
        return self._scratch / f"{number}.npz"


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
