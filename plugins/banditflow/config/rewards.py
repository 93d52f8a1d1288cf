"""The `rewards` section."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, model_validator

from banditflow.config.monitor import MetricName
from banditflow.config.section import Section
from banditflow.times import Duration

MAX_PARTS = 20
MAX_WEIGHT = 1e9


class RewardPart(Section):
    """The reward lines with one `metric`."""

    weight: float = Field(1, ge=-MAX_WEIGHT, le=MAX_WEIGHT)
    """What one unit of the metric adds to the reward; negative for a cost. Changing it rebuilds the model,
    and needs no new join."""
    wait: Duration | None = None
    """How long after its decision a line of this metric counts; by default, `rewards.wait`."""


class Rewards(Section):
    """Which rewards count for a decision, and how."""

    wait: Duration = timedelta(minutes=10)
    """How long after its decision a reward counts."""
    grace: Duration = timedelta(minutes=2)
    """The time allowed for log files to arrive. A window closes at its end + wait + grace."""
    default: float = 0
    """The reward of a decision that got none."""
    combine: Literal["first", "last", "sum", "mean", "max"] = "sum"
    """How several rewards for one decision are combined."""
    match: Literal["event_id", "unit_id"] = "event_id"
    """What ties a reward to its decision. `unit_id` credits it to its [unit's
    decisions](campaign.md#rewards-by-unit)."""
    credit: Literal["last", "first", "equal"] = "last"
    """With `match: unit_id`, which of a unit's decisions earn its reward."""
    cap: float | None = None
    """Training and the gate clip larger rewards to this value. Joins, estimates and the lift keep the raw
    values. Changing it rebuilds the model."""
    outliers: Literal["tame", "keep"] = "tame"
    """`tame` clips a lone reward [far beyond all others](gate.md#outliers), and `keep` lets it count as it
    is. Changing it rebuilds the model."""
    parts: dict[MetricName, RewardPart] = Field(default_factory=dict, max_length=MAX_PARTS)
    """[Metrics that add to the reward](rewards.md), by name, each with its weight and wait."""

    @model_validator(mode="after")
    def _credit_needs_units(self) -> Self:
        if self.credit != "last" and self.match != "unit_id":
            raise ValueError("credit says which of a unit's decisions earn its reward: add `match: unit_id`")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each part that counts, in the order of their names."""
        return {name: part.weight for name, part in sorted(self.parts.items()) if part.weight}

    @property
    def delay(self) -> timedelta:
        """How long after its end a window closes."""
        return self.wait + self.grace

    @property
    def keeps_outliers(self) -> bool:
        """Whether a lone reward far beyond all others counts as it is."""
        return self.outliers == "keep"
