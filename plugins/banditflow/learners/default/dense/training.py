"""Fit the dense model. Its structure comes from a sample, and its weights from every row."""

import math
from collections.abc import Sequence

import numpy as np

from banditflow.features.arrays import Floats, Indices, Mask, Matrix
from banditflow.features.dense import Encoder
from banditflow.learners.base import Examples
from banditflow.learners.default.dense import denoising, kernel_search, regression, softmax
from banditflow.learners.default.dense.design import MAX_HEADS, DesignMatrix
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.kernel_search import PilotFit
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.default.dense.regression import Posterior, Prior
from banditflow.learners.default.dense.trees import fit_trees, predict_trees, tree_inputs
from banditflow.learners.default.drift import drifted_rows
from banditflow.learners.default.reward_model import NARROW, WIDE, shrinkage

MAX_LANDMARKS = 512
MAX_SUMMING = 6e10  # rows times landmarks squared
MAX_SOLVING = 6e9  # heads times inputs cubed
MAX_CELLS, CELL_BYTES = 25_000_000, 40  # of all the heads' matrices together
FINAL_ROUNDS, CORRECTION_ROUNDS = 2, 3
EXPECTED_DRIFT = 0.1  # of the weights' variance
# Standard errors that count in an action's favour: of a correction, and of an action that was never taken.
DRIFT_OPTIMISM, NEW_OPTIMISM = 1, 0.5
ERROR_ROWS = 400  # standard errors are fitted at this many contexts, plus one for each input


def max_inputs(actions: int, shared_width: int, memory_bytes: int) -> int:
    """Return how many inputs each head may have, within the limits of time and memory."""
    heads, cells = min(actions, MAX_HEADS) + 1, min(MAX_CELLS, memory_bytes / CELL_BYTES)
    by_memory = (math.sqrt(shared_width**2 + 4 * cells / heads) - shared_width) / 2
    return int(min((MAX_SOLVING / heads) ** (1 / 3), by_memory))


def train(
    examples: Examples, seed: int, encoder: Encoder | None = None, max_landmarks: int = MAX_LANDMARKS
) -> DenseModel:
    """Return a model of `examples`. Without an `encoder`, one is made from their observations."""
    design = DesignMatrix(examples, encoder)
    metadata, sample, count = design.metadata, design.sample, len(examples)

    # A linear fit to the sample, the search for a kernel, and then the fit to all rows.
    posterior = design.fit_linear(design.target, design.prior(0))
    if denoised := denoising.denoise(design, posterior):
        design.replace_target(denoised.target)
        posterior = design.fit_linear(design.target, design.prior(0))
    max_width = max_inputs(len(metadata.actions), metadata.crossed_width, examples.memory_bytes)
    max_landmarks = min(max_landmarks, max_width - design.columns, int(math.sqrt(MAX_SUMMING / count)))
    pilot = kernel_search.search(design, posterior, max_landmarks, np.random.default_rng(seed))
    if len((kernel := pilot.kernel).landmarks) or len(sample) < count:
        sums = design.sums(design.sorted_by_head(np.arange(count)), kernel, design.target)
        posterior = regression.fit(sums, design.prior(len(kernel.landmarks), pilot.prior), FINAL_ROUNDS)
    ageing, base_rates, shared = np.split(posterior.shared, [1, design.time_inputs.width])

    # Trees, and then a correction for drift, on the sample's leave-one-out residuals.
    (residual, advantage), weights = _leave_one_out(design, kernel, posterior), design.weights[sample]
    inputs = tree_inputs(design.heads[sample], design.raw(sample), design.action_raw(sample))
    explained = weights @ (design.target[sample] ** 2 - residual**2) / weights.sum()
    trees = fit_trees(inputs, residual, weights, explained, seed)
    after_trees = residual - predict_trees(trees, inputs) if trees else residual
    correction = _correction(pilot, after_trees, base_rates)
    metadata.exploration = WIDE if correction else NARROW

    # Weights for the coming period, each (heads, kernel.width + 1) with the intercept last.
    scores = _on_features(design, kernel, posterior.weights)
    scores[:, -1] += ageing * design.next_ages + base_rates[0]
    bonus = np.zeros_like(scores)
    if correction:
        scores += _on_features(design, kernel, correction.weights)
        scores[:, -1] += base_rates[design.time_inputs.groups].mean() - base_rates[0]
        # What has changed may have become better where it has not been tried since.
        bonus += DRIFT_OPTIMISM * _standard_errors(design, kernel, [correction])
    posteriors = [posterior, correction] if correction else [posterior]
    errors = _standard_errors(design, kernel, posteriors, denoised.variances[:, None] if denoised else 0)
    bonus[-1] += NEW_OPTIMISM * errors[-1]
    scores_and_errors = np.stack([scores + bonus, errors], axis=1)

    # Predicted rewards shrink only the differences between actions, so the average reward stays.
    mean_advantage = np.average(advantage, weights=weights)
    deviations, centred = _on_features(design, kernel, posterior.deviations), advantage - mean_advantage
    deviations[:, -1] += ageing * design.next_ages - mean_advantage
    unproven = shrinkage(np.sqrt(weights) * centred, np.sqrt(weights) * (centred + residual))

    # The softmax is compared with the regression alone. It needs rewards that are predictable.
    is_plain = not (trees or correction or denoised or metadata.crossed_width)
    try_softmax = is_plain and explained > softmax.MIN_EXPLAINED
    return DenseModel(
        metadata,
        kernel,
        weights=scores_and_errors[:, :, :-1],
        intercepts=scores_and_errors[:, :, -1],
        shared=shared,
        trees=trees,
        unproven=(unproven * deviations + bonus, unproven * shared),
        softmax_weights=_softmax_weights(design, kernel, residual) if try_softmax else None,
    )


def _leave_one_out(design: DesignMatrix, kernel: Kernel, posterior: Posterior) -> tuple[Floats, Floats]:
    """Return each sampled row's residual, and what its action adds to its prediction, were it left out."""
    residuals, advantages, base_rates = [], [], slice(1, design.time_inputs.width)
    for rows, inputs, shared in design.batches(design.sample, kernel):
        heads = design.heads[rows]
        predicted = posterior.predict(heads, inputs) + shared @ posterior.shared
        leverage = posterior.leverage(heads, inputs, shared, design.weights[rows])
        residuals.append(residual := (design.target[rows] - predicted) / (1 - leverage))
        common = inputs @ posterior.common + shared[:, base_rates] @ posterior.shared[base_rates]
        advantages.append(predicted - common - leverage * residual)
    return np.concatenate(residuals), np.concatenate(advantages)


def _correction(pilot: PilotFit, sample_residual: Floats, base_rates: Floats) -> Posterior | None:
    """Return a fit to the residuals of the recent rows, if the rewards have drifted."""
    design, rows, by_row = pilot.design, pilot.rows, np.empty(len(pilot.design.target))
    by_row[design.sample] = sample_residual
    residual, target = by_row[rows], design.target[rows]
    prior = _drift_prior(pilot.prior, pilot.inputs)

    def predict_left_out(recent: Mask, residual: Floats) -> Floats:
        recent_rows, inputs = rows[recent], pilot.inputs[recent]
        heads, posterior = design.heads[recent_rows], design.fit(recent_rows, inputs, residual, prior)
        leverage = posterior.leverage(heads, inputs, inputs[:, :0], design.weights[recent_rows])
        return residual - (residual - posterior.predict(heads, inputs)) / (1 - leverage)

    time, tested = design.time_inputs, np.ones(len(rows), bool)
    ago, weights = time.periods_ago[rows], design.weights[rows]
    recent = drifted_rows(ago, target - residual, target, weights, tested, predict_left_out)
    if recent is None:
        return None
    rows, landmarks = rows[recent], len(pilot.kernel.landmarks)
    inputs = design.context_inputs(design.standardised(rows), pilot.kernel)
    prior = _drift_prior(design.prior(landmarks, pilot.prior, context_only=True), inputs)
    # A fall is attributed to the actions that were taken, so the others are expected to earn as they did.
    change = residual[recent] + base_rates[time.groups[rows]] - base_rates[time.groups].mean()
    return design.fit(rows, inputs, change, prior, CORRECTION_ROUNDS)


def _drift_prior(prior: Prior, inputs: Matrix) -> Prior:
    """Return a prior in which each weight drifts in proportion to its own prior variance."""
    scales = prior.by_weight.reshape(2, -1)  # the deviations, and the common weights
    mean_squares = (inputs[:: len(inputs) // 1000 + 1, 1:] ** 2).mean(axis=0)
    scales[0, 0] = max(scales[0, 0], scales[0, 1:] @ mean_squares)
    scales[1, 0] = scales[0, 0] / 100
    blocks = np.repeat([0, 1], inputs.shape[1])
    return Prior(blocks, np.full(2, EXPECTED_DRIFT), np.full(2, EXPECTED_DRIFT), prior.noise, scales.ravel())


def _on_features(design: DesignMatrix, kernel: Kernel, weights: Floats) -> Floats:
    """Turn rows of weights on `context_inputs` into weights on `Kernel.features`, with the intercept last."""
    _, on_context, on_kernel = np.split(weights, [1, 1 + design.columns], axis=1)
    on_features, intercepts = kernel.from_regression(on_kernel, on_context)
    return np.column_stack([on_features, weights[:, 0] - on_context @ design.centre + intercepts])


def _standard_errors(
    design: DesignMatrix, kernel: Kernel, posteriors: Sequence[Posterior], more_variance: Floats | float = 0
) -> Floats:
    """Return weights that approximate each head's standard error, so it is as cheap to serve as a score."""
    rows = np.sort(design.sample)[-1 :: -(len(design.sample) // (kernel.width + ERROR_ROWS) or 1)]
    inputs = design.context_inputs(design.standardised(rows), kernel)
    errors = np.sqrt(sum(posterior.variances(inputs) for posterior in posteriors) + more_variance)
    mean_errors, columns = errors.mean(axis=1), inputs.astype(float)
    gram = columns.T @ columns + 0.1 * np.eye(columns.shape[1])
    weights = np.linalg.solve(gram, columns.T @ (errors.T - mean_errors)).T
    weights[:, 0] += mean_errors
    return _on_features(design, kernel, weights)


def _softmax_weights(design: DesignMatrix, kernel: Kernel, residual: Floats) -> Floats | None:
    newest: Indices = np.argsort(design.sample)[-softmax.MAX_ROWS :]
    rows, residual = design.sample[newest], residual[newest]
    heads, span, actions = design.heads[rows], np.ptp(design.target) or 1, len(design.metadata.actions)
    rewards = (design.target[rows] - design.target.min()) / span
    if not softmax.may_suit(rewards, actions) or heads.max() != actions - 1:
        return None
    inputs = kernel.softmax_inputs(design.standardised(rows))
    weights = softmax.fit_softmax(inputs, heads, rewards, design.weights[rows], rewards - residual / span)
    return None if weights is None else kernel.from_softmax(weights)
