"""Requests that are checked against the experiment and its catalogue, singly and as columns."""

import uuid
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Features
from banditflow.features.paths import drop_paths
from banditflow.features.selection import select_rows
from banditflow.learners.base import Contexts
from banditflow.learners.items import CatalogueItems, MenuFeatures, action_features_without, with_overrides
from banditflow.learners.policy import Policy
from banditflow.learners.shortlist import shortlist
from banditflow.schema import MAX_ACTIONS, MAX_SLOTS
from banditflow.serving.requests import DecisionRequest, RequestError

_Menu = Sequence[int | str]


class CatalogueRequest(NamedTuple):
    """A request with the catalogue that it chooses from."""

    request: DecisionRequest
    experiment: Experiment
    items: CatalogueItems
    excluded: frozenset[str]

    def allows(self, name: str) -> bool:
        """Return whether the item is eligible, and the request does not exclude it."""
        return self.items.allows(name) and name not in self.excluded


class ResolvedRequest(NamedTuple):
    """A request with its eligible actions and their features."""

    observation: Features
    menu: _Menu
    names: tuple[str, ...]  # the menu as text
    request_features: Sequence[Features] | None  # the request's own features of the actions, which are logged
    action_features: Sequence[Features] | None  # those merged with the catalogue's, which are scored
    baseline: tuple[str, ...]  # the baseline actions, best first
    slots: int  # as many as were asked for
    catalogue_features: MenuFeatures | None = None  # of the menu's items
    passed_over: tuple[int | str, ...] = ()  # the request's ids that are unknown, ineligible or excluded
    to_shortlist: CatalogueRequest | None = None  # set in place of the menu, if the catalogue is too large
    random_actions: int | None = None  # how many of a shortlist's first items were drawn at random

    @property
    def is_empty(self) -> bool:
        """Whether the catalogue's rules and the request's `exclude` leave nothing to choose."""
        return not (self.menu or self.to_shortlist)

    def allows(self, name: str) -> bool:
        """Return whether the request may be given this action."""
        return self.to_shortlist.allows(name) if self.to_shortlist else name in self.names

    def shortlisted(self, policy: Policy, observation: Features, seed: int) -> "ResolvedRequest":
        """Return the request with a policy's shortlist as its menu."""
        assert self.to_shortlist
        request, experiment, items, excluded = self.to_shortlist
        ids, random_count = shortlist(policy, observation, items, seed, slots=self.slots, excluded=excluded)
        baseline = self.baseline[:MAX_SLOTS]
        menu = list(dict.fromkeys((*ids, *baseline))) if experiment.baseline else ids
        on_menu = self._replace(
            observation=observation, baseline=baseline, to_shortlist=None, random_actions=random_count
        )
        return _with_menu(on_menu, menu, None, request, experiment, items)

    def contexts_for(self, policy: Policy) -> Contexts:
        """Return this request alone, as a policy takes it. Any shortlist is drawn with a fixed seed."""
        request = self.shortlisted(policy, self.observation, seed=0) if self.to_shortlist else self
        return _contexts([request.observation], [request])


class RequestColumns(NamedTuple):
    """Resolved requests as columns, which is how both a server and a batch decide them."""

    event_ids: Sequence[str]
    unit_ids: Sequence[int | str | None]
    baseline_actions: Sequence[int | str | None]  # the first of each, as the request spells it
    observations: Sequence[Features]
    # Rows of a batch share an entry if they ask for the same actions, so its `observation` is never read.
    resolved: Sequence[ResolvedRequest]
    catalogue_version: str | None = None  # the one that all of them were resolved against

    @classmethod
    def of(
        cls, requests: Sequence[DecisionRequest], resolved: Sequence[ResolvedRequest], version: str | None
    ) -> Self:
        """Return the columns of some requests. A request without an `event_id` gets a random one."""
        baselines = (request.baseline_action for request in requests)
        return cls(
            [str(uuid.uuid4() if request.event_id is None else request.event_id) for request in requests],
            [request.unit_id for request in requests],
            [baseline[0] if isinstance(baseline, list) else baseline for baseline in baselines],
            [request.observation for request in resolved],
            resolved,
            version,
        )

    def take(self, rows: Sequence[int]) -> "RequestColumns":
        """Return these rows, which must be in order."""
        if rows[-1] - rows[0] + 1 == len(rows):  # a slice of a table's observations stays columns
            observations = self.observations[rows[0] : rows[-1] + 1]
        else:
            observations = select_rows(self.observations, np.array(rows, np.intp))
        return RequestColumns(
            [self.event_ids[row] for row in rows],
            [self.unit_ids[row] for row in rows],
            [self.baseline_actions[row] for row in rows],
            observations,
            [self.resolved[row] for row in rows],
            self.catalogue_version,
        )

    def contexts(self) -> Contexts:
        """Return the requests as a policy takes them."""
        return _contexts(self.observations, self.resolved)


def _contexts(observations: Sequence[Features], resolved: Sequence[ResolvedRequest]) -> Contexts:
    return Contexts(
        observations,
        [request.names for request in resolved],
        [request.action_features for request in resolved],
        [request.baseline for request in resolved],
    )


def resolve_request(
    request: DecisionRequest, experiment: Experiment, items: CatalogueItems | None
) -> ResolvedRequest:
    """Work out a request's menu and features. Raise RequestError if it does not fit the experiment."""
    slots, excluded = request.slots or 1, frozenset(map(str, request.exclude or ()))
    if slots > 1 and experiment.max_share:
        raise RequestError(
            f"slots is {slots}, but the experiment has max_share, which holds for single actions"
        )
    observation = drop_paths(request.observation, experiment.features.drop)
    menu = _listed_menu(request, experiment, items)
    names = tuple(map(str, menu))
    if request.actions and len(set(names)) < len(names):
        raise RequestError("actions: list each action once")
    catalogue = CatalogueRequest(request, experiment, items, excluded) if items else None
    baseline = _baseline(request, names, excluded, catalogue, needed=slots if experiment.baseline else 0)
    resolved = ResolvedRequest(observation, (), (), None, None, baseline, slots)
    if catalogue:
        return _from_catalogue(resolved, menu, catalogue)
    if excluded and excluded.issuperset(names):
        raise RequestError("exclude takes out every eligible action: leave at least one")
    is_kept = [name not in excluded for name in names] if excluded else None
    return _with_menu(resolved, menu, is_kept, request, experiment, None)


def _from_catalogue(resolved: ResolvedRequest, listed: _Menu, catalogue: CatalogueRequest) -> ResolvedRequest:
    """Give a request the items that it may have: of those `listed`, or else of the whole catalogue."""
    request, experiment, items, excluded = catalogue
    if listed and not any(str(name) in items.rows for name in listed):
        more = f", nor are {len(listed) - 1:,} more" if len(listed) > 1 else ""
        raise RequestError(
            f"actions: {str(listed[0])[:80]!r} is not in the catalogue ({items.version}){more}. "
            "Add the items to the catalogue's file, or offer others"
        )
    is_kept = list(map(catalogue.allows, map(str, listed)))
    passed_over = {str(name): name for name, kept in zip(listed, is_kept, strict=True) if not kept}
    if experiment.baseline:
        passed_over = {name: name for name in resolved.baseline if not catalogue.allows(name)} | passed_over
    baseline = tuple(filter(catalogue.allows, resolved.baseline))
    resolved = resolved._replace(baseline=baseline, passed_over=tuple(passed_over.values()))
    if not listed and len(items) > MAX_ACTIONS:
        _require_shortlist_fits(catalogue)
        has_any = items.eligible_count > sum(map(items.allows, excluded))
        return resolved._replace(to_shortlist=catalogue) if has_any else resolved
    if not listed:
        listed, is_kept = items.ids, items.eligible_without(excluded).tolist()
    return _with_menu(resolved, listed, is_kept, request, experiment, items)


def _require_shortlist_fits(catalogue: CatalogueRequest) -> None:
    size = f"actions is missing, and the catalogue has {len(catalogue.items):,} items"
    if catalogue.experiment.max_share:
        raise RequestError(f"{size}, but max_share needs a menu: offer up to {MAX_ACTIONS:,} of them")
    if catalogue.request.action_features and not isinstance(catalogue.request.action_features, dict):
        raise RequestError(f"{size}, so action_features must be an object, by id")


def _with_menu(
    resolved: ResolvedRequest,
    menu: _Menu,
    is_kept: list[bool] | None,
    request: DecisionRequest,
    experiment: Experiment,
    items: CatalogueItems | None,
) -> ResolvedRequest:
    """Give a request the actions of `menu` that are kept, by default all, with their features."""
    names = tuple(map(str, menu))
    request_features = _features_in_menu_order(request, names)
    if is_kept:
        menu, names = list(compress(menu, is_kept)), tuple(compress(names, is_kept))
        request_features = request_features and list(compress(request_features, is_kept))
    if not menu:
        return resolved
    request_features = action_features_without(request_features, experiment.features.drop)
    in_catalogue = items.features_of(names) if items else None
    features = with_overrides(in_catalogue, request_features) if in_catalogue else request_features
    # If all baseline actions were passed over, the menu's first action takes their place.
    baseline = names[:1] if experiment.baseline and not resolved.baseline else resolved.baseline
    return resolved._replace(
        menu=menu,
        names=names,
        request_features=request_features,
        action_features=features,
        baseline=baseline,
        catalogue_features=in_catalogue,
    )


def _listed_menu(request: DecisionRequest, experiment: Experiment, items: CatalogueItems | None) -> _Menu:
    """Return the actions that the request or the experiment lists; none if any catalogue item will do."""
    if request.actions:
        return request.actions
    if isinstance(request.action_features, dict) and request.action_features and not items:
        if len(request.action_features) > MAX_ACTIONS:
            raise RequestError(f"action_features: describe at most {MAX_ACTIONS} actions")
        return tuple(request.action_features)
    if not (experiment.actions or items):
        raise RequestError("actions is missing, and the experiment's file lists none")
    return experiment.actions or ()


def _baseline(
    request: DecisionRequest,
    names: tuple[str, ...],
    excluded: frozenset[str],
    catalogue: CatalogueRequest | None,
    needed: int,
) -> tuple[str, ...]:
    """Return the baseline actions without duplicates. The request must name at least `needed`."""
    given = [] if request.baseline_action is None else request.baseline_action
    ranked = tuple(dict.fromkeys(map(str, given if isinstance(given, list) else [given])))
    if needed and not ranked:
        raise RequestError(
            "baseline_action is missing: this experiment starts from the application's own rule"
        )
    for name in ranked:
        if catalogue and not catalogue.allows(name):
            continue  # it is passed over
        if needed and names and name not in names:
            raise RequestError(f"baseline_action is {name[:80]!r}: give one of the eligible actions")
        if name in excluded:
            raise RequestError(
                f"baseline_action is {name[:80]!r}, which exclude takes out: give an action that may be shown"
            )
    if len(ranked) < min(needed, len(names) or needed):
        raise RequestError(f"baseline_action names {len(ranked)} for {needed} slots: list an action for each")
    return ranked


def _features_in_menu_order(request: DecisionRequest, menu: tuple[str, ...]) -> Sequence[Features] | None:
    features = request.action_features
    if isinstance(features, dict):
        return [features.get(action, {}) for action in menu]
    if features and len(features) != len(menu):
        raise RequestError(f"action_features has {len(features)} entries for {len(menu)} actions")
    return features or None
