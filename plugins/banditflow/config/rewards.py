"""The `rewards` section."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import model_validator

from banditflow.config.section import Section
from banditflow.times import Duration


class Rewards(Section):
    """Which rewards count for a decision, and how."""

    wait: Duration = timedelta(minutes=10)
    """How long after its decision a reward counts."""
    grace: Duration = timedelta(minutes=2)
    """Time for log files to land. A window closes at its end + wait + grace."""
    default: float = 0
    """The reward of a decision that got none."""
    combine: Literal["first", "last", "sum", "mean", "max"] = "sum"
    """What counts, of several rewards for one decision."""
    match: Literal["event_id", "unit_id"] = "event_id"
    """`unit_id` credits a reward to its [unit's decisions](campaign.md#rewards-by-unit)."""
    credit: Literal["last", "first", "equal"] = "last"
    """Which of a unit's decisions earn its reward."""
    cap: float | None = None
    """Training and the gate take any larger reward as this one. Joins, estimates and the lift keep the raw
    values. Changing it rebuilds the model."""
    outliers: Literal["tame", "keep"] = "tame"
    """`keep` lets a lone reward [far beyond all others](gate.md#outliers) count as it is. Changing it
    rebuilds the model."""

    @model_validator(mode="after")
    def _credit_needs_units(self) -> Self:
        if self.credit != "last" and self.match != "unit_id":
            raise ValueError("credit says which of a unit's decisions earn its reward: add `match: unit_id`")
        return self

    @property
    def credit_lookback(self) -> timedelta:
        """How long before a window a decision may lie that competes for its rewards."""
        return self.wait if self.match == "unit_id" else timedelta()

    @property
    def delay(self) -> timedelta:
        """How long after its end a window closes."""
        return self.wait + self.grace

    @property
    def keeps_outliers(self) -> bool:
        """Whether a lone reward far beyond all others counts as it is."""
        return self.outliers == "keep"
