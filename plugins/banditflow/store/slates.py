"""The places of logged slates. A decision for one action is a slate of one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from banditflow.features.arrays import Floats, Indices


@dataclass(frozen=True)
class Places:
    """An entry for each place, in the order of the rows."""

    rows: Indices
    places: Indices  # from 0
    actions: list[str]
    probability: Floats  # given the places above
    order: Floats  # that it came before the next and not after; NaN if that was not logged
    reward: Floats

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        names: dict[str, str] = {}
        actions: list[str] = []
        parts, first = [], 0
        columns = ["slate", "slate_rewards", "action", "action_prob", "reward"]
        for batch in table.select(columns).to_batches(10_000):
            numbers = []
            for row, (slate, earned, action, chance, total) in enumerate(
                zip(*batch.to_pydict().values(), strict=True), first
            ):
                listed = from_json(slate) if slate else [{"action": action, "action_prob": chance or 1}]
                for place, (each, reward) in enumerate(zip(listed, earned or [total], strict=True)):
                    actions.append(names.setdefault(name := item_of(each), name))
                    numbers.append(
                        (row, place, float(each["action_prob"]), _share(each.get("order_prob")), reward)
                    )
            parts.append(np.array(numbers).reshape(-1, 5))
            first += len(batch)
        rows, places, probability, order, reward = np.concatenate(parts).T
        return cls(rows.astype(np.intp), places.astype(np.intp), actions, probability, order, reward)


def item_of(place: dict[str, Any]) -> str:
    """As the join spells it in the menu."""
    return action if isinstance(action := place["action"], str) else to_json(action).decode()


def _share(value: Any) -> float:
    return value if isinstance(value, int | float) and 0 <= value <= 1 else np.nan
