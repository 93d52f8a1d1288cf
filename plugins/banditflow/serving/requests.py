"""The bodies that the server accepts, with their limits."""

from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictInt, StrictStr, model_validator

from banditflow.learners.features import MAX_DEPTH
from banditflow.settings import MAX_ACTIONS
from banditflow.times import to_ms

MAX_FEATURES = 100_000
MAX_SECONDS = 1e11


def _within_limits(features: list[Any] | dict[str, Any]) -> list[Any] | dict[str, Any]:
    level, count = [features], 0
    for _ in range(MAX_DEPTH):
        values = [value for nest in level for value in (nest.values() if isinstance(nest, dict) else nest)]
        if (count := count + len(values)) > MAX_FEATURES:
            raise ValueError(f"send at most {MAX_FEATURES:,} features")
        if not (level := [value for value in values if isinstance(value, list | dict)]):
            return features
    raise ValueError(f"nest features at most {MAX_DEPTH} deep")


def _short_text(name: int | str) -> int | str:
    if not 1 <= len(str(name)) <= 1000:
        raise ValueError("use 1 to 1000 characters")
    return name


def _epoch_seconds(moment: float | datetime) -> float:
    seconds = to_ms(moment) / 1000 if isinstance(moment, datetime) else moment
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError("give epoch seconds, not milliseconds, or ISO 8601")
    return seconds


Features = Annotated[list[Any] | dict[str, Any], AfterValidator(_within_limits)]
Name = Annotated[StrictStr | StrictInt, AfterValidator(_short_text)]


class DecisionRequest(BaseModel):
    observation: Features
    actions: list[Name] | None = Field(None, min_length=1, max_length=MAX_ACTIONS)
    action_features: list[Features] | dict[str, Features] | None = Field(None, max_length=MAX_ACTIONS)
    event_id: Name | None = None
    baseline_action: Name | None = None
    unit_id: Name | None = None


class RewardRequest(BaseModel):
    event_id: Name
    reward: float | None = Field(None, ge=-1e15, le=1e15)
    timestamp: Annotated[float | datetime, AfterValidator(_epoch_seconds)] | None = None
    reward_id: Name | None = None
    shown: StrictBool | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.reward is None and self.shown is not False:
            raise ValueError("reward is missing: send a number, or shown: false")
        return self
