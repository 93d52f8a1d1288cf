"""Select rows of features without decoding them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditflow.features.arrays import Features, Indices
from banditflow.features.paths import drop_paths


class LazySelection(Sequence[Features]):
    """Some rows of `source`, without some fields. A row is fetched whenever it is read, and is not held."""

    def __init__(self, source: Sequence[Features], rows: Indices, dropped: tuple[str, ...] = ()) -> None:
        self._source, self._rows, self._dropped = source, rows, dropped

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return LazySelection(self._source, self._rows[rows], self._dropped)
        return drop_paths(self._source[int(self._rows[rows])], self._dropped)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def select_rows(source: Sequence[Any], rows: slice | Indices) -> Sequence[Any]:
    """Return these rows of `source`, without decoding any."""
    if isinstance(rows, slice):
        return source[rows]
    if isinstance(source, np.ndarray):
        return source[rows]
    if isinstance(source, list | tuple):
        return [source[row] for row in rows.tolist()]
    return LazySelection(source, rows)
