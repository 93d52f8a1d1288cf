"""Load an evaluation's models and rows, and compare them."""

from functools import cache, partial

from banditflow.config.learner import MEMORY_MB
from banditflow.config.monitor import Guardrails
from banditflow.errors import DataError
from banditflow.evaluation import messages
from banditflow.evaluation.backtest import Backtest, Gain
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.backtest import Backtester, Suspect
from banditflow.jobs.evaluate.evidence import ACTION_BYTES, Read, TrainingHistory, read_evidence, with_earlier
from banditflow.jobs.evaluate.inputs import GateInputs
from banditflow.jobs.evaluate.judgement import Evidence, Judgement, JudgementRules, judge
from banditflow.learners.policy import Policy
from banditflow.store.ledger.records import Serving
from banditflow.store.models import load_policy
from banditflow.store.reading import read_rows
from banditflow.store.store import StoreFiles

LOGGING_POLICY = "the logging policy"


class Comparer:
    def __init__(self, inputs: GateInputs, files: StoreFiles) -> None:
        self.inputs, self._memory_mb = inputs, inputs.memory_mb or MEMORY_MB
        self.read: Read = partial(read_rows, files, memory_mb=self._memory_mb, action_bytes=ACTION_BYTES)
        self.load = cache(
            partial(load_policy, files.outputs, rule=inputs.baseline, max_share=inputs.max_share)
        )
        self._backtester = Backtester(self.read, inputs.usual, inputs.cap)

    def candidate(
        self, serving: Serving, guardrails: Guardrails, *, with_variation: bool = True
    ) -> tuple[Judgement | None, str]:
        """Judge the candidate against the live model. Without evidence, the text says why there is none."""
        inputs, lessons = self.inputs, self.inputs.lessons or TrainingHistory()
        rows, cause = read_evidence(self.read, inputs.evidence, lessons, serving.live)
        if not rows:
            return None, cause or inputs.lacking or messages.TOO_FEW
        pair, earlier = (inputs.model_id, serving.live), inputs.earlier if with_variation else ()
        if not (evidence := with_earlier(self.read, rows, inputs.evidence, earlier, lessons, pair)):
            return None, messages.SLATES
        return self.judge(evidence, lessons, inputs.model_id, serving, guardrails), ""

    def against_logs(self, guardrails: Guardrails) -> tuple[Judgement | None, str]:
        """Judge the candidate against whatever made the logs, and say how it did."""
        judged, cause = self.candidate(Serving(live=LOGGING_POLICY), guardrails)
        subject = self.inputs.subject(self.inputs.model_id)
        if not judged:
            return None, messages.no_evidence(subject, cause)
        imported = self.inputs.imported_rows, self.inputs.imported_rewarded
        return judged, judged.sentence(subject) + messages.history_needed(*imported, judged.comparison)

    def backtest(self, serving: Serving) -> Backtest | None:
        pair = self.load(self.inputs.model_id), self._rival(serving.live)
        return self._backtester.backtest(self.inputs.backtested, pair)

    def gap(self, suspect: Suspect) -> Gain | None:
        """What the model that a refit replaced would have earned beyond it, in the refit's first window."""
        pair = self.load(suspect.replaced), self._rival(suspect.model_id)
        backtest = self._backtester.backtest([suspect.served], pair)
        return backtest.windows[0] if backtest else None

    def judge(
        self,
        evidence: Evidence,
        lessons: TrainingHistory,
        model_id: str,
        serving: Serving,
        guardrails: Guardrails,
        errors: float = STANDARD_ERRORS,
    ) -> Judgement:
        inputs = self.inputs
        known, rival = lessons.taught_range or inputs.reward_range, serving.live
        tamed = winsorize(evidence.rows.numbers("reward"), inputs.usual, cap=inputs.cap, known=known)
        theirs = None if rival == LOGGING_POLICY else self._rival(rival)
        # Slates that explore are alike under both models, so they shrink any difference.
        diluted = 1 - inputs.serving.explore * float(evidence.rows.are_slates.mean())
        allowance = (inputs.gate.margin - serving.debt) * diluted
        rules = JudgementRules(tamed, allowance, errors, guardrails, self._memory_mb * 2**18, lessons.levels)
        return judge(evidence, (model_id, self.load(model_id)), (rival, theirs), rules)

    def _rival(self, model_id: str | None) -> Policy:
        try:
            return self.load(model_id)
        except DataError as error:
            raise DataError(
                f"The live model {error} If its learner's code has changed, judge the new model with "
                "`evaluate --against-logs`, and serve it with `deploy --force`."
            ) from None
