"""The places of logged slates. A decision for one action is a slate of one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from banditflow.features.arrays import Floats, Indices


@dataclass(frozen=True)
class Places:
    """Arrays with an entry for each place of each row, in the order of the rows."""

    rows: Indices
    places: Indices  # from 0
    actions: list[str]
    probability: Floats  # of the action, given the places above it
    order: Floats  # the chance that it precedes the next action, and does not follow it; NaN if not logged
    reward: Floats

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        """Return the places of these joined rows."""
        names: dict[str, str] = {}
        actions: list[str] = []
        parts, first = [], 0
        columns = ["slate", "slate_rewards", "action", "action_prob", "reward"]
        for batch in table.select(columns).to_batches(10_000):
            numbers = []
            for row, (slate, rewards, action, chance, total) in enumerate(
                zip(*batch.to_pydict().values(), strict=True), first
            ):
                entries = from_json(slate) if slate else [{"action": action, "action_prob": chance or 1}]
                for place, (entry, reward) in enumerate(zip(entries, rewards or [total], strict=True)):
                    actions.append(names.setdefault(name := item_of(entry), name))
                    order_prob = _probability(entry.get("order_prob"))
                    numbers.append((row, place, float(entry["action_prob"]), order_prob, reward))
            parts.append(np.array(numbers).reshape(-1, 5))
            first += len(batch)
        rows, places, probability, order, reward = np.concatenate(parts).T
        return cls(rows.astype(np.intp), places.astype(np.intp), actions, probability, order, reward)


def item_of(place: dict[str, Any]) -> str:
    """Return the action of a logged place, spelled as the join spells it in the menu."""
    return action if isinstance(action := place["action"], str) else to_json(action).decode()


def _probability(value: Any) -> float:
    return value if isinstance(value, int | float) and 0 <= value <= 1 else np.nan
