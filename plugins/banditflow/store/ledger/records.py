"""What the ledger records. These classes are the stored format: fields may be added, with defaults."""

from typing import Any, Literal

from pydantic import Field

from banditflow.config.health import Check
from banditflow.config.serving import Baseline
from banditflow.evaluation.gate import Basis, Override, Verdict
from banditflow.evaluation.rulings import Ruling, headline_of, sentence_of
from banditflow.messages.message import Message, model_name, text_of
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.format import Record
from banditflow.store.ledger.join_stats import RewardRule, Total, WindowStats
from banditflow.store.ledger.profile import Profile
from banditflow.times import EPOCH, Instant, Span, Zones

Cause = Literal["start", "gate", "force", "rollback", "freeze", "unfreeze", "recovery"]
Level = Literal["warning", "alarm"]
LOGS = "logs"  # the data set that all joins belong to
ELSEWHERE = "elsewhere"  # what an adopted model learned, which may be any data set's rows
BASELINE = "baseline"  # stands for the application's own rule wherever a model's id does


class Job(Record):
    """One attempt at one output. It is recorded when it starts, and again when it ends."""

    kind: Literal["job"] = "job"
    name: str
    output: str
    owner: str  # the task instance or command that ran it
    started: Instant
    ended: Instant | None = None
    outcome: Literal["running", "succeeded", "failed", "stopped"] = "running"
    error: str | None = None


class Join(Span):
    """The decisions of one window, joined with their rewards, and the outcome of its health checks."""

    kind: Literal["join"] = "join"
    id: str
    rows: int
    matched: int  # rows that got a reward, not the default
    reward_sum: float
    reward_range: tuple[float, float]
    rows_digest: str
    files_digest: str
    rewards_from: tuple[str, ...] = ()  # set if not the experiment's own locations
    problems: dict[Check, str] = Field(default_factory=dict)  # failed checks, with an old release's text
    messages: dict[Check, tuple[Message, ...]] = Field(default_factory=dict)  # for each failed check
    ignored: tuple[Check, ...] = ()
    profile: Profile | None = None
    wait_ms: int | None = None
    as_of: int = -1  # the ledger's length when it was planned
    watch: WindowStats | None = None
    metrics: dict[str, tuple[float, float]] = Field(default_factory=dict)  # sums, and sums of squares
    zones: Zones = ()  # in which times without one were read
    orders: int | None = None  # rewards by unit that could belong to this window
    reward_rule: RewardRule | None = None
    open_metrics: tuple[str, ...] = ()  # their waits had not passed, so the window is to be joined again
    metric_waits_ms: dict[str, int] = Field(default_factory=dict)  # of `metrics`, where it is not wait_ms
    total: Total | None = None  # if the reward has parts. The other fields are about the plain reward.
    holdout_share: float | None = None  # that of the experiment's file when this time was first joined

    def wait_of(self, metric: str | None) -> int | None:
        """Return the wait of a metric, or of the plain reward, in milliseconds."""
        return self.metric_waits_ms.get(metric or "", self.wait_ms)

    @property
    def is_comparable(self) -> bool:
        """Whether its whole reward is known, so that a fall in it would say something of the model."""
        return not self.total or self.total.is_comparable

    def in_total(self) -> "Join":
        """Return a copy whose figures are those of the reward with its parts."""
        if not (self.total and self.profile and self.reward_rule):
            return self
        total = self.total
        profile = {"reward_squares": total.reward_squares, "revisions": total.revisions}
        return self.model_copy(
            update={
                "reward_sum": total.reward_sum,
                "reward_range": total.reward_range,
                "watch": total.watch or self.watch,
                "profile": self.profile.model_copy(update=profile),
                "reward_rule": self.reward_rule.model_copy(update={"weights": total.weights}),
            }
        )

    @property
    def mean_reward(self) -> float | None:
        return self.reward_sum / self.rows if self.rows else None

    @property
    def failed_checks(self) -> list[Check]:
        """The health checks that keep this join from being used."""
        return [check for check in self.problems if check not in self.ignored]

    @property
    def held_back(self) -> dict[Check, str]:
        """The sentence for each of those checks."""
        return {check: text_of(self.messages_of(check)) for check in self.failed_checks}

    def messages_of(self, check: Check) -> tuple[Message, ...]:
        """Return why this check failed."""
        return self.messages.get(check) or (Message.of("stored_text", text=self.problems[check]),)

    def lines(self, status: str) -> int:
        """Return how many log lines got this status, such as `rewards_late`."""
        return self.profile.counts.get(status, 0) if self.profile else 0


class Import(Span):
    """A file of already-joined decisions. Rows without a time lie at the epoch."""

    kind: Literal["import"] = "import"
    id: str
    file: str
    checksum: str  # of the file
    rows: int
    matched: int
    rewarded: int  # rows whose reward is not zero
    with_probability: int
    reward_sum: float
    removed: bool = False


class Learned(Span):
    """The decisions of a data set in this range whose sample_prob is at most `split`."""

    dataset: str = LOGS
    split: float


class Model(Record):
    """A trained model, and the data that it learned."""

    kind: Literal["model"] = "model"
    id: str
    learner: str
    settings_digest: str  # only models that share it can be parent and child
    parent: str | None
    learned: tuple[Learned, ...]  # with what it inherited
    as_of: int  # the ledger's length when its data was chosen
    rows: int
    reward_range: tuple[float, float]
    rebuilt_because: str | None = None
    chosen_on: tuple[Learned, ...] = ()  # rows that picked it from among others, and so are no evidence
    configured_split: float | None = None  # that of the experiment's file, whatever this training was told
    code_digest: str | None = None  # of the source of a user's learner
    overrides: tuple[Override, ...] = ()  # how its training was told to differ from a routine one
    parts: dict[str, float] = Field(default_factory=dict)  # the weights of those that had closed in its rows

    @property
    def learned_until(self) -> Instant:
        """The end of the newest data that it learned."""
        return max((span.end for span in self.learned), default=EPOCH)

    @property
    def is_adopted(self) -> bool:
        """Whether it was trained by another system, and has learned nothing here."""
        return all(span.dataset == ELSEWHERE for span in self.learned)


class Trial(Record):
    """The training of one candidate. It is recorded again at each change."""

    kind: Literal["trial"] = "trial"
    id: str  # that of the model it makes
    cycle: str
    label: str
    settings: dict[str, Any]
    resources: dict[str, Any]
    state: Literal["pending", "running", "paused", "terminated", "error"] = "pending"
    owner: str | None = None
    remote: bool = False
    failures: int = 0  # those that count against max_failures
    interruptions: int = 0
    stuck_at: int = 0  # the checkpoint of its last interruption
    times_stuck: int = 0  # its interruptions at that checkpoint
    error: str | None = None  # the latest

    @property
    def is_finished(self) -> bool:
        return self.state in ("terminated", "error")


class Choice(Record):
    """Which of a cycle's candidates goes on to the gate."""

    kind: Literal["choice"] = "choice"
    cycle: str
    winner: str
    rewards: dict[str, float | None]  # as estimated for each model that finished
    messages: tuple[Message, ...] = ()
    text: str = Field("", alias="sentence")

    @property
    def sentence(self) -> str:
        return self.text or text_of(self.messages)


class Canary(Record):
    """An unproved model that is tried on a share of traffic."""

    model_id: str
    share: float
    stage: int  # counted from 0
    first_revision: int
    stage_revision: int
    after: Instant  # no window that ends by this time was served under it


class Serving(Record):
    """Everything about what is served. It changes as a whole, by compare-and-set on the revision."""

    revision: int = 0
    live: str | None = None
    canary: Canary | None = None
    debt: float = 0
    frozen: bool = False
    explore: float = 0  # the share of traffic that is spread evenly, beyond the models' exploration

    @property
    def shares(self) -> dict[str | None, float]:
        """The share of traffic of each model; None is the uniform policy."""
        if not self.canary:
            return {self.live: 1.0}
        return {self.live: 1 - self.canary.share, self.canary.model_id: self.canary.share}

    @property
    def models(self) -> list[str]:
        """The ids of the served models, without the uniform policy and the baseline rule."""
        return [model_id for model_id in self.shares if model_id and model_id != BASELINE]

    @property
    def canary_summary(self) -> dict[str, Any] | None:
        return self.canary.model_dump(include={"model_id", "share"}) if self.canary else None

    def promoted(self, model_id: str, debt: float) -> "Serving":
        """Return what is served once this model is live, without a canary."""
        return self.model_copy(update={"live": model_id, "canary": None, "debt": debt})

    def __str__(self) -> str:
        canary = f", with {self.canary.model_id} as canary on {self.canary.share:.0%}" if self.canary else ""
        exploring = f", exploring on {self.explore:.0%}" if self.explore else ""
        return f"{model_name(self.live)}{canary}{exploring}{' (frozen)' if self.frozen else ''}"


def initial_serving(baseline: Baseline | None) -> Serving:
    """Return what is served before the first deployment."""
    return Serving(live=BASELINE if baseline else None)


class Reference(Span):
    """The level that a guardrail's metric is compared with, as measured in this range."""

    mean: float  # of a decision
    variance: float
    error: float  # of the mean
    swing: float = 0  # the variance between windows, beyond chance
    holdout_share: float = 0  # of the decisions, if it is the holdout's level


class Evaluation(Record):
    """The gate's verdict on a candidate, and what it proposes to serve."""

    kind: Literal["evaluation"] = "evaluation"
    id: str
    model_id: str
    verdict: Verdict | Literal["already_live"]
    rulings: tuple[Ruling, ...] = ()
    text: str = Field("", alias="sentence")
    against_revision: int
    proposal: Serving | None
    at: Instant | None = None
    references: dict[str, Reference] = Field(default_factory=dict)  # by guardrail
    basis: Basis | None = None  # None if no candidate was judged against what is served
    replaces: str | None = None  # the model whose place the candidate takes as a refit
    withdrawn: tuple[str, ...] = ()  # a refit that did worse, with its descendants

    @property
    def sentence(self) -> str:
        """The verdict with its evidence."""
        return sentence_of(self.rulings) if self.rulings else self.text

    @property
    def headline(self) -> str:
        """The verdict in a few words."""
        return headline_of(self.rulings) if self.rulings else self.text


class Deployment(Record):
    """A change to what is served."""

    kind: Literal["deployment"] = "deployment"
    serving: Serving
    cause: Cause
    rulings: tuple[Ruling, ...] = ()  # why the gate made it
    message: Message | None = None  # why the monitor made it
    text: str = Field("", alias="reason")
    owner: str  # unique to the request, so that its retry changes nothing twice
    at: Instant
    evaluation_id: str | None = None
    rolled_back: tuple[str, ...] = ()
    by: Actor | None = None
    retired: bool = False  # of a freeze that `retire` made

    @property
    def reason(self) -> str:
        """Why it was made, in words."""
        return sentence_of(self.rulings) if self.rulings else str(self.message or self.text)


class Exclusion(Span):
    """A range of time that is kept out of training and evidence; or let back in, if `lifted`."""

    kind: Literal["exclusion"] = "exclusion"
    reason: str
    lifted: bool = False
    at: Instant | None = None
    by: Actor | None = None


class Erasure(Record):
    """An erasure of some units from the store. It is recorded before that, and again once it is done."""

    kind: Literal["erasure"] = "erasure"
    id: str
    units: int
    decisions: int
    rows: tuple[Learned, ...]  # the ranges that held their rows, each with the lowest sample_prob as `split`
    as_of: int  # the ledger's length. A model that chose its data later did not see them.
    done: bool = False

    def touches(self, model: Model) -> bool:
        """Return whether the model may have learned some of the erased rows."""
        return model.as_of <= self.as_of and any(
            erased.dataset == learned.dataset and erased.overlaps(learned) and erased.split <= learned.split
            for erased in self.rows
            for learned in model.learned
        )


class Pruning(Record):
    """What is about to be deleted."""

    kind: Literal["pruning"] = "pruning"
    before: Instant  # the windows that end by this time
    models: tuple[str, ...]
    files: int
    bytes: int


class Finding(Record):
    """Something that the monitor has found wrong."""

    kind: str
    level: Level
    messages: tuple[Message, ...] = ()  # what was seen, the likely cause, and what to do
    text: str = Field("", alias="sentence")
    since: Instant
    subject: str = ""  # tells findings of one kind apart

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.subject}"

    @property
    def sentence(self) -> str:
        return self.text or text_of(self.messages, since=self.since)

    def summary(self) -> dict[str, Any]:
        """Return the finding as JSON and alerts show it."""
        return self.model_dump(mode="json", exclude={"messages"}) | {"sentence": self.sentence}


class Alert(Record):
    """A finding has opened, grown into an alarm, or cleared. It is recorded again as it is delivered."""

    kind: Literal["alert"] = "alert"
    id: str
    finding: Finding
    cleared: bool
    at: Instant
    owed: tuple[str, ...]  # the receivers that have not had it yet
    meant_for: tuple[str, ...] = ()  # all its receivers
    claimed_until: Instant = EPOCH  # a run is sending it
