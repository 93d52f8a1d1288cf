"""A simulated environment that is fitted to logs: their contexts, and what each action would earn in them.

A reward model finds effects of actions in any noise. So its predicted effects are cross-validated, and
shrunk by their calibration slope.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.errors import DataError
from banditflow.evaluation.estimators import Z_95, unsupported_shares, untried_part
from banditflow.evaluation.outliers import usual_range, winsorize
from banditflow.evaluation.variance import clusters_of, variance_of_mean, variance_of_weighted_sum
from banditflow.features.arrays import Floats, Indices
from banditflow.jobs.evaluate.judgement import unit_numbers
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.default.learner import posterior_means
from banditflow.learners.share_limits import uniform
from banditflow.store.rows import Rows

FOLDS, POOLS = 4, 20
MIN_ROWS, MIN_UNITS = 200, 50
CLEAR_ERRORS = 3  # more than usual: folds test each other, so with no effect the slope varies more
MAX_UNTRIED = 0.05  # the share of the eligible actions that the logs could not have taken


@dataclass(frozen=True)
class RewardPools:
    """Draws rewards that are like the logged ones, with any mean."""

    pools: list[Floats]  # of logged rewards, by rising mean

    @classmethod
    def of(cls, rewards: Floats, predicted: Floats) -> Self:
        """Pool the rewards by what was predicted for them, and split the outer pools to reach further."""
        groups = sorted(np.array_split(rewards[predicted.argsort(kind="stable")], POOLS), key=np.mean)
        first, last = groups[0], groups[-1]
        outer = [first[first < first.mean()], last[last > last.mean()]]
        return cls(sorted((pool for pool in (*groups, *outer) if len(pool)), key=np.mean))

    @property
    def means(self) -> Floats:
        return np.array(list(map(np.mean, self.pools)))

    def draw(self, means: Floats, random: np.random.Generator) -> Floats:
        """Return a reward for each mean, from one of the two pools whose means enclose it."""
        position = np.interp(means, self.means, np.arange(len(self.pools)))
        chosen = np.minimum(np.floor(position + random.random(len(means))), len(self.pools) - 1)
        rewards = np.empty(len(means))
        for number, pool in enumerate(self.pools):
            rewards[chosen == number] = random.choice(pool, (chosen == number).sum())
        return rewards


@dataclass(frozen=True)
class FittedWorld:
    """The logs' contexts, and the effects of actions in them. Matrices are (contexts, actions)."""

    examples: Examples
    shares: Floats  # of the traffic, for each context
    base: Floats  # the mean reward of a uniform choice in each context
    effects: Floats  # what each action is predicted to earn beyond that
    noise: Floats  # a draw of the size and kind of the errors in `effects`
    slope: float  # of out-of-fold rewards on the predicted effects: 1 if those are all real
    slope_error: float
    pools: RewardPools
    logged: float  # the mean reward
    logged_error: float

    @property
    def has_effect(self) -> bool:
        return self.slope > CLEAR_ERRORS * self.slope_error

    @property
    def slopes(self) -> tuple[float, float, float]:
        """The slope, between the ends of its 95% interval."""
        return self.slope - Z_95 * self.slope_error, self.slope, self.slope + Z_95 * self.slope_error

    def variants(self) -> list[Floats]:
        """Return the mean rewards of a pessimistic, a likely and an optimistic world that fit the logs.

        The optimistic one also has effects that logs of this size would not show.
        """
        low, likely, high = (slope * self.effects for slope in self.slopes)
        limits = self.pools.means[[0, -1]]
        worlds = (self.base[:, None] + effects for effects in (low, likely, high + self.noise))
        return [(means + self.logged - self.value_of_logs(means)).clip(*limits) for means in worlds]

    def value_of_logs(self, means: Floats) -> float:
        """Return what the logged actions would earn with these mean rewards."""
        return float(self.shares @ means[np.arange(len(means)), self.examples.chosen])


def fit_world(experiment: Experiment, rows: Rows, progress: Callable[[str], None]) -> FittedWorld:
    """Fit a reward model to all folds of the rows but one, for each fold, and test it on that one."""
    examples, counts = rows.examples(), rows.counts
    contexts, shares = examples.contexts, counts / counts.sum()
    units = clusters_of(unit_numbers(rows))
    _require_enough(rows, int(units.max()) + 1)
    usual = None if experiment.rewards.keeps_outliers else usual_range(examples.reward)
    rewards = winsorize(examples.reward, usual)(examples.reward)
    folds, predictions = np.random.default_rng(0).permutation(units.max() + 1)[units] % FOLDS, []
    served = rows.served(contexts.eligible.shape[1])
    _require_exploration(examples, served, counts, units)
    for fold in range(FOLDS):
        progress(f"Fitting the world to {len(rows):,} decisions: {fold + 1} of {FOLDS}.")
        predictions.append(
            _predictions(experiment, rows.where(folds != fold), contexts, rewards[folds != fold])
        )

    even, every_row = uniform(contexts.eligible), np.arange(len(rows))
    bases = (np.array(predictions) * even).sum(axis=2)
    effects = (np.array(predictions) - bases[..., None]) * contexts.eligible
    out_of_fold_base, out_of_fold_effects = bases[folds, every_row], effects[folds, every_row]
    slope, slope_error = _slope(
        examples, served, rewards - out_of_fold_base, out_of_fold_effects, counts, units
    )
    mean_effects = effects.mean(axis=0)
    return FittedWorld(
        examples=examples,
        shares=shares,
        base=bases.mean(axis=0),
        effects=mean_effects,
        noise=(FOLDS - 1) ** 0.5 * (effects[0] - mean_effects),  # as in the jackknife
        slope=slope,
        slope_error=slope_error,
        pools=RewardPools.of(rewards, out_of_fold_base + out_of_fold_effects[every_row, examples.chosen]),
        logged=float(shares @ examples.reward),
        logged_error=variance_of_mean(examples.reward, counts, units) ** 0.5,
    )


def _predictions(experiment: Experiment, rows: Rows, contexts: Contexts, rewards: Floats) -> Floats:
    """Return the default learner's predicted rewards before shrinkage, since the slope shrinks them later."""
    memory_bytes = experiment.train.memory_mb * 2**20 // 4  # the rest is for the rows
    examples = replace(rows.examples(), reward=rewards, memory_bytes=memory_bytes)
    return posterior_means(examples, contexts, experiment.features, seed=0)


def _slope(
    examples: Examples, served: Floats, residuals: Floats, effects: Floats, counts: Floats, units: Indices
) -> tuple[float, float]:
    """Return the slope of the rewards on the predicted effects of the actions taken, and its standard error.

    Only the random draw of the action counts as evidence: the instrument averages 0 in every context.
    """
    eligible, taken = examples.contexts.eligible, effects[np.arange(len(effects)), examples.chosen]
    weighted = taken / eligible.sum(axis=1) / examples.probability
    centred = taken - (served * effects).sum(axis=1)
    instrument = counts * np.where(np.isnan(centred), weighted, centred)
    if (strength := instrument @ taken) <= 1e-18 * (counts @ residuals**2):
        return 0, np.inf
    slope = instrument @ residuals / strength
    errors = residuals - slope * taken
    variance = variance_of_weighted_sum(instrument, errors, units, (errors**2).mean())
    return float(slope), float(variance**0.5 / strength)


def _require_enough(rows: Rows, units: int) -> None:
    if rows.need_canary.any():
        raise DataError(
            "The logs hold slates or shortlists, from which a forecast cannot tell what other choices would "
            "earn. Describe your traffic in a Simulation instead, or keep a holdout and read the lift."
        )
    if len(rows) < MIN_ROWS or units < MIN_UNITS:
        raise DataError(
            f"A forecast needs {MIN_ROWS} decisions with a probability, of {MIN_UNITS} units. There are "
            f"{len(rows):,}, of {units:,}. Join or import more."
        )


def _require_exploration(examples: Examples, served: Floats, counts: Floats, units: Indices) -> None:
    """Refuse logs that leave actions untried."""
    even = uniform(examples.contexts.eligible)
    untried = untried_part(even, served).sum(axis=1)
    unsupported = unsupported_shares(untried, even[:, 0] / examples.probability, counts, units)
    if (share := np.average(unsupported, weights=counts)) > MAX_UNTRIED:
        raise DataError(
            f"The logs never try about {share:.0%} of the eligible actions, so they cannot tell what those "
            "would earn. Forecast from an A/B test, or list only the actions that were tried."
        )
