"""The `gate` and `deploy` sections."""

from typing import Annotated, Literal

from pydantic import Field

from banditflow.config.section import Section
from banditflow.times import Duration


class Gate(Section):
    """What evidence a new model needs."""

    _main_key = "enabled"

    enabled: bool = True
    """`gate: false` is short for switching it off, which promotes every new model."""
    refits: Literal["trust", "prove"] = "trust"
    """A refit has the live model's settings and code, and more healthy data. With `trust` it goes live unless
    the evidence or a backtest is against it. With `prove` it needs proof, as any other model does."""
    margin: float = Field(0.02, ge=0, lt=1)
    """The share of the live model's reward that all promotions together may risk losing."""
    canary: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.1, 0.5, 0.5)
    """The canary's share of traffic in each successive window. `[]` means no canary. With little traffic,
    the last share continues while the canary is ahead."""
    min_rows: int = Field(200, ge=1)
    """The gate uses the newest window's test rows, and adds earlier ones until it has about this many."""


class DeployConfig(Section):
    """Whether a person must approve a change."""

    approval: bool = False
    """A person approves each proposal and each forced deploy that goes through the DAG."""
    approval_timeout: Duration | None = None
    """How long to wait for an answer before it counts as a no. By default, the length of a usual window."""
