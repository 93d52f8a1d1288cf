"""Choose actions with the models that the ledger says are served."""

import hashlib
import logging
import uuid
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditflow.errors import DataError
from banditflow.features.arrays import Floats
from banditflow.learners.base import Contexts
from banditflow.learners.items import CatalogueItems
from banditflow.learners.policy import ModelPolicy, Policy, UniformPolicy, joint_probabilities
from banditflow.learners.share_limits import Prices
from banditflow.serving import slates
from banditflow.serving.requests import DecisionRequest, RequestError, RewardRequest
from banditflow.serving.resolved_request import ResolvedRequest, contexts_of, resolve_request
from banditflow.store.catalogues import Catalogue, load_items
from banditflow.store.ledger.records import BASELINE, Serving, opening
from banditflow.store.models import load_policy
from banditflow.store.outputs import Outputs
from banditflow.store.rows import sample_prob
from banditflow.store.store import Store
from banditflow.times import instant, to_ms

log = logging.getLogger(__name__)
Line = dict[str, Any]
MAX_CHOICES = 10_000_000  # decisions times actions, in one batch
SCORED_AT_ONCE = 2000
# Probabilities are rounded so that a retry logs the same line: their last bits depend on the batch.
DECIMALS = 11
CATALOGUE_DECIMALS = 8  # fewer, since a catalogue's menus are long


@dataclass(frozen=True)
class _Deployed:
    """A deployment with its loaded policies, which are swapped together."""

    serving: Serving
    policies: dict[str | None, Policy]


class PlannedRows(NamedTuple):
    """What a batch with share limits has already settled for some of its requests."""

    joint: Floats  # the probabilities, by row, model and action
    allowed: NDArray[np.bool_]  # the actions that each row may be drawn from
    timestamp: float


class Decider:
    """Turns requests into log lines. It writes none of them."""

    def __init__(self, store: Store) -> None:
        self._store, self._experiment = store, store.experiment
        self._catalogue = Catalogue(store) if store.experiment.catalogue else None
        self._decimals = CATALOGUE_DECIMALS if self._catalogue else DECIMALS
        self.items: CatalogueItems | None = None
        self._loaded = _Deployed(Serving(), {})
        self.load(opening(store.experiment.baseline), store.outputs)

    @property
    def serving(self) -> Serving:
        return self._loaded.serving

    def refresh(self) -> Serving | None:
        """Load the ledger's deployment unless it is an older one, and return it."""
        serving = self._store.ledger.serving()
        if serving and serving != self.serving and serving.revision >= self.serving.revision:
            self.load(serving, self._store.outputs)
            log.info("%s: revision %s serves %s.", self._experiment.name, serving.revision, serving)
        return serving

    def load(self, serving: Serving, outputs: Outputs) -> None:
        """Load a deployment's models, and then swap them in with one assignment."""
        cached, rule = self._loaded.policies, self._experiment.baseline
        policies = {
            model_id: cached.get(model_id) or load_policy(outputs, model_id, rule, self._experiment.max_share)
            for model_id in serving.shares
        }
        _prepare(policies, self.items)
        self._loaded = _Deployed(serving, policies)

    def follow_catalogue(self) -> None:
        """Use the catalogue's current version. If it is broken, use the last good one and raise DataError."""
        if self._catalogue:
            try:
                self._use_version(self._catalogue.version())
            except DataError:
                if not self.items and (version := self._catalogue.last_good()):
                    self._use_version(version)
                raise

    def use_items(self, items: CatalogueItems) -> None:
        """Offer these items from now on."""
        _prepare(self._loaded.policies, items)
        self.items = items
        log.info("%s: %s offers %s items.", self._experiment.name, items.version, f"{len(items):,}")

    def resolve(self, requests: Sequence[DecisionRequest]) -> list[ResolvedRequest]:
        """Return the requests with their menus. Raise RequestError unless all fit the experiment."""
        return self._resolve(requests, self._current_items())

    def holds_out(self, request: DecisionRequest) -> bool:
        """Return whether the request's unit is in the holdout."""
        baseline = self._experiment.baseline
        if baseline is None or request.unit_id is None:
            return False
        return self._uniform(f"\nholdout\n{request.unit_id}") < baseline.holdout

    def set_prices(self, contexts: Contexts) -> dict[str, Prices]:
        """Hold each model to `max_share` on these contexts from now on. Return the prices, by model."""
        max_share = self._experiment.max_share
        policies, prices = dict(self._loaded.policies), {}
        for model_id, policy in self._loaded.policies.items():
            if model_id and isinstance(policy, ModelPolicy):
                prices[model_id] = policy.prices_on(max_share, contexts)
                policies[model_id] = policy.limited_to(max_share, prices[model_id])
        self._loaded = _Deployed(self.serving, policies)
        return prices

    def joint(self, contexts: Contexts) -> Floats:
        """Return the probabilities under the loaded deployment, by row, model and action."""
        return self._joint(self._loaded, contexts)

    def decide(self, requests: Sequence[DecisionRequest], planned: PlannedRows | None = None) -> list[Line]:
        """Return the log line of a decision for each request."""
        items, loaded = self._current_items(), self._loaded
        timestamp = planned.timestamp if planned else self._now()
        batch = self._resolve(requests, items)
        ids = [str(uuid.uuid4() if request.event_id is None else request.event_id) for request in requests]
        choices = self._choices(loaded, batch, ids, planned)
        common: Line = {"revision": loaded.serving.revision}
        if items:
            common["catalogue_version"] = items.version
        return [
            {
                "event_id": event_id,
                "timestamp": timestamp,
                **self._line(request, resolved, choice),
                "sample_prob": sample_prob(event_id),
                **common,
            }
            for event_id, request, resolved, choice in zip(ids, requests, batch, choices, strict=True)
        ]

    def reward(self, request: RewardRequest) -> Line:
        """Return the log line of a reward, or raise RequestError."""
        line = request.model_dump(exclude_none=True) | {"received_at": self._now()}
        if isinstance(request.timestamp, datetime):
            line["timestamp"] = to_ms(instant(request.timestamp, self._experiment.timezone)) / 1000
        if request.event_id is not None:
            line["event_id"] = str(request.event_id)
        elif request.shown is False or self._experiment.rewards.match != "unit_id":
            raise RequestError(
                "event_id is missing. A unit_id will do only for a reward, under rewards.match: unit_id"
            )
        return line

    def _use_version(self, version: str) -> None:
        if not self.items or self.items.version != version:
            self.use_items(load_items(self._store, version))

    def _current_items(self) -> CatalogueItems | None:
        if self._catalogue and not self.items:
            try:
                self.follow_catalogue()
            except DataError as error:
                if not self.items:
                    raise
                log.warning("The last good catalogue stays in use: %s", error)
        return self.items

    def _resolve(
        self, requests: Sequence[DecisionRequest], items: CatalogueItems | None
    ) -> list[ResolvedRequest]:
        batch: list[ResolvedRequest] = []
        try:
            for request in requests:
                batch.append(resolve_request(request, self._experiment, items))
        except RequestError as error:
            place = f"Item {len(batch) + 1}: " if len(requests) > 1 else ""
            raise RequestError(f"{place}{error}") from None
        if len(batch) > 1 and sum(len(resolved.menu) for resolved in batch) > MAX_CHOICES:
            raise RequestError(
                f"The batch has over {MAX_CHOICES:,} actions in all: send less at a time.", 413
            )
        return batch

    def _joint(self, loaded: _Deployed, contexts: Contexts) -> Floats:
        policies = [(loaded.policies[model_id], share) for model_id, share in loaded.serving.shares.items()]
        return joint_probabilities(policies, contexts, loaded.serving.explore, self._experiment.max_share)

    def _choices(
        self, loaded: _Deployed, batch: list[ResolvedRequest], ids: list[str], planned: PlannedRows | None
    ) -> Iterable[Line]:
        if planned:
            return self._choose_actions(loaded, batch, ids, planned)
        if len(ids) == 1 and batch[0].slots == 1:
            return [self._choose_for_one_row(loaded, batch[0], ids[0])]
        choices: dict[int, Line] = {}
        for rows in _groups(batch):
            choose = self._choose_actions if batch[rows[0]].slots == 1 else self._choose_slates
            chosen = choose(loaded, [batch[row] for row in rows], [ids[row] for row in rows])
            choices.update(zip(rows, chosen, strict=True))
        return [choices[row] for row in range(len(ids))]

    def _choose_for_one_row(self, loaded: _Deployed, resolved: ResolvedRequest, event_id: str) -> Line:
        """Choose as `_choose_actions` does, without the fixed cost of its NumPy calls."""
        joint = self._joint(loaded, contexts_of([resolved]))[0].round(self._decimals)
        cumulative = list(accumulate(joint.ravel().tolist()))
        cell = bisect_right(cumulative, self._uniform(event_id) * cumulative[-1])
        model, column = divmod(cell, joint.shape[1])
        mixture = joint[0] if len(joint) == 1 else joint.sum(axis=0)
        mixture = mixture.round(self._decimals) if self._catalogue else mixture
        return _choice(resolved, column, mixture.tolist(), list(loaded.serving.shares)[model])

    def _choose_actions(
        self,
        loaded: _Deployed,
        batch: list[ResolvedRequest],
        ids: list[str],
        planned: PlannedRows | None = None,
    ) -> Iterator[Line]:
        # Draw a (model, action) pair at once, so that the logged mixture is the distribution sampled from.
        if planned:
            joint = planned.joint.round(self._decimals)
            weights = planned.joint * planned.allowed[:, None]
        else:
            joint = weights = self._joint(loaded, contexts_of(batch)).round(self._decimals)
        drawn = slates.pick(weights.reshape(len(ids), -1), np.array(list(map(self._uniform, ids))))
        mixtures, model_ids = joint.sum(axis=1), list(loaded.serving.shares)
        mixtures = mixtures.round(self._decimals) if self._catalogue else mixtures
        for resolved, mixture, cell in zip(batch, mixtures.tolist(), drawn.tolist(), strict=True):
            model, column = divmod(cell, joint.shape[2])
            yield _choice(resolved, column, mixture, model_ids[model])

    def _choose_slates(
        self, loaded: _Deployed, batch: list[ResolvedRequest], ids: list[str]
    ) -> Iterator[Line]:
        contexts, explore, slots = contexts_of(batch), loaded.serving.explore, batch[0].slots
        # Each model is a mixture of its policy and the uniform one. One component fills a whole slate.
        components = [
            (model_id, share * part, policy.probabilities_over(contexts))
            for model_id, share in loaded.serving.shares.items()
            for policy, part in ((loaded.policies[model_id], 1 - explore), (UniformPolicy(), explore))
            if part
        ]
        model_ids, shares, scorers = zip(*components, strict=True)
        draws = [[self._uniform(f"{event_id}\n{n}") for n in range(slots + 1)] for event_id in ids]
        filled = slates.fill(scorers, np.array(shares), contexts.eligible, np.array(draws))
        rounded = (array.round(self._decimals).tolist() for array in filled)
        for resolved, drawn, columns, place_probs, order_probs, first_probs in zip(
            batch, *rounded, strict=True
        ):
            place_probs[0] = first_probs[columns[0]]  # so that it equals the line's action_prob exactly
            places = _places(resolved, columns, place_probs, order_probs)
            yield _choice(resolved, columns[0], first_probs, model_ids[drawn]) | {"slate": places}

    def _line(self, request: DecisionRequest, resolved: ResolvedRequest, choice: Line) -> Line:
        line = choice | {"observation": resolved.observation, "actions": resolved.menu}
        if resolved.request_features is not None:
            line["action_features"] = resolved.request_features
        if resolved.baseline:
            rule = request.baseline_action
            line["baseline_action"] = rule[0] if isinstance(rule, list) else rule
        if request.unit_id is not None:
            line["unit_id"] = request.unit_id
            if self.holds_out(request):
                line |= _holdout_choice(resolved)
        return line

    def _now(self) -> float:
        return round(self._store.clock().timestamp(), 3)

    def _uniform(self, key: str) -> float:
        """Return a number that is uniform on [0, 1), and the same for a retried request."""
        seed = hashlib.sha256(f"{self._experiment.name}\n{key}".encode()).digest()
        return int.from_bytes(seed[:6]) / 2**48


def answered_slate(request: DecisionRequest, line: Line) -> Line:
    """Return the `slate` field of an answer, if the request names `slots`."""
    if not request.slots:
        return {}
    places = line.get("slate", [line])  # one slot is logged as a single action
    return {"slate": [{key: place[key] for key in ("action", "action_prob")} for place in places]}


def _prepare(policies: dict[str | None, Policy], items: CatalogueItems | None) -> None:
    for policy in policies.values():
        if items and isinstance(policy, ModelPolicy):
            policy.prepare(items)


def _groups(batch: Sequence[ResolvedRequest]) -> Iterator[list[int]]:
    """Yield the numbers of rows that can be scored together."""
    for slots in {resolved.slots for resolved in batch}:
        rows = [row for row, resolved in enumerate(batch) if resolved.slots == slots]
        step = SCORED_AT_ONCE // slots
        yield from (rows[first : first + step] for first in range(0, len(rows), step))


def _choice(resolved: ResolvedRequest, column: int, probabilities: list[float], model_id: str | None) -> Line:
    return {
        "action": resolved.menu[column],
        "action_prob": probabilities[column],
        "model_id": model_id,
        "action_probs": probabilities[: len(resolved.menu)],
    }


def _places(
    resolved: ResolvedRequest, columns: list[int], place_probs: list[float], order_probs: list[float]
) -> list[Line]:
    places = [
        {"action": resolved.menu[column], "action_prob": place_probs[n]} for n, column in enumerate(columns)
    ]
    for place, order in zip(places, order_probs, strict=False):
        place["order_prob"] = order
    return places


def _holdout_choice(resolved: ResolvedRequest) -> Line:
    """Return the choice for a unit in the holdout, which always gets the application's rule."""
    columns = list(map(resolved.names.index, resolved.baseline[: resolved.slots]))
    one_hot = [float(column == columns[0]) for column in range(len(resolved.menu))]
    line = _choice(resolved, columns[0], one_hot, BASELINE) | {"holdout": True}
    if len(columns) > 1:
        line["slate"] = _places(resolved, columns, [1.0] * len(columns), order_probs=[])
    return line
