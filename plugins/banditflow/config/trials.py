"""The `trials` and `ray` sections of an experiment file."""

import math
from collections.abc import Iterator
from datetime import timedelta
from itertools import product
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, JsonValue

from banditflow.config.aws import InstanceType, Timeout
from banditflow.config.learner import AnyLearner, OwnLearner, Training
from banditflow.config.section import Section, as_list
from banditflow.times import Duration

MAX_CANDIDATES = 64
MAX_ITERATIONS = 1000
MAX_LABEL = 200  # Airflow keeps 250 characters of a mapped task's label
MaxFailures = Annotated[int, Field(ge=-1, le=1000)]
Cpus = Annotated[float, Field(gt=0, le=1024)]
Gpus = Annotated[float, Field(ge=0, le=1024)]


class Resources(Section):
    cpus: Cpus | None = None
    gpus: Gpus | None = None
    instance_type: InstanceType | None = None


class Contender(BaseModel):
    """One candidate, or one point of its grid, with nothing left to inherit."""

    learner: AnyLearner
    training: Training
    label: str = ""
    resources: Resources = Resources()
    max_failures: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        """Those that differ from the defaults."""
        given = self.learner.model_dump(exclude_defaults=True, exclude={"type"})
        return {**given.pop("options", {}), **given, **self.training.model_dump(exclude_defaults=True)}


class Candidate(Resources):
    name: str | None = Field(None, min_length=1, max_length=MAX_LABEL)
    learner: AnyLearner | None = None
    train: Training = Training()
    grid: dict[str, Annotated[tuple[JsonValue, ...], BeforeValidator(as_list), Field(min_length=1)]] = Field(
        default_factory=dict
    )
    max_failures: MaxFailures | None = None

    def spread(self, learner: AnyLearner, training: Training, max_failures: int) -> Iterator[Contender]:
        """The arguments are the experiment's, for what this candidate leaves open."""
        learner = self.learner or learner
        for values in product(*self.grid.values()):
            point = dict(zip(self.grid, values, strict=True))
            settings = learner.model_dump()
            limits = training.model_dump() | self.train.model_dump(exclude_unset=True)
            for key, value in point.items():
                if key in limits:
                    limits[key] = value
                elif isinstance(learner, OwnLearner) and key != "floor":
                    settings["options"][key] = value
                else:
                    settings[key] = value
            yield Contender(
                label=self._label(learner, point),
                learner=settings,
                training=limits,
                resources=self.model_dump(include=set(Resources.model_fields)),
                max_failures=max_failures if self.max_failures is None else self.max_failures,
            )

    def _label(self, learner: AnyLearner, point: dict[str, Any]) -> str:
        own = {} if self.name else Contender(learner=self.learner, training=self.train).settings
        shown = (f"{key}={value}" for key, value in (own | point).items())
        return " ".join([self.name or learner.type.rpartition(":")[2], *shown])[:MAX_LABEL]


class Checkpoints(Section):
    every: int = Field(1, ge=1)
    keep: int = Field(2, ge=1)
    by: str | None = None


class Stop(Section):
    iterations: int = Field(MAX_ITERATIONS, ge=1, le=MAX_ITERATIONS)
    time: Duration | None = None
    at_least: dict[str, float] = Field(default_factory=dict)
    at_most: dict[str, float] = Field(default_factory=dict)


def _candidates(given: object) -> list[object]:
    return [{"learner": each} if isinstance(each, str) else each for each in as_list(given)]


class Trials(Section):
    candidates: Annotated[tuple[Candidate, ...], BeforeValidator(_candidates), Field(min_length=1)] = (
        Candidate(),
    )
    validation: float = Field(0.5, gt=0, lt=1)
    checkpoints: Checkpoints = Checkpoints()
    stop: Stop = Stop()
    max_failures: MaxFailures = 3

    def contenders(self, learner: AnyLearner, training: Training) -> list[Contender]:
        count = sum(math.prod(map(len, candidate.grid.values())) for candidate in self.candidates)
        if count > MAX_CANDIDATES:
            raise ValueError(
                f"trials.candidates come to {count:,} with their grids: give at most {MAX_CANDIDATES}"
            )
        found: list[Contender] = []
        for new in (
            each for given in self.candidates for each in given.spread(learner, training, self.max_failures)
        ):
            if any((old.learner, old.training) == (new.learner, new.training) for old in found):
                raise ValueError(f"trials.candidates has the settings of {new.label!r} twice: list each once")
            if any(old.label == new.label for old in found):
                raise ValueError(
                    f"trials.candidates has the label {new.label!r} twice: give each its own name"
                )
            found.append(new)
        return found


class Ray(Section):
    connection: str = "ray_default"
    cpus: Cpus = 1
    gpus: Gpus = 0
    evaluate: bool = False
    python: str = Field("python", min_length=1)
    runtime_env: dict[str, JsonValue] = Field(default_factory=dict)
    poll: Timeout = timedelta(seconds=5)
    timeout: Timeout = timedelta(hours=1)
