"""Explain any policy by permutation importance: give a feature other rows' values, and see what moves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
from pydantic import BaseModel

from banditflow.features.arrays import Features, Floats, Mask
from banditflow.features.paths import WHOLE, WHOLE_NAME, Keys, leaves, may_be_named
from banditflow.formatting import format_number
from banditflow.learners.base import Contexts
from banditflow.learners.policy import Policy

MAX_FEATURES = 50
MAX_POSITIONS = 64  # a row that is a longer array is one feature
MIN_AUDIENCE_ROWS = 20
REASONS, DRAWS, SHOWN_ACTIONS = 3, 100, 4  # for an action; of donors for a feature; for an audience
MIN_EFFECT = 0.005


class Audience(BaseModel):
    """A group of decisions, and the actions that it gets."""

    who: str
    share: float  # of the decisions
    actions: dict[str, float]  # the likeliest, with their mean probability


class Explanation(BaseModel):
    """What a policy's choices depend on. The importances sum to 1, unless no feature matters."""

    importances: dict[str, float]  # the largest first
    audiences: list[Audience]


def permutation_importance(
    policy: Policy,
    contexts: Contexts,
    probabilities: Floats,
    features: Sequence[Keys],
    donors: Sequence[Features],
) -> float:
    """Return the share of choices that change when every observation takes `features` from its donor.

    `donors` has another row for each context. `probabilities` is the answer for the unchanged contexts.
    """
    pairs = zip(contexts.observations, donors, strict=True)
    observations = [_swapped(observation, features, donor) for observation, donor in pairs]
    return _changed_share(policy, replace(contexts, observations=observations), probabilities)


def explain(policy: Policy, contexts: Contexts, cells: int) -> Explanation:
    """Rank the features, and say who gets which action. The ranking scores about `cells` actions."""
    features = _common_features(contexts.observations)
    action_features = _common_features([menu[0] for menu in contexts.action_features[:200] if menu])
    cost = (len(features) + 10 * len(action_features) + 1) * contexts.eligible.shape[1]
    rows = int(np.clip(cells // cost, 30, 1000))
    sample, random = contexts[:: len(contexts) // rows or 1], Random(0)
    probabilities, shares = policy.probabilities(sample), {}
    for keys in features:
        donors = random.choices(contexts.observations, k=len(sample))
        shares[_name(keys)] = permutation_importance(policy, sample, probabilities, [keys], donors)
    menus = [menu and list(menu) for menu in sample.action_features] if action_features else []
    for keys in action_features:
        mixed = [menu and [_swapped(item, [keys], random.choice(menu)) for item in menu] for menu in menus]
        changed = replace(sample, action_features=mixed)
        shares[f"action.{_name(keys)}"] = _changed_share(policy, changed, probabilities)
    total = sum(shares.values())
    importances = {name: share / total for name, share in Counter(shares).most_common() if total > 1e-8}
    leading = [keys for keys in features if importances.get(_name(keys), 0) > 0.1]
    leading.sort(key=lambda keys: -shares[_name(keys)])
    return Explanation(importances=importances, audiences=list(_audiences(policy, contexts, leading[:2])))


def reasons(policy: Policy, request: Contexts, others: Sequence[Features]) -> list[list[dict[str, Any]]]:
    """Return, for each action of one request, the features whose values move its probability most."""
    [observation], [probabilities] = request.observations, policy.probabilities(request)
    donors = Random(0).choices(others, k=DRAWS)
    by_action: list[list[dict[str, Any]]] = [[] for _ in probabilities]
    for keys in _common_features(others):
        observations = [_swapped(observation, [keys], donor) for donor in donors]
        changed = Contexts(observations, [*request.actions] * DRAWS, [*request.action_features] * DRAWS)
        effects = probabilities - policy.probabilities(changed).mean(axis=0)
        for listed, effect in zip(by_action, effects.tolist(), strict=True):
            if abs(effect) > MIN_EFFECT:
                listed.append({"feature": _name(keys), "value": _value(observation, keys), "effect": effect})
    return [sorted(listed, key=lambda reason: -abs(reason["effect"]))[:REASONS] for listed in by_action]


def unknown_in(observation: Features, others: Sequence[Features]) -> list[str]:
    """Return the names of the features of `observation` that no other row has."""
    known = {keys for row in others for keys in _features(row)}
    return [_name(keys) for keys in _features(observation) if keys not in known]


def _changed_share(policy: Policy, changed: Contexts, probabilities: Floats) -> float:
    """Return the mean total variation distance between the answers before and after a change."""
    return float(np.abs(policy.probabilities(changed) - probabilities).sum(axis=1).mean() / 2)


def _audiences(policy: Policy, contexts: Contexts, features: Sequence[Keys]) -> Iterator[Audience]:
    probabilities, (names, numbers) = policy.probabilities(contexts), contexts.numbered
    groups = {"all": np.ones(len(contexts), bool)}
    for keys in features:
        groups |= _groups(_name(keys), [_value(row, keys) for row in contexts.observations])
    for who, rows in groups.items():
        if who == "all" or (rows.sum() >= MIN_AUDIENCE_ROWS and may_be_named(who, rows.mean())):
            totals = np.bincount(numbers[rows].ravel() + 1, probabilities[rows].ravel())[1:]
            shares: Floats = totals / rows.sum()
            likeliest = [n for n in np.argsort(-shares)[:SHOWN_ACTIONS] if shares[n] >= MIN_EFFECT]
            yield Audience(who=who, share=rows.mean(), actions={names[n]: shares[n] for n in likeliest})


def _groups(name: str, values: list[Any]) -> dict[str, Mask]:
    """Group the rows by one feature: into thirds for a number, and otherwise by its commonest values."""
    usable = [value if type(value) in (int, float) and abs(value) < 1e300 else np.nan for value in values]
    numbers = np.array(usable, float)
    if len(np.unique(known := numbers[~np.isnan(numbers)])) > 5:
        low, high = (float(f"{edge:.2g}") for edge in np.quantile(known, [1 / 3, 2 / 3]))
        is_between = (numbers >= low) & (numbers <= high)
        return {
            f"{name} under {format_number(low)}": numbers < low,
            f"{name} from {format_number(low)} to {format_number(high)}": is_between,
            f"{name} over {format_number(high)}": numbers > high,
        }
    texts = np.array(["missing" if value is None else str(value)[:60] for value in values], object)
    return {f"{name} is {text}": texts == text for text, _ in Counter(texts).most_common(6)}


def _common_features(rows: Sequence[Features]) -> list[Keys]:
    commonest = Counter(keys for row in rows for keys in _features(row)).most_common(MAX_FEATURES)
    return [keys for keys, count in commonest if may_be_named(_name(keys), count / len(rows))]


def _features(row: Features) -> list[Keys]:
    features = leaves(row, keeps=lambda path, array: path != WHOLE or len(array) > MAX_POSITIONS)
    return [keys for _, keys, _ in features]


def _name(keys: Keys) -> str:
    return ".".join(map(str, keys)) or WHOLE_NAME


def _value(nested: Any, keys: Keys) -> Any:
    for key in keys:
        is_position = isinstance(nested, list) and isinstance(key, int) and key < len(nested)
        nested = nested.get(key) if isinstance(nested, dict) else nested[key] if is_position else None
    return nested


def _swapped(nested: Any, features: Sequence[Keys], donor: Any) -> Any:
    """Return a copy of `nested` with the donor's values for `features`. What the donor lacks is missing."""
    if () in features:
        return donor
    below: dict[str | int, list[Keys]] = defaultdict(list)
    for keys in features:
        below[keys[0]].append(keys[1:])
    if isinstance(nested, list):
        return [
            _swapped(item, below[position], _value(donor, (position,))) if position in below else item
            for position, item in enumerate(nested)
        ]
    swapped = dict(nested) if isinstance(nested, dict) else {}
    for key, inner in below.items():
        if isinstance(key, str):
            swapped[key] = _swapped(swapped.get(key), inner, _value(donor, (key,)))
            if swapped[key] is None:
                del swapped[key]
    return swapped if swapped or isinstance(nested, dict) else nested
