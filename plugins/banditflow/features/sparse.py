"""Rows as a Reader gives them: tokens, which are hashes of words, ids and the like; and numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditflow.caching import cached_property
from banditflow.features.arrays import Indices
from banditflow.features.dense import Matrix

Hashes = NDArray[np.uint32]
Groups = NDArray[np.uint16]


@dataclass(frozen=True)
class SparseFeatures:
    counts: Indices  # of each row's tokens
    groups: Groups  # tokens of one field and sort share a group
    hashes: Hashes
    values: Matrix
    numbers: Matrix  # as given, with NaN for the missing
    dense: Matrix  # the numbers and then the embeddings, standardised

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def starts(self) -> Indices:
        return np.concatenate([[0], self.counts.cumsum()])

    @cached_property
    def keys(self) -> Hashes:
        """One word in two fields is two tokens."""
        return salted(self.hashes, self.groups)

    @property
    def owners(self) -> Indices:
        return np.arange(len(self)).repeat(self.counts)

    def take(self, rows: Indices) -> "SparseFeatures":
        counts = self.counts[rows]
        own = runs(self.starts[rows], counts)
        return SparseFeatures(
            counts, self.groups[own], self.hashes[own], self.values[own], self.numbers[rows], self.dense[rows]
        )

    @staticmethod
    def joined(parts: Sequence["SparseFeatures"]) -> "SparseFeatures":
        names = SparseFeatures.__dataclass_fields__
        return SparseFeatures(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


def salted(hashes: Hashes | np.uint32, groups: Groups) -> Hashes:
    return np.asarray(hashes ^ (groups * np.uint32(0x9E3779B1)))


def runs(starts: Indices, lengths: Indices) -> Indices:
    """Ranges, end to end."""
    return np.asarray(np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths))
