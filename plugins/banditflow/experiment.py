"""An experiment: the validated content of one YAML file."""

from collections.abc import Hashable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from banditflow import settings
from banditflow.aws_settings import Aws
from banditflow.errors import ConfigError
from banditflow.settings import MAX_ACTIONS, SWITCH, Section
from banditflow.times import Span, Windows, check_cron
from banditflow.trial_settings import Contender, Ray, Trials

MAX_FILE_BYTES = 1_000_000


class Experiment(Section):
    """What to learn, from which logs, and how carefully to deploy. See docs/configuration.md."""

    name: str
    store: settings.Place
    actions: tuple[int | str, ...] | None = None
    schedule: str | None = "@hourly"
    split: float = Field(0.8, gt=0, le=1)
    rewards: settings.Rewards = settings.Rewards()
    baseline: Annotated[settings.Baseline | None, SWITCH] = None
    logs: settings.Logs = settings.Logs()
    join: settings.Joining = settings.Joining()
    train: settings.Training = settings.Training()
    learner: settings.AnyLearner = settings.DefaultLearner()
    trials: Annotated[Trials | None, SWITCH] = None
    gate: Annotated[
        settings.Gate, BeforeValidator(lambda given: {"enabled": given} if isinstance(given, bool) else given)
    ] = settings.Gate()
    health: settings.Health = settings.Health()
    deploy: settings.Deploying = settings.Deploying()
    serving: settings.Server = settings.Server()
    aws: Aws = Aws()
    ray: Annotated[Ray | None, SWITCH] = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a YAML file. Relative locations in it are relative to the file."""
        path = Path(path)
        try:
            return cls.model_validate(read_yaml(path), context={"base": path.resolve().parent})
        except ValidationError as error:
            raise ConfigError(f"{path}: {explain(error)}") from None

    @field_validator("name")
    @classmethod
    def _usable_as_dag_id(cls, name: str) -> str:
        letters = name.replace("-", "").replace("_", "").replace(".", "")
        if (
            not (letters.isascii() and letters.isalnum() and name[0].isalnum())
            or len(name) > 200
            or ".." in name
        ):
            raise ValueError("use up to 200 letters, digits, hyphens, underscores and single dots")
        return name

    @field_validator("actions", mode="before")
    @classmethod
    def _list_the_actions(cls, given: Any) -> Any:
        if given is None:
            return None
        actions = range(1, given + 1) if type(given) is int else given
        if (
            not isinstance(actions, list | tuple | range)
            or not 2 <= len(actions[: MAX_ACTIONS + 1]) <= MAX_ACTIONS
        ):
            raise ValueError(f"give a list of 2 to {MAX_ACTIONS} actions, or their number")
        for action in actions:
            if type(action) not in (int, str) or action == "":
                raise ValueError(f"YAML read an action as {action!r}; put each name in quotes")
        if len({str(action) for action in actions}) < len(actions):
            raise ValueError("list each action once")
        return tuple(actions)

    @field_validator("schedule")
    @classmethod
    def _is_cron(cls, schedule: str | None) -> str | None:
        check_cron(schedule or "@hourly")
        return schedule

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.ray and self.aws.training:
            raise ValueError("ray and aws.training both say where to train: keep one")
        if self.ray and self.ray.evaluate and self.aws.evaluation:
            raise ValueError("ray.evaluate and aws.evaluation both say where to evaluate: keep one")
        if len(contenders(self)) > 1 and self.split == 1:
            raise ValueError("split is 1, which leaves no rows to choose among trials.candidates: lower it")
        return self


def contenders(experiment: Experiment) -> list[Contender]:
    """The candidates of a cycle, with their grids spread out; none without a `trials` section."""
    try:
        return experiment.trials.contenders(experiment.learner, experiment.train) if experiment.trials else []
    except ValidationError as error:
        raise ValueError(f"a grid of trials.candidates: {explain(error)}") from None


def windows_of(experiment: Experiment) -> Windows:
    return Windows(experiment.schedule or "@hourly")


def last_closed_window(experiment: Experiment, moment: datetime) -> Span:
    return windows_of(experiment).last_ended(moment - experiment.rewards.delay)


def reach_of_decisions(experiment: Experiment, window: Span) -> Span:
    """A little beyond the window, to recognise a retry across its edge."""
    lookback = experiment.join.lookback
    return Span(start=window.start - lookback, end=window.end + min(lookback, experiment.rewards.wait))


def earliest_reward(experiment: Experiment) -> timedelta:
    """How long before its decision a slow clock may stamp a reward."""
    return windows_of(experiment).usual + experiment.join.lookback


def explain(error: ValidationError) -> str:
    """Each fault as key, value and remedy."""
    faults = error.errors(include_url=False)
    return "; ".join(map(_explain_fault, faults[:10]))


def _explain_fault(fault: ErrorDetails) -> str:
    parts = [str(part) for part in fault["loc"] if not str(part).startswith("[")]  # pydantic's own
    key, remedy = ".".join(parts), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{key} is missing"
    if remedy.startswith("unknown key") or not key:
        return f"{key}: {remedy}" if key else remedy
    if fault["type"] == "model_type":
        remedy = "this is a section, with keys of its own"
    return f"{key} is {repr(fault['input'])[:80]}: {remedy[0].lower()}{remedy[1:]}"


class _StrictLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return dict(super().construct_mapping(node, deep))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over 1 MB, too large for an experiment file.")
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Give the path of an experiment's YAML file.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Indent with spaces, and quote values that start with @ or *." * ("twice" not in str(error))
        raise ConfigError(f"{path}, line {line}: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}. Save it as YAML in UTF-8.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no experiment. It needs at least the keys 'name' and 'store'.")
    return content
