"""The reward by which checkpoints and candidates are compared, on rows that the gate never sees."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.evaluation.estimators import Floats, Logged
from banditflow.evaluation.messages import of_learned_units, repeats
from banditflow.evaluation.outliers import Range, winsorize
from banditflow.evaluation.scores import CAP
from banditflow.learners.base import Contexts
from banditflow.learners.policy import ModelPolicy, Policy
from banditflow.store.ledger.records import Learned
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from banditflow.store.store import StoreFiles
from banditflow.store.units import LearnedUnits

MAX_ROWS = 20_000


class Validation(BaseModel):
    model_config = ConfigDict(frozen=True)
    parts: tuple[RowRange, ...] = ()
    taught: tuple[RowRange, ...] = ()  # training rows, for the reward model that judges every candidate alike
    cap: float | None = None
    usual: Range | None = None  # of the rewards, if some are outliers
    twins: tuple[RowRange, ...] = ()  # learned rows of other data sets, which may be copies of `parts`
    units: LearnedUnits | None = None

    @property
    def spans(self) -> tuple[Learned, ...]:
        return tuple(part.as_learned() for part in self.parts)

    def rows(self, files: StoreFiles) -> int:
        return sum(len(logged) for _, logged in _prepared(self, files).blocks)

    def note(self, files: StoreFiles) -> str:
        """What was tamed or left out."""
        return _prepared(self, files).note

    def reward(self, files: StoreFiles, policy: Policy) -> float | None:
        blocks = _prepared(self, files).blocks
        found = [scores(logged, policy.probabilities(contexts)) for contexts, logged in blocks]
        return float(np.concatenate(found).mean()) if found else None


@dataclass(frozen=True)
class _Prepared:
    blocks: list[tuple[Contexts, Logged]]
    note: str = ""


def scores(logged: Logged, policy: Floats) -> Floats:
    """Doubly robust, with weights capped so that one lucky row cannot pick the winner."""
    weights = np.minimum(logged.at_chosen(policy) / logged.probability, CAP)
    surprise = logged.reward - logged.at_chosen(logged.predicted)
    return np.asarray((policy * logged.predicted).sum(axis=1) + weights * surprise)


@lru_cache(maxsize=1)
def _prepared(validation: Validation, files: StoreFiles) -> _Prepared:
    if not validation.parts:
        return _Prepared([])
    rows = read_rows(files, validation.parts, MAX_ROWS, validation.twins, without_units=validation.units)
    if not (rows := rows.having("action_prob")):
        return _Prepared([], of_learned_units(rows.of_learned_units))
    taught = read_rows(files, validation.taught, MAX_ROWS)
    tamed = winsorize(
        rows.numbers("reward"), validation.usual, cap=validation.cap, known=taught.numbers("reward")
    )
    judge, blocks = ModelPolicy(DefaultLearnerConfig(), seed=0), []
    if taught:
        examples = taught.examples()
        judge.learn(replace(examples, reward=tamed(examples.reward)))
    for group in rows.by_width():
        examples = group.examples()
        predicted = judge.rewards(examples.contexts) if taught else None
        predicted = np.zeros(examples.contexts.eligible.shape) if predicted is None else predicted
        logged = Logged(examples.chosen, examples.probability, tamed(examples.reward), predicted)
        blocks.append((examples.contexts, logged))
    notes = tamed.note, repeats(rows.repeated), of_learned_units(rows.of_learned_units)
    return _Prepared(blocks, " ".join(filter(None, notes)))
