"""Measure a new join's reward with its parts. It is recorded, so that the monitor reads no rows."""

import numpy as np

from banditflow.jobs.join.spec import JoinResult, JoinSpec
from banditflow.monitoring.window_stats import WindowSample
from banditflow.store.ledger.profile import Served, add_by_revision
from banditflow.store.ledger.records import Total, WindowStats
from banditflow.store.ledger.state import State
from banditflow.store.reading import scan
from banditflow.store.rows import RowRange
from banditflow.store.store import Store


def measure_total(
    store: Store, state: State, spec: JoinSpec, result: JoinResult, plain: WindowStats | None
) -> Total | None:
    """Return the figures of the reward with its closed parts; None if there are no parts or rows."""
    wanted = store.experiment.rewards.weights
    if not wanted or not plain:
        return None
    weights = {name: weight for name, weight in wanted.items() if name in spec.metrics}
    rows = RowRange(output=spec.id, start=spec.window.start, end=spec.window.end).with_weights(weights)
    total, squares, extremes, revisions = 0.0, 0.0, list[float](), dict[int, Served]()
    for batch in filter(
        len, scan(store, [rows], ["time_ms", "reward", "revision", "holdout"], with_holdout=True)
    ):
        rewards = batch["reward"].to_numpy()
        total, squares = total + rewards.sum(), squares + np.square(rewards).sum()
        extremes += [rewards.min(), rewards.max()]
        add_by_revision(revisions, batch)
    # A model cannot be held to a part that it had not learned, nor to one whose feed may be down.
    model = state.models.get(plain.model_id or "")
    is_comparable = (
        weights == wanted
        and (not model or model.parts == wanted)
        and all(result.metrics[name][1] for name in weights)
    )
    return Total(
        weights=weights,
        is_comparable=is_comparable,
        reward_sum=total,
        reward_squares=squares,
        reward_range=(min(extremes), max(extremes)),
        revisions=revisions,
        watch=WindowSample(store, state, rows).watch() if is_comparable else None,
    )
