"""The reward by which checkpoints and candidates are compared, on rows that the gate never sees."""

from functools import lru_cache

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditflow.evaluation.estimators import Floats, Logged
from banditflow.evaluation.gate import CAP
from banditflow.learners.base import Contexts
from banditflow.learners.policy import Chooser, Policy
from banditflow.settings import DefaultLearner
from banditflow.store.records import Learned
from banditflow.store.rows import Part, read_rows
from banditflow.store.store import Files

MAX_ROWS = 20_000


class Validation(BaseModel):
    model_config = ConfigDict(frozen=True)
    parts: tuple[Part, ...] = ()
    taught: tuple[Part, ...] = ()  # training rows, for the reward model that judges every candidate alike
    cap: float | None = None

    @property
    def spans(self) -> tuple[Learned, ...]:
        return tuple(part.as_learned() for part in self.parts)

    def rows(self, files: Files) -> int:
        found = _logged(self, files)
        return len(found[1]) if found else 0

    def reward(self, files: Files, policy: Chooser) -> float | None:
        if not (found := _logged(self, files)):
            return None
        contexts, logged = found
        return float(scores(logged, policy.probabilities(contexts)).mean())


def scores(logged: Logged, policy: Floats) -> Floats:
    """Doubly robust, with weights capped so that one lucky row cannot pick the winner."""
    weights = np.minimum(logged.at_chosen(policy) / logged.probability, CAP)
    surprise = logged.reward - logged.at_chosen(logged.predicted)
    return np.asarray((policy * logged.predicted).sum(axis=1) + weights * surprise)


@lru_cache(maxsize=1)
def _logged(validation: Validation, files: Files) -> tuple[Contexts, Logged] | None:
    if not validation.parts or not (
        rows := read_rows(files, validation.parts, MAX_ROWS).having("action_prob")
    ):
        return None
    examples = rows.examples(validation.cap)
    predicted = None
    if taught := read_rows(files, validation.taught, MAX_ROWS):
        judge = Policy(DefaultLearner(), seed=0)
        judge.learn(taught.examples(validation.cap))
        predicted = judge.rewards(examples.contexts)
    predicted = np.zeros(examples.contexts.eligible.shape) if predicted is None else predicted
    return examples.contexts, Logged(examples.chosen, examples.probability, examples.reward, predicted)
