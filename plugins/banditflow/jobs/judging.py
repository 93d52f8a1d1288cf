"""One model against one rival, on rows that neither learned from."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from banditflow.config.learner import DefaultLearner
from banditflow.evaluation.estimators import Interval, Logged, estimate_within
from banditflow.evaluation.gate import Comparison, compare_blocks
from banditflow.evaluation.outliers import Tamed
from banditflow.evaluation.scores import Block
from banditflow.evaluation.sentences import describe, repeats
from banditflow.learners.interface import Examples, Floats
from banditflow.learners.policy import Chooser, Policy
from banditflow.store.ledger.records import spoken
from banditflow.store.rows import Rows


class Judgement(BaseModel):
    model_id: str
    rival: str | None
    comparison: Comparison
    estimates: dict[str, Interval]
    rival_estimates: dict[str, Interval]
    note: str = ""  # what was tamed or left out

    def sentence(self, subject: str) -> str:
        return f"{describe(subject, spoken(self.rival), self.comparison)} {self.note}".strip()


def judge(
    rows: Rows,
    model: tuple[str, Chooser],
    rival: tuple[str | None, Chooser | None],
    tamed: Tamed,
    allowance: float,
) -> Judgement:
    """A rival without a chooser is whatever made the log. The estimates are of raw rewards."""
    raw = list(_blocks(rows, model[1], rival[1], tamed))
    blocks = [replace(each, logged=replace(each.logged, reward=tamed(each.logged.reward))) for each in raw]
    usual = tamed.low, tamed.high
    return Judgement(
        model_id=model[0],
        rival=rival[0],
        comparison=compare_blocks(blocks, reward_range=usual, allowance=allowance),
        estimates=estimate_within([(each.logged, each.candidate) for each in raw], usual),
        rival_estimates=estimate_within([(each.logged, each.live) for each in raw], usual),
        note=" ".join(filter(None, (tamed.note, tamed.known_note, repeats(rows.repeated)))),
    )


def _blocks(rows: Rows, model: Chooser, rival: Chooser | None, tamed: Tamed) -> Iterator[Block]:
    for some, predictor in _with_predictors(rows, model, tamed):
        for group in some.by_width():
            examples = group.examples()
            ours = model.probabilities(examples.contexts)
            served = group.served(ours.shape[1])
            theirs = rival.probabilities(examples.contexts) if rival else _as_logged(examples, served)
            predicted = predictor.rewards(examples.contexts) if predictor else None
            predicted = np.zeros_like(ours) if predicted is None else predicted
            logged = Logged(examples.chosen, examples.probability, examples.reward, predicted, served)
            yield Block(logged, ours, theirs, np.ones(len(group)))


def _with_predictors(rows: Rows, model: Chooser, tamed: Tamed) -> Iterator[tuple[Rows, Policy | None]]:
    """The model predicts rewards if it can; else each half of the rows gets one fitted to the other half."""
    places = np.arange(len(rows))
    if isinstance(model, Policy) and model.rewards(rows.where(places == 0).examples().contexts) is not None:
        yield rows, model
    elif len(rows) == 1:
        yield rows, None
    else:
        for half in (0, 1):
            helper, taught = Policy(DefaultLearner(), seed=0), rows.where(places % 2 != half).examples()
            helper.learn(replace(taught, reward=tamed(taught.reward)))
            yield rows.where(places % 2 == half), helper


def _as_logged(examples: Examples, served: Floats) -> Floats:
    """Between two actions, one probability tells the other."""
    eligible = examples.contexts.eligible
    both = eligible * (1 - examples.probability)[:, None]
    both[np.arange(len(examples)), examples.chosen] = examples.probability
    return np.where(np.isnan(served) & (eligible.sum(axis=1, keepdims=True) <= 2), both, served)
