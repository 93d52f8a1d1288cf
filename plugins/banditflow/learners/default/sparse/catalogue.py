"""Score all items of a catalogue for one observation.

Given the observation, the ridge is linear in an item's tokens and numbers. So the observation is folded into
the weights first, and two products of a matrix and a vector then score all items.
"""

import numpy as np
from scipy import sparse

from banditflow.features.arrays import Features, Matrix
from banditflow.features.hashed import HashingEncoder
from banditflow.features.selection import select_rows
from banditflow.features.sparse import CONSTANT, SparseFeatures, joined_ranges, salted
from banditflow.learners.default.sparse.crosses import (
    MATCH,
    Vector,
    Vocabulary,
    pair_keys,
    positions_in,
    split_weights,
)
from banditflow.learners.encoding import HashingEncoders
from banditflow.learners.items import CatalogueItems

# BLAS leaves a product of this size to one thread. For a larger one, its threads would keep every core busy.
BLOCK_NUMBERS = 100_000
_LAST_TOKEN = np.array([2**32 - 1], np.uint32)


def encode_catalogue(
    encoder: HashingEncoder,
    items: CatalogueItems,
    earlier: tuple[CatalogueItems, SparseFeatures] | None = None,
) -> SparseFeatures:
    """Return the encoded items. Those that an `earlier` version has unchanged are not encoded again."""
    if earlier is None:
        return encoder.encode(items, items.ids)
    earlier_items, encoded = earlier
    rows, is_same = items.rows_in(earlier_items)
    if len(changed := np.flatnonzero(~is_same)):
        rows[changed] = len(encoded) + np.arange(len(changed))
        names = [items.ids[row] for row in changed.tolist()]
        encoded = SparseFeatures.concatenate([encoded, encoder.encode(select_rows(items, changed), names)])
    return encoded if np.array_equal(rows, np.arange(len(encoded))) else encoded.take(rows)


class CatalogueScorer:
    """Gives the ridge's predictions for all of some encoded items, as CrossMatrix would, in 32 bits."""

    def __init__(
        self, items: SparseFeatures, vocabulary: Vocabulary, weights: Vector, encoders: HashingEncoders
    ) -> None:
        self._vocabulary, self._encoders = vocabulary, encoders
        self._tokens, columns = np.unique(items.keys, return_inverse=True)
        entries = items.values, columns.astype(np.int32), items.starts.astype(np.int32)
        self._item_tokens = sparse.csr_array(entries, shape=(len(items), len(self._tokens)))
        self._item_numbers = _in_blocks(items.dense)
        self._item_groups = np.flatnonzero(np.bincount(items.groups)).astype(np.uint16)
        # The columns of the tokens that have weights; -1 for a token that no item has.
        self._pair_columns = positions_in(self._tokens, vocabulary.pairs.astype(np.uint32))
        self._action_columns = positions_in(self._tokens, vocabulary.actions)
        parts = split_weights(weights.astype(np.float32), vocabulary.shapes(encoders))
        self._of_pairs, self._of_dots, self._of_item_tokens, self._of_numbers, self._of_context_tokens = parts
        self._reduction = encoders.action.reduced(np.eye(items.dense.shape[1], dtype=np.float32))

    def predict(self, observation: Features) -> Matrix:
        """Return the prediction for every item."""
        context = self._encoders.context.encode([observation])
        predicted: Matrix = self._item_tokens @ self._token_weights(context)
        if self._item_numbers.shape[1]:
            predicted += (self._number_weights(context) @ self._item_numbers).ravel()[: len(predicted)]
        return predicted

    def _token_weights(self, context: SparseFeatures) -> Matrix:
        """Return what every token of the items is worth in this context."""
        pairs = self._vocabulary.pairs
        weights = np.zeros(len(self._tokens) + 1, np.float32)  # the extra one takes what goes to column -1
        # The pairs are sorted by the context's token, so those of one token lie together.
        starts = pairs.searchsorted(pair_keys(context.keys, np.zeros_like(_LAST_TOKEN)))
        counts = pairs.searchsorted(pair_keys(context.keys, _LAST_TOKEN), "right") - starts
        paired = joined_ranges(starts, counts)
        np.add.at(weights, self._pair_columns[paired], self._of_pairs[paired] * context.values.repeat(counts))

        # A token of the context may also match itself in any field of the items.
        tokens = np.flatnonzero(context.groups != CONSTANT).repeat(len(self._item_groups))
        groups = np.resize(self._item_groups, len(tokens))
        matches = positions_in(pairs, pair_keys(salted(MATCH, context.groups[tokens]), salted(MATCH, groups)))
        columns = np.where(
            matches >= 0, positions_in(self._tokens, salted(context.hashes[tokens], groups)), -1
        )
        np.add.at(weights, columns, self._of_pairs[matches] * context.values[tokens])

        weights[self._action_columns] += self._of_item_tokens @ context.dense[0]
        return weights[:-1]

    def _number_weights(self, context: SparseFeatures) -> Matrix:
        """Return what every dense column of the items is worth in this context."""
        numbers, known = context.dense[0], positions_in(self._vocabulary.contexts, context.keys)
        by_tokens = context.values[known >= 0] @ self._of_context_tokens[known[known >= 0]]
        weights: Matrix = self._reduction @ (self._of_numbers @ numbers + by_tokens)
        for weight, (left, right) in zip(self._of_dots, self._encoders.embedding_pairs, strict=True):
            weights[right.columns] += weight * left.width**0.5 * numbers[left.columns]
        return weights


def _in_blocks(numbers: Matrix) -> Matrix:
    """Return (blocks, columns, items of a block), padded with zeros. BLAS multiplies this layout quickest."""
    size = 2 ** int(np.log2(max(BLOCK_NUMBERS / max(numbers.shape[1], 1), 1)))
    blocks = np.zeros((-(-len(numbers) // size), numbers.shape[1], size), np.float32)
    for block, start in zip(blocks, range(0, len(numbers), size), strict=True):
        block[:, : len(numbers) - start] = numbers[start : start + size].T
    return blocks
