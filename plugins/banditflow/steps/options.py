"""What a person or a run asks of a step. Parsing a DAG imports this, so it stays light."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from banditflow.config.experiment import Experiment, latest_end
from banditflow.config.health import Check
from banditflow.errors import ConfigError
from banditflow.store.ledger.actors import Actor
from banditflow.times import ALL_TIME, Span, parse_span, show_time

SCRATCH = "scratch"
UNIFORM = "uniform"
RULES = (UNIFORM, "baseline")  # what may be live, and is no model
Action = Literal["learn", "rollback", "freeze", "unfreeze", "exclude", "include"]


@dataclass(frozen=True)
class JoinOptions:
    span: Span
    catch_up: bool = False  # also join each window that was missed, or has gained files
    by_window: bool = True  # if not, the span is one join
    rewards_from: Sequence[str] = ()
    ignore_checks: Sequence[Check] = ()


@dataclass(frozen=True)
class TrainOptions:
    span: Span = ALL_TIME
    split: float | None = None
    parent: str | None = None  # a model's id, or SCRATCH; by default, the newest that fits
    data: Sequence[str] = ()  # joins or Parquet files, in place of all joined windows
    ignore_checks: Sequence[Check] = ()


@dataclass(frozen=True)
class DeployOptions:
    action: Action = "learn"
    reason: str = ""
    model_id: str | None = None  # to serve, or to roll back to
    evaluation_id: str | None = None
    force: bool = False
    lacking: str | None = None  # why the run has nothing to apply
    span: Span = ALL_TIME  # to exclude or include
    seen: str | datetime | None = None  # the model to roll back from, or when it was live
    by: Actor | None = None


def refuse_future_end(experiment: Experiment, end: datetime, now: datetime) -> None:
    """Raise if a range that a person gave ends after the current window."""
    if end > (latest := latest_end(experiment, now)):
        raise ConfigError(
            f"end is {show_time(end)}, which is in the future. Check its date and time zone, and give an "
            f"end no later than {show_time(latest)}, when the current window ends."
        )


def parse_range(
    experiment: Experiment,
    start: str | datetime | None,
    end: str | datetime | None,
    now: datetime,
    default_end: datetime | None = None,
) -> Span:
    """Read a range that a person gave, in the experiment's time zone. With no end at all, it is open."""
    span = parse_span(start, end or default_end, experiment.timezone)
    if end:
        refuse_future_end(experiment, span.end, now)
    return span
