"""A logged bandit in a CSV file, with a target policy and a reward model, for `banditflow estimate`."""

from itertools import count, takewhile
from pathlib import Path

import numpy as np

from banditflow.errors import DataError
from banditflow.evaluation.estimators import Floats, Logged
from banditflow.tables.columns import read_table


def read_logged(path: Path) -> tuple[Logged, Floats]:
    table = read_table(path, ["action", "action_prob", "reward", "target_prob_1", "predicted_reward_1"])
    actions = list(takewhile(lambda action: f"target_prob_{action}" in table.columns, count(1)))
    if missing := [name for action in actions if (name := f"predicted_reward_{action}") not in table.columns]:
        raise DataError(f"{path} has no column {missing[0]}. Give a predicted reward for each action.")
    target = np.column_stack([table.numbers(f"target_prob_{action}", 0, 1) for action in actions])
    if (off := np.abs(target.sum(axis=1) - 1) > 0.01).any():
        row = int(off.argmax())
        raise DataError(
            f"{path}, line {table.lines[row]}: the target probabilities sum to {target[row].sum():g}, not 1."
        )
    chosen = table.numbers("action", 1, len(actions))
    if (broken := chosen % 1 != 0).any():
        raise table.fault(int(broken.argmax()), "action", "give a whole number")
    predicted = np.column_stack([table.numbers(f"predicted_reward_{action}") for action in actions])
    return Logged(
        chosen.astype(np.intp) - 1, table.numbers("action_prob", 1e-12, 1), table.numbers("reward"), predicted
    ), target
