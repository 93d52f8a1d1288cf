"""The sections of an experiment file, one class per concern."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationInfo,
    model_validator,
)

from banditflow.errors import ConfigError
from banditflow.times import Duration

MAX_ACTIONS = 1000
Share = Annotated[float, Field(ge=0, le=1)]
Check = Literal["malformed", "late", "match_rate", "probabilities", "missing_logs"]
FIELDS = (  # of log lines, and so what a table's columns can stand for
    *("event_id", "timestamp", "observation", "action", "action_prob", "reward"),
    *("actions", "action_probs", "action_features", "model_id", "revision", "sample_prob"),
    *("baseline_action", "unit_id", "holdout", "reward_id", "shown"),
)


def resolve_location(location: str, base: Path) -> str:
    if not location.strip():
        raise ValueError("give a folder, or an address like s3://bucket/prefix")
    if "://" in location and not location.startswith("file://"):
        if not location.startswith("s3://") or "@" in location.split("/")[2]:
            raise ValueError("give a folder or s3://bucket/prefix, without credentials")
        return location.rstrip("/")
    try:
        return str((base / Path(location.removeprefix("file://")).expanduser()).resolve())
    except RuntimeError:
        raise ValueError(
            "there is no such home folder; write ~/ for your own"
            if location.startswith("~")
            else "its links lead in a circle"
        ) from None


def parse_location(location: str, base: Path, name: str) -> str:
    try:
        return resolve_location(location, base)
    except ValueError as error:
        raise ConfigError(f"{name} is {location!r}: {error}.") from None


def parse_checks(names: Iterable[str], name: str) -> list[Check]:
    known: dict[str, Check] = {check: check for check in get_args(Check)}
    try:
        return [known[each] for each in names]
    except KeyError as unknown:
        raise ConfigError(f"{name} has {unknown}: choose from {', '.join(known)}.") from None


def _nearest(word: object, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"use {', '.join(known)}"


def _known_fields(columns: dict[str, str]) -> dict[str, str]:
    for field in columns.keys() - set(FIELDS):
        raise ValueError(f"{field!r} is no field; {_nearest(field, FIELDS)}")
    return columns


def parse_columns(columns: Mapping[str, str], name: str) -> dict[str, str]:
    try:
        return _known_fields(dict(columns))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def _beside_the_file(location: str, info: ValidationInfo) -> str:
    return resolve_location(location, (info.context or {}).get("base", Path.cwd()))


def _switched(given: object, info: ValidationInfo) -> object:
    """In a file, a bare heading switches its section on. In Python, None leaves it off."""
    if given is True or (given is None and info.context):
        return {}
    return None if given is False else given


SWITCH = BeforeValidator(_switched)


def as_list(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


Place = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), AfterValidator(_beside_the_file)
]
Places = Annotated[tuple[Place, ...], BeforeValidator(as_list)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if given is None:  # a heading with everything under it commented out
            return {}
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r} (set to {value!r}); {_nearest(key, cls.model_fields)}")
        return given


class Rewards(Section):
    wait: Duration = timedelta(minutes=10)
    grace: Duration = timedelta(minutes=2)
    default: float = 0
    combine: Literal["first", "last", "sum", "mean", "max"] = "first"
    cap: float | None = None
    outliers: Literal["tame", "keep"] = "tame"

    @property
    def delay(self) -> timedelta:
        """How long after its end a window closes."""
        return self.wait + self.grace

    @property
    def keeps_outliers(self) -> bool:
        return self.outliers == "keep"


class Tables(Section):
    """How to read log files that are CSV or Parquet."""

    decisions: Annotated[dict[str, str], AfterValidator(_known_fields)] = Field(default_factory=dict)
    rewards: Annotated[dict[str, str], AfterValidator(_known_fields)] = Field(default_factory=dict)
    features: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()


class Logs(Section):
    decisions: Places = ()
    rewards: Places = ()
    tables: Tables = Tables()


class Baseline(Section):
    explore: float = Field(0.1, ge=0.002, le=1)
    holdout: float = Field(0, ge=0, lt=1)


class Joining(Section):
    horizon: Duration = timedelta(hours=24)
    lookback: Duration = timedelta(minutes=15)
    memory_mb: int = Field(1024, ge=256)


class Training(Section):
    max_rows: int = Field(1_000_000, ge=1)
    max_windows: int = Field(720, ge=1)
    seed: int = Field(0, ge=0, lt=2**31)


class LearnerSettings(Section):
    floor: float = Field(0.01, ge=0.002, le=1)


class DefaultLearner(LearnerSettings):
    type: Literal["default"] = "default"


class VowpalWabbit(LearnerSettings):
    type: Literal["vw"] = "vw"
    exploration: Literal["squarecb", "epsilon_greedy", "bag", "cover"] = "squarecb"
    epsilon: Share = 0.05
    policies: int = Field(3, ge=2, le=32)
    gamma_scale: float = Field(100, gt=0)
    learning_rate: float = Field(0.5, gt=0)


class Legacy(LearnerSettings):
    type: Literal["legacy"] = "legacy"
    exploration: Literal["epsilon_greedy", "bag", "cover"] = "epsilon_greedy"
    epsilon: Share = 0
    policies: int = Field(3, ge=1, le=1000)


class OwnLearner(LearnerSettings):
    type: str  # package.module:Class
    options: dict[str, JsonValue] = Field(default_factory=dict)


def _kind_of_learner(given: object) -> str:
    """In brackets, so that an error's location can tell it from a key."""
    name = str(given.get("type") if isinstance(given, dict) else getattr(given, "type", None))
    if re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        return "[own]"
    return f"[{name}]" if name in ("default", "vw", "legacy") else name


def _name_the_type(given: object) -> object:
    if isinstance(given, dict) or given is None:
        return {"type": "default", **(given or {})}
    return {"type": given} if isinstance(given, str) else given


AnyLearner = Annotated[
    Annotated[DefaultLearner, Tag("[default]")]
    | Annotated[VowpalWabbit, Tag("[vw]")]
    | Annotated[Legacy, Tag("[legacy]")]
    | Annotated[OwnLearner, Tag("[own]")],
    Discriminator(
        _kind_of_learner,
        custom_error_type="learner",
        custom_error_message="give the type default, vw or legacy, or your own as package.module:Class",
    ),
    BeforeValidator(_name_the_type),
]


class Gate(Section):
    enabled: bool = True
    margin: float = Field(0.02, ge=0, lt=1)
    canary: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.1, 0.5, 0.5)
    min_rows: int = Field(200, ge=1)


class Health(Section):
    max_malformed: Share = 0.05
    max_late: Share = 0.5
    min_match_ratio: Share = 0.25
    max_wrong_probabilities: Share = 0.05


class Deploying(Section):
    approval: bool = False
    approval_timeout: Duration | None = None


def _plain_address(url: str) -> str:
    if not url.startswith(("http://", "https://")) or "@" in url or urlsplit(url).port == 0:
        raise ValueError("give an address like http://127.0.0.1:8080, without credentials")
    return url.rstrip("/")


class Server(Section):
    url: Annotated[str, AfterValidator(_plain_address)] | None = None
    flush: Duration = timedelta(seconds=5)
    spool: Place | None = None
    spool_mb: int = Field(1024, ge=1)
