"""A message is stored as a code with values. Its sentence is written here, when it is shown."""

from collections.abc import Iterable
from string import Formatter
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from banditflow.formatting import format_number
from banditflow.messages.findings import FINDINGS
from banditflow.messages.health import HEALTH
from banditflow.messages.verdicts import VERDICTS
from banditflow.times import MILLISECOND, Span, show_duration, show_time

TEMPLATES = VERDICTS | FINDINGS | HEALTH


class Message(BaseModel):
    """Something to tell a person. Programs look at `code` and `values`, and never at the sentence.

    Stores outlive releases, so a code keeps its name and the names of its values. Its wording may change.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
    code: str  # a key of TEMPLATES
    values: "dict[str, Message | Span | int | float | str | None]" = {}

    @classmethod
    def of(cls, code: str, /, **values: Any) -> Self:
        """Return the message with this code and these values."""
        return cls(code=code, values=values)

    def render(self, **context: Any) -> str:
        """Write the sentence. `context` has more values, from the enclosing ledger record."""
        if self.code not in TEMPLATES:  # a later release stored it
            return f"{self.code}: {self.values}"
        values = {
            name: value.render(**context) if isinstance(value, Message) else value
            for name, value in self.values.items()
        }
        # {subject} is the model that a verdict is about. A caller may name it in `context`.
        return _Formatter().vformat(TEMPLATES[self.code], (), {"subject": "It"} | context | values)

    def __str__(self) -> str:
        return self.render()


def text_of(messages: Iterable[Message], **context: Any) -> str:
    """Write several messages as one paragraph."""
    return " ".join(message.render(**context) for message in messages)


def model_name(model_id: str | None) -> str:
    """Return a model's id, or the words for the baseline rule or the uniform policy."""
    if model_id == "baseline":
        return "the baseline rule"
    return model_id or "the uniform policy"


class _Formatter(Formatter):
    """Adds the formats `model`, `time`, `duration` (of milliseconds), `number` and `singular|plural`."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "model":
            return model_name(value)
        if value is None:  # an optional part of the sentence
            return ""
        match format_spec.split("|"):
            case ["time"]:
                return show_time(value)
            case ["duration"]:
                return show_duration(value * MILLISECOND)
            case ["number"]:
                return format_number(value)
            case [singular, plural]:
                return f"{value:,} {singular if value == 1 else plural}"
        return format(value, format_spec)
