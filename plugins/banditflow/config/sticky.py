"""The `sticky` section."""

from typing import Any

from pydantic import model_validator

from banditflow.config.section import Section
from banditflow.times import Duration


class Sticky(Section):
    """For how long a unit keeps its action."""

    duration: Duration
    """For how long after its decision a unit keeps its action."""

    @model_validator(mode="before")
    @classmethod
    def _from_plain_duration(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"duration": value}
