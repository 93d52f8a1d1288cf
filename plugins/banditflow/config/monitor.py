"""The `monitor` and `guardrails` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from banditflow.config.section import Section, SectionError
from banditflow.messages.message import Message
from banditflow.schema import MAX_NAME
from banditflow.times import Duration

MAX_GUARDRAILS = 20
MetricName = Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME)]


class MonitorConfig(Section):
    """Where alerts go, and what happens on an alarm."""

    webhook: str | None = None
    """The id of an HTTP or Slack webhook connection, for [alerts](monitoring.md#alerts)."""
    on_alarm: Literal["alert", "freeze", "baseline"] = "alert"
    """What happens on an alarm. `freeze` and `baseline` alert, and also [act](monitoring.md#recovery)."""
    recover: bool = True
    """Whether to explore more, and to train without older rows, after the reward has dropped."""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if "/" in (self.webhook or ""):
            raise SectionError(
                "webhook is an address, which is a secret: give the id of an Airflow connection"
            )
        return self


class Guardrail(Section):
    """How far a model may move one metric, relative to the live model and to a fixed reference."""

    max_increase: float | None = Field(None, ge=0)
    """The rise that is allowed, such as 0.1 for 10% above the live model and above the
    [reference](monitoring.md#guardrails)."""
    max_decrease: float | None = Field(None, ge=0, le=1)
    """The fall that is allowed, such as 0.1 for 10% below the live model and below the reference."""
    wait: Duration | None = Field(None, exclude_if=lambda wait: wait is None)
    """How long after its decision a line of this metric counts; by default, `rewards.wait`."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.max_increase is None and self.max_decrease is None:
            raise ValueError("give max_increase or max_decrease, such as 0.1 for 10%")
        return self

    def exceeded(self, low: float, high: float) -> Message | None:
        """Return the limit that this whole range of relative change lies beyond, if there is one."""
        if self.max_increase is not None and low > self.max_increase:
            return Message.of("rise_allowed", share=self.max_increase)
        if self.max_decrease is not None and high < -self.max_decrease:
            return Message.of("fall_allowed", share=self.max_decrease)
        return None


Guardrails = dict[MetricName, Guardrail]
