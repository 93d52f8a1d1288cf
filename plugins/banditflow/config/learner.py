"""The `learner` and `train` sections."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, JsonValue, Tag

from banditflow.config.features import FeatureConfig
from banditflow.config.section import Section, Share

MEMORY_MB = 4096


class TrainConfig(Section):
    """How much data a model learns."""

    max_rows: int = Field(1_000_000, ge=1)
    """The most rows to train on. With more, training [samples](sampling.md) all its windows."""
    max_windows: int = Field(720, ge=1)
    """The most windows to train on. Empty windows do not count."""
    memory_mb: int = Field(MEMORY_MB, ge=256)
    """Training and evaluation use as many rows as fit in this much memory, beside Python's own."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The random seed. The same data and seed give the same model."""


class LearnerSettings(Section):
    """What the settings of all learners share."""

    floor: float = Field(0.01, ge=0.002, le=1)
    """The share of traffic that is spread evenly over the eligible actions; at least 0.002."""

    def learner_options(self, features: FeatureConfig) -> dict[str, Any]:
        """Return what the learner gets as `options`."""
        return {**self.model_dump(), "features": features}


class DefaultLearnerConfig(LearnerSettings):
    type: Literal["default"] = "default"
    """The built-in learner."""


class VowpalWabbitConfig(LearnerSettings):
    type: Literal["vw"] = "vw"
    """[Vowpal Wabbit](learners.md#vowpal-wabbit). `learner: vw` is short for it."""
    exploration: Literal["squarecb", "epsilon_greedy", "bag", "cover"] = "squarecb"
    """The exploration algorithm."""
    epsilon: Share = 0.05
    """For all but `squarecb`: the share of random choices."""
    policies: int = Field(3, ge=2, le=32)
    """For `bag` and `cover`: how many policies."""
    gamma_scale: float = Field(100, gt=0)
    """For `squarecb`: higher is greedier."""
    learning_rate: float = Field(0.5, gt=0)
    """Vowpal Wabbit's learning rate. It is lowered automatically when rewards are rare."""


class LegacyConfig(LearnerSettings):
    type: Literal["legacy"] = "legacy"
    """Goes on training [a model of the SageMaker RL orchestrator](migrating.md#models)."""
    exploration: Literal["epsilon_greedy", "bag", "cover"] = "epsilon_greedy"
    """The exploration algorithm."""
    epsilon: Share = 0
    """For `epsilon_greedy`: the share of random choices."""
    policies: int = Field(3, ge=1, le=1000)
    """For `bag` and `cover`: how many policies."""


class CustomLearnerConfig(LearnerSettings):
    type: str
    """[Your own learner](learners.md#your-own-learner), as `package.module:Class`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Any JSON values, for that class."""

    def learner_options(self, features: FeatureConfig) -> dict[str, Any]:
        """Return the key `options` alone."""
        return self.options


def _learner_tag(value: object) -> str:
    """Return the union's tag. It is in brackets, so that an error's location can tell it from a key."""
    name = str(value.get("type") if isinstance(value, dict) else getattr(value, "type", None))
    if re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        return "[custom]"
    return f"[{name}]" if name in ("default", "vw", "legacy") else name


def _with_type(value: object) -> object:
    """Expand the short forms: a bare name, and a section without `type`."""
    if isinstance(value, dict) or value is None:
        return {"type": "default", **(value or {})}
    return {"type": value} if isinstance(value, str) else value


AnyLearner = Annotated[
    Annotated[DefaultLearnerConfig, Tag("[default]")]
    | Annotated[VowpalWabbitConfig, Tag("[vw]")]
    | Annotated[LegacyConfig, Tag("[legacy]")]
    | Annotated[CustomLearnerConfig, Tag("[custom]")],
    Discriminator(
        _learner_tag,
        custom_error_type="learner",
        custom_error_message="give the type default, vw or legacy, or your own as package.module:Class",
    ),
    BeforeValidator(_with_type),
]
