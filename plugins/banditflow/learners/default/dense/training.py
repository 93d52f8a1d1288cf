"""Fit the default learner's reward model. Structure comes from a sample, and weights from every row."""

import math
from collections.abc import Sequence

import numpy as np

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Encoder, Matrix
from banditflow.learners.base import Examples
from banditflow.learners.default import exploration
from banditflow.learners.default.dense import kernel_search, regression, softmax
from banditflow.learners.default.dense.design import MAX_HEADS, Design
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.kernel_search import Sketch
from banditflow.learners.default.dense.model import DenseModel, tree_inputs
from banditflow.learners.default.dense.regression import Fit, Prior
from banditflow.learners.default.dense.trees import fit_trees, predict_trees
from banditflow.learners.default.drift import Mask, drifted_rows

MAX_LANDMARKS = 512
MAX_WORK = 6e10  # rows times landmarks squared
MAX_SOLVING = 6e9  # heads times inputs cubed
MAX_CELLS = 25_000_000  # of all the heads' matrices together
CELL_BYTES = 40
FIRST_ROUNDS, LAST_ROUNDS, CORRECTION_ROUNDS = 8, 2, 3
EXPECTED_DRIFT = 0.1  # of the weights' variance
# Standard errors that count in an action's favour: of a correction, and of an action that was never taken.
DRIFT_OPTIMISM, NEW_OPTIMISM = 1, 0.5
ERROR_ROWS = 400  # beyond the number of inputs: the contexts at which standard errors are worked out
STANDARD_ERRORS = 2  # no less clear a finding counts towards a predicted reward


def most_inputs(actions: int, shared: int, room: int) -> int:
    """Return how many inputs each action may weigh, within the limits of time and memory."""
    heads, cells = min(actions, MAX_HEADS) + 1, min(MAX_CELLS, room / CELL_BYTES)
    return int(min((MAX_SOLVING / heads) ** (1 / 3), (math.sqrt(shared**2 + 4 * cells / heads) - shared) / 2))


def train(
    examples: Examples, seed: int, encoder: Encoder | None = None, landmarks: int = MAX_LANDMARKS
) -> DenseModel:
    design = Design(examples, encoder)
    schema, sample, count = design.schema, design.sample, len(examples)
    kernel = Kernel.linear(len(design.centre))
    fit = regression.fit(design.sums(sample, kernel), design.prior(0), FIRST_ROUNDS)

    spare = most_inputs(len(schema.actions), schema.crossed_width, examples.memory_bytes) - len(design.centre)
    most = min(landmarks, spare, int(math.sqrt(MAX_WORK / count)))
    sketch = kernel_search.search(design, fit, most, np.random.default_rng(seed))
    if len((kernel := sketch.kernel).landmarks) or len(sample) < count:
        sums = design.sums(design.by_head(np.arange(count)), kernel)
        fit = regression.fit(sums, design.prior(len(kernel.landmarks), sketch.prior), LAST_ROUNDS)

    (residual, advantage), weights = _left_out(design, kernel, fit), design.weights[sample]
    inputs = tree_inputs(design.heads[sample], design.raw(sample), design.action_raw(sample))
    explained = weights @ (design.target[sample] ** 2 - residual**2) / weights.sum()
    trees = fit_trees(inputs, residual, weights, explained, seed)
    ageing, levels, shared = np.split(fit.shared, [1, len(fit.shared) - schema.crossed_width])
    correction = _correction(sketch, residual - predict_trees(trees, inputs) if trees else residual, levels)

    fits, scores = [fit], _on_features(design, kernel, fit.weights)
    scores[:, -1] += ageing * design.next_ages + levels[0]
    bonus = np.zeros_like(scores)
    if correction:
        fits.append(correction)
        scores += _on_features(design, kernel, correction.weights)
        scores[:, -1] += levels[design.timeline.levels].mean() - levels[0]
        # What has changed may now be better where it has not been tried since.
        bonus += DRIFT_OPTIMISM * _errors(design, kernel, [correction])
    errors = _errors(design, kernel, fits)
    bonus[-1] += NEW_OPTIMISM * errors[-1]
    both = np.stack([scores + bonus, errors], axis=1)
    schema.exploration = exploration.WIDE if correction else exploration.NARROW
    # Only the differences between actions are in doubt, so the average reward stays.
    usual, deviations = np.average(advantage, weights=weights), _on_features(design, kernel, fit.deviations)
    deviations[:, -1] += ageing * design.next_ages - usual
    doubt = doubt_of(
        np.sqrt(weights) * (advantage - usual), np.sqrt(weights) * (advantage - usual + residual)
    )
    # The rivals are compared with `fit` alone, and no action is plainly right where nearly all is noise.
    alone = not (trees or correction or schema.crossed_width) and explained > softmax.LEAST_EXPLAINED
    return DenseModel(
        schema,
        kernel,
        weights=both[:, :, :-1],
        intercepts=both[:, :, -1],
        shared=shared,
        trees=trees,
        unproven=(doubt * deviations + bonus, doubt * shared),
        rivals=_rivals(design, kernel, residual) if alone else None,
    )


def doubt_of(guess: Floats, truth: Floats) -> float:
    """Return how much of some predictions fails on rows that were left out, from 0 to 1.

    The marginal likelihood assumes normal noise, so it takes a lone click among rare ones for a pattern.
    """
    agreement, scatter = float(guess @ truth), float(guess**2 @ truth**2)
    if agreement <= STANDARD_ERRORS * math.sqrt(scatter):
        return 1
    return max(1 - agreement / float(guess @ guess) * (1 - STANDARD_ERRORS**2 * scatter / agreement**2), 0)


def _left_out(design: Design, kernel: Kernel, fit: Fit) -> tuple[Floats, Floats]:
    """Leave out each row of the sample. Return its residual, and what its action adds to its prediction."""
    residuals, advantages, levels = [], [], slice(1, len(fit.shared) - design.schema.crossed_width)
    for rows, inputs, shared in design.batches(design.sample, kernel):
        heads = design.heads[rows]
        predicted = fit.predict(heads, inputs) + shared @ fit.shared
        leverage = fit.leverage(heads, inputs, shared, design.weights[rows])
        residuals.append(residual := (design.target[rows] - predicted) / (1 - leverage))
        common = inputs @ fit.common + shared[:, levels] @ fit.shared[levels]
        advantages.append(predicted - common - leverage * residual)
    return np.concatenate(residuals), np.concatenate(advantages)


def _correction(sketch: Sketch, sample_residual: Floats, levels: Floats) -> Fit | None:
    """Fit what has drifted, from the residuals of the sample's recent rows."""
    design, rows, by_row = sketch.design, sketch.rows, np.empty(len(sketch.design.target))
    by_row[design.sample] = sample_residual
    residual, target, prior = by_row[rows], design.target[rows], _drift_prior(sketch.prior, sketch.inputs)

    def left_out(recent: Mask, wanted: Floats) -> Floats:
        own_rows, inputs = rows[recent], sketch.inputs[recent]
        heads, fit = design.heads[own_rows], design.fit(own_rows, inputs, wanted, prior)
        leverage = fit.leverage(heads, inputs, inputs[:, :0], design.weights[own_rows])
        return wanted - (wanted - fit.predict(heads, inputs)) / (1 - leverage)

    ago = design.timeline.periods_ago[rows]
    if (recent := drifted_rows(ago, target - residual, target, np.ones(len(rows), bool), left_out)) is None:
        return None
    rows, landmarks = rows[recent], len(sketch.kernel.landmarks)
    inputs = design.context_inputs(design.standardised(rows), sketch.kernel)
    prior = _drift_prior(design.prior(landmarks, sketch.prior, context_only=True), inputs)
    # A fall is put down to the actions that were taken, so that the others are expected to earn as they did.
    wanted = residual[recent] + levels[design.timeline.levels[rows]] - levels[design.timeline.levels].mean()
    return design.fit(rows, inputs, wanted, prior, CORRECTION_ROUNDS)


def _drift_prior(prior: Prior, inputs: Matrix) -> Prior:
    """Weights drift in proportion to their size, so a change in one context casts doubt on the others."""
    scales = prior.by_weight.reshape(2, -1)
    context = (inputs[:: len(inputs) // 1000 + 1, 1:] ** 2).mean(axis=0)
    scales[0, 0] = max(scales[0, 0], scales[0, 1:] @ context)
    scales[1, 0] = scales[0, 0] / 100
    blocks = np.repeat([0, 1], inputs.shape[1])
    return Prior(blocks, np.full(2, EXPECTED_DRIFT), np.full(2, EXPECTED_DRIFT), prior.noise, scales.ravel())


def _on_features(design: Design, kernel: Kernel, weights: Floats) -> Floats:
    """Turn rows of weights on the design's inputs into weights on `Kernel.features` and a constant."""
    linear, nearness, _ = np.split(weights[:, 1:], np.cumsum([len(design.centre), len(kernel.landmarks)]), 1)
    on_features, constant = kernel.uncentred(nearness, linear)
    return np.column_stack([on_features, weights[:, 0] - linear @ design.centre + constant])


def _errors(design: Design, kernel: Kernel, fits: Sequence[Fit]) -> Floats:
    """Fit each head's standard error with the score's features, so that it costs as little to serve."""
    rows = np.sort(design.sample)[-1 :: -(len(design.sample) // (kernel.width + ERROR_ROWS) or 1)]
    inputs = design.context_inputs(design.standardised(rows), kernel)
    errors = np.sqrt(sum(fit.variances(inputs) for fit in fits))
    typical, columns = errors.mean(axis=1), inputs.astype(float)
    gram = columns.T @ columns + 0.1 * np.eye(columns.shape[1])
    weights = np.linalg.solve(gram, columns.T @ (errors.T - typical)).T
    weights[:, 0] += typical
    return _on_features(design, kernel, weights)


def _rivals(design: Design, kernel: Kernel, residual: Floats) -> Floats | None:
    newest: Indices = np.argsort(design.sample)[-softmax.MAX_ROWS :]
    rows, residual = design.sample[newest], residual[newest]
    heads, span, count = design.heads[rows], np.ptp(design.target) or 1, len(design.schema.actions)
    paid = (design.target[rows] - design.target.min()) / span
    if not softmax.could_be(paid, count) or heads.max() != count - 1:
        return None
    inputs = kernel.whitened(design.standardised(rows))
    weights = softmax.fit_rivals(inputs, heads, paid, design.weights[rows], paid - residual / span)
    return None if weights is None else np.column_stack([kernel.unwhiten(weights[:, :-1]), weights[:, -1]])
