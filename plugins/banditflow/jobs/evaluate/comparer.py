"""Read an evaluation's rows, load its models, and compare them."""

from functools import cache, partial

import numpy as np

from banditflow.config.learner import MEMORY_MB
from banditflow.config.monitor import Guardrails
from banditflow.errors import DataError
from banditflow.evaluation.backtest import Backtest, Gain
from banditflow.evaluation.gate import Comparison
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.evaluation.variance import clusters_of
from banditflow.jobs.evaluate.backtest import Backtester, SuspectRefit
from banditflow.jobs.evaluate.inputs import GateInputs, TrainingHistory
from banditflow.jobs.evaluate.judgement import (
    Evidence,
    Judgement,
    JudgementRules,
    comparable,
    judge,
    unit_numbers,
)
from banditflow.learners.policy import Policy
from banditflow.messages.message import Message
from banditflow.store.ledger.records import BASELINE, LOGS, Serving
from banditflow.store.models import load_policy
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange, Rows
from banditflow.store.store import StoreFiles

MAX_EVIDENCE_ROWS, MAX_EARLIER_ROWS = 1_000_000, 200_000
ACTION_BYTES = 64  # in the matrices of a comparison, for each action on a row's menu
EVIDENCE_SHARE, EARLIER_SHARE = 0.5, 0.1  # of the memory
MIN_UNITS = 20  # where a unit keeps one action, since fewer say too little of how much units differ
LOGGING_POLICY = "the logging policy"
Ranges = tuple[RowRange, ...]


class Comparer:
    """Makes the comparisons that the rulings on the canary and the candidate rest on."""

    def __init__(self, inputs: GateInputs, files: StoreFiles) -> None:
        self.inputs, self._memory_mb = inputs, inputs.memory_mb or MEMORY_MB
        self._read = partial(
            read_rows, files, keep_rare=True, memory_mb=self._memory_mb, action_bytes=ACTION_BYTES
        )
        self.load = cache(
            partial(load_policy, files.outputs, rule=inputs.baseline, max_share=inputs.max_share)
        )
        self._backtester = Backtester(self._read, inputs.usual, inputs.cap)

    def candidate(
        self, serving: Serving, guardrails: Guardrails, *, with_variation: bool = True
    ) -> Judgement | Message:
        """Judge the candidate against the live model, or return why there is no evidence."""
        inputs = self.inputs
        rows = self.rows(inputs.evidence, inputs.history, serving.live)
        if not isinstance(rows, Rows):
            return rows or inputs.lacking or Message.of("too_few_rows")
        pair = inputs.model_id, serving.live
        earlier = inputs.earlier if with_variation else ()
        if not (evidence := self.evidence(rows, inputs.evidence, earlier, inputs.history, pair)):
            return Message.of("slates_need_canary")
        return self.judge(evidence, inputs.history, inputs.model_id, serving, guardrails)

    def against_logs(self, guardrails: Guardrails) -> tuple[Judgement | None, list[Message]]:
        """Judge the candidate against whatever made the logs. Also return the messages on how it did."""
        judgement = self.candidate(Serving(live=LOGGING_POLICY), guardrails)
        if isinstance(judgement, Message):
            return None, [judgement]
        return judgement, [*judgement.messages(), *self._history_needed(judgement.comparison)]

    def backtest(self, serving: Serving, ranges: Ranges) -> Backtest | None:
        """Backtest the candidate against the live model, on these windows."""
        pair = self.load(self.inputs.model_id), self._rival(serving.live)
        return self._backtester.backtest(ranges, pair)

    def gain_over_refit(self, suspect: SuspectRefit) -> Gain | None:
        """Return the replaced model's gain over a suspect refit, in the refit's first window."""
        pair = self.load(suspect.replaced), self._rival(suspect.model_id)
        backtest = self._backtester.backtest([suspect.served], pair)
        return backtest.windows[0] if backtest else None

    def rows(
        self, ranges: Ranges, history: TrainingHistory, rival: str | None, *, earlier: bool = False
    ) -> Rows | Message | None:
        """Return the rows on which a model can be judged; or why there are none, if that is known."""
        if not ranges:
            return None
        limit, share = (MAX_EARLIER_ROWS, EARLIER_SHARE) if earlier else (MAX_EVIDENCE_ROWS, EVIDENCE_SHARE)
        rows = self._read(ranges, limit, without=history.twins, without_units=history.units, share=share)
        if not rows and rows.of_learned_units:
            return Message.of("all_units_learned")
        if not rows:
            return Message.of("all_repeated") if rows.repeated else None
        if not (rows := rows.having("action_prob")):
            return Message.of("no_probabilities")
        if rival == BASELINE and not (rows := rows.having("baseline_action")):
            return Message.of("no_baseline_action")
        # Slates and choices from shortlists count for the model that they name, even if they were random.
        if self.inputs.exploring_revisions:
            explored = np.isin(rows.numbers("revision"), self.inputs.exploring_revisions)
            if not (rows := rows.where(~(explored & rows.need_canary))):
                return None
        if history.units and clusters_of(unit_numbers(rows)).max() + 1 < MIN_UNITS:
            return Message.of("few_units", least=MIN_UNITS)
        return rows

    def evidence(
        self,
        rows: Rows,
        ranges: Ranges,
        earlier: Ranges,
        history: TrainingHistory,
        pair: tuple[str, str | None],
    ) -> Evidence | None:
        """Return the rows that say something of this pair of models, with those of the windows before."""
        if not (useful := comparable(rows, *pair)):
            return None
        before = self.rows(earlier, TrainingHistory(), pair[1], earlier=True)
        before = comparable(before, *pair) if isinstance(before, Rows) else None
        windows = {row_range.span for row_range in (*earlier, *ranges) if row_range.dataset == LOGS}
        return Evidence(useful, before, sorted(windows, key=lambda span: span.start), history.learned_until)

    def judge(
        self,
        evidence: Evidence,
        history: TrainingHistory,
        model_id: str,
        serving: Serving,
        guardrails: Guardrails,
        errors: float = STANDARD_ERRORS,
    ) -> Judgement:
        """Judge a model against the live one, on this evidence."""
        inputs = self.inputs
        known, rival = history.taught_range or inputs.reward_range, serving.live
        clip = winsorize(evidence.rows.numbers("reward"), inputs.usual, cap=inputs.cap, known=known)
        rival_policy = None if rival == LOGGING_POLICY else self._rival(rival)
        allowance = inputs.gate.margin - serving.debt
        rules = JudgementRules(clip, allowance, errors, guardrails, self._memory_mb, history.levels)
        return judge(evidence, (model_id, self.load(model_id)), (rival, rival_policy), rules)

    def _history_needed(self, comparison: Comparison) -> list[Message]:
        """Say how large an import would decide. The gate counts test rows, but a person brings a file."""
        rows, rewarded = self.inputs.imported_rows, self.inputs.imported_rewarded
        if not comparison.more_events or comparison.needs_canary or rows < comparison.rows:
            return []
        growth = 1 + comparison.more_events / comparison.rows
        imported = {"rows": rows, "rewarded": rewarded}
        needed = {f"{name}_needed": int(float(f"{count * growth:.2g}")) for name, count in imported.items()}
        return [Message.of("history_needed", **imported, **needed)]

    def _rival(self, model_id: str | None) -> Policy:
        try:
            return self.load(model_id)
        except DataError as error:
            raise DataError(
                f"The live model {error} If its learner's code has changed, judge the new model with "
                "`evaluate --against-logs`, and serve it with `deploy --force`."
            ) from None
