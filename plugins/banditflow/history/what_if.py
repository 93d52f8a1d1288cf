"""Estimate what any rule would have earned, with the gate's doubly robust estimator."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from pydantic import BaseModel

from banditflow.errors import ConfigError, DataError
from banditflow.evaluation.estimators import (
    Z_95,
    Interval,
    estimator_terms,
    expected_square_weight,
    unsupported_shares,
    untried_part,
)
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import Block
from banditflow.evaluation.variance import clusters_of, variance_of_mean
from banditflow.features.arrays import Features, Floats, Mask
from banditflow.formatting import format_number, html_table, pluralize
from banditflow.history.rows import usable_rows
from banditflow.jobs.evaluate.judgement import logged_blocks, unit_numbers
from banditflow.learners.base import Contexts, ProbabilitiesOver
from banditflow.learners.policy import Policy
from banditflow.monitoring.lift.sums import MIN_REWARDS, MIN_UNITS
from banditflow.store.duplicates import drawing_rows
from banditflow.store.store import Store
from banditflow.times import Span

Rule = Callable[[Any, list[Any]], Any]
MAX_ROWS = 200_000
MAX_UNSUPPORTED = 0.01
ROUNDING = 1e-3  # of the sum of a rule's probabilities


class WhatIf(BaseModel):
    """What a rule would have earned. Each interval has a `value`, a `low` and a `high`, at 95%.

    :param reward: The rule's mean reward for a decision.
    :param gain: How much that is above the logged reward.
    :param logged: The mean reward that the logs have.
    :param rows: The decisions that the estimate rests on.
    :param is_reliable: False if the logs cannot vouch for the rule. Each `value` is then a guess.
    :param unsupported: The share of the rule's choices that the logs could not have made. The intervals allow
        for any reward there between the lowest and the highest that was logged.
    :param effective_rows: How many independent decisions by the rule itself would tell as much.
    :param is_shortlisted: Whether the rule could choose only among the items that a model had shortlisted.
    """

    reward: Interval
    gain: Interval
    logged: float
    rows: int
    is_reliable: bool
    unsupported: float
    effective_rows: int
    is_shortlisted: bool

    @property
    def sentence(self) -> str:
        """The estimate in words."""
        value, low, high = self.reward.figures()
        logged = f"The logs earned {format_number(self.logged)} on {pluralize(self.rows, 'decision')}"
        shortlists = ""
        if self.is_shortlisted:
            shortlists = " The rule chose among the logged shortlists, not the whole catalogue."
        if self.is_reliable:
            return (
                f"The rule would earn {value} a decision (95% interval {low} to {high}). {logged}, so it "
                f"would gain {self.gain.text(signed=True)}.{shortlists}"
            )
        why = (
            f"{self.unsupported:.0%} of its choices are actions that they did not try in such cases"
            if self.unsupported > MAX_UNSUPPORTED
            else "too few of their decisions and rewards are for its choices"
        )
        return (
            f"The logs cannot vouch for this rule: {why}. It might earn anything from {low} to {high} a "
            f"decision. {logged}.{shortlists}"
        )

    def __repr__(self) -> str:
        return self.sentence

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(self.sentence)


def what_if(store: Store, rule: Rule, span: Span) -> WhatIf:
    """Estimate a rule's reward on the decisions of a span."""
    # Every row group is read: a sample of them would add an error that the interval does not know of.
    rows, experiment = usable_rows(store, span, MAX_ROWS, min_scanned=sys.maxsize), store.experiment
    if rows.are_slates.any():
        raise DataError(
            "The logs cannot tell what a rule would earn, since they hold slates, whose items affect each "
            "other. Serve the rule as the baseline, with a holdout, and read the lift."
        )
    clip = winsorize(rows.numbers("reward"), cap=experiment.rewards.cap)  # only for the reward model
    policy = _RulePolicy(rule, experiment.actions or ())
    # The rows of a unit that keeps its action share one random draw, and so count as one piece of evidence.
    rows = replace(rows, table=rows.table.append_column("draw", [drawing_rows(rows.table)]))
    groups, blocks = zip(*logged_blocks(rows, policy, None, clip, experiment.train.memory_mb), strict=True)
    terms, reward, residual, weight, square, untried, guess, counts = np.hstack(list(map(_terms, blocks)))
    units = clusters_of(np.concatenate([unit_numbers(group, rows) for group in groups]))
    draws = np.concatenate([group.table["draw"].to_numpy() for group in groups])
    shares = counts / counts.sum()
    draw_shares = np.bincount(draws, shares)

    def mean(values: Floats) -> float:
        return float(np.average(values, weights=counts))

    lowest, highest = min(reward.min(), 0), max(reward.max(), 0)
    unknown = unsupported_shares(untried, weight, counts, units)
    unsupported, guessed = max(mean(unknown), 0), mean(unknown * guess.clip(lowest, highest))
    # Heavily weighted rows may all lack a rare reward by chance, so the variance is at least the pooled one.
    residual_variance = (np.bincount(draws, shares * residual) ** 2).sum()

    def interval(values: Floats, squares: Floats) -> Interval:
        pooled = residual_variance * mean(squares)
        half_width = Z_95 * max(variance_of_mean(values, counts, units), pooled) ** 0.5
        rest = mean(values) - guessed
        low, high = rest + unsupported * lowest - half_width, rest + unsupported * highest + half_width
        return Interval(value=mean(values), low=min(low, mean(values)), high=max(high, mean(values)))

    squared_weights = mean(square) * float(draw_shares @ draw_shares)
    effective = (1 - unsupported) ** 2 / max(squared_weights, 1e-12) if square.any() else 0  # Kish's formula
    rewarded_share = draw_shares @ (np.bincount(draws, reward != 0) > 0)
    has_enough = effective >= MIN_UNITS and effective * rewarded_share >= MIN_REWARDS
    return WhatIf(
        reward=Interval(**{name: np.clip(end, lowest, highest) for name, end in interval(terms, square)}),
        gain=interval(terms - reward, np.maximum(square - 1, 0)),
        logged=mean(reward),
        rows=len(rows),
        is_reliable=has_enough and unsupported <= MAX_UNSUPPORTED,
        unsupported=unsupported,
        effective_rows=round(effective),
        is_shortlisted=bool(rows.are_shortlisted.any()),
    )


def _terms(block: Block) -> Floats:
    """Return each row's doubly robust term, reward, residual, weight and the weight's expected square.

    Then follow the probability of untried actions (NaN if unknown), their predicted reward, and the count.
    """
    logged, rule, served = block.logged, block.candidate, block.logged.served
    assert served is not None
    reward, weight, direct, expected = estimator_terms(logged, rule)
    residual, square = reward - expected, expected_square_weight(rule, served)
    square = np.where(np.isnan(square), weight**2, square)
    by_action = untried_part(rule, served)
    untried = by_action.sum(axis=1)
    guess = np.divide((by_action * logged.predicted).sum(axis=1), untried, direct.copy(), where=untried > 0)
    terms = direct + weight * residual
    return np.array([terms, reward, residual, weight, square, untried, guess, block.counts])


class _RulePolicy(Policy):
    """A user's function as a policy. It gets the actions as the experiment's file spells them."""

    def __init__(self, rule: Rule, actions: Sequence[int | str]) -> None:
        self._rule, self._spelled = rule, {str(action): action for action in actions}

    def probabilities(self, contexts: Contexts) -> Floats:
        return self.probabilities_over(contexts)(contexts.eligible)

    def probabilities_over(self, contexts: Contexts) -> ProbabilitiesOver:
        def probabilities(available: Mask) -> Floats:
            matrix = np.zeros(available.shape)
            for row, (observation, menu) in enumerate(
                zip(contexts.observations, contexts.actions, strict=True)
            ):
                matrix[row, available[row]] = self._answer(observation, tuple(compress(menu, available[row])))
            return matrix

        return probabilities

    def _answer(self, observation: Features, menu: tuple[str, ...]) -> Floats:
        answer = self._rule(observation, [self._spelled.get(name, name) for name in menu])
        pairs = answer.items() if isinstance(answer, Mapping) else [(answer, 1)]
        try:
            chances = {str(action): float(chance) for action, chance in pairs}
        except (TypeError, ValueError):
            chances = {}
        eligible = [chances.get(name, 0) for name in menu]
        is_valid = all(chance >= 0 for chance in chances.values())
        if is_valid and all(
            math.isclose(sum(values), 1, abs_tol=ROUNDING) for values in (eligible, chances.values())
        ):
            return np.divide(eligible, sum(eligible), dtype=float)
        raise ConfigError(
            f"The rule returned {repr(answer)[:200]} for {repr(observation)[:200]}. Return one of "
            f"{repr(list(menu))[:200]}, or a dict from some of them to probabilities that add up to 1."
        )
