"""The `rewards` section."""

from datetime import timedelta
from typing import Literal

from banditflow.config.section import Section
from banditflow.times import Duration


class Rewards(Section):
    wait: Duration = timedelta(minutes=10)
    grace: Duration = timedelta(minutes=2)
    default: float = 0
    combine: Literal["first", "last", "sum", "mean", "max"] = "first"
    cap: float | None = None
    outliers: Literal["tame", "keep"] = "tame"

    @property
    def delay(self) -> timedelta:
        """How long after its end a window closes."""
        return self.wait + self.grace

    @property
    def keeps_outliers(self) -> bool:
        return self.outliers == "keep"
