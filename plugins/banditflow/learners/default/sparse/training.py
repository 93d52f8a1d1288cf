"""Fit the sparse model: the ridge, and a dense model beside it if that helps on validation rows."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from banditflow.features.arrays import Floats, Indices, Mask, batch_slices
from banditflow.features.dense import Encoder
from banditflow.features.hashed import HashingEncoder
from banditflow.features.sparse import CONSTANT, NAME, Hashes, SparseFeatures
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.default.dense import training as dense_training
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.default.drift import TimeInputs, drifted_rows
from banditflow.learners.default.reward_model import (
    BOLTZMANN,
    NARROW,
    WIDE,
    effective_weights,
    mean_and_deviation,
    shrinkage,
)
from banditflow.learners.default.sparse.crosses import (
    MANY_ACTIONS,
    Cells,
    CrossMatrix,
    Vocabulary,
    pair_keys,
    positions_in,
)
from banditflow.learners.default.sparse.model import SparseMetadata, SparseModel, dense_view
from banditflow.learners.default.sparse.ridge import SparseRidge
from banditflow.learners.default.tails import excess_of, expected_by_action
from banditflow.learners.encoding import HashingEncoders, InferredSchemas, distinct_taken

PAIR_BYTES, NUMBER_BYTES = 40, 10  # what fitting takes for each pair of tokens, and each number, of a row
VALIDATION_EVERY, MAX_VALIDATION_ROWS = 5, 10_000
MAX_DENSE_ACTIONS, MAX_DENSE_ROWS, DENSE_PILOT_ROWS = 100, 200_000, 20_000
MAX_DENSE_TOKENS, MAX_FIELD_TOKENS = 128, 32
DENSE_LANDMARKS = 128  # few, since the dense model is fitted twice and the ridge holds the detail
MIN_DENSE_SHARE = 0.15
BATCH_ROWS = 2048
TIME_SCALE = 0.1  # of the inputs for time, so that base rates are taken to be equal until rows show otherwise
MAX_FIXED_ACTIONS = 1000


def rows_that_fit(memory_bytes: int, schemas: InferredSchemas, encoders: HashingEncoders) -> int:
    """Return how many examples like the samples of `schemas` can be learned in this much memory."""
    context, action = encoders.context, encoders.action
    context_tokens = context.encode(schemas.context.sample).counts.mean()
    pairs = context_tokens * action.encode(schemas.action.sample).counts.mean()
    numbers = len(context.centre) + context.number_count + action.reduced_width
    return int(memory_bytes / max(PAIR_BYTES * (pairs + 1), NUMBER_BYTES * numbers))


def train(examples: Examples, encoders: HashingEncoders, seed: int) -> SparseModel:
    """Return a model of `examples`."""
    rows, (names, taken), distinct = np.arange(len(examples)), examples.taken, distinct_taken(examples)
    contexts = encoders.context.encode(examples.contexts.observations)
    actions = encoders.action.encode(distinct.rows, distinct.names)
    cells = Cells(contexts, actions, rows, distinct.positions)
    vocabulary, time_inputs = Vocabulary.of(cells, encoders), TimeInputs(examples.periods, taken)
    batches = (time_inputs.matrix(rows[batch]) for batch in batch_slices(len(rows), BATCH_ROWS))
    time = TIME_SCALE * sparse.vstack(list(map(sparse.csr_array, batches)), "csr")
    time_blocks = np.minimum(np.arange(time.shape[1]), 1)  # one for the age, and one for the base rates
    ridge = SparseRidge(CrossMatrix(cells, vocabulary, encoders, training=True), time, time_blocks)
    sample_weight = effective_weights(examples)
    if len(names) > MANY_ACTIONS:
        # In a large catalogue, the first model multiplies the rewards and their noise. Weight the periods by
        # their precision, or the base rates would absorb that gain, and the next model would not learn it.
        sample_weight = sample_weight / time_inputs.noise(examples.reward, sample_weight)
        sample_weight = effective_weights(replace(examples, sample_weight=sample_weight))
    mean, deviation = mean_and_deviation(examples.reward, sample_weight)
    target = (examples.reward - mean) / deviation

    # Fit without the validation rows, which then measure the ridge and show any drift.
    validation = validation_rows(len(examples), seed)
    fit_weight = sample_weight * ~validation
    ridge.tune(target, fit_weight, seed)
    predicted = ridge.fit(target, fit_weight)
    if (excess := excess_of(target, lambda: predicted)) is not None:
        denoised = target - excess + expected_by_action(excess, taken, sample_weight)
        scale = mean_and_deviation(denoised, sample_weight)[1]
        target, deviation = denoised / scale, deviation * scale
        ridge.tune(target, fit_weight, seed)
        predicted = ridge.fit(target, fit_weight)
    by_time, root = time @ ridge.weights[-len(time_blocks) :], np.sqrt(sample_weight[validation])
    ridge_scores, observed = (predicted - by_time)[validation], (target - by_time)[validation]

    def fit_correction(recent: Mask, residual: Floats) -> Floats:
        return ridge.correction(len(residual)).fit(residual, fit_weight[recent])

    # Fit all rows, and correct for the drift.
    periods_ago = time_inputs.periods_ago
    recent = drifted_rows(periods_ago, predicted, target, sample_weight, validation, fit_correction)
    residual = target - ridge.fit(target, sample_weight)
    if recent is not None:
        correction = ridge.correction(recent.sum())
        correction.fit(residual[recent], sample_weight[recent])
        ridge.weights += correction.weights

    # Blend in a dense model, if a pilot fit of it helps on the validation rows.
    dense = _DensePart(examples, encoders.context, contexts, _dense_tokens(encoders.context, contexts), seed)
    shares, newest = (1.0, 0.0), rows[-MAX_DENSE_ROWS:]
    if dense.is_feasible and validation.sum() > 1:
        pilot = dense.train(newest[~validation[newest]][-DENSE_PILOT_ROWS:])
        scores = pilot.score(dense.examples_of(rows[validation]).contexts)[0][:, 0]
        shares = _blend(ridge_scores, pilot.metadata.deviation / deviation * scores, observed, root)
    dense_model = dense.train(newest) if shares[1] else None

    # The coming period's base rate and ages go into the intercept, and into each known action's intercept.
    weights = ridge.weights[: -len(time_blocks)].astype(float)
    ageing, base_rate = TIME_SCALE * ridge.weights[-len(time_blocks) :][:2]
    *ages, new_age = time_inputs.next_ages()
    age_by_name = dict(zip(names, ages, strict=True))
    extra_ages = np.array([age_by_name[name] for name in distinct.names]) - new_age
    intercepts = _positions_of_intercepts(vocabulary, cells, NAME)
    weights[intercepts[intercepts >= 0]] += ageing * extra_ages[intercepts >= 0]
    if (intercept := _positions_of_intercepts(vocabulary, cells, CONSTANT)[0]) >= 0:
        weights[intercept] += base_rate + ageing * new_age

    hashes, positions = np.unique(actions.hashes[actions.groups == NAME], return_inverse=True)
    uses = np.bincount(positions[cells.items], sample_weight).astype(float)
    commonest = np.argsort(-np.bincount(cells.items), kind="stable")[:MAX_FIXED_ACTIONS].tolist()
    versions = Counter(distinct.names)
    fixed = [item for item in commonest if distinct.features[item] and versions[distinct.names[item]] == 1]
    metadata = SparseMetadata(
        mean=mean,
        deviation=deviation,
        reward_range=(examples.reward.min(), examples.reward.max()),
        shares=shares,
        trust=1 - shrinkage(root * ridge_scores, root * observed),
        noise=ridge.noise,
        exploration=WIDE if recent is not None else BOLTZMANN if encoders.action.fields else NARROW,
        name_penalty=ridge.penalties[ridge.blocks[intercepts.max()]],
        remembered=[distinct.names[item] for item in fixed],
    )
    fixed_actions = actions.take(np.array(fixed, np.intp))
    return SparseModel(
        metadata, encoders, vocabulary, weights, hashes, uses, fixed_actions, dense.tokens, dense_model
    )


def validation_rows(count: int, seed: int) -> Mask:
    """Return a mask of rows from all periods, since leaving out more of one would look like a drift."""
    shuffled, validation = count - 1 - np.random.default_rng(seed).permutation(count), np.zeros(count, bool)
    validation[shuffled[VALIDATION_EVERY - 1 :: VALIDATION_EVERY][:MAX_VALIDATION_ROWS]] = True
    return validation


@dataclass(frozen=True)
class _DensePart:
    """The examples as the blended dense model sees them."""

    examples: Examples
    encoder: HashingEncoder
    contexts: SparseFeatures
    tokens: Hashes  # those that get a column
    seed: int

    @property
    def is_feasible(self) -> bool:
        """Whether there are any columns, and a dense model of them fits in time and memory."""
        width = len(self.tokens) + self.encoder.reduced_width
        actions = len(self.examples.taken[0])
        max_width = dense_training.max_inputs(actions, 0, self.examples.memory_bytes // 2)
        return actions <= MAX_DENSE_ACTIONS and 0 < width <= max_width

    def examples_of(self, rows: Indices) -> Examples:
        """Return these rows, with the action that was taken as their whole menu."""
        names, taken = self.examples.taken
        menus, batches = [(name,) for name in names], batch_slices(len(rows), BATCH_ROWS)
        views = [dense_view(self.encoder, self.contexts.take(rows[batch]), self.tokens) for batch in batches]
        observations: Any = np.vstack(views)
        return replace(
            self.examples[rows],
            contexts=Contexts(observations, [menus[number] for number in taken[rows]], [None] * len(rows)),
            chosen=np.zeros_like(rows),
            sample_weight=effective_weights(self.examples)[rows],
            memory_bytes=self.examples.memory_bytes // 2,
        )

    def train(self, rows: Indices) -> DenseModel:
        """Return a dense model of these rows. The tokens' columns stay 0 or 1, as categories do."""
        examples, count = self.examples_of(rows), len(self.tokens)
        columns = Encoder().extended(examples.contexts.observations).columns
        unscaled = [column.model_copy(update={"centre": 0, "scale": 1}) for column in columns[:count]]
        encoder = Encoder(columns=(*unscaled, *columns[count:]), reads_literally=False, reads_merged=True)
        return dense_training.train(examples, self.seed, encoder, DENSE_LANDMARKS)


def _dense_tokens(encoder: HashingEncoder, contexts: SparseFeatures) -> Hashes:
    """Return the tokens of the fields that have few."""
    tokens = [np.zeros(0, np.uint32)]
    for field in encoder.fields:
        if field.kind in ("categories", "tags", "ids"):
            keys, counts = np.unique(contexts.keys[contexts.groups == field.group], return_counts=True)
            if len(keys) <= MAX_FIELD_TOKENS:
                tokens.append(keys[counts > 1])
    return np.unique(np.concatenate(tokens)[:MAX_DENSE_TOKENS])


def _blend(ridge: Floats, dense: Floats, target: Floats, root_weight: Floats) -> tuple[float, float]:
    """Return the shares of two predictions, by non-negative least squares with a prior of a half each.

    They may add up to more than 1, since one model may explain what the other cannot.
    """
    columns = np.column_stack([ridge, dense, target])
    rows = np.vstack([root_weight[:, None] * (columns - columns.mean(axis=0)), [[1, 0, 0.5], [0, 1, 0.5]]])
    shares = nnls(rows[:, :2], rows[:, 2])[0]
    if shares[1] <= MIN_DENSE_SHARE * shares.sum():
        return 1, 0
    ridge_share, dense_share = (shares / min(shares.sum(), 1)).tolist()
    return ridge_share, dense_share


def _positions_of_intercepts(vocabulary: Vocabulary, cells: Cells, group: int) -> Indices:
    """Return, by action, the weight that pairs its token of `group` with the context's constant token."""
    first = cells.contexts.take(np.array([0]))
    keys = pair_keys(first.keys[first.groups == CONSTANT], cells.actions.keys[cells.actions.groups == group])
    return positions_in(vocabulary.pairs, keys)
