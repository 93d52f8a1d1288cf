"""Everything that an evaluation depends on."""

from operator import not_

from pydantic import BaseModel, Field

from banditflow.config.gate import Gate
from banditflow.config.monitor import Guardrails
from banditflow.config.serving import Baseline
from banditflow.evaluation.gate import Basis
from banditflow.evaluation.guardrails import MetricLevel, Unmeasured, not_measured
from banditflow.evaluation.outliers import Range
from banditflow.jobs.evaluate.backtest import SuspectRefit
from banditflow.messages.message import Message
from banditflow.store.duplicates import LearnedUnits
from banditflow.store.ledger.records import Reference, Serving
from banditflow.store.rows import RowRange
from banditflow.times import Instant, Span


class TrainingHistory(BaseModel):
    """What one comparison needs beyond its rows: mostly, what its models have learned."""

    taught_range: Range | None = None  # the lowest and highest reward that they learned
    twins: tuple[RowRange, ...] = ()  # rows of other data sets, which may be copies of the evidence
    units: LearnedUnits | None = None
    levels: dict[str, MetricLevel] = {}  # of each guardrail's metric, in the windows of the evidence
    learned_until: tuple[Instant, ...] = ()  # up to when each model has learned windows whole


class GateInputs(BaseModel):
    """The models, rows and settings of one evaluation, as steps/evaluate.py plans them."""

    model_id: str
    serving: Serving
    gate: Gate
    evidence: tuple[RowRange, ...]
    canary_evidence: tuple[RowRange, ...]
    newest_window: Span
    reward_range: tuple[float, float]
    barred: Message | None  # why the candidate may not be served, whatever the evidence
    behind: bool  # the live model has learned newer data, so the verdict is for information
    had_canary: bool  # the candidate has been a canary before
    canary_barred: Message | None = None
    canary_predates_change: bool = Field(False, exclude_if=not_)  # the best actions changed after its data
    exploring_revisions: tuple[int, ...] = Field((), exclude_if=not_)  # with a canary and extra exploration
    first_model: bool = True  # nothing has ever been live
    baseline: Baseline | None = None
    cap: float | None = None
    against_logs: bool = False  # the rival is whatever made the logged decisions, and nothing is proposed
    imported_rows: int = 0  # of the imports that the evidence comes from
    imported_rewarded: int = 0
    history: TrainingHistory  # of the candidate and its rivals
    canary_history: TrainingHistory
    usual: Range | None = None  # of the rewards, if some are outliers
    lacking: Message | None = None  # why `evidence` holds no row, should it hold none
    earlier: tuple[RowRange, ...] = ()  # before the evidence, to tell how much a gain varies by window
    canary_earlier: tuple[RowRange, ...] = ()
    guardrails: Guardrails = Field(default_factory=dict)
    unmeasured: dict[str, Unmeasured] = Field(default_factory=dict)  # guardrails whose metric does not arrive
    references: dict[str, Reference] = Field(default_factory=dict)  # for the ledger
    max_share: dict[str, float] = Field(default_factory=dict)
    must_replace: bool = False  # the live model learned from units that have been erased
    memory_mb: int | None = None  # unless it is the default
    basis: Basis | None = None  # of the candidate, against the live model
    basis_after_canary: Basis | None = None  # and against the canary, should that go live now
    canary_basis: Basis | None = None  # of the canary, against the live model
    backtested: tuple[RowRange, ...] = ()  # oldest first
    suspect: SuspectRefit | None = None  # to be withdrawn, if it caused the fall
    # For a refit: the newest window, if parts are open there, and the backtested rows with those parts alone.
    newest_open: tuple[RowRange, ...] = Field((), exclude_if=not_)
    open_parts: tuple[RowRange, ...] = Field((), exclude_if=not_)

    @property
    def unmeasured_messages(self) -> list[Message]:
        return [not_measured(name, cause) for name, cause in self.unmeasured.items()]

    def is_first(self, serving: Serving) -> bool:
        """Return whether the candidate would be the first live model, once the canary has been judged."""
        return self.first_model and not serving.live
