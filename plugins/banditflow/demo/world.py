"""A labelled data set as a world to act in: the label is the best action."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from banditflow.errors import DataError
from banditflow.schema import MAX_ACTIONS
from banditflow.tables.columns import Table, read_table

SHUTTLE = Path(__file__).with_name("shuttle.csv.gz")
_MISSING = {"", "na", "n/a", "nan", "null", "?"}
_NEARLY_A_NUMBER = re.compile(r"[-+]?\d{1,3}([,.\s]\d{3})+([.,]\d+)?|#[A-Z/0]+[!?]")


class World:
    """Draws labelled rows. The best action pays 1 at the higher click rate, and any other at the lower."""

    def __init__(
        self, path: Path, seed: int, click_rates: tuple[float, float] = (0, 1), named: bool = False
    ) -> None:
        """An observation of numbers alone is an array, unless its fields must be `named`."""
        table = read_table(path, ["label"])
        self._labels = _labels(table)
        self.actions = sorted(set(self._labels), key=lambda label: (len(label), label))
        if not 2 <= len(self.actions) <= MAX_ACTIONS:
            raise DataError(f"{path} has {len(self.actions)} different labels; it needs 2 to {MAX_ACTIONS}.")
        columns = {name: _values(table, name) for name in table.columns if name != "label"}
        rows = list(zip(*columns.values(), strict=True)) or [()] * len(self._labels)
        named = named or any(isinstance(value, str) for values in columns.values() for value in values)
        self._observations = [dict(zip(columns, row, strict=True)) if named else list(row) for row in rows]
        self._click_rates = click_rates
        self._random = np.random.default_rng(seed)
        self._order = self._shuffled_for_ever()

    def arrive(self) -> tuple[list[Any] | dict[str, Any], str]:
        """Return the next observation and its best action. A row repeats only after all the others."""
        row = next(self._order)
        return self._observations[row], self._labels[row]

    def pay(self, action: str, best: str) -> int:
        """Draw the reward of an action."""
        return int(self._random.random() < self._click_rates[action == best])

    def _shuffled_for_ever(self) -> Iterator[int]:
        while True:
            yield from self._random.permutation(len(self._labels)).tolist()


def _labels(table: Table) -> list[str]:
    texts = table.columns["label"]
    if "" in texts:
        raise table.fault(texts.index(""), "label", "give every row its best action")
    return [text if (number := table.number(text)) is None else f"{number:.15g}" for text in texts]


def _values(table: Table, name: str) -> list[Any]:
    """Numbers if the column holds nothing else; otherwise categories."""
    texts = [None if text.lower() in _MISSING else text for text in table.columns[name]]
    numbers = [None if text is None else table.number(text) for text in texts]
    words = [row for row, text in enumerate(texts) if text is not None and numbers[row] is None]
    misspelt = [row for row in words if _NEARLY_A_NUMBER.fullmatch(table.columns[name][row])]
    if misspelt or (words and 10 * len(words) < len(texts) - texts.count(None)):
        remedy = "this column looks numeric, so give a plain number without thousands separators, or nothing"
        raise table.fault((misspelt or words)[0], name, remedy)
    return texts if words else numbers
