"""A request, checked against the experiment and its catalogue."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Features
from banditflow.features.paths import drop_paths
from banditflow.learners.base import Contexts
from banditflow.learners.items import CatalogueItems, MenuFeatures, action_features_without, with_overrides
from banditflow.learners.policy import Policy
from banditflow.learners.shortlist import shortlist
from banditflow.schema import MAX_ACTIONS, MAX_SLOTS
from banditflow.serving.requests import DecisionRequest, RequestError

_Menu = Sequence[int | str]


class WholeCatalogue(NamedTuple):
    """A request for any item of a catalogue that is too large to be its menu."""

    request: DecisionRequest
    experiment: Experiment
    items: CatalogueItems
    excluded: frozenset[str]

    def allows(self, name: str) -> bool:
        """Return whether the item is eligible, and the request does not exclude it."""
        return self.items.allows(name) and name not in self.excluded


class ResolvedRequest(NamedTuple):
    """A request with its eligible actions and their features. With `whole`, it still needs a shortlist."""

    observation: Features
    menu: _Menu
    names: tuple[str, ...]  # the menu as text
    request_features: Sequence[Features] | None  # the request's own features of the actions, which are logged
    action_features: Sequence[Features] | None  # those merged with the catalogue's, which are scored
    baseline: tuple[str, ...]  # the rule's choices, best first
    slots: int  # as many as were asked for
    offer: MenuFeatures | None = None  # the menu's rows of the catalogue
    passed_over: tuple[int | str, ...] = ()  # the request's ids that are unknown, ineligible or excluded
    whole: WholeCatalogue | None = None
    random_actions: int | None = None  # how many of a shortlist's first items were drawn at random

    @property
    def is_empty(self) -> bool:
        """Whether the catalogue's rules and the request's `exclude` leave nothing to choose."""
        return not (self.menu or self.whole)

    def allows(self, name: str) -> bool:
        """Return whether the request may be given this action."""
        return self.whole.allows(name) if self.whole else name in self.names

    def shortlisted(self, policy: Policy, observation: Features, seed: int) -> "ResolvedRequest":
        """Return the request with a policy's shortlist as its menu."""
        assert self.whole
        request, experiment, items, excluded = self.whole
        ids, random_count = shortlist(policy, observation, items, seed, slots=self.slots, excluded=excluded)
        baseline = self.baseline[:MAX_SLOTS]
        menu = list(dict.fromkeys((*ids, *baseline))) if experiment.baseline else ids
        on_menu = self._replace(
            observation=observation, baseline=baseline, whole=None, random_actions=random_count
        )
        return _with_menu(on_menu, menu, _features_in_menu_order(request, tuple(menu)), experiment, items)


def contexts_of(requests: Sequence[ResolvedRequest]) -> Contexts:
    """Return the requests as a policy takes them."""
    observations, _, names, _, action_features, baselines, *_ = zip(*requests, strict=True)
    return Contexts(observations, names, action_features, baselines)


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
    baseline = _baseline(request, names, excluded, items, needed=slots if experiment.baseline else 0)
    resolved = ResolvedRequest(observation, (), (), None, None, baseline, slots)
    if items:
        return _from_catalogue(resolved, menu, WholeCatalogue(request, experiment, items, excluded))
    features = _features_in_menu_order(request, names)
    if excluded:
        if not any(is_kept := [name not in excluded for name in names]):
            raise RequestError("exclude takes out every eligible action: leave at least one")
        menu, features = list(compress(menu, is_kept)), features and list(compress(features, is_kept))
    return _with_menu(resolved, menu, features, experiment, None)


def _from_catalogue(resolved: ResolvedRequest, listed: _Menu, whole: WholeCatalogue) -> ResolvedRequest:
    """Give a request the items that it may have: of those `listed`, or else of the whole catalogue."""
    request, experiment, items, excluded = whole
    if listed and not any(str(name) in items.rows for name in listed):
        more = f", nor are {len(listed) - 1:,} more" if len(listed) > 1 else ""
        raise RequestError(
            f"actions: {str(listed[0])[:80]!r} is not in the catalogue ({items.version}){more}. "
            "Add the items to the catalogue's file, or offer others"
        )
    is_kept = list(map(whole.allows, map(str, listed)))
    passed_over = {str(name): name for name, kept in zip(listed, is_kept, strict=True) if not kept}
    if experiment.baseline:
        passed_over = {name: name for name in resolved.baseline if not whole.allows(name)} | passed_over
    baseline = tuple(filter(whole.allows, resolved.baseline))
    resolved = resolved._replace(baseline=baseline, passed_over=tuple(passed_over.values()))
    if not listed and len(items) > MAX_ACTIONS:
        _require_shortlist_fits(whole)
        has_any = items.eligible_count > sum(map(items.allows, excluded))
        return resolved._replace(whole=whole) if has_any else resolved
    if not listed:
        listed, is_kept = items.ids, items.rules.eligible.tolist()
        is_kept = [kept and name not in excluded for name, kept in zip(listed, is_kept, strict=True)]
    if features := _features_in_menu_order(request, tuple(map(str, listed))):
        features = list(compress(features, is_kept))
    menu = list(compress(listed, is_kept))
    return _with_menu(resolved, menu, features, experiment, items) if menu else resolved


def _require_shortlist_fits(whole: WholeCatalogue) -> None:
    size = f"actions is missing, and the catalogue has {len(whole.items):,} items"
    if whole.experiment.max_share:
        raise RequestError(f"{size}, but max_share needs a menu: offer up to {MAX_ACTIONS:,} of them")
    if whole.request.action_features and not isinstance(whole.request.action_features, dict):
        raise RequestError(f"{size}, so action_features must be an object, by id")


def _with_menu(
    resolved: ResolvedRequest,
    menu: _Menu,
    request_features: Sequence[Features] | None,
    experiment: Experiment,
    items: CatalogueItems | None,
) -> ResolvedRequest:
    names = tuple(map(str, menu))
    request_features = action_features_without(request_features, experiment.features.drop)
    offer = items.features_of(names) if items else None
    features = with_overrides(offer, request_features) if offer else request_features
    # If all the rule's items were passed over, the menu's first stands for the rule.
    baseline = names[:1] if experiment.baseline and not resolved.baseline else resolved.baseline
    return resolved._replace(
        menu=menu,
        names=names,
        request_features=request_features,
        action_features=features,
        baseline=baseline,
        offer=offer,
    )


def _listed_menu(request: DecisionRequest, experiment: Experiment, items: CatalogueItems | None) -> _Menu:
    """Return the actions that the request or the experiment lists. None are listed for a whole catalogue."""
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
    items: CatalogueItems | None,
    needed: int,
) -> tuple[str, ...]:
    """Return the baseline actions without duplicates. The request must name at least `needed`."""
    if (rule := request.baseline_action) is None:
        ranked: tuple[str, ...] = ()
    else:
        ranked = tuple(dict.fromkeys(map(str, rule if isinstance(rule, list) else [rule])))
    if needed and not ranked:
        raise RequestError(
            "baseline_action is missing: this experiment starts from the application's own rule"
        )
    for name in ranked:
        if items and (name in excluded or not items.allows(name)):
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
