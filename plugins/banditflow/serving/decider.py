"""Choose actions with the models that the ledger says are served."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from banditflow.errors import DataError
from banditflow.features.arrays import Floats, batch_slices
from banditflow.learners.base import Contexts
from banditflow.learners.items import CatalogueItems, SlateRules
from banditflow.learners.policy import ModelPolicy, Policy, UniformPolicy, joint_probabilities
from banditflow.learners.share_limits import Prices
from banditflow.serving import slates
from banditflow.serving.draws import ActionSampler, Choices, PlannedRows
from banditflow.serving.log_lines import Line, LineColumns, as_lines, line_columns
from banditflow.serving.requests import DecisionRequest, RequestError, RewardRequest
from banditflow.serving.resolved_request import RequestColumns, ResolvedRequest, resolve_request
from banditflow.store.catalogues import Catalogue
from banditflow.store.ledger.records import Serving, initial_serving
from banditflow.store.models import load_policy
from banditflow.store.outputs import Outputs
from banditflow.store.store import Store
from banditflow.times import instant, to_seconds

log = logging.getLogger(__name__)
MAX_CHOICES = 10_000_000  # decisions times actions, in one batch
SCORED_AT_ONCE = 2000
_Shares = Mapping[str | None, float]  # of the traffic, by model
_ModelByRow = dict[int, str | None]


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
        self.sampler = ActionSampler(store.experiment)
        self.items: CatalogueItems | None = None
        self._loaded = _Deployed(Serving(), {})
        self._swapping = threading.Lock()  # so that the policies in use have read the items in use
        self.load(initial_serving(store.experiment.baseline), store.outputs)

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
        baseline, limits = self._experiment.baseline, self._experiment.max_share
        policies = {
            model_id: self._loaded.policies.get(model_id) or load_policy(outputs, model_id, baseline, limits)
            for model_id in serving.shares
        }
        with self._swapping:
            _read_catalogue(policies, self.items)
            self._loaded = _Deployed(serving, policies)

    def follow_catalogue(self) -> None:
        """Use the catalogue's current version. If it is broken, use the last good one and raise DataError."""
        if self._catalogue:
            if not self.items:
                self.use_items(self._catalogue.items(self._catalogue.in_use()))
            if self.items and (version := self._catalogue.version()) != self.items.version:
                self.use_items(self._catalogue.items(version))

    def use_items(self, items: CatalogueItems) -> None:
        """Offer these items from now on, once the models have read them."""
        counts = f"{items.eligible_count:,} of {len(items.rows):,}"  # computed here, so that no request waits
        with self._swapping:
            _read_catalogue(self._loaded.policies, items)
            self.items = items
        log.info("%s: %s offers %s items.", self._experiment.name, items.version, counts)

    def resolve(self, requests: Sequence[DecisionRequest]) -> RequestColumns:
        """Return the requests with their menus. Raise RequestError unless all fit the experiment."""
        items, batch = self._current_items(), []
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
        return RequestColumns.of(requests, batch, items.version if items else None)

    def fit_prices(self, contexts: Contexts) -> dict[str, Prices]:
        """Return, by model, the shadow prices that hold it to `max_share` on these contexts."""
        return {
            model_id: policy.fit_prices(self._experiment.max_share, contexts)
            for model_id, policy in self._loaded.policies.items()
            if model_id and isinstance(policy, ModelPolicy)
        }

    def use_prices(self, prices: Mapping[str, Prices]) -> None:
        """Hold each model to `max_share` by the prices that `fit_prices` has returned."""
        policies = dict(self._loaded.policies)
        for model_id, policy in self._loaded.policies.items():
            if model_id and model_id in prices and isinstance(policy, ModelPolicy):
                policies[model_id] = policy.limited_to(self._experiment.max_share, prices[model_id])
        self._loaded = _Deployed(self.serving, policies)

    def joint(self, contexts: Contexts) -> Floats:
        """Return the probabilities under the loaded deployment, by row, model and action."""
        return self._joint(self._loaded, self.serving.shares, contexts)

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Line]:
        """Return the log line of a decision for each request. Its action is None if nothing is eligible."""
        return as_lines(self.decide_columns(self.resolve(requests)))

    def decide_columns(self, requests: RequestColumns, planned: PlannedRows | None = None) -> LineColumns:
        """Return the log lines of resolved requests, as columns."""
        loaded, timestamp = self._loaded, planned.timestamp if planned else to_seconds(self._store.clock())
        shares, has_catalogue = loaded.serving.shares, bool(requests.catalogue_version)
        requests, shortlisted_by = self._shortlisted(loaded, requests) if has_catalogue else (requests, {})
        if planned:
            choices = self.sampler.actions(planned.joint, list(shares), requests.event_ids, planned.allowed)
        elif len(requests.event_ids) == 1 and not has_catalogue:
            choices = self._choose(loaded, shares, requests)
        else:
            choices = Choices.blank(len(requests.event_ids))
            for rows in _groups(requests.resolved, shortlisted_by):
                deciding = {shortlisted_by[rows[0]]: 1.0} if rows[0] in shortlisted_by else shares
                choices.put(rows, self._choose(loaded, deciding, requests.take(rows)))
        in_holdout = self.sampler.holdout_rows(requests.unit_ids)
        return line_columns(requests, choices, in_holdout, timestamp, loaded.serving.revision)

    def reward(self, request: RewardRequest) -> Line:
        """Return the log line of a reward, or raise RequestError."""
        line = request.model_dump(exclude_none=True) | {"received_at": to_seconds(self._store.clock())}
        if request.timestamp:
            line["timestamp"] = to_seconds(instant(request.timestamp, self._experiment.timezone))
        if request.event_id is not None:
            line["event_id"] = str(request.event_id)
        elif request.shown is False or self._experiment.rewards.match != "unit_id":
            raise RequestError(
                "event_id is missing. A unit_id will do only for a reward, under rewards.match: unit_id"
            )
        return line

    def _current_items(self) -> CatalogueItems | None:
        if self._catalogue and not self.items:
            try:
                self.follow_catalogue()
            except DataError as error:
                if not self.items:
                    raise
                log.warning("The last good catalogue stays in use: %s", error)
        return self.items

    def _joint(self, loaded: _Deployed, shares: _Shares, contexts: Contexts) -> Floats:
        policies = [(loaded.policies[model_id], share) for model_id, share in shares.items()]
        return joint_probabilities(policies, contexts, loaded.serving.explore, self._experiment.max_share)

    def _shortlisted(self, loaded: _Deployed, requests: RequestColumns) -> tuple[RequestColumns, _ModelByRow]:
        """Give a shortlist to each request for the whole catalogue.

        The model is drawn first. It makes the shortlist and chooses from it, so a canary compares both steps.
        """
        resolved, shares, models = list(requests.resolved), loaded.serving.shares, {}
        for row, request in enumerate(resolved):
            if request.to_shortlist:
                models[row], seed = self.sampler.shortlist_model_and_seed(requests.event_ids[row], shares)
                policy = loaded.policies[models[row]]
                resolved[row] = request.shortlisted(policy, requests.observations[row], seed)
        return requests._replace(resolved=resolved), models

    def _choose(self, loaded: _Deployed, shares: _Shares, requests: RequestColumns) -> Choices:
        """Draw for requests that all have one number of slots."""
        contexts, explore, slots = requests.contexts(), loaded.serving.explore, requests.resolved[0].slots
        if slots == 1:
            joint = self._joint(loaded, shares, contexts)
            return self.sampler.actions(joint, list(shares), requests.event_ids)
        # Each model is a mixture of its policy and the uniform one. One component fills a whole slate.
        components = [
            (model_id, share * weight, policy.probabilities_over(contexts))
            for model_id, share in shares.items()
            for policy, weight in ((loaded.policies[model_id], 1 - explore), (UniformPolicy(), explore))
            if weight
        ]
        model_ids, component_shares, scorers = zip(*components, strict=True)
        rules = SlateRules.of(
            contexts.eligible, (request.catalogue_features for request in requests.resolved)
        )
        draws = self.sampler.slate_draws(requests.event_ids, slots)
        filled = slates.fill(scorers, np.array(component_shares), rules, draws)
        return self.sampler.slate_choices(filled, model_ids, requests.resolved)


def _read_catalogue(policies: dict[str | None, Policy], items: CatalogueItems | None) -> None:
    for policy in policies.values():
        if items and isinstance(policy, ModelPolicy):
            policy.read_catalogue(items)


def _groups(batch: Sequence[ResolvedRequest], shortlisted_by: _ModelByRow) -> Iterator[list[int]]:
    """Yield the numbers of rows that can be scored together. Rows with nothing to choose are left out."""
    groups: dict[tuple[int, str | None], list[int]] = defaultdict(list)
    for row, resolved in enumerate(batch):
        if resolved.menu:
            groups[resolved.slots, shortlisted_by.get(row, "")].append(row)
    for (slots, _), rows in groups.items():
        yield from (rows[part] for part in batch_slices(len(rows), SCORED_AT_ONCE // slots))
