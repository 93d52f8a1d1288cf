"""The `trials` and `ray` sections of an experiment file."""

import math
from collections.abc import Iterator
from datetime import timedelta
from itertools import combinations, product
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue

from banditflow.config.aws import InstanceType, Timeout
from banditflow.config.learner import AnyLearner, CustomLearnerConfig, TrainConfig
from banditflow.config.section import Section, SectionError, as_list
from banditflow.times import Duration

MAX_CANDIDATES = 64
MAX_ITERATIONS = 1000
MAX_LABEL = 200  # Airflow keeps 250 characters of a mapped task's label
MaxFailures = Annotated[int, Field(ge=-1, le=1000)]
Cpus = Annotated[float, Field(gt=0, le=1024)]
Gpus = Annotated[float, Field(ge=0, le=1024)]


class Resources(Section):
    """The machine that a candidate needs."""

    cpus: Cpus | None = None
    """The CPUs to reserve on Ray; elsewhere, the most threads to use."""
    gpus: Gpus | None = None
    """The GPUs to reserve on Ray."""
    instance_type: InstanceType | None = None
    """The instance type on SageMaker. By default, `aws.training.instance_type`."""


class TrialConfig(BaseModel):
    """One candidate, or one point of its grid, with nothing left to inherit."""

    learner: AnyLearner
    training: TrainConfig
    label: str = ""
    resources: Resources = Resources()
    max_failures: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        changed = self.learner.model_dump(exclude_defaults=True, exclude={"type"})
        return {**changed.pop("options", {}), **changed, **self.training.model_dump(exclude_defaults=True)}


class Candidate(Resources):
    """One entry of `trials.candidates`."""

    name: str | None = Field(None, min_length=1, max_length=MAX_LABEL)
    """The mapped task's label. By default, made from its settings."""
    learner: AnyLearner | None = None
    """The candidate's learner. By default, the experiment's."""
    train: TrainConfig = TrainConfig()
    """The keys of `train` that differ from the experiment's."""
    grid: dict[str, Annotated[tuple[JsonValue, ...], BeforeValidator(as_list), Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """Lists of values for keys of `learner` or `train`, or for your own learner's options. Each combination
    is a trial."""
    max_failures: MaxFailures | None = None
    """This candidate's own `trials.max_failures`."""

    def expand(self, learner: AnyLearner, training: TrainConfig, max_failures: int) -> Iterator[TrialConfig]:
        """Yield each point of the grid. The arguments fill in what this candidate leaves open."""
        learner = self.learner or learner
        for values in product(*self.grid.values()):
            point = dict(zip(self.grid, values, strict=True))
            learner_values = learner.model_dump()
            train_values = training.model_dump() | self.train.model_dump(exclude_unset=True)
            for key, value in point.items():
                if key in train_values:
                    train_values[key] = value
                elif isinstance(learner, CustomLearnerConfig) and key != "floor":
                    learner_values["options"][key] = value
                else:
                    learner_values[key] = value
            yield TrialConfig(
                label=self._label(learner, point),
                learner=learner_values,
                training=train_values,
                resources=self.model_dump(include=set(Resources.model_fields)),
                max_failures=max_failures if self.max_failures is None else self.max_failures,
            )

    def _label(self, learner: AnyLearner, point: dict[str, Any]) -> str:
        settings = {} if self.name else TrialConfig(learner=self.learner, training=self.train).settings
        shown = (f"{key}={value}" for key, value in (settings | point).items())
        return " ".join([self.name or learner.type.rpartition(":")[2], *shown])[:MAX_LABEL]


class Checkpoints(Section):
    """The section `trials.checkpoints`."""

    every: int = Field(1, ge=1)
    """Iterations between checkpoints. There is always one at the end."""
    keep: int = Field(2, ge=1)
    """How many of the best checkpoints are kept. The latest is kept too."""
    by: str | None = None
    """The metric that ranks checkpoints. The best becomes the model; without a metric, the last does."""


class Stop(Section):
    """The section `trials.stop`."""

    iterations: int = Field(MAX_ITERATIONS, ge=1, le=MAX_ITERATIONS)
    """The most iterations. The default is also the highest value allowed."""
    time: Duration | None = None
    """The most time to spend learning, over all attempts. It is checked between iterations."""
    at_least: dict[str, float] = Field(default_factory=dict)
    """Metrics, and the values that they must rise to for the trial to stop, as in `{reward: 0.9}`."""
    at_most: dict[str, float] = Field(default_factory=dict)
    """Metrics, and the values that they must fall to for the trial to stop, as in `{loss: 0.01}`."""


def _expand_bare_learners(value: object) -> list[object]:
    return [{"learner": entry} if isinstance(entry, str) else entry for entry in as_list(value)]


class Trials(Section):
    """The section `trials`."""

    candidates: Annotated[
        tuple[Candidate, ...], BeforeValidator(_expand_bare_learners), Field(min_length=1)
    ] = (Candidate(),)
    """A list of learners, or of candidates with their own keys. At most 64, grids included. By default, the
    experiment's learner."""
    validation: float = Field(0.5, gt=0, lt=1)
    """The share of test rows on which the winner is chosen. The rest is the gate's."""
    checkpoints: Checkpoints = Checkpoints()
    """What a trial saves as it goes."""
    stop: Stop = Stop()
    """When a trial ends early."""
    max_failures: MaxFailures = 3
    """How many times a failed trial is retried; `-1` for no limit."""

    def expand(self, learner: AnyLearner, training: TrainConfig) -> list[TrialConfig]:
        """Return one configuration for each candidate and each point of its grid."""
        count = sum(math.prod(map(len, candidate.grid.values())) for candidate in self.candidates)
        if count > MAX_CANDIDATES:
            raise ValueError(
                f"trials.candidates come to {count:,} with their grids: give at most {MAX_CANDIDATES}"
            )
        configs: list[TrialConfig] = []
        for candidate in self.candidates:
            configs += candidate.expand(learner, training, self.max_failures)
        for first, second in combinations(configs, 2):
            if (first.learner, first.training) == (second.learner, second.training):
                raise ValueError(
                    f"trials.candidates has the settings of {second.label!r} twice: list each once"
                )
            if first.label == second.label:
                raise ValueError(f"trials.candidates has the label {second.label!r} twice: rename one")
        return configs


def _require_addresses(runtime_env: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for key in ("working_dir", "py_modules"):
        for address in as_list(runtime_env.get(key) or ()):
            if "://" not in str(address):
                raise SectionError(
                    f"{key} has the path {address!r}, but Ray's HTTP API uploads nothing. "
                    "Give the address of a zip file, such as s3://bucket/code.zip"
                )
    if not isinstance(runtime_env.get("env_vars", {}), dict):
        raise SectionError("env_vars must map names to values")
    return runtime_env


class Ray(Section):
    """The section `ray`."""

    connection: str = "ray_default"
    """Airflow's connection with the dashboard's host and port, and the cluster's token as password."""
    cpus: Cpus = 1
    """The CPUs of each job, unless its candidate says otherwise."""
    gpus: Gpus = 0
    """The GPUs of each job, unless its candidate says otherwise."""
    evaluate: bool = False
    """Whether to run evaluations on Ray too."""
    python: str = Field("python", min_length=1)
    """The Python interpreter on the cluster."""
    runtime_env: Annotated[dict[str, JsonValue], AfterValidator(_require_addresses)] = Field(
        default_factory=dict
    )
    """Ray's runtime environment. `working_dir` and `py_modules` take URLs, not paths. Keep secrets out."""
    poll: Timeout = timedelta(seconds=5)
    """How often a job's status is checked."""
    timeout: Timeout = timedelta(hours=1)
    """How long a job may take."""
