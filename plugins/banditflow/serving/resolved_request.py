"""A request, checked against the experiment and its catalogue."""

from collections.abc import Sequence
from typing import NamedTuple

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Features
from banditflow.features.paths import drop_paths
from banditflow.learners.base import Contexts
from banditflow.learners.items import CatalogueItems, action_features_without, with_overrides
from banditflow.schema import MAX_ACTIONS
from banditflow.serving.requests import DecisionRequest, RequestError

_Menu = Sequence[int | str]


class ResolvedRequest(NamedTuple):
    """A request with its eligible actions and their features, ready to be scored."""

    observation: Features
    menu: _Menu
    names: tuple[str, ...]  # the menu as text
    request_features: Sequence[Features] | None  # the request's own features of the actions, which are logged
    action_features: Sequence[Features] | None  # those merged with the catalogue's, which are scored
    baseline: tuple[str, ...]  # the rule's choices, best first
    slots: int

    def allows(self, name: str) -> bool:
        """Return whether the request may be given this action."""
        return name in self.names


def contexts_of(requests: Sequence[ResolvedRequest]) -> Contexts:
    """Return the requests as a policy takes them."""
    observations, _, names, _, action_features, baselines, _ = zip(*requests, strict=True)
    return Contexts(observations, names, action_features, baselines)


def resolve_request(
    request: DecisionRequest, experiment: Experiment, items: CatalogueItems | None
) -> ResolvedRequest:
    """Work out a request's menu and features. Raise RequestError if it does not fit the experiment."""
    menu = _menu(request, experiment, items)
    drop, slots = experiment.features.drop, request.slots or 1
    names = tuple(map(str, menu))
    if request.actions and len(set(names)) < len(names):
        raise RequestError("actions: list each action once")
    baseline = _baseline(request, names, needed=slots if experiment.baseline else 0)
    request_features = action_features_without(_features_in_menu_order(request, names), drop)
    if request.exclude:
        positions = _not_excluded(names, baseline, set(map(str, request.exclude)))
        menu, names = [menu[index] for index in positions], tuple(names[index] for index in positions)
        if request_features:
            request_features = [request_features[index] for index in positions]
    if slots > 1 and experiment.max_share:
        raise RequestError(
            f"slots is {slots}, but the experiment has max_share, which holds for single actions"
        )
    if len(names) < slots:
        raise RequestError(f"slots is {slots}, but only {len(names)} actions are eligible: ask for fewer")
    action_features = request_features
    if items:
        action_features = with_overrides(_catalogue_features(items, names), request_features)
    return ResolvedRequest(
        drop_paths(request.observation, drop), menu, names, request_features, action_features, baseline, slots
    )


def _menu(request: DecisionRequest, experiment: Experiment, items: CatalogueItems | None) -> _Menu:
    if request.actions:
        return request.actions
    if isinstance(request.action_features, dict) and request.action_features and not items:
        if len(request.action_features) > MAX_ACTIONS:
            raise RequestError(f"action_features: describe at most {MAX_ACTIONS} actions")
        return tuple(request.action_features)
    if experiment.actions:
        return experiment.actions
    if not items:
        raise RequestError("actions is missing, and the experiment's file lists none")
    if len(items) > MAX_ACTIONS:
        raise RequestError(
            f"actions is missing, and the catalogue has {len(items):,} items: "
            f"offer up to {MAX_ACTIONS:,} of them"
        )
    return items.ids


def _catalogue_features(items: CatalogueItems, names: tuple[str, ...]) -> Sequence[Features]:
    try:
        return items.offer(names)
    except KeyError:
        first, *others = (name for name in names if name not in items.rows)
        more = f", nor are {len(others):,} more" if others else ""
        raise RequestError(
            f"actions: {first[:80]!r} is not in the catalogue ({items.version}){more}. "
            "Add it to the catalogue's file, or leave it out"
        ) from None


def _baseline(request: DecisionRequest, names: tuple[str, ...], needed: int) -> tuple[str, ...]:
    """Return the baseline actions without duplicates. The request must name at least `needed`."""
    if (rule := request.baseline_action) is None:
        ranked: tuple[str, ...] = ()
    else:
        ranked = tuple(dict.fromkeys(map(str, rule if isinstance(rule, list) else [rule])))
    if needed and not ranked:
        raise RequestError(
            "baseline_action is missing: this experiment starts from the application's own rule"
        )
    if needed and (unknown := [name for name in ranked if name not in names]):
        raise RequestError(f"baseline_action is {unknown[0][:80]!r}: give one of the eligible actions")
    if len(ranked) < needed:
        raise RequestError(f"baseline_action names {len(ranked)} for {needed} slots: list an action for each")
    return ranked


def _not_excluded(names: tuple[str, ...], baseline: tuple[str, ...], excluded: set[str]) -> list[int]:
    if not (positions := [index for index, name in enumerate(names) if name not in excluded]):
        raise RequestError("exclude takes out every eligible action: leave at least one")
    if conflicts := [name for name in baseline if name in excluded]:
        raise RequestError(
            f"baseline_action is {conflicts[0][:80]!r}, which exclude takes out: "
            "give an action that may be shown"
        )
    return positions


def _features_in_menu_order(request: DecisionRequest, menu: tuple[str, ...]) -> Sequence[Features] | None:
    features = request.action_features
    if isinstance(features, dict):
        return [features.get(action, {}) for action in menu]
    if features and len(features) != len(menu):
        raise RequestError(f"action_features has {len(features)} entries for {len(menu)} actions")
    return features or None
