"""Standardise numbers and embeddings, in a way that a few extreme values cannot spoil."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditflow.features.arrays import Floats, Matrix

LARGEST = 1e30  # leaves room for arithmetic in 32 bits
CLIP = 4  # standard deviations
FEW_ROWS = 10
WINSORIZED_SHARE = 0.01  # of a column's values, at each end
EXTREME_FACTOR = 1000  # an embedding so many times the median size does not count towards the scale
# For one row, NumPy takes arrays noticeably faster than Python's numbers.
_LOWEST, _HIGHEST = np.array(-CLIP, float), np.array(CLIP, float)


class Scaling(NamedTuple):
    """How to standardise one column. The scale of a `constant` column is a guess."""

    centre: float = 0
    scale: float = 1
    constant: bool = False


def standardise(values: NDArray[Any], centre: Floats, scale: Floats) -> Matrix:
    """Return `values` centred, scaled and clipped by column, with 0 for NaN."""
    scaled = np.minimum(np.maximum((values - centre) / scale, _LOWEST), _HIGHEST)
    scaled[np.isnan(scaled)] = 0
    return np.asarray(scaled, np.float32)


def finite(numbers: Floats) -> Floats:
    """Return `numbers` within ±LARGEST, with NaN for infinity."""
    return np.where(np.isfinite(numbers), numbers, np.nan).clip(-LARGEST, LARGEST)


def number_scaling(values: Matrix) -> Scaling:
    """Return the winsorized mean and standard deviation of a column, in which NaN is a missing value."""
    known = np.sort(values[~np.isnan(values)].astype(float))
    if not len(known):
        return Scaling(constant=True)
    tail = max(round(WINSORIZED_SHARE * len(known)), 1) if len(known) >= FEW_ROWS else 0
    winsorized = known.clip(known[tail], known[-1 - tail])
    if winsorized[0] < winsorized[-1]:
        return Scaling(winsorized.mean(), winsorized.std())
    mode, missing = winsorized[0], len(values) - len(known)
    differences = np.abs(known[known != mode] - mode)
    if missing > len(differences):  # presence is the signal: put the value one unit from the missing ones
        return Scaling(0 if mode else -1, abs(mode) or 1, constant=True)
    if len(differences) < 2:
        return Scaling(mode, constant=True)
    step = np.quantile(differences, 0.5, method="lower")
    return Scaling(mode, step * math.sqrt(len(differences) / len(known)))


def embedding_scaling(values: Floats) -> tuple[Floats, Floats]:
    """Return the centres and scales that give the rows of an embedding a length of about 1.

    All columns get one scale, unless they seem to have different units.
    """
    sizes = np.abs(np.nan_to_num(values)).max(axis=1)
    ordinary = values[sizes <= EXTREME_FACTOR * np.median(sizes[sizes > 0])] if sizes.any() else values
    known = np.ma.masked_invalid(ordinary)
    centre, spread = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    if spread.max() < 10 * np.median(spread):
        spread[:] = np.sqrt(np.mean(spread**2))
    return centre, np.where(spread > 0, spread, 1) * np.sqrt(values.shape[1])
