"""Write contexts in Vowpal Wabbit's text format.

Users' text never reaches VW's parser: features go by column number or hash, and actions by a hash.
The namespaces are s (the context), e (its long embeddings in full), a (the action's name), f (the action's
features) and m (how well the action matches the context). In s and f, long embeddings are reduced.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, repeat

import numpy as np

from banditflow.features.arrays import Features, Matrix, batch_slices
from banditflow.features.dense import Encoder
from banditflow.features.hashed import COMPONENTS, CONSTANT, LEAST_HASH, HashingEncoder
from banditflow.features.sparse import SparseFeatures
from banditflow.learners.base import Contexts
from banditflow.learners.feature_types import HashingEncoders
from banditflow.learners.items import distinct_eligible

BATCH_CELLS = 1_000_000


def write_contexts(
    contexts: Contexts, encoder: Encoder, action_encoder: Encoder, hashing: HashingEncoders | None
) -> Iterator[list[str]]:
    """Yield the lines of every context: the shared line, and then a line for each action."""
    width = len(encoder.columns) + 100
    if hashing:
        width += (hashing.dense_width + 100) * max(map(len, contexts.actions))
    for rows in batch_slices(len(contexts), BATCH_CELLS // width + 1):
        batch = contexts[rows]
        endings = _hashed_endings(hashing, batch) if hashing else None
        shared = _dense_features(encoder, batch.observations)
        for observed, menu, features in zip(shared, batch.actions, batch.action_features, strict=True):
            described = _dense_features(action_encoder, list(features)) if features else repeat("")
            lines = [f"shared |s {observed}"]
            lines += [
                f"|a {_action_token(name)} |f {text}" for name, text in zip(menu, described, strict=False)
            ]
            yield list(map(" ".join, zip(lines, next(endings), strict=True))) if endings else lines


def _dense_features(encoder: Encoder, rows: Sequence[Features]) -> Iterator[str]:
    if not encoder.columns:
        return repeat("", len(rows))
    return _numbers(_column_names(len(encoder.columns)), encoder.standardise(encoder.encode(rows)), ".6g")


def _hashed_endings(encoders: HashingEncoders, contexts: Contexts) -> Iterator[list[str]]:
    """Yield, for every context, how its shared line goes on, and then how each action's line does."""
    eligible = distinct_eligible(contexts)
    observed, actions = encoders.context.encode(contexts.observations), encoders.action.encode(eligible.rows)
    shared, action_texts = (
        _hashed_features(encoders.context, observed),
        _hashed_features(encoders.action, actions),
    )
    context_words, action_words = _word_sets(observed), _word_sets(actions)
    long = encoders.context.long_embeddings
    names = [f"e{field.group}_{position}" for field in long for position in range(field.width)]
    embeddings = np.hstack([observed.dense[:, :0], *(observed.dense[:, field.columns] for field in long)])
    menus = np.split(eligible.positions, np.cumsum(list(map(len, contexts.actions)))[:-1])
    pairs, dense = encoders.embedding_pairs, observed.dense.astype(float)
    for row, (embedded, menu) in enumerate(zip(_numbers(names, embeddings), menus, strict=True)):
        matches = {"same": np.sqrt([len(context_words[row] & action_words[item]) for item in menu.tolist()])}
        for left, right in pairs:
            products = actions.dense[menu, right.columns] @ dense[row, left.columns]
            matches[f"d{left.group}_{right.group}"] = products * left.width**0.5
        by_item = zip(
            menu.tolist(), _numbers(list(matches), np.column_stack([*matches.values()])), strict=True
        )
        yield [
            f"{shared[row]} |e {embedded}",
            *(f"{action_texts[item]} |m {match}" for item, match in by_item),
        ]


def _hashed_features(encoder: HashingEncoder, rows: SparseFeatures) -> list[str]:
    # Numbers are named by their field's group, which stays the same when fields are added.
    names = [f"n{field.group}_{n}" for field in encoder.fields for n in range(min(field.width, COMPONENTS))]
    tokens = zip(rows.groups.tolist(), rows.keys.tolist(), rows.values.tolist(), strict=True)
    texts = ["" if group == CONSTANT else f"t{key:x}:{value:.3g}" for group, key, value in tokens]
    by_row = zip(pairwise(rows.starts.tolist()), _numbers(names, encoder.reduced(rows.dense)), strict=True)
    return [" ".join([*texts[start:end], numbers]) for (start, end), numbers in by_row]


def _numbers(names: list[str], matrix: Matrix, precision: str = ".4g") -> Iterator[str]:
    """Yield every row as `name:value` pairs, without its zeros."""
    for row in matrix:
        pairs = zip(names, row.tolist(), strict=True)
        yield " ".join([f"{name}:{value:{precision}}" for name, value in pairs if value])


def _word_sets(rows: SparseFeatures) -> list[set[int]]:
    hashes, spans = rows.hashes.tolist(), pairwise(rows.starts.tolist())
    return [{token for token in hashes[start:end] if token >= LEAST_HASH} for start, end in spans]


@lru_cache
def _column_names(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


@lru_cache(maxsize=100_000)
def _action_token(action: str) -> str:
    return "a" + hashlib.sha256(action.encode()).hexdigest()[:16]
