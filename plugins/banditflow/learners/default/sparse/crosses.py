"""Every feature of the context times every feature of the action, as a matrix that is never formed.

Pairs of tokens are sparse columns. Numbers and embeddings meet the other side's commonest tokens, and each
other, through two dense matrices of weights. Embeddings of one length also give their dot product.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from banditflow.features.arrays import Indices
from banditflow.features.hashed import CONSTANT, GROUPS, OTHER, HashingEncoder
from banditflow.features.sparse import Groups, Hashes, SparseFeatures, runs, salted

MAX_PAIRS = 4_000_000  # that have weights; and as many again in each dense matrix
PAIRS_AT_ONCE, CELLS_AT_ONCE = 1_000_000, 500_000
FEW_TOKENS = 300
SHARED = np.uint32(2**32 - 1)  # stands for any word that both sides have
Keys = NDArray[np.uint64]
Vector = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Cells:
    """Contexts, actions, and which of them meet."""

    seen: SparseFeatures
    actions: SparseFeatures
    rows: Indices
    items: Indices

    @property
    def sizes(self) -> Indices:
        return np.asarray(self.seen.counts[self.rows] * self.actions.counts[self.items])

    def pairs(self) -> Iterator[tuple[Indices, Keys, Vector, Groups, Groups]]:
        """Each pair's cell, key and value, and the groups of its two tokens; some cells at a time."""
        seen, actions, ends = self.seen, self.actions, self.sizes.cumsum()
        cuts = ends.searchsorted(np.arange(PAIRS_AT_ONCE, ends[-1], PAIRS_AT_ONCE))
        for some in np.split(np.arange(len(ends)), cuts):
            rows = self.rows[some]
            cells, left = some.repeat(seen.counts[rows]), runs(seen.starts[rows], seen.counts[rows])
            each = actions.counts[self.items[cells]]
            right, cells, left = (
                runs(actions.starts[self.items[cells]], each),
                cells.repeat(each),
                left.repeat(each),
            )
            values, ours, theirs = (
                seen.values[left] * actions.values[right],
                seen.groups[left],
                actions.groups[right],
            )
            yield cells, _paired(seen.keys[left], actions.keys[right]), values, ours, theirs
            if len(same := np.flatnonzero((seen.hashes[left] == actions.hashes[right]) & (ours != CONSTANT))):
                ours, theirs = ours[same], theirs[same]
                yield (
                    cells[same],
                    _paired(salted(SHARED, ours), salted(SHARED, theirs)),
                    values[same],
                    ours,
                    theirs,
                )


@dataclass(frozen=True)
class Columns:
    """What has weights. Each array is sorted."""

    pairs: Keys
    seen: Hashes  # the tokens of contexts that meet the actions' numbers
    actions: Hashes

    @classmethod
    def of(cls, cells: Cells, reader: HashingEncoder, action_reader: HashingEncoder) -> "Columns":
        # An id that one row alone has could only be remembered, not learned from.
        ids = [OTHER, *(field.group for field in reader.fields if field.kind in ("ids", "categories"))]
        keys, counts = np.unique(cells.seen.keys[np.isin(cells.seen.groups, ids)], return_counts=True)
        lone = keys[counts == 1]
        pairs, counts = _counted(np.concatenate([keys for _, keys, *_ in cells.pairs()]))
        counts[places_in(lone, (pairs >> 32).astype(np.uint32)) >= 0] = 0
        seen, uses = _counted(cells.seen.keys.copy())
        uses[places_in(lone, seen) >= 0] = 0
        taken = np.bincount(cells.items, minlength=len(cells.actions)).repeat(cells.actions.counts)
        actions, places = np.unique(cells.actions.keys, return_inverse=True)
        widths = len(action_reader.column_groups(narrow=True)), len(reader.centre)
        most = [MAX_PAIRS // width if width else 0 for width in widths]
        return cls(
            _commonest(pairs, counts, MAX_PAIRS),
            _commonest(seen, uses, most[0]),
            _commonest(actions, np.bincount(places, taken), most[1]),
        )


class Crosses:
    """Weights are one vector: those of the pairs, the dot products, and the two dense matrices."""

    def __init__(
        self, cells: Cells, columns: Columns, reader: HashingEncoder, action_reader: HashingEncoder
    ) -> None:
        self._cells, self._columns, self._readers = cells, columns, (reader, action_reader)
        self._dense, self._narrow = cells.seen.dense, action_reader.narrow(cells.actions.dense)
        self._seen = _matrix(cells.seen, columns.seen, FEW_TOKENS)
        self._actions = _matrix(cells.actions, columns.actions, FEW_TOKENS)
        meeting = reader.meeting(action_reader)
        self._dots = np.zeros((len(cells.rows), len(meeting)), np.float32)
        for place, (ours, theirs) in enumerate(meeting):
            sides = self._dense[:, ours.columns], cells.actions.dense[:, theirs.columns]
            self._dots[:, place] = self._products(*sides, exact=True) * ours.width**0.5
        width, narrow = self._dense.shape[1], self._narrow.shape[1]
        self._shapes = [(len(columns.actions), width), (narrow, width), (len(columns.seen), narrow)]
        self._ends = np.cumsum(
            [len(columns.pairs), len(meeting), *(tall * wide for tall, wide in self._shapes)]
        )
        self._pairs: Any = None

    def once(self, weights: Vector) -> Vector:
        """As `times`, for cells that are scored only once."""
        scores = self._dense_times(weights)
        for cells, keys, values, *_ in self._cells.pairs():
            places = places_in(self._columns.pairs, keys)
            scores += np.bincount(cells, np.where(places >= 0, weights[places] * values, 0), len(scores))
        return scores

    def prepare(self) -> NDArray[np.int32]:
        """For `times` and `back`. Gives each weight's block: one for each two fields that meet."""
        (reader, action_reader), columns, cells = self._readers, self._columns, self._cells
        if isinstance(self._seen, _FewRows) or isinstance(self._actions, _FewRows):
            self._seen, self._actions = (
                _matrix(cells.seen, columns.seen),
                _matrix(cells.actions, columns.actions),
            )
        ours, theirs = reader.column_groups(narrow=False), action_reader.column_groups(narrow=True)
        stride = action_reader.groups + len(theirs) + GROUPS
        blocks, parts = np.zeros(len(columns.pairs), np.int32), []
        for own, keys, values, left, right in cells.pairs():
            known = (places := places_in(columns.pairs, keys)) >= 0
            is_shared = (keys[:1] >> 32 == salted(SHARED, left[:1])).all()
            blocks[places[known]] = 2 * (left[known].astype(np.int32) * stride + right[known]) + is_shared
            parts.append((values[known], own[known].astype(np.int32), places[known].astype(np.int32)))
        values, *where = map(np.concatenate, zip(*parts, strict=True))
        parts.clear()
        self._pairs = sparse.csr_array((values, where), shape=(len(cells.rows), len(columns.pairs)))
        crossed = [
            ours * stride + _groups(cells.actions, columns.actions)[:, None],
            ours * stride + theirs[:, None],
            _groups(cells.seen, columns.seen)[:, None] * stride + theirs,
        ]
        dots = 1 + 2 * (stride - 1) + np.zeros(self._dots.shape[1], int)
        every = np.concatenate([blocks, dots, *(2 * each.ravel() for each in crossed)], dtype=np.int32)
        used = np.bincount(every) > 0
        return np.asarray((used.cumsum(dtype=np.int32) - 1)[every])

    def of_rows(self, rows: slice) -> "Crosses":
        """Once prepared, with one cell for each row."""
        some, items = copy(self), self._cells.items[rows]
        some._cells = replace(self._cells, rows=np.arange(len(items)), items=items)
        some._dense, some._seen, some._dots, some._pairs = (
            each[rows] for each in (self._dense, self._seen, self._dots, self._pairs)
        )
        return some

    def times(self, weights: Vector) -> Vector:
        return np.asarray(self._pairs @ weights[: self._ends[0]] + self._dense_times(weights))

    def back(self, vector: Vector, power: int = 1) -> Vector:
        """The transpose times a vector. With a `power` of 2, that of the matrix's squares."""
        items, count = self._cells.items, len(self._cells.items)

        def raised(matrix: Any) -> Any:
            return matrix if power == 1 else matrix * matrix

        parts = [raised(self._pairs).T @ vector, vector @ raised(self._dots)]
        spread = sparse.csc_array((vector, items, np.arange(count + 1)), shape=(len(self._narrow), count))
        if self._dense.shape[1]:
            by_item = spread @ raised(self._dense)
            parts += [raised(self._actions).T @ by_item, raised(self._narrow).T @ by_item]
        if self._narrow.shape[1]:
            parts.append((raised(self._seen).T @ spread.T) @ raised(self._narrow))
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)

    def _dense_times(self, weights: Vector) -> Vector:
        _, dots, *flat, _ = np.split(weights, self._ends)
        by_token, by_number, of_seen = map(np.reshape, flat, self._shapes)
        scores = self._dots @ dots
        if self._dense.shape[1]:
            scores += self._products(self._dense, self._actions @ by_token + self._narrow @ by_number)
        if self._narrow.shape[1]:
            scores += self._products(self._seen @ of_seen, self._narrow)
        return np.asarray(scores)

    def _products(self, by_row: Vector, by_item: Vector, *, exact: bool = False) -> Vector:
        rows, items, step = self._cells.rows, self._cells.items, CELLS_AT_ONCE // by_row.shape[1] + 1
        some = (slice(start, start + step) for start in range(0, len(rows), step))
        kind = float if exact else None
        return np.concatenate(
            [np.einsum("ij,ij->i", by_row[rows[each]], by_item[items[each]], dtype=kind) for each in some]
        )


def places_in(known: NDArray[Any], keys: NDArray[Any]) -> Indices:
    """Of keys in a sorted array; -1 for one that it lacks."""
    if not len(known):
        return np.full(len(keys), -1)
    places = np.minimum(known.searchsorted(keys), len(known) - 1)
    return np.where(known[places] == keys, places, -1)


def _paired(ours: Hashes, theirs: Hashes) -> Keys:
    return np.asarray(ours.astype(np.uint64) << 32 | theirs, np.uint64)


def _counted(keys: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """As np.unique, without a copy: it sorts its argument."""
    keys.sort()
    firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return keys[firsts], np.diff(firsts, append=len(keys))


def _commonest(keys: NDArray[Any], counts: NDArray[Any], most: int) -> NDArray[Any]:
    keys, counts = keys[counts > 0], counts[counts > 0]
    return keys if len(keys) <= most else keys[np.sort(np.argsort(-counts, kind="stable")[:most])]


class _FewRows:
    """Multiplies as a sparse matrix does. Making one of those takes longer than one request's products."""

    def __init__(self, values: Vector, places: Indices, starts: Indices) -> None:
        self._values, self._places, self._starts = values, places, starts

    def __matmul__(self, weights: Vector) -> Vector:
        # No row is empty, since each has the constant.
        return np.add.reduceat(self._values[:, None] * weights[self._places], self._starts[:-1])


def _matrix(read: SparseFeatures, tokens: Hashes, few: int = 0) -> Any:
    if not len(tokens):
        return np.zeros((len(read), 0), np.float32)
    places = places_in(tokens, read.keys)
    entries = read.values * (places >= 0), np.maximum(places, 0), read.starts
    if len(places) <= few:
        return _FewRows(*entries)
    return sparse.csr_array(entries, shape=(len(read), len(tokens)))


def _groups(read: SparseFeatures, tokens: Hashes) -> Indices:
    groups, places = np.zeros(len(tokens), np.intp), places_in(tokens, read.keys)
    groups[places[places >= 0]] = read.groups[places >= 0]
    return groups
