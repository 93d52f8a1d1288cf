"""Choosing actions under whatever the ledger says is served."""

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
from banditflow.learners.items import Items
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
# A model's last bits depend on what else is in the batch, and a retry must log the same line.
DECIMALS, CATALOGUE_DECIMALS = 11, 8  # a catalogue's menus are long


@dataclass(frozen=True)
class _Loaded:
    serving: Serving
    choosers: dict[str | None, Policy]


class Planned(NamedTuple):
    """What has been settled for some requests of a batch with limits."""

    joint: Floats  # the probabilities, by row, model and action
    left: NDArray[np.bool_]  # the actions that each row is still to be drawn from
    timestamp: float


class Decider:
    def __init__(self, store: Store) -> None:
        self._store, self._experiment = store, store.experiment
        self._catalogue = Catalogue(store) if store.experiment.catalogue else None
        self._decimals = CATALOGUE_DECIMALS if self._catalogue else DECIMALS
        self.items: Items | None = None
        self._loaded = _Loaded(Serving(), {})
        self.load(opening(store.experiment.baseline), store.outputs)

    @property
    def serving(self) -> Serving:
        return self._loaded.serving

    def refresh(self) -> Serving | None:
        """Follow the ledger, and give what it says."""
        serving = self._store.ledger.serving()
        if serving and serving != self.serving and serving.revision >= self.serving.revision:
            self.load(serving, self._store.outputs)
            log.info("%s: revision %s serves %s.", self._experiment.name, serving.revision, serving)
        return serving

    def load(self, serving: Serving, outputs: Outputs) -> None:
        """The swap is one assignment, made once every model has loaded."""
        known, rule = self._loaded.choosers, self._experiment.baseline
        choosers = {
            each: known.get(each) or load_policy(outputs, each, rule, self._experiment.max_share)
            for each in serving.shares
        }
        _prepare(choosers, self.items)
        self._loaded = _Loaded(serving, choosers)

    def follow_catalogue(self) -> None:
        """Raises DataError while its file is broken, once the last good version is in use."""
        if self._catalogue:
            try:
                self._use(self._catalogue.version())
            except DataError:
                if not self.items and (version := self._catalogue.last_good()):
                    self._use(version)
                raise

    def take_items(self, items: Items) -> None:
        _prepare(self._loaded.choosers, items)
        self.items = items
        log.info("%s: %s offers %s items.", self._experiment.name, items.version, f"{len(items):,}")

    def check(self, request: DecisionRequest) -> None:
        """Raise RequestError unless the request fits the experiment."""
        resolve_request(request, self._experiment, self._current_items())

    def situations(self, requests: Sequence[DecisionRequest]) -> list[ResolvedRequest]:
        """The requests with their menus. Raises RequestError unless all fit the experiment."""
        return self._situations(requests, self._current_items())

    def holds_out(self, request: DecisionRequest) -> bool:
        baseline = self._experiment.baseline
        if baseline is None or request.unit_id is None:
            return False
        return self._draw(f"\nholdout\n{request.unit_id}") < baseline.holdout

    def set_prices(self, contexts: Contexts) -> dict[str, Prices]:
        """Hold each model to `max_share` on these contexts from now on. Gives the prices, by model."""
        max_share, choosers, prices = self._experiment.max_share, dict(self._loaded.choosers), {}
        for model_id, chooser in self._loaded.choosers.items():
            if model_id and isinstance(chooser, ModelPolicy):
                prices[model_id] = chooser.prices_on(max_share, contexts)
                choosers[model_id] = chooser.limited_to(max_share, prices[model_id])
        self._loaded = _Loaded(self.serving, choosers)
        return prices

    def joint(self, contexts: Contexts) -> Floats:
        """The probabilities of what is served, by row, model and action."""
        return self._joint(self._loaded, contexts)

    def decide(self, requests: Sequence[DecisionRequest], planned: Planned | None = None) -> list[Line]:
        """One decision for each request, as it is logged."""
        items, loaded = self._current_items(), self._loaded
        timestamp = planned.timestamp if planned else self._now()
        situations = self._situations(requests, items)
        ids = [str(uuid.uuid4() if request.event_id is None else request.event_id) for request in requests]
        choices = self._choices(loaded, situations, ids, planned)
        common = {"revision": loaded.serving.revision} | (
            {"catalogue_version": items.version} if items else {}
        )
        return [
            {
                "event_id": event_id,
                "timestamp": timestamp,
                **self._line(request, situation, choice),
                "sample_prob": sample_prob(event_id),
                **common,
            }
            for event_id, request, situation, choice in zip(ids, requests, situations, choices, strict=True)
        ]

    def reward(self, request: RewardRequest) -> Line:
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

    def _use(self, version: str) -> None:
        if not self.items or self.items.version != version:
            self.take_items(load_items(self._store, version))

    def _current_items(self) -> Items | None:
        if self._catalogue and not self.items:
            try:
                self.follow_catalogue()
            except DataError as error:
                if not self.items:
                    raise
                log.warning("The last good catalogue stays in use: %s", error)
        return self.items

    def _situations(self, requests: Sequence[DecisionRequest], items: Items | None) -> list[ResolvedRequest]:
        situations: list[ResolvedRequest] = []
        try:
            for request in requests:
                situations.append(resolve_request(request, self._experiment, items))
        except RequestError as error:
            raise RequestError(f"Item {len(situations) + 1}: " * (len(requests) > 1) + str(error)) from None
        if len(situations) > 1 and sum(len(situation.menu) for situation in situations) > MAX_CHOICES:
            raise RequestError(
                f"The batch has over {MAX_CHOICES:,} actions in all: send less at a time.", 413
            )
        return situations

    def _joint(self, loaded: _Loaded, contexts: Contexts) -> Floats:
        choosers = [(loaded.choosers[model_id], share) for model_id, share in loaded.serving.shares.items()]
        return joint_probabilities(choosers, contexts, loaded.serving.explore, self._experiment.max_share)

    def _choices(
        self, loaded: _Loaded, situations: list[ResolvedRequest], ids: list[str], planned: Planned | None
    ) -> Iterable[Line]:
        if planned:
            return self._one_action(loaded, situations, ids, planned)
        if len(ids) == 1 and situations[0].slots == 1:
            return [self._lone_action(loaded, situations[0], ids[0])]
        choices: dict[int, Line] = {}
        for rows in _alike(situations):
            choose = self._one_action if situations[rows[0]].slots == 1 else self._slate
            chosen = choose(loaded, [situations[row] for row in rows], [ids[row] for row in rows])
            choices.update(zip(rows, chosen, strict=True))
        return [choices[row] for row in range(len(ids))]

    def _lone_action(self, loaded: _Loaded, situation: ResolvedRequest, event_id: str) -> Line:
        """Choose as `_one_action` does, without the fixed cost of its NumPy calls."""
        joint = self._joint(loaded, contexts_of([situation]))[0].round(self._decimals)
        running = list(accumulate(joint.ravel().tolist()))
        model, column = divmod(bisect_right(running, self._draw(event_id) * running[-1]), joint.shape[1])
        mixture = joint[0] if len(joint) == 1 else joint.sum(axis=0)
        mixture = mixture.round(self._decimals) if self._catalogue else mixture
        return _choice(situation, column, mixture.tolist(), list(loaded.serving.shares)[model])

    def _one_action(
        self,
        loaded: _Loaded,
        situations: list[ResolvedRequest],
        ids: list[str],
        planned: Planned | None = None,
    ) -> Iterator[Line]:
        # Drawing a model and an action at once makes the mixture the distribution sampled from.
        if planned:
            joint, weights = planned.joint.round(self._decimals), planned.joint * planned.left[:, None]
        else:
            joint = weights = self._joint(loaded, contexts_of(situations)).round(self._decimals)
        drawn = slates.pick(weights.reshape(len(ids), -1), np.array(list(map(self._draw, ids))))
        mixtures, model_ids = joint.sum(axis=1), list(loaded.serving.shares)
        mixtures = mixtures.round(self._decimals) if self._catalogue else mixtures
        for situation, mixture, cell in zip(situations, mixtures.tolist(), drawn.tolist(), strict=True):
            model, column = divmod(cell, joint.shape[2])
            yield _choice(situation, column, mixture, model_ids[model])

    def _slate(self, loaded: _Loaded, situations: list[ResolvedRequest], ids: list[str]) -> Iterator[Line]:
        contexts, explore = contexts_of(situations), loaded.serving.explore
        mixed = [
            (model_id, share * part, chooser.probabilities_over(contexts))
            for model_id, share in loaded.serving.shares.items()
            for chooser, part in ((loaded.choosers[model_id], 1 - explore), (UniformPolicy(), explore))
            if part
        ]
        model_ids, shares, policies = zip(*mixed, strict=True)
        draws = [[self._draw(f"{each}\n{n}") for n in range(situations[0].slots + 1)] for each in ids]
        filled = slates.fill(policies, np.array(shares), contexts.eligible, np.array(draws))
        rounded = (each.round(self._decimals).tolist() for each in filled)
        for situation, policy, columns, chances, orders, first in zip(situations, *rounded, strict=True):
            chances[0] = first[columns[0]]
            places = _places(situation, columns, chances, orders)
            yield _choice(situation, columns[0], first, model_ids[policy]) | {"slate": places}

    def _line(self, request: DecisionRequest, situation: ResolvedRequest, choice: Line) -> Line:
        line = choice | {"observation": situation.observation, "actions": situation.menu}
        if situation.sent is not None:
            line["action_features"] = situation.sent
        if situation.baseline:
            given = request.baseline_action
            line["baseline_action"] = given[0] if isinstance(given, list) else given
        if request.unit_id is not None:
            line["unit_id"] = request.unit_id
            if self.holds_out(request):
                line |= _by_the_rule(situation)
        return line

    def _now(self) -> float:
        return round(self._store.clock().timestamp(), 3)

    def _draw(self, key: str) -> float:
        """Uniform on [0, 1), and the same for a retried request."""
        seed = hashlib.sha256(f"{self._experiment.name}\n{key}".encode()).digest()
        return int.from_bytes(seed[:6]) / 2**48


def answered_slate(request: DecisionRequest, line: Line) -> Line:
    """For the answer to a request that names `slots`. One slot is logged as a single action."""
    places = line.get("slate", [line]) if request.slots else []
    return (
        {"slate": [{key: each[key] for key in ("action", "action_prob")} for each in places]}
        if places
        else {}
    )


def _prepare(choosers: dict[str | None, Policy], items: Items | None) -> None:
    for chooser in choosers.values():
        if items and isinstance(chooser, ModelPolicy):
            chooser.prepare(items)


def _alike(situations: Sequence[ResolvedRequest]) -> Iterator[list[int]]:
    """Rows that can be scored together."""
    for slots in {each.slots for each in situations}:
        rows, step = (
            [row for row, each in enumerate(situations) if each.slots == slots],
            SCORED_AT_ONCE // slots,
        )
        yield from (rows[first : first + step] for first in range(0, len(rows), step))


def _choice(
    situation: ResolvedRequest, column: int, probabilities: list[float], model_id: str | None
) -> Line:
    return {
        "action": situation.menu[column],
        "action_prob": probabilities[column],
        "model_id": model_id,
        "action_probs": probabilities[: len(situation.menu)],
    }


def _places(
    situation: ResolvedRequest, columns: list[int], chances: list[float], orders: list[float]
) -> list[Line]:
    places = [
        {"action": situation.menu[column], "action_prob": chances[n]} for n, column in enumerate(columns)
    ]
    for place, order in zip(places, orders, strict=False):
        place["order_prob"] = order
    return places


def _by_the_rule(situation: ResolvedRequest) -> Line:
    columns = list(map(situation.names.index, situation.baseline[: situation.slots]))
    certain = [float(place == columns[0]) for place in range(len(situation.menu))]
    line = _choice(situation, columns[0], certain, BASELINE) | {"holdout": True}
    return line | {"slate": _places(situation, columns, [1.0] * len(columns), [])} if columns[1:] else line
