"""The settings that decide how log files are read."""

from typing import Any, NamedTuple

from banditflow.config.logs import Tables
from banditflow.times import Zones


class Dialect(NamedTuple):
    """How to read log files: the columns of tables, the zones of their clocks, and what a reward names."""

    tables: Tables = Tables()
    zones: Zones = ()
    by_unit: bool = False  # a reward may name a unit in place of a decision

    @property
    def key(self) -> list[Any]:
        """The settings as plain values, to name a cache by."""
        return [self.tables.model_dump(), self.zones, self.by_unit]
