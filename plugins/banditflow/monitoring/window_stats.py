"""What a new join shows of the model that served it. It is recorded, so that judging reads no rows."""

import logging
from collections import Counter
from functools import cache, cached_property, partial

import numpy as np
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.evaluation.estimators import Floats
from banditflow.learners.policy import ModelPolicy
from banditflow.learners.share_limits import evenly
from banditflow.monitoring import calibration
from banditflow.monitoring.feature_drift import input_changes
from banditflow.store.ledger.records import InputChange, Model, WindowStats
from banditflow.store.ledger.state import State
from banditflow.store.models import load_policy
from banditflow.store.reading import first_rows, glance_at_rows
from banditflow.store.rows import RowRange, Rows
from banditflow.store.slates import Places
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

log = logging.getLogger(__name__)
NEWEST_ROWS, COMPARED_ROWS = 20_000, 200
REMEMBERED_WINDOWS = 24  # after so many with a changed feature, a model has learned it as it is


class Sample:
    def __init__(self, store: Store, state: State, part: RowRange) -> None:
        self._store, self._state, self._part = store, state, part
        self.load = cache(partial(load_policy, store.outputs))
        self.served = {deployment.serving.revision: deployment.serving for deployment in state.deployments}

    @cached_property
    def rows(self) -> Rows:
        return glance_at_rows(self._store, self._part, NEWEST_ROWS)

    def about(self, count: int) -> Rows:
        return self.rows.where(np.arange(len(self.rows)) % (len(self.rows) // (count + 1) + 1) == 0)

    def watch(self) -> WindowStats | None:
        if not (rows := self.rows):
            return None
        menus = rows.table["actions"].unique()
        sizes = np.array([len(from_json(menu)) for menu in menus.to_pylist()])
        sizes, reward = sizes[pc.index_in(rows.table["actions"], menus).to_numpy()], rows.numbers("reward")
        even = _even_weights(rows, sizes)
        if limits := self._store.experiment.max_share:
            examples = rows.examples()
            even = (
                evenly(examples.contexts, limits)[np.arange(len(rows)), examples.chosen]
                / examples.probability
            )
        shares = {revision: serving.explore for revision, serving in self.served.items()}
        explore = np.array([shares.get(revision, 0) for revision in rows.table["revision"].to_pylist()])
        matches = even * (rows.numbers("rewards") > 0)
        # The weights average 1, unless the rare rows that explore happen to be missing.
        effective_rows = even.sum() ** 2 / (even @ even) if even.mean() > 0.7 else 0
        watch = WindowStats(
            explore=explore.mean(),
            reward=_weighted(reward, (1 - explore * even) / (1 - explore)) if explore.any() else None,
            uniform=(even @ reward / even.sum(), effective_rows),
            menu_size=sizes.mean(),
            while_paying=calibration.while_paying(reward, rows.numbers("rewards")),
            uniform_matches=(matches.mean(), np.sqrt(matches @ matches) / len(rows)),
        )
        [(model_id, _)] = Counter(rows.table["model_id"].to_pylist()).most_common(1)
        [(revision, _)] = Counter(rows.table["revision"].to_pylist()).most_common(1)
        if (serving := self.served.get(revision)) and model_id in serving.shares:
            model_id = serving.live  # not its canary
        if model_id not in self._state.models:
            return watch
        try:
            policy = self.load(model_id)
            assert isinstance(policy, ModelPolicy)
            seen = calibration.measure(rows, policy) | {
                "changes": self._changes(self._state.models[model_id])
            }
        except Exception:  # a user's learner may raise anything, and watching must not stop a join
            log.warning("The inputs of %s could not be watched.", model_id, exc_info=True)
            seen = {}
        return WindowStats.model_validate({**dict(watch), **seen, "model_id": model_id})

    def _changes(self, model: Model) -> list[InputChange]:
        """Against the newest window that it learned, but for those in which a feature had changed already."""
        until = min(model.learned_until, self._part.start)
        taught = [
            segment
            for segment in self._state.usable(Span(start=EPOCH, end=until))[-REMEMBERED_WINDOWS:]
            if segment.join.rows and any(map(segment.overlaps, model.learned))
        ]
        sound = [each for each in taught if not (each.join.watch and each.join.watch.changes)] or taught
        if not sound:
            return []
        part = RowRange(output=sound[-1].join.id, start=sound[-1].start, end=sound[-1].end)
        before = first_rows(self._store, part, COMPARED_ROWS).examples().contexts
        return input_changes(before, self.about(COMPARED_ROWS).examples().contexts, self.load(model.id))


def _even_weights(rows: Rows, sizes: Floats) -> Floats:
    """How much likelier each decision would be under the uniform policy."""
    if not rows.are_slates.any():
        return 1 / sizes / rows.numbers("action_prob")
    places = Places.of(rows.table)
    return np.exp(
        -np.bincount(places.rows, np.log((sizes[places.rows] - places.places) * places.probability))
    )


def _weighted(values: Floats, weights: Floats) -> tuple[float, float] | None:
    if (total := weights.sum()) <= 0:
        return None
    mean = weights @ values / total
    return float(mean), float(np.linalg.norm(weights * (values - mean)) / total)
