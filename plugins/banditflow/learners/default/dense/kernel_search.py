"""Learn the kernel on a sample of the rows, or find that a linear model will do.

The distance is learned from the outer products of a pilot fit's gradients. Directions along which that fit
changes are stretched and the others shrunk. So useless features stop mattering, and what one action's rows
reveal helps every action.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from banditflow.features.arrays import Floats, Indices, Matrix
from banditflow.learners.default.dense.design import DesignMatrix, recent_sample
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.regression import Posterior, Prior, rows_by_head

SEARCHED_ROWS, SEARCHED_SHARE = 12_000, 0.15  # of all rows, whichever is more; at most the design's sample
MANY_ROWS = 200_000  # so many may show a nonlinearity that the searched rows do not
SPREADS = (1.4, 3, 0.3)  # of the contexts, in length scales: a medium, a sharp and a smooth kernel
EVIDENCE = 2  # the log Bayes factor that a kernel needs over none, and a sharp kernel over the others
ROUNDS = 2
CLEAR_CURVATURE = 6  # standard deviations by which a feature's square must predict the reward
BLENDED = 5  # contexts in a stored landmark
GRADIENT_ROWS = 5000
MIN_LANDMARKS, PILOT_LANDMARKS = 8, 96
LANDMARKS_PER_FREEDOM = 12  # for each effective degree of freedom of the pilot fit
STRETCH = 0.65  # the power of a direction's importance that becomes its squared length
MIN_STRETCH = 0.1


@dataclass(frozen=True)
class PilotFit:
    """A quick fit of the searched rows, without the parts that time and the actions' features explain."""

    design: DesignMatrix
    rows: Indices  # sorted by head
    target: Floats
    kernel: Kernel
    inputs: Matrix
    posterior: Posterior

    @property
    def prior(self) -> Prior:
        return self.posterior.prior

    @property
    def residual(self) -> Floats:
        return self.target - self.posterior.predict(self.design.heads[self.rows], self.inputs)


def search(design: DesignMatrix, linear: Posterior, max_landmarks: int, random: Generator) -> PilotFit:
    """Return the best pilot fit, with its kernel replaced by the one on which to fit all rows."""
    count, no_kernel = len(design.target), Kernel.linear(design.columns)
    searched = recent_sample(len(design.sample), max(SEARCHED_ROWS, int(SEARCHED_SHARE * count)))
    rows = design.sorted_by_head(np.sort(design.sample)[searched])
    shared_part = np.concatenate([shared @ linear.shared for *_, shared in design.batches(rows, no_kernel)])
    target, standardised = design.target[rows] - shared_part, design.standardised(rows)

    def fit_pilot(kernel: Kernel, start: Prior, rounds: int) -> PilotFit:
        inputs = design.context_inputs(standardised, kernel)
        prior = design.prior(len(kernel.landmarks), start, context_only=True)
        return PilotFit(design, rows, target, kernel, inputs, design.fit(rows, inputs, target, prior, rounds))

    linear_pilot = pilot = fit_pilot(no_kernel, linear.prior, rounds=1)
    if max_landmarks < MIN_LANDMARKS or not standardised.std(axis=0).any():
        return linear_pilot

    # Learn the distance, with a few landmarks.
    metric, few = _first_metric(linear_pilot, standardised), min(PILOT_LANDMARKS, max_landmarks)
    for round_ in range(ROUNDS + 1):
        kernel = _draw_landmarks(standardised, metric, SPREADS[0], np.ones(len(rows)), few, random)
        pilot = fit_pilot(kernel.centred(standardised), pilot.prior, rounds=2)
        if round_ < ROUNDS:
            metric = _metric_from(_gradient_products(pilot, standardised, random))
    if pilot.posterior.log_evidence < linear_pilot.posterior.log_evidence + EVIDENCE and count < MANY_ROWS:
        return linear_pilot

    # Choose the length scale.
    pilots = {SPREADS[0]: pilot}
    for spread in SPREADS[1:]:
        kernel = pilot.kernel.scaled(spread / SPREADS[0]).centred(standardised)
        pilots[spread] = fit_pilot(kernel, pilot.prior, rounds=3)
    evidence = {spread: fit.posterior.log_evidence for spread, fit in pilots.items()}
    spread = max(pilots, key=lambda spread: evidence[spread] - EVIDENCE * (spread > SPREADS[0]))
    pilot = pilots[spread]

    # Draw as many landmarks as the fit can use.
    useful = int(LANDMARKS_PER_FREEDOM * _degrees_of_freedom(pilot.posterior))
    landmarks = min(max(useful, few), max_landmarks)
    drawn = _draw_landmarks(standardised, metric, spread, pilot.residual**2, landmarks, random, oversample=8)
    blended = Kernel(drawn.metric, _blended(drawn.landmarks, landmarks, random)).centred(standardised)
    return replace(pilot, kernel=blended)


def _first_metric(linear: PilotFit, standardised: Matrix) -> Floats:
    """Return a metric that stretches the features whose squares predict the linear fit's residuals.

    Among many useless features, a kernel that treats all alike sees no curvature, so its gradients are noise.
    """
    residual, by_head = linear.residual, rows_by_head(linear.design.heads[linear.rows])
    squares = (standardised - linear.design.centre) ** 2
    chi_squared = np.zeros(squares.shape[1])
    for _, rows in by_head:
        terms = (squares[rows] - squares[rows].mean(axis=0)) * residual[rows, None]
        chi_squared += terms.sum(axis=0) ** 2 / ((terms**2).sum(axis=0) + 1e-12)
    z_scores = (chi_squared - len(by_head)) / np.sqrt(2 * len(by_head))
    return _metric_from(np.diag(z_scores)) if z_scores.max() > CLEAR_CURVATURE else np.eye(len(z_scores))


def _degrees_of_freedom(posterior: Posterior) -> float:
    """Return the effective number of weights of the head that has most."""
    penalty = posterior.prior.noise / posterior.prior.by_weight[: len(posterior.common)]
    return float((1 - np.einsum("hii->hi", posterior.covariances) * penalty).sum(axis=1).max())


def _draw_landmarks(
    standardised: Matrix,
    metric: Floats,
    spread: float,
    errors: Floats,
    count: int,
    random: Generator,
    oversample: int = 1,
) -> Kernel:
    """Return a kernel on `oversample * count` distinct contexts, half drawn in proportion to `errors`."""
    order = np.argsort(random.exponential(size=len(errors)) / (1 + errors / (errors.mean() or 1)))
    _, distinct = np.unique(standardised[order[: 8 * count]], axis=0, return_index=True)
    points = standardised[order[np.sort(distinct)[: oversample * count]]] @ metric
    deviation = np.sqrt((standardised @ metric).var(axis=0).sum())
    return Kernel(metric, points).scaled(spread / max(deviation, 1e-6))


def _blended(points: Floats, count: int, random: Generator) -> Floats:
    """Return the first `count` points, mixed with their nearest neighbours so that none is a person's row."""
    distances = (points**2).sum(axis=1) - 2 * points[:count] @ points.T
    nearest = np.argpartition(distances, range(min(BLENDED, len(points))), axis=1)[:, :BLENDED]
    shares = random.uniform(1, 2, nearest.shape)  # uneven, or a few contexts would all give one landmark
    shares[:, 0] *= BLENDED - 1  # the point itself makes about half
    return np.asarray(np.einsum("ij,ijk->ik", shares / shares.sum(axis=1, keepdims=True), points[nearest]))


def _gradient_products(pilot: PilotFit, standardised: Matrix, random: Generator) -> Floats:
    """Return (columns, columns), from two fits to half the rows each, so that their noise averages to 0."""
    design, order = pilot.design, random.permutation(len(pilot.rows))
    rows = np.flatnonzero(order < GRADIENT_ROWS)
    heads, gradients = design.heads[pilot.rows[rows]], []
    for half in (order % 2 == 0, order % 2 == 1):
        posterior = design.fit(pilot.rows[half], pilot.inputs[half], pilot.target[half], pilot.prior)
        # Only the deviations count: what changes every action's reward alike does not help to choose.
        _, on_context, on_kernel = np.split(posterior.deviations, [1, 1 + design.columns], axis=1)
        weights, _ = pilot.kernel.from_regression(on_kernel, on_context)
        gradients.append(pilot.kernel.gradients(standardised[rows], weights[heads]))
    products = gradients[0].T @ gradients[1]
    return np.asarray(products + products.T) / 2


def _metric_from(importance: Floats) -> Floats:
    """Return a metric that stretches the eigenvectors of `importance` by their size, the largest first.

    Only noise makes an importance negative, so the most negative one shows how large the noise is.
    """
    diagonal = importance.diagonal()
    noise = -diagonal.min(initial=0)
    reliability = (diagonal - noise).clip(0) / diagonal.clip(1e-300)
    eigenvalues, directions = np.linalg.eigh(importance * np.outer(reliability, reliability))
    noise = max(noise, -eigenvalues.min(initial=0))
    strengths = eigenvalues.clip(noise + 1e-300) ** STRETCH
    shares = len(strengths) * strengths / strengths.sum()
    return np.asarray(directions * np.sqrt(shares + MIN_STRETCH))[:, ::-1]
