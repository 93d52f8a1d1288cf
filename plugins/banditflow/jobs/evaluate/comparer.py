"""Load an evaluation's models and rows, and compare them."""

from functools import cache, partial

from banditflow.config.learner import MEMORY_MB
from banditflow.config.monitor import Guardrails
from banditflow.errors import DataError
from banditflow.evaluation.backtest import Backtest, Gain
from banditflow.evaluation.gate import Comparison
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.backtest import Backtester, Suspect
from banditflow.jobs.evaluate.evidence import ACTION_BYTES, Read, TrainingHistory, read_evidence, with_earlier
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Evidence, Judgement, JudgementRules, judge
from banditflow.learners.policy import Policy
from banditflow.messages.message import Message
from banditflow.store.ledger.records import Serving
from banditflow.store.models import load_policy
from banditflow.store.reading import read_rows
from banditflow.store.store import StoreFiles

LOGGING_POLICY = "the logging policy"


class Comparer:
    """Makes the comparisons that the rulings on the canary and the candidate rest on."""

    def __init__(self, inputs: GateInputs, files: StoreFiles) -> None:
        self.inputs, self._memory_mb = inputs, inputs.memory_mb or MEMORY_MB
        self.read: Read = partial(read_rows, files, memory_mb=self._memory_mb, action_bytes=ACTION_BYTES)
        self.load = cache(
            partial(load_policy, files.outputs, rule=inputs.baseline, max_share=inputs.max_share)
        )
        self._backtester = Backtester(self.read, inputs.usual, inputs.cap)

    def candidate(
        self, serving: Serving, guardrails: Guardrails, *, with_variation: bool = True
    ) -> Judgement | Message:
        """Judge the candidate against the live model, or return why there is no evidence."""
        inputs = self.inputs
        rows, cause = read_evidence(self.read, inputs.evidence, inputs.history, serving.live)
        if not rows:
            return cause or inputs.lacking or Message.of("too_few_rows")
        pair, earlier = (inputs.model_id, serving.live), inputs.earlier if with_variation else ()
        if not (evidence := with_earlier(self.read, rows, inputs.evidence, earlier, inputs.history, pair)):
            return Message.of("slates_need_canary")
        return self.judge(evidence, inputs.history, inputs.model_id, serving, guardrails)

    def against_logs(self, guardrails: Guardrails) -> tuple[Judgement | None, list[Message]]:
        """Judge the candidate against whatever made the logs. Also return the messages on how it did."""
        judgement = self.candidate(Serving(live=LOGGING_POLICY), guardrails)
        if isinstance(judgement, Message):
            return None, [judgement]
        return judgement, [*judgement.messages(), *self._history_needed(judgement.comparison)]

    def backtest(self, serving: Serving) -> Backtest | None:
        """Backtest the candidate against the live model."""
        pair = self.load(self.inputs.model_id), self._rival(serving.live)
        return self._backtester.backtest(self.inputs.backtested, pair)

    def gap(self, suspect: Suspect) -> Gain | None:
        """Return the replaced model's gain over a suspect refit, in the refit's first window."""
        pair = self.load(suspect.replaced), self._rival(suspect.model_id)
        backtest = self._backtester.backtest([suspect.served], pair)
        return backtest.windows[0] if backtest else None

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
        # Slates that explore are alike under both models, so they shrink any difference.
        diluted = 1 - inputs.serving.explore * float(evidence.rows.are_slates.mean())
        allowance = (inputs.gate.margin - serving.debt) * diluted
        rules = JudgementRules(clip, allowance, errors, guardrails, self._memory_mb * 2**18, history.levels)
        return judge(evidence, (model_id, self.load(model_id)), (rival, rival_policy), rules)

    def _history_needed(self, comparison: Comparison) -> list[Message]:
        """Say how large an import would decide. The gate counts held-out rows, but a person brings a file."""
        rows, rewarded = self.inputs.imported_rows, self.inputs.imported_rewarded
        if not comparison.more_events or comparison.needs_canary or rows < comparison.rows:
            return []
        times = 1 + comparison.more_events / comparison.rows
        imported = {"rows": rows, "rewarded": rewarded}
        needed = {f"{name}_needed": int(float(f"{count * times:.2g}")) for name, count in imported.items()}
        return [Message.of("history_needed", **imported, **needed)]

    def _rival(self, model_id: str | None) -> Policy:
        try:
            return self.load(model_id)
        except DataError as error:
            raise DataError(
                f"The live model {error} If its learner's code has changed, judge the new model with "
                "`evaluate --against-logs`, and serve it with `deploy --force`."
            ) from None
