"""The statistics that a join's record holds for the monitor, beside its profile."""

from pydantic import Field

from banditflow.messages.message import Message
from banditflow.store.ledger.format import Record
from banditflow.store.ledger.profile import RevisionTotals


class InputChange(Record):
    """A change in one feature that the live model uses."""

    message: Message | None = None
    text: str = Field("", alias="what")
    severe: bool


class WindowStats(Record):
    """How the served model fared in a window. Each pair is an estimate and its standard error."""

    model_id: str | None = None  # that was live for most decisions, if it is one of ours
    explore: float = 0  # the share that recovery spread evenly
    reward: tuple[float, float] | None = None  # the mean reward, without the exploring share
    edge: tuple[float, float] | None = None  # the calibration slope: 1 if predictions hold, 0 if useless
    reversed_edge: float | None = None  # what that would be if the avoided actions had become the best
    uniform: tuple[float, float] = (0, 0)  # a uniform choice's reward, and how many rows that is worth
    menu_size: float = 0  # on average
    while_paying: float | None = None  # the mean reward between the first and the last that is not 0
    uniform_matches: tuple[float, float] = (0, 0)  # the share of a uniform choice's decisions to get a reward
    changes: tuple[InputChange, ...] = ()
    # With parts: the share of the previous window's plain rewards that the models served would have earned.
    kept: float | None = None


class RewardRule(Record):
    """The settings under `rewards` that made a join's rewards."""

    wait_ms: int
    default: float
    combine: str
    credit: str | None = None  # if rewards were matched by unit
    weights: dict[str, float] = Field(default_factory=dict)  # of the parts, in `Join.in_total` alone


class Total(Record):
    """A window's reward with the parts that have closed, under the weights of the time of its join."""

    weights: dict[str, float]  # of those parts
    is_comparable: bool  # each part has closed, none is missing, and the model that served had learned them
    reward_sum: float
    reward_squares: float
    reward_range: tuple[float, float]
    revisions: dict[int, RevisionTotals]
    watch: WindowStats | None = None  # if it is comparable
    lines_due: dict[str, float] = Field(default_factory=dict)  # the lines expected of each part that got none
