"""The `gate` and `deploy` sections."""

from typing import Annotated

from pydantic import (
    Field,
)

from banditflow.config.section import Section
from banditflow.times import Duration


class Gate(Section):
    enabled: bool = True
    margin: float = Field(0.02, ge=0, lt=1)
    canary: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.1, 0.5, 0.5)
    min_rows: int = Field(200, ge=1)


class Deploying(Section):
    approval: bool = False
    approval_timeout: Duration | None = None
