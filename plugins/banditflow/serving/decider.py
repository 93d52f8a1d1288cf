"""Choose actions with the models that the ledger says are served."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from banditflow.errors import DataError
from banditflow.features.arrays import Floats
from banditflow.learners.base import Contexts
from banditflow.learners.items import CatalogueItems
from banditflow.learners.policy import ModelPolicy, Policy, UniformPolicy, joint_probabilities
from banditflow.learners.share_limits import Prices
from banditflow.serving import slates
from banditflow.serving.draws import Choices, PlannedRows, Sampler
from banditflow.serving.log_lines import Line, LineColumns, RequestColumns, as_lines, line_columns
from banditflow.serving.requests import DecisionRequest, RequestError, RewardRequest
from banditflow.serving.resolved_request import ResolvedRequest, resolve_request
from banditflow.store.catalogues import Catalogue, load_items
from banditflow.store.ledger.records import Serving, opening
from banditflow.store.models import load_policy
from banditflow.store.outputs import Outputs
from banditflow.store.store import Store
from banditflow.times import instant, to_ms

log = logging.getLogger(__name__)
MAX_CHOICES = 10_000_000  # decisions times actions, in one batch
SCORED_AT_ONCE = 2000


@dataclass(frozen=True)
class _Deployed:
    """A deployment with its loaded policies, which are swapped together."""

    serving: Serving
    policies: dict[str | None, Policy]


class Decider:
    """Turns requests into log lines. It writes none of them."""

    def __init__(self, store: Store) -> None:
        self._store, self._experiment = store, store.experiment
        self._catalogue = Catalogue(store) if store.experiment.catalogue else None
        self.sampler = Sampler(store.experiment)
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
        return bool(self.sampler.held_out([request.unit_id]))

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

    def contexts(self, requests: RequestColumns) -> Contexts:
        """Return the contexts on which `decide_columns` would score these requests."""
        return requests.contexts()

    def joint(self, contexts: Contexts) -> Floats:
        """Return the probabilities under the loaded deployment, by row, model and action."""
        return self._joint(self._loaded, contexts)

    def decide(self, requests: Sequence[DecisionRequest], planned: PlannedRows | None = None) -> list[Line]:
        """Return the log line of a decision for each request."""
        items = self._current_items()
        columns = RequestColumns.of(requests, self._resolve(requests, items))
        return as_lines(self._decide(columns, items, planned))

    def decide_columns(self, requests: RequestColumns, planned: PlannedRows | None = None) -> LineColumns:
        """Do as `decide` for the rows of a batch, which `resolve` has checked."""
        return self._decide(requests, self.items, planned)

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

    def _decide(
        self, requests: RequestColumns, items: CatalogueItems | None, planned: PlannedRows | None
    ) -> LineColumns:
        loaded, timestamp = self._loaded, planned.timestamp if planned else self._now()
        if planned:
            model_ids = list(loaded.serving.shares)
            choices = self.sampler.actions(planned.joint, model_ids, requests.event_ids, planned.allowed)
        elif len(requests.event_ids) == 1:
            choices = self._choose(loaded, requests)
        else:
            choices = Choices.blank(len(requests.event_ids))
            for rows in _groups(requests.resolved):
                choices.put(rows, self._choose(loaded, requests.take(rows)))
        common: Line = {"revision": loaded.serving.revision}
        if items:
            common["catalogue_version"] = items.version
        return line_columns(requests, choices, self.sampler.held_out(requests.unit_ids), timestamp, common)

    def _choose(self, loaded: _Deployed, requests: RequestColumns) -> Choices:
        """Draw for requests that all have one number of slots."""
        contexts, explore, slots = requests.contexts(), loaded.serving.explore, requests.resolved[0].slots
        if slots == 1:
            joint = self._joint(loaded, contexts)
            return self.sampler.actions(joint, list(loaded.serving.shares), requests.event_ids)
        # Each model is a mixture of its policy and the uniform one. One component fills a whole slate.
        components = [
            (model_id, share * part, policy.probabilities_over(contexts))
            for model_id, share in loaded.serving.shares.items()
            for policy, part in ((loaded.policies[model_id], 1 - explore), (UniformPolicy(), explore))
            if part
        ]
        model_ids, shares, scorers = zip(*components, strict=True)
        draws = self.sampler.slate_draws(requests.event_ids, slots)
        filled = slates.fill(scorers, np.array(shares), contexts.eligible, draws)
        return self.sampler.slate_choices(filled, model_ids, requests.resolved)

    def _now(self) -> float:
        return round(self._store.clock().timestamp(), 3)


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
