"""Type aliases for features and NumPy arrays, and ways to batch and sample rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Matrix = NDArray[np.float32]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Features = Sequence[Any] | Mapping[str, Any]  # a JSON array or object: one observation, or one action's


def batch_slices(count: int, size: int) -> list[slice]:
    """Return the slices that cut `count` rows into batches of at most `size`."""
    return [slice(start, start + size) for start in range(0, count, size)]


def even_sample(rows: Sequence[Features], limit: int) -> Sequence[Features]:
    """Return up to `limit` evenly spaced rows."""
    return rows[:: math.ceil(len(rows) / limit) or 1]
