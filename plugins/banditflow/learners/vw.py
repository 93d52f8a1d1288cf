"""The learner `vw`: Vowpal Wabbit's --cb_explore_adf, which explores by SquareCB by default.

Users' text never reaches VW's parser: features go by column number or hash, and actions by a hash.
The namespaces are s (the context), e (its long embeddings in full), a (the action's name), f (the action's
features) and m (how well the action matches the context). In s and f, long embeddings are reduced.
"""

import hashlib
import math
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import vowpalwabbit
from pydantic import BaseModel

from banditflow.features.arrays import Features, Floats, Matrix, batch_slices
from banditflow.features.dense import Encoder
from banditflow.features.hashed import COMPONENTS, MIN_HASH, HashingEncoder
from banditflow.features.sparse import CONSTANT, SparseFeatures
from banditflow.learners.base import Contexts, Examples, Learner
from banditflow.learners.encoding import HashingEncoders, InferredSchemas, distinct_eligible

PROBABILITY_CLIP = 1e-3  # a smaller probability gives one row such weight that VW stops adapting
# More weights; and steps that are not normalised, or every number of an embedding would count as a field.
HASHED_OPTIONS = ("-b", "22", "--adaptive", "--invariant")
BATCH_CELLS = 1_000_000


class _ScalingFile(BaseModel):
    """The content of scaling.json: all that a model knows beside VW's weights and the hashing encoders."""

    encoder: Encoder = Encoder()
    action_encoder: Encoder = Encoder()
    reward_scale: float | None = None  # fixed by the first rewards that are not all zero
    rows: int = 0
    earned: float = 0  # the sum of those rows' absolute rewards, scaled
    pace: float = 1  # the share of the learning rate in use
    began_rich: bool = False  # whether it began with HASHED_OPTIONS, which VW cannot change later


class WorkspaceLearner(Learner):
    """A learner that keeps one workspace of Vowpal Wabbit, and continues from its parent's."""

    continues = True
    _workspace: vowpalwabbit.Workspace | None = None

    def __init__(self, options: Mapping[str, Any], seed: int) -> None:
        super().__init__(options, seed)
        self._lock = threading.Lock()  # a workspace is not safe to share between threads


class VowpalWabbitLearner(WorkspaceLearner):
    """Crosses the context with the action's name and features, and learns one example at a time."""

    reads_digests = True
    _scaling = _ScalingFile()
    _hashing: HashingEncoders | None = None  # from the first rows that an Encoder could not read in full

    def learn(self, examples: Examples) -> None:
        self._scaling = scaling = self._scaling.model_copy()
        self._extend_encoders(examples)
        scaling.reward_scale = scaling.reward_scale or float(np.abs(examples.reward).max()) or None
        costs = -examples.reward / (scaling.reward_scale or 1)
        scaling.rows += len(costs)
        scaling.earned += float(np.abs(costs).sum())
        menu_length, old_pace = statistics.median(map(len, examples.contexts.actions)), scaling.pace
        scaling.pace = _learning_rate_factor((scaling.earned + 1) / scaling.rows, menu_length)
        if not self._workspace:
            scaling.began_rich = bool(self._hashing)
            self._workspace = self._open("--random_seed", str(self.seed))
        elif scaling.pace != old_pace:  # VW takes a learning rate only as it opens
            with TemporaryDirectory(prefix="banditflow-") as folder:
                self.save(Path(folder))
                self.load(Path(folder))
        outcomes = zip(examples.chosen, costs, examples.probability.clip(PROBABILITY_CLIP, 1), strict=True)
        for lines, (column, cost, probability) in zip(self._lines(examples.contexts), outcomes, strict=True):
            lines[1 + column] = f"0:{cost:.7g}:{probability:.7g} {lines[1 + column]}"
            self._workspace.learn(lines)

    def probabilities(self, contexts: Contexts) -> Floats:
        assert self._workspace, "learn or load first"
        matrix = np.zeros(contexts.eligible.shape)
        with self._lock:
            for row, lines in zip(matrix, self._lines(contexts), strict=True):
                row[: len(lines) - 1] = self._workspace.predict(lines)
        return matrix

    def save(self, folder: Path) -> None:
        assert self._workspace, "learn or load first"
        self._workspace.save(str(folder / "vw.model"))
        (folder / "scaling.json").write_text(self._scaling.model_dump_json(), encoding="utf-8")
        if self._hashing:
            self._hashing.save(folder)

    def load(self, folder: Path) -> None:
        self._scaling = _ScalingFile.model_validate_json((folder / "scaling.json").read_bytes())
        self._hashing = HashingEncoders.load(folder) if (folder / "fields.json").exists() else None
        self._workspace = self._open("-i", str(folder / "vw.model"))

    def _extend_encoders(self, examples: Examples) -> None:
        """Add the new fields of `examples`. Known ones stay as they are, since weights rest on them."""
        schemas, scaling = InferredSchemas.of(examples, self.options["features"]), self._scaling
        self.feature_notes, self.training_warnings = schemas.report()
        if self._hashing:
            self._hashing = self._hashing.extended(HashingEncoders.fit(schemas))
        elif schemas.is_dense:
            scaling.encoder = scaling.encoder.extended(examples.contexts.observations)
            actions = [features or () for _, features in examples.taken_with_features]
            scaling.action_encoder = scaling.action_encoder.extended(actions)
        else:
            self._hashing = HashingEncoders.fit(schemas)
            if self._workspace:
                self.training_warnings.append(
                    "This model began without text, ids or embeddings, and has little room for them. "
                    "Train from scratch to give it more."
                )

    def _lines(self, contexts: Contexts) -> Iterator[list[str]]:
        """Yield the lines of every context: the shared line, and then a line for each action."""
        encoder, action_encoder = self._scaling.encoder, self._scaling.action_encoder
        width = len(encoder.columns) + 100
        if self._hashing:
            width += (self._hashing.dense_width + 100) * max(map(len, contexts.actions))
        for rows in batch_slices(len(contexts), BATCH_CELLS // width + 1):
            batch = contexts[rows]
            suffixes = _hashed_suffixes(self._hashing, batch) if self._hashing else None
            shared = _dense_features(encoder, batch.observations)
            for observed, menu, features in zip(shared, batch.actions, batch.action_features, strict=True):
                texts = _dense_features(action_encoder, list(features)) if features else [""] * len(menu)
                pairs = zip(map(_action_token, menu), texts, strict=True)
                lines = [f"shared |s {observed}", *(f"|a {token} |f {text}" for token, text in pairs)]
                yield list(map(" ".join, zip(lines, next(suffixes), strict=True))) if suffixes else lines

    def _open(self, *arguments: str) -> vowpalwabbit.Workspace:
        options = self.options
        exploration = {
            "squarecb": f"--squarecb --gamma_scale {options['gamma_scale']}",
            "epsilon_greedy": f"--epsilon {options['epsilon']}",
            "bag": f"--bag {options['policies']} --epsilon {options['epsilon']}",
            "cover": f"--cover {options['policies']} --epsilon {options['epsilon']}",
        }[options["exploration"]]
        # Without the interactions of the context (s) with action (a) and its features (f), VW ignores it.
        common = f"--cb_explore_adf -q sa -q sf -l {options['learning_rate'] * self._scaling.pace} --quiet"
        arguments += ("-q", "ea", *(HASHED_OPTIONS if self._scaling.began_rich else ()))
        return vowpalwabbit.Workspace(arg_list=[*common.split(), *exploration.split(), *arguments])


def _learning_rate_factor(click_rate: float, actions: float) -> float:
    """Return the factor for the learning rate, as a power of 2 so that it seldom changes.

    A step must be small beside the rewards that it is to tell apart, or the last few clicks decide. The best
    action pays at most what all pay together. If that is near 1, the full rate is safe. Otherwise the factor
    soon falls to the order of the click rate.
    """
    factor = max((click_rate * actions) ** 3 * 2, click_rate / 2)
    return 2.0 ** min(round(math.log2(factor)), 0)


def _dense_features(encoder: Encoder, rows: Sequence[Features]) -> Iterator[str]:
    if not encoder.columns:
        return repeat("", len(rows))
    return _numbers(_column_names(len(encoder.columns)), encoder.standardise(encoder.encode(rows)), ".6g")


def _hashed_suffixes(encoders: HashingEncoders, contexts: Contexts) -> Iterator[list[str]]:
    """Yield, for every context, the hashed features to append to its shared line and to each action's."""
    eligible = distinct_eligible(contexts)
    observed, actions = encoders.context.encode(contexts.observations), encoders.action.encode(eligible.rows)
    shared, texts = _hashed_features(encoders.context, observed), _hashed_features(encoders.action, actions)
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
        match_texts = _numbers(list(matches), np.column_stack([*matches.values()]))
        suffixes = [f"{texts[item]} |m {text}" for item, text in zip(menu.tolist(), match_texts, strict=True)]
        yield [f"{shared[row]} |e {embedded}", *suffixes]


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
    return [{token for token in hashes[start:end] if token >= MIN_HASH} for start, end in spans]


@lru_cache
def _column_names(count: int) -> list[str]:
    return [f"x{column}" for column in range(count)]


@lru_cache(maxsize=100_000)
def _action_token(action: str) -> str:
    return "a" + hashlib.sha256(action.encode()).hexdigest()[:16]
