"""Every feature of the context times every feature of the action, as a matrix that is never formed.

A row of that matrix is a cell: one context with one action. "Left" is the context's side of a product, and
"right" the action's. Pairs of tokens are sparse columns. Numbers and embeddings are crossed with the
other side's commonest tokens, and with each other, through dense matrices of weights.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from banditflow.features.arrays import Indices, batch_slices
from banditflow.features.hashed import GROUPS_PER_FIELD
from banditflow.features.sparse import (
    CONSTANT,
    NAME,
    OTHER,
    Groups,
    Hashes,
    SparseFeatures,
    joined_ranges,
    salted,
)
from banditflow.learners.encoding import HashingEncoders

MAX_PAIRS = 4_000_000  # that have weights; and as many weights again in each dense matrix
BATCH_PAIRS, BATCH_CELLS = 1_000_000, 500_000
FEW_TOKENS = 300
# Among so many actions, a name needs so many uses for a weight of its own, and for weights by context.
MANY_ACTIONS, INTERCEPT_USES, CROSSED_USES = 1000, 2, 5
MATCH = np.uint32(2**32 - 1)  # the token that stands for any word that both sides have
PairKeys = NDArray[np.uint64]
Vector = NDArray[np.floating[Any]]


class TokenPairs(NamedTuple):
    """Products of a context's token and an action's token. Every array is (pairs,)."""

    cells: Indices
    keys: PairKeys
    values: Vector
    left_groups: Groups
    right_groups: Groups


@dataclass(frozen=True)
class Cells:
    """Encoded contexts and actions, and the pairs of them to score."""

    contexts: SparseFeatures
    actions: SparseFeatures
    rows: Indices  # (cells,) positions in `contexts`
    items: Indices  # (cells,) positions in `actions`

    def pairs(self) -> Iterator[TokenPairs]:
        """Yield the pairs of some cells at a time, and after each batch its matches of equal tokens."""
        contexts, actions = self.contexts, self.actions
        ends = (contexts.counts[self.rows] * actions.counts[self.items]).cumsum()
        cuts = ends.searchsorted(np.arange(BATCH_PAIRS, ends[-1], BATCH_PAIRS))
        for batch in np.split(np.arange(len(ends)), cuts):
            rows = self.rows[batch]
            cells = batch.repeat(contexts.counts[rows])
            left = joined_ranges(contexts.starts[rows], contexts.counts[rows])
            repeats = actions.counts[self.items[cells]]
            right = joined_ranges(actions.starts[self.items[cells]], repeats)
            cells, left = cells.repeat(repeats), left.repeat(repeats)
            keys = pair_keys(contexts.keys[left], actions.keys[right])
            values, groups = contexts.values[left] * actions.values[right], contexts.groups[left]
            yield (pairs := TokenPairs(cells, keys, values, groups, actions.groups[right]))
            same = np.flatnonzero((contexts.hashes[left] == actions.hashes[right]) & (groups != CONSTANT))
            if len(same):
                left_groups, right_groups = groups[same], pairs.right_groups[same]
                keys = pair_keys(salted(MATCH, left_groups), salted(MATCH, right_groups))
                yield TokenPairs(cells[same], keys, values[same], left_groups, right_groups)


@dataclass(frozen=True)
class Vocabulary:
    """The keys that have weights. Every array is sorted."""

    pairs: PairKeys
    contexts: Hashes  # the contexts' tokens that are crossed with the actions' dense columns
    actions: Hashes  # the actions' tokens that are crossed with the contexts' dense columns

    @classmethod
    def of(cls, cells: Cells, encoders: HashingEncoders) -> Self:
        """Return the commonest keys of the training cells."""
        contexts, actions = cells.contexts, cells.actions
        # An id that one row alone has could only be memorised, not learned from.
        id_groups = [field.group for field in encoders.context.fields if field.kind in ("ids", "categories")]
        ids, counts = _count_in_place(contexts.keys[np.isin(contexts.groups, [OTHER, *id_groups])])
        lone_ids = ids[counts == 1]
        pairs, pair_counts = _count_in_place(np.concatenate([batch.keys for batch in cells.pairs()]))
        pair_counts[positions_in(lone_ids, (pairs >> 32).astype(np.uint32)) >= 0] = 0
        left, left_counts = _count_in_place(contexts.keys.copy())
        left_counts[positions_in(lone_ids, left) >= 0] = 0
        right, positions = np.unique(actions.keys, return_inverse=True)
        uses = np.bincount(cells.items, minlength=len(actions)).repeat(actions.counts)
        right_counts = np.bincount(positions, uses)
        names = np.unique(actions.keys[actions.groups == NAME])
        if encoders.action.fields and len(names) > MANY_ACTIONS:
            # Weights for items that were hardly shown would fit the noise, and hide what their features say.
            name_uses = right_counts[right.searchsorted(names)]
            is_intercept = pairs >> 32 == contexts.keys[contexts.groups == CONSTANT][0]
            min_uses = np.where(is_intercept, min(INTERCEPT_USES, name_uses.max()), CROSSED_USES)
            named = positions_in(names, pairs.astype(np.uint32))
            pair_counts[(named >= 0) & (name_uses[named] < min_uses)] = 0
            right_counts[right.searchsorted(names[name_uses < CROSSED_USES])] = 0
        widths = encoders.action.reduced_width, len(encoders.context.centre)
        max_left, max_right = (MAX_PAIRS // width if width else 0 for width in widths)
        return cls(
            _commonest(pairs, pair_counts, MAX_PAIRS),
            _commonest(left, left_counts, max_left),
            _commonest(right, right_counts, max_right),
        )

    def shapes(self, encoders: HashingEncoders) -> list[tuple[int, ...]]:
        """Return the shapes of the five parts of the weights, which CrossMatrix lists."""
        left_width, right_width = len(encoders.context.centre), encoders.action.reduced_width
        return [
            (len(self.pairs),),
            (len(encoders.embedding_pairs),),
            (len(self.actions), left_width),
            (right_width, left_width),
            (len(self.contexts), right_width),
        ]


def split_weights(weights: Vector, shapes: list[tuple[int, ...]]) -> list[Vector]:
    """Return the parts of the weights, as views of these shapes."""
    edges = pairwise(accumulate(map(prod, shapes), initial=0))
    return [weights[start:end].reshape(shape) for (start, end), shape in zip(edges, shapes, strict=True)]


class CrossMatrix:
    """The (cells, weights) matrix of all products. The weights are one vector, in five parts:

    1. the pairs of tokens;
    2. the dot products of embeddings that have one length;
    3. (action tokens, context columns);
    4. (action columns, context columns);
    5. (context tokens, action columns). An action's long embeddings are reduced in parts 4 and 5.
    """

    def __init__(
        self, cells: Cells, vocabulary: Vocabulary, encoders: HashingEncoders, *, training: bool
    ) -> None:
        self._cells, self._vocabulary, self._encoders = cells, vocabulary, encoders
        self._left_dense = cells.contexts.dense
        self._right_dense = encoders.action.reduced(cells.actions.dense)
        self._left_tokens = _token_matrix(cells.contexts, vocabulary.contexts, training)
        self._right_tokens = _token_matrix(cells.actions, vocabulary.actions, training)
        embedding_pairs = encoders.embedding_pairs
        self._dots = np.zeros((len(cells.rows), len(embedding_pairs)), np.float32)
        for column, (left, right) in enumerate(embedding_pairs):
            sides = self._left_dense[:, left.columns], cells.actions.dense[:, right.columns]
            self._dots[:, column] = self._dot_by_cell(*sides, dtype=float) * left.width**0.5
        self._shapes = vocabulary.shapes(encoders)
        self._pairs: Any = None  # (cells, pairs), in training

    def score(self, weights: Vector) -> Vector:
        """Return the matrix times `weights`, without building the sparse matrix of pairs."""
        scores = self._dense_matvec(weights)
        for cells, keys, values, *_ in self._cells.pairs():
            positions = positions_in(self._vocabulary.pairs, keys)
            terms = np.where(positions >= 0, weights[positions] * values, 0)
            scores += np.bincount(cells, terms, len(scores))
        return scores

    def prepare_for_training(self) -> NDArray[np.int32]:
        """Build the sparse matrix of pairs. Return each weight's block: one for each pair of groups."""
        encoders, vocabulary, cells = self._encoders, self._vocabulary, self._cells
        left = encoders.context.column_groups(reduced=False)
        right = encoders.action.column_groups(reduced=True)
        # A block is 2 * (left group * stride + right group), plus 1 for matches and for dot products.
        stride = encoders.action.group_count + len(right) + GROUPS_PER_FIELD
        pair_blocks, entries = np.zeros(len(vocabulary.pairs), np.int32), []
        for pairs in cells.pairs():
            known = (positions := positions_in(vocabulary.pairs, pairs.keys)) >= 0
            are_matches = (pairs.keys[:1] >> 32 == salted(MATCH, pairs.left_groups[:1])).all()
            groups = pairs.left_groups[known].astype(np.int32) * stride + pairs.right_groups[known]
            pair_blocks[positions[known]] = 2 * groups + are_matches
            coordinates = pairs.cells[known].astype(np.int32), positions[known].astype(np.int32)
            entries.append((pairs.values[known], *coordinates))
        values, *where = map(np.concatenate, zip(*entries, strict=True))
        entries.clear()
        self._pairs = sparse.csr_array((values, where), shape=(len(cells.rows), len(vocabulary.pairs)))
        dense_groups = [
            left * stride + _token_groups(cells.actions, vocabulary.actions)[:, None],
            left * stride + right[:, None],
            _token_groups(cells.contexts, vocabulary.contexts)[:, None] * stride + right,
        ]
        dot_blocks = np.full(self._dots.shape[1], 2 * (stride - 1) + 1)
        dense_blocks = (2 * groups.ravel() for groups in dense_groups)
        blocks = np.concatenate([pair_blocks, dot_blocks, *dense_blocks], dtype=np.int32)
        is_used = np.bincount(blocks) > 0
        return np.asarray((is_used.cumsum(dtype=np.int32) - 1)[blocks])

    def of_rows(self, rows: slice) -> "CrossMatrix":
        """Return some rows of a prepared matrix that has one cell for every context."""
        part, items = copy(self), self._cells.items[rows]
        part._cells = replace(self._cells, rows=np.arange(len(items)), items=items)
        part._left_dense, part._left_tokens = self._left_dense[rows], self._left_tokens[rows]
        part._dots, part._pairs = self._dots[rows], self._pairs[rows]
        return part

    def matvec(self, weights: Vector) -> Vector:
        """Return the prepared matrix times `weights`."""
        return np.asarray(self._pairs @ weights[: len(self._vocabulary.pairs)] + self._dense_matvec(weights))

    def rmatvec(self, vector: Vector, *, squared: bool = False) -> Vector:
        """Return the prepared matrix's transpose, or that of its `squared` entries, times a vector."""
        items, shape = self._cells.items, (len(self._right_dense), len(vector))

        def entries(matrix: Any) -> Any:
            return matrix * matrix if squared else matrix

        parts = [entries(self._pairs).T @ vector, vector @ entries(self._dots)]
        by_action = sparse.csc_array((vector, items, np.arange(len(vector) + 1)), shape=shape)
        if self._left_dense.shape[1]:
            sums = by_action @ entries(self._left_dense)
            parts += [entries(self._right_tokens).T @ sums, entries(self._right_dense).T @ sums]
        if self._right_dense.shape[1]:
            parts.append((entries(self._left_tokens).T @ by_action.T) @ entries(self._right_dense))
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)

    def _dense_matvec(self, weights: Vector) -> Vector:
        """Return what parts 2 to 5 of the weights add to each cell."""
        _, of_dots, of_right_tokens, of_right_dense, of_left_tokens = split_weights(weights, self._shapes)
        scores = self._dots @ of_dots
        if self._left_dense.shape[1]:
            by_action = self._right_tokens @ of_right_tokens + self._right_dense @ of_right_dense
            scores += self._dot_by_cell(self._left_dense, by_action)
        if self._right_dense.shape[1]:
            scores += self._dot_by_cell(self._left_tokens @ of_left_tokens, self._right_dense)
        return np.asarray(scores)

    def _dot_by_cell(self, by_context: Vector, by_action: Vector, dtype: Any = None) -> Vector:
        """Return, for each cell, the dot product of its context's row and its action's row."""
        rows, items, parts = self._cells.rows, self._cells.items, []
        for batch in batch_slices(len(rows), BATCH_CELLS // by_context.shape[1] + 1):
            parts.append(np.einsum("ij,ij->i", by_context[rows[batch]], by_action[items[batch]], dtype=dtype))
        return np.concatenate(parts)


def positions_in(known: NDArray[Any], keys: NDArray[Any]) -> Indices:
    """Return the position of each key in the sorted array `known`, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    positions = np.minimum(known.searchsorted(keys), len(known) - 1)
    return np.where(known[positions] == keys, positions, -1)


def pair_keys(left: Hashes, right: Hashes) -> PairKeys:
    """Return the keys of pairs of tokens."""
    return np.asarray(left.astype(np.uint64) << 32 | right, np.uint64)


def _count_in_place(keys: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """Return the distinct keys and their counts. Unlike np.unique, this sorts its argument and not a copy."""
    keys.sort()
    firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))[: len(keys)]
    return keys[firsts], np.diff(firsts, append=len(keys))


def _commonest(keys: NDArray[Any], counts: NDArray[Any], limit: int) -> NDArray[Any]:
    keys, counts = keys[counts > 0], counts[counts > 0]
    return keys if len(keys) <= limit else keys[np.sort(np.argsort(-counts, kind="stable")[:limit])]


class _SmallCsr:
    """Multiplies as a CSR matrix does. Making one of SciPy's takes longer than one request's products."""

    def __init__(self, values: Vector, columns: Indices, starts: Indices) -> None:
        self._values, self._columns, self._starts = values, columns, starts

    def __matmul__(self, weights: Vector) -> Vector:
        # No row is empty, since all have the constant token.
        return np.add.reduceat(self._values[:, None] * weights[self._columns], self._starts[:-1])


def _token_matrix(rows: SparseFeatures, tokens: Hashes, training: bool) -> Any:
    """Return the values of these tokens, as (rows, tokens)."""
    if not len(tokens):
        return np.zeros((len(rows), 0), np.float32)
    positions = positions_in(tokens, rows.keys)
    entries = rows.values * (positions >= 0), np.maximum(positions, 0), rows.starts
    if len(positions) <= FEW_TOKENS and not training:
        return _SmallCsr(*entries)
    return sparse.csr_array(entries, shape=(len(rows), len(tokens)))


def _token_groups(rows: SparseFeatures, tokens: Hashes) -> Indices:
    groups, positions = np.zeros(len(tokens), np.intp), positions_in(tokens, rows.keys)
    groups[positions[positions >= 0]] = rows.groups[positions >= 0]
    return groups
