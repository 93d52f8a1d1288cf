"""Check the file of an A/B test, which logged no probability because every row had the same one."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.store.units import draws_of

DEVIATIONS = 5  # chance alone refuses one arm in two million
ROUNDING = 0.03  # so that 0.33 may stand for a third


def require_shares(table: pa.Table, probability: float, source: object) -> None:
    """Raise unless each arm has about that share of the rows. A wrong probability biases every estimate."""
    draws = table.select(["actions", "action"]).take(np.unique(draws_of(table)))
    counted = "rows" if len(draws) == len(table) else "units"
    taken: Counter[str] = Counter()
    offered: Counter[str] = Counter()
    groups: list[dict[str, Any]] = (
        draws.group_by(["actions", "action"]).aggregate([([], "count_all")]).to_pylist()
    )
    menus: Counter[str] = Counter()
    for group in groups:
        taken[group["action"]] += group["count_all"]
        menus[group["actions"]] += group["count_all"]
    for menu, rows in menus.items():
        offered.update(dict.fromkeys(from_json(menu), rows))
    remedy = "Give the share that each arm had. If their shares differed, add a column action_prob."
    if len(menus) == 1 and len(taken) * probability > 1 + ROUNDING:
        raise DataError(
            f"{source} has {len(taken):,} actions, which cannot each have had the probability "
            f"{probability:g}. {remedy}"
        )
    for action, rows in taken.most_common():
        expected = probability * offered[action]
        by_chance = DEVIATIONS * math.sqrt(expected * (1 - probability)) + 3
        if abs(rows - expected) > ROUNDING * expected + by_chance:
            raise DataError(
                f"{source}: {action[:80]!r} was chosen in {rows / offered[action]:.1%} of "
                f"{offered[action]:,} {counted}, which does not fit --probability {probability:g}. "
                f"One file must hold all arms. {remedy}"
            )


def tested_among(actions: Sequence[str], table: pa.Table, probability: float) -> list[str] | None:
    """Return the test's arms if they were only some of the experiment's actions, and otherwise None."""
    taken = set(table["action"].to_pylist())
    listed = table["actions"].unique().to_pylist()
    is_plain = all(table[name].null_count == table.num_rows for name in ("action_features", "action_probs"))
    if not is_plain or len(listed) > 1 or not listed[0] or from_json(listed[0]) != list(actions):
        return None
    whole = abs(len(taken) * probability - 1) <= ROUNDING
    return [action for action in actions if action in taken] if whole and len(taken) < len(actions) else None
