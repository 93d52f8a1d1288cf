"""What, beside their lines, decides how log files are read."""

from typing import Any, NamedTuple

from banditflow.config.logs import Tables
from banditflow.times import Zones


class Dialect(NamedTuple):
    tables: Tables = Tables()
    zones: Zones = ()
    by_unit: bool = False  # a reward may name a unit in place of a decision

    @property
    def key(self) -> list[Any]:
        return [self.tables.model_dump(), self.zones, self.by_unit]
