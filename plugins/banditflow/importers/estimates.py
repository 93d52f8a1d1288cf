"""Read a logged bandit, a target policy and a reward model from a CSV file, for `banditflow estimate`."""

from itertools import count, takewhile
from pathlib import Path

import numpy as np

from banditflow.errors import DataError
from banditflow.evaluation.estimators import Floats, Logged
from banditflow.tables.cells import as_number
from banditflow.tables.small import read_csv


def read_logged(path: Path) -> tuple[Logged, Floats]:
    """Return the logged decisions, and the target policy's probability of each action in each."""
    file, rows = read_csv(path, ["action", "action_prob", "reward", "target_prob_1", "predicted_reward_1"])

    def require(is_valid: np.ndarray, column: str, remedy: str) -> None:
        if not is_valid.all():
            row = rows[is_valid.argmin()]
            raise file.error_at(row.line, f"{column} is {row.cells[column]!r}; {remedy}.")

    def numbers(column: str, low: float = -np.inf, high: float = np.inf) -> Floats:
        if column not in rows[0].cells:
            raise DataError(f"{path} has no column {column}. Give a predicted reward for each action.")
        values = np.array([as_number(row.cells[column], file.separator) for row in rows], dtype=float)
        limits = f" from {low:g} to {high:g}" if np.isfinite(low) else ""
        require(np.isfinite(values) & (values >= low) & (values <= high), column, f"give a number{limits}")
        return values

    actions = list(takewhile(lambda action: f"target_prob_{action}" in rows[0].cells, count(1)))
    predicted = np.column_stack([numbers(f"predicted_reward_{action}") for action in actions])
    target = np.column_stack([numbers(f"target_prob_{action}", low=0, high=1) for action in actions])
    for row, total in zip(rows, target.sum(axis=1), strict=True):
        if abs(total - 1) > 0.01:
            raise file.error_at(row.line, f"the target probabilities sum to {total:g}, not 1.")
    chosen = numbers("action", low=1, high=len(actions))
    require(chosen % 1 == 0, "action", "give a whole number")
    logged = Logged(
        chosen.astype(np.intp) - 1, numbers("action_prob", low=1e-12, high=1), numbers("reward"), predicted
    )
    return logged, target
