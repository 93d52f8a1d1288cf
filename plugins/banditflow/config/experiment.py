"""An experiment: the validated content of one YAML file."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from banditflow.config.aws import Aws
from banditflow.config.catalogue import CatalogueConfig
from banditflow.config.features import FeatureConfig
from banditflow.config.gate import DeployConfig, Gate
from banditflow.config.health import Health
from banditflow.config.learner import AnyLearner, DefaultLearnerConfig, TrainConfig
from banditflow.config.loading import read_yaml
from banditflow.config.logs import JoinConfig, LogsConfig
from banditflow.config.monitor import MAX_GUARDRAILS, Guardrails, MonitorConfig
from banditflow.config.rewards import Rewards
from banditflow.config.section import SWITCH, LocationText, Section, explain, nearest
from banditflow.config.serving import Baseline, ServingConfig
from banditflow.config.sticky import Sticky
from banditflow.config.trials import Ray, TrialConfig, Trials
from banditflow.errors import ConfigError
from banditflow.schema import MAX_ACTIONS
from banditflow.times import Duration, Span, Windows, check_cron, check_zone, show_duration, whole_days

MAX_SHARE_LIMITS = 20
_Action = Annotated[str, Field(coerce_numbers_to_str=True)]


class Cloud(Section):
    """The sections `gcp` and `azure`."""

    connection: str | None = None
    """The id of Airflow's connection. Without one, and outside Airflow, the environment's credentials."""


class Experiment(Section):
    """What to learn, from which logs, and how carefully to deploy. See docs/configuration.md.

    The arguments are the keys of an experiment's file, and a section is a dict.

    :param name: The experiment's name and its DAG's id: letters, digits, `-`, `_` and `.`. It cannot change
        once the store is in use.
    :param store: Where this experiment alone keeps its logs, models and ledger: a folder, or an `s3://`,
        `gs://` or `az://bucket/prefix`. Every worker and server must reach it.
    :param actions: 2 to 1,000 names, or a count n for 1 to n. Leave it out if each request brings its own.
        `1` and `"1"` are one action.
    :param catalogue: [A table of items](catalogue.md), with a column `id` and their features. Requests then
        name items by id. A plain path is its `file`.
    :param features: [How to read a field](features.md), where its inferred type is wrong; and fields that
        must not be logged.
    :param schedule: A cron expression of five fields. A sixth is seconds, and is refused where it could be a
        weekday or a year. A window is the time between two ticks. `null` means manual runs only, with hourly
        windows.
    :param timezone: [The zone](campaign.md#time-zones) of the schedule, of times written without one, and of
        times shown.
    :param split: The share of the newest window's rows to train on. The gate tests on the rest, which a
        later model learns.
    :param rewards: How long to wait for rewards, and how they count.
    :param baseline: Starts from [the application's own rule](serving.md#starting-from-your-own-rule). Every
        request must then carry `baseline_action`.
    :param max_share: By action, [the largest share of decisions](campaign.md#limits-on-actions) that it may
        get, such as `{coupon: 0.2}`.
    :param sticky: Gives each `unit_id` the same action again. A plain duration, such as `28d`, says for how
        long.
    :param retention: For how long logs and joins are kept. With it, each run [prunes](erasure.md).
    :param logs: Where decisions and rewards lie, if not in the store.
    :param join: How far back a join looks, and its memory.
    :param train: How much data a model learns.
    :param learner: [The learning algorithm](learners.md): `default`, `vw` or `package.module:Class`, and its
        settings.
    :param trials: Trains [several candidates](trials.md) in each run, and picks the best.
    :param gate: [What evidence](gate.md) a new model needs.
    :param health: The limits beyond which a window is [held back](operating.md#health-checks).
    :param guardrails: [Other metrics](monitoring.md#guardrails) that a model must not harm, by name.
    :param monitor: Where alerts go, and what happens on an alarm.
    :param deploy: Whether a person must approve each deploy.
    :param serving: The server's address, and its spool: the local folder in which it buffers logs.
    :param aws: [The AWS services](aws.md) to use.
    :param ray: Trains on [a Ray cluster](trials.md#ray).
    :param gcp: For [a store or logs](clouds.md) in `gs://`.
    :param azure: For [a store or logs](clouds.md) in `az://`.
    """

    name: str
    store: LocationText
    actions: tuple[int | str, ...] | None = None
    catalogue: CatalogueConfig | None = None
    features: FeatureConfig = FeatureConfig()
    schedule: str | None = "@hourly"
    timezone: Annotated[str, AfterValidator(check_zone)] = "UTC"
    split: float = Field(0.8, gt=0, le=1)
    rewards: Rewards = Rewards()
    baseline: Annotated[Baseline | None, SWITCH] = None
    max_share: dict[_Action, Annotated[float, Field(ge=0.001, lt=1)]] = Field(
        default_factory=dict, max_length=MAX_SHARE_LIMITS
    )
    sticky: Sticky | None = None
    retention: Duration | None = None
    logs: LogsConfig = LogsConfig()
    join: JoinConfig = JoinConfig()
    train: TrainConfig = TrainConfig()
    learner: AnyLearner = DefaultLearnerConfig()
    trials: Annotated[Trials | None, SWITCH] = None
    gate: Gate = Gate()
    health: Health = Health()
    guardrails: Guardrails = Field(default_factory=dict, max_length=MAX_GUARDRAILS)
    monitor: MonitorConfig = MonitorConfig()
    deploy: DeployConfig = DeployConfig()
    serving: ServingConfig = ServingConfig()
    aws: Aws = Aws()
    ray: Annotated[Ray | None, SWITCH] = None
    gcp: Cloud = Cloud()
    azure: Cloud = Cloud()

    def __str__(self) -> str:
        """Return the name alone. Airflow stores and shows this text as a task's `config`."""
        return self.name

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a YAML file. Relative locations in it are relative to the file.

        :param path: The experiment's file.
        """
        path = Path(path)
        return cls.parse(read_yaml(path), path, context={"base": path.resolve().parent})

    @property
    def action_names(self) -> tuple[str, ...]:
        """The listed actions as text, or () if there is no list."""
        return tuple(map(str, self.actions or ()))

    @property
    def metric_waits(self) -> dict[str, timedelta]:
        """The wait of each part and guardrail."""
        waits = dict.fromkeys(sorted({*self.rewards.parts, *self.guardrails}), self.rewards.wait)
        for sections in (self.rewards.parts, self.guardrails):
            waits |= {name: section.wait for name, section in sections.items() if section.wait is not None}
        return waits

    @property
    def holdout_share(self) -> float:
        """The share of units that always get the application's rule."""
        return self.baseline.holdout if self.baseline else 0

    @property
    def longest_wait(self) -> timedelta:
        """The longest of the waits for rewards, parts and guardrails."""
        return max([self.rewards.wait, *self.metric_waits.values()])

    @field_validator("name")
    @classmethod
    def _usable_as_dag_id(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}", name) or ".." in name:
            raise ValueError("use up to 200 letters, digits, hyphens, underscores and single dots")
        return name

    @field_validator("actions", mode="before")
    @classmethod
    def _list_the_actions(cls, value: Any) -> Any:
        if value is None:
            return None
        actions = range(1, value + 1) if type(value) is int else value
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
        for name, part in self.rewards.parts.items():
            if part.wait is not None and part.wait != self.metric_waits[name]:
                raise ValueError(
                    f"{name} waits {show_duration(part.wait)} in rewards.parts and "
                    f"{show_duration(self.metric_waits[name])} in guardrails: give its wait once"
                )
        if self.ray and self.aws.training:
            raise ValueError("ray and aws.training both say where to train: keep one")
        if self.ray and self.ray.evaluate and self.aws.evaluation:
            raise ValueError("ray.evaluate and aws.evaluation both say where to evaluate: keep one")
        if self.aws.endpoint and self.catalogue and not self.catalogue.file.startswith("s3://"):
            raise ValueError("catalogue is out of reach for aws.endpoint: give s3://bucket/key")
        if self.monitor.on_alarm == "baseline" and not self.baseline:
            raise ValueError(
                "monitor.on_alarm is baseline, but there is no rule to fall back on: add `baseline`"
            )
        names = list(self.action_names)
        if unknown := [name for name in self.max_share if names and name not in names]:
            raise ValueError(
                f"max_share names {unknown[0]!r}, which is no action; {nearest(unknown[0], names[:50])}"
            )
        if names and self.max_share.keys() >= set(names):
            raise ValueError(
                "max_share limits every action: leave one, such as doing nothing, to take the rest"
            )
        if self.retention is not None and self.retention < (needed := needed_history(self)):
            raise ValueError(
                f"retention is {show_duration(self.retention)}, but joins need {show_duration(needed)}: "
                "a window, the longest wait and join.horizon. Raise it"
            )
        if self.sticky:
            self.sticky.check(self.store, self.retention, has_endpoint=bool(self.aws.endpoint))
        if len(trial_configs(self)) > 1 and self.split == 1:
            raise ValueError("split is 1, which leaves no rows to choose among trials.candidates: lower it")
        return self


Config = str | Path | Experiment


def trial_configs(experiment: Experiment) -> list[TrialConfig]:
    """Return the candidates of a cycle, with their grids expanded; none without a `trials` section."""
    try:
        return experiment.trials.expand(experiment.learner, experiment.train) if experiment.trials else []
    except ValidationError as error:
        raise ValueError(f"a grid of trials.candidates: {explain(error)}") from None


def windows_of(experiment: Experiment) -> Windows:
    """Return the windows that the experiment's schedule cuts time into."""
    return Windows(experiment.schedule or "@hourly", experiment.timezone)


def last_closed_window(experiment: Experiment, moment: datetime) -> Span:
    """Return the newest window that can get no more rewards at this moment."""
    return windows_of(experiment).last_ended(moment - experiment.rewards.delay)


def credit_lookback(experiment: Experiment, wait: timedelta | None = None) -> timedelta:
    """Return how far from a window a decision may lie that competes for its rewards.

    `wait` is the longest wait that has closed. By default, all have.
    """
    if experiment.rewards.match != "unit_id":
        return timedelta()
    return experiment.longest_wait if wait is None else wait


def decisions_time_range(
    experiment: Experiment, window: Span, wait: timedelta | None = None, *, dated: bool = False
) -> Span:
    """Return the time whose decisions the join of a window must read.

    It is wider than the window, to recognise a retry across the edge, and any other decision that a unit's
    reward may belong to. A `dated` reward has no time of day, so it may belong to any decision of its day.
    """
    lookback, competing = experiment.join.lookback, credit_lookback(experiment, wait)
    start = window.start - competing
    end = window.end + max(min(lookback, experiment.rewards.wait), competing)
    if dated:
        days = whole_days(Span(start=window.start, end=end), experiment.timezone)
        start, end = min(start, days.start), days.end
    return Span(start=start - lookback, end=end)


def needed_history(experiment: Experiment) -> timedelta:
    """Return for how long logs must be kept, so that a window can be joined again."""
    until_closed = experiment.longest_wait + experiment.rewards.grace
    return windows_of(experiment).median_length + until_closed + experiment.join.horizon


def max_reward_lead_time(experiment: Experiment) -> timedelta:
    """Return how long before its decision a slow clock may stamp a reward."""
    return windows_of(experiment).median_length + experiment.join.lookback


def setting_in(path: Path, key: str, default: Any) -> Any:
    """Read one setting from a file that may be broken elsewhere."""
    with suppress(ConfigError, KeyError, ValidationError):
        minimal = Experiment.model_validate({"name": "any", "store": ".", key: read_yaml(path)[key]})
        return getattr(minimal, key)
    return default


def name_in(path: Path) -> str:
    """Read the name from a file that may not even be YAML. Without one, derive it from the file's name."""
    if name := setting_in(path, "name", None):
        return str(name)
    with suppress(OSError):
        if line := re.search(rb"""^name: *["']?([\w.-]{1,200})["']? *(?:#|\r?$)""", path.read_bytes(), re.M):
            return line[1].decode()
    return "broken-" + re.sub(r"[^\w-]", "_", path.stem, flags=re.ASCII)[:200]


def latest_end(experiment: Experiment, now: datetime) -> datetime:
    """Return the end of the current window. A range that ends later is most likely mistyped."""
    return windows_of(experiment).around(now).end
