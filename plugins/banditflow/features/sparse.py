"""Rows of hashed tokens and numbers, as `HashingEncoder` makes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditflow.features.arrays import Indices, Matrix
from banditflow.runtime import cached_property

Hashes = NDArray[np.uint32]
Groups = NDArray[np.uint16]
# The token groups that belong to no field: a token in every row, an action's name, and all rare keys.
CONSTANT, NAME, OTHER = range(3)


@dataclass(frozen=True)
class SparseFeatures:
    """All rows' tokens end to end, as in a CSR matrix, and their numbers. Models store the arrays by name."""

    counts: Indices  # (rows,) how many tokens each row has
    groups: Groups  # (tokens,) the field and sort of each token, such as the word pairs of a title
    hashes: Hashes  # (tokens,)
    values: Matrix  # (tokens,)
    numbers: Matrix  # (rows, numbers) unscaled, with NaN for the missing
    dense: Matrix  # (rows, columns) the numbers and then the embeddings, standardised

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def starts(self) -> Indices:
        """Where each row's tokens start, and where the last row's end."""
        return np.concatenate([[0], self.counts.cumsum()])

    @cached_property
    def keys(self) -> Hashes:
        """The hashes mixed with their groups, so that one word in two fields is two features."""
        return salted(self.hashes, self.groups)

    def take(self, rows: Indices) -> "SparseFeatures":
        """Return these rows."""
        tokens = joined_ranges(self.starts[rows], self.counts[rows])
        by_token = self.groups[tokens], self.hashes[tokens], self.values[tokens]
        return SparseFeatures(self.counts[rows], *by_token, self.numbers[rows], self.dense[rows])

    @staticmethod
    def concatenate(parts: Sequence["SparseFeatures"]) -> "SparseFeatures":
        """Return the rows of all `parts`."""
        arrays = ([getattr(part, name) for part in parts] for name in ARRAY_NAMES)
        return SparseFeatures(*map(np.concatenate, arrays))


ARRAY_NAMES = tuple(SparseFeatures.__dataclass_fields__)


def salted(hashes: Hashes | np.uint32, groups: Groups) -> Hashes:
    """Return hashes that differ by group."""
    return np.asarray(hashes ^ (groups * np.uint32(0x9E3779B1)))


def joined_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return `range(start, start + length)` for every start and length, end to end."""
    return np.asarray(np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths))
