"""The options of each step. Parsing a DAG imports this module, so it must stay light.

An `...Arguments` model holds what a person gives a step, with its checks. The trigger form, the operator and
the command all fill in the same model. It then resolves times, locations and model numbers into the
`...Options` that the step runs with.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, SkipValidation, model_validator

from banditflow.config.experiment import Experiment, latest_end
from banditflow.config.health import Check
from banditflow.config.section import Section, parse_location
from banditflow.errors import ConfigError
from banditflow.store.ledger.actors import Actor
from banditflow.times import ALL_TIME, Span, parse_span, show_time

if TYPE_CHECKING:
    from banditflow.store.store import Store

SCRATCH = "scratch"
UNIFORM = "uniform"
Action = Literal["learn", "rollback", "freeze", "unfreeze", "exclude", "include"]
Time = str | datetime | None
Spelling = Callable[[str], str]  # turns a field's name into the name that an error shows, such as a flag
_ModelNumberOrId = Annotated[str, Field(coerce_numbers_to_str=True)]
_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_NUMBER_OR_ID = "Give its number, such as 12, or its id."


@dataclass(frozen=True)
class JoinOptions:
    """What the join step runs with."""

    span: Span
    catch_up: bool = False  # also join each window that was missed, or has gained files
    by_window: bool = True  # if not, the span is one join, as `banditflow join --start` makes it
    rewards_from: Sequence[str] = ()
    ignore_checks: Sequence[Check] = ()


@dataclass(frozen=True)
class TrainOptions:
    """What the train step runs with."""

    span: Span = ALL_TIME
    split: float | None = None
    parent: str | None = None  # a model's id, or SCRATCH; by default, the newest that fits
    data: Sequence[str] = ()  # joins or Parquet files, in place of all joined windows
    ignore_checks: Sequence[Check] = ()


@dataclass(frozen=True)
class DeployOptions:
    """What the deploy step runs with."""

    action: Action = "learn"
    reason: str = ""
    model_id: str | None = None  # to serve, or to roll back to
    evaluation_id: str | None = None
    force: bool = False
    skip_reason: str | None = None  # why the run has nothing to apply
    span: Span = ALL_TIME  # to exclude or include
    rollback_from: str | datetime | None = None  # the model to roll back from, or a time at which it was live
    release: bool = False  # after a rollback, choose again for the units that hold a bad model's action
    by: Actor | None = None


class Arguments(Section):
    """What a person gives a step. The trigger form shows each field's title and description."""

    @classmethod
    def from_text(cls, values: Mapping[str, Any], source: str) -> Self:
        """Check values from the form or from templates, where a blank value means that none was given."""
        trimmed = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        return cls.parse(
            {name: value for name, value in trimmed.items() if value not in (None, "", [])}, source
        )


class _DataArguments(Arguments):
    """What the join and the training share. `parse_range` checks the times, in the experiment's zone."""

    start: SkipValidation[Time] = Field(
        None, title="Start", description="Join again from this time, and train on that range alone."
    )
    end: SkipValidation[Time] = Field(
        None, title="End", description="The end of that range; by default, the end of the last closed window."
    )
    ignore_checks: Annotated[tuple[Check, ...], _ONE_OR_MORE] = Field(
        (),
        title="Ignore health checks",
        description="Learn from this run's windows even so.",
        examples=list(get_args(Check)),
    )

    @property
    def has_range(self) -> bool:
        return bool(self.start or self.end)


class JoinArguments(_DataArguments):
    """What a person gives the join."""

    rewards_location: str | None = Field(
        None,
        title="Rewards location",
        description="Read rewards from this folder or bucket prefix instead of the experiment's.",
    )

    def join_options(
        self, store: "Store", folder: Path, window: Span, *, catch_up: bool = True, spell: Spelling = str
    ) -> JoinOptions:
        """Resolve the arguments. Without a range, `window` is joined. Paths are relative to `folder`."""
        span, locations = window, []
        if self.has_range:
            span = parse_range(store.experiment, self.start, self.end, store.clock(), window.end)
        if self.rewards_location:
            locations.append(parse_location(self.rewards_location, folder, spell("rewards_location")))
        return JoinOptions(
            span,
            catch_up=catch_up and not (self.has_range or locations),
            rewards_from=[store.name_of(location) for location in locations],
            ignore_checks=self.ignore_checks,
        )


class TrainArguments(_DataArguments):
    """What a person gives the training."""

    split: float | None = Field(
        None,
        gt=0,
        le=1,
        title="Split",
        description="The share of rows to train on, such as 0.8. The rest is evidence.",
    )
    parent: _ModelNumberOrId | None = Field(
        None, title="Parent model", description=f"By default, the newest model that fits. {_NUMBER_OR_ID}"
    )
    from_scratch: bool = Field(False, title="From scratch", description="Train without a parent.")
    train_on: Annotated[tuple[str, ...], _ONE_OR_MORE] = Field(
        (),
        title="Train on",
        description="Join ids, or places with joined Parquet files, one a line; "
        "by default, all joined windows.",
    )

    @model_validator(mode="after")
    def _parent_or_scratch(self) -> Self:
        if self.parent and self.from_scratch:
            raise ValueError("choose either a parent or training from scratch")
        return self

    def train_options(
        self, store: "Store", folder: Path, span: Span = ALL_TIME, *, spell: Spelling = str
    ) -> TrainOptions:
        """Resolve the arguments. Without a range, `span` is learned. Paths are relative to `folder`."""
        if self.has_range:
            span = parse_range(store.experiment, self.start, self.end, store.clock())
        named_parent = SCRATCH if self.from_scratch else self.parent
        parent = store.ledger.id_of(named_parent, spell("parent"), [SCRATCH])
        data = [
            name
            if name.startswith("join-")
            else store.name_of(parse_location(name, folder, spell("train_on")))
            for name in self.train_on
        ]
        return TrainOptions(
            span=span, split=self.split, parent=parent, data=data, ignore_checks=self.ignore_checks
        )


class DeployArguments(Arguments):
    """What a person gives a deploy, a rollback, a freeze or an exclusion."""

    action: Action = Field(
        "learn",
        title="What to do",
        description="Excluding takes its start and end from the Data section. "
        "Airflow holds a run until its logical date, so never set that in the future.",
    )
    reason: str | None = Field(
        None, title="Reason", description="Kept in the ledger with the change, beside your name."
    )
    model_id: _ModelNumberOrId | None = Field(
        None,
        title="Model",
        description=f"Judge and deploy this model instead of a new one; or roll back to it. {_NUMBER_OR_ID}",
    )
    rollback_from: _ModelNumberOrId | None = Field(
        None,
        title="Roll back from",
        description="The model at fault. Its descendants go too. By default, the one live now.",
    )
    release: bool = Field(
        False,
        title="Release units",
        description="With sticky actions, choose again for the units that hold a rolled-back model's choice.",
    )
    force: bool = Field(False, title="Force", description="Deploy whatever the evidence says.")

    @model_validator(mode="after")
    def _fields_need_rollback(self) -> Self:
        for field in ("rollback_from", "release"):
            if getattr(self, field) and self.action != "rollback":
                raise ValueError(f"{field} needs the action rollback")
        return self

    @property
    def fixed_policies(self) -> tuple[str, ...]:
        """The names that may stand in place of a model, since they can be live without being one."""
        return (UNIFORM, "baseline") if self.action == "rollback" else ()

    def deploy_options(self, store: "Store", by: Actor, *, spell: Spelling = str) -> DeployOptions:
        """Resolve the arguments of a change that `by` asks for."""
        return DeployOptions(
            action=self.action,
            reason=self.reason or "",
            model_id=store.ledger.id_of(self.model_id, spell("model_id"), self.fixed_policies),
            force=self.force,
            rollback_from=store.ledger.id_of(self.rollback_from, spell("rollback_from"), self.fixed_policies),
            release=self.release,
            by=by,
        )


def refuse_future_end(experiment: Experiment, end: datetime, now: datetime) -> None:
    """Raise if a range that a person gave ends after the current window."""
    if end > (latest := latest_end(experiment, now)):
        raise ConfigError(
            f"end is {show_time(end)}, which is in the future. Check its date and time zone, and give an "
            f"end no later than {show_time(latest)}, when the current window ends."
        )


def parse_range(
    experiment: Experiment, start: Time, end: Time, now: datetime, default_end: datetime | None = None
) -> Span:
    """Read a range that a person gave, in the experiment's time zone. With no end at all, it is open."""
    span = parse_span(start, end or default_end, experiment.timezone)
    if end:
        refuse_future_end(experiment, span.end, now)
    return span
