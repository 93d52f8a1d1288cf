"""Read a logged bandit, a target policy and a reward model from a table, for `banditflow estimate`."""

from itertools import count, takewhile
from pathlib import Path

import numpy as np

from banditflow.errors import DataError
from banditflow.evaluation.estimators import Logged
from banditflow.features.arrays import Floats
from banditflow.tables.cells import as_number
from banditflow.tables.names import name_key
from banditflow.tables.small import SmallTable


def read_logged(path: Path) -> tuple[Logged, Floats]:
    """Return the logged decisions, and the target policy's probability of each action in each."""
    table = SmallTable(path, {field: field for field in ("action", "action_prob", "reward")})
    columns = {name_key(name): values for name, values in (table.features | table.fields).items()}

    def require(is_valid: np.ndarray, column: str, advice: str) -> None:
        if not is_valid.all():
            value = columns[name_key(column)][row := int(is_valid.argmin())]
            raise table.error_at(row, f"{column} is {'empty' if value is None else repr(value)}; {advice}.")

    def numbers(column: str, low: float = -np.inf, high: float = np.inf) -> Floats:
        if name_key(column) not in columns:
            raise DataError(f"{path} has no column {column}. Give one for each action, numbered from 1.")
        cells = columns[name_key(column)]
        values = np.array([as_number(str(cell), ",") for cell in cells], dtype=float)
        limits = f" from {low:g} to {high:g}" if np.isfinite(low) else ""
        require(np.isfinite(values) & (values >= low) & (values <= high), column, f"give a number{limits}")
        return values

    actions = [1, *takewhile(lambda action: name_key(f"target_prob_{action}") in columns, count(2))]
    target = np.column_stack([numbers(f"target_prob_{action}", low=0, high=1) for action in actions])
    predicted = np.column_stack([numbers(f"predicted_reward_{action}") for action in actions])
    for row, total in enumerate(target.sum(axis=1)):
        if abs(total - 1) > 0.01:
            raise table.error_at(row, f"the target probabilities sum to {total:g}, not 1.")
    chosen = numbers("action", low=1, high=len(actions))
    require(chosen % 1 == 0, "action", "give a whole number")
    logged = Logged(
        chosen.astype(np.intp) - 1, numbers("action_prob", low=1e-12, high=1), numbers("reward"), predicted
    )
    return logged, target
