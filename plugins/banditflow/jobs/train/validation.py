"""Estimate the reward by which checkpoints and candidates are compared, on rows that the gate never sees."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from pydantic import BaseModel, ConfigDict

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.evaluation.estimators import Floats, Logged
from banditflow.evaluation.outliers import Range, winsorize
from banditflow.evaluation.rulings import left_out
from banditflow.evaluation.scores import CAP
from banditflow.learners.base import Contexts
from banditflow.learners.policy import ModelPolicy, Policy
from banditflow.messages.message import Message
from banditflow.store.ledger.records import Learned
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from banditflow.store.store import StoreFiles
from banditflow.store.units import LearnedUnits

MAX_ROWS = 20_000


class Validation(BaseModel):
    """The held-out rows of a cycle of trials."""

    model_config = ConfigDict(frozen=True)
    parts: tuple[RowRange, ...] = ()
    taught: tuple[RowRange, ...] = ()  # training rows, for the reward model that judges every candidate alike
    cap: float | None = None
    usual: Range | None = None  # of the rewards, if some are outliers
    twins: tuple[RowRange, ...] = ()  # learned rows of other data sets, which may be copies of `parts`
    units: LearnedUnits | None = None

    @property
    def spans(self) -> tuple[Learned, ...]:
        """The rows, in the form in which the ledger records them."""
        return tuple(part.as_learned() for part in self.parts)

    def rows(self, files: StoreFiles) -> int:
        """Count the rows that can be used."""
        return sum(len(logged) for _, logged in _prepared(self, files).blocks)

    def notes(self, files: StoreFiles) -> list[Message]:
        """Return a message for what was clipped or left out."""
        return _prepared(self, files).notes

    def reward(self, files: StoreFiles, policy: Policy) -> float | None:
        """Estimate a policy's mean reward; None if there are no rows."""
        blocks = _prepared(self, files).blocks
        row_scores = [scores(logged, policy.probabilities(contexts)) for contexts, logged in blocks]
        return float(np.concatenate(row_scores).mean()) if row_scores else None


@dataclass(frozen=True)
class _Prepared:
    blocks: list[tuple[Contexts, Logged]]
    notes: list[Message]


def scores(logged: Logged, policy: Floats) -> Floats:
    """Return each row's doubly robust score. Weights are capped, so that one lucky row cannot decide."""
    weights = np.minimum(logged.at_chosen(policy) / logged.probability, CAP)
    residual = logged.reward - logged.at_chosen(logged.predicted)
    return np.asarray((policy * logged.predicted).sum(axis=1) + weights * residual)


@lru_cache(maxsize=1)
def _prepared(validation: Validation, files: StoreFiles) -> _Prepared:
    if not validation.parts:
        return _Prepared([], [])
    rows = read_rows(files, validation.parts, MAX_ROWS, validation.twins, without_units=validation.units)
    if not (rows := rows.having("action_prob")):
        return _Prepared([], left_out(of_learned_units=rows.of_learned_units))
    training_rows = read_rows(files, validation.taught, MAX_ROWS)
    clip = winsorize(
        rows.numbers("reward"), validation.usual, cap=validation.cap, known=training_rows.numbers("reward")
    )
    reward_model, blocks = ModelPolicy(DefaultLearnerConfig(), seed=0), []
    if training_rows:
        examples = training_rows.examples()
        reward_model.learn(replace(examples, reward=clip(examples.reward)))
    for group in rows.by_width():
        examples = group.examples()
        predicted = reward_model.rewards(examples.contexts) if training_rows else None
        predicted = np.zeros(examples.contexts.eligible.shape) if predicted is None else predicted
        logged = Logged(examples.chosen, examples.probability, clip(examples.reward), predicted)
        blocks.append((examples.contexts, logged))
    unread = left_out(repeated=rows.repeated, of_learned_units=rows.of_learned_units)
    return _Prepared(blocks, [*clip.messages, *unread])
