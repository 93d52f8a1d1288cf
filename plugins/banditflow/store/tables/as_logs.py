"""Log files that are CSV or Parquet tables, turned into JSON lines as they are read."""

import re
from collections.abc import Iterator
from itertools import islice

from pydantic_core import to_json

from banditflow.settings import FIELDS, Tables
from banditflow.store.location import Location
from banditflow.store.records import Role
from banditflow.store.tables.mapping import Mapped, MappedTable

ROWS_AT_ONCE = 10_000
_REWARD_FIELDS = ("event_id", "reward", "timestamp", "reward_id", "shown")
_DECISION_FIELDS = tuple(field for field in FIELDS if field not in ("reward", "reward_id", "shown"))


def is_table(name: str) -> bool:
    return bool(re.search(r"\.(csv|tsv|parquet|pq)(\.gz)?$", name, re.IGNORECASE))


def table_lines(location: Location, role: Role, tables: Tables) -> Iterator[list[tuple[int, bytes]]]:
    """Batches of JSON lines, each with its line number in the table."""
    rewards = role == "rewards"
    rows = iter(
        MappedTable(
            location,
            wanted=_REWARD_FIELDS if rewards else _DECISION_FIELDS,
            needed=("event_id", "reward") if rewards else ("event_id", "timestamp", "action", "action_prob"),
            columns=tables.rewards if rewards else tables.decisions,
            features=() if rewards else tables.features,
            advice=f"Name its columns in logs.tables.{role}{'' if rewards else ' and logs.tables.features'}.",
        )
    )
    while batch := [(mapped.row.line, _as_line(mapped)) for mapped in islice(rows, ROWS_AT_ONCE)]:
        yield batch


def _as_line(mapped: Mapped) -> bytes:
    """A fault is passed on in a form that the join counts as malformed."""
    fault = mapped.fault
    if fault and not fault.field:
        return str(fault).encode()
    unreadable = {fault.field: str(fault.value), "banditflow_fault": fault.reason} if fault else {}
    return to_json(mapped.fields | unreadable, inf_nan_mode="null")
