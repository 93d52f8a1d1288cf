"""The variance that a gain has because it differs from window to window. See docs/gate.md."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditflow.evaluation.scores import STANDARD_ERRORS, Block, difference_scores
from banditflow.evaluation.variance import moments, small_sample_factor, variance_of_mean
from banditflow.features.arrays import Floats

MIN_WINDOWS = 3
MIN_STEP_F_RATIO = 30  # variation that one lasting step explains, over the rest, for it to be a drift


def variance_of_windows(evidence: Sequence[Block], earlier: Sequence[Block]) -> float:
    """Return the variance that a gain which differs by window adds. Earlier rows only help to size it."""
    windows = _by_window([*earlier, *evidence])
    if len(windows) < MIN_WINDOWS:
        return 0
    gains, variances = np.array([_gain(blocks) for blocks in windows]).T
    firsts = (blocks[0].times_learned for blocks in windows)
    times_learned = np.array([0 if first is None else first[0] for first in firsts])
    rows = np.array([sum(block.counts.sum() for block in blocks) for blocks in _by_window(evidence)])
    total = sum(block.counts.sum() for block in evidence)
    return float(_between(gains, 1 / variances, times_learned) * ((rows / total) ** 2).sum())


def _by_window(blocks: Sequence[Block]) -> list[list[Block]]:
    by_window: dict[float, list[Block]] = {}
    for block in blocks:
        if block.windows is not None:
            for window in np.unique(block.windows[~np.isnan(block.windows)]):
                by_window.setdefault(window, []).append(block.where(block.windows == window))
    return [by_window[window] for window in sorted(by_window)]


def _gain(blocks: Sequence[Block]) -> tuple[float, float]:
    """Return one window's gain and its variance."""
    scores = difference_scores(blocks)
    gain, uncredited_error = scores.estimate()
    extreme_row = max(-scores.worst, scores.best, 1e-6) / scores.counts.sum()
    sampling_variance = variance_of_mean(scores.middle, scores.counts, scores.units)
    return gain, sampling_variance + extreme_row**2 + (uncredited_error / STANDARD_ERRORS) ** 2


def _between(gains: Floats, weights: Floats, times_learned: Floats) -> float:
    """Return DerSimonian and Laird's variance between windows.

    It leaves out one lasting step, and a model's lead on the windows that it learned. Either would hold back
    the next model.
    """

    def heterogeneity(groups: NDArray[Any]) -> tuple[float, float, int]:
        """Return Cochran's Q within these groups of windows, its scale, and its degrees of freedom."""
        parts = [groups == group for group in np.unique(groups)]
        squares = sum(moments(gains[part], weights[part])[1] * weights[part].sum() for part in parts)
        scale = sum(
            weights[part].sum() - weights[part] @ weights[part] / weights[part].sum() for part in parts
        )
        return squares, scale, len(gains) - len(parts)

    squares, scale, freedom = heterogeneity(np.zeros_like(times_learned))
    steps = (1.0 * (np.arange(len(gains)) < step) for step in range(1, len(gains)))
    fits = map(heterogeneity, (*steps, times_learned))
    best_squares, best_scale, best_freedom = min(fit for fit in fits if fit[2])  # with any freedom left
    if squares - best_squares > MIN_STEP_F_RATIO * max(best_squares / best_freedom, 1):
        squares, scale, freedom = best_squares, best_scale, best_freedom
    return float(max(squares - freedom, 0) / scale * small_sample_factor(freedom)) if scale > 0 else 0
