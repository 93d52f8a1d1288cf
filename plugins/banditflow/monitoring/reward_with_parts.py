"""Measure a new join's reward with its parts. It is recorded, so that the monitor reads no rows."""

import math

import numpy as np

from banditflow.jobs.join.spec import JoinResult, JoinSpec
from banditflow.monitoring.outages import usual_rate
from banditflow.monitoring.window_stats import WindowSample
from banditflow.store.ledger.join_stats import Total, WindowStats
from banditflow.store.ledger.profile import RevisionTotals
from banditflow.store.ledger.state import State
from banditflow.store.profiling import add_by_revision
from banditflow.store.reading import scan
from banditflow.store.reward_parts import PLAIN
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

MAX_MISSED_BY_CHANCE = 3  # expected lines. With so many, one window in 20 has none by chance.


def measure_total(
    store: Store, state: State, spec: JoinSpec, result: JoinResult, plain: WindowStats | None
) -> Total | None:
    """Return the figures of the reward with its closed parts; None if there are no parts or rows."""
    wanted = store.experiment.rewards.weights
    if not wanted or not plain:
        return None
    weights = {name: weight for name, weight in wanted.items() if name in spec.metrics}
    rows = RowRange(output=spec.id, start=spec.window.start, end=spec.window.end).with_weights(weights)
    total, squares, extremes, revisions = 0.0, 0.0, list[float](), dict[int, RevisionTotals]()
    batches = scan(store, [rows], ["time_ms", "reward", "revision", "holdout"], with_holdout=True)
    for batch in filter(len, batches):
        rewards = batch["reward"].to_numpy()
        total, squares = total + rewards.sum(), squares + np.square(rewards).sum()
        extremes += [rewards.min(), rewards.max()]
        add_by_revision(revisions, batch)
    sample = WindowSample(store, state, rows)
    silent = [name for name in weights if not result.metrics[name][1]]
    lines_due = {
        name: rate * result.rows
        for name in silent
        if (rate := _expected_rate(state, sample, spec.window, name)) is not None
    }
    # A model cannot be judged by a part that it had not learned, nor by one whose feed may be down.
    model = state.models.get(plain.model_id or "")
    is_comparable = (
        weights == wanted
        and (not model or model.parts == wanted)
        and all(lines_due.get(name, math.inf) < MAX_MISSED_BY_CHANCE for name in silent)
    )
    return Total(
        weights=weights,
        is_comparable=is_comparable,
        reward_sum=total,
        reward_squares=squares,
        reward_range=(min(extremes), max(extremes)),
        revisions=revisions,
        watch=sample.stats() if is_comparable else None,
        lines_due=lines_due,
    )


def _expected_rate(state: State, sample: WindowSample, window: Span, name: str) -> float | None:
    """Return how many lines of a part a decision should have had, or None if there has been no line so far.

    That depends on the models that served, which may avoid the actions that earn the part.
    """
    earlier = [
        old for old in state.usable_with_rows(Span(start=EPOCH, end=window.start)) if name in old.join.metrics
    ]
    while earlier and not earlier[-1].join.metrics[name][1]:
        earlier.pop()
    if not earlier:
        return None
    rate = usual_rate([old.join for old in earlier], name)
    kept = sample.share_kept(source_of(earlier[-1]).row_range().with_weights({PLAIN: 0, name: 1}))
    return rate if kept is None else rate * kept
