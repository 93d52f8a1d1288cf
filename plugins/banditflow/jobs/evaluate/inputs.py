"""Everything that an evaluation depends on."""

from pydantic import BaseModel, Field

from banditflow.config.gate import Gate
from banditflow.config.monitor import Guardrails
from banditflow.config.serving import Baseline
from banditflow.evaluation.gate import Basis
from banditflow.evaluation.guardrails import Unmeasured, not_measured
from banditflow.evaluation.outliers import Range
from banditflow.jobs.evaluate.backtest import Suspect
from banditflow.jobs.evaluate.evidence import TrainingHistory
from banditflow.store.ledger.records import Reference, Serving
from banditflow.store.rows import RowRange
from banditflow.times import Span


class GateInputs(BaseModel):
    model_id: str
    serving: Serving
    gate: Gate
    evidence: tuple[RowRange, ...]
    canary_evidence: tuple[RowRange, ...]
    newest_window: Span
    reward_range: tuple[float, float]
    barred: str | None  # why the candidate may not be served, whatever the evidence
    behind: bool  # the live model has learned newer data, so the verdict is for information
    had_canary: bool
    canary_barred: str | None = None
    first_model: bool = True  # nothing has ever been live
    baseline: Baseline | None = None
    cap: float | None = None
    against_logs: bool = False  # the rival is whatever made the logged decisions, and nothing is proposed
    imported_rows: int = 0  # of the imports that the evidence comes from
    imported_rewarded: int = 0
    lessons: TrainingHistory | None = None
    canary_lessons: TrainingHistory | None = None
    usual: Range | None = None  # of the rewards, if some are outliers
    lacking: str | None = None  # why `evidence` holds no row, should it hold none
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
    suspect: Suspect | None = None

    @property
    def not_measured(self) -> str:
        return " ".join(not_measured(name, why) for name, why in self.unmeasured.items())

    def is_first(self, serving: Serving) -> bool:
        """Not if the canary has just become the first."""
        return self.first_model and not serving.live

    def subject(self, model_id: str) -> str:
        """The evidence names its model only if the verdict is on two."""
        canary = None if self.against_logs else self.serving.canary
        return model_id if canary and canary.model_id != self.model_id else "It"
