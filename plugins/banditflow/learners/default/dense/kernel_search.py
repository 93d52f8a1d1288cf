"""Learn the kernel on a sample of the rows, or find that a linear model will do.

Distance is learned. Directions along which a first fit changes are stretched and the others shrunk, so
useless features stop mattering, and what one action's rows reveal helps every action.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Matrix
from banditflow.learners.default.dense.design import Design, sample_of
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.regression import Fit, Prior, runs_of

SEARCHED_ROWS, SEARCHED_SHARE = 12_000, 0.15  # of the sample: whichever is more
MANY_ROWS = 200_000  # so many may show a curve that the searched rows do not
SPREADS = (1.4, 3, 0.3)  # of the contexts, in lengths of the kernel: it bends freely, sharply, or hardly
EVIDENCE = 2  # the log likelihood ratio that a kernel needs, and a sharp one over the others
ROUNDS = 2
CLEAR_CURVE = 6  # standard deviations by which a feature's square must predict the reward
BLENDED = 5  # contexts in a stored landmark
GRADIENT_ROWS = 5000
MIN_LANDMARKS, SKETCH_LANDMARKS = 8, 96
LANDMARKS_PER_FREEDOM = 12
STRETCH = 0.65  # the power of a direction's importance that becomes its squared length
LEAST_STRETCH = 0.1


@dataclass(frozen=True)
class Sketch:
    """A quick fit of the searched rows, without the parts that time and the actions' features explain."""

    design: Design
    rows: Indices  # sorted by head
    target: Floats
    kernel: Kernel
    inputs: Matrix
    fit: Fit

    @property
    def prior(self) -> Prior:
        return self.fit.prior


def search(design: Design, linear: Fit, most: int, random: Generator) -> Sketch:
    """Return the best sketch, with a kernel of at most `most` landmarks to fit all rows on."""
    count, width = len(design.target), len(design.centre)
    searched = sample_of(len(design.sample), max(SEARCHED_ROWS, int(SEARCHED_SHARE * count)))
    rows, kernel = design.by_head(np.sort(design.sample)[searched]), Kernel.linear(width)
    target, standardised = _context_target(design, rows, linear), design.standardised(rows)

    def sketch_of(kernel: Kernel, start: Prior, rounds: int = 2) -> Sketch:
        inputs = design.context_inputs(standardised, kernel)
        prior = design.prior(len(kernel.landmarks), start, context_only=True)
        fit = design.fit(rows, inputs, target, prior, rounds)
        return Sketch(design, rows, target, kernel, inputs, fit)

    plain = sketch = sketch_of(kernel, linear.prior, rounds=1)
    if most < MIN_LANDMARKS or not standardised.std(axis=0).any():
        return plain
    metric = _first_metric(plain, standardised)
    evenly, few = np.ones(len(rows)), min(SKETCH_LANDMARKS, most)
    for round_ in range(ROUNDS + 1):
        sketch = sketch_of(_place(standardised, metric, SPREADS[0], evenly, few, random), sketch.prior)
        if round_ < ROUNDS:
            metric = _stretched(_importance(sketch, standardised, random))
    if sketch.fit.log_evidence < plain.fit.log_evidence + EVIDENCE and count < MANY_ROWS:
        return plain

    trials = {SPREADS[0]: sketch}
    for spread in SPREADS[1:]:
        trials[spread] = sketch_of(sketch.kernel.scaled(spread / SPREADS[0], standardised), sketch.prior, 3)
    spread = max(
        trials, key=lambda spread: trials[spread].fit.log_evidence - EVIDENCE * (spread > SPREADS[0])
    )
    sketch = trials[spread]
    errors = (target - sketch.fit.predict(design.heads[rows], sketch.inputs)) ** 2
    wanted = min(max(int(LANDMARKS_PER_FREEDOM * _freedom(sketch.fit)), few), most)
    around = _place(standardised, metric, spread, errors, wanted, random, spare=8)
    blended = Kernel(around.metric, _blended(around.landmarks, wanted, random))
    return replace(sketch, kernel=blended.scaled(1, standardised))


def _context_target(design: Design, rows: Indices, linear: Fit) -> Floats:
    batches = design.batches(rows, Kernel.linear(len(design.centre)))
    return np.asarray(
        design.target[rows] - np.concatenate([shared @ linear.shared for *_, shared in batches])
    )


def _first_metric(linear: Sketch, standardised: Matrix) -> Floats:
    """Stretch the features whose squares predict what the linear fit leaves.

    Among many useless features, a kernel that treats all alike sees no curve, so its gradients are noise.
    """
    heads = linear.design.heads[linear.rows]
    residual = linear.target - linear.fit.predict(heads, linear.inputs)
    squares, runs = (standardised - linear.design.centre) ** 2, runs_of(heads)
    chi_squared = np.zeros(squares.shape[1])
    for _, rows in runs:
        terms = (squares[rows] - squares[rows].mean(axis=0)) * residual[rows, None]
        chi_squared += terms.sum(axis=0) ** 2 / ((terms**2).sum(axis=0) + 1e-12)
    excess = (chi_squared - len(runs)) / np.sqrt(2 * len(runs))
    return _stretched(np.diag(excess)) if excess.max() > CLEAR_CURVE else np.eye(len(excess))


def _freedom(fit: Fit) -> float:
    """The effective number of weights of the head that uses most."""
    penalty = fit.prior.noise / fit.prior.by_weight[: len(fit.common)]
    return float((1 - np.einsum("hii->hi", fit.covariances) * penalty).sum(axis=1).max())


def _place(
    standardised: Matrix,
    metric: Floats,
    spread: float,
    errors: Floats,
    count: int,
    random: Generator,
    spare: int = 1,
) -> Kernel:
    """Landmarks are distinct contexts, half of them drawn where the last fit was wrong."""
    order = np.argsort(random.exponential(size=len(errors)) / (1 + errors / (errors.mean() or 1)))
    _, distinct = np.unique(standardised[order[: 8 * count]], axis=0, return_index=True)
    points = standardised[order[np.sort(distinct)[: spare * count]]] @ metric
    deviation = np.sqrt((standardised @ metric).var(axis=0).sum())
    kernel = Kernel(metric, points)
    return kernel.scaled(spread / max(deviation, 1e-6), standardised if spare == 1 else None)


def _blended(points: Floats, count: int, random: Generator) -> Floats:
    """The first `count` points, each mixed with its nearest others, so that a model holds nobody's row."""
    distances = (points**2).sum(axis=1) - 2 * points[:count] @ points.T
    nearest = np.argpartition(distances, range(min(BLENDED, len(points))), axis=1)[:, :BLENDED]
    shares = random.uniform(1, 2, nearest.shape)  # uneven, or a few contexts would all give one landmark
    shares[:, 0] *= BLENDED - 1  # its own point makes about half
    return np.asarray(np.einsum("ij,ijk->ik", shares / shares.sum(axis=1, keepdims=True), points[nearest]))


def _importance(sketch: Sketch, standardised: Matrix, random: Generator) -> Floats:
    """The products of the gradients of two fits, each to half the rows, so that noise averages to zero."""
    order, width = random.permutation(len(sketch.rows)), standardised.shape[1]
    rows = np.flatnonzero(order < GRADIENT_ROWS)
    heads, slopes = sketch.design.heads[sketch.rows[rows]], []
    for half in (order % 2 == 0, order % 2 == 1):
        # What changes every action's reward alike does not help to choose.
        deviations = sketch.design.fit(
            sketch.rows[half], sketch.inputs[half], sketch.target[half], sketch.prior
        ).deviations
        weights, _ = sketch.kernel.uncentred(deviations[:, 1 + width :], deviations[:, 1 : 1 + width])
        slopes.append(sketch.kernel.slopes(standardised[rows], weights[heads]))
    products = slopes[0].T @ slopes[1]
    return np.asarray(products + products.T) / 2


def _stretched(importance: Floats) -> Floats:
    """Only noise makes an importance negative, so the most negative shows how much to disbelieve."""
    alone = importance.diagonal()
    noise = -alone.min(initial=0)
    believed = (alone - noise).clip(0) / alone.clip(1e-300)
    strengths, directions = np.linalg.eigh(importance * np.outer(believed, believed))
    noise = max(noise, -strengths.min(initial=0))
    strengths = strengths.clip(noise + 1e-300) ** STRETCH
    shares = len(strengths) * strengths / strengths.sum()
    return np.asarray(directions * np.sqrt(shares + LEAST_STRETCH))[:, ::-1]  # the most important first
