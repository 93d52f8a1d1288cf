"""What a join's reward lines add up to, by status. Both engines write this table for the health checks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import fsum
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json, to_json

from banditflow.storage.location import Location
from banditflow.store.outputs import Manifest

AMOUNTS_FILE = "amounts.jsonl"
LATE = ("rewards_late", "metrics_late")
SQL_VALUES = {
    "samples": 1000,  # the size of the sample of rewards without a decision
    "steps": 20,  # the number of groups of late rewards for each unit of log(delay)
    # The statuses for which `for_window` and `in_window` are set.
    "placed_in_time": ", ".join(f"'{status}'" for status in (*LATE, "rewards_conflicting")),
}


class Amount(NamedTuple):
    """A group of reward lines with one status, which the stored field `fate` names.

    Late lines are grouped by their delay. Lines without a decision are grouped at random, and each such group
    names one of its lines, drawn in proportion to its size.
    """

    fate: str
    metric: str | None
    is_notice: bool  # they say `"shown": false`, and each has the size 1
    names_item: bool  # set only for used and unplaced rewards
    for_window: bool  # their decisions lie in the window
    in_window: bool  # their times lie in the window
    lines: int
    total: float
    size: float  # the sum of absolute values
    largest: float
    delay_ms: int | None  # the longest
    # The sampled line, in a group without a decision:
    event_id: str | None
    unit_id: str | None
    action: str | None
    time_ms: int | None
    last_ms: int | None  # the end of its day, if it has a date alone


def write_amounts(amounts: Sequence[Amount], folder: Path) -> None:
    """Write the amounts into a join's folder, unless there are none."""
    if amounts:
        lines = sorted(to_json(amount._asdict()) + b"\n" for amount in amounts)
        (folder / AMOUNTS_FILE).write_bytes(b"".join(lines))


def read_amounts(root: Location, manifest: Manifest) -> list[Amount]:
    """Return the amounts of a stored join."""
    if AMOUNTS_FILE not in manifest.files:
        return []
    content = (root / manifest.path(AMOUNTS_FILE)).read_existing()
    return [Amount(**from_json(line)) for line in content.splitlines()]


def count_lines(amounts: Iterable[Amount]) -> Counter[str]:
    """Return the number of lines under each status."""
    counts = Counter[str]()
    for amount in amounts:
        counts[amount.fate] += amount.lines
    return counts


def sum_values(amounts: Iterable[Amount]) -> dict[str, float]:
    """Return the sum under each status. A metric's numbers count only under the statuses of metrics."""
    totals: dict[str, list[float]] = {}
    for amount in amounts:
        if not amount.is_notice and (amount.metric is None or amount.fate.startswith("metrics_")):
            totals.setdefault(amount.fate, []).append(amount.total)
    return {status: fsum(totals[status]) for status in sorted(totals)}
