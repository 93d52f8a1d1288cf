"""Measure how the served model fared in a new join. It is recorded, so that the monitor reads no rows."""

import logging
from collections import Counter
from functools import cache, partial
from typing import Any

import numpy as np

from banditflow.evaluation.variance import mean_and_error, moments, variance_of_groups
from banditflow.features.arrays import Floats, Indices
from banditflow.learners.policy import ModelPolicy
from banditflow.learners.share_limits import Limits, evenly
from banditflow.monitoring.feature_drift import input_changes
from banditflow.monitoring.lift.uniform import slate_weights
from banditflow.runtime import cached_property
from banditflow.store.ledger.join_stats import InputChange, WindowStats
from banditflow.store.ledger.records import BASELINE, Model
from banditflow.store.ledger.state import State
from banditflow.store.models import load_policy
from banditflow.store.reading import first_rows, read_rows
from banditflow.store.rows import Places, RowRange, Rows
from banditflow.store.sampling import self_weighted
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

log = logging.getLogger(__name__)
SAMPLED_ROWS, SAMPLE_MEMORY_MB, COMPARED_ROWS = 20_000, 256, 200
MAX_KEPT_WEIGHT = 5  # the cap on importance weights in `share_kept`
REMEMBERED_WINDOWS = 24  # a feature's change is no longer reported once a model has learned it for so long
SCORED_ROWS = 1000  # of the rows that explored, and as many of the others
EXPLORED_PROBABILITY = 0.1  # an action with a lower probability counts as exploration


class WindowSample:
    """A sample of a join's rows, and the models that served them."""

    def __init__(self, store: Store, state: State, row_range: RowRange) -> None:
        self._store, self._state, self._row_range = store, state, row_range
        self.load = cache(partial(load_policy, store.outputs))
        self.served = {deployment.serving.revision: deployment.serving for deployment in state.deployments}

    @cached_property
    def rows(self) -> Rows:
        return self._read(self._row_range, SAMPLED_ROWS)

    def _read(self, row_range: RowRange, limit: int) -> Rows:
        return read_rows(self._store, [row_range], limit, keep_rare=True, memory_mb=SAMPLE_MEMORY_MB)

    def subsample(self, count: int) -> Rows:
        """Return at most about this many rows, evenly spaced."""
        rows = self._representative
        return rows.where(np.arange(len(rows)) % (len(rows) // (count + 1) + 1) == 0)

    @cached_property
    def _representative(self) -> Rows:
        """The sample without its preference for rare rows."""
        return self.rows.where(self_weighted(self.rows.counts)) if self.rows.is_sample else self.rows

    def stats(self) -> WindowStats | None:
        """Measure the window's statistics; None if it has no rows."""
        if not (rows := self.rows):
            return None
        reward, counts, groups = rows.numbers("reward"), rows.counts, rows.groups
        menu_sizes = rows.menu_sizes()
        weights = _uniform_weights(rows, menu_sizes, self._store.experiment.max_share)
        shares = {revision: serving.explore for revision, serving in self.served.items()}
        explore = np.array([shares.get(revision, 0) for revision in rows.table["revision"].to_pylist()])
        uniform_counts = counts * weights
        # Count no rows if the weights average well below 1: the rare rows that explore are then missing.
        is_covered = np.average(weights, weights=counts) > 0.7
        effective_rows = uniform_counts.sum() ** 2 / (uniform_counts @ uniform_counts) if is_covered else 0
        if between_groups := variance_of_groups(reward, uniform_counts, groups):  # a sample of row groups
            effective_rows /= 1 + effective_rows * between_groups / moments(reward, uniform_counts)[1]
        model_counts = counts * (1 - explore * weights) / (1 - explore)  # as if nothing had explored
        stats = WindowStats(
            explore=np.average(explore, weights=counts),
            reward=mean_and_error(reward, model_counts, groups)
            if explore.any() and model_counts.sum() > 0
            else None,
            uniform=(np.average(reward, weights=uniform_counts), effective_rows),
            menu_size=np.average(menu_sizes, weights=counts),
            while_paying=while_paying(reward, rows.numbers("rewards"), counts),
            uniform_matches=mean_and_error(weights * (rows.numbers("rewards") > 0), counts, groups),
        )
        model_id = self._commonest("model_id")
        if (serving := self.served.get(self._commonest("revision"))) and model_id in serving.shares:
            model_id = serving.live  # not its canary
        if model_id not in self._state.models:
            return stats
        try:
            policy = self.load(model_id)
            assert isinstance(policy, ModelPolicy)
            measured = _calibration(rows, policy) | {"changes": self._changes(self._state.models[model_id])}
        except Exception:  # a user's learner may raise anything, and monitoring must not stop a join
            log.warning("The inputs of %s could not be checked.", model_id, exc_info=True)
            measured = {}
        return WindowStats.model_validate({**dict(stats), **measured, "model_id": model_id})

    def plain_stats(self) -> WindowStats | None:
        """Measure the plain reward of an experiment with parts, whose models predict the total instead."""
        if not (stats := self.stats()):
            return None
        earlier = self._state.usable_with_rows(Span(start=EPOCH, end=self._row_range.start))
        window = next((segment for segment in reversed(earlier) if segment.join.matched), None)
        kept = self.share_kept(source_of(window).row_range()) if window else None
        return stats.model_copy(update={"edge": None, "reversed_edge": None, "kept": kept})

    def _commonest(self, column: str) -> Any:
        return Counter(self._representative.table[column].to_pylist()).most_common(1)[0][0]

    def share_kept(self, earlier: RowRange) -> float | None:
        """Return a low estimate of the share of earlier rewards that this window's models would earn."""
        serving = self.served.get(self._commonest("revision")) if self.rows else None
        if not serving or not serving.models:
            return None
        rows = self._read(earlier, SCORED_ROWS)
        rows = rows.where(rows.numbers("rewards") * rows.numbers("reward") != 0)
        try:
            examples = rows.examples()
            weights = np.zeros(len(rows))
            for model_id, share in serving.shares.items():
                if model_id == BASELINE:  # its rule is not on record, and is taken to be the same
                    weights += share
                elif rows:
                    policy = load_policy(
                        self._store.outputs, model_id, max_share=self._store.experiment.max_share
                    )
                    taken = policy.probabilities(examples.contexts)[np.arange(len(rows)), examples.chosen]
                    weights += share * np.minimum(taken / examples.probability, MAX_KEPT_WEIGHT)
        except Exception:  # a user's learner may raise anything, and monitoring must not stop a join
            log.warning("The choices of %s could not be checked.", serving.live, exc_info=True)
            return None
        return min(float(np.average(weights, weights=rows.counts)), 1) if rows else None

    def _changes(self, model: Model) -> list[InputChange]:
        """Compare the features with those of the newest unchanged window that the model learned."""
        until = min(model.learned_until, self._row_range.start)
        learned = [
            segment
            for segment in self._state.usable(Span(start=EPOCH, end=until))[-REMEMBERED_WINDOWS:]
            if segment.join.rows and any(map(segment.overlaps, model.learned))
        ]
        unchanged = [
            segment for segment in learned if not (segment.join.watch and segment.join.watch.changes)
        ] or learned
        if not unchanged:
            return []
        row_range = source_of(unchanged[-1]).row_range()
        before = first_rows(self._store, row_range, COMPARED_ROWS).examples().contexts
        return input_changes(before, self.subsample(COMPARED_ROWS).examples().contexts, self.load(model.id))


def _uniform_weights(rows: Rows, menu_sizes: Indices, limits: Limits) -> Floats:
    """Return how much likelier each decision would be under the uniform policy."""
    if limits:
        examples = rows.examples()
        uniform = evenly(examples.contexts, limits)
        return uniform[np.arange(len(rows)), examples.chosen] / examples.probability
    if rows.are_slates.any():
        return slate_weights(Places.of(rows.table), menu_sizes)
    return 1 / menu_sizes / rows.numbers("action_prob")


def _calibration(rows: Rows, policy: ModelPolicy) -> dict[str, Any]:
    """Return the fields of WindowStats that compare a model's predictions with the rewards of these rows.

    Only differences between the actions of one context count. A base rate, which scales them with the
    reward, and a feature that moves all actions alike, then leave `edge`, the calibration slope, as it is.
    """
    weights = rows.counts * _stratified_weights(rows.numbers("action_prob") < EXPLORED_PROBABILITY)
    rows, weights = rows.where(weights > 0), weights[weights > 0] / weights.sum()
    examples = rows.examples()
    contexts, origin = examples.contexts, min(examples.reward.min(), 0)
    eligible, reward = contexts.eligible, examples.reward - origin
    served, predicted = rows.served(eligible.shape[1]), policy.rewards(contexts)
    if np.isnan(served).any():
        served = policy.probabilities(contexts)
    # A learner that predicts no rewards shows what it prefers by its probabilities.
    value = eligible * (policy.probabilities(contexts) if predicted is None else predicted - origin)
    taken, sizes = value[np.arange(len(rows)), examples.chosen], eligible.sum(axis=1)
    advantage, mean = taken - (served * value).sum(axis=1), weights @ reward
    advantage_variance, expected = weights @ advantage**2, weights @ taken
    if advantage_variance < 1e-12 * expected**2 or mean <= 0 or expected <= 0:
        return {}
    scale = mean / expected
    unit = scale if predicted is None else 1  # turns `value` into reward
    # Add the predicted variance between actions, or the error would be too small where nearly nothing pays.
    action_variance = weights @ ((value**2).sum(axis=1) / sizes - (value.sum(axis=1) / sizes) ** 2)
    deviation = np.sqrt(weights @ (reward - mean) ** 2 + unit**2 * action_variance)
    slope = weights @ (advantage * (reward - mean)) / advantage_variance
    error = deviation * np.linalg.norm(weights * advantage) / advantage_variance
    return {
        "edge": (slope / scale, error / scale),
        "reversed_edge": None if predicted is None else -(weights @ (1 / (sizes - 1).clip(1))) / scale,
    }


def while_paying(reward: Floats, lines: Floats, counts: Floats | None = None) -> float | None:
    """Return the mean reward from the first row that was paid to the last, which leaves out a feed's outage.

    `lines` counts each row's rewards, so that `rewards.default` is no payment.
    """
    paid = np.flatnonzero(reward * lines)
    if not len(paid):
        return None
    paying = slice(paid[0], paid[-1]) if len(paid) > 1 else slice(None)
    return float(np.average(reward[paying], weights=None if counts is None else counts[paying]))


def _stratified_weights(explored: np.ndarray) -> Floats:
    """Return each row's sampling weight, or 0. Rows that explored tell most, so they are a stratum."""
    weights = np.zeros(len(explored))
    for rows in map(np.flatnonzero, (explored, ~explored)):
        step = len(rows) // (SCORED_ROWS + 1) + 1
        weights[rows[::step]] = step
    return weights
